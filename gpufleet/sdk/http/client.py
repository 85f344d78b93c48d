"""A vendor's API: paced, retried only where that is safe, and ended by the deadline."""

import hashlib
import json
import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import quote, urlsplit

import httpx

from gpufleet import USER_AGENT
from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError, Rejected, Uncertain
from gpufleet.sdk.http.credentials import ApiKey, CloudSettings
from gpufleet.sdk.http.events import EventParser, ServerEvent
from gpufleet.sdk.http.exchange import Broken, Exchange
from gpufleet.sdk.http.failures import (
    Abandoned,
    RateLimited,
    Reply,
    Unreached,
    Unreadable,
    Unsent,
    connection_failure,
    reply_failure,
    unreadable,
)
from gpufleet.sdk.http.fields import Fields
from gpufleet.sdk.http.pacing import Pacer, Priority
from gpufleet.sdk.http.vendor import Vendor
from gpufleet.secret import Secret

MAX_REPLY_BYTES = 64 * 2**20
LONGEST_ATTEMPT_SECONDS = 90
CONNECT_SECONDS = 10
ATTEMPTS = 3

Query = Mapping[str, str | int]


@dataclass(frozen=True)
class _Call:
    method: str
    path: str
    priority: Priority
    query: Query = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: object = field(default=None, repr=False)


def segment(key: str) -> str:
    """An id as one part of a path, whatever it holds."""
    return quote(key, safe="", errors="replace").replace(".", "%2E")


def encode(body: object) -> bytes:
    return json.dumps(body, default=Secret.reveal, separators=(",", ":")).encode()


class Api:
    """Building one reads nothing. Threads may share it."""

    def __init__(self, vendor: Vendor, settings: CloudSettings) -> None:
        self.vendor = vendor
        self.base_url = (settings.base_url or vendor.base_url).rstrip("/")
        self.requests_per_second = settings.requests_per_second or vendor.requests_per_second
        self._settings = settings
        self._pacer = Pacer(self.requests_per_second, vendor.burst)
        self._lock = threading.Lock()
        self._key: ApiKey | None = None
        self._client: httpx.Client | None = None

    def key(self) -> ApiKey:
        """Kept until the vendor refuses it, so that a listing never quietly comes from another account."""
        with self._lock:
            self._key = self._key or self.vendor.keys.find(self._settings)
            return self._key

    def fingerprint(self) -> str:
        try:
            key = self.key().secret
        except ProviderError:
            key = Secret("")
        return hashlib.sha256(f"{self.base_url}\n{key.reveal()}".encode()).hexdigest()[:16]

    def read(
        self, path: str, deadline: Deadline, query: Query | None = None, priority: Priority = Priority.LISTING
    ) -> Fields:
        """GET, tried again after a failure that may pass."""
        call = _Call("GET", path, priority, query or {})
        return self._content(self._persist(call, deadline, after=(Unsent, RateLimited, Uncertain)))

    def change(
        self,
        method: str,
        path: str,
        deadline: Deadline,
        body: object = None,
        priority: Priority = Priority.USER,
    ) -> Fields:
        """A request with an effect, tried again only while it surely had none."""
        reply = self._persist(_Call(method, path, priority, body=body), deadline, after=(Unsent, RateLimited))
        return self._content(reply) if reply.is_web_page else reply.json() or Fields()

    def create(self, path: str, deadline: Deadline, body: object) -> Fields:
        """A POST that starts a bill. It is sent at most once, and fails as `Rejected` or `Uncertain`."""
        try:
            reply = self._persist(_Call("POST", path, Priority.USER, body=body), deadline, after=(Unsent,))
        except Abandoned:
            raise Uncertain(f"Cancelled after the request had gone to {self.vendor.name}") from None
        except (Unreached, Cancelled) as error:
            raise Rejected(error.cause, error.fix) from None
        return self._content(reply)

    def events(
        self,
        path: str,
        deadline: Deadline,
        query: Query,
        *,
        quiet_seconds: float,
        after_id: str | None = None,
        priority: Priority = Priority.USER,
    ) -> Iterator[ServerEvent]:
        """Server-sent events, until the server ends the stream or sends none for `quiet_seconds`."""
        headers = {"Accept": "text/event-stream"} | ({"Last-Event-ID": after_id} if after_id else {})
        with self._exchange(_Call("GET", path, priority, query, headers), deadline) as exchange:
            with deadline.within(LONGEST_ATTEMPT_SECONDS) as attempt:
                head = exchange.head(attempt)
                if not head.is_success or "event-stream" not in head.headers.get("content-type", ""):
                    self._finish(exchange, head, attempt)
                    raise unreadable(self.vendor, "something other than a stream of events")
            parser, heard_at = EventParser(), time.monotonic()
            while (chunk := exchange.chunk(deadline)) != b"":
                if events := parser.feed(chunk or b""):
                    yield from events
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > quiet_seconds:
                    return

    def members(self, listing: Fields, what: str) -> list[Fields]:
        """The records of a list. Anything else is an error, and never an empty fleet."""
        if not listing.is_list:
            raise unreadable(self.vendor, f"no list of {what}")
        return listing.members

    def close(self) -> None:
        with self._lock:
            client, self._client = self._client, None
        if client:
            client.close()

    def _persist(self, call: _Call, deadline: Deadline, after: tuple[type[ProviderError], ...]) -> Reply:
        for attempt in range(ATTEMPTS - 1):
            try:
                return self._attempt(call, deadline)
            except after as error:
                pause = max(self._backoff * 2**attempt, self._pacer.delay(call.priority))
                if isinstance(error, Unreadable) or deadline.remaining(pause + 1) < pause + 1:
                    raise
                deadline.wait(pause)
        return self._attempt(call, deadline)

    @property
    def _backoff(self) -> float:
        return min(0.5, 1 / self.requests_per_second)

    def _attempt(self, call: _Call, deadline: Deadline) -> Reply:
        with self._exchange(call, deadline) as exchange, deadline.within(LONGEST_ATTEMPT_SECONDS) as attempt:
            return self._finish(exchange, exchange.head(attempt), attempt)

    @contextmanager
    def _exchange(self, call: _Call, deadline: Deadline) -> Iterator[Exchange]:
        client, request = self._prepare(call)
        has_turn = self._pacer.take_turn(call.priority, deadline)
        if deadline.cancelled:
            raise Cancelled
        if not has_turn:
            wait = math.ceil(self._pacer.delay(call.priority)) or 1
            raise Unsent(f"{self.vendor.name}'s rate limit allows no request now", f"Try again in {wait}s.")
        if deadline.ended:
            raise Unsent(f"The request to {self.vendor.name} timed out before it could be sent")
        exchange = Exchange(client, request)
        try:
            with closing(exchange):
                yield exchange
        except Broken as error:
            if deadline.cancelled:
                raise (Abandoned if exchange.sent else Cancelled) from None
            host = urlsplit(self.base_url).netloc
            raise connection_failure(self.vendor, host, str(error), sent=exchange.sent) from None

    def _prepare(self, call: _Call) -> tuple[httpx.Client, httpx.Request]:
        try:
            key, client = self.key(), self._connections()
            request = client.build_request(
                call.method,
                self.base_url + call.path,
                params=call.query or None,
                headers={name.encode(): value.encode() for name, value in call.headers.items()},
                content=None if call.body is None else encode(call.body),
            )
        except ProviderError as error:
            raise Unreached(error.cause, error.fix) from None
        except (httpx.InvalidURL, ValueError, OSError) as error:
            raise Unreached(
                f"Cannot make a request to {self.vendor.name} ({error})",
                "Check base_url, and the variables HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE.",
            ) from None
        request.headers[self.vendor.key_header] = self.vendor.key_prefix + key.secret.reveal()
        if call.body is not None:
            request.headers["Content-Type"] = "application/json"
        return client, request

    def _connections(self) -> httpx.Client:
        with self._lock:
            # A kept connection can die unseen, which would leave a launch on it with an unknown outcome.
            self._client = self._client or httpx.Client(
                headers={"User-Agent": USER_AGENT, "Accept": "application/json", "Connection": "close"},
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            )
            return self._client

    def _finish(self, exchange: Exchange, head: httpx.Response, deadline: Deadline) -> Reply:
        body = bytearray()
        while (chunk := exchange.chunk(deadline)) != b"":
            body += chunk or b""
            if len(body) > MAX_REPLY_BYTES:
                raise unreadable(self.vendor, f"more than {MAX_REPLY_BYTES >> 20} MiB")
        reply = Reply(head.status_code, head.headers, bytes(body))
        if head.is_success:
            return reply
        failure = reply_failure(self.vendor, reply, self.key().source)
        self._heed(reply, head.request.method)
        raise failure

    def _heed(self, reply: Reply, method: str) -> None:
        match reply.status:
            case HTTPStatus.UNAUTHORIZED:
                self._key = None
            case HTTPStatus.TOO_MANY_REQUESTS:
                self._pacer.hold(self._backoff if reply.retry_after is None else reply.retry_after)
            case HTTPStatus.SERVICE_UNAVAILABLE if method == "GET":  # For a change, it is about one machine.
                self._pacer.hold(reply.retry_after or 0)

    def _content(self, reply: Reply) -> Fields:
        if (content := reply.json()) is None:
            what = (
                "a web page: blocked before reaching the API" if reply.is_web_page else "something not JSON"
            )
            raise unreadable(self.vendor, what)
        return content
