"""The launch form. It ranks the places again on every key, and keeps its text when it is closed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from textual import events

from gpufleet.errors import FleetError, explain
from gpufleet.fleet.actions.launch_terms import confirm_launch
from gpufleet.fleet.actions.placing import Placement, fetch_quotes
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Offer
from gpufleet.tasks.request import LaunchRequest, dump_request
from gpufleet.tui import frames
from gpufleet.tui.canvas import Line
from gpufleet.tui.dialogs.asking import alert, confirm
from gpufleet.tui.dialogs.background import in_background
from gpufleet.tui.dialogs.dialog import Dialog, hints
from gpufleet.tui.dialogs.field import Field
from gpufleet.tui.dialogs.launch import layout
from gpufleet.tui.dialogs.launch.draft import Assessment, Base, Draft, assess, draft_like
from gpufleet.tui.dialogs.launch.layout import ENTRIES
from gpufleet.tui.dialogs.launch.progress import ProgressDialog, RunningLaunch
from gpufleet.tui.dialogs.launch.sheets import OpenDialog, PreviewDialog, find_bases
from gpufleet.tui.dialogs.saving import save_as
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell

TALLEST = 24
RANK_AGAIN_SECONDS = 3
_CORRECT_FIRST = "First correct what is named below."


@dataclass
class _Memory:
    """What lasts from one opening of the form to the next."""

    draft: Draft = field(default_factory=Draft)
    launches: list[RunningLaunch] = field(default_factory=list)


_memories: WeakKeyDictionary[Fleet, _Memory] = WeakKeyDictionary()


class LaunchScreen(Dialog):
    WIDEST = 100
    TAKES_TYPING_AHEAD = True

    def __init__(
        self,
        fleet: Fleet,
        on_launched: Callable[[str], object],
        offer: Offer | None = None,
        like: Job | None = None,
    ) -> None:
        super().__init__("Launch")
        self._fleet, self._on_launched = fleet, on_launched
        self._entry = ENTRIES[0]
        self._memory = _memories.setdefault(fleet, _Memory())
        kept = replace(self._memory.draft, pick=None)
        self._fill(draft_like(fleet, like, offer) if like else kept.on(offer) if offer else kept)
        self._assessment = Assessment(self._draft)
        self._assessing = False
        self._when_assessed: Callable[[], object] | None = None
        self._quoted: set[int] = set()
        self._complaint = ""
        self._copied_without_command = like is not None and self._draft.base is None
        self._replaced: Draft | None = None  # by clearing or opening, until the next edit

    def on_mount(self) -> None:
        self._assess()
        self.set_interval(RANK_AGAIN_SECONDS, self._assess)

    def lines(self, width: int, height: int) -> list[Line]:
        assessment, base = self._assessment, self._draft.base
        title = cell("Launch", "accent") + cell(f" from {base.label}" if base else "", "strong")
        parts = layout.Parts(
            entries=layout.entry_lines(
                self._fields, self._switches(), assessment.implied(), self._entry, width
            ),
            free=layout.free_lines(assessment.snapshot, width),
            keys=self.footer(width - frames.FRAME_WIDTH),
        ).within(min(height, TALLEST), self._entry)
        return [
            frames.top(title, cell("simulated" if self._fleet.simulated else "", "warning"), width),
            *parts.entries,
            *frames.filled([self._advice()], width, 1),
            *parts.free,
            *layout.place_lines(assessment, width, parts.room_for_places(min(height, TALLEST))),
            frames.divider((), width),
            *frames.filled(parts.keys, width, len(parts.keys)),
            frames.bottom(self._cautions(), hints({"esc": "close"}, width)[0], width),
        ]

    def footer(self, width: int) -> list[Cell]:
        keys = {"enter": "launch", "tab": "next", "arrows": "place", "^p": "preview", "^o": "open"}
        keys |= {"^s": "save", "^n": "undo" if self._replaced else "clear"}
        if running := self._in_progress():
            keys["^t"] = f"show the launch of {running.name}"
        return hints(keys, width)

    def press(self, key: str) -> None:
        commands: dict[str, Callable[[], object]] = {
            "escape": self.dismiss,
            "tab": partial(self._move_entry, 1),
            "shift+tab": partial(self._move_entry, -1),
            "down": partial(self._move_pick, 1),
            "up": partial(self._move_pick, -1),
            "enter": partial(self._once_assessed, self._confirm),
            "ctrl+p": partial(self._once_assessed, self._preview),
            "ctrl+s": partial(self._once_assessed, self._save),
            "ctrl+o": self._open,
            "ctrl+n": self._clear_or_undo,
            "ctrl+t": self._show_progress,
        }
        self._complaint = ""
        commands.get(key, partial(self._edit, key))()

    def on_paste(self, event: events.Paste) -> None:
        if typed_into := self._fields.get(self._entry.name):
            typed_into.insert(event.text)
            self._change(self._draft.typing(**{self._entry.name: typed_into.text}))

    def on_click(self, event: events.Click) -> None:
        name = self.canvas.command_at(*(event.screen_offset - self.canvas.region.offset))
        self._entry = next((entry for entry in ENTRIES if entry.name == name), self._entry)
        if name == self._entry.name and self._entry.switch:
            self._edit(" ")
        for place in self._assessment.places:
            if name == place.offer.id:
                self._pick(place.offer)
        self.draw()

    def _fill(self, draft: Draft) -> None:
        self._draft = draft
        self._fields = {it.name: Field(draft.texts.get(it.name, "")) for it in ENTRIES if not it.switch}
        self._entry = ENTRIES[0]

    def _switches(self) -> dict[str, bool]:
        request, down = self._assessment.request, self._draft.down
        return {
            "down": bool(request and request.tasks[0].down) if down is None else down,
            "wait": self._draft.wait,
        }

    def _advice(self) -> Cell:
        if self._complaint:
            return cell(f"{glyphs.FAILED} {self._complaint}", "bad")
        if self._copied_without_command and not self._draft.texts.get("command"):
            return cell(
                f"{glyphs.WARNING} Only the job's size and image are known: type its command.", "warning"
            )
        return cell(f"{glyphs.INSIDE} {self._entry.help}", "muted")

    def _cautions(self) -> Cell:
        request = self._assessment.placement.request if self._assessment.placement else None
        notes = [*(f"Policy: {change}" for change in request.changes), *request.warnings] if request else []
        more = f"(1 of {len(notes)}) " if len(notes) > 1 else ""
        return cell(f"{glyphs.WARNING} {more}{notes[0]}", "warning") if notes else ()

    def _move_entry(self, step: int) -> None:
        self._entry = ENTRIES[(ENTRIES.index(self._entry) + step) % len(ENTRIES)]

    def _move_pick(self, step: int) -> None:
        places, selected = self._assessment.places, self._assessment.selected
        if places:
            position = places.index(selected) + step if selected in places else 0
            self._pick(places[max(0, min(position, len(places) - 1))].offer)

    def _pick(self, offer: Offer) -> None:
        self._assessment = self._assessment.picking(offer)
        self._change(replace(self._draft, pick=offer))

    def _edit(self, key: str) -> None:
        name = self._entry.name
        if not self._entry.switch:
            if key == "right" and not self._fields[name].text:
                self._fields[name].insert(self._assessment.implied().get(name, ""))
            self._fields[name].edit(key)
            self._change(self._draft.typing(**{name: self._fields[name].text}))
        elif key in (" ", "x"):
            on = not self._switches()[name]
            self._change(replace(self._draft, down=on) if name == "down" else replace(self._draft, wait=on))

    def _change(self, draft: Draft) -> None:
        self._draft = self._memory.draft = draft
        self._when_assessed = self._replaced = None
        self._assess()

    def _assess(self) -> None:
        if not self._assessing:
            self._assessing, draft = True, self._draft
            in_background(
                self.app,
                partial(assess, self._fleet, draft),
                self._assessed,
                lambda error: self._assessed(Assessment(draft, error=explain(error))),
            )

    def _assessed(self, assessment: Assessment) -> None:
        self._assessing = False
        if not self.is_attached:
            return
        if assessment.draft != self._draft:
            self._assess()
            return
        self._assessment = assessment
        if assessment.request:
            self._quote(assessment.request)
        waiting, self._when_assessed = self._when_assessed, None
        if waiting and self.is_active:
            self._attempt(waiting)
        self.draw()

    def _quote(self, request: LaunchRequest) -> None:
        """A vendor's stock can depend on the size, so each size is asked about once."""
        sizes = {math.ceil(task.gpus) for task in request.tasks}
        if not sizes <= self._quoted:
            self._quoted |= sizes
            work = partial(fetch_quotes, self._fleet, request, self._fleet.running)
            # A provider that fails says so in the ranking.
            in_background(self.app, work, lambda _: self._assess(), lambda _: self._assess())

    def _once_assessed(self, action: Callable[[], object]) -> None:
        """However fast the typing, an action applies to all that was typed before it."""
        self._when_assessed = action
        self._assess()

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except FleetError as error:
            self._complaint = explain(error)

    def _placement(self) -> Placement:
        placement = self._assessment.placement
        if placement is None:
            raise FleetError(_CORRECT_FIRST)
        if placement.expected is None:
            fix = "Switch Wait on, or choose another place." if self._assessment.places else "See why below."
            raise FleetError("There is no room for it now", fix)
        return placement

    def _confirm(self) -> None:
        placement = self._placement()
        confirm(
            self.app,
            confirm_launch(self._fleet, placement),
            "launch",
            partial(self._launch, placement),
            "warning",
        )

    def _launch(self, placement: Placement) -> None:
        memory, draft = self._memory, self._draft
        running = RunningLaunch(self.app, self._fleet, placement)

        def give_the_draft_back() -> None:
            if not any(memory.draft.texts.values()):
                memory.draft = draft

        memory.draft = Draft()
        memory.launches.append(running)
        self.dismiss()
        self.app.push_screen(ProgressDialog(running))
        running.start(self._on_launched, give_the_draft_back)

    def _in_progress(self) -> RunningLaunch | None:
        return next((running for running in self._memory.launches if not running.over), None)

    def _show_progress(self) -> None:
        if running := self._in_progress():
            self._memory.launches.remove(running)
            self._memory.launches.append(running)  # The same key then shows the next one.
            self.app.push_screen(ProgressDialog(running))

    def _preview(self) -> None:
        self.app.push_screen(PreviewDialog(self._fleet, self._placement()))

    def _save(self) -> None:
        if (request := self._assessment.request) is None:
            raise FleetError(_CORRECT_FIRST)
        save_as(self.app, "the task", f"{request.tasks[0].name}.yaml", partial(dump_request, request))

    def _open(self) -> None:
        in_background(
            self.app,
            partial(find_bases, self._fleet),
            lambda bases: self.is_active and self.app.push_screen(OpenDialog(bases, self._load)),
            lambda error: alert(self.app, "Cannot list the tasks", explain(error)),
        )

    def _load(self, base: Base | None) -> None:
        replaced, self._copied_without_command = self._draft, False
        self._fill(Draft(base=base))
        self._change(self._draft)
        self._replaced = replaced if any(replaced.texts.values()) or replaced.base else None

    def _clear_or_undo(self) -> None:
        if self._replaced is None:
            self._load(None)
        else:
            self._fill(self._replaced)
            self._change(self._draft)
