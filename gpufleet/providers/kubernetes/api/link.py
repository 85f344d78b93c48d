"""One kept-alive HTTP connection to an API server, and the translation of all that can go wrong on it."""

import socket
import ssl
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpcore

from gpufleet.providers.kubernetes.api.errors import ADDRESS_FIX, Dropped, NotSent
from gpufleet.providers.kubernetes.api.kubeconfig import Access
from gpufleet.providers.kubernetes.api.proxies import choose_proxy
from gpufleet.providers.kubernetes.api.wire import Stopwatch, Wire
from gpufleet.sdk import Deadline, FleetError, ProviderError, TimedOut

HANDSHAKE_SECONDS = 20
INFLATED_CHUNK_BYTES = 256 << 10
GZIP_FORMAT = 16 + zlib.MAX_WBITS
NETWORK_FIX = "Check the network or VPN, and `server` in the kubeconfig."


class Link:
    def __init__(self, access: Access, tls: ssl.SSLContext | None) -> None:
        self.tls = tls
        self.since_last_use = Stopwatch()
        self._server = urlsplit(access.server)
        self._proxy = choose_proxy(access)
        self.wire = Wire(self._server.netloc, tls, access.cluster.tls_server_name)
        self._pool = httpcore.ConnectionPool(ssl_context=tls, proxy=self._proxy, network_backend=self.wire)
        self._sent = False

    def request(
        self,
        method: str,
        target: str,
        headers: Sequence[tuple[str, str]],
        body: bytes | None,
        deadline: Deadline,
        silence: float,
    ) -> "Reply":
        server = self._server
        self.wire.deadline, self.wire.silence, self._sent = deadline, min(silence, HANDSHAKE_SECONDS), False
        length = [] if body is None else [("Content-Length", str(len(body)))]
        with self.translating():
            request = httpcore.Request(
                method,
                httpcore.URL(
                    scheme=server.scheme,
                    host=server.hostname or "",
                    port=server.port,
                    target=server.path + target,
                ),
                headers=[
                    (name, value.encode()) for name, value in (("Host", server.netloc), *headers, *length)
                ],
                content=body,
                extensions={"trace": partial(self._note_progress, silence)},
            )
            return Reply(self, self._pool.handle_request(request))

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except TimedOut as error:
            if self._sent:
                raise
            raise NotSent(error.cause, NETWORK_FIX) from None
        except FleetError:
            raise
        except Exception as error:  # httpcore's errors have no common base, and socksio's pass through it.
            if self._sent:
                raise Dropped(
                    f"Lost the connection to {self._server.netloc}: {_describe(error)}", NETWORK_FIX
                ) from None
            raise self._unreachable(error) from None

    def _note_progress(self, silence: float, step: str, details: dict[str, Any]) -> None:
        if step.endswith("send_request_headers.started") and details["request"].method != b"CONNECT":
            self._sent, self.wire.silence = True, silence

    def _unreachable(self, error: Exception) -> NotSent:
        route, fix = self._server.netloc, NETWORK_FIX
        if self._proxy:
            route += f" through the proxy at {self._proxy.url.host.decode()}, port {self._proxy.url.port}"
            fix = "Check the proxy and its login (`proxy-url`, HTTPS_PROXY), or list the cluster in NO_PROXY."
        if isinstance(error, ssl.SSLCertVerificationError):
            fix = "Check the kubeconfig's `certificate-authority` and `tls-server-name`, and the clock."
        return NotSent(f"Cannot connect to {route}: {_describe(error)}", fix)


class Reply:
    def __init__(self, link: Link, response: httpcore.Response) -> None:
        self.link = link
        self.status = response.status
        self.headers = {name.decode().lower(): value.decode("latin-1") for name, value in response.headers}
        self.complete = False
        self._response = response

    def upgrade(self, silence: float) -> httpcore.NetworkStream:
        """The connection itself, after a 101."""
        self.link.wire.silence = silence
        stream: httpcore.NetworkStream = self._response.extensions["network_stream"]
        return stream

    def chunks(self) -> Iterator[bytes]:
        with self.link.translating():
            received = self._response.iter_stream()
            yield from _inflate(received) if self.headers.get("content-encoding") == "gzip" else received
        self.complete = True

    def read(self, limit: int) -> bytes:
        body = bytearray()
        for chunk in self.chunks():
            body += chunk
            if len(body) > limit:
                raise ProviderError(f"The cluster's reply is larger than {limit >> 20} MiB", ADDRESS_FIX)
        return bytes(body)

    def close(self) -> None:
        self._response.close()


def _inflate(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """In pieces of bounded size, however well the reply compresses."""
    inflater = zlib.decompressobj(GZIP_FORMAT)
    for chunk in chunks:
        while chunk:
            if inflater.eof:
                inflater = zlib.decompressobj(GZIP_FORMAT)
            while piece := inflater.decompress(chunk, INFLATED_CHUNK_BYTES):
                yield piece
                chunk = inflater.unconsumed_tail
                if inflater.eof or (not chunk and len(piece) < INFLATED_CHUNK_BYTES):
                    break
            chunk = inflater.unused_data
    if not inflater.eof:
        raise EOFError("the reply was cut short")


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({(error.reason or 'no reason given').replace('_', ' ').lower()})"
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
