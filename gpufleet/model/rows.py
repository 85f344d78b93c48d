"""Collections of nodes or jobs whose updates cost what changed, not what they hold."""

from __future__ import annotations  # The nested functions would evaluate theirs at every call.

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar, overload

from msgspec.structs import replace

from gpufleet.model.hardware import Node
from gpufleet.model.work import Job

RowT = TypeVar("RowT", bound=Node | Job)
ValueT = TypeVar("ValueT")
KindT = TypeVar("KindT", bound=Hashable)

Change = tuple[RowT | None, RowT | None]  # a row before and after; None where it is new, or gone


class Rows(Sequence[RowT]):
    """Immutable rows with distinct ids, in order of arrival.

    `updated` gives the next version, which shares a base dict with this one and holds only the edits.
    `where`, `tally` and `grouped` bring their result for an earlier version up to date. They remember it
    by the function that they are given, so pass a long-lived one, never a new lambda.
    """

    def __init__(self, rows: Iterable[RowT] = ()) -> None:
        self._base: dict[str, RowT] = {row.id: row for row in rows}
        self._edits: dict[str, RowT | None] = {}
        self._size = len(self._base)
        self._token = object()  # names this version without keeping it alive
        self._step: tuple[object, list[Change[RowT]]] = None, []  # the version before, and what changed
        self._derived: dict[Hashable, Any] = {}
        self._latest: dict[Hashable, tuple[Rows[RowT], Any]] = {}  # shared by all versions

    @classmethod
    def joined(cls, parts: Iterable[Rows[RowT]]) -> Rows[RowT]:
        rows = cls()
        for part in parts:
            rows._base |= part._by_id
        rows._size = len(rows._base)
        return rows

    def get(self, row_id: str) -> RowT | None:
        return self._edits[row_id] if row_id in self._edits else self._base.get(row_id)

    def updated(self, edits: Mapping[str, RowT | None]) -> Rows[RowT]:
        """By id; None removes a row."""
        changes = [(old, new) for row_id, new in edits.items() if (old := self.get(row_id)) is not new]
        if not changes:
            return self
        rows: Rows[RowT] = Rows()
        rows._base, rows._edits, rows._latest = self._base, {**self._edits, **edits}, self._latest
        rows._size = self._size + sum((old is None) - (new is None) for old, new in changes)
        # The square root balances copying the edits at every update against copying the base now and then.
        if len(rows._edits) > 64 + 4 * math.isqrt(rows._size):
            rows._base, rows._edits = rows._by_id, {}
            for key, (version, _) in list(self._latest.items()):
                if version._base is not self._base:  # Nobody follows it any more, and it holds old rows.
                    self._latest.pop(key, None)
        if len(changes) <= len(self):  # A longer list would take more memory than it saves time.
            rows._step = self._token, changes
        return rows

    def changes_since(self, earlier: Rows[RowT]) -> list[Change[RowT]]:
        """Rows are compared by identity. It walks them all only if `earlier` is long past, or unrelated."""
        if earlier._token is self._step[0]:
            return self._step[1]
        if earlier._base is self._base:
            edited = {**earlier._edits, **self._edits}
            return [(old, new) for it in edited if (old := earlier.get(it)) is not (new := self.get(it))]
        before, after = earlier._by_id, self._by_id
        gone: list[Change[RowT]] = [(old, None) for row_id, old in before.items() if row_id not in after]
        return gone + [(old, new) for row_id, new in after.items() if (old := before.get(row_id)) is not new]

    def derive(
        self,
        key: Hashable,
        build: Callable[[], ValueT],
        update: Callable[[ValueT, list[Change[RowT]]], ValueT],
    ) -> ValueT:
        """A value that follows the rows. `update` returns the next one, and must leave its input as it is."""
        if key not in self._derived:
            earlier, value = self._latest.get(key) or (self, build())
            changes = [] if earlier is self else self.changes_since(earlier)
            self._derived[key] = value = update(value, changes) if changes else value
            self._latest[key] = self, value
        derived: ValueT = self._derived[key]
        return derived

    def where(self, keep: Callable[[RowT], object]) -> Rows[RowT]:
        def update(kept: Rows[RowT], changes: list[Change[RowT]]) -> Rows[RowT]:
            gone: dict[str, RowT | None] = {old.id: None for old, _ in changes if old and kept.get(old.id)}
            return kept.updated(gone | {new.id: new for _, new in changes if new and keep(new)})

        return self.derive(("where", keep), lambda: Rows(filter(keep, self)), update)

    def tally(self, kind: Callable[[RowT], KindT]) -> Mapping[KindT, int]:
        """How many rows there are of each kind. Sums over a fleet need then visit only the kinds."""

        def update(counts: Counter[KindT], changes: list[Change[RowT]]) -> Counter[KindT]:
            counts = counts.copy()
            counts.update(kind(new) for _, new in changes if new)
            for gone in (kind(old) for old, _ in changes if old):
                counts[gone] -= 1
                if not counts[gone]:
                    del counts[gone]
            return counts

        return self.derive(("tally", kind), lambda: Counter(map(kind, self)), update)

    def grouped(self, groups_of: Callable[[RowT], Sequence[str]]) -> Mapping[str, Sequence[RowT]]:
        def update(groups: dict[str, list[RowT]], changes: list[Change[RowT]]) -> dict[str, list[RowT]]:
            touched: dict[str, dict[str, RowT]] = {}

            def members_of(name: str) -> dict[str, RowT]:
                if name not in touched:
                    touched[name] = {row.id: row for row in groups.get(name, ())}
                return touched[name]

            for old, new in changes:
                joined = groups_of(new) if new else ()
                if old:
                    for name in set(groups_of(old)).difference(joined):
                        members_of(name).pop(old.id, None)
                if new:
                    for name in joined:
                        members_of(name)[new.id] = new
            renewed = groups | {name: list(members.values()) for name, members in touched.items()}
            for name in (name for name, members in touched.items() if not members):
                del renewed[name]
            return renewed

        def build() -> dict[str, list[RowT]]:
            groups: dict[str, list[RowT]] = {}
            for row in self:
                for name in dict.fromkeys(groups_of(row)):
                    groups.setdefault(name, []).append(row)
            return groups

        return self.derive(("grouped", groups_of), build, update)

    @cached_property
    def _by_id(self) -> dict[str, RowT]:
        if not self._edits:
            return self._base
        merged = self._base.copy()
        for row_id, row in self._edits.items():
            if row is None:
                merged.pop(row_id, None)
            else:
                merged[row_id] = row
        return merged

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[RowT]:
        return iter(self._by_id.values())

    @overload
    def __getitem__(self, place: int) -> RowT: ...
    @overload
    def __getitem__(self, place: slice) -> Sequence[RowT]: ...
    def __getitem__(self, place: int | slice) -> RowT | Sequence[RowT]:
        return list(self)[place]


class Overlay(Generic[RowT]):
    """Joins several `Rows` and replaces some of their fields. An unchanged row stays the same object."""

    def __init__(self, *, sparse: bool = False) -> None:
        """If `sparse`, only rows in `recheck` ever have fields to replace."""
        self._sparse = sparse
        self._rows: Rows[RowT] = Rows()
        self._parts: Mapping[str, Rows[RowT]] = {}
        self._rechecked: list[str] = []
        self._replaced: dict[str, tuple[RowT, Mapping[str, Any]]] = {}

    def apply(
        self,
        parts: Mapping[str, Rows[RowT]],
        fields_of: Callable[[RowT], Mapping[str, Any]],
        recheck: Iterable[str],
    ) -> Rows[RowT]:
        """`fields_of` is asked about the rows that changed, and those in this `recheck` or the last."""
        if self._sparse and not self._rows:
            self._rows, self._parts = Rows.joined(parts.values()), parts
        due: dict[str, RowT | None] = {}
        for name, part in parts.items():
            for old, new in part.changes_since(self._parts.get(name) or Rows()):
                if new:
                    due[new.id] = new
                elif old:
                    due.setdefault(old.id, None)
        recheck = list(recheck)
        for row_id in (*recheck, *self._rechecked):
            due[row_id] = next(filter(None, (part.get(row_id) for part in parts.values())), None)
        edits, replaced = {}, {}
        for row_id, row in due.items():
            if row is None or not (fields := fields_of(row)):
                edits[row_id] = row
            elif not ((known := self._replaced.get(row_id)) and known[0] is row and known[1] == fields):
                edits[row_id], replaced[row_id] = replace(row, **fields), (row, fields)
        # Only now, so that a failure above loses no change.
        for row_id in edits.keys() & self._replaced.keys():
            del self._replaced[row_id]
        self._replaced |= replaced
        self._rows, self._parts, self._rechecked = self._rows.updated(edits), parts, recheck
        return self._rows
