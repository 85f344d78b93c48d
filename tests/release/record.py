"""Writes `expected/` and `stored/`. Never edit those by hand, or record them with a later gpufleet.

To pin more, copy this folder into a checkout of the release, commit 19365d4, and run there:

    pytest tests/release/record.py && pytest tests/release
"""

import json
import shlex
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.lab.nvidia_smi import Driver
from tests.release.facts import HERE, TASK_SECRETS, TOPICS
from tests.release.stored_files import CLOUDS, FOLDERS, STORED, placeholders, store
from tests.support.command import COMMAND, gpufleet, write_config
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def only_the_release():
    pytest.importorskip("gpufleet.providers.loader", reason="this is not the release")


def launch(name, *flags, expect=0):
    gpufleet("launch", "--name", name, "--gpus", "L40S", "--yes", *flags, "--", "true", expect=expect)


def kill_once_journalled(home, table, name, *arguments):
    def is_journalled():
        with closing(sqlite3.connect(home / FOLDERS["state"] / "journal.db")) as database:
            return any(f'"{name}"' in entry for (entry,) in database.execute(f"SELECT entry FROM {table}"))

    with subprocess.Popen([*COMMAND, *arguments], stdin=subprocess.DEVNULL) as process:
        wait_for(is_journalled)
        process.send_signal(signal.SIGTERM)


def test_journal_load_and_preferences(acme, home, tmux):
    acme.configure("cloud")
    launch("leased", "--lease", "1h")
    launch("finishing", "--down")
    launch("ended")
    gpufleet("down", "ended", "--yes")
    launch("done", "--down")
    acme.cloud.put("done", job="succeeded")
    gpufleet("reap")
    launch("stuck")
    acme.cloud.fail("refuses")
    launch("refused", expect=1)
    acme.cloud.fail("loses answers", "lists nothing")
    launch("lost", "--lease", "1h", expect=5)
    lost = acme.cloud.rows["key-lost"]
    acme.cloud.write(rows={key: row for key, row in acme.cloud.rows.items() if row != lost})

    acme.cloud.fail()
    acme.cloud.put("idle", status="ready", load=0, measured_minutes=180)
    acme.cloud.put("parked", status="stopped")
    tmux.open(shlex.join([*COMMAND, "--view", "problems", "--filter", "parked"]), (120, 30))
    tmux.send([], "stopped")
    tmux.send(["z"], "snoozed")
    tmux.send(["Escape"], "idle")
    tmux.send(["2"], "leased")
    tmux("send-keys", ">", "I", "q")
    wait_for(lambda: (home / FOLDERS["state"] / "dashboard.json").exists() or tmux("send-keys", "y"))
    gpufleet("--once")
    acme.cloud.put("idle", measured_minutes=0)

    acme.cloud.fail("ignores teardowns")
    kill_once_journalled(home, "teardowns", "stuck", "down", "stuck", "--yes")
    history = gpufleet("history", "--format", "json").json["history"]
    acme.cloud.write(rows=acme.cloud.rows | {"key-lost": lost}, faults=[])
    files = [("state", "*.db"), ("state", "*.json"), ("state", "logs/*"), ("cache", "**/*.json")]
    store("plugin", home, [*files, ("cache", "names"), ("sources", "cloud.json")], placeholders(home))
    (STORED / "plugin" / "history.json").write_text(json.dumps(history, indent=1) + "\n")


def test_cloud_leases(home, request):
    clouds = [request.getfixturevalue(name) for name in CLOUDS]
    write_config(home, {fake.type: fake.settings for fake in clouds})
    for fake in clouds:
        fake.add_machine(f"on-{fake.type}")
        gpufleet("lease", f"on-{fake.type}", "1h", "--yes")
    store("clouds", home, [("state", "journal.db"), ("state", "**/*.json")], placeholders(home, clouds))


def test_a_host_as_last_seen(home, hosts):
    hosts.start("gpu-01", 4)
    write_config(home, {"lab": {"type": "ssh", "hosts": "gpu-01"}})
    gpufleet("--once")
    store("last-seen", home, [("state", "**/*.json")], placeholders(home))


def test_a_job_folder(home, monkeypatch):
    (home / "host").mkdir()
    Driver(home / "host", 2)
    monkeypatch.setenv("PATH", str(home / "host" / "bin"), prepend=":")
    monkeypatch.setenv("GPUFLEET_HOST_FOLDER", str(home / "host"))
    monkeypatch.setenv("USER", "ada")
    write_config(home, {"lab": {"type": "ssh", "hosts": "localhost"}})
    gpufleet("launch", "--name", "old", "--gpus", "1", "--yes", "--", "sh", "-c", "echo last words; exit 3")
    gpufleet("logs", "old", "--follow", expect=None)
    store("job-folder", home, [("host", "gpufleet-job-*/*")], placeholders(home))


def test_demo(home):
    gpufleet(
        "--demo", "--provider", "cirrus", "launch", "--name", "mine", "--gpus", "1", "--yes", "--", "true"
    )
    gpufleet("--demo", "lease", "mine", "1h", "--yes")
    store("demo", home, [("state", "demo/journal.db"), ("state", "demo/**/*.json")], placeholders(home))


def test_init(home, undiscovered):
    files = {
        ".runpod/config.toml": 'apikey = "not-a-real-key"',
        ".lambda_cloud/lambda_keys": "api_key = not-a-real-key",
        ".fluidstack/api_key": "not-a-real-key",
        ".ssh/config": "Host gpu-01.invalid",
        ".kube/config": (HERE / "written" / "kubeconfig").read_text(),
    }
    for name, text in files.items():
        (home / name).parent.mkdir()
        (home / name).write_text(text)
    gpufleet("init")
    store("init", home, [("config", "config.yaml")], placeholders(home))


def test_saved_task(acme, home, monkeypatch):
    acme.configure("cloud")
    for secret in TASK_SECRETS:
        monkeypatch.setenv(secret, "not-a-real-password")
    (home / "code").mkdir()
    (home / "code" / "train.py").touch()
    (home / "task.yaml").write_text((HERE / "written" / "task.yaml").read_text().replace("@HOME@", str(home)))
    gpufleet("launch", home / "task.yaml", "--yes")
    with closing(sqlite3.connect(home / FOLDERS["state"] / "journal.db")) as database:
        (entry,) = database.execute("SELECT entry FROM launches").fetchone()
    (STORED / "saved-task.yaml").write_text(json.loads(entry)["task_file"].replace(str(home), "@HOME@"))


@pytest.mark.parametrize("topic", TOPICS)
def test_facts(topic, run, acme, monkeypatch):
    lines = sorted(set(TOPICS[topic](run, acme, monkeypatch)))
    (HERE / "expected" / f"{topic}.txt").write_text("".join(f"{line}\n" for line in lines))


def test_key_names():
    script = "from gpufleet.tui.keys import COMMANDS; print(*COMMANDS, sep='\\n')"
    (HERE / "expected" / "key_names.txt").write_bytes(subprocess.check_output([sys.executable, "-c", script]))
