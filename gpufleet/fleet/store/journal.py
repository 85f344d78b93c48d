"""The record of launches, teardowns and leases, shared by every copy of gpufleet that the user runs."""

import sqlite3
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from gpufleet.fleet.store.database import Database, StateError
from gpufleet.fleet.store.entries import Launch, Lease, Process, Teardown
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.fleet.store.team_entries import TeamState
from gpufleet.model import job_id, node_id

EntryT = TypeVar("EntryT", Launch, Teardown, Lease)
R = TypeVar("R")

_TABLES: dict[type, str] = {Launch: "launches", Teardown: "teardowns", Lease: "leases"}
_MIGRATIONS = [
    [
        "CREATE TABLE launches (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL)",
        "CREATE TABLE teardowns (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL)",
        "CREATE TABLE leases (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL)",
        "CREATE INDEX open_launches ON launches (open)",
        "CREATE INDEX open_teardowns ON teardowns (open)",
        "CREATE TABLE snoozes (problem TEXT PRIMARY KEY, until REAL NOT NULL)",
        "CREATE TABLE enforcers"
        " (name TEXT, provider TEXT, account TEXT, until REAL, PRIMARY KEY (name, provider, account))",
    ]
]
# Not a migration, since an older gpufleet refuses a file with a higher version. It must not see these
# leases either: it would enforce them without reading them again where they live.
_CREATE_SHARED = "CREATE TABLE IF NOT EXISTS shared_leases (id TEXT PRIMARY KEY, open INTEGER, entry TEXT)"
_IF_LOST = "Its leases and --down orders no longer hold: check what is running, and set them again."


class Journal:
    def __init__(
        self,
        folder: Path,
        warn: Callable[[str], None],
        on_change: Callable[[], None],
        user: str = "",
        has_team: bool = False,
    ) -> None:
        self.user, self.has_team = user, has_team
        self._team = TeamState()
        self._database = Database(folder / "journal.db", _MIGRATIONS, warn, _IF_LOST)
        self._warn = warn
        self._on_change = on_change
        self._ledger: Ledger | None = None
        self._in_order = threading.RLock()  # so that a slow thread's older ledger never replaces a newer one
        self._transaction: sqlite3.Connection | None = None  # of the thread that holds `_in_order`

    @property
    def ledger(self) -> Ledger:
        """As of the last `reload` or the last write of this process."""
        return self._ledger or self.reload()

    def reload(self) -> Ledger:
        with self._in_order:
            before = self._ledger
            try:
                self._ledger = ledger = self.read_ledger()
            except StateError as error:
                self._ledger = ledger = before or self._with_team(Ledger())
                self._warn(f"Leases and unconfirmed launches cannot be read. {error}")
        if before is not None and ledger != before:
            self._on_change()
        return ledger

    def entries(self, kind: type[EntryT]) -> list[EntryT]:
        """Closed ones too, oldest first. Unlike `reload`, it raises `StateError`."""
        found = self._database.read(lambda database: self._select(database, kind))
        return sorted(found or [], key=lambda entry: entry.at)

    def mentioning(self, kind: type[EntryT], text: str) -> list[EntryT]:
        """The entries, closed ones too, in which a value ends with `text`. It raises `StateError`."""
        needle = msgspec.json.encode(text).decode()[1:]
        return self._read(lambda database: self._select(database, kind, "instr(entry, ?)", needle)) or []

    def entry(self, kind: type[EntryT], entry_id: str) -> EntryT | None:
        """It raises `StateError`."""
        found = self._read(lambda database: self._select(database, kind, "id = ?", entry_id))
        return found[0] if found else None

    def read_ledger(self) -> Ledger:
        """Unlike `reload`, it raises `StateError`."""
        return self._read(self._read_ledger) or self._with_team(Ledger())

    def take_team_state(self, state: TeamState, moved: Sequence[Lease] = ()) -> None:
        """The store's leases are copied here, to be shown while it is away. `moved` are now there."""

        def change(database: sqlite3.Connection) -> None:
            copies = {it.slot: it for it in self._shared_leases(database, "1")}
            stored = {it.slot: it for it in state.leases}
            for slot in (it.slot for it in copies.values() if it.store == state.store):
                if slot not in stored:
                    database.execute("DELETE FROM shared_leases WHERE id = ?", (slot,))
            for slot in stored.keys() - copies.keys():
                _put(database, stored[slot])
            private = {(it.id, it.at): it for it in self._select(database, Lease)}
            for lease in filter(None, (private.get((it.id, it.at)) for it in moved)):
                self.remove_lease(lease)

        with self._in_order:
            before, self._team = self._team, state
            if state.store and self.has_team and (moved or state.leases != before.leases or not before.store):
                with suppress(StateError):  # On a read-only home they are still shown.
                    self._write(change)
        if state != before:
            self.reload()

    def atomically(self, work: Callable[[Ledger], R]) -> R:
        """`work` gets the ledger as it is now. No other copy can write until its changes are all on disk."""
        return self._write(lambda database: work(self._read_ledger(database)))

    def put(self, *entries: Launch | Teardown | Lease) -> None:
        def change(database: sqlite3.Connection) -> None:
            for entry in entries:
                _put(database, entry)

        self._write(change)

    def begin_launch(self, launch: Launch, check: Callable[[Sequence[Launch]], None]) -> None:
        """`check` sees the open launches and may raise. No other copy can begin one in between."""

        def change(database: sqlite3.Connection) -> None:
            check(self._select(database, Launch, "open = 1"))
            _put(database, launch)

        self._write(change)

    def amend(self, kind: type[EntryT], entry_id: str, **changes: Any) -> None:
        def change(database: sqlite3.Connection) -> None:
            for entry in self._select(database, kind, "id = ?", entry_id):
                _put(database, replace(entry, **changes))

        self._write(change)

    def amend_launch(self, launch_id: str, **changes: Any) -> None:
        """Changes the entries of all its machines."""

        def change(database: sqlite3.Connection) -> None:
            for entry in self._entries_of(database, launch_id):
                _put(database, replace(entry, **changes))

        self._write(change)

    def record_created(self, launch_id: str, kind: Literal["node", "job"], keys: Sequence[str]) -> None:
        """Store what a launch created and, in the same step, its leases."""

        def change(database: sqlite3.Connection) -> None:
            stored = self._entries_of(database, launch_id)
            entries = [entry for entry in stored if entry.target]
            known = {entry.key for entry in entries}
            if not stored or known.issuperset(keys):
                return
            provider, identify = stored[0].provider, node_id if kind == "node" else job_id
            for key in keys:
                if key not in known:
                    target = identify(provider, key)
                    entry_id = f"{launch_id}-{len(entries)}" if entries else launch_id
                    entry = replace(stored[0], state="created", ended_at=None, siblings=())
                    entry = replace(entry, id=entry_id, target=target, key=key, target_created_at=None)
                    entries.append(entry)
                    if entry.lease_seconds or entry.down:
                        _put(database, entry.lease_on(target))
            entries[0] = replace(entries[0], siblings=tuple(provider + entry.path for entry in entries[1:]))
            machines = max(stored[0].machines, len(entries))
            for entry in entries:  # The size and price of the whole launch are divided among its entries.
                _put(database, _scaled(entry, len(stored) / len(entries), machines=machines))

        self._write(change)

    def give_up_unseen(self, launch_id: str) -> None:
        """The machines that were seen are all that it rented, so each now bears only its own share."""

        def change(database: sqlite3.Connection) -> None:
            entries = self._entries_of(database, launch_id)
            for entry in entries:
                _put(database, _scaled(entry, len(entries) / entry.machines, machines=len(entries)))

        self._write(change)

    def record_gone(self, teardowns: Sequence[Teardown], now: datetime) -> None:
        """Close everything about the targets whose teardown the provider has confirmed."""

        def change(ledger: Ledger) -> None:
            for teardown in teardowns:
                for launch in ledger.about(Launch, teardown):
                    if launch.at <= teardown.at or _is_same_machine(launch, teardown):
                        self.amend(Launch, launch.id, state="ended", ended_at=now)
                for other in ledger.about(Teardown, teardown):
                    if other.at <= teardown.at or other.target_created_at == teardown.target_created_at:
                        self.amend(Teardown, other.id, state="done", ended_at=now, error=None, process=None)
                for lease in ledger.about(Lease, teardown):
                    if lease.at <= teardown.at or _is_same_machine(lease, teardown):
                        self.remove_lease(lease)

        self.atomically(change)

    def remove_lease(self, lease: Lease) -> None:
        def change(database: sqlite3.Connection) -> None:
            if lease.store:
                _put(database, lease, dropped=True)
            else:
                database.execute(f"DELETE FROM {_table_of(lease)} WHERE id = ?", (lease.slot,))

        self._write(change)

    def amend_leases(self, about: Lease, **changes: Any) -> None:
        self.atomically(
            lambda ledger: self.put(*(replace(it, **changes) for it in ledger.about(Lease, about)))
        )

    def claim(self, leases: Sequence[Lease], now: datetime, until: datetime) -> list[Lease]:
        """Those that still stand. Each goes to just one of the reapers that ask at once."""

        def change(ledger: Ledger) -> list[Lease]:
            claimed = []
            for lease in leases:
                if (stored := ledger.standing(lease)) and not stored.is_claimed(now):
                    self.put(replace(stored, claimed_by=Process.current(), claimed_until=until))
                    claimed.append(lease)
            return claimed

        return self.atomically(change)

    def extend_claims(self, leases: Sequence[Lease], until: datetime | None) -> None:
        """None gives them up."""

        def change(ledger: Ledger) -> None:
            for stored in filter(None, map(ledger.standing, leases)):
                self.put(replace(stored, claimed_by=until and Process.current(), claimed_until=until))

        if leases:
            with suppress(StateError):  # A claim ends with its process, or in time.
                self.atomically(change)

    def snooze(self, problem_key: str, until: datetime, now: datetime) -> None:
        def change(database: sqlite3.Connection) -> None:
            database.execute("REPLACE INTO snoozes VALUES (?, ?)", (problem_key, until.timestamp()))
            database.execute("DELETE FROM snoozes WHERE until <= ?", (now.timestamp(),))

        self._write(change)

    def record_heartbeat(
        self, enforcer: str, accounts: Mapping[str, str], until: datetime, now: datetime
    ) -> None:
        """Say that `enforcer` enforces leases until then, in these accounts, which are by provider."""

        def change(database: sqlite3.Connection) -> None:
            rows = [(enforcer, *where, until.timestamp()) for where in accounts.items()]
            database.executemany("REPLACE INTO enforcers VALUES (?, ?, ?, ?)", rows)
            database.execute("DELETE FROM enforcers WHERE until <= ?", (now.timestamp(),))

        self._write(change)

    def clear_heartbeats(self, enforcer: str) -> None:
        with suppress(StateError):  # They run out by themselves.
            self._write(
                lambda database: database.execute("DELETE FROM enforcers WHERE name = ?", (enforcer,))
            )

    def check_writable(self) -> None:
        """Raises `StateError` where a launch would."""
        self._write(lambda database: database.execute("REPLACE INTO snoozes VALUES ('', 0)"))

    def _write(self, change: Callable[[sqlite3.Connection], R]) -> R:
        def transact(database: sqlite3.Connection) -> tuple[R, Ledger]:
            self._transaction = database
            try:
                return change(database), self._read_ledger(database)
            finally:
                self._transaction = None

        with self._in_order:
            if self._transaction:
                return change(self._transaction)
            before = self._ledger
            result, ledger = self._database.write(transact)
            self._ledger = ledger
        if before is not None and ledger != before:
            self._on_change()
        return result

    def _read(self, query: Callable[[sqlite3.Connection], R]) -> R | None:
        with self._in_order:
            return query(self._transaction) if self._transaction else self._database.read(query)

    def _select(
        self,
        database: sqlite3.Connection,
        kind: type[EntryT],
        where: str = "1",
        *values: str,
        table: str = "",
    ) -> list[EntryT]:
        """A damaged entry costs only itself, and stays in the file."""
        table, entries = table or _TABLES[kind], []
        for entry_id, text in database.execute(
            f"SELECT id, CAST(entry AS BLOB) FROM {table} WHERE {where}", values
        ):
            try:
                entries.append(msgspec.json.decode(text, type=kind))
            except (msgspec.DecodeError, UnicodeDecodeError):
                self._warn(
                    f"{entry_id}, one of the {table} in {self._database.path}, is damaged and ignored."
                )
        return entries

    def _entries_of(self, database: sqlite3.Connection, launch_id: str) -> list[Launch]:
        found = self._select(database, Launch, "id = ? OR id GLOB ?", launch_id, f"{launch_id}-*")
        return sorted(found, key=lambda entry: (len(entry.id), entry.id))

    def _read_ledger(self, database: sqlite3.Connection) -> Ledger:
        snoozes = database.execute("SELECT problem, until FROM snoozes")
        heartbeats = database.execute("SELECT provider, account, max(until) FROM enforcers GROUP BY 1, 2")
        leases = (*self._select(database, Lease), *self._shared_leases(database, "open = 1"))
        ledger = Ledger(
            launches=self._select(database, Launch, "open = 1"),
            awaited=self._select(database, Launch, "open = 2"),
            teardowns=self._select(database, Teardown, "open = 1"),
            leases={lease.slot: lease for lease in leases},
            dropped=self._shared_leases(database, "open = 0"),
            snoozed_until={problem: datetime.fromtimestamp(until, UTC) for problem, until in snoozes},
            enforced_until={
                (provider, account): datetime.fromtimestamp(until, UTC)
                for provider, account, until in heartbeats
            },
        )
        return self._with_team(ledger)

    def _shared_leases(self, database: sqlite3.Connection, where: str) -> list[Lease]:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'shared_leases'").fetchone():
            return []
        return self._select(database, Lease, where, table="shared_leases")

    def _with_team(self, ledger: Ledger) -> Ledger:
        """The store says which of its leases stand. The copies add what this user's listings have shown."""
        team, dropped = self._team, {it.slot for it in ledger.dropped}
        leases = {slot: it for slot, it in ledger.leases.items() if not it.store or it.store != team.store}
        stored = (it for it in team.leases if it.slot not in dropped)
        leases |= {it.slot: ledger.leases.get(it.slot, it) for it in stored}
        return replace(ledger, leases=leases, team=team, user=self.user, has_team=self.has_team)


def _is_same_machine(later: Launch | Lease, teardown: Teardown) -> bool:
    """For an order from after the teardown began, which may be about a later holder of the id."""
    return teardown.rented and later.target_created_at in (None, teardown.target_created_at)


def _scaled(launch: Launch, factor: float, machines: int) -> Launch:
    gpus, price = (amount and amount * factor for amount in (launch.gpus, launch.price_per_hour))
    return replace(launch, gpus=gpus, price_per_hour=price, machines=machines)


def _table_of(entry: Launch | Teardown | Lease) -> str:
    is_hidden = isinstance(entry, Lease) and (entry.store or entry.foreign)
    return "shared_leases" if is_hidden else _TABLES[type(entry)]


def _put(database: sqlite3.Connection, entry: Launch | Teardown | Lease, *, dropped: bool = False) -> None:
    awaited = isinstance(entry, Launch) and entry.state == "ended" and entry.unseen
    row = (
        entry.slot if isinstance(entry, Lease) else entry.id,
        2 if awaited else not dropped if isinstance(entry, Lease) else entry.open,
        msgspec.json.encode(entry).decode(),
    )
    if (table := _table_of(entry)) == "shared_leases":
        database.execute(_CREATE_SHARED)
    database.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", row)
