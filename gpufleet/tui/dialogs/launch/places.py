"""The lower half of the launch form: what is free, and where the task could run."""

from collections import Counter
from collections.abc import Mapping, Sequence

from textual.app import ComposeResult
from textual.containers import Vertical

from gpufleet.model import Snapshot
from gpufleet.tasks.fit import largest_fit
from gpufleet.tasks.ranking import Candidate, Outlook
from gpufleet.text import describe_gpus
from gpufleet.tui.dialogs.launch.draft import Assessment
from gpufleet.tui.widgets import Note, RowList
from gpufleet.units import hourly
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell, fit, flow, joined, text_width

WIDEST_NAME = 18

_OUTLOOKS: Mapping[Outlook, Cell] = {
    "now": cell(f"{glyphs.FULL} now", "good"),
    "maybe": cell(f"{glyphs.UNKNOWN} maybe", "warning"),
    "queue": cell(f"{glyphs.HALF} queues", "warning"),
    "sold out": cell(f"{glyphs.HOLLOW} no room", "muted"),
}


def _free_gpus(snapshot: Snapshot, width: int) -> Cell:
    free: Counter[str | None] = Counter()
    for node in (part for whole in snapshot.nodes for part in whole.by_model):
        free[node.gpu_model] += node.counts.free
    together = largest_fit(snapshot.nodes)
    parts = [
        cell(f"{count} ", "good") + cell(model or "GPUs") + cell(f" ({together.get(model, 0)})", "muted")
        for model, count in free.most_common()
        if count
    ]
    unread = (it for it in snapshot.providers if it.nodes_hidden or it.status in ("error", "loading"))
    parts += [cell(f"unknown on {it.name}", "muted") for it in unread]
    return joined(flow(parts, width, "   "), "\n") or cell("None of your own GPUs.", "muted")


class Places(Vertical):
    """What is free, the candidates, and why each other provider is ruled out; or else the mistake."""

    _assessment: Assessment | None = None

    def __init__(self) -> None:
        super().__init__()
        self._free, self._mistake, self._caution = Note(id="free"), Note(id="mistake"), Note(id="caution")
        self._list, self._ruled_out = RowList(id="places"), Note(id="ruled-out")
        self._where = Vertical(self._mistake, self._list, self._ruled_out, id="where")
        self._free.border_title = "Free now (most on one node) "

    def compose(self) -> ComposeResult:
        yield from (self._free, self._where, self._caution)

    def on_resize(self) -> None:
        if self._assessment:
            self.show(self._assessment)

    def show(self, assessment: Assessment) -> None:
        self._assessment = assessment
        if assessment.snapshot:
            self._free.show(_free_gpus(assessment.snapshot, self.size.width - 2))
        places, selected, placement = assessment.places, assessment.selected, assessment.placement
        ruled_out = placement.ranking.ruled_out if placement else ()
        names = [*(it.offer.provider for it in places), *(it.provider for it in ruled_out)]
        width = min(WIDEST_NAME, max(map(text_width, names), default=0) + 1)
        self._list.show(
            [_row(it, width) for it in places], places.index(selected) if selected in places else None
        )
        self._list.display = bool(places)
        alike: dict[str, list[str]] = {}
        for it in ruled_out:
            alike.setdefault(it.reason, []).append(it.provider)
        self._ruled_out.show(joined((_reason(why, some, width) for why, some in alike.items()), "\n"))
        self._mistake.show(cell(assessment.error and f"{glyphs.FAILED} {assessment.error}", "bad"))
        request = placement and placement.request
        notes = [*(f"Policy: {it}" for it in request.changes), *request.warnings] if request else []
        count = f"(1 of {len(notes)}) " * (len(notes) > 1)
        self._caution.show(cell(f"{glyphs.WARNING} {count}{notes[0]}", "warning") if notes else ())
        self._where.set_class(bool(places), "-any")
        title = "Where, best first " if places else "Where: nowhere " if placement else "Where "
        if title != self._where.border_title:
            self._where.border_title = title


def _reason(why: str, providers: Sequence[str], name_width: int) -> Cell:
    """Providers with the same reason share a line, since a short screen has room for only two."""
    names = ", ".join(providers)
    width = max(name_width, min(text_width(names), 2 * WIDEST_NAME) + 1) if providers[1:] else name_width
    return fit(cell(f"{glyphs.UNAVAILABLE} {names}", "muted"), width + 2) + cell(f" {why}", "muted")


def _row(candidate: Candidate, name_width: int) -> tuple[Cell, Cell]:
    offer, nodes = candidate.offer, candidate.task.nodes
    gpus = describe_gpus(offer.gpus, offer.gpu_model) + (f" ×{nodes}" if nodes > 1 else "")
    where = (
        [offer.place or "yours", offer.stock]
        if offer.owned
        else [offer.region, offer.tier.replace("on-demand", "")]
    )
    left = (
        *fit(cell(offer.provider, "strong"), name_width),
        *fit(cell(f" {gpus}"), 19),
        *cell(f" {', '.join(filter(None, where))}", "muted"),
    )
    price = cell(f"{hourly(candidate.price_per_hour)}  ", "muted" if offer.owned else "strong")
    return left, fit(price, 11, "right") + fit(_OUTLOOKS[candidate.outlook], 9)
