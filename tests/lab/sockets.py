"""What the lab's proxies share: a threaded server on loopback, and a pump between two sockets."""

import select
import socket
import ssl
import threading
from contextlib import suppress


class LoopbackServer:
    """Subclasses implement `serve`, which runs in a thread for each connection."""

    def __init__(self, tls=None):
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._connections = set()
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_connections()

    def drop_connections(self):
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._run, args=[self._listener.accept()[0]], daemon=True).start()

    def _run(self, plain):
        with plain, plain.dup() as handle, suppress(OSError):
            self._connections.add(handle)
            try:
                with self._tls.wrap_socket(plain, server_side=True) if self._tls else plain as client:
                    self.serve(client)
            finally:
                self._connections.discard(handle)


def server_tls(key_pair, folder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*key_pair.save(folder, "proxy"))
    return context


def arrivals(*sockets):
    """Each piece that comes, with the socket that it came from, until one of them closes."""
    while True:
        for source in select.select(sockets, [], [])[0]:
            source.setblocking(False)  # What woke us may be TLS's own traffic.
            try:
                content = source.recv(1 << 16)
            except (ssl.SSLWantReadError, BlockingIOError):
                continue
            finally:
                source.setblocking(True)
            if not content:
                return
            yield source, content
