"""What a view is made of: columns, rows, and what scripts get of them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from gpufleet.model import Rows, Target
from gpufleet.model.record import per_record
from gpufleet.views import figures
from gpufleet.views.cells import Align, Cell, Tone, cell
from gpufleet.views.context import ViewContext, among

RecordT = TypeVar("RecordT")
Getter = Callable[[RecordT, ViewContext], Any]

_DIGITS = re.compile(r"(\d+)")


class Row(msgspec.Struct, gc=False):
    """A Struct, since it is far cheaper to make than a named tuple and a large table makes thousands."""

    id: str  # stable across snapshots
    record: Any
    order: Any = ""  # its place in the view's own order; rows with equal ones stay as they were listed
    target: str = ""  # for `TargetRows`, the id of the node or job that it comes from
    value: Any = None  # of the column that the table is sorted by


class Sort(NamedTuple):
    column: str  # its title
    descending: bool = False


class Column(msgspec.Struct, Generic[RecordT], frozen=True):
    title: str
    cell: Callable[[RecordT, ViewContext], Cell]
    key: Getter[RecordT] | None = None  # for sorting; None is unknown. It must not depend on the time.
    priority: int = 0  # in a narrow table the highest number is dropped first, and 0 never
    align: Align = "left"
    least: int | None = None  # how far it may be cut before a column is dropped; more in a wide table
    largest_first: bool = False  # the direction in which it is first sorted
    keeps_end: bool = False  # it is cut in the middle
    wanted: Callable[[ViewContext], bool] | None = None  # False where it would be empty in every row


class TargetRows(msgspec.Struct, frozen=True):
    """Rows that each come from one node or job, so that a table redoes only those that changed.

    Each row needs a unique `order` and its `target`, and may depend on what `ViewContext.since` covers.
    """

    targets: Callable[[ViewContext], Rows[Any]]
    rows_of: Callable[[Iterable[Any], ViewContext], list[Row]]

    def __call__(self, context: ViewContext) -> list[Row]:
        return sorted(self.rows_of(self.targets(context), context), key=attrgetter("order"))

    def of_ids(self, ids: Iterable[str], context: ViewContext) -> list[Row]:
        return self.rows_of(among(self.targets(context), ids), context)


class Export(msgspec.Struct, Generic[RecordT], frozen=True):
    """A list in `--format json` and `csv`. Keys may be added at the end, and never changed."""

    list_name: str
    keys: str  # separated by spaces; each is the record's attribute of that name, unless it is in `derived`
    derived: Mapping[str, Getter[RecordT]] = {}


class Gauge(NamedTuple):
    """A metric of `--format prometheus`."""

    name: str
    summary: str
    samples: Iterable[tuple[Mapping[str, str | None], float | None]]  # labels and value; None is left out


class View(msgspec.Struct, Generic[RecordT], frozen=True, kw_only=True):
    name: str = ""  # its sort is remembered under this; by default, the name that it is registered with
    title: str = ""  # likewise
    columns: Sequence[Column[RecordT]]
    rows: Callable[[ViewContext], list[Row]]  # in the view's own order
    empty: str  # shown in the place of no rows
    provider_of: Callable[[RecordT], str | None] = lambda record: getattr(record, "provider", None)
    export: Export[RecordT] | None = None
    metrics: Callable[[ViewContext], Iterable[Gauge]] = lambda context: ()
    needs_offers: bool = False  # `--once` fetches prices only for a view that needs them
    lists_problems: bool = False  # the dashboard adds a FIX column
    needs_nodes: bool = False  # the header says so above it when a provider may not list nodes

    def columns_for(self, context: ViewContext) -> list[Column[RecordT]]:
        wanted = [column for column in self.columns if column.wanted is None or column.wanted(context)]
        if len(context.provider_places) < 2:
            return wanted
        # Two providers can have rows of one name, and a key acts on one of them.
        return [replace(it, priority=0) if it.title == "PROVIDER" else it for it in wanted]

    def named(self, name: str, title: str) -> "View[RecordT]":
        return replace(self, name=self.name or name, title=self.title or title)

    def only(self, title: str, keep: Getter[RecordT]) -> "View[RecordT]":
        """A part of a view whose rows are `TargetRows`."""
        whole = cast(TargetRows, self.rows)

        def rows_of(targets: Iterable[Any], context: ViewContext) -> list[Row]:
            return [row for row in whole.rows_of(targets, context) if keep(row.record, context)]

        return replace(self, title=title, rows=TargetRows(whole.targets, rows_of))


def why_empty(context: ViewContext, usual: str) -> str:
    """What to say in place of no rows. `usual` is for when neither a filter nor a failure is the cause."""
    unread = ", ".join(it.name for it in context.snapshot.providers if it.status != "ok")
    nothing = f"Nothing here matches the filter /{context.filter_text}" if context.filtered else None
    if unread:
        return f"{nothing or 'Nothing to show'}, but {unread} could not be fully read."
    return nothing or usual


def attribute(name: str) -> Getter[Any]:
    """`name` may be dotted."""
    get = attrgetter(name)
    return lambda record, _: get(record)


def name_column(title: str, name: str = "name", key: Getter[Any] | None = None) -> Column[Any]:
    get = attrgetter(name)
    key = key or (lambda it, _: natural(get(it)))
    return Column(title, lambda it, _: cell(get(it), "strong"), key, least=18, keeps_end=True)


def text_column(
    title: str, name: str, priority: int, *, least: int, tone: Tone = "muted", missing: Cell = (), **more: Any
) -> Column[Any]:
    """It shows, and sorts by, the record's attribute `name`."""
    get = attribute(name)
    return Column(
        title, lambda it, context: cell(get(it, context), tone) or missing, get, priority, least=least, **more
    )


def number_column(
    title: str, value: str | Getter[Any], priority: int = 0, show: Callable[[Any], Cell] = figures.number
) -> Column[Any]:
    """`value` is an attribute's name, or a function."""
    get = attribute(value) if isinstance(value, str) else value
    return figure_column(title, lambda it, context: show(get(it, context)), get, priority)


def figure_column(
    title: str, draw: Callable[[RecordT, ViewContext], Cell], key: Getter[RecordT], priority: int = 0
) -> Column[RecordT]:
    return Column(title, draw, key, priority, "right", largest_first=True)


def age_column(priority: int) -> Column[Any]:
    def draw(record: Any, context: ViewContext) -> Cell:
        return figures.age(record.created_at, context)

    return Column("AGE", draw, lambda record, _: age_key(record.created_at), priority, "right")


def status_column(least: int) -> Column[Any]:
    return Column(
        "STATUS", lambda it, _: figures.status(it.status, it.raw_status), attribute("status"), least=least
    )


def any_has(targets: str, *names: str) -> Callable[[ViewContext], bool]:
    """A column's `wanted`: whether any of the context's "nodes" or "jobs" has one of these attributes set."""
    getters = [attrgetter(name) for name in names]

    def wanted(context: ViewContext) -> bool:
        # The unfiltered tally outlasts a change of filter, and usually settles it.
        tallies = ((get, getattr(context, f"visible_{targets}").tally(get)) for get in getters)
        return any(any(it) and (all(it) or any(getattr(context, targets).tally(get))) for get, it in tallies)

    return wanted


def age_key(moment: datetime | None) -> float | None:
    """Sorts as an age does, and stays the same as time passes."""
    return None if moment is None else -moment.timestamp()


def natural(text: str) -> str:
    """A sort key that puts `gpu-2` before `gpu-10`."""
    parts = _DIGITS.split(text.casefold())
    parts[1::2] = [digits.zfill(12) for digits in parts[1::2]]
    return "".join(parts)


@per_record
def name_key(target: Target) -> str:
    return natural(target.name)


@lru_cache(maxsize=4096)
def word_key(text: str | None) -> str | None:
    """`natural`, for a field that has few values and may be unknown."""
    return natural(text) if text else None
