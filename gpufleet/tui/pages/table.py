"""The one table that shows every view. Only the rows on screen are drawn."""

from collections.abc import Sequence
from typing import Any

from gpufleet.model import Problem
from gpufleet.tui import frames
from gpufleet.tui.canvas import Line
from gpufleet.tui.pages.page import Page
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Span, cell, cut, fit, joined, wrap
from gpufleet.views.context import ViewContext
from gpufleet.views.details import problem_lines
from gpufleet.views.drilldown import node_ids_in, problem_of
from gpufleet.views.layout import Layout, RowCells, arrange, measure, row_cells
from gpufleet.views.sorting import SortedRows
from gpufleet.views.table import Column, Row, Sort, TargetRows, View, why_empty

HEADING_ROWS = 2  # the top border and the columns' titles
MEASURED_ROWS = 64  # a table this short is measured whole, so that scrolling never moves its columns
EXPLAIN_FROM_HEIGHT = 12
SELF_EXPLAINING_WIDTH = 140  # a row this wide has room for a simple problem


class Cursor:
    """The selected row and the marked ones. They are held by id, so a refresh never moves them."""

    def __init__(self, table: SortedRows) -> None:
        self.position = 0
        self.marks: dict[str, Row] = {}  # by id
        self.moved = False  # by the user
        self._table = table
        self._selected: Row | None = None

    @property
    def rows(self) -> list[Row]:
        return self._table.rows

    @property
    def row(self) -> Row | None:
        """None once the selected row is gone, until the user picks another."""
        row = self.rows[self.position] if self.rows else None
        return row if row and self._selected and row.id == self._selected.id else None

    @property
    def marked(self) -> list[Row]:
        positions = map(self._table.position_of, self.marks.values())
        return [self.rows[at] for at in sorted(at for at in positions if at is not None)]

    def follow(self) -> None:
        """Call it when the rows change. A row that has left the table loses its mark."""
        self.position = max(0, min(self.position, len(self.rows) - 1))
        self.marks = {row.id: row for row in self.marked}
        if self._selected is None or not self.rows:
            self.select(0)
        elif not self.row and (position := self._table.position_of(self._selected)) is not None:
            self.position = position

    def select(self, position: int) -> None:
        self.position = max(0, min(position, len(self.rows) - 1))
        self._selected = self.rows[self.position] if self.rows else None

    def move(self, rows: int) -> None:
        # The row after a vanished one has already moved up into its place.
        self.select(self.position + rows - (rows > 0 and not self.row))
        self.moved = True

    def toggle_mark(self) -> None:
        if (row := self.row) and not self.marks.pop(row.id, None):
            self.marks[row.id] = row

    def toggle_marks(self, rows: Sequence[Row]) -> None:
        all_marked = all(row.id in self.marks for row in rows)
        self.marks = {} if all_marked else {row.id: row for row in rows}


class TablePage(Page):
    def __init__(self, view: View[Any], context: ViewContext, sort: Sort | None = None) -> None:
        super().__init__(context)
        self.view, self.title, self.sort = view, view.title, sort
        self._table = SortedRows(view, sort)
        self.cursor = Cursor(self._table)
        self._first = 0  # the row at the top of the screen
        self._columns: Sequence[Column[Any]] = ()
        self._needs: dict[str, int] = {}  # They only grow, so that columns keep still as figures change.
        self._layout, self._width = Layout(), 0
        self._cells: dict[str, RowCells] = {}
        self._earlier_cells: dict[str, RowCells] = {}  # Most rows look the same in the next snapshot,
        self._bodies: dict[str, Cell] = {}  # and keep their fitted line.

    @property
    def record(self) -> object | None:
        row = self.cursor.row
        return row.record if row else None

    @property
    def node_ids(self) -> list[str]:
        records = (row.record for row in self.cursor.rows[self._first : self._first + self.page_rows])
        return list(dict.fromkeys(it for record in records for it in node_ids_in(record)))

    def update(self, context: ViewContext) -> None:
        was_loading = self._still_loading()  # The last provider's rows come as the loading ends.
        before, self.context = self.context, context
        self._table.update(context)
        columns, self._columns = self._columns, self.view.columns_for(context)
        # A filter changes which nodes and jobs are shown, but not how each looks.
        is_same = before.snapshot is context.snapshot and before.show_all == context.show_all
        if columns != self._columns:
            self._earlier_cells, self._cells, self._width = {}, {}, 0
        elif not (is_same and isinstance(self.view.rows, TargetRows)):
            self._earlier_cells, self._cells = self._cells, {}
            self._bodies = {id: body for id, body in self._bodies.items() if id in self._earlier_cells}
        self.cursor.follow()
        if not self.cursor.moved and (was_loading or self._still_loading()):
            self.cursor.select(0)

    def _still_loading(self) -> bool:
        return any(provider.status == "loading" for provider in self.context.snapshot.providers)

    def move(self, rows: int) -> None:
        self.cursor.move(rows)

    def scroll(self, rows: int) -> None:
        """The cursor comes along only as far as it must to stay in sight."""
        self._first = max(0, min(self._first + rows, len(self.cursor.rows) - self.page_rows))
        in_sight = max(self._first, min(self.cursor.position, self._first + self.page_rows - 1))
        if in_sight != self.cursor.position:
            self.pick(in_sight)

    def pick(self, position: int) -> None:
        self.cursor.select(position)
        self.cursor.moved = True

    def click(self, x: int, y: int) -> bool:
        """Sort by a title or select a row, and say whether it was a row."""
        position = self._first + y - HEADING_ROWS
        if y == HEADING_ROWS - 1 and (column := self._layout.column_at(x - 2)) and column.key:
            again = self.sort and self.sort.column == column.title
            self.reverse_sort() if again else self._sort_by(Sort(column.title, column.largest_first))
        elif 0 <= y - HEADING_ROWS < self.page_rows and position < len(self.cursor.rows):
            self.pick(position)
            return True
        return False

    def step_sort(self, step: int) -> None:
        """Past either end is the view's own order."""
        sorts = [None, *(Sort(it.title, it.largest_first) for it in self._columns if it.key)]
        titles = [sort and sort.column for sort in sorts]
        at = titles.index(self.sort.column) if self.sort and self.sort.column in titles else 0
        self._sort_by(sorts[(at + step) % len(sorts)])

    def reverse_sort(self) -> None:
        sort = self.sort or next(Sort(column.title) for column in self._columns if column.key)
        self._sort_by(sort._replace(descending=not sort.descending))

    def _sort_by(self, sort: Sort | None) -> None:
        self.sort, self._width = sort, 0
        self._table.sort_by(sort, self.context)
        self.cursor.select(0)  # People sort to see what comes first.

    def lines(self, trail: Cell, width: int, height: int) -> list[Line]:
        explanation = self._explanation(width, height)
        self.page_rows = shown = max(1, height - HEADING_ROWS - 1 - len(explanation))
        total, position = len(self.cursor.rows), self.cursor.position
        self._first = max(0, min(max(self._first, position - shown + 1), position, total - shown))
        rows = self.cursor.rows[self._first : self._first + shown]
        self._fit_columns(self.cursor.rows if total <= MEASURED_ROWS else rows, width - frames.FRAME_WIDTH)
        if rows:
            thumb = frames.thumb_rows(self._first, shown, total)
            body = [self._line(row, self._first + y, y in thumb) for y, row in enumerate(rows)]
            headings = frames.filled([self._layout.headings(self.sort)], width, 1)
            body = headings + body + frames.filled([], width, shown - len(rows))
        else:
            reason = wrap(self._why_empty(self.view.empty), self._width, "muted")
            body = frames.filled(reason, width, shown + 1)
        place = cell(f"{position + 1}/{total}" if total > shown else None, "muted")
        head = frames.top(trail + self._heading(), self._status(), width)
        return [head, *body, *explanation, frames.bottom((), place, width)]

    def _fit_columns(self, rows: Sequence[Row], width: int) -> None:
        undrawn = (row for row in rows if row.id not in self._cells)
        new = {row.id: row_cells(self.view, self._columns, row, self.context) for row in undrawn}
        self._cells |= new
        changed = {id: cells for id, cells in new.items() if cells != self._earlier_cells.get(id)}
        for id in changed:
            self._bodies.pop(id, None)
        needs = measure(self._columns, list(changed.values()), self.sort)
        needs = {title: max(need, self._needs.get(title, 0)) for title, need in needs.items()}
        if (needs, width) != (self._needs, self._width):
            self._needs, self._width, self._bodies = needs, width, {}
            self._layout = arrange(self._columns, needs, width, keep=self.sort.column if self.sort else None)

    def _line(self, row: Row, position: int, thumb: bool) -> Line:
        if row.id not in self._bodies:
            self._bodies[row.id] = fit(self._layout.line(self._cells[row.id]), self._width)
        selected = position == self.cursor.position and self.cursor.row is not None
        lead = Span(glyphs.CURSOR, "accent") if selected else Span(" ")
        lead = Span(glyphs.MARK, "warning") if row.id in self.cursor.marks else lead
        return frames.inner(self._bodies[row.id], lead=lead, selected=selected, thumb=thumb)

    def _heading(self) -> Cell:
        count = cell(f"{len(self.cursor.rows):,}", "strong")
        narrowed = cell(f"/{self.filter_text}" if self.filter_text else None, "warning")
        return joined((cell(self.title, "accent"), count, narrowed))

    def _status(self) -> Cell:
        marks = len(self.cursor.marks)
        notes = (
            cell("the selected row is gone" if self.cursor.rows and not self.cursor.row else None, "muted"),
            cell(f"{glyphs.MARK} {marks} marked" if marks else None, "warning"),
            cell("all rows" if self.context.show_all else None, "muted"),
        )
        return joined(notes, " · ")

    def _why_empty(self, usual: str) -> str:
        return "Loading…" if self._still_loading() else why_empty(self.context, usual)

    def _explanation(self, width: int, height: int) -> list[Line]:
        """The whole of the selected row's problem, of which the row has room for only a few words."""
        problem = problem_of(self.record, self.context)
        if problem is None or height < EXPLAIN_FROM_HEIGHT:
            return []
        lines = problem_lines(problem, width - frames.FRAME_WIDTH)
        spare = height - len(self.cursor.rows) - HEADING_ROWS - 2
        if len(lines) > spare and not problem.details and width >= SELF_EXPLAINING_WIDTH:
            return []
        room = max(spare, height // (4 if isinstance(self.record, Problem) else 7), 2)
        if len(lines) > room:
            lines[room - 1 :] = [cut(lines[room - 1] + cell(" …", "muted"), width - frames.FRAME_WIDTH)]
        return [frames.divider(cell(problem.name, "strong"), width), *frames.filled(lines, width, len(lines))]
