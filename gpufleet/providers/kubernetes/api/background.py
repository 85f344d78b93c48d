"""Gives a deadline to a blocking call that takes none."""

import threading
from collections.abc import Callable
from typing import TypeVar

from gpufleet.deadline import Deadline

T = TypeVar("T")


def abandonable(call: Callable[[], T], deadline: Deadline, waiting_for: str) -> T:
    """Once the deadline ends, the call is left to finish by itself."""
    results: list[T] = []
    errors: list[Exception] = []
    finished = threading.Event()

    def run() -> None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)
        finished.set()

    threading.Thread(target=run, daemon=True, name=waiting_for).start()
    with deadline.on_cancel(finished.set):
        while not finished.wait(deadline.remaining(60)):
            deadline.check(waiting_for)
    deadline.check(waiting_for)
    if errors:
        raise errors[0]
    return results[0]
