"""The selected row and the marked ones. They are held by id, so a refresh never moves them to another row."""

from gpufleet.views.sorting import SortedRows
from gpufleet.views.table import Row


class Cursor:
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
