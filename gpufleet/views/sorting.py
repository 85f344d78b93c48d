"""A view's rows in order, kept so from one snapshot to the next."""

from bisect import bisect_left
from operator import attrgetter
from typing import Any

from gpufleet.views.context import Difference, ViewContext
from gpufleet.views.table import Row, Sort, TargetRows, View


class SortedRows:
    """Unknown values come last in both directions, and ties keep the view's own order."""

    def __init__(self, view: View[Any], sort: Sort | None = None) -> None:
        self.rows: list[Row] = []  # `update` changes it in place
        self._unsorted: list[Row] | None = None  # in the view's own order, until a row changes
        self._view = view
        self._context: ViewContext | None = None
        self._choose(sort)

    def update(self, context: ViewContext) -> None:
        source = self._view.rows
        difference = context.since(self._context) if isinstance(source, TargetRows) else None
        self._context = context
        if not (isinstance(source, TargetRows) and difference and self._apply(source, difference, context)):
            self._unsorted = source(context)
            self.rows = self._sorted(self._unsorted, context) if self._key else self._unsorted
        elif difference.ids:
            self._unsorted = None

    def sort_by(self, sort: Sort | None, context: ViewContext) -> None:
        self._choose(sort)
        self._unsorted = self._unsorted or sorted(self.rows, key=attrgetter("order"))
        self.rows = self._sorted(self._unsorted, context)

    def position_of(self, row: Row) -> int | None:
        """Where the row with this one's id is now."""
        source, context = self._view.rows, self._context
        if isinstance(source, TargetRows) and context:
            rows = self._valued(source.of_ids([row.target], context), context)
            place = next((self._place(it) for it in rows if it.id == row.id), None)
            if place is None or self._is_at(place, row):
                return place
        return next((at for at, it in enumerate(self.rows) if it.id == row.id), None)

    def _choose(self, sort: Sort | None) -> None:
        self._key = next((it.key for it in self._view.columns if sort and it.title == sort.column), None)
        self._descending = bool(sort and sort.descending)

    def _valued(self, rows: list[Row], context: ViewContext) -> list[Row]:
        key = self._key
        for row in rows:
            value = key(row.record, context) if key else None
            row.value = value if value == value else None
        return rows

    def _sorted(self, rows: list[Row], context: ViewContext) -> list[Row]:
        known = [row for row in self._valued(rows, context) if row.value is not None]
        known.sort(key=attrgetter("value"), reverse=self._descending)
        return known if len(known) == len(rows) else known + [row for row in rows if row.value is None]

    def _place(self, row: Row) -> int:
        def is_not_before(other: Row) -> bool:
            if other.value == row.value:
                return bool(other.order >= row.order)
            if other.value is None or row.value is None:
                return other.value is None
            return bool(other.value > row.value) != self._descending

        return bisect_left(self.rows, True, key=is_not_before)

    def _is_at(self, place: int, row: Row) -> bool:
        return place < len(self.rows) and self.rows[place].id == row.id

    def _apply(self, source: TargetRows, difference: Difference, context: ViewContext) -> bool:
        """False if a row is not where it was left, which means that its key depends on something more."""
        earlier, ids = difference
        for row in self._valued(source.of_ids(ids, earlier), earlier):
            place = self._place(row)
            if not self._is_at(place, row):
                return False
            del self.rows[place]
        for row in self._valued(source.of_ids(ids, context), context):
            self.rows.insert(self._place(row), row)
        return True
