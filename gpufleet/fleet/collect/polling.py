"""Keeps one source current in the background: its rows, its prices and its load, each on its own thread."""

import logging
import random
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, TimedOut
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.load import LoadMonitor
from gpufleet.fleet.collect.source import Source
from gpufleet.model import Inventory
from gpufleet.sdk.protocols import ReadsLoad, Sells, Watches
from gpufleet.threads import spawn
from gpufleet.units import brief_duration

OFFERS_EVERY_SECONDS = 180
LOAD_EVERY_SECONDS = 25  # just under a step of the sparklines, so that none is skipped
LONGEST_BACKOFF_SECONDS = 30
STARTING_SECONDS = 30  # to import a plugin
LATE_SECONDS = 2  # Lets a provider that honours its deadline say in its own words what timed out.
REWATCH_SECONDS = 1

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
        self._attempt = Deadline()  # the present call or watch
        self._expected: tuple[datetime, float] | None = None  # since when, and within how many seconds

    def keep_rows_current(self) -> None:
        self._once("rows", self._follow_rows)

    def keep_all_current(self, focus: Callable[[], Sequence[str]]) -> None:
        self.keep_rows_current()
        self._once("offers", self._follow_offers)
        self._once("load", lambda: self._follow_load(focus))

    def hurry_rows(self) -> None:
        """Cuts the pause between two listings short. A watch has none: it reports each change by itself."""
        self._rows_alarm.set()

    def hurry(self) -> None:
        for alarm in self._alarms:
            alarm.set()

    def notice_silence(self) -> None:
        """Start again if the source has gone quiet without failing: a hung plugin, a laptop that slept."""
        if self._expected is None:
            return
        since, timeout = self._expected
        if (silence := (self._clock() - since).total_seconds()) > timeout + LATE_SECONDS:
            if not self._source.error:
                fix = "Check the connection; it is being retried."
                self._source.fail(TimedOut(f"No answer for {brief_duration(silence)}", fix))
            if not self._attempt.cancelled:
                self._attempt.cancel()
                self.hurry()

    def _follow_rows(self) -> None:
        failures = 0
        while not self._running.cancelled:
            started = self._expect_within(STARTING_SECONDS)
            with self._running.within() as attempt:
                self._attempt = attempt
                try:
                    pause, failures = self._fetch_rows(attempt), 0
                except (Exception, SystemExit) as error:
                    if not attempt.cancelled:
                        _log.debug("%s failed", self._source.name, exc_info=error)
                        self._source.fail(error)
                    failures = 1 if self._was_listed_since(started) else failures + 1
                    pause = min(LONGEST_BACKOFF_SECONDS, 2 ** min(failures - 1, 5)) * random.uniform(0.8, 1.2)
            self._expect_within(pause)
            self._pause(self._rows_alarm, pause)

    def _fetch_rows(self, attempt: Deadline) -> float:
        """Returns how long to pause. A plugin that hangs keeps this thread, so it is never called twice."""
        provider = self._source.provider
        if isinstance(provider, Watches):
            timeout = provider.timeout_seconds + 2 * provider.refresh_seconds
            self._expect_within(timeout)
            for inventory in provider.watch(attempt):
                self._record(inventory, self._clock(), attempt)
                self._expect_within(timeout)
            return REWATCH_SECONDS
        asked_at = self._expect_within(provider.timeout_seconds)
        with attempt.within(provider.timeout_seconds) as step:
            self._record(provider.inventory(step), asked_at, attempt)
        return provider.refresh_seconds

    def _record(self, inventory: Inventory, asked_at: datetime, attempt: Deadline) -> None:
        """What comes first after a sleep is from before it: a watch has yet to find its connection dead."""
        self.notice_silence()
        attempt.check()
        self._source.record(inventory, asked_at)

    def _expect_within(self, seconds: float) -> datetime:
        """Returns the time. Silence is told by the wall clock, which runs on while a laptop sleeps."""
        now = self._clock()
        self._expected = now, seconds
        return now

    def _was_listed_since(self, moment: datetime) -> bool:
        listing = self._source.listing
        return bool(listing and listing.as_of > moment and not listing.inventory.loading)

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
