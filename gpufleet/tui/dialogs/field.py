"""A line of a dialog that the user types into."""

import re

from gpufleet.secret import redact
from gpufleet.text import plain
from gpufleet.tui.editing import EditedLine
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell, fit, tail

CARET = "▏"


def on_one_line(text: str) -> str:
    """Safe to show, with a mark for each line break."""
    marked = redact(text).replace("\n", glyphs.LINE_BREAK).replace("\t", " ")
    return "".join(filter(str.isprintable, marked))


class Field(EditedLine):
    """It takes text of any length: a command must never be cut short."""

    def __init__(self, text: str = "", *, keeps_lines: bool = False) -> None:
        super().__init__(text)
        self._keeps_lines = keeps_lines  # Joined up, a script's first comment would swallow the rest.

    def insert(self, text: str) -> None:
        parts = re.split(r"([\n\t])", re.sub(r"\r\n?", "\n", text).rstrip("\n"))
        parts[::2] = [part if part.isprintable() else plain(part) for part in parts[::2]]
        if not self._keeps_lines:
            parts[1::2] = " " * len(parts[1::2])
        super().insert("".join(parts))

    def shown(self, width: int, *, focused: bool = True, placeholder: Cell = ()) -> Cell:
        """Exactly `width` columns, scrolled to the caret."""
        caret = cell(CARET, "accent") if focused else ()
        if not self.text:
            return fit(caret + placeholder, width)
        if not focused:
            return fit(cell(on_one_line(self.text), "strong"), width)
        before = tail(on_one_line(self.before), width - 2)
        return fit(cell(before, "strong") + caret + cell(on_one_line(self.after), "strong"), width)
