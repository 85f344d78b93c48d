"""Keeping within a server's rate limit, with the user's own actions first."""

import math
import threading
import time
from collections import Counter
from enum import IntEnum

from gpufleet.deadline import Deadline

LONGEST_HOLD_SECONDS = 3600
# A teardown does not wait out a long Retry-After that polling caused.
LONGEST_HOLD_FOR_USER_SECONDS = 20
_POLL_SECONDS = 0.02


class Priority(IntEnum):
    USER = 0  # someone is waiting for it
    LISTING = 1
    SPARE = 2  # only while half of the burst stays free for the others


class RateLimiter:
    """A token bucket that threads share."""

    def __init__(self, per_second: float, burst: int = 1, longest_wait: float = math.inf) -> None:
        self.longest_wait = longest_wait
        self._per_second = per_second
        self._burst = burst
        self._lock = threading.RLock()
        self._tokens = float(burst)
        self._counted_at = time.monotonic()
        self._held_until = dict.fromkeys(Priority, 0.0)
        self._waiting: Counter[Priority] = Counter()

    def acquire(self, priority: Priority, deadline: Deadline) -> bool:
        """Wait until a request may go. Return False at once if that would take too long."""
        with self._lock:
            self._waiting[priority] += 1
        try:
            while delay := self._try(priority):
                if deadline.remaining(self.longest_wait) < delay or not deadline.wait(delay):
                    return False
            return True
        finally:
            with self._lock:
                self._waiting[priority] -= 1

    def hold(self, seconds: float) -> None:
        """Send nothing for as long as the server asked."""
        with self._lock:
            for priority, held_until in self._held_until.items():
                longest = LONGEST_HOLD_FOR_USER_SECONDS if priority is Priority.USER else LONGEST_HOLD_SECONDS
                self._held_until[priority] = max(held_until, time.monotonic() + min(seconds, longest))

    def delay(self, priority: Priority) -> float:
        """Seconds until a request could go, if no other takes its turn."""
        with self._lock:
            now = time.monotonic()
            self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._per_second)
            self._counted_at = now
            needed = 1 + self._burst // 2 if priority is Priority.SPARE else 1
            return max(0.0, (needed - self._tokens) / self._per_second, self._held_until[priority] - now)

    def _try(self, priority: Priority) -> float:
        """Take a token and return 0, or return how long to wait before trying again."""
        with self._lock:
            if delay := self.delay(priority):
                return delay
            if any(self._waiting[other] for other in Priority if other < priority):
                return _POLL_SECONDS
            self._tokens -= 1
            return 0
