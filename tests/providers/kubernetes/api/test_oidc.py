import base64
import json
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

import pytest

from gpufleet.sdk.http import NotSent
from tests.lab.logins import who, who_by_kubectl
from tests.lab.sockets import LoopbackServer, server_tls


def id_token(seconds_left):
    claims = json.dumps({"exp": int(time.time()) + seconds_left}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c2lnbmVk"


@pytest.fixture
def log_in(cluster, faulty_proxy, client_for, tmp_path):
    """The proxy plays the issuer too."""

    def client(token, trusted=True, **more):
        config = {
            "idp-issuer-url": faulty_proxy.server,
            "client-id": "lab",
            "id-token": token,
            "refresh-token": "old-refresh-token",
            **({"idp-certificate-authority": str(cluster.authority_file)} if trusted else {}),
            **more,
        }
        user = {"auth-provider": {"name": "oidc", "config": config}}
        address = {"server": faulty_proxy.server}
        return client_for(cluster.write_kubeconfig(tmp_path / "config", user=user, cluster=address))

    faulty_proxy.answer(
        "^GET /.well-known/openid-conf", 200, {"token_endpoint": f"{faulty_proxy.server}/token"}
    )
    return client


def test_a_valid_token_is_used_as_it_is(log_in, faulty_proxy):
    token = id_token(600)
    faulty_proxy.valid_tokens = {token}
    assert who(log_in(token))["username"] == "admin"
    assert len(faulty_proxy.requests) == 1


def test_an_expired_token_is_renewed_and_saved_for_kubectl(log_in, faulty_proxy, tmp_path):
    old, new = id_token(-600), id_token(600)
    renewal = {
        "access_token": "a",
        "token_type": "Bearer",
        "id_token": new,
        "refresh_token": "new-refresh-token",
    }
    faulty_proxy.answer("POST /token", 200, renewal)
    faulty_proxy.answer("selfsubjectreviews", 201, {"status": {"userInfo": {}}})
    client = log_in(old)
    before = (tmp_path / "config").read_text()
    who(client)
    assert f"Bearer {new}" in faulty_proxy.heads[-1]
    assert (tmp_path / "config").read_text() == before.replace(old, new).replace("old-refresh", "new-refresh")


def test_a_refused_renewal_sends_nothing_to_the_cluster(log_in, faulty_proxy):
    faulty_proxy.answer("POST /token", 400, {"error": "invalid_grant"})
    with pytest.raises(NotSent, match=r"Cannot renew the OIDC token.*invalid_grant"):
        who(log_in(id_token(-600)))
    assert faulty_proxy.count("/apis") == 0


def test_an_issuer_with_an_unknown_certificate_is_not_asked(log_in, faulty_proxy):
    with pytest.raises(NotSent, match="Cannot renew the OIDC token"):
        who(log_in(id_token(-600), trusted=False))
    assert faulty_proxy.requests == []


class Issuer(LoopbackServer):
    """Keeps the login and the form of each token request. It gives no new refresh token."""

    def __init__(self, cluster, folder, token, **discovery):
        super().__init__(server_tls(cluster.authority.for_server("127.0.0.1"), folder))
        self.url = f"https://127.0.0.1:{self.port}"
        self.grants = []
        self._replies = {
            "/.well-known/openid-configuration": {"token_endpoint": f"{self.url}/token?p=1", **discovery},
            "/token?p=1": {"access_token": "a", "token_type": "Bearer", "id_token": token},
        }

    def serve(self, client):
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", len(body := json.dumps(issuer._replies[self.path])))
                self.end_headers()
                self.wfile.write(body.encode())

            def do_POST(self):
                form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                issuer.grants.append((self.headers["Authorization"], dict(parse_qsl(form))))
                self.do_GET()

        Handler(client, ("127.0.0.1", 0), None)


def test_the_issuer_is_asked_as_kubectl_asks_it(cluster, log_in, faulty_proxy, tmp_path):
    faulty_proxy.valid_tokens = {token := id_token(600)}
    with Issuer(cluster, tmp_path, token) as issuer:
        config = {"idp-issuer-url": issuer.url, "client-secret": "dummy secret:+"}
        who(log_in(id_token(-600), **config))
        assert "old-refresh-token" in (tmp_path / "config").read_text()
        log_in(id_token(-600), **config)
        who_by_kubectl(cluster, tmp_path / "config")
    (our_login, our_form), (login, form) = issuer.grants
    assert (our_login, our_form) == (login, {**form, "client_id": "lab"})


def test_the_secret_goes_in_the_form_where_the_issuer_takes_no_header(
    cluster, log_in, faulty_proxy, tmp_path
):
    faulty_proxy.valid_tokens = {token := id_token(600)}
    authority = {"idp-certificate-authority-data": base64.b64encode(cluster.authority.certificate).decode()}
    methods = {"token_endpoint_auth_methods_supported": ["client_secret_post"]}
    with Issuer(cluster, tmp_path, token, **methods) as issuer:
        config = {"idp-issuer-url": f"{issuer.url}/", "client-secret": "dummy-secret", **authority}
        who(log_in(id_token(-600), trusted=False, **config))
    assert [(login, form["client_secret"]) for login, form in issuer.grants] == [(None, "dummy-secret")]


@pytest.mark.parametrize(
    ("discovery", "reply", "message"),
    [
        ({"token_endpoint": "http://127.0.0.1:{port}/token"}, {}, "does not start with https://"),
        ({}, {}, "Cannot renew the OIDC token.*token_endpoint"),
        (None, b"<html>", "Cannot renew the OIDC token"),
        (None, {"access_token": "a"}, "did not renew the token"),
    ],
)
def test_an_unusable_answer_of_the_issuer_is_explained(log_in, faulty_proxy, discovery, reply, message):
    if discovery is not None:
        faulty_proxy.recover()
        document = {key: value.format(port=faulty_proxy.port) for key, value in discovery.items()}
        faulty_proxy.answer("openid-configuration", 200, document)
    faulty_proxy.answer("POST /token", 200, reply)
    with pytest.raises(NotSent, match=message):
        who(log_in(id_token(-600)))
    assert faulty_proxy.count("/apis") == 0
