"""The line at the bottom that takes typing: the filter and the command palette.

It is no Textual `Input`, which gains the focus a moment late: the `x` of a quickly typed `/x` must never
be taken for a command.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gpufleet.errors import UsageError
from gpufleet.text import plain
from gpufleet.tui import frames
from gpufleet.tui.canvas import Line
from gpufleet.tui.choices import Choice, matching
from gpufleet.tui.editing import EditedLine
from gpufleet.tui.keys import Keymap, sentence_case
from gpufleet.tui.navigation import Navigator
from gpufleet.views.cells import Cell, Span, cell, fit, spread, tail, width_of, wrap

LONGEST_TEXT = 500
PALETTE_ROWS = 8


class Prompt(EditedLine, ABC):
    def __init__(self, sign: str) -> None:
        super().__init__()
        self.open = True
        self._sign = sign

    @abstractmethod
    def changed(self) -> None: ...

    @abstractmethod
    def command(self, key: str) -> None:
        """A key that does not edit the text."""

    @abstractmethod
    def lines(self, width: int, height: int) -> list[Line]: ...

    def insert(self, text: str) -> None:
        super().insert((text if text.isprintable() else plain(text))[: LONGEST_TEXT - len(self.text)])

    def paste(self, text: str) -> None:
        self.insert(text)
        self.changed()

    def press(self, key: str) -> None:
        text = self.text
        if not self.edit(key):
            self.command(key)
        elif self.text != text:
            self.changed()

    def _input_line(self, hint: Cell, width: int) -> Line:
        line = Line((Span(f" {self._sign}", "accent"), Span(tail(self.before, width - 5), "strong")))
        line = line.then(cell(self.after[:1] or " ", "accent"), inverse=True)
        line = line.then(cell(self.after[1:], "strong"))
        room = width - width_of(line.spans) - 1
        return line.then(fit(hint, room, "right")) if width_of(hint) + 2 <= room else line


class FilterPrompt(Prompt):
    """The table narrows with every key."""

    def __init__(self, navigator: Navigator) -> None:
        super().__init__("/")
        self._navigator, self._error = navigator, ""
        self._previous = navigator.page.filter_text

    def changed(self) -> None:
        try:
            self._navigator.set_filter(self.text)
            self._error = ""
        except UsageError as error:
            self._error = str(error)

    def command(self, key: str) -> None:
        if key in ("up", "down"):
            self._navigator.page.move(1 if key == "down" else -1)
        elif key == "tab" and not self.text:
            self.paste(self._previous)
        elif key == "escape":
            self._navigator.set_filter("")
            self.open = False
        elif key == "enter" and not self._error:
            self.changed()
            self.open = False

    def lines(self, width: int, height: int) -> list[Line]:
        hint = cell("h100   provider:prod   status:ready   !text", "faint")
        if self._previous and not self.text:
            hint = cell("tab", "accent") + cell(f" edit /{self._previous}", "muted")
        error = [Line(cell(" ") + line) for line in wrap(self._error, width - 2, "bad")]
        return [*error, self._input_line(hint, width)]


class PalettePrompt(Prompt):
    """Every command that applies now, by name."""

    def __init__(self, choices: Sequence[Choice], keymap: Keymap) -> None:
        super().__init__(":")
        self.chosen: str | None = None
        self._choices, self._keymap = choices, keymap
        self._matches, self._position = list(choices), 0

    def changed(self) -> None:
        self._matches, self._position = matching(self._choices, self.text, self._keymap), 0

    def command(self, key: str) -> None:
        step = {"down": 1, "tab": 1, "ctrl+n": 1, "up": -1, "shift+tab": -1, "ctrl+p": -1}.get(key)
        if step and self._matches:
            self._position = (self._position + step) % len(self._matches)
        elif key == "enter" and self._matches:
            self.chosen, self.open = self._matches[self._position].name, False
        elif key == "escape":
            self.open = False

    def lines(self, width: int, height: int) -> list[Line]:
        shown = max(1, min(PALETTE_ROWS, height // 3))
        first = max(0, self._position - shown + 1)
        rows = [self._row(it, at, width) for at, it in enumerate(self._matches)][first : first + shown]
        nothing = [] if rows else [cell("No such command here.", "muted")]
        return [
            frames.top(cell("Commands", "accent"), (), width),
            *rows,
            *frames.filled(nothing, width, shown - len(rows)),
            frames.bottom((), (), width),
            self._input_line(cell("↑↓ choose   enter run   esc close", "faint"), width),
        ]

    def _row(self, choice: Choice, position: int, width: int) -> Line:
        keys = cell(" ".join(self._keymap.keys_of(choice.name)), "accent")
        text = sentence_case((choice.action or self._keymap.commands[choice.name]).help)
        label = fit(cell(choice.name, "strong"), 15) + cell(text, "muted")
        return frames.inner(
            spread(label, keys, width - frames.FRAME_WIDTH), selected=position == self._position
        )
