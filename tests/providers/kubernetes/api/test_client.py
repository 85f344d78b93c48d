import gzip
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet import __version__
from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError, TimedOut
from gpufleet.providers.kubernetes.api.client import ApiError
from gpufleet.sdk.http import NotSent, connection
from tests.support.waiting import wait_for


@pytest.fixture
def client(faulty_proxy, client_for):
    return client_for(faulty_proxy.kubeconfig)


def version(client, deadline=None):
    return client.get("/version", dict, deadline or Deadline(90))


def create(client, namespace):
    body = {"metadata": {"generateName": "made-"}}
    return client.send("POST", f"/api/v1/namespaces/{namespace}/configmaps", body, dict, Deadline(90))


def test_objects_are_created_patched_listed_and_deleted(client, namespace, faulty_proxy):
    deadline, collection = Deadline(90), f"/api/v1/namespaces/{namespace}/configmaps"
    path = f"{collection}/{create(client, namespace)['metadata']['name']}"
    client.send("PATCH", path, {"metadata": {"labels": {"a": "b"}}}, dict, deadline)
    assert (
        len(client.get(collection, dict, deadline, {"labelSelector": "a in (b, c)", "limit": None})["items"])
        == 1
    )
    client.send("DELETE", path, {}, dict, deadline)
    with pytest.raises(ApiError, match="not found") as raised:
        client.get(path, dict, deadline)
    assert (raised.value.status, raised.value.reason) == (404, "NotFound")
    assert all(f"User-Agent: gpufleet/{__version__}" in head for head in faulty_proxy.heads)


def test_a_missing_permission_is_named_with_the_fix(cluster, client_for):
    with pytest.raises(ApiError, match=r'"member" cannot list resource "nodes".*administrator'):
        client_for(cluster.member_kubeconfig).get("/api/v1/nodes", dict, Deadline(90))


def test_a_write_whose_reply_is_lost_is_not_sent_again(cluster, client, faulty_proxy, namespace):
    version(client)
    faulty_proxy.cut("POST")
    with pytest.raises(ProviderError, match="Lost the connection") as raised:
        create(client, namespace)
    assert not isinstance(raised.value, NotSent | ApiError)
    assert len(cluster.api.items(f"/api/v1/namespaces/{namespace}/configmaps")) == 1


def test_a_read_is_repeated_when_a_kept_connection_has_died(client, faulty_proxy):
    expected = version(client)
    faulty_proxy.cut("GET")
    assert version(client) == expected


def test_only_a_read_is_repeated_after_a_server_error(client, faulty_proxy, namespace):
    for method in ("GET", "POST"):
        faulty_proxy.answer(method, 503, headers={"Retry-After": 0})
    assert version(client)["major"] == "1"
    with pytest.raises(ApiError, match="HTTP 503"):
        create(client, namespace)


def test_a_429_is_waited_out(client, faulty_proxy):
    faulty_proxy.answer("", 429, headers={"Retry-After": 1})
    started = time.monotonic()
    assert version(client)["major"] == "1"
    assert time.monotonic() - started >= 1


def test_a_long_retry_after_is_reported_and_still_honoured(client, faulty_proxy):
    faulty_proxy.answer("", 429, headers={"Retry-After": 500})
    for _ in range(2):
        with pytest.raises(ApiError, match=r"HTTP 429.*a pause of \d+s"):
            version(client)
    assert len(faulty_proxy.requests) == 1


def test_endless_429s_end_in_an_error(client, faulty_proxy):
    faulty_proxy.answer("", 429, headers={"Retry-After": 0}, times=100)
    with pytest.raises(ApiError, match="overloaded"):
        version(client)


@pytest.mark.parametrize(
    ("status", "body", "headers", "message"),
    [
        (403, b"<html>Denied</html>", {}, "Blocked or redirected before reaching the API"),
        (302, b"", {"Location": "/login"}, "Blocked or redirected before reaching the API"),
        (502, b"bad \x1b[2Jgateway", {}, "answered: bad gateway"),
        (200, b"<html>Log in</html>", {}, "not what Kubernetes sends"),
        (200, b"[" * 100_000, {}, "not what Kubernetes sends"),
        (200, b"{}", {"Content-Length": 50}, "Lost the connection"),
        (200, gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, "cut short"),
        (200, b"not gzip", {"Content-Encoding": "gzip"}, "Lost the connection"),
    ],
    ids=range(8),
)
def test_a_reply_that_is_not_the_apis_is_an_error(client, faulty_proxy, status, body, headers, message):
    faulty_proxy.answer("", status, body, headers)
    with pytest.raises(ProviderError, match=message):
        version(client)


def test_a_reply_that_never_ends_or_inflates_hugely_is_refused(client, faulty_proxy):
    faulty_proxy.answer_endlessly("", b"{", b" " * 65536)
    faulty_proxy.answer("", 200, gzip.compress(b" " * (65 << 20), 1), {"Content-Encoding": "gzip"})
    for _ in range(2):
        with pytest.raises(ProviderError, match="larger than 64 MiB"):
            version(client)


def test_gzip_is_inflated_whatever_its_pieces(client, faulty_proxy):
    parts = [b"a" * (256 << 10), b"", b"b" * 700_000, b"c"]
    faulty_proxy.answer("", 200, b"".join(map(gzip.compress, parts)), {"Content-Encoding": "gzip"})
    assert b"".join(client.stream("/version", Deadline(90))) == b"".join(parts)


def test_a_refused_connection_is_surely_not_sent(cluster, client_for, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = {"server": f"https://127.0.0.1:{unused.getsockname()[1]}"}
        with pytest.raises(NotSent, match=r"Cannot connect to 127\.0\.0\.1.*VPN"):
            version(client_for(cluster.write_kubeconfig(tmp_path / "config", cluster=address)))


def test_a_server_that_accepts_and_never_answers_times_out_alone(cluster, client_for, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(1) as threads:
        address = {"server": f"https://127.0.0.1:{mute.getsockname()[1]}"}
        stuck = client_for(cluster.write_kubeconfig(tmp_path / "config", cluster=address))
        deadline = Deadline()
        waiting = threads.submit(version, stuck, deadline)
        assert version(client_for(cluster.kubeconfig))["major"] == "1"
        with pytest.raises(NotSent, match="Timed out"):
            version(stuck, Deadline(0.2))
        deadline.cancel()
        assert isinstance(waiting.exception(), Cancelled)


def test_a_handshake_that_never_ends_is_given_up_without_a_deadline(
    cluster, client_for, tmp_path, monkeypatch
):
    monkeypatch.setattr(connection, "HANDSHAKE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = {"server": f"https://127.0.0.1:{mute.getsockname()[1]}"}
        with pytest.raises(NotSent, match="silent"):
            version(client_for(cluster.write_kubeconfig(tmp_path / "config", cluster=address)), Deadline())


def test_a_name_lookup_that_hangs_honours_the_deadline(client, monkeypatch):
    released = Deadline(90)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait(90))
    with pytest.raises(NotSent, match="waiting for the address of"):
        version(client, Deadline(1))
    released.cancel()


def test_a_stream_ends_when_cancelled_or_silent(client, faulty_proxy, namespace):
    path, deadline = f"/api/v1/namespaces/{namespace}/configmaps", Deadline()
    with ThreadPoolExecutor(1) as threads:
        watching = threads.submit(list, client.stream(path, deadline, {"watch": True}))
        wait_for(lambda: faulty_proxy.count("watch=true"), "the watch")
        deadline.cancel()
        assert isinstance(watching.exception(), Cancelled)
    with pytest.raises((TimedOut, NotSent), match="silent"):
        list(client.stream(path, Deadline(), {"watch": True}, silence=0.3))
