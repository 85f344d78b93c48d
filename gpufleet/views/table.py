"""What a view is made of: rows, columns and an order."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from gpufleet.views.cells import Align, Cell, cell
from gpufleet.views.context import ViewContext

RecordT = TypeVar("RecordT")

_DIGITS = re.compile(r"(\d+)")


class Row(msgspec.Struct, frozen=True, gc=False):
    """Far cheaper to make than a named tuple, and a large table makes thousands at every key."""

    id: str  # stable across snapshots
    record: Any


class Sort(NamedTuple):
    column: str  # its title
    descending: bool = False


@dataclass(frozen=True)
class Column(Generic[RecordT]):
    title: str
    cell: Callable[[RecordT, ViewContext], Cell]
    key: Callable[[RecordT, ViewContext], Any] | None = None  # for sorting; None is an unknown value
    priority: int = 0  # in a narrow table the highest number is dropped first, and 0 never
    align: Align = "left"
    least: int | None = None  # how far it may be cut before a column is dropped; more in a wide table
    largest_first: bool = False  # the direction in which it is first sorted
    keeps_end: bool = False  # it is cut in the middle
    wanted: Callable[[ViewContext], bool] | None = None  # False where it would be empty in every row


@dataclass(frozen=True, kw_only=True)
class View(Generic[RecordT]):
    name: str
    title: str
    columns: Sequence[Column[RecordT]]
    rows: Callable[[ViewContext], list[Row]]  # in the view's own order
    empty: str  # shown in the place of no rows
    provider_of: Callable[[RecordT], str | None] = lambda record: None  # for marking stale rows

    def columns_for(self, context: ViewContext) -> list[Column[RecordT]]:
        return [column for column in self.columns if column.wanted is None or column.wanted(context)]

    def why_empty(self, context: ViewContext) -> str:
        """A provider that could not be read is not an empty one."""
        unread = ", ".join(it.name for it in context.snapshot.providers if it.status != "ok")
        return f"Nothing to show, but {unread} could not be fully read." if unread else self.empty

    def is_stale(self, row: Row, context: ViewContext) -> bool:
        return self.provider_of(row.record) in context.stale

    def sorted(self, rows: list[Row], context: ViewContext, sort: Sort | None) -> list[Row]:
        """Unknown values come last in both directions, and ties keep the view's own order."""
        key = next((it.key for it in self.columns if sort and it.title == sort.column), None)
        if sort is None or key is None:
            return rows
        keyed = [(key(row.record, context), row) for row in rows]
        known = [pair for pair in keyed if pair[0] is not None]
        known.sort(key=itemgetter(0), reverse=sort.descending)
        return [row for _, row in known] + [row for value, row in keyed if value is None]


def name_column(title: str, name: Callable[[RecordT], str], key: Callable[[RecordT], str]) -> Column[RecordT]:
    return Column(
        title,
        lambda record, _: cell(name(record), "strong"),
        lambda record, _: key(record),
        least=18,
        keeps_end=True,
    )


def natural(text: str) -> str:
    """A sort key that puts `gpu-2` before `gpu-10`."""
    parts = _DIGITS.split(text.casefold())
    parts[1::2] = [digits.zfill(12) for digits in parts[1::2]]
    return "".join(parts)


@lru_cache(maxsize=4096)
def word_key(text: str | None) -> str | None:
    """`natural`, for a field that has few values and may be unknown."""
    return natural(text) if text else None
