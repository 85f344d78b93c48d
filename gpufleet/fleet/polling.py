"""Keeps one source current in the background: its rows, its prices and its load, each on its own thread."""

import logging
import random
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, TimedOut
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.load import LoadMonitor
from gpufleet.fleet.source import Source
from gpufleet.fleet.threads import spawn
from gpufleet.providers.protocols import ReadsLoad, Sells, Watches

OFFERS_EVERY_SECONDS = 180
LOAD_EVERY_SECONDS = 25  # just under a step of the sparklines, so that none is skipped
LONGEST_BACKOFF_SECONDS = 30

_log = logging.getLogger(__name__)


class Poller:
    def __init__(self, source: Source, load: LoadMonitor, clock: Clock, running: Deadline) -> None:
        self._source = source
        self._load = load
        self._clock = clock
        self._running = running
        self._alarms: list[threading.Event] = []
        self._threads: dict[str, threading.Thread] = {}
        self._rows_alarm = self._new_alarm()
        self._asked_at: datetime | None = None
        self._patience_seconds = 60.0

    def keep_rows_current(self) -> None:
        self._once("rows", self._follow_rows)

    def keep_all_current(self, focus: Callable[[], Sequence[str]]) -> None:
        self.keep_rows_current()
        self._once("offers", self._follow_offers)
        self._once("load", lambda: self._follow_load(focus))

    def hurry_rows(self) -> None:
        self._rows_alarm.set()

    def hurry(self) -> None:
        for alarm in self._alarms:
            alarm.set()

    def notice_silence(self) -> None:
        """Mark the source stale if it has gone quiet without failing: a hung plugin, a laptop that slept."""
        source = self._source
        if self._asked_at is None or source.error:
            return
        heard_at = max(self._asked_at, source.listing.as_of) if source.listing else self._asked_at
        silence = (self._clock() - heard_at).total_seconds()
        if silence > self._patience_seconds:
            source.fail(
                TimedOut(f"No answer for {silence:.0f}s", "Check the connection; it is being retried.")
            )
            self.hurry()

    def _follow_rows(self) -> None:
        failures = 0
        while not self._running.cancelled:
            self._asked_at = started = self._clock()
            try:
                pause = self._fetch_rows()
                failures = 0
            except Cancelled:
                return
            except (Exception, SystemExit) as error:
                if self._running.cancelled:
                    return
                _log.debug("%s failed", self._source.name, exc_info=error)
                self._source.fail(error)
                listing = self._source.listing
                failures = (
                    1
                    if listing and listing.as_of > started and not listing.inventory.loading
                    else failures + 1
                )
                pause = min(LONGEST_BACKOFF_SECONDS, 2 ** min(failures - 1, 5)) * random.uniform(0.8, 1.2)
            self._pause(self._rows_alarm, pause)

    def _fetch_rows(self) -> float:
        """Returns how long to pause before the next call."""
        provider = self._source.provider
        self._patience_seconds = provider.timeout_seconds + 2 * provider.refresh_seconds
        if isinstance(provider, Watches):
            with self._running.within() as watching:
                for inventory in provider.watch(watching):
                    self._source.record(inventory, self._clock())
            return 1
        # Called on this thread, so that a plugin that hangs is never called on top of itself.
        asked_at = self._clock()
        with self._running.within(provider.timeout_seconds) as step:
            self._source.record(provider.inventory(step), asked_at)
        return provider.refresh_seconds

    def _follow_offers(self) -> None:
        alarm = self._new_alarm()
        with suppress(FleetError):  # A plugin that cannot start is reported with the rows.
            if isinstance(self._source.provider, Sells):
                self._source.show_cached_offers()
                while not self._running.cancelled:
                    self._source.quote(self._running)
                    self._pause(
                        alarm, LONGEST_BACKOFF_SECONDS if self._source.offers_error else OFFERS_EVERY_SECONDS
                    )

    def _follow_load(self, focus: Callable[[], Sequence[str]]) -> None:
        alarm = self._new_alarm()
        with suppress(FleetError):
            while isinstance(self._source.provider, ReadsLoad) and not self._running.cancelled:
                listing = self._source.listing
                if listing is None or listing.inventory.loading:
                    self._pause(alarm, 1 if self._source.error else 0.1)
                    continue
                with self._running.within(LOAD_EVERY_SECONDS) as round_of_probes:
                    self._load.probe(self._source, round_of_probes, focus())
                    self._pause(alarm, max(1, round_of_probes.remaining(LOAD_EVERY_SECONDS)))

    def _once(self, job: str, work: Callable[[], None]) -> None:
        if job not in self._threads:
            self._threads[job] = spawn(work, f"{self._source.name} {job}")

    def _new_alarm(self) -> threading.Event:
        alarm = threading.Event()
        self._alarms.append(alarm)
        return alarm

    def _pause(self, alarm: threading.Event, seconds: float) -> None:
        with self._running.on_cancel(alarm.set):
            alarm.wait(seconds)
        alarm.clear()
