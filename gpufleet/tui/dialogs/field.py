"""One line of text that the user edits."""

import re

from gpufleet.secret import redact
from gpufleet.text import plain
from gpufleet.tui.canvas import Line
from gpufleet.tui.prompt import Prompt
from gpufleet.views.cells import Cell, cell, fit, text_width

CARET = "▏"


class Field(Prompt):
    """Edits as the filter does, but takes text of any length: a command must never be cut short."""

    def __init__(self, text: str = "", sign: str = "") -> None:
        super().__init__(sign, text)

    def changed(self) -> None:
        """Its owner reads `text` after each key."""

    def press(self, key: str) -> None:
        if len(key) == 1:
            self.insert(key)

    def insert(self, text: str) -> None:
        # Pasted lines stay separate commands, unless a backslash joins them.
        lines = re.sub(r"\\(\r\n?|\n)", " ", text).splitlines()
        self._before += text if text.isprintable() else "; ".join(filter(None, map(plain, lines)))

    def lines(self, width: int, height: int) -> list[Line]:
        return [Line(cell(f" {self._sign}", "accent") + self.shown(width - 2))]

    def shown(self, width: int, *, focused: bool = True, placeholder: Cell = ()) -> Cell:
        """Exactly `width` columns, scrolled to the caret."""
        caret = cell(CARET, "accent") if focused else ()
        if not self.text:
            return fit(caret + placeholder, width)
        if not focused:
            return fit(cell(redact(self.text), "strong"), width)
        before = redact(self._before)[-width:]
        while before and text_width(before) > width - 2:
            before = before[1:]
        return fit(cell(before, "strong") + caret + cell(redact(self._after), "strong"), width)
