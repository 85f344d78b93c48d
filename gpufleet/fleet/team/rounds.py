"""One snapshot's usage and events, in one transaction.

Any number of copies may record at once. Each row has a time up to which it is counted, and a recorder adds
only what lies after that and after its own last round, so no time is counted twice or filled in.
"""

from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.keys import row_key
from gpufleet.fleet.store.entries import Lease, Scope
from gpufleet.fleet.store.lease_notes import ENDED_BY_TIMER
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.fleet.store.shared import events, tables, usage
from gpufleet.fleet.store.shared.database import Sql
from gpufleet.fleet.store.shared.events import Filed
from gpufleet.fleet.team.changes import GONE, Change, change_of, departure, end_of, is_a_jump, state_of
from gpufleet.fleet.team.metering import share_apart, shares_of, too_varied
from gpufleet.fleet.team.timeline import event_about
from gpufleet.model import Node, Snapshot, Target, Termination, TimelineEvent, shown_by_default
from gpufleet.sdk.leases import TIMER_GRACE_SECONDS
from gpufleet.units import dollars

MISSED_SECONDS = 180  # A recorder that was silent for longer was not watching.
WRONG_CLOCK_SECONDS = 3600
ACTION_EXPLAINS = timedelta(minutes=15)
FILLED_IN_SECONDS = 31 * usage.DAY
SPEND_SETTLES_SECONDS = 3600


class Recorded(msgspec.Struct, frozen=True, kw_only=True):
    """Of one provider."""

    until: float
    gaps: tuple[tuple[float, float], ...] = ()  # which its own accounts could fill
    was_listed: bool = False
    spend: tuple[float, float] | None = None  # dollars an hour, and since when
    spend_as_of: float = 0  # of the newest listing that it was taken from


class Seen(NamedTuple):
    key: str
    scope: str
    state: str
    as_of: float
    counted: float
    whole: int  # its recorder could read all of its provider


SOURCES = tables.Table("sources", Recorded)


class Round:
    def __init__(self, sql: Sql, snapshot: Snapshot, scopes: Mapping[str, Scope], ledger: Ledger) -> None:
        self._sql, self._snapshot, self._scopes, self._launches = sql, snapshot, scopes, ledger.team.launches
        self._leases, self._now = ledger.leases.values(), snapshot.taken_at.timestamp()
        rows = sql.run(f"SELECT {', '.join(Seen._fields)} FROM seen")
        self._seen = {row[0]: Seen(*row) for row in rows}
        self._rows: dict[str, dict[str, Target]] = {}  # by provider and key
        self._keys: dict[str, str] = {}  # by id
        self._listed: set[str] = set()
        shown: list[Target] = [*snapshot.nodes.where(shown_by_default), *snapshot.shown_jobs]
        for row in shown:
            key = row_key(row, scopes)
            key = self._keys[row.id] = f"{key} {row.key}" if key in self._listed else key
            self._rows.setdefault(row.provider, {})[key] = row
            self._listed.add(key)
        self._tally = usage.Tally()
        self._events: list[Filed] = []
        self._changed: list[tuple[object, ...]] = []
        self._renewed: list[tuple[object, ...]] = []

    def record(self, listing: Listing, scope: str, since: float) -> None:
        known, whole = SOURCES.get(self._sql, scope), int(not listing.partial)
        rows = self._rows.get(listing.scope.provider, {})
        is_first, as_of = not (known and known.was_listed), listing.asked_at.timestamp()
        absent = {key: it for key, it in self._seen.items() if it.scope == scope and key not in self._listed}
        for key, row in rows.items():
            seen = self._seen.get(key)
            is_news = seen is None or self._is_news(as_of, seen.as_of)
            if seen and not is_news and seen.state == GONE:
                continue
            if seen and seen.whole > whole and abs(self._now - seen.counted) < MISSED_SECONDS:
                continue  # Another recorder sees more of it.
            if row.status == "unknown" and row.raw_status is None and not listing.find(row.id):
                continue  # Only the journal has it.
            counted = self._uncounted_from(key, since)
            if since != self._now:
                counted = self._count(row, listing.scope.namespace, counted)
            elif seen:  # A first round counts nothing, so another recorder still may.
                counted = min(counted, seen.counted)
            state = state_of(row) if is_news or not seen else seen.state
            if seen and seen.state == state:
                self._renewed.append((scope, as_of if is_news else seen.as_of, counted, whole, key))
                continue
            before = seen.state if seen and seen.state != GONE else None
            if not is_first and (change := change_of(row, before)):
                self._note(row, key, change, listing, known)
            body = msgspec.json.encode(event_about(row, "", "", self._snapshot.taken_at)).decode()
            self._changed.append((key, scope, state, as_of, counted, whole, body))
        self._note_departures(absent.values(), listing, self._note_terminations(listing))
        recorded = replace(with_gap_until(known, since, self._now), was_listed=True)
        if whole and self._is_news(as_of, recorded.spend_as_of):
            spend = self._note_spend(rows.values(), recorded.spend, listing)
            recorded = replace(recorded, spend=spend, spend_as_of=as_of)
        SOURCES.put(self._sql, scope, replace(recorded, until=self._now))

    def finish(self) -> None:
        columns = (*Seen._fields[1:], "body")
        update = ", ".join(f"{it} = excluded.{it}" for it in columns)
        insert = f"INSERT INTO seen VALUES (?{', ?' * len(columns)}) ON CONFLICT (key) DO UPDATE SET {update}"
        self._sql.run_each(insert, self._changed)
        renew = "UPDATE seen SET scope = ?, as_of = ?, counted = ?, whole = ? WHERE key = ?"
        self._sql.run_each(renew, self._renewed)
        self._tally.write(self._sql)
        events.add(self._sql, self._events)

    @cached_property
    def _unkept_labels(self) -> set[str]:
        return too_varied(self._snapshot.shown_jobs)

    def _is_news(self, as_of: float, recorded_as_of: float) -> bool:
        """Another recorder may have had a later listing."""
        return recorded_as_of <= as_of or recorded_as_of > self._now + WRONG_CLOCK_SECONDS

    def _went_with_its_machine(self, job_key: str) -> bool:
        """The key of a job on a rented machine starts with the machine's."""
        namespace, _, key = job_key.partition("/job/")
        machine, since = (
            f"{namespace}/node/{key.partition('/')[0]}",
            self._snapshot.taken_at - ACTION_EXPLAINS,
        )
        return not events.actions_on(self._sql, machine, since).isdisjoint(("down", "stop"))

    def _uncounted_from(self, key: str, since: float) -> float:
        seen = self._seen.get(key)
        return max(since, seen.counted) if seen and seen.counted < self._now + WRONG_CLOCK_SECONDS else since

    def _count(self, row: Target, source: str, since: float) -> float:
        """Returns the time up to which it is now counted."""
        if isinstance(row, Node):
            launch = self._launches.get(row.launch_id or "")
            shares = list(shares_of(row, self._snapshot, source, launch.actor if launch else None))
        else:
            shares = list(filter(None, [share_apart(row, self._snapshot, source)]))
        for job, holder, rate in shares:
            starts = self._uncounted_from(self._keys[job.id], since) if job else since
            labels = tuple(it for it in holder.labels if it[0] not in self._unkept_labels)
            self._tally.add(holder._replace(labels=labels), rate, starts, self._now)
        return max(since, self._now)

    def _note(self, row: Target, key: str, change: Change, listing: Listing, known: Recorded | None) -> None:
        if change.kind == "node-added" and row.launch_id in self._launches:
            return
        now = self._snapshot.taken_at
        # A time from before the last round is not that of this change.
        is_since = change.at and known and known.until - MISSED_SECONDS <= change.at.timestamp() <= self._now
        event = event_about(row, change.kind, change.message, change.at if change.at and is_since else now)
        self._file(event, key, change, listing)

    def _file(self, event: TimelineEvent, key: str, change: Change, listing: Listing) -> None:
        now = self._snapshot.taken_at
        if change.unless and not events.actions_on(self._sql, key, now - ACTION_EXPLAINS).isdisjoint(
            change.unless
        ):
            return
        when = event.at.timestamp() // (
            usage.HOUR if change.kind == "job-oom" else 1
        )  # It may crash in a loop.
        self._events.append(
            Filed(event, f"{change.kind} {key} {when}", key, listing.scope.namespace, change.importance)
        )

    def _note_terminations(self, listing: Listing) -> set[str]:
        """Also of machines that no recorder saw. Returns their keys."""
        overdue = (_past_its_lease(it) for it in self._leases if it.provider == listing.scope.provider)
        terminations = {
            row_key(it.node, self._scopes): it
            for it in (*filter(None, overdue), *listing.inventory.terminations)
        }
        for key, termination in terminations.items():
            change, now = end_of(termination), self._snapshot.taken_at
            # It is told of for up to a day, so an action of that long ago explains it.
            if events.actions_on(self._sql, key, now - timedelta(days=2)).isdisjoint(change.unless):
                event = event_about(termination.node, change.kind, change.message, change.at or now)
                self._events.append(Filed(event, f"end {key}", key, listing.scope.namespace, "notable"))
        return set(terminations)

    def _note_departures(self, absent: Iterable[Seen], listing: Listing, told: Container[str]) -> None:
        as_of = listing.asked_at.timestamp()
        for seen in (it for it in absent if it.state != GONE and it.as_of < as_of):
            ((body,),) = self._sql.run("SELECT body FROM seen WHERE key = ?", seen.key)
            with suppress(msgspec.DecodeError):
                last = msgspec.json.decode(body, type=TimelineEvent)
                path = last.subject.removeprefix(last.provider or "")
                is_node, is_there = path.startswith("/node/"), listing.find(listing.scope.provider + path)
                if not listing.is_complete(for_machines=is_node) or (
                    is_node and listing.inventory.nodes_hidden
                ):
                    continue
                if not is_node and any(
                    path[5:].startswith(f"{it.rpartition('/node/')[2]}/")
                    for it in listing.inventory.jobs_unread_on
                ):
                    continue
                change = None if is_there or seen.key in told else departure(seen.state, is_node=is_node)
                if change and (is_node or not self._went_with_its_machine(seen.key)):
                    event = replace(
                        last, at=self._snapshot.taken_at, kind=change.kind, message=change.message
                    )
                    self._file(event, seen.key, change, listing)
            self._changed.append((*seen._replace(state=GONE, as_of=as_of), ""))

    def _note_spend(
        self, rows: Iterable[Target], before: tuple[float, float] | None, listing: Listing
    ) -> tuple[float, float]:
        spend, provider = sum(row.cost_per_hour or 0 for row in rows), listing.scope.provider
        if before and is_a_jump(before[0], spend):
            message = f"Spend rose from {dollars(before[0])}/h to {dollars(spend)}/h."
            event = TimelineEvent(
                at=self._snapshot.taken_at,
                kind="spend",
                subject=provider,
                name=provider,
                provider=provider,
                message=message,
            )
            namespace = listing.scope.namespace
            identity = f"spend {namespace} {spend:.0f} {self._now // MISSED_SECONDS}"
            self._events.append(Filed(event, identity, namespace, namespace, "notable"))
        elif before and before[0] <= spend and self._now - before[1] < SPEND_SETTLES_SECONDS:
            return before
        return spend, self._now


def _past_its_lease(lease: Lease) -> Termination | None:
    """A vendor may keep no trace of a machine that its own timer has ended."""
    if not (lease.carried and lease.rented and lease.expires_at and lease.missing_since):
        return None
    fired_at = lease.expires_at + timedelta(seconds=TIMER_GRACE_SECONDS)
    key = lease.path.removeprefix("/node/")
    node = Node(provider=lease.provider, key=key, name=lease.name, rented=True, status_since=fired_at)
    return (
        Termination(node=node, cause=f"It is gone. {ENDED_BY_TIMER}")
        if fired_at <= lease.missing_since
        else None
    )


def with_gap_until(known: Recorded | None, since: float, now: float) -> Recorded:
    oldest = now - FILLED_IN_SECONDS
    known = known or Recorded(until=oldest)
    gap = [(known.until, since)] if since - known.until > MISSED_SECONDS else []
    gaps = tuple((max(starts, oldest), ends) for starts, ends in (*known.gaps, *gap) if ends > oldest)
    return replace(known, until=max(known.until, since) if gap else known.until, gaps=gaps)
