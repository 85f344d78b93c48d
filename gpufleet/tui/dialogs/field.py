"""A line of a dialog that the user types into."""

import re

from gpufleet.secret import redact
from gpufleet.text import plain
from gpufleet.tui.editing import EditedLine
from gpufleet.views.cells import Cell, cell, fit, tail

CARET = "▏"


class Field(EditedLine):
    """It takes text of any length: a command must never be cut short."""

    def insert(self, text: str) -> None:
        # Pasted lines stay separate commands, unless a backslash joins them.
        lines = re.sub(r"\\(\r\n?|\n)", " ", text).splitlines()
        super().insert(text if text.isprintable() else "; ".join(filter(None, map(plain, lines))))

    def shown(self, width: int, *, focused: bool = True, placeholder: Cell = ()) -> Cell:
        """Exactly `width` columns, scrolled to the caret."""
        caret = cell(CARET, "accent") if focused else ()
        if not self.text:
            return fit(caret + placeholder, width)
        if not focused:
            return fit(cell(redact(self.text), "strong"), width)
        before = tail(redact(self.before), width - 2)
        return fit(cell(before, "strong") + caret + cell(redact(self.after), "strong"), width)
