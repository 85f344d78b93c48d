"""The launch form's parts, as lines."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.model import Snapshot
from gpufleet.tasks.fit import largest_fit
from gpufleet.tasks.placement import Candidate, Outlook
from gpufleet.text import describe_gpus
from gpufleet.tui import frames
from gpufleet.tui.canvas import Line, Link
from gpufleet.tui.dialogs.dialog import bulleted, paragraphs
from gpufleet.tui.dialogs.field import Field, on_one_line
from gpufleet.tui.dialogs.launch.draft import Assessment
from gpufleet.units import dollars
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Span, cell, fit, flow, spread, text_width

LABEL_WIDTH = 9
FREE_ROWS = 2
FIXED_ROWS = 4  # the top and bottom, the advice, and the rule above the keys
FEWEST_FOR_PLACES = 3


class Entry(NamedTuple):
    name: str
    label: str
    help: str
    switch: str = ""  # what it says, if it is a switch rather than text
    keeps_lines: bool = False


ROWS = (
    (
        Entry("name", "Name", "Letters, digits and dashes."),
        Entry("gpus", "GPUs", "Per node: H100:8, L40S, 2 of any model, or 0 for none."),
    ),
    (Entry("command", "Command", "Shell text, as in: python train.py --epochs 3", keeps_lines=True),),
    (
        Entry("image", "Image", "A container image. Empty: the provider's default."),
        Entry("nodes", "Nodes", "Several nodes need a cluster."),
    ),
    (
        Entry("env", "Env", "As in: EPOCHS=3 NOTE='two words'", keeps_lines=True),
        Entry("secrets", "Secrets", "Names only. The values come from gpufleet's own environment."),
    ),
    (
        Entry("lease", "Lease", "Tear it down after 30m, 4h or 2d, whatever it is doing."),
        Entry("max_price", "Max $/h", "The most that the whole launch may cost in rent."),
    ),
    (
        Entry(
            "down", "Down", "Space switches it. Ends a rented machine after success.", "when the job succeeds"
        ),
        Entry("wait", "Wait", "Space switches it. Launches once, when there is room.", "until there is room"),
    ),
)
ENTRIES = tuple(entry for row in ROWS for entry in row)

_OUTLOOKS: Mapping[Outlook, Span] = {
    "now": Span(f"{glyphs.FULL} now", "good"),
    "maybe": Span(f"{glyphs.UNKNOWN} maybe", "warning"),
    "queue": Span(f"{glyphs.HALF} queues", "warning"),
    "sold out": Span(f"{glyphs.HOLLOW} no room", "muted"),
}


class Parts(NamedTuple):
    """Those that can give way to the places on a short screen."""

    entries: list[Line]
    free: list[Line]
    keys: list[Line]

    @property
    def height(self) -> int:
        return len(self.entries) + len(self.free) + len(self.keys)

    def room_for_places(self, height: int) -> int:
        return max(FEWEST_FOR_PLACES, height - FIXED_ROWS - self.height)

    def within(self, height: int, focus: Entry) -> "Parts":
        """First what is free goes, then all but the main keys, and then the fields scroll."""
        room = height - FIXED_ROWS - FEWEST_FOR_PLACES
        if self.height <= room:
            return self
        keys = self.keys[: max(1, room - len(self.entries))]
        shown = max(1, room - len(keys))
        first = max(0, next(at for at, row in enumerate(ROWS) if focus in row) - shown + 1)
        return Parts(self.entries[first : first + shown], [], keys)


def entry_lines(
    fields: Mapping[str, Field],
    switches: Mapping[str, bool],
    implied: Mapping[str, str],
    focus: Entry,
    width: int,
) -> list[Line]:
    def add(line: Line, entry: Entry, room: int) -> Line:
        focused, room = entry is focus, room - LABEL_WIDTH - 1
        mark = cell(glyphs.CURSOR if focused else " ", "accent")
        label = mark + fit(cell(entry.label, "accent" if focused else "muted"), LABEL_WIDTH - 1)
        if entry.switch:
            on = switches[entry.name]
            value = fit(cell(f"[{'x' if on else ' '}] {entry.switch}", "strong" if on else "muted"), room)
        else:
            empty = cell(on_one_line(implied.get(entry.name, "")), "muted") or cell(
                glyphs.TRACK * 3 * (not focused), "faint"
            )
            value = fields[entry.name].shown(room, focused=focused, placeholder=empty)
        return line.then(label + value + cell(" "), command=entry.name)

    side, lines = cell("│", "border"), []
    for first, *rest in ROWS:
        left = (width - 2) // len((first, *rest))
        line = add(Line(side), first, left)
        lines.append((add(line, rest[0], width - 2 - left) if rest else line).then(side))
    return lines


def free_lines(snapshot: Snapshot | None, width: int) -> list[Line]:
    nodes = snapshot.nodes if snapshot else ()
    free: Counter[str | None] = Counter()
    for node in nodes:
        free[node.gpu_model] += node.counts.free
    together = largest_fit(nodes)
    parts = [
        cell(f"{count} ", "good") + cell(model or "GPUs") + cell(f" ({together.get(model, 0)})", "muted")
        for model, count in free.most_common()
        if count
    ]
    hidden = [provider.name for provider in snapshot.providers if provider.nodes_hidden] if snapshot else []
    parts += [cell(f"unknown on {name}", "muted") for name in hidden]
    rows = flow(parts or [cell("None of your own GPUs.", "muted")], width - frames.FRAME_WIDTH, "   ")
    title = cell("Free now", "accent") + cell(" (most on one node)", "muted")
    return [frames.divider(title, width), *frames.filled(rows, width, min(FREE_ROWS, len(rows)))]


def place_lines(assessment: Assessment, width: int, height: int) -> list[Line]:
    """Candidates, and under them why each other provider is out. A mistake takes the place of both."""
    inner = width - frames.FRAME_WIDTH
    if assessment.placement is None:
        message = bulleted(cell(glyphs.FAILED, "bad"), paragraphs(assessment.error, inner - 2, "bad"))
        return [frames.divider(cell("Where", "accent"), width), *frames.filled(message, width, height - 1)]
    places, selected = assessment.places, assessment.selected
    names = [provider.name for provider in assessment.snapshot.providers] if assessment.snapshot else []
    name_width = min(inner // 4, max(map(text_width, names), default=0) + 1)
    reasons = [
        fit(cell(f"{glyphs.UNAVAILABLE} {out.provider}", "muted"), name_width + 2)
        + cell(f" {out.reason}", "muted")
        for out in assessment.placement.ranking.ruled_out
    ]
    room = height - 1
    shown = min(len(places), max(room - len(reasons), (room + 1) // 2))
    first = max(0, places.index(selected) - shown + 1) if selected in places else 0
    thumb = frames.thumb_rows(first, shown, len(places))
    rows = [
        frames.inner(
            _place(one, name_width, inner, one == selected), selected=one == selected, thumb=y in thumb
        )._replace(links=(Link(range(width), one.offer.id),))
        for y, one in enumerate(places[first : first + shown])
    ]
    title = cell("Where", "accent") + cell(", best first" if places else ": nowhere", "muted")
    return [frames.divider(title, width), *rows, *frames.filled(reasons, width, room - shown)]


def _place(candidate: Candidate, name_width: int, width: int, selected: bool) -> Cell:
    offer, nodes = candidate.offer, candidate.task.nodes
    gpus = describe_gpus(offer.gpus, offer.gpu_model) + (f" ×{nodes}" if nodes > 1 else "")
    where = ["yours", offer.stock] if offer.owned else [offer.region, offer.tier.replace("on-demand", "")]
    left = (
        *cell(f"{glyphs.INSIDE if selected else ' '} ", "accent"),
        *fit(cell(offer.provider, "strong"), name_width),
        *fit(cell(f" {gpus}"), 19),
        *cell(f" {', '.join(filter(None, where))}", "muted"),
    )
    price = cell(f"{dollars(candidate.price_per_hour)}/h  ", "muted" if offer.owned else "strong")
    return spread(left, fit(price, 11, "right") + fit((_OUTLOOKS[candidate.outlook],), 9), width)
