"""The record of launches, teardowns and leases, shared by every copy of gpufleet that the user runs."""

import sqlite3
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpufleet.fleet.state.database import Database, StateError
from gpufleet.fleet.state.entries import Launch, Lease, Ledger, Teardown

EntryT = TypeVar("EntryT", Launch, Teardown, Lease)

_TABLES: dict[type, str] = {Launch: "launches", Teardown: "teardowns", Lease: "leases"}
_MIGRATIONS = [
    [
        "CREATE TABLE launches (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL)",
        "CREATE TABLE teardowns (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL)",
        "CREATE TABLE leases (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL)",
        "CREATE INDEX open_launches ON launches (open)",
        "CREATE INDEX open_teardowns ON teardowns (open)",
        "CREATE TABLE snoozes (problem TEXT PRIMARY KEY, until REAL NOT NULL)",
        "CREATE TABLE enforcers (name TEXT, provider TEXT, until REAL, PRIMARY KEY (name, provider))",
    ]
]


class Journal:
    def __init__(self, folder: Path, warn: Callable[[str], None], on_change: Callable[[], None]) -> None:
        self._database = Database(folder / "journal.db", _MIGRATIONS, warn)
        self._warn = warn
        self._on_change = on_change
        self._ledger: Ledger | None = None

    @property
    def ledger(self) -> Ledger:
        """As of the last `reload` or the last write of this process."""
        return self._ledger or self.reload()

    def reload(self) -> Ledger:
        try:
            ledger = self._database.read(_read_ledger) or Ledger()
        except (StateError, msgspec.DecodeError) as error:
            self._warn(f"Leases and unconfirmed launches cannot be read. {error}")
            ledger = self._ledger or Ledger()
        return self._adopt(ledger)

    def entries(self, kind: type[EntryT]) -> list[EntryT]:
        """Closed ones too, oldest first."""
        found = self._database.read(lambda database: _select(database, kind))
        return sorted(found or [], key=lambda entry: entry.at)

    def add(self, entry: Launch | Teardown) -> None:
        self._write(lambda database: _put(database, entry))

    def amend(self, kind: type[EntryT], entry_id: str, **changes: Any) -> None:
        def change(database: sqlite3.Connection) -> None:
            for entry in _select(database, kind, "id = ?", entry_id):
                _put(database, replace(entry, **changes))

        self._write(change)

    def record_created(self, launch_id: str, target_id: str, key: str) -> None:
        """Store what a launch created and, in the same step, the lease that it was launched with."""

        def change(database: sqlite3.Connection) -> None:
            for launch in _select(database, Launch, "id = ?", launch_id):
                if launch.target is None:
                    _put(database, replace(launch, state="created", target=target_id, key=key))
                    if launch.lease_seconds or launch.down:
                        _put(database, _lease_of(launch, target_id))

        self._write(change)

    def record_gone(self, target_id: str, account: str, now: datetime) -> None:
        """Close everything about a target whose teardown the provider has confirmed."""

        def change(database: sqlite3.Connection) -> None:
            for launch in _select(database, Launch, "open"):
                if (launch.target, launch.account) == (target_id, account):
                    _put(database, replace(launch, state="ended", ended_at=now))
            for teardown in _select(database, Teardown, "open"):
                if (teardown.target, teardown.account) == (target_id, account):
                    _put(database, replace(teardown, state="done", ended_at=now, process=None))
            database.execute("DELETE FROM leases WHERE id = ?", (target_id,))

        self._write(change)

    def set_lease(self, lease: Lease) -> None:
        self._write(lambda database: _put(database, lease))

    def remove_lease(self, target_id: str) -> None:
        self._write(lambda database: database.execute("DELETE FROM leases WHERE id = ?", (target_id,)))

    def claim(self, lease: Lease, now: datetime, until: datetime) -> bool:
        """True for just one of the reapers that ask at once, and only if the lease is as it was read."""

        def change(database: sqlite3.Connection) -> bool:
            if _select(database, Lease, "id = ?", lease.id) != [lease] or (lease.claimed_until or now) > now:
                return False
            _put(database, replace(lease, claimed_until=until))
            return True

        return bool(self._write(change))

    def snooze(self, problem_key: str, until: datetime, now: datetime) -> None:
        def change(database: sqlite3.Connection) -> None:
            database.execute("REPLACE INTO snoozes VALUES (?, ?)", (problem_key, until.timestamp()))
            database.execute("DELETE FROM snoozes WHERE until <= ?", (now.timestamp(),))

        self._write(change)

    def promise_enforcement(
        self, enforcer: str, providers: Iterable[str], until: datetime, now: datetime
    ) -> None:
        def change(database: sqlite3.Connection) -> None:
            rows = [(enforcer, provider, until.timestamp()) for provider in providers]
            database.executemany("REPLACE INTO enforcers VALUES (?, ?, ?)", rows)
            database.execute("DELETE FROM enforcers WHERE until <= ?", (now.timestamp(),))

        self._write(change)

    def check_writable(self) -> None:
        """Raises `StateError` where a launch would."""
        self._write(lambda database: database.execute("DELETE FROM snoozes WHERE until < 0"))

    def _write(self, change: Callable[[sqlite3.Connection], object]) -> object:
        result, ledger = self._database.write(lambda database: (change(database), _read_ledger(database)))
        self._adopt(ledger)
        return result

    def _adopt(self, ledger: Ledger) -> Ledger:
        changed = self._ledger is not None and ledger != self._ledger
        self._ledger = ledger
        if changed:
            self._on_change()
        return ledger


def _lease_of(launch: Launch, target_id: str) -> Lease:
    return Lease(
        id=target_id,
        provider=launch.provider,
        account=launch.account,
        name=launch.name,
        at=launch.at,
        expires_at=launch.at + timedelta(seconds=launch.lease_seconds) if launch.lease_seconds else None,
        down=launch.down,
        launch_id=launch.id,
    )


def _select(database: sqlite3.Connection, kind: type[EntryT], where: str = "1", *values: str) -> list[EntryT]:
    rows = database.execute(f"SELECT entry FROM {_TABLES[kind]} WHERE {where}", values)
    return [msgspec.json.decode(entry, type=kind) for (entry,) in rows]


def _put(database: sqlite3.Connection, entry: Launch | Teardown | Lease) -> None:
    row = (entry.id, isinstance(entry, Lease) or entry.open, msgspec.json.encode(entry).decode())
    database.execute(f"REPLACE INTO {_TABLES[type(entry)]} VALUES (?, ?, ?)", row)


def _read_ledger(database: sqlite3.Connection) -> Ledger:
    def times(query: str) -> dict[str, datetime]:
        return {key: datetime.fromtimestamp(until, UTC) for key, until in database.execute(query)}

    return Ledger(
        launches=_select(database, Launch, "open = 1"),
        teardowns=_select(database, Teardown, "open = 1"),
        leases={lease.id: lease for lease in _select(database, Lease)},
        snoozed_until=times("SELECT problem, until FROM snoozes"),
        enforced_until=times("SELECT provider, max(until) FROM enforcers GROUP BY provider"),
    )
