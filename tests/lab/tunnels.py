"""Proxies of the kinds that `proxy-url` can name. Whatever host is asked for, they lead to one local port."""

import base64
import re
import socket

from tests.lab.sockets import LoopbackServer, arrivals


class Tunnel(LoopbackServer):
    """Speaks SOCKS5 and HTTP CONNECT, the latter over TLS if `tls` is given. `login` is `user:password`."""

    def __init__(self, target_port, *, tls=None, login=None):
        self._target_port, self._login = target_port, login and login.encode()
        self.asked_for = []
        super().__init__(tls)

    def serve(self, client):
        greeting = client.recv(4096)
        host = self._socks(client) if greeting.startswith(b"\x05") else self._connect(client, greeting)
        if host:
            self.asked_for.append(host)
            with socket.create_connection(("127.0.0.1", self._target_port)) as server:
                for source, content in arrivals(client, server):
                    (server if source is client else client).sendall(content)

    def _connect(self, client, request):
        if self._login and b"Basic " + base64.b64encode(self._login) not in request:
            client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            return None
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return re.match(rb"CONNECT (\S+):\d+ ", request)[1].decode()

    def _socks(self, client):
        client.sendall(b"\x05\x02" if self._login else b"\x05\x00")
        if self._login:
            user, password = self._login.split(b":")
            known = client.recv(4096) == bytes([1, len(user), *user, len(password), *password])
            client.sendall(b"\x01\x00" if known else b"\x01\x01")
            if not known:
                return None
        request = client.recv(4096)
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))
        return request[5:-2].decode() if request[3] == 3 else socket.inet_ntoa(request[4:8])
