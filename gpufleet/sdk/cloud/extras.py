"""Optional data, such as credit and volumes, fetched without failing or starving the list of machines."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.sdk.http import Refused
from gpufleet.threads import in_parallel

EXTRAS_SECONDS = 10
MOST_NAMED = 3

_NOT_FOR_THIS_KEY = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)

T = TypeVar("T")


class Periodic(Generic[T]):
    """A value that is fetched at most once a period. After a failure the last one is kept."""

    def __init__(self, seconds: float, fetch: Callable[[Deadline], T], initial: T) -> None:
        self.value = initial
        self.known = False  # the last fetch succeeded
        self.failure: ProviderError | None = None  # of the last fetch, unless the key may not see this at all
        self.never_read: ProviderError | None = None  # why `value` is still the initial one
        self._was_read = False
        self._seconds = seconds
        self._fetch = fetch
        self._due_at = float("-inf")

    def refresh(self, deadline: Deadline) -> None:
        if time.monotonic() < self._due_at:
            return
        try:
            self.value, self.known = self._fetch(deadline), True
            self._was_read, self.never_read = True, None
        except ProviderError as error:
            status = error.status if isinstance(error, Refused) else None
            self.known = False
            self.never_read = None if self._was_read or status == HTTPStatus.NOT_FOUND else error
            if status not in _NOT_FOR_THIS_KEY:
                self.failure = error
                return
        self.failure, self._due_at = None, time.monotonic() + self._seconds


def uncounted(billing: Mapping[str, Periodic[Any]]) -> str | None:
    """For `Inventory.uncounted`: those of the lists, by what they hold, that could never be read."""
    errors = {what: error for what, periodic in billing.items() if (error := periodic.never_read)}
    if not errors:
        return None
    more = f" and {len(errors) - MOST_NAMED} more" if len(errors) > MOST_NAMED else ""
    names = ", ".join(list(errors)[:MOST_NAMED]) + more
    return f"Cannot read {names}, which may be billing: {next(iter(errors.values()))}"


@contextmanager
def time_for_extras(deadline: Deadline) -> Iterator[Deadline]:
    """A step that ends early enough for the call to succeed without it."""
    with deadline.within(deadline.remaining(2 * EXTRAS_SECONDS) / 2) as step:
        yield step


def fetch_extras(deadline: Deadline, *fetches: Callable[[Deadline], object]) -> None:
    """Run them in parallel, so that one which hangs does not hold up the others."""
    with time_for_extras(deadline) as step:
        in_parallel(lambda fetch: fetch(step), fetches)
