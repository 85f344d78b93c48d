"""The selected row and the marked ones. They are held by id, so a refresh never moves them to another row."""

from collections.abc import Sequence

from gpufleet.views.table import Row


class Cursor:
    def __init__(self) -> None:
        self.rows: Sequence[Row] = ()
        self.position = 0
        self.marks: set[str] = set()
        self.moved = False  # by the user
        self._id: str | None = None

    @property
    def row(self) -> Row | None:
        """None once the selected row is gone, until the user picks another."""
        at_position = self.rows[self.position] if self.rows else None
        return at_position if at_position and at_position.id == self._id else None

    @property
    def marked(self) -> list[Row]:
        return [row for row in self.rows if row.id in self.marks] if self.marks else []

    def follow(self, rows: Sequence[Row]) -> None:
        """A mark on a row that has left the table is dropped: nothing unseen is ever a target."""
        self.rows = rows
        self.position = max(0, min(self.position, len(rows) - 1))
        self.marks = {row.id for row in self.marked}
        if self._id is None or not rows:
            self.select(0)
        elif not self.row:
            self.position = next((at for at, row in enumerate(rows) if row.id == self._id), self.position)

    def select(self, position: int) -> None:
        self.position = max(0, min(position, len(self.rows) - 1))
        self._id = self.rows[self.position].id if self.rows else None

    def move(self, rows: int) -> None:
        # The row after a vanished one has already moved up into its place.
        self.select(self.position + rows - (rows > 0 and not self.row))
        self.moved = True

    def toggle_mark(self) -> None:
        if row := self.row:
            self.marks ^= {row.id}
