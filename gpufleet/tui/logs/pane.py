"""Draws the part of a log that is on screen. The work depends on its height, never on the log's length."""

import re
from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from rich.cells import chop_cells
from rich.color import Color
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpufleet.tui.logs.reader import LogBuffer, LogRow
from gpufleet.tui.theme import Palette, palette_of
from gpufleet.views.cells import Tone
from gpufleet.views.logs import Pen

# The basic colours are drawn in the theme's own, which can be read on its background.
_TONES: dict[int, Tone] = {0: "muted", 1: "bad", 2: "good", 3: "warning", 4: "busy", 6: "accent", 7: "text"}
_RANK_TONES: tuple[Tone, ...] = ("accent", "good", "warning", "busy")
_EMPHASES = {1: "bold", 2: "dim", 3: "italic", 4: "underline", 7: "reverse", 9: "strike"}
_CONSOLE = Console()


class Look(NamedTuple):
    palette: Palette
    width: int
    wrap: bool = False
    left: int = 0  # columns scrolled out of sight
    rank_digits: int = 0  # none: ranks are not shown
    needle: str = ""


def pattern_for(needle: str) -> re.Pattern[str]:
    """Plain text. Case matters only if it has a capital."""
    return re.compile(re.escape(needle), re.IGNORECASE if needle == needle.lower() else 0)


@lru_cache(maxsize=256)
def paint(row: LogRow, look: Look, is_match: bool = False) -> tuple[Strip, ...]:
    styles = look.palette.styles
    gutter = [Segment("▌" if is_match else " ", styles["warning"])]
    if look.rank_digits:
        tone = _RANK_TONES[row.rank % len(_RANK_TONES)]
        gutter += [Segment(f"{row.rank:>{look.rank_digits}}", styles[tone]), Segment(" │ ", styles["faint"])]
    room = max(2, look.width - Strip(gutter).cell_length)
    plain = row.line.text
    if not (row.line.pens or look.needle or look.left) and plain.isascii() and "\t" not in plain:
        parts = [plain[at : at + room] for at in range(0, len(plain) if look.wrap else 1, room)] or [""]
        return tuple(Strip([*gutter, Segment(part.ljust(room), styles["text"])]) for part in parts)
    text = _styled(row, look)
    if look.wrap:
        pieces = list(text.divide(list(accumulate(map(len, chop_cells(text.plain, room))))[:-1]))
    else:
        pieces = [text]
    left = 0 if look.wrap else look.left
    strips = (Strip(piece.render(_CONSOLE)).crop(left, left + room) for piece in pieces)
    return tuple(
        Strip([*gutter, *strip]).adjust_cell_length(look.width, styles["text"]).simplify() for strip in strips
    )


def _styled(row: LogRow, look: Look) -> Text:
    text = Text.assemble(*((piece, _style(pen, look.palette)) for piece, pen in row.line.pieces()), end="")
    if look.needle:
        for match in pattern_for(look.needle).finditer(row.line.text):
            text.stylize(look.palette.inverse_styles["warning"], *match.span())
    text.expand_tabs(8)
    return text


@lru_cache(maxsize=1024)
def _style(pen: Pen, palette: Palette) -> Style:
    emphases = pen.emphases
    if len(pen.foreground) == 1 and not pen.background and (tone := _TONES.get(pen.foreground[0] % 10)):
        style = palette.styles[tone]
    elif not pen.foreground and 2 in emphases:
        style, emphases = palette.styles["muted"], emphases - {2}
    else:
        style = palette.styles["text"] + Style(color=_colour(pen.foreground), bgcolor=_colour(pen.background))
    return style + Style.parse(" ".join(_EMPHASES[code] for code in emphases))


def _colour(codes: tuple[int, ...]) -> Color | None:
    match codes:
        case (code,):
            return Color.from_ansi(code % 10 + (8 if code >= 90 else 0))
        case (_, 5, index):
            return Color.from_ansi(index)
        case (_, 2, red, green, blue):
            return Color.from_rgb(red, green, blue)
    return None


class Position(NamedTuple):
    number: int  # of a row
    part: int = 0  # of a wrapped row


class LogPane(Widget):
    ALLOW_SELECT = False
    DEFAULT_CSS = "LogPane { width: 100%; height: 1fr; }"

    def __init__(self) -> None:
        super().__init__()
        self.wrap = False
        self.left = 0
        self.rank_digits = 0
        self.needle = ""
        self._strips: list[Strip] = []
        self.read_from(LogBuffer())

    def read_from(self, buffer: LogBuffer) -> None:
        self.buffer = buffer
        self._top: Position | None = None  # None: follow the end
        self._match: int | None = None

    @property
    def following(self) -> bool:
        return self._top is None

    def follow(self, on: bool = True) -> None:
        self._top, self._match = None if on else self.top(), None

    def top(self) -> Position:
        if self._top is None:
            return self._last_top()
        return max(self._top, Position(self.buffer.numbers().start))

    def move(self, rows: int) -> None:
        """Reaching the end follows it again."""
        top = self._moved(self.top(), rows)
        self._top = None if rows > 0 and top >= self._last_top() else top

    def to_start(self) -> None:
        self._top = Position(0)

    def find(self, step: int) -> tuple[int, int]:
        """Go to the next match in that direction, around the ends. Returns which it is, and of how many."""
        first, rows = self.buffer.rows()
        search = pattern_for(self.needle).search
        matches = [number for number, row in enumerate(rows, first) if search(row.line.text)]
        if not matches:
            self._match = None
            return 0, 0
        start = first + len(rows) if self.following else self.top().number - step
        start = start if self._match is None else self._match
        index = (bisect_right(matches, start) if step > 0 else bisect_left(matches, start) - 1) % len(matches)
        self._match = matches[index]
        self._top = min(self._moved(Position(self._match), -(self.size.height // 2)), self._last_top())
        found = search(rows[self._match - first].line.text)
        self.left = max(0, found.start() - 10) if found and found.end() > self.size.width - 10 else 0
        return index + 1, len(matches)

    def draw(self) -> None:
        number, part = self.top()
        strips: list[Strip] = []
        width, height = self.size
        while len(strips) < height and (parts := self._parts(number)):
            strips += parts[min(part, len(parts) - 1) :][: height - len(strips)]
            number, part = number + 1, 0
        before, self._strips = self._strips, strips
        rows = range(max(len(before), len(strips)))
        if changed := [y for y in rows if before[y : y + 1] != strips[y : y + 1]]:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_lines(self, crop: Region) -> list[Strip]:
        """Whole lines with no border or padding, so Textual's costly styling is skipped."""
        blank = Strip.blank(self.size.width, palette_of(self.app).styles["text"])
        strips = [self._strips[y] if y < len(self._strips) else blank for y in crop.line_range]
        background = self.background_colors[1]
        for line_filter in self.get_line_filters():
            strips = [strip.apply_filter(line_filter, background) for strip in strips]
        return [strip.crop(*crop.column_span) for strip in strips]

    def on_resize(self) -> None:
        self.draw()

    def _parts(self, number: int) -> tuple[Strip, ...]:
        row = self.buffer.row(number)
        palette = palette_of(self.app)
        look = Look(palette, self.size.width, self.wrap, self.left, self.rank_digits, self.needle)
        return paint(row, look, number == self._match) if row else ()

    def _height_of(self, number: int) -> int:
        return max(1, len(self._parts(number))) if self.wrap else 1

    def _last_top(self) -> Position:
        return self._moved(Position(self.buffer.numbers().stop), -self.size.height)

    def _moved(self, start: Position, rows: int) -> Position:
        numbers, number, part = self.buffer.numbers(), start.number, start.part + rows
        while part < 0 and number > numbers.start:
            number -= 1
            part += self._height_of(number)
        while number < numbers.stop and part >= self._height_of(number):
            part -= self._height_of(number)
            number += 1
        return Position(number, max(0, part))
