"""A JSON API on a loopback port, with faults on demand."""

import json
import random
import re
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

WEB_PAGE = b"<!DOCTYPE html><html><title>Attention Required</title><body>Error 1010</body></html>"


@dataclass
class Reply:
    status: int = 200
    body: Any = None  # JSON data, bytes, or nothing
    headers: dict = field(default_factory=dict)
    stream: Iterable[bytes] | None = None  # sent in the place of a body, as it comes


class Refusal(Exception):
    """Raised by a route, to answer with the vendor's kind of error."""

    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


@dataclass
class Call:
    operation: str | None
    method: str
    path: str
    query: dict
    headers: Any
    raw_body: bytes
    reply: Reply | None = None  # what the route answered; None if it never ran
    at: float = field(default_factory=time.monotonic)

    @property
    def body(self):
        return json.loads(self.raw_body) if self.raw_body else None


@dataclass
class Fault:
    operation: str | None
    how: int | str | Reply | None
    times: float
    after: bool
    hook: Callable[[Call], object] | None


def route(method, pattern):
    """Mark a method as an operation, named after it. It gets the call and each `*` of the path."""

    def mark(function):
        function.route = (method, re.compile(pattern.replace("*", "([^/]+)")))
        return function

    return mark


def check_fields(body, required, optional, refusal):
    """Refuse a body with a missing, unknown or mistyped field. Both arguments map names to types."""
    if not isinstance(body, dict):
        raise refusal("the body must be an object")
    known = required | optional
    for name in {*required, *body}:
        if name not in known or type(body.get(name)) is not known[name]:
            raise refusal(f"{name} is missing, unknown or of the wrong type")


class FakeServer:
    prefix = ""

    def __init__(self, tls=None):
        self.calls = []
        self.connections = []  # the socket of each one that was accepted
        self.limit = None  # one of `limits`
        self.throttled = []  # the calls that it refused, which are not in `calls`
        self.crashes = []  # of the fake itself
        self.seconds_ahead = 0  # of the time that its replies tell
        self.lock = threading.RLock()  # held while a route runs
        self.closing = threading.Event()
        self._faults = []
        self._random_fault = lambda call: None
        members = (getattr(type(self), name) for name in dir(type(self)))
        self._routes = [member for member in members if hasattr(member, "route")]
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(128)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.fake = self
        self.base_url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}{self.prefix}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
        assert not self.crashes, self.crashes[0]

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
        self.hang_up()

    def hang_up(self):
        """Close every connection, as a server does with idle ones."""
        for connection in self.connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def fail(self, operation, how=None, *, times=1, after=False, hook=None):
        """Spoil the next calls of an operation, or of any if it is None; `times` may be `math.inf`.

        `how` is a status, a `Reply`, "html", "drop", "hang", "drip", or None to only call the hook.
        With `after`, the call takes effect first. `hook(call)` runs at that point, before any answer.
        """
        assert operation is None or hasattr(getattr(self, operation), "route")
        with self.lock:
            self._faults.append(Fault(operation, how, times, after, hook))

    def fail_at_random(self, seed, share=0.2, kinds=(429, 500, 503, "html", "drop"), hook=None):
        """Spoil that share of all calls. A refusal always comes before the effect, as at a real vendor."""
        dice = random.Random(seed)

        def choose(call):
            if dice.random() >= share:
                return None
            how = dice.choice(kinds)
            is_refusal = how == "html" or (isinstance(how, int) and how < 500)
            return Fault(None, how, 1, not is_refusal and dice.random() < 0.5, hook)

        self._random_fault = choose

    def heal(self):
        with self.lock:
            self._faults.clear()
            self._random_fault = lambda call: None

    def calls_of(self, operation):
        return [call for call in self.calls if call.operation == operation]

    def check_access(self, call):
        """Raise a `Refusal` for a call without the key."""

    def check_body(self, call):
        if call.raw_body and call.headers["Content-Type"] != "application/json":
            raise Refusal(415, "the body must be JSON")

    def error(self, status, message, code=None):
        return Reply(status, {"message": message})

    def answer(self, call):
        """The reply, or None to drop the connection."""
        handler, arguments = self._find(call)
        call.operation = handler and handler.__name__
        with self.lock:
            wait = self.limit.take(call) if self.limit else 0
            headers = self.limit.headers() if self.limit else {}
        if wait:
            self.throttled.append(call)
            return Reply(429, self.error(429, "slow down").body, headers | {"Retry-After": str(wait)})
        reply = self._answer_in_turn(call, handler, arguments)
        return reply and replace(reply, headers=headers | reply.headers)

    def _answer_in_turn(self, call, handler, arguments):
        with self.lock:
            self.calls.append(call)
            fault = self._next_fault(call)
        if fault is None or fault.after:
            self._perform(handler, call, arguments)
        if fault and fault.hook:
            fault.hook(call)
        if fault and fault.how is not None:
            return self._spoil(fault.how)
        return call.reply or self._perform(handler, call, arguments)

    def _find(self, call):
        for handler in self._routes:
            method, pattern = handler.route
            match = call.path.startswith(self.prefix) and pattern.fullmatch(call.path[len(self.prefix) :])
            if match and method == call.method:
                return handler, [unquote(part) for part in match.groups()]
        return None, []

    def _next_fault(self, call):
        for fault in self._faults:
            if fault.times > 0 and fault.operation in (None, call.operation):
                fault.times -= 1
                return fault
        return self._random_fault(call)

    def _perform(self, handler, call, arguments):
        try:
            with self.lock:
                self.check_access(call)
                if handler is None:
                    raise Refusal(404, "no such route")
                self.check_body(call)
                reply = handler(self, call, *arguments)
                reply = reply if isinstance(reply, Reply) else Reply(200, reply)
                if not isinstance(reply.body, bytes):
                    reply.body = json.loads(json.dumps(reply.body))  # as it is now
        except Refusal as refusal:
            reply = self.error(refusal.status, refusal.message, refusal.code)
        call.reply = reply
        return reply

    def _spoil(self, how):
        match how:
            case "hang":
                self.closing.wait()
            case "html":
                return Reply(403, WEB_PAGE, {"Content-Type": "text/html"})
            case "drip":
                return Reply(stream=iter(lambda: b"" if self.closing.wait(0.02) else b" ", b""))
            case 429:
                return Reply(429, self.error(429, "slow down").body, {"Retry-After": "0"})
            case int():
                return self.error(how, "injected fault")
            case Reply():
                return how
            case _:
                assert how == "drop", how
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.fake.connections.append(self.connection)
        with suppress(OSError):
            super().handle()

    def _serve(self):
        self.close_connection = True  # unless a whole reply is sent
        url, fake = urlsplit(self.path), self.server.fake
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) == size:
            self._answer(
                fake, Call(None, self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
            )

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _answer(self, fake, call):
        try:
            reply = fake.answer(call)
        except Exception:
            fake.crashes.append(traceback.format_exc())
            return
        if reply is None:
            return
        body = reply.body
        content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        length = {"Connection": "close"} if reply.stream else {"Content-Length": str(len(content))}
        self.send_response(reply.status)
        for name, value in {"Content-Type": "application/json", **length, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in reply.stream or [content]:
            self.wfile.write(chunk)
        self.close_connection = bool(reply.stream) or "Content-Length" in reply.headers

    def date_time_string(self, timestamp=None):
        return super().date_time_string(time.time() + self.server.fake.seconds_ahead)

    def log_message(self, *arguments):
        pass
