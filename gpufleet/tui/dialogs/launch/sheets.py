"""The dialogs behind the launch form: opening a task, and the preview."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from rich.cells import chop_cells

from gpufleet.documents import MAX_YAML_BYTES, dump_yaml, read_text
from gpufleet.errors import FleetError, UsageError
from gpufleet.fleet.actions.launch import Placement, describe_candidate, masked_request
from gpufleet.fleet.fleet import Fleet
from gpufleet.text import describe_gpus, plain
from gpufleet.tui.dialogs.asking import Question
from gpufleet.tui.dialogs.dialog import Dialog, bulleted, paragraphs
from gpufleet.tui.dialogs.launch.draft import Base
from gpufleet.tui.dialogs.saving import typed_path
from gpufleet.units import brief_duration
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell, spread

LISTED_FILES = 200
LISTED_ROWS = 10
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
    def __init__(self, bases: Sequence[tuple[Base, str]], load: Callable[[Base], object]) -> None:
        explanation = f"Type the path of a task file{', or choose below' if bases else ''}."
        super().__init__("Open a task", explanation, self._choose)
        self._bases = bases
        self._load = load
        self._position = 0

    def _matches(self) -> list[tuple[Base, str]]:
        typed = self.field.text.strip().lower()
        matches = [(base, note) for base, note in self._bases if typed in base.label.lower()]
        return sorted(matches, key=lambda match: match[0].label.lower() != typed)

    def _choose(self, typed: str) -> Callable[[], object]:
        if matches := self._matches():
            return partial(self._load, matches[self._position][0])
        if not typed:
            raise UsageError("Nothing has been launched yet, and this folder has no task file")
        path = typed_path(typed)
        read_text(path, "task file", limit=MAX_YAML_BYTES)  # A wrong path must not cost what is in the form.
        return partial(self._load, Base(plain(typed), path))

    def body(self, width: int) -> list[Cell]:
        rows = [
            spread(
                cell(f"{glyphs.CURSOR} {base.label}", "accent")
                if at == self._position
                else cell(f"  {base.label}"),
                cell(note, "muted"),
                width,
            )
            for at, (base, note) in enumerate(self._matches())
        ]
        first = max(0, self._position - LISTED_ROWS + 1)
        return [*super().body(width), *rows[first : first + LISTED_ROWS]]

    def keys(self) -> dict[str, str]:
        return {"↑↓": "choose", "enter": "open in place of the form", "esc": "cancel"}

    def press(self, key: str) -> None:
        if key in ("up", "down"):
            self._position = (self._position + (1 if key == "down" else -1)) % (len(self._matches()) or 1)
        else:
            super().press(key)

    def edited(self) -> None:
        super().edited()
        self._position = 0


class PreviewDialog(Dialog):
    """Building one raises FleetError if there is nowhere to launch."""

    WIDEST = 100

    def __init__(self, fleet: Fleet, placement: Placement) -> None:
        plan = fleet.launcher.preview(placement)
        where = describe_candidate(placement.expected) if placement.expected else plan.offer.provider
        super().__init__(f"What would be sent: {where}")
        self._changes = [*(f"Policy: {change}" for change in placement.request.changes), *plan.changes]
        self._warnings = fleet.launcher.warnings(placement, plan)
        self._request = dump_yaml(masked_request(plan)).splitlines()

    def body(self, width: int) -> list[Cell]:
        lines: list[Cell] = []
        for change in self._changes:
            lines += bulleted(cell(glyphs.MARK, "accent"), paragraphs(change, width - 2))
        for warning in self._warnings:
            lines += bulleted(cell(glyphs.WARNING, "warning"), paragraphs(warning, width - 2, "warning"))
        lines.append(())
        for line in self._request:
            indented = " " * (len(line) - len(line.lstrip(" "))) + plain(line).lstrip()
            lines += map(_with_key_dimmed, chop_cells(indented, width) or [""])
        return lines


def _with_key_dimmed(line: str) -> Cell:
    key, colon, value = f"{line} ".partition(": ")
    return cell(key + colon.strip(), "muted") + cell(f" {value}".rstrip()) if colon else cell(line)
