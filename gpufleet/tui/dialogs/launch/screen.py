"""The launch form. It ranks the places again on every key, and keeps its text when it is closed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from textual import events

from gpufleet.errors import FleetError, explain
from gpufleet.fleet.actions.launch import Placement
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Offer
from gpufleet.secret import redact
from gpufleet.tasks.request import LaunchRequest, dump_request
from gpufleet.tui import frames
from gpufleet.tui.active_operations import next_to_show, show_next
from gpufleet.tui.canvas import Line
from gpufleet.tui.dialogs.asking import alert, confirm
from gpufleet.tui.dialogs.background import in_background
from gpufleet.tui.dialogs.dialog import Dialog
from gpufleet.tui.dialogs.field import Field
from gpufleet.tui.dialogs.launch import layout
from gpufleet.tui.dialogs.launch.draft import Assessment, Base, Draft, assess, draft_like
from gpufleet.tui.dialogs.launch.layout import ENTRIES
from gpufleet.tui.dialogs.launch.progress import RunningLaunch
from gpufleet.tui.dialogs.launch.sheets import OpenDialog, PreviewDialog, find_bases
from gpufleet.tui.dialogs.saving import save_as
from gpufleet.tui.hints import hint
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell

TALLEST = 24
RANK_AGAIN_SECONDS = 3
_CORRECT_FIRST = "First correct what is named below."


_kept_drafts: WeakKeyDictionary[Fleet, Draft] = WeakKeyDictionary()  # from one opening to the next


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
        kept = _kept_drafts.get(fleet, Draft())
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
            keys=self.key_lines(width),
        ).within(min(height, TALLEST), self._entry)
        return [
            frames.top(title, cell("simulated" if self._fleet.simulated else "", "warning"), width),
            *parts.entries,
            *frames.filled([self._advice()], width, 1),
            *parts.free,
            *layout.place_lines(assessment, width, parts.room_for_places(min(height, TALLEST))),
            frames.divider((), width),
            *parts.keys,
            frames.bottom(self._cautions(), hint("esc", "close"), width),
        ]

    def keys(self) -> dict[str, str]:
        keys = {"enter": "launch", "tab": "next", "arrows": "place", "^p": "preview", "^o": "open"}
        keys |= {"^s": "save", "^n": "undo" if self._replaced else "clear"}
        if hidden := next_to_show(self.app):
            keys["^t"] = f"show {hidden.name[:1].lower()}{hidden.name[1:]}"
        return keys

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
            "ctrl+t": partial(show_next, self.app),
        }
        self._complaint = ""
        commands.get(key, partial(self._edit, key))()

    def on_paste(self, event: events.Paste) -> None:
        if typed_into := self._fields.get(self._entry.name):
            typed_into.insert(event.text)
            self._change(self._draft.typing(**{self._entry.name: typed_into.text}))

    def click(self, name: str) -> None:
        if entry := next((it for it in ENTRIES if it.name == name), None):
            self._entry = entry
            if entry.switch:
                self._edit(" ")
        elif place := next((it for it in self._assessment.places if it.offer.id == name), None):
            self._pick(place.offer)
        else:
            super().click(name)

    def wheel(self, rows: int) -> None:
        self._move_pick(rows)

    def _fill(self, draft: Draft) -> None:
        self._draft = draft
        self._fields = {
            it.name: Field(draft.texts.get(it.name, ""), keeps_lines=it.keeps_lines)
            for it in ENTRIES
            if not it.switch
        }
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
            typed_into, draft = self._fields[name], self._draft
            if key == "right" and not typed_into.text and (inherited := self._assessment.implied().get(name)):
                if redact(inherited) != inherited:  # Any edit within it would lift the mask.
                    self._complaint = "It holds a secret's value, so edit it in its file."
                    return
                typed_into.before = inherited
                draft = replace(draft, replacing=draft.replacing | {name})
            typed_into.edit(key)
            self._change(draft.typing(**{name: typed_into.text}))
        elif key in (" ", "x"):
            on = not self._switches()[name]
            self._change(replace(self._draft, down=on) if name == "down" else replace(self._draft, wait=on))

    def _change(self, draft: Draft) -> None:
        self._draft = _kept_drafts[self._fleet] = draft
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
            work = partial(self._fleet.launcher.fetch_quotes, request, self._fleet.running)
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
            self._fleet.launcher.confirm(placement),
            "launch",
            partial(self._launch, placement),
            "warning",
        )

    def _launch(self, placement: Placement) -> None:
        fleet, draft = self._fleet, self._draft
        running = RunningLaunch(self.app, fleet, placement)

        def give_the_draft_back() -> None:
            if not any(_kept_drafts[fleet].texts.values()):
                _kept_drafts[fleet] = draft

        _kept_drafts[fleet] = Draft()
        self.dismiss()
        running.show()
        running.start(self._on_launched, give_the_draft_back)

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
