"""Sockets for httpcore whose every wait, from DNS to the last byte, honours a `Deadline`.

TLS runs in memory, so it can be nested (an HTTPS proxy), and one thread can read while another writes.
"""

import math
import select
import socket
import ssl
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import httpcore

from gpufleet.deadline import Deadline
from gpufleet.sdk.http.errors import Silent
from gpufleet.threads import abandonable

CONNECT_SECONDS = 10
READ_BYTES = 256 << 10
CLOCK_CHECK_SECONDS = 4  # A poll does not count the time that the computer is asleep.
# Keep-alive also keeps a quiet shell open through load balancers that drop idle connections.
TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPALIVE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
}


class Stopwatch:
    """Counts the time that the computer spent asleep too, which the monotonic clock leaves out."""

    def __init__(self) -> None:
        self._started = time.monotonic(), time.time()

    def elapsed(self) -> float:
        return max(time.monotonic() - self._started[0], time.time() - self._started[1])


class SocketBackend(httpcore.NetworkBackend):
    """Serves one request at a time, which sets the public attributes. It ignores httpcore's timeouts."""

    def __init__(self, host: str, tls: ssl.SSLContext | None, tls_name: str) -> None:
        self.deadline = Deadline()
        self.silence = math.inf  # the longest wait for any one byte
        self.read_interval = 0.0
        self._host, self._tls, self._tls_name = host, tls, tls_name
        self._woke_at = -math.inf

    def connect_tcp(self, host: str, port: int, *unused: Any, **options: Any) -> httpcore.NetworkStream:
        look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        addresses = [
            str(found[4][0]) for found in abandonable(look_up, self.deadline, f"the address of {host}")
        ]
        return _SocketStream(self, abandonable(partial(_connect, addresses, port), self.deadline, self._host))

    def wait_to_read(self, sock: socket.socket) -> None:
        self.wait(sock, select.POLLIN, pause=self._woke_at + self.read_interval - time.monotonic())
        self._woke_at = time.monotonic()

    def wait(self, sock: socket.socket, event: int, pause: float = 0) -> None:
        silence, quiet, poller = self.silence, Stopwatch(), select.poll()
        poller.register(sock, event)
        if pause > 0:  # It counts as silence: the computer may fall asleep in it.
            self.deadline.sleep(pause, self._host)
        with self.deadline.on_cancel(lambda: sock.shutdown(socket.SHUT_RDWR)):
            while True:
                step = min(CLOCK_CHECK_SECONDS, max(0, silence - quiet.elapsed()))
                ready = poller.poll(1000 * self.deadline.remaining(step))
                self.deadline.check(self._host)
                if ready:
                    return
                if quiet.elapsed() > silence:
                    raise Silent(
                        f"{self._host} has been silent for {quiet.elapsed():.0f}s",
                        "Check the network or VPN.",
                    )

    def name_to_verify(self, context: ssl.SSLContext, host: str | None) -> str | None:
        """`tls_name` is for the server, and not for a proxy in front of it."""
        return self._tls_name if self._tls_name and context is self._tls else host


def _connect(addresses: list[str], port: int) -> socket.socket:
    """An address that does not answer, as on a broken IPv6 route, gets only its share of the time."""
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), CONNECT_SECONDS / len(addresses))
    return socket.create_connection((addresses[-1], port), CONNECT_SECONDS)


class _SocketStream(httpcore.NetworkStream):
    def __init__(self, backend: SocketBackend, sock: socket.socket) -> None:
        self.backend, self._sock = backend, sock
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in TCP_OPTIONS.items():
            with suppress(AttributeError, OSError):  # Each system has only some of them.
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore.NetworkStream:
        try:
            return _TlsStream(self, ssl_context, self.backend.name_to_verify(ssl_context, server_hostname))
        except BaseException:
            self.close()
            raise

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        while True:
            self.backend.deadline.check()
            try:
                return self._sock.recv(max_bytes)
            except BlockingIOError:
                self.backend.wait_to_read(self._sock)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        unsent = memoryview(buffer)
        while unsent:
            try:
                unsent = unsent[self._sock.send(unsent) :]
            except BlockingIOError:
                self.backend.wait(self._sock, select.POLLOUT)
            except OSError as error:  # After a WriteError, httpcore still reads an early error reply.
                raise httpcore.WriteError(error.strerror) from error

    def close(self) -> None:
        self._sock.close()

    def get_extra_info(self, info: str) -> Any:
        if info != "is_readable":
            return None
        poller = select.poll()
        poller.register(self._sock, select.POLLIN)
        return bool(poller.poll(0))


class _TlsStream(_SocketStream):
    def __init__(self, below: _SocketStream, context: ssl.SSLContext, name: str | None) -> None:
        self.backend, self._sock, self._below = below.backend, below._sock, below
        self._received, self._to_send = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._received, self._to_send, server_hostname=name)
        self._in_session, self._sending = threading.Lock(), threading.Lock()
        self._handshake()

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        while True:
            try:
                with self._in_session:
                    return self._session.read(max_bytes)
            except ssl.SSLWantReadError:
                if not self._receive():
                    return b""

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        with self._sending:
            with self._in_session:
                self._session.write(buffer)
                encrypted = self._to_send.read()
            self._below.write(encrypted)

    def _handshake(self) -> None:
        while True:
            try:
                self._session.do_handshake()
            except ssl.SSLWantReadError:
                self._below.write(self._to_send.read())
                if not self._receive():
                    raise ConnectionError("the connection closed during the TLS handshake") from None
            else:
                self._below.write(self._to_send.read())
                return

    def _receive(self) -> bool:
        encrypted = self._below.read(READ_BYTES)
        with self._in_session:
            self._received.write(encrypted)
        return bool(encrypted)
