"""Thin borders that carry a title and a status, and so cost no further rows."""

from collections.abc import Sequence

from gpufleet.tui.canvas import Highlight, Line
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Span, cell, cut, fit, width_of

FRAME_WIDTH = 4  # a border and a space on each side
FRAME_HEIGHT = 2

_SIDE, _THUMB, _SPACE = Span("│", "border"), Span("┃", "muted"), Span(" ")


def _padded(label: Cell, room: int) -> Cell:
    return (_SPACE, *cut(label, room - 2), _SPACE) if label and room > 4 else ()


def _edge(corners: str, left: Cell, right: Cell, width: int) -> Line:
    left = _padded(left, width - 4)
    right = _padded(right, width - 4 - width_of(left))
    rule = glyphs.RULE * (width - 4 - width_of(left) - width_of(right))
    start, end = cell(corners[0] + glyphs.RULE, "border"), cell(glyphs.RULE + corners[1], "border")
    return Line(start + left + cell(rule, "border") + right + end)


def top(title: Cell, status: Cell, width: int) -> Line:
    return _edge("╭╮", title, status, width)


def divider(title: Cell, width: int) -> Line:
    return _edge("├┤", title, (), width)


def bottom(note: Cell, status: Cell, width: int) -> Line:
    return _edge("╰╯", note, status, width)


def inner(body: Cell, *, lead: Span = _SPACE, selected: bool = False, thumb: bool = False) -> Line:
    """`body` must already have the frame's inner width."""
    spans = (_SIDE, lead, *body, _SPACE, _THUMB if thumb else _SIDE)
    return Line(spans, (Highlight(range(1, len(spans) - 1)),) if selected else ())


def thumb_rows(first: int, shown: int, total: int) -> range:
    """The rows at which the right border shows where a long list is scrolled to."""
    if total <= shown or shown <= 0:
        return range(0)
    length = max(1, shown * shown // total)
    start = round((shown - length) * first / (total - shown))
    return range(start, start + length)


def filled(lines: Sequence[Cell], width: int, height: int, thumb: range = range(0)) -> list[Line]:
    rows = [*lines[: max(0, height)], *[()] * (height - len(lines))]
    return [inner(fit(row, width - FRAME_WIDTH), thumb=y in thumb) for y, row in enumerate(rows)]


def pane(title: Cell, status: Cell, lines: Sequence[Cell], width: int, height: int) -> list[Line]:
    return [top(title, status, width), *filled(lines, width, height - FRAME_HEIGHT), bottom((), (), width)]
