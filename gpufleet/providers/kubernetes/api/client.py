"""Requests to one cluster: authenticated, retried where that is safe, and bounded in time and size."""

import logging
import math
import random
import ssl
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from gpufleet.providers.kubernetes.api.credentials import Credentials, impersonation_headers
from gpufleet.providers.kubernetes.api.errors import ApiError, Dropped, NotSent, malformed_reply, read_error
from gpufleet.providers.kubernetes.api.identity import Identity
from gpufleet.providers.kubernetes.api.kubeconfig import Access
from gpufleet.providers.kubernetes.api.link import Link, Reply
from gpufleet.providers.kubernetes.api.proxies import is_loopback
from gpufleet.providers.kubernetes.api.tls import tls_context
from gpufleet.providers.kubernetes.api.wire import Stopwatch
from gpufleet.sdk import USER_AGENT, Deadline, ProviderError, TimedOut

__all__ = ["ApiError", "Client", "NotSent", "Params"]

T = TypeVar("T")
Params = Mapping[str, object]  # None is left out, and a list repeats its key

MAX_REPLY_BYTES = 64 << 20  # of a reply that is read whole
MAX_ERROR_BYTES = 1 << 20
SILENCE_SECONDS = 65.0  # The server gives up on a request after 60.
MAX_IDLE_SECONDS = 30
MAX_IDLE_LINKS = 16
MAX_ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 10  # A longer Retry-After is reported rather than sat out, and still honoured.
LONGEST_RETRY_AFTER_SECONDS = 600

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    params: Params | None = None
    headers: Sequence[tuple[str, str]] = ()
    body: bytes | None = None
    silence: float = SILENCE_SECONDS

    @property
    def target(self) -> str:
        given = {key: value for key, value in (self.params or {}).items() if value is not None}
        spelled = {
            key: str(value).lower() if isinstance(value, bool) else value for key, value in given.items()
        }
        return quote(self.path, safe="/:%@") + (f"?{urlencode(spelled, doseq=True)}" if given else "")

    @property
    def only_reads(self) -> bool:
        return self.method == "GET" and "Upgrade" not in dict(self.headers)

    def __repr__(self) -> str:
        return f"{self.method} {self.path}"  # The body may be a Secret's.


class Client:
    """Safe across threads. Building one reads nothing and connects to nothing."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._credentials = Credentials(access)
        self._server = urlsplit(access.server)
        self._open = Deadline()
        self._lock = threading.Lock()
        self._idle: list[Link] = []
        self._tls: tuple[object, ssl.SSLContext] | None = None  # with what it was built from
        self._throttled: dict[tuple[str, str], tuple[float, ApiError]] = {}  # until when, and why

    def get(self, path: str, type: type[T], deadline: Deadline, params: Params | None = None) -> T:
        return self._fetch(Request("GET", path, params), type, deadline)

    def send(
        self,
        method: str,
        path: str,
        body: object,
        type: type[T],
        deadline: Deadline,
        *,
        params: Params | None = None,
    ) -> T:
        """It is sent again only after a 401 or a 429, which the server gives before it acts.

        `body` is encoded as JSON, and a PATCH is a merge patch.
        """
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = Request(method, path, params, [("Content-Type", content_type)], msgspec.json.encode(body))
        return self._fetch(request, type, deadline)

    def stream(
        self, path: str, deadline: Deadline, params: Params | None = None, *, silence: float = SILENCE_SECONDS
    ) -> Generator[bytes, None, None]:
        """The body of a GET as it arrives. It raises `Silent` after `silence` seconds without a byte."""
        with self.open(Request("GET", path, params, silence=silence), deadline) as reply:
            yield from reply.chunks()

    @contextmanager
    def open(self, request: Request, deadline: Deadline) -> Iterator[Reply]:
        """A successful reply, with its body unread."""
        with deadline.within() as step, self._open.on_cancel(step.cancel):
            try:
                reply = self._accepted(request, step)
                try:
                    yield reply
                finally:
                    self._release(reply)
            except TimedOut:
                self._close_idle_links()  # They took the same route.
                if not deadline.cancelled:  # Name the caller's limit, and not what was left of it.
                    deadline.check(self._server.netloc)
                raise

    def close(self) -> None:
        """Also cancels the requests and the credential plugin that are still running."""
        self._open.cancel()
        self._close_idle_links()

    def _fetch(self, request: Request, type: type[T], deadline: Deadline) -> T:
        with self.open(request, deadline) as reply:
            body = reply.read(MAX_REPLY_BYTES)
        try:
            return msgspec.json.decode(body, type=type)
        except (ValueError, RecursionError) as error:
            raise malformed_reply(request.path, error) from None

    def _accepted(self, request: Request, deadline: Deadline) -> Reply:
        renewed = False
        for _ in range(MAX_ATTEMPTS):
            self._sit_out_throttling(request, deadline)
            identity = self._identity(deadline)
            reply = self._attempt(request, identity, deadline)
            if reply.status < HTTPStatus.MULTIPLE_CHOICES:
                return reply
            error = self._refusal(reply)
            if error.status == HTTPStatus.UNAUTHORIZED:
                self._credentials.reject(identity)
                if renewed:
                    break
                renewed = True
            elif not self._note_throttling(request, reply, error):
                break
        raise error

    def _identity(self, deadline: Deadline) -> Identity:
        if self._server.scheme == "http" and not is_loopback(self._server.hostname or ""):
            return Identity()  # Credentials never cross a network in the clear.
        with _before_sending():
            deadline.check(self._server.netloc)
            return self._credentials.current(deadline)

    def _attempt(self, request: Request, identity: Identity, deadline: Deadline) -> Reply:
        with _before_sending():
            tls = self._tls_for(identity)
        # A kept connection may have died unnoticed, and only a read can simply be repeated.
        if request.only_reads and (kept := self._take_idle_link(tls)):
            try:
                return self._transmit(kept, request, identity, deadline)
            except Dropped:
                pass
        with _before_sending():
            link = Link(self.access, tls)
        return self._transmit(link, request, identity, deadline)

    def _transmit(self, link: Link, request: Request, identity: Identity, deadline: Deadline) -> Reply:
        url, watch = self.access.server + request.path, Stopwatch()
        try:
            headers = self._headers(request, identity)
            reply = link.request(
                request.method, request.target, headers, request.body, deadline, request.silence
            )
        except BaseException as error:
            link.close()
            _log.debug("%s %s: %r after %.3fs", request.method, url, error, watch.elapsed())
            raise
        _log.debug("%s %s: %d in %.3fs", request.method, url, reply.status, watch.elapsed())
        return reply

    def _headers(self, request: Request, identity: Identity) -> list[tuple[str, str]]:
        headers = [("User-Agent", USER_AGENT), ("Accept", "application/json, */*")]
        if not self.access.cluster.disable_compression:
            headers.append(("Accept-Encoding", "gzip"))
        if identity.token:
            headers.append(("Authorization", f"{identity.scheme} {identity.token.reveal()}"))
        return [*headers, *impersonation_headers(self._credentials.access.user), *request.headers]

    def _refusal(self, reply: Reply) -> ApiError:
        try:
            body = reply.read(MAX_ERROR_BYTES)
        except ProviderError:
            body = b""  # The status still says what happened.
        finally:
            self._release(reply)
        return read_error(reply.status, body, self._server.netloc)

    def _note_throttling(self, request: Request, reply: Reply, error: ApiError) -> bool:
        """Say whether the server asked for this request again later."""
        asked = reply.headers.get("retry-after", "")
        seconds = float(asked) if asked.isascii() and asked.isdigit() else None
        busy = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR and request.only_reads and seconds is not None
        if error.status != HTTPStatus.TOO_MANY_REQUESTS and not busy:
            return False
        seconds = min(1 if seconds is None else seconds, LONGEST_RETRY_AFTER_SECONDS)
        until = time.monotonic() + seconds * random.uniform(1, 1.2)
        self._throttled[request.method, request.path] = until, error
        return True

    def _sit_out_throttling(self, request: Request, deadline: Deadline) -> None:
        if throttled := self._throttled.get((request.method, request.path)):
            until, error = throttled
            seconds = until - time.monotonic()
            if seconds >= deadline.remaining(LONGEST_WAIT_SECONDS):
                fix = f"The API server asked for a pause of {math.ceil(seconds)}s more."
                raise ApiError(error.status, error.reason, error.message, fix)
            deadline.wait(seconds)
            self._throttled.pop((request.method, request.path), None)

    def _tls_for(self, identity: Identity) -> ssl.SSLContext | None:
        if self._server.scheme == "http":
            return None
        cluster = self._credentials.access.cluster
        with self._lock:
            if not self._tls or self._tls[0] != (cluster, identity.certificate):
                self._tls = (cluster, identity.certificate), tls_context(cluster, identity)
            return self._tls[1]

    def _take_idle_link(self, tls: ssl.SSLContext | None) -> Link | None:
        with self._lock:
            while self._idle:
                link = self._idle.pop()
                if link.tls is tls and link.since_last_use.elapsed() < MAX_IDLE_SECONDS:
                    return link
                link.close()
        return None

    def _release(self, reply: Reply) -> None:
        reply.close()
        with self._lock:
            if reply.complete and len(self._idle) < MAX_IDLE_LINKS and not self._open.cancelled:
                reply.link.since_last_use = Stopwatch()
                self._idle.append(reply.link)
                return
        reply.link.close()

    def _close_idle_links(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


@contextmanager
def _before_sending() -> Iterator[None]:
    try:
        yield
    except ProviderError as error:
        raise NotSent(error.cause, error.fix) from None
