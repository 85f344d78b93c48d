"""Reaching the server: TLS, path prefixes and proxies."""

import base64

import pytest

from gpufleet.deadline import Deadline
from gpufleet.sdk.http import NotSent
from tests.lab.certificates import Authority
from tests.lab.cluster import SERVER_NAME
from tests.lab.logins import who, who_by_kubectl
from tests.lab.sockets import LoopbackServer, server_tls
from tests.lab.tunnels import Tunnel


def trusting(certificate):
    return {
        "certificate-authority": None,
        "certificate-authority-data": base64.b64encode(certificate).decode(),
    }


@pytest.fixture
def config(cluster, tmp_path):
    return lambda address: cluster.write_kubeconfig(tmp_path / "config", cluster=address)


def test_tls_settings_connect_as_in_kubectl(cluster, config, client_for, subtests):
    """The server's certificate has no Authority Key Identifier, which Python 3.13 asks for by default."""
    for address in (
        trusting(Authority().certificate + cluster.authority.certificate),
        trusting((cluster.folder / "server.crt").read_bytes()),
        {"tls-server-name": SERVER_NAME},
        {"certificate-authority": None, "insecure-skip-tls-verify": True},
        {"server": f"https://localhost:{cluster.port}/"},
    ):
        with subtests.test(str(list(address))):
            assert who(client_for(config(address))) == who_by_kubectl(cluster, config(address))


@pytest.mark.parametrize(
    ("address", "message"),
    [
        (trusting(Authority().certificate), "certificate is not trusted"),
        ({"certificate-authority": None}, "certificate is not trusted"),
        ({"tls-server-name": "other.invalid"}, "not valid for 'other.invalid'"),
        ({"insecure-skip-tls-verify": True}, "both a certificate authority and"),
        (trusting(b"no certificate"), "not a PEM certificate"),
        ({"certificate-authority": "absent.crt"}, "absent.crt does not exist"),
        ({"proxy-url": "gopher://127.0.0.1:1"}, "not a proxy's address"),
    ],
    ids=range(7),
)
def test_what_kubectl_refuses_is_refused(cluster, config, client_for, address, message):
    with pytest.raises(NotSent, match=message):
        who(client_for(config(address)))
    with pytest.raises(AssertionError, match="kubectl"):
        cluster.kubectl("get", "--raw=/version", kubeconfig=config(address))


def test_a_path_prefix_is_kept(config, client_for, faulty_proxy):
    faulty_proxy.rewrite("", "/k8s/clusters/c-1", "")
    who(client_for(config({"server": f"{faulty_proxy.server}/k8s/clusters/c-1/"})))
    assert faulty_proxy.count("^POST /k8s/clusters/c-1/apis/") == 1


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_proxy_url_leads_through_the_proxy(cluster, config, client_for, tmp_path, monkeypatch, scheme):
    monkeypatch.setenv("SSL_CERT_FILE", str(cluster.authority_file))
    tls = server_tls(cluster.authority.for_server("127.0.0.1"), tmp_path) if scheme == "https" else None
    with Tunnel(cluster.port, tls=tls, login="ada:p@ssword") as tunnel:
        address = {"server": "https://hidden.invalid", "tls-server-name": SERVER_NAME}
        address["proxy-url"] = f"{scheme}://ada:p%40ssword@127.0.0.1:{tunnel.port}"
        assert who(client_for(config(address)))["username"] == "admin"
        assert tunnel.asked_for == ["hidden.invalid"]

        address["proxy-url"] = f"{scheme}://ada:wrong-password@127.0.0.1:{tunnel.port}"
        with pytest.raises(NotSent, match="through the proxy at") as raised:
            who(client_for(config(address)))
        assert "wrong-password" not in str(raised.value)


def test_the_proxy_environment_applies_as_in_kubectl(cluster, config, client_for, monkeypatch):
    with Tunnel(cluster.port) as tunnel:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{tunnel.port}")
        for server in (cluster.server, f"https://{SERVER_NAME}"):
            path = config({"server": server})
            assert who(client_for(path)) == who_by_kubectl(cluster, path)
        assert tunnel.asked_for == [SERVER_NAME, SERVER_NAME]


class PlainServer(LoopbackServer):
    def serve(self, client):
        self.request = client.recv(4096)
        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")


def test_credentials_go_unencrypted_only_to_this_machine(config, client_for):
    with PlainServer() as plain:
        here = f"http://127.0.0.1:{plain.port}"
        client_for(config({"server": here})).get("/version", dict, Deadline(90))
        assert b"Bearer" in plain.request
        client_for(config({"server": "http://far.invalid", "proxy-url": here})).get(
            "/version", dict, Deadline(90)
        )
        assert plain.request.startswith(b"GET http://far.invalid/version")
        assert b"Bearer" not in plain.request
