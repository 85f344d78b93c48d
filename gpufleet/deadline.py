"""A time limit and a way to cancel, handed to everything that can block."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpufleet.errors import Cancelled, TimedOut


class Deadline:
    """Ends when its time is up or when another thread cancels it. Without `seconds`, only the latter."""

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = seconds
        self._ends_at = None if seconds is None else time.monotonic() + seconds
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._interrupts: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    @property
    def ended(self) -> bool:
        return self.cancelled or self.remaining(1) == 0

    def remaining(self, at_most: float) -> float:
        """Seconds left, capped, to use as the timeout of one step."""
        if self._ends_at is None:
            return at_most
        return max(0.0, min(at_most, self._ends_at - time.monotonic()))

    def check(self, waiting_for: str = "an answer") -> None:
        """Raise `Cancelled` or `TimedOut` once this has ended."""
        if self.cancelled:
            raise Cancelled
        if self.ended:
            raise TimedOut(f"Timed out after {round(self._seconds or 0, 2):g}s waiting for {waiting_for}")

    def wait(self, seconds: float) -> bool:
        """Pause, and say whether there is still time to go on."""
        self._cancelled.wait(self.remaining(seconds))
        return not self.ended

    def sleep(self, seconds: float, waiting_for: str = "an answer") -> None:
        """Pause, raising as `check` does."""
        self.wait(seconds)
        self.check(waiting_for)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            interrupts, self._interrupts = self._interrupts, []
        for interrupt in interrupts:
            with suppress(OSError):  # The socket or process may have ended by itself.
                interrupt()

    @contextmanager
    def on_cancel(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Within the block, cancelling calls `interrupt`: shut a socket down, kill a child process."""
        with self._lock:
            already = self.cancelled
            if not already:
                self._interrupts.append(interrupt)
        if already:
            with suppress(OSError):
                interrupt()
        try:
            yield
        finally:
            with self._lock, suppress(ValueError):
                self._interrupts.remove(interrupt)

    @contextmanager
    def within(self, seconds: float | None = None) -> Iterator["Deadline"]:
        """A deadline for one step. It ends no later than this one, and can be cancelled alone."""
        limit = self.remaining(float("inf") if seconds is None else seconds)
        step = Deadline(None if limit == float("inf") else limit)
        with self.on_cancel(step.cancel):
            yield step
