"""The widget that the dashboard is drawn on. It repaints only what changed: a still screen sends nothing."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from rich.segment import Segment
from textual import events
from textual.filter import ANSIToTruecolor, LineFilter
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpufleet.tui.theme import Palette, palette_of
from gpufleet.views.cells import Cell, width_of

SPARE_STRIPS = 16  # Dropping those that left the screen hashes every line, so it is not done at each key.


class Highlight(NamedTuple):
    spans: range
    kind: Literal["selected", "inverse"] = "selected"


class Link(NamedTuple):
    columns: range
    command: str


class Line(NamedTuple):
    spans: Cell = ()
    highlights: tuple[Highlight, ...] = ()
    links: tuple[Link, ...] = ()

    def then(self, spans: Cell, *, command: str | None = None, inverse: bool = False) -> "Line":
        """This line with more at its end, on which a click runs `command`."""
        count, column = len(self.spans), width_of(self.spans)
        highlight = (Highlight(range(count, count + len(spans)), "inverse"),) if inverse else ()
        link = (Link(range(column, column + width_of(spans)), command),) if command else ()
        return Line(self.spans + spans, self.highlights + highlight, self.links + link)


def _strip(line: Line, width: int, palette: Palette) -> Strip:
    styles = [palette.styles[span.tone] for span in line.spans]
    for spans, kind in line.highlights:
        lit = palette.selected_styles if kind == "selected" else palette.inverse_styles
        for position in spans:
            styles[position] = lit[line.spans[position].tone]
    segments = [Segment(span.text, style) for span, style in zip(line.spans, styles, strict=True)]
    return Strip(Segment.simplify(segments)).adjust_cell_length(width, palette.styles["text"])


def _line_filters(widget: Widget) -> list[LineFilter]:
    """Without the one that turns ANSI colours to RGB: a palette has none, unless they are meant to stay."""
    return [
        it
        for it in widget.get_line_filters()
        if palette_of(widget.app).ansi or not isinstance(it, ANSIToTruecolor)
    ]


class Canvas(Widget):
    ALLOW_SELECT = False
    DEFAULT_CSS = "Canvas { width: 100%; height: 1fr; }"

    def __init__(self, on_resize: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self._resized = on_resize
        self.lines: Sequence[Line] = ()
        self._strips: dict[Line, Strip] = {}  # of the lines on screen, which scrolling reuses
        self._rows: dict[int, Strip] = {}  # Textual asks for every row, though few have changed.
        self._drawn_for: tuple[int, Palette, list[LineFilter]] | None = None

    def show(self, lines: Sequence[Line]) -> None:
        before, self.lines = self.lines, lines
        if len(self._strips) > len(lines) + SPARE_STRIPS:
            self._strips = {line: strip for line in lines if (strip := self._strips.get(line)) is not None}
        if len(before) != len(lines):
            self._rows = {}
            self.refresh()
        elif changed := [y for y, (old, new) in enumerate(zip(before, lines, strict=True)) if old != new]:
            for y in changed:
                self._rows.pop(y, None)
            width = self.size.width
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def on_resize(self) -> None:
        self._resized()

    def command_under(self, click: events.Click) -> str | None:
        x, y = click.screen_offset - self.region.offset
        links = self.lines[y].links if 0 <= y < len(self.lines) else ()
        return next((link.command for link in links if x in link.columns), None)

    def render_lines(self, crop: Region) -> list[Strip]:
        """Whole lines with no border or padding, so Textual's costly styling is skipped."""
        width, palette, filters = drawn_for = self.size.width, palette_of(self.app), _line_filters(self)
        if drawn_for != self._drawn_for:
            self._drawn_for, self._strips, self._rows = drawn_for, {}, {}
        for y in (y for y in crop.line_range if y not in self._rows):
            line = self.lines[y] if y < len(self.lines) else Line()
            if (strip := self._strips.get(line)) is None:
                strip = self._strips[line] = _strip(line, width, palette)
            for line_filter in filters:
                strip = strip.apply_filter(line_filter, self.background_colors[1])
            self._rows[y] = strip
        left, right = crop.column_span
        return [self._rows[y].crop(left, right) for y in crop.line_range]
