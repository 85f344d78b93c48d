"""Choosing a task file or a recent launch as the base of the launch form."""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gpufleet.documents import MAX_YAML_BYTES, read_text
from gpufleet.errors import FleetError, UsageError, explain
from gpufleet.fleet.fleet import Fleet
from gpufleet.text import describe_gpus, plain
from gpufleet.tui.active_operations import in_background
from gpufleet.tui.dialogs.dialog import Question, alert
from gpufleet.tui.dialogs.launch.draft import Base
from gpufleet.tui.dialogs.saving import typed_path
from gpufleet.tui.widgets import RowList
from gpufleet.units import brief_duration
from gpufleet.views.cells import cell

LISTED_FILES = 200
_TASK_KEY = re.compile(r"^(?:run|setup|resources) *:", re.MULTILINE)


def find_bases(fleet: Fleet) -> list[tuple[Base, str]]:
    """Recent launches, then the task files of this folder, each with a note. It blocks."""
    found = []
    for entry in fleet.store.recent_launches():
        age = brief_duration((fleet.clock() - entry.at).total_seconds())
        note = f"{describe_gpus(entry.gpus or 0, entry.gpu_model)} on {entry.provider}, {age} ago"
        found.append((Base(plain(entry.name), entry.task_file), plain(note)))
    files = (path for pattern in ("*.yaml", "*.yml", "examples/*.yaml") for path in Path().glob(pattern))
    tasks = filter(_looks_like_a_task, sorted(islice(files, LISTED_FILES)))
    return found + [(Base(plain(str(path)), path), "file") for path in tasks]


def _looks_like_a_task(path: Path) -> bool:
    try:
        return path.is_file() and bool(_TASK_KEY.search(read_text(path, "task file", limit=MAX_YAML_BYTES)))
    except FleetError:
        return False


class OpenDialog(Question):
    BINDINGS: ClassVar[list[BindingType]] = [("up", "step(-1)", "Previous"), ("down", "step(1)", "Next")]

    def __init__(self, fleet: Fleet, load: Callable[[Base], object]) -> None:
        super().__init__(
            "Open a task", "Type the path of a task file, or choose one or a recent launch.", self._choose
        )
        self.hints.show({"arrows": "choose", "enter": "open in place of the form", "esc": "cancel"})
        self._fleet, self._load, self._list = fleet, load, RowList()
        self._bases: list[tuple[Base, str]] | None = None  # until they are listed
        self._matches: list[tuple[Base, str]] = []
        self._answered = False

    def body(self) -> ComposeResult:
        yield from super().body()
        yield self._list

    def on_mount(self) -> None:
        def failed(error: Exception) -> None:
            self._listed([])
            alert(self.app, "Cannot list the tasks", explain(error))

        self.watch(self.field, "value", self._narrow)
        in_background(self.app, partial(find_bases, self._fleet), self._listed, failed)

    def on_option_list_option_selected(self) -> None:
        self.action_answer()

    def action_step(self, by: int) -> None:
        self._list.step(by)

    def action_answer(self) -> None:
        self._answered = True
        if self._bases is not None:
            super().action_answer()

    def _listed(self, bases: list[tuple[Base, str]]) -> None:
        self._bases = bases
        self._narrow()
        if self._answered and self.is_active:
            self.action_answer()

    def _narrow(self) -> None:
        typed = self.field.value.strip().lower()
        matches = [(base, note) for base, note in self._bases or () if typed in base.label.lower()]
        self._matches = sorted(matches, key=lambda match: match[0].label.lower() != typed)
        self._list.show([(cell(base.label), cell(note, "muted")) for base, note in self._matches])

    def _choose(self, typed: str) -> Callable[[], object]:
        if self._matches:
            return partial(self._load, self._matches[self._list.highlighted or 0][0])
        if not typed:
            raise UsageError("Nothing has been launched yet, and this folder has no task file")
        path = typed_path(typed)
        read_text(path, "task file", limit=MAX_YAML_BYTES)  # A wrong path must not clear the form.
        return partial(self._load, Base(plain(typed), path))
