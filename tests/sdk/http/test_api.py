import gzip
import itertools
import math
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import closing
from email.utils import formatdate

import pytest

from gpufleet import __version__
from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, NoCapacity, ProviderError, Rejected, Uncertain
from gpufleet.sdk.credentials import CloudSettings, KeyPlaces
from gpufleet.sdk.http import (
    Api,
    ApiError,
    Authorization,
    ErrorDetail,
    NotSent,
    Refused,
    Vendor,
    client,
    segment,
)
from gpufleet.sdk.http.api import ATTEMPTS
from gpufleet.secret import Secret
from tests.fakes.server import WEB_PAGE, FakeServer, Reply, route
from tests.support.renting import soon
from tests.support.requirements import missing

ACME = Vendor(
    name="Acme",
    base_url="http://127.0.0.1:1",
    keys=KeyPlaces(variables=("ACME_KEY",), file="~/acme"),
    requests_per_second=1000,
)


class Shop(FakeServer):
    @route("GET", "/things")
    def look(self, call):
        return {"name": "one"}

    @route("POST", "/things")
    def buy(self, call):
        return {"id": "new"}


@pytest.fixture
def shop():
    with Shop() as fake:
        yield fake


@pytest.fixture
def api(shop, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "acme-key-123")
    api = Api(ACME, CloudSettings(base_url=shop.base_url + "/"))
    yield api
    api.close()


@pytest.fixture
def closed_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def test_a_request_names_gpufleet_and_carries_the_key_and_revealed_secrets(shop, api):
    assert api.create("/things", soon(), {"token": Secret("hush-hush")})["id"].text == "new"
    (call,) = shop.calls
    assert call.headers["User-Agent"] == f"gpufleet/{__version__}"
    assert call.headers["Authorization"] == "Bearer acme-key-123"
    assert call.body == {"token": "hush-hush"}


@pytest.mark.parametrize("fault", [429, 500, 503, "drop"])
def test_a_read_is_tried_again(shop, api, fault):
    shop.fail("look", fault, times=2)
    assert api.read("/things", soon())["name"].text == "one"


def test_a_read_gives_up_with_the_vendors_words(shop, api):
    shop.fail("look", 500, times=math.inf)
    with pytest.raises(ProviderError, match="HTTP 500: injected fault"):
        api.read("/things", soon())
    assert len(shop.calls) == ATTEMPTS


@pytest.mark.parametrize(
    "fault",
    [
        *(408, 500, 502, 503, 504, "drop"),
        Reply(303, headers={"Location": "/things"}),
        Reply(502, WEB_PAGE),
        Reply(200, WEB_PAGE),
        Reply(200, b'{"id": "ne'),
        Reply(200, b"{}", {"Content-Length": "90"}),
        Reply(200, b"not gzip", {"Content-Encoding": "gzip"}),
    ],
)
def test_a_paid_call_that_may_have_worked_is_uncertain_and_never_sent_again(shop, api, fault):
    shop.fail("buy", fault, after=True)
    with pytest.raises(Uncertain):
        api.create("/things", soon(), {})
    assert len(shop.calls) == 1


@pytest.mark.parametrize("fault", [400, 401, 402, 403, 404, 410, 422, "html", Reply(307)])
def test_a_paid_call_that_was_turned_away_is_rejected_and_never_sent_again(shop, api, fault):
    shop.fail("buy", fault)
    with pytest.raises(Rejected):
        api.create("/things", soon(), {})
    assert len(shop.calls) == 1


def test_a_paid_call_is_sent_again_after_a_429_and_gives_way_if_that_lasts(shop, api):
    shop.fail("buy", 429, times=2)
    assert api.create("/things", soon(), {})["id"].text == "new"
    shop.fail("buy", 429, times=math.inf)
    with pytest.raises(NoCapacity, match="429"):
        api.create("/things", soon(), {})


@pytest.mark.parametrize("move", [301, 308, 410, "no connection"])
def test_a_move_between_the_vendors_own_hosts_is_followed_with_the_key_and_the_body(
    shop, api, closed_url, move
):
    with Shop() as new:
        old_url = closed_url if move == "no connection" else shop.base_url
        shop.fail(None, Reply(move, headers={"Location": f"{new.base_url}/things"}), times=math.inf)
        with closing(
            Api(ACME._replace(base_url=old_url, other_urls=(new.base_url,)), CloudSettings())
        ) as moved:
            account = moved.fingerprint()
            for _ in range(2):
                moved.change("POST", "/things", soon(), {"ids": ["a"]})
    assert [(it.headers["Authorization"], it.body) for it in new.calls] == [
        ("Bearer acme-key-123", {"ids": ["a"]})
    ] * 2
    assert (len(shop.calls), moved.fingerprint()) == (move != "no connection", account)


def test_the_key_follows_no_redirect_to_a_stranger_nor_from_a_base_url_of_the_users(shop, api):
    with Shop() as own, Shop() as stranger:
        for vendor, settings, place in (
            (ACME._replace(base_url=shop.base_url), CloudSettings(), stranger),
            (ACME, CloudSettings(base_url=shop.base_url), own),
        ):
            shop.fail("look", Reply(308, headers={"Location": f"{place.base_url}/things"}))
            with (
                closing(Api(vendor._replace(other_urls=(own.base_url,)), settings)) as client_of_it,
                pytest.raises(ApiError, match="redirects to"),
            ):
                client_of_it.read("/things", soon())
    assert not own.calls + stranger.calls


def test_a_paid_call_that_never_left_is_rejected(api, closed_url):
    with pytest.raises(Rejected, match=r"Cannot connect to Acme at 127\.0\.0\.1"):
        Api(ACME, CloudSettings(base_url=closed_url)).create("/things", soon(), {})


def test_a_paid_call_stuck_in_the_tls_handshake_is_known_not_to_have_left(api):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = Api(ACME, CloudSettings(base_url=f"https://127.0.0.1:{silent.getsockname()[1]}"))
        with pytest.raises(Rejected, match="Timed out"):
            stuck.create("/things", Deadline(0.5), {})


def test_a_paid_call_that_a_proxy_turns_away_is_known_not_to_have_left(api, closed_url, shop, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", shop.base_url)  # It refuses CONNECT.
    with pytest.raises(Rejected, match="501"):
        Api(ACME, CloudSettings(base_url=closed_url.replace("http", "https"))).create("/things", soon(), {})


def test_a_paid_call_with_no_time_or_cancelled_beforehand_is_not_sent(shop, api):
    cancelled = soon()
    cancelled.cancel()
    for deadline in (Deadline(0), cancelled):
        with pytest.raises(Rejected):
            api.create("/things", deadline, {})
    assert not shop.calls


@pytest.mark.slow
def test_over_tls_the_certificate_is_checked_and_a_lost_answer_is_uncertain(api, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=shop", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    openssl = shutil.which("openssl") or missing("openssl")
    subprocess.run([openssl, *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Shop(tls) as shop:
        with pytest.raises(Rejected, match="SSL_CERT_FILE"):
            Api(ACME, CloudSettings(base_url=shop.base_url)).create("/things", soon(), {})
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        trusting = Api(ACME, CloudSettings(base_url=shop.base_url))
        assert trusting.create("/things", soon(), {})["id"].text == "new"
        shop.fail("buy", "drop", after=True)
        with pytest.raises(Uncertain):
            trusting.create("/things", soon(), {})


def test_cancelling_a_paid_call_that_has_left_makes_it_uncertain(shop, api):
    deadline = soon()
    shop.fail("buy", "hang", after=True, hook=lambda call: deadline.cancel())
    with pytest.raises(Uncertain):
        api.create("/things", deadline, {})


def test_a_change_is_repeated_only_while_it_surely_had_no_effect(shop, api):
    shop.fail("buy", 429)
    shop.fail("buy", 500)
    with pytest.raises(Uncertain):
        api.change("POST", "/things", soon())
    assert len(shop.calls) == 2


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_a_reply_that_never_ends_is_ended_by_the_deadline(shop, api, fault):
    shop.fail("look", fault)
    with pytest.raises(ProviderError, match="timed out"):
        api.read("/things", Deadline(0.5))


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_cancelling_ends_a_request(shop, api, fault):
    deadline = Deadline()
    shop.fail("look", fault, hook=lambda call: deadline.cancel())
    with pytest.raises(Cancelled):
        api.read("/things", deadline)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(stream=itertools.repeat(b" " * 65536)),
        Reply(200, gzip.compress(b" " * 2**22), {"Content-Encoding": "gzip"}),
    ],
)
def test_a_huge_reply_is_refused(shop, api, reply, monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 2**20)
    shop.fail("look", reply)
    with pytest.raises(ProviderError, match="larger than 1 MiB"):
        api.read("/things", soon())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("html", "blocked before reaching the API"),
        (Reply(401, WEB_PAGE), "blocked before reaching the API"),
        (Reply(200, WEB_PAGE), "blocked before reaching the API"),
        (Reply(200, b"[" * 100_000), "not JSON"),
        (401, r"does not accept the API key.*\$ACME_KEY"),
        (402, "Add credit"),
        (410, "retired"),
        (Reply(400, {"message": "bad \x1b[2Jacme-key-123"}), r"bad \*{8}\)"),
    ],
)
def test_a_failure_names_its_cause(shop, api, fault, message):
    shop.fail("look", fault)
    with pytest.raises(ProviderError, match=message):
        api.read("/things", soon())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"error": "no"}, r"400: no\)$"),
        ({"error": {"message": "no", "suggestion": "Ask nicely."}}, r"400: no\)\. Ask nicely"),
        ({"title": "Bad Request", "errors": ["a", "b"]}, r"400: Bad Request; a; b\)"),
        ({"title": "Bad Request", "detail": "no"}, r"400: no\)"),
        ([], r"\(HTTP 400\)"),
    ],
)
def test_the_usual_forms_of_an_error_are_read(shop, api, body, message):
    shop.fail("look", Reply(400, body))
    with pytest.raises(Refused, match=message):
        api.read("/things", soon())


def test_a_vendor_brings_its_own_authentication_paging_and_errors(shop):
    vendor = ACME._replace(
        next_page=lambda page: {"from": page["more"].text} if page["more"].text else None,
        read_error=lambda body: ErrorDetail(body["msg"].text, body["why"].text),
    )
    signed = Api(
        vendor,
        CloudSettings(base_url=shop.base_url),
        lambda request, _: Authorization([("Signed", request.target)]),
    )
    for reply in (
        Reply(200, {"all": [1], "more": "x"}),
        Reply(200, {"all": [2]}),
        Reply(409, {"msg": "no", "why": "busy"}),
    ):
        shop.fail("look", reply)
    with closing(signed):
        assert [record.count for record in signed.records("/things", soon(), "all")] == [1, 2]
        with pytest.raises(Refused) as refused:
            signed.read("/things", soon())
    assert (refused.value.message, refused.value.code) == ("no", "busy")
    assert [call.headers["Signed"] for call in shop.calls] == ["/things", "/things?from=x", "/things"]
    assert (len(shop.connections), shop.calls[0].headers["Authorization"]) == (1, None)


def test_a_long_secret_that_the_vendor_repeats_is_masked_before_its_message_is_cut(shop, api):
    token = "long-token-" * 60
    shop.fail("buy", Reply(422, {"message": f"bad value {token}"}))
    with pytest.raises(Rejected, match=r"bad value \*{8}\)"):
        api.create("/things", soon(), {"token": Secret(token)})


def test_pages_are_read_until_the_last_and_never_for_ever(shop, api):
    def after(page):
        return {"cursor": cursor} if (cursor := page["next"].text) else None

    for page in ({"items": ["a"], "next": "b"}, {"items": ["b", "c"]}):
        shop.fail("look", Reply(200, page))
    records = api.records("/things", soon(), "items", {"all": True}, next_page=after)
    assert [record.text for record in records] == ["a", "b", "c"]
    assert [call.query for call in shop.calls] == [{"all": "true"}, {"all": "true", "cursor": "b"}]
    shop.fail("look", Reply(200, {"items": [], "next": "b"}), times=math.inf)
    with pytest.raises(ProviderError, match="pages that never end"):
        api.records("/things", soon(), "items", next_page=after)


@pytest.mark.parametrize("reply", [Reply(404, WEB_PAGE), Reply(404, b"<ht", {"Content-Length": "90"})])
def test_only_the_vendors_own_404_means_that_a_thing_is_gone(shop, api, reply):
    assert api.record("/other", soon()) is None
    shop.fail("look", reply, times=math.inf)
    with pytest.raises(ProviderError, match="404"):
        api.record("/things", soon())


def test_a_redirect_is_reported_and_not_followed(shop, api):
    shop.fail("look", Reply(301, headers={"Location": f"{shop.base_url}/moved"}))
    with pytest.raises(ApiError, match=r"redirects to .*/moved"):
        api.read("/things", soon())
    assert len(shop.calls) == 1


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_waited_out(shop, api, status):
    refused_at = []
    shop.fail(
        "look",
        Reply(status, headers={"Retry-After": "0.3"}),
        hook=lambda _: refused_at.append(time.monotonic()),
    )
    api.read("/things", soon())
    assert time.monotonic() - refused_at[0] >= 0.3


@pytest.mark.parametrize("as_date", [False, True])
def test_a_long_retry_after_holds_later_calls_without_blocking_them(shop, api, as_date):
    wait = formatdate(time.time() + 900, usegmt=True) if as_date else "900"
    shop.fail("look", Reply(429, headers={"Retry-After": wait}))
    with pytest.raises(ProviderError, match=r"Try again in \d{3}s"):
        api.read("/things", soon())
    with pytest.raises(NotSent, match="rate limit"):
        api.read("/things", soon())
    assert len(shop.calls) == 1


@pytest.mark.parametrize("nonsense", ["soon", "-5", "nan", "1e999"])
def test_a_nonsensical_retry_after_is_ignored(shop, api, nonsense):
    shop.fail("look", Reply(429, headers={"Retry-After": nonsense}))
    assert api.read("/things", soon()).present


def test_the_key_is_read_again_only_once_it_is_refused(shop, api, monkeypatch):
    account = api.fingerprint()
    monkeypatch.setenv("ACME_KEY", "another-key")
    assert api.fingerprint() == account
    shop.fail("look", 401)
    with pytest.raises(Refused):
        api.read("/things", soon())
    assert api.fingerprint() != account


def test_a_bad_proxy_variable_is_explained(api, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "gopher://127.0.0.1:1")
    with pytest.raises(NotSent, match="ALL_PROXY"):
        api.read("/things", soon())


@pytest.mark.parametrize("key", ["..", "a/../things", "x?y#z"])
def test_an_id_cannot_change_the_path(shop, api, key):
    with pytest.raises(Refused):
        api.read(f"/things/{segment(key)}", soon())
    assert shop.calls[0].path.count("/") == 2
    assert not shop.calls[0].query
