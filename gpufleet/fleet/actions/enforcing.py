"""Enforcing leases for as long as a dashboard is open, from the listings that it makes anyway."""

import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import datetime, timedelta
from functools import partial
from queue import SimpleQueue

from gpufleet.errors import explain
from gpufleet.fleet.actions.confirmation import Outcome, condensed
from gpufleet.fleet.actions.due import Due, not_enforced
from gpufleet.fleet.actions.reaping import Reaper, Reaping
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.identity import find_target, sources_for
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.entries import Lease
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.text import counted
from gpufleet.threads import begin
from gpufleet.units import brief_duration

DASHBOARD_HEARTBEAT = timedelta(minutes=2)  # how long leases count as enforced after a dashboard's
WARN_BEFORE = timedelta(minutes=10)
CHECK_EVERY_SECONDS = 1
LISTING_LASTS = timedelta(seconds=30)  # After a laptop's sleep, an id may be another machine's.
RETRY_AFTER = timedelta(minutes=1)
IDLE_EVERY = timedelta(seconds=10)
MOST_NOTICES = 3  # at once; more are told as one

_IDLE = "idle rules", ""
_Order = tuple[str, datetime]  # a target's id without its provider, and when its end was ordered


class Enforcer:
    def __init__(self, collector: Collector, journal: Journal, reaper: Reaper, notifier: Notifier) -> None:
        self._collector, self._journal, self._reaper, self._notifier = collector, journal, reaper, notifier
        self._tried_at: dict[_Order, datetime] = {}
        self._failing_since: dict[_Order, datetime] = {}
        self._warned: set[_Order] = set()
        self._saving: dict[tuple[str, str], Future[None]] = {}  # by cause too: --down can take minutes
        self._started: SimpleQueue[Outcome | Reaping] = SimpleQueue()
        self._under_way: list[Reaping] = []
        self._unfinished = 0  # of those, at the last check
        self._idle_checked_at = collector.clock()

    def run(self, is_active: Callable[[], bool]) -> None:
        name, running = f"dashboard {socket.gethostname()} {os.getpid()}", self._collector.running
        beat_at: datetime | None = None
        while not running.cancelled:
            if not is_active():
                running.wait(CHECK_EVERY_SECONDS)
                continue
            now = self._collector.clock()
            self._look_for_idle(now)
            if beat_at is None or abs(now - beat_at) > DASHBOARD_HEARTBEAT / 4:
                beat_at = now
                self._reaper.heartbeat(name, DASHBOARD_HEARTBEAT)
            ledger = self._journal.ledger
            self._warn(ledger, now)
            # A read-only provider covers what it lists too, so its first answer is waited for.
            guards = [source for source in self._collector.sources.values() if source.read_only]
            guards_heard = all(it.state().status != "loading" for it in guards)
            for source in sorted(self._collector.sources.values(), key=lambda it: it.error is not None):
                listing = source.listing
                due = self._reaper.due.find(source, listing, ledger) if listing and guards_heard else []
                due = [it for it in due if not self._collector.aliases.read_only_provider_of(it.target)]
                if not (listing and due):
                    continue
                if source.error:
                    self._tell_of_failure(due, source.error, now)
                elif abs(now - listing.as_of) > LISTING_LASTS:
                    source.rows_wanted.set()
                else:
                    self._start(source, due, now)
            self._report()
            running.wait(CHECK_EVERY_SECONDS)
        self._reaper.withdraw(name)

    def _look_for_idle(self, now: datetime) -> None:
        def act() -> None:
            for outcome in self._reaper.idler.act(self._collector.running):
                self._started.put(outcome)

        is_time = abs(now - self._idle_checked_at) > IDLE_EVERY and _IDLE not in self._saving
        if is_time and self._reaper.idler.has_orders():
            self._idle_checked_at, self._saving[_IDLE] = now, begin(act, "idle rules")

    def _start(self, source: Source, due: Sequence[Due], now: datetime) -> None:
        busy = {it.operation.entry.path for it in self._under_way if it.operation.entry}
        groups: dict[str, list[Due]] = {}
        for one in due:
            order, saves = (
                (one.order.path, one.order.at),
                one.cause if self._reaper.saves_logs_of(one) else "",
            )
            is_recent = order in self._tried_at and abs(now - self._tried_at[order]) <= RETRY_AFTER
            if not (is_recent or order[0] in busy or (source.name, saves) in self._saving):
                self._tried_at[order] = now
                groups.setdefault(saves, []).append(one)
        for cause, group in groups.items():
            start = partial(self._reaper.start, group, self._collector.running, self._started.put)
            if cause:
                self._saving[source.name, cause] = begin(start, "saving logs")
            else:
                start()

    def _tell_of_failure(self, due: Sequence[Due], error: str, now: datetime) -> None:
        """Once a minute, unless another provider has taken it on."""
        for one in due:
            order = one.order.path, one.order.at
            since = max(self._failing_since.setdefault(order, now), self._tried_at.get(order, one.order.at))
            if abs(now - since) > RETRY_AFTER:
                self._failing_since[order] = now
                self._started.put(not_enforced(one.order, error))

    def _report(self) -> None:
        for key, saving in [*self._saving.items()]:
            if saving.done() and self._saving.pop(key) and (error := saving.exception()):
                what = "Idle rules" if key == _IDLE else f"Leases on {key[0]}"
                self._notifier.notify(f"{what} could not be enforced: {explain(error)}", "error")
        results: list[Outcome | Reaping] = [*self._under_way]
        while not self._started.empty():
            results.append(self._started.get())
        reapings = [it for it in results if isinstance(it, Reaping)]
        unfinished = [it for it in reapings if not it.operation.outcome.done()]
        # One listing confirms many, which are then closed one by one. They are told together.
        is_closing = 0 < len(unfinished) < len(reapings) and len(unfinished) != self._unfinished
        self._under_way, self._unfinished = reapings if is_closing else unfinished, len(unfinished)
        waiting = set(self._under_way)
        outcomes = [it.outcome() if isinstance(it, Reaping) else it for it in results if it not in waiting]
        for went_wrong in (False, True):
            news = [it for it in outcomes if it.state != "kept" and it.went_wrong == went_wrong]
            if lines := condensed(news, MOST_NOTICES):
                self._notifier.notify(" ".join(lines), "error" if went_wrong else "information")
        if outcomes:
            self._collector.refresh_rows()

    def _warn(self, ledger: Ledger, now: datetime) -> None:
        sources, limited = self._collector.sources.values(), self._collector.limited
        listings = [source.listing for source in sources if source.listing]
        all_heard = all(source.listing or source.error for source in sources)
        ending: list[tuple[datetime, Lease]] = []
        elsewhere: list[Lease] = []
        own = (it for it in ledger.leases.values() if it.concerns(ledger.user) and not it.is_lifted)
        for lease in (it for it in own if (it.path, it.at) not in self._warned):
            if target := next(filter(None, (find_target(lease, listing) for listing in listings)), None):
                is_near = lease.expires_at and now < lease.expires_at < now + WARN_BEFORE
                if lease.expires_at and is_near and not self._collector.aliases.read_only_provider_of(target):
                    ending.append((lease.expires_at, lease))
            elif all_heard and not (limited or sources_for(lease, sources, limited=False)):
                elsewhere.append(lease)
        self._warned.update((lease.path, lease.at) for lease in (*elsewhere, *(it for _, it in ending)))
        if elsewhere:
            first = elsewhere[0]
            message = f"{first.name} has a lease on {first.provider}, which this dashboard does not use."
            self._notifier.notify(message + _others(elsewhere, "The same goes for"))
        if ending:
            ends, first = min(ending, key=lambda it: it[0])
            left = brief_duration((ends - now).total_seconds())
            message = f"The lease of {first.name} ends in {left}, and it will be torn down."
            self._notifier.notify(message + _others(ending, "Within ten minutes, so will"))


def _others(all_of_them: Sequence[object], lead: str) -> str:
    return f" {lead} {counted(len(all_of_them) - 1, 'other')}." if all_of_them[1:] else ""
