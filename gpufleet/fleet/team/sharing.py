"""Keeps this copy of gpufleet and the store in step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from gpufleet.errors import FleetError, NotOffered, Rejected, UsageError
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.identity import find_target
from gpufleet.fleet.keys import problem_key, row_key
from gpufleet.fleet.store import StateError, Store
from gpufleet.fleet.store.entries import Launch, Lease
from gpufleet.fleet.store.lease_notes import as_carried, as_note
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.fleet.store.shared import leases, loads, tables
from gpufleet.fleet.store.shared.database import BRIEF_SECONDS, Sql
from gpufleet.fleet.store.team_entries import Enforcing, Session, Snooze, TeamState
from gpufleet.fleet.team.timeline import Timeline
from gpufleet.model import Job, Problem, Snapshot, Target
from gpufleet.sdk.leases import CarriesLeases
from gpufleet.text import plain
from gpufleet.threads import spawn
from gpufleet.units import exact_duration

R = TypeVar("R")

SESSION_LASTS = timedelta(seconds=90)
LONGEST_NOTE = 200


class Sharing:
    def __init__(
        self, collector: Collector, store: Store, timeline: Timeline, *, read_only: bool, has_idle_rules: bool
    ) -> None:
        self._collector, self._store, self._timeline = collector, store, timeline
        self._journal, self._database = store.journal, store.shared
        self._read_only, self._has_idle_rules = read_only, has_idle_rules
        self.user, self.has_team = store.journal.user, store.journal.has_team
        self._in_order = threading.RLock()  # so that an older reading never replaces a newer one
        self._cannot_be_carried: set[str] = set()
        self._not_launched_here: set[str] = set()

    @property
    def error(self) -> str | None:
        return self._store.shared_error

    def sync(self, *, patient: bool = False, carries: bool = False) -> None:
        """Hands over what is private or has ended, and reads the rest. It raises nothing: see `error`.

        With `carries`, it also writes private leases on the jobs that have a place for them.
        """
        if carries and not self._read_only:
            self._carry_private_leases()
        if not self._in_order.acquire(timeout=-1 if patient else BRIEF_SECONDS):
            return
        try:
            ledger = self._journal.reload()
            moving, ended, over = self._to_hand_over(ledger)

            def hand_over(sql: Sql) -> TeamState:
                for lease in ended:
                    leases.end(sql, lease, self._collector.clock())
                for lease in moving:
                    from_launch = any(it.at == lease.at and it.path == lease.path for it in ledger.launches)
                    leases.move_in(sql, self._as_own(lease), from_launch=from_launch)
                tables.LAUNCHES.remove(sql, over)
                return tables.read_state(sql)

            failure = None
            try:
                state = self._database.write(hand_over, patient=patient) if moving or ended or over else None
            except StateError as error:  # A store that is full can still be read.
                state, moving, failure = None, [], error
            state = state or self._database.read(tables.read_state, TeamState(), patient=patient)
            self._journal.take_team_state(state, moving)
            self._store.note_shared_error(failure)
            self._timeline.send_kept()
        except StateError as error:
            self._store.note_shared_error(error)
        finally:
            self._in_order.release()

    def sync_if_behind(self) -> None:
        if any(self._to_hand_over(self._journal.ledger)) and not self.error:
            self.sync()

    def require_store(self) -> None:
        """For an order that must not be private."""
        self.sync(patient=True)
        if self.has_team and self.error:
            raise StateError(self.error)

    def write(self, change: Callable[[Sql], R]) -> R:
        result = self._database.write(change)
        self.sync(patient=True)
        return result

    def has_ended(self, launch_id: str) -> bool:
        """As far as this user's own journal knows."""
        with suppress(StateError):
            return bool((launch := self._journal.entry(Launch, launch_id)) and not launch.open)
        return False

    def obstacle_to(self, lease: Lease) -> str | None:
        """Why it cannot be read again where it lives, so that nothing may be destroyed on it."""
        team = self._journal.ledger.team
        if lease.carried or not (self.has_team or lease.store):
            return None
        if self.has_team and self.error and not (lease.store and self._database.is_full):
            return self.error
        if not lease.store:
            return "it has not reached the team's store yet"
        if not self.has_team or lease.store != team.store:
            return "it is in a team's store that this config does not name. Set it again."
        return None

    def mark_asked(self, due: Sequence[Lease]) -> list[Lease]:
        """Those that still stand in the store. It raises `StateError` if that cannot be read."""
        mark = partial(leases.mark_asked, leases=due, now=self._collector.clock())
        try:
            return self._database.write(mark)
        except StateError:  # Nobody can extend a lease in a store that is full, so reading will do.
            if not self._database.is_full:
                raise
            slots = {it.slot for it in self._database.read(tables.read_state, TeamState()).leases}
            return [lease for lease in due if lease.slot in slots]

    def announce(self, name: str, presence: Enforcing) -> None:
        if self.has_team or presence.everyone:
            with suppress(StateError):  # `sync` reports it.
                put = partial(tables.ENFORCERS.put, key=name, entry=presence, ends=presence.until)
                self._database.write(put, patient=False)

    def withdraw(self, name: str, *, everyone: bool) -> None:
        if (self.has_team or everyone) and not self.error:
            with suppress(StateError):  # It runs out by itself.
                self._database.write(partial(tables.ENFORCERS.remove, keys=[name]), patient=False)
                self.sync()

    def snooze(self, problems: Sequence[Problem], snapshot: Snapshot, seconds: float, note: str = "") -> None:
        """Problems of one subject. Zero seconds wakes them."""
        if self._read_only and self.has_team:
            raise UsageError("Cannot change the team's snoozes under --read-only", "Run gpufleet without it.")
        now, scopes = self._collector.clock(), self._collector.scopes()
        entry = Snooze(
            until=now + timedelta(seconds=seconds), actor=self.user, note=plain(note)[:LONGEST_NOTE]
        )
        for problem in () if self.has_team else problems:  # An older gpufleet reads them there.
            self._journal.snooze(problem.key, entry.until, now)
        keys = [problem_key(problem, snapshot, scopes) for problem in problems]

        def put(sql: Sql) -> None:
            for key in keys:
                tables.SNOOZES.put(sql, key, entry, entry.until)

        self.write(put)
        what = f"Snoozed for {exact_duration(seconds)}" if seconds else "Woke"
        message = f"{what}: {', '.join(dict.fromkeys(it.summary for it in problems))}. {entry.note}"
        self._timeline.note_about(problems[0], snapshot, message.strip())

    @contextmanager
    def session(self, target: Target) -> Iterator[None]:
        """Keeps idle rules away from a row, and from the machine under it, while the user works there."""

        def renew() -> None:
            while not running.cancelled:
                if self.has_team or self._has_idle_rules or self._journal.ledger.team.launches:
                    self.note_activity(target, SESSION_LASTS)
                running.wait(SESSION_LASTS.total_seconds() / 3)

        with self._collector.running.within() as running:
            spawn(renew, "session")
            try:
                yield
            finally:
                running.cancel()

    def note_activity(self, target: Target, lasting: timedelta = timedelta()) -> None:
        listing, scopes = self._collector.sources[target.provider].listing, self._collector.scopes()
        hosts = map(listing.nodes.get, target.nodes) if listing and isinstance(target, Job) else ()
        entry = Session(actor=self.user, until=self._collector.clock() + lasting)
        for row in (target, *(it for it in hosts if it and it.rented)):
            self._timeline.later(
                partial(tables.SESSIONS.put, key=row_key(row, scopes), entry=entry, ends=entry.until)
            )

    def trade_load(self, *, patient: bool = False) -> None:
        if not self.has_team or self.error:
            return
        scopes, now = self._collector.scopes(), self._collector.clock()
        nodes = [
            (row_key(node, scopes), node) for node in self._collector.aliases.listed_nodes() if node.cards
        ]
        with suppress(StateError):  # The samples go to the user's own file.
            self._store.load_history.exchange(
                now,
                lambda merge: self._database.write(
                    lambda sql: loads.trade(sql, nodes, merge, now), patient=patient
                ),
            )

    def _to_hand_over(self, ledger: Ledger) -> tuple[list[Lease], list[Lease], list[str]]:
        """Private leases, leases whose targets are gone, and the ids of launches that have ended."""
        if self._read_only:
            return [], [], []
        private = (it for it in ledger.leases.values() if it.namespace and not it.is_shared)
        moving = [it for it in private if self._belongs_in_store(it)] if self.has_team else []
        ended = [it for it in ledger.dropped if self.has_team and it.store == ledger.team.store]
        noted = (
            ledger.team.launches.keys() - {it.launch_id for it in ledger.launches} - self._not_launched_here
        )
        over = []
        for launch_id in noted:
            with suppress(StateError):
                if self._journal.entry(Launch, launch_id):
                    over.append(launch_id)
                elif ledger.team.launches[launch_id].answered:
                    self._not_launched_here.add(launch_id)
        return moving, ended, over

    def _belongs_in_store(self, lease: Lease) -> bool:
        if lease.rented or lease.machine in self._cannot_be_carried:
            return True
        job = self._listed_job(lease)
        return job is not None and not job.carries_lease

    def _listed_job(self, lease: Lease) -> Job | None:
        listings = (it.listing for it in self._collector.sources.values() if it.listing and not it.error)
        found = next(filter(None, (find_target(lease, listing) for listing in listings)), None)
        return found if isinstance(found, Job) else None

    def _carry_private_leases(self) -> None:
        for lease in self._journal.reload().leases.values():
            if lease.is_shared or lease.rented or lease.machine in self._cannot_be_carried:
                continue
            job = self._listed_job(lease)
            if job and job.carries_lease and not self._collector.aliases.read_only_provider_of(job):
                self._carry(lease, job)

    def _carry(self, private: Lease, job: Job) -> None:
        source, lease = self._collector.sources[job.provider], as_carried(self._as_own(private), self.user)
        try:
            provider = source.able_to(CarriesLeases, "carry a lease")
            source.call(
                lambda step: provider.write_lease(job, as_note(lease, job), step), self._collector.running
            )
            self._journal.atomically(
                lambda ledger: self._journal.put(lease) if ledger.standing(private) else None
            )
        except (NotOffered, Rejected):
            self._cannot_be_carried.add(private.machine)
        except FleetError:
            pass  # It is tried again.

    def _as_own(self, lease: Lease) -> Lease:
        backers = ((self.user, lease.expires_at),) if lease.expires_at else ()
        launcher = self.user if self._store.was_launched_here(lease) else None
        return replace(lease, actor=lease.actor or self.user, backers=backers, launcher=launcher)
