"""A vendor's JSON API, on a `Client`: its key, its errors in plain words, pages and events.

`Refused`, `NotSent` and a plain `ApiError` changed nothing. Every other failure is `Uncertain`.
"""

import hashlib
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, NoCapacity, ProviderError, RateLimited, Rejected, TimedOut, Uncertain
from gpufleet.sdk.credentials import ApiKey, CloudSettings, KeyPlaces
from gpufleet.sdk.http.auth import Auth, Authorization
from gpufleet.sdk.http.client import Client
from gpufleet.sdk.http.connection import Params, Request, Response, Retry, Server
from gpufleet.sdk.http.errors import (
    Abandoned,
    ApiError,
    ConnectFailed,
    Moved,
    Refused,
    ServerError,
    Silent,
    TooManyRequests,
    Unreadable,
)
from gpufleet.sdk.http.events import ServerEvent, parse_events
from gpufleet.sdk.http.fields import Fields
from gpufleet.sdk.http.rate_limit import Priority, RateLimiter
from gpufleet.secret import Secret, redact

ATTEMPTS = 3
ATTEMPT_SECONDS = 90
THROTTLED_LAUNCH_ATTEMPTS = 6
LAUNCH_ANSWER_SECONDS = 15  # With less time left, a launch could be cut off with its outcome unknown.
MAX_PAGES = 200
LONGEST_QUOTE = 500  # characters of a vendor's message

_REDIRECTS = (301, 302, 307, 308)  # Not 303, which answers a request that was carried out.
_MAYBE_CARRIED_OUT = (408, 499)
_RETIRED = "This API may be retired: ask the vendor, and set base_url if it has moved."


class ErrorDetail(NamedTuple):
    """What the body of an error reply says."""

    message: str | None = None
    code: str | None = None
    advice: str | None = None
    stands_for: int | None = None  # the status that it means, where the vendor sends a misleading one


def _read_common_error(body: Fields) -> ErrorDetail:
    """The usual forms: a message, an `error` object, RFC 9457, and FastAPI's list of invalid fields."""
    error = body["error"] if body["error"].is_object else body
    said = error["message"].text or error["error"].text or error["detail"].text or error["title"].text
    invalid = [f"{'.'.join(fault['loc'].texts)}: {fault['msg'].text}" for fault in error["detail"].members]
    message = "; ".join(filter(None, [said, *invalid, *error["errors"].texts]))
    return ErrorDetail(message, error["code"].text, error["suggestion"].text)


class Vendor(NamedTuple):
    """The facts of one vendor's API. Build it with keywords."""

    name: str
    base_url: str
    keys: KeyPlaces
    key_header: str = "Authorization"
    key_prefix: str = "Bearer "
    requests_per_second: float = 2
    burst: int = 1
    # The vendor's own limit per second, and burst, where the pace above stays well under it.
    # The user's own actions may go that fast, or as fast as its `RateLimit` header allows.
    ceiling: tuple[float, int] | None = None
    other_urls: tuple[str, ...] = ()  # the same API on the vendor's other hosts, to which it may move
    global_ids: bool = False  # no two accounts have a machine with the same id
    read_error: Callable[[Fields], ErrorDetail] = _read_common_error
    # Given one page of a list, what to add to the query for the next, or None after the last.
    next_page: Callable[[Fields], Params | None] = lambda page: None
    sold_out: str = ""  # a regular expression that finds it in the code or message of a refused launch
    readable: Mapping[str, str] = {}  # for `doctor`: paths by what they list, the machines first
    may_be_retired: bool = False  # no answer, a web page or a 404 could mean that the API is gone


def segment(key: str) -> str:
    """An id as one part of a path, whatever it holds."""
    return quote(key, safe="", errors="replace").replace(".", "%2E")


def encode_json(body: object) -> bytes:
    """A request's body as it is sent, with each `Secret` revealed."""
    return json.dumps(body, default=Secret.reveal, separators=(",", ":")).encode()


class Api:
    """Threads may share it. Building one reads nothing. Without `auth`, requests carry the key itself."""

    def __init__(self, vendor: Vendor, settings: CloudSettings, auth: Auth | None = None) -> None:
        self.vendor = vendor
        self.base_url = (settings.base_url or vendor.base_url).rstrip("/")
        self.requests_per_second = settings.requests_per_second or vendor.requests_per_second
        self._settings = settings
        self._lock = threading.Lock()
        self._key: ApiKey | None = None
        self._key_source = str(vendor.keys)
        own_urls = (vendor.base_url, *vendor.other_urls)
        self.canonical_url = vendor.base_url if self.base_url in own_urls else self.base_url
        fix = f"Check the network. {self._fix('Check any proxy and base_url.')}"
        ceiling = None if settings.requests_per_second else vendor.ceiling
        limiter = RateLimiter(
            self.requests_per_second, vendor.burst, ceiling=ceiling, shared_as=self.fingerprint
        )
        self._clients = [
            Client(
                Server(url, vendor.name, network_fix=fix),
                auth=auth or self._authorize,
                read_error=self._read_error,
                limiter=limiter,
                attempts=ATTEMPTS,
                backoff=min(0.5, 1 / self.requests_per_second),
            )
            for url in dict.fromkeys((self.base_url, *(own_urls if self.base_url in own_urls else ())))
        ]
        self._client = self._clients[0]  # the one that last answered

    def key(self) -> ApiKey:
        """Kept until the vendor refuses it, so that a listing never quietly comes from another account."""
        with self._lock:
            key = self._key = self._key or self.vendor.keys.find(self._settings)
            self._key_source = key.source
            return key

    def fingerprint(self) -> str:
        """For `Provider.account`. Stored leases depend on it, so it must never change."""
        try:
            key = self.key().secret
        except ProviderError:
            key = Secret("")
        return hashlib.sha256(f"{self.base_url}\n{key.reveal()}".encode()).hexdigest()[:16]

    def read(
        self,
        path: str,
        deadline: Deadline,
        query: Params | None = None,
        priority: Priority = Priority.LISTING,
    ) -> Fields:
        """GET, tried again after a failure that may pass."""
        request = Request("GET", path, query, retry=~Retry.NEVER, priority=priority)
        return self._content(self._fetch(request, deadline))

    def search(
        self, path: str, deadline: Deadline, body: object, priority: Priority = Priority.LISTING
    ) -> Fields:
        """As `read`, for a POST that changes nothing. A 429 is not repeated: a search may have a quota."""
        request = Request("POST", path, retry=~Retry.THROTTLED, priority=priority, only_reads=True)
        return self._content(self._fetch(request, deadline, body))

    def records(
        self,
        path: str,
        deadline: Deadline,
        field: str = "",
        query: Params | None = None,
        priority: Priority = Priority.LISTING,
        next_page: Callable[[Fields], Params | None] | None = None,
    ) -> list[Fields]:
        """The list in `field` of every page. A reply without one is an error, and never an empty fleet."""
        cursors: list[Params] = [{}]
        records = []
        for _ in range(MAX_PAGES):
            page = self.read(path, deadline, {**(query or {}), **cursors[-1]}, priority)
            if not (listed := page[field] if field else page).is_list:
                raise self.unreadable(f"no list at {path}")
            records += listed.members
            if (cursor := (next_page or self.vendor.next_page)(page)) is None:
                return records
            if cursor in cursors:
                break
            cursors.append(cursor)
        raise self.unreadable("pages that never end")

    def record(self, path: str, deadline: Deadline, field: str = "") -> Fields | None:
        """The object in `field` of the reply, or None if the vendor says that there is no such thing."""
        with _unless_gone():
            reply = self.read(path, deadline)
            if not (found := reply[field] if field else reply).is_object:
                raise self.unreadable(f"no record at {path}")
            return found
        return None

    def change(
        self,
        method: str,
        path: str,
        deadline: Deadline,
        body: object = None,
        priority: Priority = Priority.USER,
        *,
        ages: bool = False,
    ) -> Fields:
        """A request with an effect, tried again only while it surely had none.

        A body that `ages`, being made from a read, is not sent again after a 429: that raises `RateLimited`.
        """
        retry = Retry.UNSENT if ages else Retry.UNSENT | Retry.THROTTLED
        request = Request(method, path, retry=retry, priority=priority)
        response = self._fetch(request, deadline, body)
        return self._content(response) if _is_web_page(response) else _json(response) or Fields()

    def delete(self, path: str, deadline: Deadline) -> None:
        """DELETE. It is no error if the thing is gone already."""
        with _unless_gone():
            self.change("DELETE", path, deadline)

    def create(self, path: str, deadline: Deadline, body: object, method: str = "POST") -> Fields:
        """A request that starts a bill. It is repeated only after a 429, which created nothing.

        It fails as `Rejected` or `Uncertain`, or as `NoCapacity` if the rate limit outlasts the deadline.
        """
        request = Request(method, path, retry=Retry.UNSENT, priority=Priority.USER)
        try:
            for _ in range(THROTTLED_LAUNCH_ATTEMPTS - 1):
                try:
                    return self._content(self._fetch(request, deadline, body))
                except TooManyRequests as error:  # The limiter holds the next one back.
                    if deadline.remaining(math.inf) < (error.retry_after or 0) + LAUNCH_ANSWER_SECONDS:
                        raise
            return self._content(self._fetch(request, deadline, body))
        except (Rejected, Uncertain):
            raise
        except RateLimited as error:
            raise NoCapacity(error.cause, error.fix) from None
        except Abandoned:
            raise Uncertain(f"Cancelled after the request had gone to {self.vendor.name}") from None
        except (ProviderError, Cancelled) as error:
            raise Rejected(error.cause, error.fix) from None

    def events(
        self,
        path: str,
        deadline: Deadline,
        query: Params,
        quiet_seconds: float,
        after_id: str | None = None,
        priority: Priority = Priority.USER,
    ) -> Iterator[ServerEvent]:
        """Server-sent events, until the server ends the stream or sends none for `quiet_seconds`."""
        headers = [("Accept", "text/event-stream"), *([("Last-Event-ID", after_id)] if after_id else [])]
        request = Request("GET", path, query, headers, retry=Retry.NEVER, priority=priority)
        with self._uncertain_on_timeout(), self._client.open(request, deadline) as response:
            if "event-stream" not in response.headers.get("content-type", ""):
                raise self.unreadable("something other than a stream of events")
            quiet = Deadline(quiet_seconds)

            def chunks() -> Iterator[bytes]:
                for chunk in response.chunks():
                    yield chunk
                    if quiet.ended:
                        return  # Only keep-alive comments came.
                    response.set_silence(quiet.remaining(quiet_seconds))

            response.set_silence(quiet_seconds)
            with suppress(Silent):
                for event in parse_events(chunks()):
                    yield event
                    quiet = Deadline(quiet_seconds)

    def unreadable(self, what: str) -> Uncertain:
        """The error for a reply that makes no sense: "Acme answered with `what`"."""
        fix = self._fix("Check base_url and any proxy, or update gpufleet.")
        return Unreadable(f"{self.vendor.name} answered with {what}", fix)

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def _authorize(self, request: Request, deadline: Deadline) -> Authorization:
        return Authorization([(self.vendor.key_header, self.vendor.key_prefix + self.key().secret.reveal())])

    def _fetch(self, request: Request, deadline: Deadline, body: object = None) -> Response:
        if body is not None:
            request = request._replace(headers=[("Content-Type", "application/json")], body=encode_json(body))
        request = request._replace(timeout=ATTEMPT_SECONDS, silence=math.inf)
        client, untried = self._client, [*self._clients]
        while True:
            untried.remove(client)
            try:
                with self._uncertain_on_timeout():
                    response = client.fetch(request, deadline)
            except (Moved, ConnectFailed) as error:  # Neither was carried out, so another host may be asked.
                if location := error.location if isinstance(error, Moved) else "":
                    following = [it for it in untried if location.startswith(f"{it.server.url}/")]
                else:
                    following = untried
                if not following or deadline.ended:
                    raise
                client = following[0]
            else:
                self._client = client
                return response

    @contextmanager
    def _uncertain_on_timeout(self) -> Iterator[None]:
        try:
            yield
        except TimedOut:  # Before the request is sent, a timeout is raised as `NotSent`.
            cause = f"{self.vendor.name} did not finish its answer (timed out)"
            raise Uncertain(cause, "Check the network.") from None

    def _content(self, response: Response) -> Fields:
        if (content := _json(response)) is not None:
            return content
        blocked = "a web page: blocked before reaching the API"
        raise self.unreadable(blocked if _is_web_page(response) else "something not JSON")

    def _fix(self, usual: str) -> str:
        return _RETIRED if self.vendor.may_be_retired else usual

    def _read_error(self, response: Response) -> ApiError:
        detail = self.vendor.read_error(_json(response) or Fields())
        name, source, status = self.vendor.name, self._key_source, detail.stands_for or response.status
        message, code, advice = detail[:3]
        said = f"HTTP {response.status}" + (f": {_quote(message)}" if message else "")
        kind: type[ApiError] = ApiError
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            wait = f"in {math.ceil(seconds)}s" if (seconds := response.retry_after) else "shortly"
            kind = TooManyRequests
            cause, fix = f"{name} is limiting the rate of requests (HTTP 429)", f"Try again {wait}."
        elif status in _REDIRECTS:
            place = _quote(response.headers.get("location", "another address"))
            kind, cause = Moved, f"{name} redirects to {place} (HTTP {status})"
            fix = "If you trust it, point base_url there."
        elif not 400 <= status < 500 or status in _MAYBE_CARRIED_OUT or not response.complete:
            kind, cause, fix = ServerError, f"{name} failed ({said})", "The trouble is at the vendor's end."
        elif status == HTTPStatus.GONE:
            kind = Moved
            cause, fix = f"{name} has retired this API ({said})", "Check base_url, or update gpufleet."
        elif _is_web_page(response) and status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            cause = f"The request to {name} was blocked before reaching the API (HTTP {status}, a web page)"
            fix = self._fix("Check base_url, and any proxy, VPN or firewall.")
        else:
            cause, fix = {
                401: (f"{name} does not accept the API key", f"Put a valid key in {source}."),
                402: (f"The {name} balance is too low", "Add credit to the account."),
                403: (f"{name} forbids this", f"Check the account, and what the key in {source} may do."),
                404: (
                    f"{name} has no such thing",
                    self._fix("If it should exist, check base_url and its path."),
                ),
            }.get(status, (f"{name} refused the request", _quote(advice or "")))
            kind, cause = Refused, f"{cause} ({said})"
        if status == HTTPStatus.UNAUTHORIZED:
            self._key = None
        error = kind(cause, fix, status=status, message=message or "", code=code or "")
        if isinstance(error, Moved) and status in _REDIRECTS:
            error.location = response.headers.get("location", "")
        return error


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if not error.not_found:
            raise


def _json(response: Response) -> Fields | None:
    return Fields.parse(response.body.decode("utf-8-sig", errors="replace"))


def _is_web_page(response: Response) -> bool:
    return response.body.lstrip().startswith(b"<")


def _quote(text: str) -> str:
    return redact(text)[:LONGEST_QUOTE]  # In this order: a secret that was cut would not be recognised.
