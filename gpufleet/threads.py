"""Threads that can neither hold up the exit nor be waited on for ever."""

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from gpufleet.deadline import Deadline

T = TypeVar("T")
R = TypeVar("R")

# Lets a provider that honours its deadline say in its own words what timed out.
GRACE_SECONDS = 0.3


def spawn(work: Callable[[], object], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Each item on its own thread. Unlike a pool, this lets Ctrl-C end the process at once."""
    calls = [_Call(work, item) for item in items]
    return [call.result() for call in calls]


def bounded(
    work: Callable[[Deadline], R], deadline: Deadline, waiting_for: str, grace: float = GRACE_SECONDS
) -> R:
    """Call plugin code, and give up on it if it outlasts its deadline."""
    call = _Call(work, deadline)
    while not call.done.wait(deadline.remaining(0.25)):
        if deadline.ended and not call.done.wait(grace):
            deadline.check(waiting_for)
    return call.result()


class _Call(Generic[R]):
    def __init__(self, work: Callable[[T], R], argument: T) -> None:
        self.done = threading.Event()
        self._error: BaseException | None = None
        spawn(lambda: self._run(work, argument), "call")

    def _run(self, work: Callable[[T], R], argument: T) -> None:
        try:
            self._value = work(argument)
        except BaseException as error:
            self._error = error
        self.done.set()

    def result(self) -> R:
        self.done.wait()
        if self._error:
            raise self._error
        return self._value
