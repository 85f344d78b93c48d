"""Takes snapshots for the screen on another thread, less often when they are slow to take and draw."""

import gc
import math
import threading
import time
from collections.abc import Callable

from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Snapshot, node_ids_of
from gpufleet.threads import spawn
from gpufleet.views import jobs, nodes
from gpufleet.views.context import ViewContext

CLOCK_SECONDS = 15  # ages move on even when nothing else does
COUNTDOWN_SECONDS = 90  # a lease that ends this soon is counted down by the second
SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 0.4
PAUSE_PER_SECOND_OF_WORK = 10
MANY_NEW_JOBS = 500  # as when those without GPUs arrive


class Feed:
    """`deliver` and `fail` are called from the feed's own thread."""

    def __init__(
        self, fleet: Fleet, deliver: Callable[[Snapshot], object], fail: Callable[[Exception], object]
    ) -> None:
        self._fleet, self._deliver, self._fail = fleet, deliver, fail
        self._changed = threading.Event()
        self._shown = threading.Event()
        self._stopped = threading.Event()
        self._rested_at = math.inf  # when the last pause ended
        self._warmed: int | None = None  # how many jobs there were then

    def start(self) -> None:
        spawn(self._run, "feed")

    def wake(self) -> None:
        self._changed.set()

    def shown(self) -> None:
        """The next snapshot waits for this, so that none pile up while a shell has the terminal."""
        self._shown.set()

    def stop(self) -> None:
        for event in (self._stopped, self._changed, self._shown):
            event.set()

    def _run(self) -> None:
        try:
            self._fleet.start(self.wake)
            while not self._stopped.is_set():
                self._step()
        except Exception as error:  # A screen that silently stopped changing would be worse than none.
            self._fail(error)

    def _step(self) -> None:
        self._changed.clear()
        self._shown.clear()
        began = time.monotonic()
        snapshot = self._fleet.with_past(self._fleet.snapshot())
        clock = 1 if _counting_down(snapshot) else CLOCK_SECONDS
        settled = all(provider.status != "loading" for provider in snapshot.providers)
        if self._deliver(snapshot):
            self._shown.wait()
        pause = (time.monotonic() - began) * PAUSE_PER_SECOND_OF_WORK if settled else 0
        if settled and (self._warmed is None or len(snapshot.jobs) > self._warmed + MANY_NEW_JOBS):
            _warm_up(snapshot)
            self._warmed = len(snapshot.jobs)
        # Idle time before a snapshot counts as its pause, so a new job's reason follows its row at once.
        idle = max(0, began - self._rested_at)
        pause = max(0, min(LONGEST_PAUSE, max(SHORTEST_PAUSE, pause)) - idle)
        if not self._stopped.wait(pause):
            self._rested_at = time.monotonic()
            self._changed.wait(clock - pause)


def _warm_up(snapshot: Snapshot) -> None:
    """Fills the caches off the UI thread, so that the first keys do not wait for them."""
    whole, searched = ViewContext(snapshot, show_all=True), ViewContext(snapshot, "\x00")
    for view in (nodes.VIEW, jobs.VIEW):
        view.rows(whole)  # Each record caches its sort key,
        view.rows(searched)  # and each that is shown by default the text that a filter searches.
        view.columns_for(whole)
    snapshot.jobs.grouped(node_ids_of)
    gc.collect(1)


def _counting_down(snapshot: Snapshot) -> bool:
    """A lease that ends so soon is always among the problems, which are far fewer than the rows."""
    targets = (snapshot.find(problem.subject) for problem in snapshot.problems if problem.kind == "lease")
    ends = (target.lease_expires_at for target in targets if target and target.lease_expires_at)
    return any(0 < (end - snapshot.taken_at).total_seconds() < COUNTDOWN_SECONDS for end in ends)
