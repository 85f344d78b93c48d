"""The part of a log that is in sight. Its work depends on its height, never on the log's length."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpufleet.tui.logs.buffer import LogBuffer
from gpufleet.tui.logs.painting import Look, paint, pattern_for
from gpufleet.tui.theme import palette_of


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
        self.sought = ""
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
        search = pattern_for(self.sought).search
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
        while len(strips) < self.size.height and (parts := self._parts(number)):
            strips += parts[min(part, len(parts) - 1) :][: self.size.height - len(strips)]
            number, part = number + 1, 0
        before, self._strips = self._strips, strips
        rows = range(max(len(before), len(strips)))
        if changed := [y for y in rows if before[y : y + 1] != strips[y : y + 1]]:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        if y < len(self._strips):
            return self._strips[y]
        return Strip.blank(self.size.width, palette_of(self.app).styles["text"])

    def on_resize(self) -> None:
        self.draw()

    def _parts(self, number: int) -> tuple[Strip, ...]:
        row = self.buffer.row(number)
        look = Look(
            palette_of(self.app), self.size.width, self.wrap, self.left, self.rank_digits, self.sought
        )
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
