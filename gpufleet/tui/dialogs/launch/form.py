"""The launch form. It ranks the places again on every key, and keeps its text when it is closed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

from textual import on
from textual.actions import SkipAction
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.events import Click

from gpufleet.errors import explain
from gpufleet.fleet.actions.launch import Placement
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Offer
from gpufleet.secret import redact
from gpufleet.tasks.request import LaunchRequest
from gpufleet.tasks.saving import dump_request
from gpufleet.tui.active_operations import in_background, next_to_show, show_next
from gpufleet.tui.dialogs.dialog import STYLESHEETS, Dialog, confirm
from gpufleet.tui.dialogs.launch.draft import Assessment, Base, Draft, assess, draft_like
from gpufleet.tui.dialogs.launch.fields import ENTRIES, Editor, Switch
from gpufleet.tui.dialogs.launch.opening import OpenDialog
from gpufleet.tui.dialogs.launch.places import Places
from gpufleet.tui.dialogs.launch.preview import PreviewDialog, preview
from gpufleet.tui.dialogs.launch.progress import RunningLaunch
from gpufleet.tui.dialogs.saving import save_as
from gpufleet.tui.keys import hint
from gpufleet.tui.widgets import Caption, Field, KeyHints, RowList, masked, styled
from gpufleet.views import glyphs
from gpufleet.views.cells import cell

RANK_AGAIN_SECONDS = 3
_NO_COMMAND = "Only the job's size and image are known: type its command."

_kept_drafts: WeakKeyDictionary[Fleet, Draft] = WeakKeyDictionary()  # from one opening to the next


class LaunchForm(Dialog):
    """Placing, previewing and confirming run plugins' code, so all three are done in the background."""

    CSS_PATH = [*STYLESHEETS, Path(__file__).with_suffix(".tcss")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (22, "-normal"), (38, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "launch", "Launch", priority=True),
        Binding("up", "move(-1)", "The place above", priority=True),
        Binding("down", "move(1)", "The place below", priority=True),
        Binding("right", "edit_inherited", "Edit the inherited value", priority=True),
        ("escape", "close", "Close"),
        ("ctrl+p", "preview", "Preview"),
        ("ctrl+o", "open", "Open"),
        ("ctrl+s", "save", "Save"),
        ("ctrl+n", "clear_or_undo", "Clear"),
        ("ctrl+t", "show_launch", "Show a launch under way"),
    ]

    def __init__(
        self,
        fleet: Fleet,
        on_launched: Callable[[str], object],
        offer: Offer | None = None,
        like: Job | None = None,
    ) -> None:
        super().__init__("Launch", {})
        self._fleet, self._on_launched = fleet, on_launched
        kept = _kept_drafts.get(fleet, Draft())
        self._draft = draft_like(fleet, like, offer) if like else kept.on(offer) if offer else kept
        self._assessment, self._assessing = Assessment(self._draft), False
        self._asked_about: set[object] = set()
        self._error = ""
        self._copied_without_command = like is not None and self._draft.base is None
        self._replaced: Draft | None = None  # by clearing or opening, until the next edit
        self._texts: dict[str, Field | Editor] = {
            name: Editor(id=name) if name == "command" else Field(id=name, keeps_lines=name == "env")
            for name, entry in ENTRIES.items()
            if not entry.switch
        }
        self._switches = {
            name: Switch(entry.switch, id=name, compact=True)
            for name, entry in ENTRIES.items()
            if entry.switch
        }
        self._inherited = dict.fromkeys(self._switches, False)
        self._labels = {name: Caption(name=name) for name in ENTRIES}
        self._advice, self._places, self._under_way = Caption(id="advice"), Places(), KeyHints(id="under-way")

    @property
    def _entry(self) -> str:
        return (self.focused and self.focused.id) or "name"

    def body(self) -> ComposeResult:
        self.frame.border_subtitle = styled(self, hint("esc", "close"))
        with Grid(id="fields", classes="scrolls"):
            for name, label in self._labels.items():
                yield from (label, self._switches[name] if name in self._switches else self._texts[name])
        yield from (self._advice, self._places, self._under_way)

    def on_mount(self) -> None:
        self._fill(self._draft)
        self.set_interval(RANK_AGAIN_SECONDS, self._assess)

    @on(Click, "#fields Caption")
    def _focus_labelled(self, event: Click) -> None:
        self.set_focus(self.query_one(f"#{event.widget and event.widget.name}"))

    def watch_focused(self) -> None:
        for name, label in self._labels.items():
            text = ENTRIES[name].label
            label.show(
                cell(glyphs.CURSOR + text, "accent") if name == self._entry else cell(f" {text}", "muted")
            )
        self._show_error("")

    def _show_advice(self) -> None:
        if self._error:
            advice = cell(f"{glyphs.FAILED} {self._error}", "bad")
        elif self._copied_without_command and not self._texts["command"].value:
            advice = cell(f"{glyphs.WARNING} {_NO_COMMAND}", "warning")
        else:
            advice = cell(f"{glyphs.INSIDE} {ENTRIES[self._entry].help}", "muted")
        self._advice.show(advice)

    @on(Field.Changed)
    @on(Editor.Changed)
    @on(Switch.Changed)
    def _read_fields(self) -> None:
        """Actions call it too, since a `Changed` message can arrive after the next key."""
        texts = {name: widget.value for name, widget in self._texts.items() if widget.value}
        switches = {
            name: switch.value
            for name, switch in self._switches.items()
            if name in self._draft.switches or switch.value != self._inherited[name]
        }
        draft = replace(self._draft, texts=texts, switches=switches)
        if draft != self._draft and self in self.app.screen_stack:
            self._change(draft)

    @on(RowList.OptionSelected)
    def _pick_clicked(self, event: RowList.OptionSelected) -> None:
        self._pick(event.option_index)

    def action_close(self) -> None:
        self._read_fields()
        self.dismiss()

    def action_move(self, step: int) -> None:
        if isinstance(editor := self.focused, Editor) and editor.wrapped_document.height > 1:
            raise SkipAction  # The arrows move its cursor.
        places, selected = self._assessment.places, self._assessment.selected
        self._pick(places.index(selected) + step if selected in places else 0)

    def action_edit_inherited(self) -> None:
        name = self._entry
        inherited = self._assessment.implied().get(name)
        if not inherited or self._texts[name].value:
            raise SkipAction
        if redact(inherited) != inherited:  # Any edit within the secret would lift its mask.
            self._show_error("It holds a secret's value, so edit it in its file.")
            return
        self._texts[name].insert_text_at_cursor(inherited)
        self._draft = replace(self._draft, replacing=self._draft.replacing | {name})

    def action_launch(self) -> None:
        def prepare(assessment: Assessment) -> Callable[[], object]:
            placement = assessment.require_placement()
            confirmation = self._fleet.launcher.confirm(placement)
            return partial(confirm, self.app, confirmation, "launch", partial(self._launch, placement))

        self._submit(prepare)

    def action_preview(self) -> None:
        def prepare(assessment: Assessment) -> Callable[[], object]:
            content = preview(self._fleet, assessment.require_placement())
            return lambda: self.app.push_screen(PreviewDialog(*content))

        self._submit(prepare)

    def action_save(self) -> None:
        def prepare(assessment: Assessment) -> Callable[[], object]:
            request = assessment.require_request()
            return partial(
                save_as, self.app, "the task", f"{request.tasks[0].name}.yaml", partial(dump_request, request)
            )

        self._submit(prepare)

    def action_open(self) -> None:
        self.app.push_screen(OpenDialog(self._fleet, self._load))

    def action_clear_or_undo(self) -> None:
        self._read_fields()
        if self._replaced is None:
            self._load(None)
        else:
            self._fill(self._replaced)
            self._change(self._draft)

    def action_show_launch(self) -> None:
        show_next(self.app)

    def _submit(self, prepare: Callable[[Assessment], Callable[[], object]]) -> None:
        """An action applies to all that was typed before it, however fast. A later edit cancels it."""
        self._read_fields()
        draft = self._draft

        def finish(step: Callable[[], object]) -> None:
            if self.is_active:
                self._read_fields()
                if self._draft == draft:
                    step()

        def failed(error: Exception) -> None:
            finish(partial(self._show_error, explain(error)))

        in_background(self.app, lambda: prepare(assess(self._fleet, draft)), finish, failed)

    def _launch(self, placement: Placement) -> None:
        fleet, draft = self._fleet, self._draft

        def restore_draft() -> None:
            if not _kept_drafts[fleet].texts:
                _kept_drafts[fleet] = draft

        _kept_drafts[fleet] = Draft()
        self.dismiss()
        RunningLaunch(self.app, fleet, placement).start(self._on_launched, restore_draft)

    def _load(self, base: Base | None) -> None:
        replaced, self._copied_without_command = self._draft, False
        self._fill(Draft(base=base))
        self._change(self._draft)
        self._replaced = replaced if replaced.texts or replaced.base else None

    def _fill(self, draft: Draft) -> None:
        self._draft = replace(draft, texts={name: text for name, text in draft.texts.items() if text})
        for name, widget in self._texts.items():
            widget.clear()
            widget.insert_text_at_cursor(draft.texts.get(name, ""))
        for name, switch in self._switches.items():
            switch.value = draft.switches.get(name, self._inherited[name])
        title = cell("Launch", "accent") + cell(f" from {draft.base.label}" if draft.base else "", "strong")
        self.frame.border_title = styled(
            self, title + cell(" (simulated)" * self._fleet.simulated, "warning")
        )
        self.set_focus(self._texts["name"])
        self._show()
        self._assess()

    def _pick(self, position: int) -> None:
        self._read_fields()
        if places := self._assessment.places:
            offer = places[max(0, min(position, len(places) - 1))].offer
            self._assessment = self._assessment.picking(offer)
            self._change(replace(self._draft, pick=offer))
            self._places.show(self._assessment)

    def _change(self, draft: Draft) -> None:
        self._draft = _kept_drafts[self._fleet] = draft
        self._replaced = None
        self._show_error("")
        self._assess()

    def _assess(self) -> None:
        """One at a time: `_assessed` starts the next if the draft has changed meanwhile."""
        if not self._assessing:
            self._assessing, draft = True, self._draft
            work = partial(assess, self._fleet, draft)
            in_background(
                self.app,
                work,
                self._assessed,
                lambda it: self._assessed(Assessment(draft, error=explain(it))),
            )

    def _assessed(self, assessment: Assessment) -> None:
        if self not in self.app.screen_stack:
            return
        self._read_fields()
        self._assessing = False
        if assessment.draft != self._draft:
            self._assess()
            return
        self._assessment = assessment
        if request := assessment.request:
            self._fetch_quotes(request)
            for name, value in (("spot", request.tasks[0].spot), ("down", request.tasks[0].down)):
                if name not in self._draft.switches:
                    self._switches[name].value = self._inherited[name] = value
        self._show()

    def _fetch_quotes(self, request: LaunchRequest) -> None:
        """A vendor's stock can depend on the size, so each size, and each volume, is asked about once."""
        wanted = {*(math.ceil(task.gpus) for task in request.tasks), *request.tasks[0].volumes.values()}
        if not wanted <= self._asked_about:
            self._asked_about |= wanted
            work = partial(self._fleet.launcher.fetch_quotes, request, self._fleet.running)
            # A provider that fails says so in the ranking.
            in_background(self.app, work, lambda _: self._assess(), lambda _: self._assess())

    def _show_error(self, message: str) -> None:
        self._error = message
        self._show_advice()

    def _show(self) -> None:
        implied = self._assessment.implied()
        for name, widget in self._texts.items():
            lines = [masked(line) for line in redact(implied.get(name, "")).split("\n")]
            widget.placeholder = ("\n" if isinstance(widget, Editor) else glyphs.LINE_BREAK).join(lines)
        self._places.show(self._assessment)
        keys = {
            "enter": "launch",
            "tab": "next",
            "arrows": "place",
            "^p": "preview",
            "^o": "open",
            "^s": "save",
        }
        self.hints.show(keys | {"^n": "undo" if self._replaced else "clear"})
        hidden = next_to_show(self.app)
        self._under_way.show({"^t": f"show {hidden.name[:1].lower()}{hidden.name[1:]}"} if hidden else {})
        self._show_advice()
