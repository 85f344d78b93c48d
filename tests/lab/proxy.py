"""Stands in front of the lab's API server, and breaks things on request. Its users log in with tokens."""

import itertools
import json
import re
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tests.lab.sockets import LoopbackServer, arrivals, server_tls

REQUEST_LINE = re.compile(rb"([A-Z]+ \S+) HTTP/1\.1\r\n")
BEARER = re.compile(rb"(?i)(?<=\r\nauthorization: Bearer )\S+")


@dataclass
class Fault:
    pattern: str
    times: float
    answer: Callable[[], Iterable[bytes]] | None = None
    cut_after: int | None = None
    edit: Callable[[bytes], bytes] | None = None


class FaultyProxy(LoopbackServer):
    """A `pattern` is searched for in lines such as `GET /api/v1/pods?watch=true`, as kept in `requests`."""

    def __init__(self, cluster, folder):
        self._cluster = cluster
        self._upstream_tls = cluster.authority.client_tls()
        self._faults = []
        self._choosing = threading.Lock()
        self._silence = threading.Event()
        self.requests = []
        self.heads = []  # the same requests, with their headers
        self.valid_tokens = None  # When set, these stand for the administrator's, and any other gets a 401.
        super().__init__(server_tls(cluster.authority.for_server("127.0.0.1"), folder))
        self.server = f"https://127.0.0.1:{self.port}"
        self.kubeconfig = cluster.write_kubeconfig(
            folder / "kubeconfig-proxy", cluster={"server": self.server}
        )

    def answer(self, pattern, status, body=None, headers=None, times=1):
        """Reply in the server's place. Without `body`, with a Status."""
        self._faults.append(Fault(pattern, times, answer=lambda: [_reply(status, body, headers)]))

    def answer_endlessly(self, pattern, opening, filler, times=1):
        head = b"HTTP/1.1 200 OK\r\n\r\n" + opening
        self._faults.append(
            Fault(pattern, times, answer=lambda: itertools.chain([head], itertools.repeat(filler)))
        )

    def cut(self, pattern, after_bytes=0, times=1):
        """The server gets the request. Its reply, headers included, stops after so many bytes."""
        self._faults.append(Fault(pattern, times, cut_after=after_bytes))

    def rewrite(self, pattern, old, new, times=1):
        """Replace a regular expression in the request's line and headers."""
        self._faults.append(Fault(pattern, times, edit=lambda head: re.sub(old.encode(), new.encode(), head)))

    def expire_next_watch(self, pattern=""):
        """As the server does it: with a 200, and then an event."""
        status = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old resource version"}
        event = json.dumps({"type": "ERROR", "object": status}) + "\n"
        self.answer(f"{pattern}.*watch=true", 200, event.encode())

    def go_silent(self):
        """Connections stay open and carry nothing. Those made before `recover` never speak again."""
        self._silence.set()

    def recover(self):
        self._faults.clear()
        if self._silence.is_set():
            self._silence = threading.Event()

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.requests)

    def serve(self, client):
        silence, allowance = self._silence, None
        plain = socket.create_connection(("127.0.0.1", self._cluster.port))
        with self._upstream_tls.wrap_socket(plain, server_hostname="127.0.0.1") as server:
            for source, content in arrivals(client, server):
                if silence.is_set():
                    break
                if source is server:
                    client.sendall(content[:allowance])
                    if allowance is not None and (allowance := allowance - len(content)) <= 0:
                        return
                    continue
                if line := REQUEST_LINE.match(content):
                    fault = self._fault_for(line[1].decode(), content)
                    if fault.answer:
                        _answer(client, fault.answer())
                        return
                    content, allowance = fault.edit(content) if fault.edit else content, fault.cut_after
                    if self.valid_tokens is not None:
                        content = BEARER.sub(self._cluster.tokens["admin"].encode(), content)
                server.sendall(content)
        while silence.is_set() and client.recv(1 << 16):
            pass

    def _fault_for(self, line, head):
        with self._choosing:
            self.requests.append(line)
            self.heads.append(head.partition(b"\r\n\r\n")[0].decode())
            token = BEARER.search(head)
            if self.valid_tokens is not None and not (token and token[0].decode() in self.valid_tokens):
                return Fault("", 1, answer=lambda: [_reply(401)])
            for fault in self._faults:
                if fault.times > 0 and re.search(fault.pattern, line):
                    fault.times -= 1
                    return fault
        return Fault("", 1)


def _reply(status, body=None, headers=None):
    if body is None:
        body = {"kind": "Status", "status": "Failure", "code": status, "message": "injected fault"}
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Content-Length": len(content), "Connection": "close", **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Injected\r\n{lines}\r\n".encode() + content


def _answer(client, pieces):
    for piece in pieces:
        client.sendall(piece)
    # Closing with a request's body unread would reset the connection, and lose the answer.
    socket.socket.shutdown(client, socket.SHUT_WR)
    while socket.socket.recv(client, 1 << 16):
        pass
