import base64
import json
import time

import pytest

from gpufleet.providers.kubernetes.api.client import NotSent
from tests.lab.logins import who


def id_token(seconds_left):
    claims = json.dumps({"exp": int(time.time()) + seconds_left}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c2lnbmVk"


@pytest.fixture
def log_in(cluster, faulty_proxy, client_for, tmp_path):
    """The proxy plays the issuer too."""

    def client(token, trusted=True):
        config = {
            "idp-issuer-url": faulty_proxy.server,
            "client-id": "lab",
            "id-token": token,
            "refresh-token": "old-refresh-token",
            **({"idp-certificate-authority": str(cluster.authority_file)} if trusted else {}),
        }
        user = {"auth-provider": {"name": "oidc", "config": config}}
        address = {"server": faulty_proxy.server}
        return client_for(cluster.write_kubeconfig(tmp_path / "config", user=user, cluster=address))

    faulty_proxy.answer("openid-configuration", 200, {"token_endpoint": f"{faulty_proxy.server}/token"})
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
