"""Recording usage and events, round after round, and filling in what a provider itself remembers."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from gpufleet.errors import FleetError, NotOffered, explain
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.store import StateError, Store
from gpufleet.fleet.store.entries import Scope
from gpufleet.fleet.store.shared import events, tables, usage
from gpufleet.fleet.store.shared.database import Sql
from gpufleet.fleet.store.shared.events import Filed
from gpufleet.fleet.team.changes import GONE
from gpufleet.fleet.team.metering import share_of_stint
from gpufleet.fleet.team.rounds import FILLED_IN_SECONDS, MISSED_SECONDS, SOURCES, Round, with_gap_until
from gpufleet.model import Past, Snapshot
from gpufleet.sdk.accounting import KeepsAccounts

SHORTEST_ROUND_SECONDS, LONGEST_ROUND_SECONDS = 10, 60
ROWS_PER_SECOND = 50
PAST_SECONDS = 300  # A month of a large cluster is a slow query.


class Recorder:
    def __init__(self, collector: Collector, store: Store, warn: Callable[[str], None]) -> None:
        self._collector, self._store, self._warn = collector, store, warn
        self._last_round: dict[str, float] = {}  # by provider
        self._span: tuple[str, usage.Span] | None = None
        self._tidied_at = 0.0

    def keep_recording(self, is_active: Callable[[], bool], *, is_watcher: bool) -> None:
        running, pause = self._collector.running, 2.0
        while not running.cancelled:
            if is_active():
                snapshot = self._collector.snapshot()
                try:
                    self.record(snapshot, leaves_to_watcher=not is_watcher)
                except StateError as error:
                    self._warn(f"Usage and events are not being recorded. {error}")
                rows = len(snapshot.nodes) + len(snapshot.shown_jobs)
                if all(it.status != "loading" for it in snapshot.providers):
                    pause = min(LONGEST_ROUND_SECONDS, max(SHORTEST_ROUND_SECONDS, rows / ROWS_PER_SECOND))
            running.wait(pause)

    def record(self, snapshot: Snapshot, *, leaves_to_watcher: bool = False) -> None:
        """It raises `StateError`."""
        now, sources = snapshot.taken_at.timestamp(), self._collector.sources
        listings = {
            it.name: listing
            for it in snapshot.providers
            if it.status in ("ok", "partial") and (listing := sources[it.name].listing)
        }
        recent = {name: at for name, at in self._last_round.items() if 0 <= now - at <= MISSED_SECONDS}
        since = {name: recent.get(name, now) for name in listings}
        team, user = self._store.journal.ledger.team, self._store.journal.user
        watchers = (it for it in team.enforcers if it.everyone and it.until > snapshot.taken_at)
        watched = {it for one in watchers for it in one.namespaces} if leaves_to_watcher else set()
        # A watcher may hold the key to another account of a vendor.
        own = {
            name: it
            for name, it in listings.items()
            if it.scope.is_global or it.scope.namespace not in watched
        }
        span = self._span_to(now, [at for at in since.values() if at < now], len(snapshot.providers))

        def write(sql: Sql) -> None:
            one_round = Round(sql, snapshot, self._collector.scopes(), self._store.journal.ledger)
            for name, listing in own.items():
                one_round.record(listing, _scope_key(listing.scope, user), since[name])
            one_round.finish()
            if span:
                usage.put_span(sql, *span)
            if abs(now - self._tidied_at) > usage.DAY:
                _tidy(sql, snapshot.taken_at)

        if listings:
            self._store.shared.write(write)
            self._tidied_at = now if abs(now - self._tidied_at) > usage.DAY else self._tidied_at
        self._last_round, self._span = dict.fromkeys(listings, now), span

    def fill_in(self, idle_below: float) -> None:
        """Asks the providers that keep their own accounts about the times when nothing was watching."""
        self._collector.learn_scopes()
        sources = list(self._collector.sources.values())
        now, told = self._collector.clock().timestamp(), {}
        for source in (it for it in sources if it.scope and it.can(KeepsAccounts)):
            with self._warning_about(source), suppress(NotOffered):
                told[source] = self._ask_about_gaps(source, now)
        for source, pasts in told.items():
            with self._warning_about(source):
                self._fill_in(source, pasts, now, idle_below, len(told) / len(sources))

    @contextmanager
    def _warning_about(self, source: Source) -> Iterator[None]:
        try:
            yield
        except FleetError as error:
            self._warn(f"The past of {source.name} cannot be filled in. {explain(error)}")

    def _ask_about_gaps(self, source: Source, now: float) -> dict[tuple[float, float], Past]:
        assert source.scope is not None
        key = _scope_key(source.scope, self._store.journal.user)
        known = self._store.shared.read(partial(SOURCES.get, key=key), None)
        provider, pasts = source.able_to(KeepsAccounts, "tell its past"), {}
        for gap in with_gap_until(known, now, now).gaps:
            since, until = (datetime.fromtimestamp(it, UTC) for it in gap)
            found = source.call(partial(provider.past, since, until), self._collector.running, PAST_SECONDS)
            pasts[gap] = validated(found, Past, "past")
        return pasts

    def _fill_in(
        self,
        source: Source,
        pasts: dict[tuple[float, float], Past],
        now: float,
        idle_below: float,
        share: float,
    ) -> None:
        assert source.scope is not None
        key, namespace = _scope_key(source.scope, self._store.journal.user), source.scope.namespace

        def write(sql: Sql) -> None:
            current = SOURCES.get(sql, key)
            if with_gap_until(current, now, now).gaps[: len(pasts)] != tuple(pasts):
                return  # Another copy was quicker.
            tally = usage.Tally()
            for (starts, ends), past in pasts.items():
                for stint in past.stints:
                    _, holder, rate = share_of_stint(stint, namespace, source.name, idle_below)
                    tally.add(
                        holder,
                        rate,
                        max(starts, stint.started_at.timestamp()),
                        min(ends, stint.ended_at.timestamp()),
                    )
                filed = (
                    Filed(it, f"{key} {it.kind} {it.subject} {it.at}", it.subject, namespace, "notable")
                    for it in past.events
                )
                events.add(sql, filed)
                usage.put_span(sql, f"{key} {starts}", usage.Span(starts, ends, share))
            tally.write(sql)
            SOURCES.put(sql, key, replace(with_gap_until(current, now, now), gaps=()))

        if pasts:
            self._store.shared.write(write)

    def _span_to(self, now: float, since: Sequence[float], providers: int) -> tuple[str, usage.Span] | None:
        if not since:
            return None
        span = usage.Span(max(since), now, len(since) / providers)
        if self._span and (self._span[1].ends, self._span[1].share) == (span.starts, span.share):
            return self._span[0], self._span[1]._replace(ends=now)
        return secrets.token_hex(8), span


def _scope_key(scope: Scope, user: str) -> str:
    """Two users of a cluster may each see a part, and only who saw a row can tell that it is gone."""
    return " ".join([scope.namespace, scope.account, *(() if scope.is_global else (scope.provider, user))])


def _tidy(sql: Sql, now: datetime) -> None:
    tables.forget_ended(sql, now)
    events.forget_old(sql, now)
    usage.forget_old(sql, now)
    at = now.timestamp()
    sql.run(
        "DELETE FROM seen WHERE as_of < ? OR (state = ? AND as_of < ?)",
        at - FILLED_IN_SECONDS,
        GONE,
        at - usage.HOUR,
    )
