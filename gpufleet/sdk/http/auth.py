"""Authentication: a function that is asked before every attempt."""

import ssl
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.sdk.http.connection import Headers, Request

_LOCK_POLL_SECONDS = 0.05

T = TypeVar("T")


class Authorization(NamedTuple):
    """What one attempt presents."""

    headers: Headers = ()
    tls: ssl.SSLContext | None = None  # replaces the server's, to present a client certificate
    # Called after a 401. If it returns True, the request is authorized and sent once more.
    on_rejected: Callable[[], bool] = lambda: False


# It is given the request with its final target, headers and body, so it can sign them.
Auth = Callable[[Request, Deadline], Authorization]


class Renewable(Generic[T]):
    """A credential that expires. One thread renews it; those that waited share its result or its failure.

    `fetch` returns a new credential, and the `time.time()` at which it expires.
    """

    def __init__(self, fetch: Callable[[Deadline], tuple[T, float]]) -> None:
        self._fetch = fetch
        self._renewing = threading.Lock()
        self._current: tuple[T, float] | None = None
        self._rejected: tuple[T, float] | None = None
        self._failure: ProviderError | None = None

    def current(self, deadline: Deadline) -> T:
        earlier_failure = self._failure
        while not self._renewing.acquire(timeout=_LOCK_POLL_SECONDS):
            deadline.check("credentials")
        try:
            known = self._current
            if known and known is not self._rejected and time.time() < known[1]:
                return known[0]
            if self._failure and self._failure is not earlier_failure:
                raise ProviderError(self._failure.cause, self._failure.fix)
            try:
                self._current = self._fetch(deadline)
            except ProviderError as error:
                if not deadline.ended:  # One caller's timeout must not fail the others.
                    self._failure = error
                raise
            return self._current[0]
        finally:
            self._renewing.release()

    def reject(self, credential: T) -> bool:
        """For `on_rejected`: the next `current` renews it, unless that has happened since."""
        if (known := self._current) and known[0] is credential:
            self._rejected = known
        return True
