"""Which server and namespace a set of files leads to. Where kubectl accepts them, it is the oracle."""

import json
import subprocess
import sys

import pytest

from gpufleet.errors import ProviderError
from gpufleet.providers.kubernetes.api.kubeconfig import load_kubeconfig
from tests.lab.tools import Unavailable, tool
from tests.support.requirements import missing

FILES = {
    "a": """
current-context: one
clusters: [{name: shared, cluster: {server: "https://a.invalid/k8s/clusters/c-1/"}}]
contexts: [{name: one, context: {cluster: shared, user: me, namespace: from-a}}]
users: [{name: me, user: {token: token-from-a}}]
""",
    "b": """
current-context: two
clusters: [{name: shared, cluster: {server: "https://b.invalid", tls-server-name: only-in-b}}]
contexts:
- {name: one, context: {cluster: shared, user: me, namespace: from-b}}
- {name: two, context: {cluster: shared, user: me}}
users: [{name: me, user: {token: token-from-b, as: only-in-b}}]
""",
    "empty": "",
    "blank": 'current-context: ""\nclusters: null\ncontexts: []\nusers:\npreferences: {}\n',
    "choice": "current-context: two\n",
}


@pytest.fixture
def kubectl_view():
    def view():
        command = [kubectl, "config", "view", "--minify", "--raw", "--output=json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    try:
        kubectl = tool("kubectl")
    except Unavailable as needed:
        missing(needed)
    return view


@pytest.fixture
def load(tmp_path):
    def written(content):
        (tmp_path / "config").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_kubeconfig(tmp_path / "config")

    return written


@pytest.mark.parametrize("order", ["a:missing:b", "b:a", "empty:blank:b:a", "choice:a:b", ":a::a:b:"])
def test_files_merge_as_in_kubectl(order, tmp_path, monkeypatch, kubectl_view):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", order)
    view = kubectl_view()
    cluster, user, context = (view[f"{kind}s"][0][kind] for kind in ("cluster", "user", "context"))

    access = load_kubeconfig().access()

    assert access.context == view["current-context"]
    assert access.server == cluster["server"].rstrip("/")
    assert access.cluster.tls_server_name == cluster.get("tls-server-name", "")
    assert access.namespace == context.get("namespace", "default")
    assert (access.user.token.reveal(), access.user.as_user) == (user["token"], user.get("as", ""))


@pytest.mark.parametrize("word", ["yes", "Y", "ON", "True", "no", "off"])
def test_switches_are_read_as_in_kubectl(word, tmp_path, load, monkeypatch, kubectl_view):
    kubeconfig = load(FILES["b"].replace("tls-server-name: only-in-b", f"insecure-skip-tls-verify: {word}"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    expected = kubectl_view()["clusters"][0]["cluster"].get("insecure-skip-tls-verify", False)
    assert kubeconfig.access().cluster.insecure_skip_tls_verify is expected


def test_the_default_is_in_the_home_folder(home):
    assert load_kubeconfig().contexts == []
    (home / ".kube").mkdir()
    (home / ".kube/config").write_text(FILES["b"])
    assert load_kubeconfig().contexts == ["one", "two"]


def test_a_named_file_is_used_alone_and_must_exist(load, tmp_path, monkeypatch):
    (tmp_path / "b").write_text(FILES["b"])
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "b"))
    assert load(FILES["a"]).contexts == ["one"]
    with pytest.raises(ProviderError, match="absent does not exist"):
        load_kubeconfig(tmp_path / "absent")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(FILES["a"].replace("\n", "\r\n").encode(encoding)).access() == load(FILES["a"]).access()


def test_a_broken_entry_spoils_only_its_own_context(load):
    config = load(
        FILES["b"]
        .replace("user: me}", "user: broken}")
        .replace("users: [", "users: [{name: broken, user: []}, ")
    )
    assert config.access("one").namespace == "from-b"
    with pytest.raises(ProviderError, match="config:7: the user 'broken' is not valid"):
        config.access("two")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("current-context: one", "current-context: typo", "no context 'typo'.*one of: one"),
        ("current-context: one", "", "no current context"),
        ("cluster: shared", "cluster: gone", "cluster 'gone', which no kubeconfig file defines"),
        ("user: me", "user: gone", "user 'gone', which no kubeconfig file defines"),
        ("https://a.invalid", "https://a.invalid:port", "`server` is not an address"),
        ("https://a.invalid", "ftp://a.invalid", "`server` is not an address"),
        ("users: [", "users: [{name: me}, ", "config:5: the user 'me' is defined twice"),
        ("token-from-a}", "token-from-a", "config:5: this is not valid YAML"),
        ("token-from-a", "[token-from-a]", "the user 'me' is not valid"),
        ("{token: token-from-a}", "token-from-a", "the user 'me' is not valid"),
        ("token-from-a", "[" * 100_000, "config:5: .*nest"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_without_showing_the_token(load, old, new, message):
    text = FILES["a"].replace("token-from-a", "TOKEN").replace(old.replace("token-from-a", "TOKEN"), new)
    with pytest.raises(ProviderError, match=message) as raised:
        load(text.replace("token-from-a", "never-seen-before").replace("TOKEN", "never-seen-either")).access()
    assert "never-seen" not in str(raised.value)


def test_no_secret_shows_in_a_traceback(load):
    user = """{token: s3cret, password: s3cret, client-key-data: s3cret,
        auth-provider: {name: oidc, config: {id-token: s3cret}},
        exec: {command: x, apiVersion: v1, args: [s3cret], env: [{name: KEY, value: s3cret}]}}"""
    config = load(FILES["a"].replace("{token: token-from-a}", user))
    assert "s3cret" not in repr((config, config.access(), config.access().user.exec.env))


def test_reading_a_kubeconfig_imports_no_http_library():
    code = "import sys, gpufleet.providers.kubernetes.api.kubeconfig; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"httpx", "httpcore", "kubernetes", "ssl"} & set(loaded.split())


def test_a_file_in_the_home_of_no_user_is_a_missing_one(tmp_path, monkeypatch):
    (tmp_path / "a").write_text(FILES["a"])
    monkeypatch.setenv("KUBECONFIG", f"~no-such-user/config:{tmp_path / 'a'}")
    assert load_kubeconfig().files == (tmp_path / "a",)
