"""Something listed beside the machines, which must never cost their listing or its rate budget."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.providers.http.failures import Refused

T = TypeVar("T")


class Periodic(Generic[T]):
    """Fetched at most once a period. After a failure the last value stands."""

    def __init__(self, seconds: float, fetch: Callable[[Deadline], T], until_known: T) -> None:
        self.failure: ProviderError | None = None  # of the last fetch, unless the key may not see this at all
        self._seconds = seconds
        self._fetch = fetch
        self._value = until_known
        self._due_at = float("-inf")

    def get(self, deadline: Deadline) -> T:
        if time.monotonic() >= self._due_at:
            try:
                self._value = self._fetch(deadline)
            except Refused:
                pass
            except ProviderError as error:
                self.failure = error
                return self._value
            self.failure, self._due_at = None, time.monotonic() + self._seconds
        return self._value
