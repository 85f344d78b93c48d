import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from gpufleet.deadline import Deadline
from gpufleet.sdk.http import rate_limit
from gpufleet.sdk.http.rate_limit import LONGEST_HOLD_FOR_USER_SECONDS, Priority, RateLimiter
from tests.support.renting import soon


def test_threads_together_keep_to_the_rate():
    began, limiter = time.monotonic(), RateLimiter(50)
    with ThreadPoolExecutor(5) as pool:
        assert all(pool.map(lambda _: limiter.acquire(Priority.LISTING, soon()), range(11)))
    assert time.monotonic() - began >= 10 / 50


def test_spare_requests_leave_half_of_the_burst_to_the_user():
    limiter = RateLimiter(0.0001, burst=10)
    assert sum(limiter.acquire(Priority.SPARE, soon()) for _ in range(10)) == 5
    assert sum(limiter.acquire(Priority.USER, soon()) for _ in range(10)) == 5


def test_polling_gives_way_while_a_user_waits(monkeypatch):
    clock, is_waiting, go_on = SimpleNamespace(monotonic=lambda: 0), threading.Event(), threading.Event()
    monkeypatch.setattr(rate_limit, "time", clock)

    class Overslept(Deadline):
        def wait(self, seconds):
            is_waiting.set()
            return go_on.wait()

    limiter = RateLimiter(1)
    limiter.acquire(Priority.LISTING, soon())
    with ThreadPoolExecutor(1) as pool:
        user = pool.submit(limiter.acquire, Priority.USER, Overslept())
        is_waiting.wait()
        clock.monotonic = lambda: 5
        polled = limiter.acquire(Priority.LISTING, Deadline(0.1))
        go_on.set()
    assert (user.result(), polled) == (True, False)


def test_a_long_hold_does_not_keep_a_teardown_waiting():
    limiter = RateLimiter(1000)
    limiter.hold(3000)
    assert (
        limiter.delay(Priority.USER) <= LONGEST_HOLD_FOR_USER_SECONDS < 2000 < limiter.delay(Priority.LISTING)
    )


def test_cancelling_ends_the_wait():
    limiter, deadline = RateLimiter(1000), Deadline()
    limiter.hold(3000)
    threading.Timer(0.05, deadline.cancel).start()
    assert not limiter.acquire(Priority.LISTING, deadline)
