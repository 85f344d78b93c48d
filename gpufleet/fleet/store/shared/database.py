"""Transactions on the store, which can be neither waited on for ever nor taken for granted."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import TimedOut
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.shared import schema
from gpufleet.fleet.store.shared.backends import Backend, Folder, Full, Postgres
from gpufleet.secret import Secret
from gpufleet.threads import bounded

R = TypeVar("R")

BRIEF_SECONDS = 3  # for what a listing or a teardown waits on
PATIENT_SECONDS = 20
REST_SECONDS = 10  # After a failure, brief transactions fail at once for this long.


class Sql:
    """One transaction. Statements mark their parameters with `?`."""

    def __init__(self, connection: Any, marker: str) -> None:
        self._connection, self._marker = connection, marker
        self.meta: dict[str, str] = {}

    def run(self, statement: str, *values: object) -> list[Any]:
        cursor = self._connection.execute(statement.replace("?", self._marker), values)
        return list(cursor.fetchall()) if cursor.description else []

    def run_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        if rows := list(rows):
            self._connection.cursor().executemany(statement.replace("?", self._marker), rows)

    def set_meta(self, key: str, value: object) -> None:
        self.meta[key] = str(value)
        upsert = "INSERT INTO meta VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
        self.run(upsert, key, str(value))

    def next_serial(self) -> int:
        """Writers take turns, so this orders them whatever their clocks say."""
        self.set_meta("serial", serial := int(self.meta.get("serial", 0)) + 1)
        return serial


class SharedDatabase:
    def __init__(self, location: Path | Secret, *, private: bool) -> None:
        self.private = private
        self._backend: Backend = (
            Postgres(location) if isinstance(location, Secret) else Folder(location, private=private)
        )
        self.place = self._backend.place
        self.is_full = False  # as of the last write
        self._failure: tuple[float, StateError] | None = None

    def read(self, query: Callable[[Sql], R], default: R, *, patient: bool = True) -> R:
        """A private store is not created by reading, so that this works on a read-only home."""
        if self.private and isinstance(folder := self._backend, Folder):
            try:
                folder.path.stat()
            except (FileNotFoundError, NotADirectoryError):
                return default
            except OSError:
                pass  # The transaction says what is wrong.
        return self._bounded(query, self._backend.begin_read, patient)

    def write(self, change: Callable[[Sql], R], *, patient: bool = True) -> R:
        try:
            result = self._bounded(change, self._backend.begin_write, patient)
        except StateError as error:
            self.is_full = isinstance(error, Full)
            raise
        self.is_full = False
        return result

    def _bounded(self, work: Callable[[Sql], R], begin: Sequence[str], patient: bool) -> R:
        """On a thread of its own, since a dead NFS server blocks for good."""
        if not patient and self._failure and time.monotonic() < self._failure[0]:
            raise self._failure[1]
        seconds = PATIENT_SECONDS if patient else BRIEF_SECONDS
        try:
            result = bounded(lambda it: self._transact(work, begin, seconds, it), Deadline(seconds), "it")
        except (StateError, TimedOut) as error:
            cause = error.cause if isinstance(error, StateError) else f"no answer in {seconds} s"
            whose = "" if self.private else "the team's store, "
            kind = Full if isinstance(error, Full) else StateError
            failure = kind(f"Cannot use {whose}{self.place}: {cause}", error.fix)
            self._failure = None if kind is Full else (time.monotonic() + REST_SECONDS, failure)
            raise failure from error
        self._failure = None
        return result

    def _transact(
        self, work: Callable[[Sql], R], begin: Sequence[str], seconds: float, deadline: Deadline
    ) -> R:
        with self._backend.connect(seconds) as connection:
            sql = Sql(connection, self._backend.marker)
            if not self._backend.has_tables(connection):
                self._add_tables(sql)
            self._begin(sql, begin)
            if int(sql.meta["version"]) < schema.VERSION:
                sql.run("ROLLBACK")
                self._add_tables(sql)
                self._begin(sql, begin)
            result = work(sql)
            deadline.check()  # The caller may have been told that it failed.
            sql.run("COMMIT")
            return result

    def _begin(self, sql: Sql, statements: Sequence[str]) -> None:
        for statement in statements:
            sql.run(statement)
        sql.meta = dict(sql.run("SELECT key, value FROM meta"))
        if not all(sql.meta.get(key, "").isdecimal() for key in ("version", "oldest_reader")):
            raise StateError("it is not a store of gpufleet's", "Name another place.")
        if int(sql.meta["oldest_reader"]) > schema.VERSION:
            raise StateError("it was written by a newer gpufleet", "Upgrade gpufleet.")

    def _add_tables(self, sql: Sql) -> None:
        backend = self._backend
        tables = schema.statements(sqlite=isinstance(backend, Folder))
        for statement in (*backend.begin_write, *backend.before_schema):
            sql.run(statement)
        sql.run(tables[0])
        known = dict(sql.run("SELECT key, value FROM meta"))
        if int(known.get("version", 0)) < schema.VERSION:  # Another copy may have been quicker.
            for statement in (*tables, *backend.after_schema):
                sql.run(statement)
            first = {"id": os.urandom(6).hex(), "oldest_reader": 1}
            for key, value in {**first, **known, "version": schema.VERSION}.items():
                sql.set_meta(key, value)
        sql.run("COMMIT")
