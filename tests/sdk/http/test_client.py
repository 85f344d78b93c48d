"""The transport, over real TLS on loopback."""

import gzip
import hashlib
import hmac
import itertools
import math
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from gpufleet.sdk import Cancelled, Deadline, ProviderError, Secret
from gpufleet.sdk.http import (
    ApiError,
    Authorization,
    Client,
    Dropped,
    NotSent,
    Renewable,
    Request,
    Server,
    Silent,
    client,
)
from tests.fakes.server import FakeServer, Refusal, Reply, route
from tests.lab.certificates import Authority
from tests.lab.sockets import LoopbackServer, server_tls
from tests.lab.tunnels import Tunnel
from tests.support.renting import soon
from tests.support.waiting import wait_for

LOOK = Request("GET", "/things")
BUY = Request("POST", "/things", headers=[("Content-Type", "application/json")], body=b"{}")


class Shop(FakeServer):
    def accepts(self, call):
        return True

    def check_access(self, call):
        if not self.accepts(call):
            raise Refusal(401, "who are you?")

    @route("GET", "/things")
    def look(self, call):
        return {}

    @route("POST", "/things")
    def buy(self, call):
        return {}


def bearer_auth(fetch):
    tokens = Renewable(fetch)

    def authorize(request, deadline):
        token = tokens.current(deadline)
        headers = [("Authorization", f"Bearer {token.reveal()}")]
        return Authorization(headers, on_rejected=lambda: tokens.reject(token))

    return authorize


@pytest.fixture(scope="module")
def authority():
    return Authority()


@pytest.fixture
def shop(authority, tmp_path):
    with Shop(server_tls(authority.for_server("127.0.0.1"), tmp_path)) as fake:
        yield fake


def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority.certificate.decode())
    return context


@pytest.fixture
def connect(shop, authority):
    made = []

    def connect(auth=None, **server):
        made.append(Client(Server(**{"url": shop.base_url, "tls": trusting(authority), **server}), auth=auth))
        return made[-1]

    yield connect
    for one in made:
        one.close()


def test_reads_share_one_connection_also_after_an_error_reply(shop, connect):
    http = connect()
    shop.fail("look", 404)
    with pytest.raises(ApiError, match="HTTP 404"):
        http.fetch(LOOK, soon())
    assert [http.fetch(LOOK, soon()).body for _ in range(20)] == [b"{}"] * 20
    assert len(shop.connections) == 1


def test_threads_open_no_more_connections_than_there_are_threads(shop, connect):
    http = connect()
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: http.fetch(LOOK, soon()).status, range(100))) == {200}
    assert len(shop.connections) <= 4


def test_a_connection_that_was_idle_too_long_is_not_used(shop, connect, monkeypatch):
    monkeypatch.setattr(client, "MAX_IDLE_SECONDS", 0)
    http = connect()
    for _ in range(2):
        http.fetch(LOOK, soon())
    assert len(shop.connections) == 2


def test_a_read_survives_a_stale_connection(shop, connect):
    http = connect()
    http.fetch(LOOK, soon())
    shop.hang_up()
    assert http.fetch(LOOK, soon()).status == 200
    shop.fail("look", "drop")  # closed only once the request is on it
    assert http.fetch(LOOK, soon()).status == 200


def test_a_write_never_meets_a_stale_connection_and_leaves_its_own_for_reads(shop, connect):
    http = connect()
    for request in (LOOK, BUY, BUY, LOOK):
        http.fetch(request, soon())
    assert len(shop.connections) == 3
    shop.hang_up()
    assert http.fetch(BUY, soon()).status == 200
    assert len(shop.calls_of("buy")) == 3


def test_a_write_whose_reply_is_lost_is_not_sent_again(shop, connect):
    http = connect()
    http.fetch(LOOK, soon())
    shop.fail("buy", "drop", after=True)
    with pytest.raises(Dropped):
        http.fetch(BUY, soon())
    assert len(shop.calls_of("buy")) == 1


def test_the_next_address_is_tried_when_one_refuses(shop, connect, monkeypatch):
    look_up = socket.getaddrinfo

    def two_addresses(host, port, *more, **options):
        hosts = ("127.0.0.2", "127.0.0.1") if host == "shop.invalid" else (host,)
        return [found for one in hosts for found in look_up(one, port, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", two_addresses)
    http = connect(url=shop.base_url.replace("127.0.0.1", "shop.invalid"), tls_name="127.0.0.1")
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.2", int(shop.base_url.rpartition(":")[2])))
        assert http.fetch(LOOK, soon()).status == 200


def test_a_new_tls_context_gets_a_new_connection(shop, connect, authority):
    first, second = trusting(authority), trusting(authority)
    contexts = iter([first, first, second, second])
    http = connect(lambda request, deadline: Authorization(tls=next(contexts)), tls=None)
    for _ in range(4):
        http.fetch(LOOK, soon())
    assert len(shop.connections) == 2


@pytest.mark.parametrize("server", [{"tls": None}, {"tls_name": "other.invalid"}])
def test_nothing_is_sent_to_an_untrusted_server(shop, connect, server):
    with pytest.raises(NotSent, match="certificate is not trusted"):
        connect(**server).fetch(BUY, soon())
    assert not shop.calls


def test_a_token_is_renewed_once_after_a_401(shop, connect):
    numbers = itertools.count(1)
    http = connect(bearer_auth(lambda deadline: (Secret(f"token-{next(numbers)}"), math.inf)))
    shop.accepts = lambda call: call.headers["Authorization"] == "Bearer token-2"
    for request in (BUY, LOOK):
        http.fetch(request, soon())
    assert [call.reply.status for call in shop.calls] == [401, 200, 200]
    shop.accepts = lambda call: False
    with pytest.raises(ApiError, match="401"):
        http.fetch(LOOK, soon())
    assert len(shop.calls) == 5


def test_a_credential_is_renewed_when_it_expires_and_not_for_a_late_rejection():
    issued = iter([("expired", 0), ("good", math.inf)])
    tokens = Renewable(lambda deadline: next(issued))
    old = tokens.current(soon())
    assert tokens.current(soon()) == "good"
    tokens.reject(old)
    assert tokens.current(soon()) == "good"


def test_a_credential_that_cannot_be_had_sends_nothing(shop, connect):
    def fail(deadline):
        raise ProviderError("Log in first")

    with pytest.raises(NotSent, match="Log in first"):
        connect(bearer_auth(fail)).fetch(BUY, soon())
    assert not shop.connections


def test_a_whole_request_can_be_signed(shop, connect):
    def signature(*parts):
        return hmac.new(b"key", repr(parts).encode(), hashlib.sha256).hexdigest()

    def sign(request, deadline):
        agent = dict(request.headers)["User-Agent"]
        return Authorization([("Signature", signature(request.method, request.target, agent, request.body))])

    shop.accepts = lambda call: (
        call.headers["Signature"]
        == signature(
            call.method, f"{call.path}?{urlencode(call.query)}", call.headers["User-Agent"], call.raw_body
        )
    )
    assert (
        connect(sign).fetch(BUY._replace(params={"dry": True, "x": "a b", "no": None}), soon()).status == 200
    )
    assert shop.calls[0].query == {"dry": "true", "x": "a b"}


def test_a_login_in_the_url_is_sent_and_never_shown(shop, connect):
    http = connect(url=shop.base_url.replace("//", "//ada:p%40ss@"))
    shop.fail("look", 500)
    with pytest.raises(ApiError) as raised:
        http.fetch(LOOK, soon())
    assert shop.calls[0].headers["Authorization"] == "Basic YWRhOnBAc3M="
    assert "ada" not in f"{raised.value} {http.server!r} {shop.calls[0].headers['Host']}"


def test_a_long_retry_after_pauses_only_that_method_and_path(shop, connect):
    http = connect()
    shop.fail("look", Reply(429, headers={"Retry-After": "500"}))
    with pytest.raises(ApiError) as raised:
        http.fetch(LOOK, Deadline())
    assert raised.value.retry_after == 500
    with pytest.raises(ApiError, match="HTTP 429") as raised:
        http.fetch(LOOK, Deadline())
    assert raised.value.retry_after > client.LONGEST_WAIT_SECONDS
    assert http.fetch(BUY, soon()).status == 200
    assert len(shop.calls) == 2


def test_an_empty_body_is_whole_though_it_is_marked_as_gzip(shop, connect):
    shop.fail("look", Reply(204, b"", {"Content-Encoding": "gzip"}))
    assert connect().fetch(LOOK, soon()).status == 204


def test_gzip_is_inflated_in_bounded_pieces(shop, connect):
    parts = [b"a" * (256 << 10), b"", b"b" * 700_000, b"c"]
    shop.fail("look", Reply(200, b"".join(map(gzip.compress, parts)), {"Content-Encoding": "gzip"}))
    chunks = list(connect().stream(LOOK, soon()))
    assert b"".join(chunks) == b"".join(parts)
    assert max(map(len, chunks)) <= 256 << 10
    connect(gzip=False).fetch(LOOK, soon())
    assert [call.headers["Accept-Encoding"] for call in shop.calls] == ["gzip", None]


def test_a_stream_left_unfinished_is_not_reused(shop, connect):
    http = connect()
    shop.fail("look", "drip")
    with http.open(LOOK, soon()) as response:
        assert next(response.chunks()) == b" "
    assert http.fetch(LOOK, soon()).body == b"{}"


def trickle(until):
    while not until.wait(0.01):
        yield b"."
    yield b"end"


@pytest.fixture
def paused(monkeypatch):
    """Set when a reader pauses, which then takes no time."""
    event = threading.Event()
    monkeypatch.setattr(Deadline, "sleep", lambda *arguments: event.set())
    return event


def test_a_stream_with_a_read_interval_pauses_once_it_has_caught_up(shop, connect, paused):
    shop.fail("look", Reply(stream=trickle(until=paused)))
    assert b"".join(connect().stream(LOOK._replace(read_interval=3600), soon())).lstrip(b".") == b"end"


def test_a_read_interval_delays_no_later_request_on_the_connection(shop, connect, paused):
    http, enough = connect(), threading.Event()
    http.fetch(LOOK._replace(read_interval=3600), soon())
    paused.clear()
    shop.fail("look", Reply(stream=trickle(until=enough)))
    for number, _ in enumerate(http.stream(LOOK, soon())):
        if number == 3:
            enough.set()
    assert len(shop.connections) == 1
    assert not paused.is_set()


def test_closing_ends_the_pause_of_a_read_interval(shop, connect, monkeypatch):
    http, ended, sleep = connect(), threading.Event(), Deadline.sleep

    def close_and_sleep(*arguments):
        threading.Thread(target=http.close).start()
        sleep(*arguments)

    monkeypatch.setattr(Deadline, "sleep", close_and_sleep)
    shop.fail("look", Reply(stream=trickle(until=ended)))
    with pytest.raises(Cancelled):
        list(http.stream(LOOK._replace(read_interval=3600), soon()))
    ended.set()


def test_silence_and_close_end_a_request(shop, connect):
    http = connect()
    shop.fail("look", "hang", times=2)
    with pytest.raises((Silent, NotSent), match="silent"):
        http.fetch(LOOK._replace(silence=0.5), Deadline())
    shop.heal()
    arrived = threading.Event()
    shop.fail("look", "hang", hook=lambda call: arrived.set())
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(http.fetch, LOOK, Deadline())
        wait_for(arrived.is_set)
        http.close()
        assert isinstance(waiting.exception(), Cancelled)


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_a_proxy_carries_the_connection_and_it_is_reused(
    shop, connect, authority, tmp_path, monkeypatch, scheme
):
    (tmp_path / "authority").write_bytes(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority"))
    tls = server_tls(authority.for_server("127.0.0.1"), tmp_path) if scheme == "https" else None
    with Tunnel(int(shop.base_url.rpartition(":")[2]), tls=tls, login="ada:p@ssword") as tunnel:
        proxy = Secret(f"{scheme}://ada:p%40ssword@127.0.0.1:{tunnel.port}")
        http = connect(url="https://hidden.invalid", tls_name="127.0.0.1", proxy=proxy)
        assert [http.fetch(LOOK, soon()).status for _ in range(2)] == [200, 200]
        assert tunnel.asked_for == ["hidden.invalid"]
        http.close()


class Echo(LoopbackServer):
    def serve(self, peer):
        peer.recv(4096)
        peer.sendall(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
        peer.sendall(peer.recv(4096))


def test_an_upgraded_connection_carries_raw_bytes(connect):
    request = Request("GET", "/", headers=[("Connection", "Upgrade"), ("Upgrade", "echo")])
    with Echo() as echo, connect(url=f"http://127.0.0.1:{echo.port}").open(request, soon()) as response:
        response.send(b"\0\xff")
        assert (response.status, response.receive(100)) == (101, b"\0\xff")
