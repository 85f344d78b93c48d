"""One HTTP request that can be given up at any point, and that knows whether it was sent."""

import logging
import queue
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import httpx

from gpufleet.deadline import Deadline
from gpufleet.threads import spawn

_POLL_SECONDS = 0.05
_CHUNKS_AHEAD = 16

_log = logging.getLogger(__name__)


class Broken(Exception):
    """The connection failed, or its time ran out."""


class Exchange:
    """The request runs on a thread of its own, because name lookup and connecting cannot be interrupted.

    The client must not keep connections alive: each exchange shuts its own down.
    """

    def __init__(self, client: httpx.Client, request: httpx.Request) -> None:
        self.sent = False  # final once closed: if False, the server never saw the request
        self._closed = False
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._arrivals: queue.Queue[httpx.Response | bytes | Exception] = queue.Queue(_CHUNKS_AHEAD)
        request.extensions["trace"] = self._trace
        spawn(lambda: self._run(client, request), "http")

    def head(self, deadline: Deadline) -> httpx.Response:
        """The status and headers. Call it once, before `chunk`."""
        while (response := self._next(deadline)) is None:
            pass
        assert isinstance(response, httpx.Response)
        return response

    def chunk(self, deadline: Deadline) -> bytes | None:
        """More of the body: empty at its end, and None after a moment in which nothing came."""
        chunk = self._next(deadline)
        assert not isinstance(chunk, httpx.Response)
        return chunk

    def close(self) -> None:
        with self._lock:
            self._closed = True
            connection, self._socket = self._socket, None
        if connection:
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _next(self, deadline: Deadline) -> httpx.Response | bytes | None:
        if deadline.ended:
            raise Broken("timed out")
        try:
            arrival = self._arrivals.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        if isinstance(arrival, Exception):
            raise Broken(str(arrival) or type(arrival).__name__) from None
        return arrival

    def _run(self, client: httpx.Client, request: httpx.Request) -> None:
        url, began = request.url.copy_with(query=None), time.monotonic()
        try:
            with closing(client.send(request, stream=True)) as response:
                seconds = time.monotonic() - began
                _log.debug("%s %s: %d in %.3fs", request.method, url, response.status_code, seconds)
                self._deliver(response)
                for chunk in filter(None, response.iter_bytes()):
                    self._deliver(chunk)
            self._deliver(b"")
        except Exception as error:  # Whatever it is, the waiting thread must hear of it.
            _log.debug("%s %s: %r after %.3fs", request.method, url, error, time.monotonic() - began)
            self._deliver(error)

    def _deliver(self, arrival: httpx.Response | bytes | Exception) -> None:
        while not self._closed:
            with suppress(queue.Full):
                return self._arrivals.put(arrival, timeout=_POLL_SECONDS)
        return None

    def _trace(self, event: str, info: Mapping[str, Any]) -> None:
        with self._lock:
            if event.endswith("connect_tcp.complete") and not self._closed:
                # A copy, because TLS takes the original over.
                self._socket = info["return_value"].get_extra_info("socket").dup()
            elif event.endswith("send_request_headers.started"):
                if self._closed:
                    raise Broken("given up before it was sent")
                self.sent = self.sent or info["request"].method != b"CONNECT"  # That only reaches a proxy.
