import re
import threading

from gpufleet.cli import debug_log, main, once
from gpufleet.secret import MASK, Secret
from gpufleet.storage import Folders
from tests.support.command import write_config
from tests.support.plugins import inventory

KEY = "key-" + "5f3a9c1e7b"


def log_file(demo=False):
    return Folders.of_user(demo=demo).state / "debug.log"


def crash(*arguments):
    _password = "only-in-" + "a-local"
    raise ValueError(f"bad key {Secret(KEY).reveal()}")


def test_requests_are_logged_with_status_and_time_in_a_private_file(run, home, lambda_cloud):
    write_config(home, {"cloud": lambda_cloud.settings})
    run("--once")
    assert not log_file().exists()
    assert str(log_file()) in run("--once", "--debug").err
    assert re.search(r"GET http://127.0.0.1:\d+/\S+/instances: 200 in \d+\.\d+s", log_file().read_text())
    assert lambda_cloud.api_key not in log_file().read_text()
    assert log_file().stat().st_mode & 0o777 == 0o600


def test_a_clusters_requests_are_logged_without_its_token(run, home, cluster):
    write_config(home, {"lab": {"type": "kubernetes", "kubeconfig": cluster.member_kubeconfig}})
    run("--debug", "--view", "nodes", expect=3)
    assert f"GET {cluster.server}/api/v1/nodes: 403 in " in log_file().read_text()
    assert cluster.tokens["member"] not in log_file().read_text()


def test_scripts_on_machines_are_logged_with_status_and_time(run, home, undiscovered):
    write_config(home, {"here": {"type": "ssh", "hosts": ["localhost"]}})
    run("--debug", "--view", "nodes", expect=None)
    assert re.search(r"script on localhost: exit status -?\d+ in \d+\.\d+s", log_file().read_text())


def test_a_providers_failure_has_its_stack_and_no_locals(run, canned):
    canned(prod=crash)
    run("--debug", expect=1)
    text = log_file().read_text()
    assert all(part in text for part in ("prod failed", "in crash", f"ValueError: bad key {MASK}"))
    assert not re.search(f"{KEY}|only-in-a-local", text)


def test_a_bug_names_the_log(monkeypatch, capsys):
    monkeypatch.setattr(once, "ViewContext", crash)
    assert main(["--demo", "--once"]) == 1
    assert re.search(r"has a bug: ValueError.*\n.* --debug", capsys.readouterr().err)
    assert main(["--demo", "--once", "--debug"]) == 1
    said = capsys.readouterr().err
    assert said.endswith(f"Please report it, with {log_file(demo=True)}.\n")
    assert "in crash" in log_file(demo=True).read_text()
    assert KEY not in said + log_file(demo=True).read_text()


def test_a_crash_on_another_thread_is_masked_too(canned, capsys):
    def listing(deadline):
        thread = threading.Thread(target=crash)
        thread.start()
        thread.join()
        return inventory()

    canned(prod=listing)
    main(["--once"])
    assert f"bad key {MASK}" in capsys.readouterr().err


def test_the_log_is_bounded(run, canned, monkeypatch):
    monkeypatch.setattr(debug_log, "MAX_FILE_BYTES", 3000)
    monkeypatch.setattr(debug_log, "MAX_ENTRY_CHARACTERS", 2000)
    canned(**{f"site-{number}": ValueError("x" * 50_000) for number in range(20)})
    run("--debug", expect=1)
    sizes = [path.stat().st_size for path in log_file().parent.glob("debug.log*")]
    assert len(sizes) in (1, 2)
    assert 3000 < max(sizes) < 6000


def test_a_log_that_cannot_be_written_stops_nothing(run):
    log_file(demo=True).mkdir(parents=True)
    assert "cannot write the debug log" in run("--demo", "--debug", "history").err
