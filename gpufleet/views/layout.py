"""Which columns fit a width, and how wide each is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Span, cell, cut_middle, fit, joined, text_of, text_width, width_of
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Row, Sort, View

NARROWEST_COLUMN = 6
LEAST_GROWS_FROM = 88  # in a wider table, each column's `least` grows in proportion
ROOMY_WIDTH = 100  # below it, columns are one space apart unless there is room for two

RowCells = Mapping[str, Cell]  # by column title


def row_cells(view: View[Any], columns: Sequence[Column[Any]], row: Row, context: ViewContext) -> RowCells:
    cells = {column.title: column.cell(row.record, context) for column in columns}
    if view.provider_of(row.record) in context.stale:
        return {title: tuple(Span(span.text, "muted") for span in spans) for title, spans in cells.items()}
    return cells


def heading(column: Column[Any], sort: Sort | None) -> Cell:
    if sort and sort.column == column.title:
        return cell(column.title + (glyphs.DESCENDING if sort.descending else glyphs.ASCENDING), "accent")
    return cell(column.title, "muted")


def measure(
    columns: Sequence[Column[Any]], rows: Sequence[RowCells], sort: Sort | None = None
) -> dict[str, int]:
    """The width that each column needs to show these rows whole."""
    return {
        column.title: max([width_of(heading(column, sort)), *(width_of(row[column.title]) for row in rows)])
        for column in columns
    }


def _fitted(spans: Cell, column: Column[Any], width: int) -> Cell:
    return fit(cut_middle(spans, width) if column.keeps_end else spans, width, column.align)


class Layout(NamedTuple):
    columns: Sequence[tuple[Column[Any], int]] = ()
    gap: int = 2

    def line(self, cells: RowCells) -> Cell:
        fitted = (_fitted(cells[column.title], column, width) for column, width in self.columns)
        return joined(fitted, " " * self.gap)

    def headings(self, sort: Sort | None = None) -> Cell:
        return self.line({column.title: heading(column, sort) for column, _ in self.columns})

    def column_at(self, x: int) -> Column[Any] | None:
        for column, width in self.columns:
            x -= width + self.gap
            if x < 0:
                return column
        return None


def arrange(
    columns: Sequence[Column[Any]], needs: Mapping[str, int], width: int | None, keep: str | None = None
) -> Layout:
    """Drop columns by priority, except `keep`, until the rest fit; then share out what is left."""
    if width is None:
        return Layout([(column, needs[column.title]) for column in columns])
    gap = 2 if width >= ROOMY_WIDTH else 1
    widths: dict[str, int] = {}
    spare = width + gap
    for column in sorted(columns, key=lambda it: 0 if it.title == keep else it.priority):
        least = _least(column, needs[column.title], width)
        if column.priority and column.title != keep and least + gap > spare:
            break
        widths[column.title] = least
        spare -= least + gap
    _shrink(widths, [it.title for it in columns if it.least and it.title in widths], -spare)
    _grow(widths, needs, spare)
    if sum(widths.values()) + 2 * (len(widths) - 1) <= width:
        gap = 2
    return Layout([(column, widths[column.title]) for column in columns if column.title in widths], gap)


def _least(column: Column[Any], need: int, table_width: int) -> int:
    if column.least is None:
        return need
    scaled = column.least * max(table_width, LEAST_GROWS_FROM) // LEAST_GROWS_FROM
    return min(need, max(scaled, text_width(column.title) + 1))


def _shrink(widths: dict[str, int], flexible: Sequence[str], excess: int) -> None:
    for _ in range(excess if flexible else 0):
        widest = max(flexible, key=widths.__getitem__)
        if widths[widest] > NARROWEST_COLUMN:
            widths[widest] -= 1


def _grow(widths: dict[str, int], needs: Mapping[str, int], spare: int) -> None:
    while spare > 0 and (short := [title for title in widths if widths[title] < needs[title]][:spare]):
        for title in short:
            widths[title] += 1
        spare -= len(short)


def table_lines(view: View[Any], context: ViewContext, rows: Sequence[Row], width: int | None) -> list[Cell]:
    """A whole table, headings first."""
    columns = view.columns_for(context)
    cells = [row_cells(view, columns, row, context) for row in rows]
    layout = arrange(columns, measure(columns, cells), width)
    return [layout.headings(), *map(layout.line, cells)]


def table_text(view: View[Any], context: ViewContext, rows: Sequence[Row], width: int | None) -> str:
    """As `table_lines`, without tones. A column's cells mostly repeat, so each is fitted once."""
    columns = view.columns_for(context)
    cells = {it.title: [heading(it, None), *(it.cell(row.record, context) for row in rows)] for it in columns}
    distinct = {title: set(column) for title, column in cells.items()}
    layout = arrange(columns, {title: max(map(width_of, some)) for title, some in distinct.items()}, width)
    texts = []
    for column, size in layout.columns:
        fitted = {it: text_of(_fitted(it, column, size)) for it in distinct[column.title]}
        texts.append(map(fitted.__getitem__, cells[column.title]))
    return "\n".join((" " * layout.gap).join(line).rstrip() for line in zip(*texts, strict=True))
