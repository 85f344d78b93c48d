"""What all dialogs share: a frame over the dimmed view, keys that never reach that view, and scrolling."""

from collections.abc import Sequence
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.screen import ModalScreen

from gpufleet.text import plain_lines
from gpufleet.tui import frames
from gpufleet.tui.canvas import Canvas, Line
from gpufleet.tui.editing import key_of
from gpufleet.tui.hints import hint_lines
from gpufleet.views.cells import Cell, Span, Tone, cell, wrap

SMALLEST_WIDTH = 24
_FAR = 10**9
_SCROLLS = {"down": 1, "j": 1, "up": -1, "k": -1, "pagedown": 10, "pageup": -10, "end": _FAR, "home": -_FAR}


def paragraphs(text: str, width: int, tone: Tone = "text") -> list[Cell]:
    return [line for paragraph in plain_lines(text).splitlines() for line in wrap(paragraph, width, tone)]


def bulleted(mark: Cell, lines: Sequence[Cell]) -> list[Cell]:
    """The lines, two columns in, with a mark beside the first."""
    return [(mark + cell(" ") if number == 0 else cell("  ")) + line for number, line in enumerate(lines)]


class Dialog(ModalScreen[None], inherit_bindings=False):
    """A subclass gives its `body` and `keys`, and handles `press`."""

    DEFAULT_CSS = "Dialog { overflow: hidden hidden; }"
    WIDEST: ClassVar[int] = 76
    TAKES_TYPING_AHEAD: ClassVar[bool] = False  # never for a confirmation, which must be seen first

    def __init__(self, heading: str, tone: Tone = "accent") -> None:
        super().__init__()
        self.heading = heading
        self.tone = tone
        self.canvas = Canvas()
        self._first = 0

    def body(self, width: int) -> list[Cell]:
        return []

    def keys(self) -> dict[str, str]:
        return {"esc": "close"}

    def key_lines(self, width: int) -> list[Line]:
        return [frames.around(line, width) for line in hint_lines(self.keys(), width - frames.FRAME_WIDTH)]

    def click(self, name: str) -> None:
        self.press(name)

    def wheel(self, rows: int) -> None:
        self._first += rows

    def press(self, key: str) -> None:
        if key in ("escape", "enter", "q"):
            self.dismiss()
        self._first += _SCROLLS.get(key, 0)

    def lines(self, width: int, height: int) -> list[Line]:
        inner = width - frames.FRAME_WIDTH
        body, footer = self.body(inner), [*frames.filled([], width, 1), *self.key_lines(width)]
        shown = min(len(body), max(1, height - frames.FRAME_HEIGHT - len(footer)))
        self._first = max(0, min(self._first, len(body) - shown))
        more = cell("↑↓ more", "warning") if shown < len(body) else ()
        thumb = frames.thumb_rows(self._first, shown, len(body))
        return [
            frames.top(cell(self.heading, self.tone), (), width),
            *frames.filled(body[self._first :], width, shown, thumb),
            *footer,
            frames.bottom((), more, width),
        ]

    def draw(self) -> None:
        width = max(SMALLEST_WIDTH, min(self.WIDEST, self.app.size.width))
        lines = [self._tinted(line) for line in self.lines(width, self.app.size.height)]
        self.canvas.styles.width, self.canvas.styles.height = width, len(lines)
        self.canvas.show(lines)

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self.draw()

    def on_resize(self) -> None:
        self.draw()

    def on_screen_resume(self) -> None:
        self.draw()

    def on_key(self, event: events.Key) -> None:
        event.stop()
        if self.is_active:  # Otherwise it was typed as this dialog was closing.
            self.press(key_of(event))
            self.draw()

    def on_click(self, event: events.Click) -> None:
        # The second click of the pair that opened this dialog is not meant for it.
        if self.is_active and event.chain == 1 and (name := self.canvas.command_under(event)):
            self.click(name)
            self.draw()

    def on_mouse_scroll_down(self) -> None:
        self.wheel(1)
        self.draw()

    def on_mouse_scroll_up(self) -> None:
        self.wheel(-1)
        self.draw()

    def _tinted(self, line: Line) -> Line:
        spans = (Span(span.text, self.tone) if span.tone == "border" else span for span in line.spans)
        return line._replace(spans=tuple(spans))
