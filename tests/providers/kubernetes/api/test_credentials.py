"""Who the real server takes us for, compared with who it takes kubectl for."""

import base64
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled
from gpufleet.providers.kubernetes.api import exec_plugin, kubeconfig
from gpufleet.providers.kubernetes.api.client import ApiError
from gpufleet.sdk.http import NotSent
from tests.lab.logins import issue, plugin_runs, plugin_user, who, who_by_kubectl
from tests.support.waiting import wait_for


def encoded(content):
    return base64.b64encode(content).decode()


@pytest.fixture
def users(cluster, tmp_path):
    """Each kind of kubeconfig user. Files are named relative to the kubeconfig."""
    admin, member = cluster.tokens["admin"], cluster.tokens["member"]
    pair = cluster.authority.for_user("holder", "ml")
    pair.save(tmp_path, "holder")
    (tmp_path / "token").write_text(f"{member}\n")
    issue(tmp_path, clientCertificateData=pair.certificate.decode(), clientKeyData=pair.key.decode())
    (tmp_path / "credential").rename(tmp_path / "certificate")
    issue(tmp_path, token=member)
    plugin = plugin_user(tmp_path, 'cat "${1:-${FILE:-credential}}"', command="./plugin")["exec"]
    someone = {"as": "søren", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x.io/y": ["1", "2"]}}
    return {
        "token": {"token": member},
        "token file": {"tokenFile": "token"},
        "token file over token": {"tokenFile": "token", "token": admin},
        "token when its file is missing": {"tokenFile": "absent", "token": admin},
        "certificate files": {"client-certificate": "holder.crt", "client-key": "holder.key"},
        "certificate data": {
            "client-certificate-data": encoded(pair[0]),
            "client-key-data": encoded(pair[1]),
        },
        "plugin token": {"exec": plugin | {"args": None, "env": None}},
        "plugin certificate by argument": {"exec": plugin | {"args": ["certificate"]}},
        "plugin certificate by variable": {
            "exec": plugin | {"env": [{"name": "FILE", "value": "certificate"}]}
        },
        "token over plugin": {"exec": plugin, "token": admin},
        "impersonation": {"token": admin, **someone},
    }


@pytest.fixture
def log_in(cluster, faulty_proxy, client_for, tmp_path):
    def client(user):
        address = {"server": faulty_proxy.server}
        return client_for(cluster.write_kubeconfig(tmp_path / "config", user=user, cluster=address))

    return client


def test_every_kind_of_user_is_who_kubectl_says(cluster, users, client_for, tmp_path, subtests):
    for kind, user in users.items():
        with subtests.test(kind):
            config = cluster.write_kubeconfig(tmp_path / "config", user=user)
            assert who(client_for(config)) == who_by_kubectl(cluster, config)


def test_a_password_is_sent_as_kubectl_sends_it(cluster, log_in, faulty_proxy, tmp_path):
    log_in({"username": "ada", "password": "pä:ss"}).get("/version", dict, Deadline(90))
    cluster.kubectl("get", "--raw=/version", kubeconfig=tmp_path / "config")
    ours, theirs = ([line for line in head.splitlines() if "Basic" in line] for head in faulty_proxy.heads)
    assert ours == theirs != []


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_key_leaves_no_file_behind(cluster, users, client_for, tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    client = client_for(cluster.write_kubeconfig(tmp_path / "config", user=users["certificate data"]))
    assert who(client)["username"] == "holder"
    assert list(Path(tempfile.gettempdir()).iterdir()) == []


def test_a_pod_uses_its_service_account(cluster, client_for, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(cluster.tokens["member"])
    (tmp_path / "ca.crt").write_bytes(cluster.authority.certificate)
    (tmp_path / "namespace").write_text("team-a")
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    client = client_for(None)
    assert (client.access.context, client.access.namespace) == ("in-cluster", "team-a")
    assert who(client)["username"] == "member"


def test_a_rotated_token_file_is_read_again(log_in, faulty_proxy, tmp_path):
    client = log_in({"tokenFile": "token"})
    for token in ("first-token", "second-token"):
        (tmp_path / "token").write_text(token)
        faulty_proxy.valid_tokens = {token}
        assert who(client)["username"] == "admin"


def test_logging_in_again_is_noticed_without_a_restart(cluster, log_in):
    client = log_in({"token": "expired-token"})
    with pytest.raises(ApiError, match=r"did not accept the credentials.*Log in") as raised:
        who(client)
    assert raised.value.status == 401
    log_in({"token": cluster.tokens["member"]})
    assert who(client)["username"] == "member"


def test_another_clusters_new_token_is_not_sent_to_the_old_one(cluster, log_in, faulty_proxy, tmp_path):
    client = log_in({"token": "expired-token"})
    cluster.write_kubeconfig(tmp_path / "config")
    with pytest.raises(ApiError):
        who(client)
    assert cluster.tokens["admin"] not in "".join(faulty_proxy.heads)


def test_a_plugin_runs_again_only_once_its_token_has_expired(cluster, log_in, tmp_path, monkeypatch):
    expiry = datetime.now(UTC) + timedelta(minutes=15)
    issue(tmp_path, token=cluster.tokens["member"], expirationTimestamp=expiry.isoformat())
    client = log_in(plugin_user(tmp_path, "cat credential"))
    who(client)
    issue(tmp_path, token=cluster.tokens["admin"])
    assert who(client)["username"] == "member"
    monkeypatch.setattr(time, "time", expiry.timestamp)
    assert who(client)["username"] == "admin"
    assert plugin_runs(tmp_path) == 2


def test_many_requests_that_get_a_401_share_one_new_run(log_in, faulty_proxy, tmp_path):
    client = log_in(plugin_user(tmp_path, "cat credential"))
    for runs, token in enumerate(("first-token", "second-token"), start=1):
        issue(tmp_path, token=token)
        faulty_proxy.valid_tokens = {token}
        with ThreadPoolExecutor(6) as threads:
            assert {user["username"] for user in threads.map(who, [client] * 6)} == {"admin"}
        assert plugin_runs(tmp_path) == runs


def test_a_plugin_is_told_what_kubectl_tells_it(cluster, log_in, tmp_path):
    issue(tmp_path, token=cluster.tokens["admin"])
    script = "echo $KUBERNETES_EXEC_INFO >>told; cat credential"
    who(log_in(plugin_user(tmp_path, script, provideClusterInfo=True)))
    who_by_kubectl(cluster, tmp_path / "config")
    ours, theirs, *_ = map(json.loads, (tmp_path / "told").read_text().splitlines())
    assert ours == theirs


def test_a_plugin_has_no_terminal_and_may_leave_an_agent_running(cluster, log_in, tmp_path):
    issue(tmp_path, token=cluster.tokens["admin"])
    script = """[ $(ps -o pgid= -p $$) = $$ ] && ! read key && ! (: </dev/tty) && cat credential
        (until [ -e finished ]; do sleep 0.1; done) &"""
    try:
        assert who(log_in(plugin_user(tmp_path, script)))["username"] == "admin"
    finally:
        (tmp_path / "finished").touch()


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        (
            "echo 'SSO session expired' >&2; exit 3",
            {},
            "`plugin` failed with exit code 3: SSO session expired",
        ),
        ("echo leaked-token", {}, "printed no valid ExecCredential"),
        ("""echo '{"status": {}}'""", {}, "printed no valid ExecCredential"),
        ("""printf %s '{"status": {"token": "leaked\\ntoken"}}'""", {}, "holds a line break"),
        ("yes", {}, "printed more than 1 MiB"),
        ("", {"command": "no-such-plugin", "installHint": "Use brew."}, "not installed. Use brew."),
        ("", {"command": "/"}, "Cannot run the credential plugin"),
        ("", {"interactiveMode": "Always"}, "needs a terminal"),
    ],
)
def test_nothing_is_sent_after_a_plugin_fails(log_in, faulty_proxy, tmp_path, script, settings, message):
    with pytest.raises(NotSent, match=message) as raised:
        who(log_in(plugin_user(tmp_path, script, **settings)))
    assert "leaked" not in str(raised.value)
    assert faulty_proxy.requests == []


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ({"tokenFile": "absent"}, "token file .*absent does not exist"),
        ({"tokenFile": os.devnull}, "token is empty"),
        ({"token": "some-token", "username": "ada"}, "both a token and a password"),
        ({"client-certificate-data": "bm8="}, "certificate and its key must be given together"),
        ({"client-certificate-data": "bm8=", "client-key-data": "bm8="}, "do not match, are not PEM"),
        ({"client-certificate-data": "!", "client-key-data": "bm8="}, "not base64"),
        ({"auth-provider": {"name": "gcp"}}, "Install gke-gcloud-auth-plugin"),
    ],
)
def test_nothing_is_sent_with_unusable_credentials(log_in, faulty_proxy, user, message):
    with pytest.raises(NotSent, match=message):
        who(log_in(user))
    assert faulty_proxy.requests == []


HANGS = "[ -e credential ] && exec cat credential; sleep 600 & echo $! >child.new; mv child.new child; wait"


def child_has_ended(folder):
    return os.popen(f"ps -o stat= -p {(folder / 'child').read_text()}").read().strip()[:1] in ("", "Z")


def test_a_plugin_that_hangs_is_killed_and_tried_again_later(cluster, log_in, tmp_path, monkeypatch):
    client = log_in(plugin_user(tmp_path, HANGS))
    with monkeypatch.context() as patch:
        patch.setattr(exec_plugin, "PLUGIN_SECONDS", 1)
        while not (tmp_path / "child").exists():
            with pytest.raises(NotSent, match="`plugin` did not finish in time"):
                who(client)
    wait_for(lambda: child_has_ended(tmp_path), "the plugin's child to end")
    issue(tmp_path, token=cluster.tokens["admin"])
    assert who(client)["username"] == "admin"


def test_closing_the_client_kills_its_plugin(log_in, tmp_path):
    client = log_in(plugin_user(tmp_path, HANGS))
    with ThreadPoolExecutor(2) as threads:
        requests = [threads.submit(who, client) for _ in range(2)]
        wait_for((tmp_path / "child").exists, "the plugin to start")
        client.close()
        assert [type(request.exception()) for request in requests] == [Cancelled, Cancelled]
    wait_for(lambda: child_has_ended(tmp_path), "the plugin's child to end")
