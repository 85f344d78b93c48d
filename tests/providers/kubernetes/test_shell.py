import hashlib
import os
import pty
import random
import select
import subprocess
import sys
import termios

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.providers.kubernetes import pod_exec
from gpufleet.providers.kubernetes.pod_exec import MAX_OUTPUT_BYTES, run_in_pod
from gpufleet.providers.kubernetes.shell import open_shell
from gpufleet.sdk.http import Dropped
from tests.lab.cluster import SERVER_NAME, rule
from tests.lab.logins import issue, plugin_user
from tests.lab.pods import Pod
from tests.lab.sockets import server_tls
from tests.lab.tunnels import Tunnel
from tests.support.waiting import wait_for

SHELL = """
import sys
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.api.kubeconfig import load_kubeconfig
from gpufleet.providers.kubernetes.shell import open_shell
sys.exit(open_shell(Client(load_kubeconfig().access()), "default", "shell"))
"""


@pytest.fixture(scope="module")
def pod(cluster, worker):
    yield Pod(cluster, "default", {"main": "while :; do sleep 0.2; done"}, name="shell").reaches("Running")
    cluster.remove_pods("/api/v1/namespaces/default/pods", fieldSelector="metadata.name=shell")


@pytest.fixture
def run(cluster, pod, client_for):
    def in_pod(*argv, stdin=(), kubeconfig=cluster.kubeconfig, seconds=120):
        return run_in_pod(client_for(kubeconfig), "default", pod.name, "main", argv, stdin, Deadline(seconds))

    return in_pod


def as_before_1_30(proxy):
    """The real server refuses a version that it does not know as an older one refuses the fifth."""
    proxy.rewrite("/exec", "v5.channel", "v99.channel", times=9)
    return proxy.kubeconfig


@pytest.mark.parametrize("old_cluster", [False, True])
def test_a_large_input_arrives_whole_and_ends(cluster, run, faulty_proxy, old_cluster):
    content = random.Random(0).randbytes(8_000_001)
    kubeconfig = as_before_1_30(faulty_proxy) if old_cluster else cluster.kubeconfig
    code, output = run("sha256sum", stdin=[content[:5], b"", content[5:]], kubeconfig=kubeconfig)
    assert (code, output.split()[0].decode()) == (0, hashlib.sha256(content).hexdigest())


def test_output_flows_while_input_does_and_only_its_end_is_kept(run):
    content = random.Random(0).randbytes(20_000_000)
    assert run("cat", stdin=[content]) == (0, content[-MAX_OUTPUT_BYTES:])


def test_arguments_the_exit_code_and_errors_come_through(run):
    assert run("sh", "-c", 'echo "$0" >&2; exit 3', "a b&c=$d") == (3, b"a b&c=$d\n")


def test_output_and_exit_code_are_those_that_the_kubernetes_package_gets(cluster, pod, run):
    from kubernetes import client, config, stream

    content, argv = random.Random(0).randbytes(300_000), ["sh", "-c", "cat; exit 7"]
    with config.new_client_from_config(str(cluster.kubeconfig)) as api:
        execute = client.CoreV1Api(api).connect_get_namespaced_pod_exec
        options = {"stdin": True, "stdout": True, "binary": True, "_preload_content": False}
        session = stream.stream(execute, pod.name, "default", command=argv, **options)
        session.write_stdin(content)
        session.close_channel(0)
        session.run_forever(90)
    assert run(*argv, stdin=[content]) == (session.returncode, session.read_all()) == (7, content)


def test_a_command_runs_as_the_impersonated_user(cluster, run, tmp_path):
    user = {"token": cluster.tokens["admin"], "as": "nobody"}
    with pytest.raises(ProviderError, match='"nobody" cannot'):
        run("true", kubeconfig=cluster.write_kubeconfig(tmp_path / "config", user=user))


def test_a_command_may_end_without_reading_its_input(run):
    assert run("sh", "-c", "echo full; exit 4", stdin=[bytes(20_000_000)]) == (4, b"full\n")


def test_a_success_that_the_pod_does_not_confirm_is_an_error(run, monkeypatch):
    monkeypatch.setattr(pod_exec, "_exit_code", lambda _: 0)
    with pytest.raises(Dropped, match=r"lost the command's exit code\. Its last output: disk full"):
        run("sh", "-c", "echo disk full; exit 4")


def test_a_failing_input_is_the_error(run):
    def unreadable():
        yield b"start"
        raise ProviderError("the archive vanished")

    with pytest.raises(ProviderError, match="the archive vanished"):
        run("cat", stdin=unreadable())


def test_a_missing_program_and_a_deadline_are_errors(run):
    assert run("no-such-program")[0] == 127
    with pytest.raises(ProviderError, match="Timed out"):
        run("sleep", "600", seconds=1)


def test_a_dropped_connection_is_not_an_exit_code(run, faulty_proxy):
    faulty_proxy.cut("/exec", after_bytes=5000)
    with pytest.raises(ProviderError, match="closed before its command ended"):
        run("seq", "100000", kubeconfig=faulty_proxy.kubeconfig)
    assert faulty_proxy.count("/exec") == 1


def test_it_works_with_a_plugins_certificate_through_an_https_proxy(cluster, run, tmp_path, monkeypatch):
    pair = cluster.authority.for_user("operator", "system:masters")
    issue(tmp_path, clientCertificateData=pair.certificate.decode(), clientKeyData=pair.key.decode())
    monkeypatch.setenv("SSL_CERT_FILE", str(cluster.authority_file))
    with Tunnel(cluster.port, tls=server_tls(cluster.authority.for_server("127.0.0.1"), tmp_path)) as tunnel:
        address = {"server": "https://hidden.invalid", "tls-server-name": SERVER_NAME}
        address["proxy-url"] = f"https://127.0.0.1:{tunnel.port}"
        user = plugin_user(tmp_path, "cat credential")
        kubeconfig = cluster.write_kubeconfig(tmp_path / "config", user=user, cluster=address)
        assert run("wc", "-c", stdin=[bytes(3_000_000)], kubeconfig=kubeconfig) == (0, b"3000000\n")


def test_the_least_permission_is_enough_and_its_lack_is_named(cluster, run):
    with pytest.raises(ProviderError, match='"pods/exec"'):
        run("true", kubeconfig=cluster.add_user(namespace_rules=[rule("get", "pods")]))
    enough = cluster.add_user(namespace_rules=[rule("get", "pods"), rule("get create", "pods/exec")])
    assert run("true", kubeconfig=enough) == (0, b"")


def test_a_pod_that_is_not_running_has_no_shell(cluster, client_for, namespace):
    Pod(cluster, namespace, {"main": "true"}, nodeName="nowhere")
    with pytest.raises(ProviderError, match=r"pod is not running \(Pending\)"):
        open_shell(client_for(cluster.kubeconfig), namespace, "pod")


@pytest.mark.parametrize("old_cluster", [False, True])
def test_a_shell_without_a_terminal_runs_its_input(cluster, pod, faulty_proxy, monkeypatch, old_cluster):
    monkeypatch.setenv("KUBECONFIG", str(as_before_1_30(faulty_proxy) if old_cluster else cluster.kubeconfig))
    script = b"echo out; echo err >&2; (exit 5)"
    result = subprocess.run([sys.executable, "-c", SHELL], input=script, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (5, b"out\n", b"err\n")


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        self.screen = b""

    def type(self, keys, then):
        def shown():
            while select.select([self.ours], [], [], 0)[0]:
                self.screen += os.read(self.ours, 65536)
            return then in self.screen

        self.screen = b""
        os.write(self.ours, keys)
        wait_for(shown, repr(then))


@pytest.fixture
def shell(pod, faulty_proxy, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(faulty_proxy.kubeconfig))
    terminal = Terminal()
    termios.tcsetwinsize(terminal.ours, (30, 100))
    terminal.modes = termios.tcgetattr(terminal.theirs)
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs)
    with subprocess.Popen([sys.executable, "-c", SHELL], start_new_session=True, **ends) as terminal.process:
        try:
            terminal.type(b"", then=b"# ")
            yield terminal
        finally:
            terminal.process.kill()
            os.close(terminal.ours)
            os.close(terminal.theirs)


def test_a_shell_on_a_terminal_follows_its_size_and_passes_ctrl_c(shell):
    shell.type(b"while :; do stty size; sleep 0.1; done\n", then=b"30 100")
    termios.tcsetwinsize(shell.ours, (40, 120))
    shell.type(b"", then=b"40 120")
    shell.type(b"\x03", then=b"# ")
    shell.type(b"exit 9\n", then=b"exit 9")
    assert shell.process.wait(90) == 9
    assert termios.tcgetattr(shell.theirs) == shell.modes


def test_the_terminal_is_restored_when_the_connection_drops(shell, faulty_proxy):
    faulty_proxy.drop_connections()
    shell.type(b"", then=b"connection to")
    assert termios.tcgetattr(shell.theirs) == shell.modes
