"""One HTTP/1.1 connection, its requests and responses, and the translation of all that can go wrong on it."""

import logging
import math
import socket
import ssl
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import httpcore

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, TimedOut
from gpufleet.sdk.http.backend import SocketBackend, Stopwatch
from gpufleet.sdk.http.errors import Abandoned, ConnectFailed, Dropped, Unreadable
from gpufleet.sdk.http.proxies import environment_proxy, parse_proxy
from gpufleet.sdk.http.rate_limit import Priority
from gpufleet.secret import Secret

HANDSHAKE_SECONDS = 20
INFLATED_CHUNK_BYTES = 256 << 10
GZIP_FORMAT = 16 + zlib.MAX_WBITS

Headers = Sequence[tuple[str, str | Secret]]
Params = Mapping[str, object]  # None is left out, and a list repeats its key

_log = logging.getLogger(__name__)


class Server(NamedTuple):
    """Where requests go, and what to tell the user when they fail. Build it with keywords."""

    url: str  # It may have a path prefix. A `user:password@` in it is sent as Basic authentication.
    name: str = ""  # for messages, beside the host
    tls: ssl.SSLContext | None = None  # by default, SSL_CERT_FILE or else the public authorities
    tls_name: str = ""  # to find in its certificate, if not the host's
    gzip: bool = True
    proxy: Secret | None = None  # http, https or socks5; by default the environment's
    proxy_setting: str = "The proxy"  # where the user wrote `proxy`
    go_proxy_rules: bool = False  # read the environment as Go programs do
    network_fix: str = "Check the network, any proxy and the address."
    proxy_fix: str = "Check the proxy and its login (HTTPS_PROXY, ALL_PROXY), or list the host in NO_PROXY."
    certificate_fix: str = "Behind a proxy that inspects TLS, set SSL_CERT_FILE to its certificate."

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def __str__(self) -> str:
        return f"{self.name} at {self.host}" if self.name else self.host

    def __repr__(self) -> str:
        return str(self)  # The URL may hold a password.


class Retry(Flag):
    """The failures after which a request is sent again."""

    NEVER = 0
    THROTTLED = auto()  # a 429; for a read, also a 5xx with Retry-After
    UNSENT = auto()  # no connection could be made
    UNCERTAIN = auto()  # a lost reply, a timeout or a 5xx: only for requests that are safe to repeat


class Request(NamedTuple):
    """Give all but the first five fields by keyword."""

    method: str
    path: str
    params: Params | None = None
    headers: Headers = ()
    body: bytes | None = None
    silence: float = 65  # the longest wait for any one byte
    timeout: float | None = None  # of one attempt
    retry: Retry = Retry.THROTTLED
    priority: Priority = Priority.LISTING
    only_reads: bool = False  # though it is no GET
    # Once all that has arrived is read, the least time between two wake-ups. For a stream of small events,
    # waking costs more than the event does.
    read_interval: float = 0

    @property
    def target(self) -> str:
        """The path and query as they are sent, without the server's prefix."""
        params = {
            key: str(value).lower() if isinstance(value, bool) else value
            for key, value in (self.params or {}).items()
            if value is not None
        }
        query = f"?{urlencode(params, doseq=True, errors='replace')}" if params else ""
        return quote(self.path, safe="/:%@") + query

    @property
    def is_read(self) -> bool:
        return self.only_reads or (self.method == "GET" and "Upgrade" not in dict(self.headers))

    def __repr__(self) -> str:
        return f"{self.method} {self.path}"  # The body may hold secrets.


class Connection:
    """It connects on its first request, and serves one request at a time."""

    def __init__(self, server: Server, tls: ssl.SSLContext | None) -> None:
        self.server, self.tls = server, tls
        self.idle_for = Stopwatch()
        self.backend = SocketBackend(server.host, tls, server.tls_name)
        self._url = urlsplit(server.url)
        self._proxy = (
            parse_proxy(server.proxy, server.proxy_setting)
            if server.proxy
            else environment_proxy(self._url, go_rules=server.go_proxy_rules)
        )
        self._pool = httpcore.ConnectionPool(ssl_context=tls, proxy=self._proxy, network_backend=self.backend)
        self._sent = False

    def send(self, request: Request, deadline: Deadline) -> "Response":
        self.backend.deadline, self.backend.silence = deadline, min(request.silence, HANDSHAKE_SECONDS)
        self.backend.read_interval = 0
        self._sent, watch = False, Stopwatch()
        url = f"{self._url.scheme}://{self.server.host}{self._url.path}{request.path}"
        try:
            with self.wrap_errors():
                response = Response(self, self._pool.handle_request(self._encode(request)))
        except BaseException as error:
            self.close()
            _log.debug("%s %s: %r after %.3fs", request.method, url, error, watch.elapsed())
            raise
        self.backend.read_interval = request.read_interval
        _log.debug("%s %s: %d in %.3fs", request.method, url, response.status, watch.elapsed())
        return response

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except FleetError as error:
            if isinstance(error, Cancelled) and self._sent:
                raise Abandoned from None
            if isinstance(error, TimedOut) and not self._sent:
                raise ConnectFailed(error.cause, self.server.network_fix) from None
            raise
        except Exception as error:  # httpcore's errors have no common base, and socksio's pass through it.
            if self._sent:
                cause = f"Lost the connection to {self.server}: {_describe(error)}"
                raise Dropped(cause, self.server.network_fix) from None
            raise self._connect_failed(error) from None

    def _encode(self, request: Request) -> httpcore.Request:
        url, body = self._url, request.body
        headers: list[tuple[str, str | Secret]] = [("Host", self.server.host.encode("idna").decode())]
        headers += request.headers
        if body is not None or request.method in ("POST", "PUT", "PATCH"):
            headers.append(("Content-Length", str(len(body or b""))))
        target = quote(url.path.rstrip("/"), safe="/:%@!$&'()*+,;=") + request.target
        host = (url.hostname or "").encode("idna")
        return httpcore.Request(
            request.method,
            httpcore.URL(scheme=url.scheme, host=host, port=url.port, target=target or "/"),
            headers=[
                (name, (text if isinstance(text, str) else text.reveal()).encode()) for name, text in headers
            ],
            content=body,
            extensions={"trace": partial(self._trace, request.silence)},
        )

    def _trace(self, silence: float, step: str, details: dict[str, Any]) -> None:
        if step.endswith("send_request_headers.started") and details["request"].method != b"CONNECT":
            self.backend.deadline.check(self.server.host)
            self._sent, self.backend.silence = True, silence

    def _connect_failed(self, error: Exception) -> ConnectFailed:
        route, fix = str(self.server), self.server.network_fix
        if self._proxy:
            route += f" through the proxy at {self._proxy.url.host.decode()}, port {self._proxy.url.port}"
            fix = self.server.proxy_fix
        if isinstance(error, ssl.SSLCertVerificationError):
            fix = self.server.certificate_fix
        return ConnectFailed(f"Cannot connect to {route}: {_describe(error)}", fix)


class Response:
    def __init__(self, connection: Connection, response: httpcore.Response) -> None:
        self.status = response.status
        self.headers = {name.decode().lower(): value.decode("latin-1") for name, value in response.headers}
        self.warnings = [
            value.decode(errors="replace") for name, value in response.headers if name.lower() == b"warning"
        ]
        self.body = b""  # set by `read`
        self.complete = False  # the body was read to its end
        self._connection, self._response = connection, response

    @property
    def retry_after(self) -> float | None:
        """The header, in seconds from now."""
        value = self.headers.get("retry-after", "")
        try:
            seconds = float(value)
        except ValueError:
            from email.utils import parsedate_to_datetime

            try:
                seconds = (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
            except (ValueError, TypeError, OverflowError):
                return None
        return max(0.0, seconds) if math.isfinite(seconds) else None

    def chunks(self) -> Iterator[bytes]:
        """The body as it arrives, inflated."""
        with self._connection.wrap_errors():
            received = self._response.iter_stream()
            yield from _inflate(received) if self.headers.get("content-encoding") == "gzip" else received
        self.complete = True

    def read(self, limit: int) -> None:
        body, server = bytearray(), self._connection.server
        for chunk in self.chunks():
            body += chunk
            if len(body) > limit:
                raise Unreadable(
                    f"The reply of {server} is larger than {limit >> 20} MiB", server.network_fix
                )
        self.body = bytes(body)

    def set_silence(self, seconds: float) -> None:
        """Replace the request's `silence` from here on."""
        self._connection.backend.silence = seconds

    def receive(self, max_bytes: int) -> bytes:
        """After a 101: raw bytes, or none once the connection has closed. Another thread may `send`."""
        stream: httpcore.NetworkStream = self._response.extensions["network_stream"]
        with self._connection.wrap_errors():
            return stream.read(max_bytes)

    def send(self, content: bytes) -> None:
        """After a 101: write raw bytes."""
        with self._connection.wrap_errors():
            self._response.extensions["network_stream"].write(content)

    def close(self) -> None:
        self._response.close()


def _inflate(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """In pieces of bounded size, however well the reply compresses."""
    inflater = None  # An empty body, as of a 204, is no gzip stream that was cut short.
    for chunk in chunks:
        while chunk:
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj(GZIP_FORMAT)
            while piece := inflater.decompress(chunk, INFLATED_CHUNK_BYTES):
                yield piece
                chunk = inflater.unconsumed_tail
                if inflater.eof or (not chunk and len(piece) < INFLATED_CHUNK_BYTES):
                    break
            chunk = inflater.unused_data
    if inflater and not inflater.eof:
        raise EOFError("the reply was cut short")


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({(error.reason or 'no reason given').replace('_', ' ').lower()})"
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
