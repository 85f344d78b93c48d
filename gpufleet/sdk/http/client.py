"""Requests to one server: pooled, authenticated, rate limited, and retried only where that is safe."""

import base64
import math
import os
import random
import ssl
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import httpcore

from gpufleet import USER_AGENT
from gpufleet.deadline import Deadline
from gpufleet.errors import CancelledUnsent, ProviderError, TimedOut, Uncertain
from gpufleet.sdk.http.auth import Auth, Authorization
from gpufleet.sdk.http.backend import Stopwatch
from gpufleet.sdk.http.connection import Connection, Request, Response, Retry, Server
from gpufleet.sdk.http.errors import ApiError, ConnectFailed, Dropped, NotSent, OverBudget, Unreadable
from gpufleet.sdk.http.rate_limit import RateLimiter

MAX_REPLY_BYTES = 64 << 20  # of a reply that is read whole
MAX_ERROR_BYTES = 1 << 20
MAX_IDLE_SECONDS = 30
MAX_IDLE_CONNECTIONS = 16
# For a client without a rate limiter. A longer Retry-After is reported at once, and still honoured.
LONGEST_WAIT_SECONDS = 10
LONGEST_RETRY_AFTER_SECONDS = 600

T = TypeVar("T")


class Client:
    """Threads may share it. Building one reads nothing and connects to nothing.

    `read_error` explains a response of 300 or above, whose `body` has been read. With a `limiter`, a
    Retry-After pauses all requests; without one, only those with the same method and path, which
    meanwhile fail with the error that paused them.
    """

    def __init__(
        self,
        server: Server,
        *,
        auth: Auth | None = None,
        read_error: Callable[[Response], ApiError] | None = None,
        limiter: RateLimiter | None = None,
        attempts: int = 5,
        backoff: float = 0.1,
    ) -> None:
        self.server = server
        self._auth = auth or self._login_in_url
        self._read_error = read_error or self._status_error
        self._limiter, self._attempts, self._backoff = limiter, attempts, backoff
        self._paused: dict[tuple[str, str], tuple[RateLimiter, Response]] = {}  # by method and path
        self._lifetime = Deadline()
        self._lock = threading.Lock()
        self._idle: list[Connection] = []

    def fetch(self, request: Request, deadline: Deadline, limit: int | None = None) -> Response:
        """A successful response, with its `body` read."""

        def attempt() -> Response:
            with self._attempt(request, step) as response:
                response.read(limit or MAX_REPLY_BYTES)
                return response

        with self._cancellable(deadline) as step:
            return self._retry(attempt, request, step)

    @contextmanager
    def open(self, request: Request, deadline: Deadline) -> Iterator[Response]:
        """A successful response, with its body unread."""
        with self._cancellable(deadline) as step, ExitStack() as stack:
            yield self._retry(lambda: stack.enter_context(self._attempt(request, step)), request, step)

    def stream(self, request: Request, deadline: Deadline) -> Generator[bytes, None, None]:
        """The body of a successful response, as it arrives."""
        with self.open(request, deadline) as response:
            yield from response.chunks()

    def close(self) -> None:
        """Also cancels the requests that are still running, and any later ones."""
        self._lifetime.cancel()
        self._close_idle()

    @contextmanager
    def _cancellable(self, deadline: Deadline) -> Iterator[Deadline]:
        with deadline.within() as step, self._lifetime.on_cancel(step.cancel):
            try:
                yield step
            except TimedOut:
                if not deadline.cancelled:  # Name the caller's limit, and not what was left of it.
                    deadline.check(self.server.host)
                raise

    def _retry(self, attempt: Callable[[], T], request: Request, deadline: Deadline) -> T:
        for number in range(self._attempts - 1):
            try:
                return attempt()
            except ProviderError as error:
                if not _kinds_of(error, request) & request.retry:
                    raise
                limiter = self._limiter_for(request)
                pause = max(self._backoff * 2**number, limiter.delay(request.priority) if limiter else 0)
                if (limiter and pause > limiter.longest_wait) or deadline.remaining(pause + 1) < pause + 1:
                    raise
                deadline.wait(pause)
        return attempt()

    @contextmanager
    def _attempt(self, request: Request, deadline: Deadline) -> Iterator[Response]:
        for may_renew in (True, False):
            self._await_turn(request, deadline)
            with deadline.within(request.timeout) as step, self._exchange(request, step) as exchange:
                response, authorization = exchange
                if self._limiter:
                    self._limiter.observe(response.headers)
                if response.status < HTTPStatus.MULTIPLE_CHOICES:
                    yield response
                    return
                error = self._handle_status(request, response)
            if not (error.status == HTTPStatus.UNAUTHORIZED and authorization.on_rejected() and may_renew):
                raise error

    def _await_turn(self, request: Request, deadline: Deadline) -> None:
        limiter = self._limiter_for(request)
        if limiter and not limiter.acquire(request.priority, deadline):
            if deadline.cancelled:
                raise CancelledUnsent
            wait, name = math.ceil(limiter.delay(request.priority)) or 1, self.server.name or self.server.host
            if paused := self._paused.get((request.method, request.path)):
                paused[1].headers["retry-after"] = str(wait)
                raise self._error_of(paused[1])
            error = OverBudget(f"{name}'s rate limit allows no request now", f"Try again in {wait}s.")
            error.retry_after = limiter.delay(request.priority)
            raise error

    def _limiter_for(self, request: Request) -> RateLimiter | None:
        paused = self._paused.get((request.method, request.path))
        return paused[0] if paused else self._limiter

    @contextmanager
    def _exchange(self, request: Request, deadline: Deadline) -> Iterator[tuple[Response, Authorization]]:
        defaults = {"User-Agent": USER_AGENT, "Accept": "application/json, */*"}
        defaults |= {"Accept-Encoding": "gzip"} if self.server.gzip else {}
        missing = [header for header in defaults.items() if header[0] not in dict(request.headers)]
        request = request._replace(headers=[*missing, *request.headers])
        try:
            deadline.check(self.server.host)
            authorization = self._auth(request, deadline)
            tls = authorization.tls or self._tls
        except ProviderError as error:
            raise NotSent(error.cause, error.fix) from None
        request = request._replace(headers=[*request.headers, *authorization.headers])
        try:
            connection, response = self._send(request, tls, deadline)
            try:
                yield response, authorization
            finally:
                response.close()
                if response.complete:
                    connection.idle_for = Stopwatch()
                    self._idle.append(connection)
                    self._close_idle(keep=0 if self._lifetime.cancelled else MAX_IDLE_CONNECTIONS)
                else:
                    connection.close()
        except TimedOut:
            self._close_idle()  # They took the same route.
            raise

    def _send(
        self, request: Request, tls: ssl.SSLContext | None, deadline: Deadline
    ) -> tuple[Connection, Response]:
        # An idle connection may have died unnoticed. A read is then simply repeated, but the outcome of a
        # write would be unknown, so a write always gets a new connection.
        if request.is_read and (connection := self._take_idle(tls)):
            with suppress(Dropped):
                return connection, connection.send(request, deadline)
        connection = Connection(self.server, tls)
        return connection, connection.send(request, deadline)

    def _handle_status(self, request: Request, response: Response) -> ApiError:
        with suppress(ProviderError):  # The status still says what happened.
            response.read(MAX_ERROR_BYTES)
        error, seconds = self._error_of(response), response.retry_after
        if Retry.THROTTLED not in _kinds_of(error, request):
            return error
        if self._limiter:
            self._limiter.hold(self._backoff if seconds is None else seconds)
        else:
            pause = RateLimiter(1000, burst=1000, longest_wait=LONGEST_WAIT_SECONDS)
            seconds = min(1 if seconds is None else seconds, LONGEST_RETRY_AFTER_SECONDS)
            pause.hold(seconds * random.uniform(1, 1.2))
            running = {key: other for key, other in self._paused.items() if other[0].delay(request.priority)}
            self._paused = running | {(request.method, request.path): (pause, response)}
        return error

    def _error_of(self, response: Response) -> ApiError:
        error = self._read_error(response)
        error.retry_after, error.body = response.retry_after, response.body
        return error

    def _status_error(self, response: Response) -> ApiError:
        cause = f"{self.server} answered HTTP {response.status}"
        return ApiError(cause, self.server.network_fix, status=response.status)

    def _login_in_url(self, request: Request, deadline: Deadline) -> Authorization:
        url = urlsplit(self.server.url)
        if not (url.username or url.password):
            return Authorization()
        login = base64.b64encode(unquote(f"{url.username}:{url.password or ''}").encode())
        return Authorization([("Authorization", f"Basic {login.decode()}")])

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        if urlsplit(self.server.url).scheme == "http":
            return None
        if self.server.tls or not (pinned := os.environ.get("SSL_CERT_FILE")):
            return self.server.tls or httpcore.default_ssl_context()
        try:
            return ssl.create_default_context(cafile=pinned)
        except OSError as error:
            cause = f"SSL_CERT_FILE names {pinned}, which holds no certificate that can be read"
            raise NotSent(cause, "Correct it, or unset it.") from error

    def _take_idle(self, tls: ssl.SSLContext | None) -> Connection | None:
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if connection.tls is tls and connection.idle_for.elapsed() < MAX_IDLE_SECONDS:
                    return connection
                connection.close()
        return None

    def _close_idle(self, keep: int = 0) -> None:
        with self._lock:
            while len(self._idle) > keep:
                self._idle.pop(0).close()


def _kinds_of(error: ProviderError, request: Request) -> Retry:
    kinds = Retry.UNSENT if isinstance(error, ConnectFailed) else Retry.NEVER
    if isinstance(error, Uncertain | TimedOut) and not isinstance(error, Unreadable):
        kinds |= Retry.UNCERTAIN
    if isinstance(error, ApiError):
        is_busy = error.status >= 500 and request.is_read and error.retry_after is not None
        if is_busy or error.status == HTTPStatus.TOO_MANY_REQUESTS:
            kinds |= Retry.THROTTLED
    return kinds
