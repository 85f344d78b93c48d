"""The one table that shows every view. Only the rows on screen are worked out."""

from collections.abc import Sequence
from typing import Any

from gpufleet.model import Job, Node, Problem
from gpufleet.tui import frames
from gpufleet.tui.canvas import Line
from gpufleet.tui.pages.cursor import Cursor
from gpufleet.tui.pages.page import Page
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Span, cell, cut, fit, joined, wrap
from gpufleet.views.context import ViewContext
from gpufleet.views.details import problem_lines
from gpufleet.views.drilldown import problem_of
from gpufleet.views.layout import Layout, RowCells, arrange, measure, row_cells
from gpufleet.views.sorting import SortedRows
from gpufleet.views.table import Column, Row, Sort, View, why_empty

HEADING_ROWS = 2  # the top border and the columns' titles
MEASURED_ROWS = 64  # a table this short is measured whole, so that scrolling never moves its columns
EXPLAIN_FROM_HEIGHT = 12
SELF_EXPLAINING_WIDTH = 140  # a row this wide has room for a simple problem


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
        self._bodies: dict[str, Cell] = {}

    @property
    def record(self) -> object | None:
        row = self.cursor.row
        return row.record if row else None

    @property
    def node_ids(self) -> list[str]:
        found: list[str] = []
        for row in self.cursor.rows[self._first : self._first + self.page_rows]:
            subject = row.record[0] if isinstance(row.record, tuple) else row.record
            found += (subject.id,) if isinstance(subject, Node) else ()
            found += subject.nodes if isinstance(subject, Job) else ()
        return list(dict.fromkeys(found))

    def update(self, context: ViewContext) -> None:
        was_loading = self._still_loading()  # The last provider's rows come as the loading ends.
        self.context = context
        self._table.update(context)
        self._columns = self.view.columns_for(context)
        self._cells, self._width = {}, 0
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
        at = next(
            (at for at, it in enumerate(sorts) if it and self.sort and it.column == self.sort.column), 0
        )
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
            body = frames.filled(
                wrap(self._why_empty(self.view.empty), self._width, "muted"), width, shown + 1
            )
        place = cell(f"{position + 1}/{total}" if total > shown else None, "muted")
        head = frames.top(trail + self._heading(), self._status(), width)
        return [head, *body, *explanation, frames.bottom((), place, width)]

    def _fit_columns(self, rows: Sequence[Row], width: int) -> None:
        new = {
            it.id: row_cells(self.view, self._columns, it, self.context)
            for it in rows
            if it.id not in self._cells
        }
        self._cells |= new
        needs = measure(self._columns, list(new.values()), self.sort)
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
            lines = [
                *lines[: room - 1],
                cut(lines[room - 1] + cell(" …", "muted"), width - frames.FRAME_WIDTH),
            ]
        return [frames.divider(cell(problem.name, "strong"), width), *frames.filled(lines, width, len(lines))]
