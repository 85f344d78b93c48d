"""The files that the first release wrote open whole, and its orders still hold."""

import json
import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest

from tests.lab.nvidia_smi import Driver
from tests.release.stored_files import CLOUDS, STORED, placeholders, restore
from tests.support.command import COMMAND, write_config
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def nothing_is_set_aside(home):
    yield
    assert not list(home.rglob("*.damaged-*"))


@pytest.fixture
def upgrade(acme, home):
    def after(*, hours):
        restore("plugin", home, placeholders(home), hours_ago=hours)
        acme.configure("cloud")

    return after


def by_name(rows):
    return {row["name"]: row for row in rows}


def hours_since(time):
    return round((datetime.now(UTC) - datetime.fromisoformat(time)) / timedelta(hours=1))


def test_the_history_is_whole(run, upgrade):
    def without_times(entry):
        return {key: entry[key] for key in released[0] if key not in ("at", "ended_at", "estimated_cost")}

    upgrade(hours=2)
    released = json.loads((STORED / "plugin" / "history.json").read_text())
    ran = run("history", "--format", "json")
    assert list(map(without_times, ran.json["history"])) == list(map(without_times, released))
    assert {hours_since(entry["at"]) for entry in ran.json["history"]} == {2}
    assert not ran.err


def test_orders_that_are_not_due_are_shown_and_wait(run, acme, upgrade):
    upgrade(hours=0)
    nodes = by_name(run("--format", "json").json["nodes"])
    assert hours_since(nodes["leased"]["lease_expires_at"]) == -1
    assert nodes["finishing"]["down_on_success"]
    before = acme.cloud.rows
    run("reap")
    assert acme.cloud.rows == before


def test_leases_fire_also_that_of_a_launch_which_was_cut_off(run, acme, upgrade):
    upgrade(hours=2)
    before = set(acme.cloud.rows)
    run("reap")
    assert before - set(acme.cloud.rows) == {"key-leased", "key-lost"}


def test_down_fires_once_the_job_has_succeeded(run, acme, upgrade):
    upgrade(hours=0)
    acme.cloud.put("finishing", job="succeeded")
    run("reap")
    assert "key-finishing" not in acme.cloud.rows


def test_an_unconfirmed_teardown_is_a_problem_until_the_machine_is_gone(run, acme, upgrade):
    def unconfirmed():
        return [it["name"] for it in run("--format", "json").json["problems"] if it["kind"] == "unconfirmed"]

    upgrade(hours=2)
    acme.cloud.fail("ignores teardowns")
    assert "stuck" in unconfirmed()
    acme.cloud.write(rows={key: row for key, row in acme.cloud.rows.items() if key != "key-stuck"})
    assert "stuck" not in unconfirmed()


def test_a_snooze_holds_and_load_history_shows_idleness(run, upgrade):
    upgrade(hours=0)
    problems = {(it["kind"], it["name"]): it for it in run("--format", "json").json["problems"]}
    assert hours_since(problems["stopped", "parked"]["snoozed_until"]) == -24
    assert hours_since(problems["idle", "idle"]["since"]) == 3


def test_a_saved_log_is_read(run, upgrade):
    upgrade(hours=2)
    assert run("logs", "done").out == "started\nrank 0 of done\n"


def test_cached_prices_are_shown_while_the_provider_is_down(run, acme, upgrade):
    upgrade(hours=2)
    acme.cloud.fail("down")
    offers = run("--view", "prices", "--format", "json", expect=1).json["offers"]
    found = {(it["region"], it["price_per_hour"], it["source"]) for it in offers if it["provider"] == "cloud"}
    assert found == {("moon-0", 1, "cache"), ("moon-1", 2, "cache"), ("moon-2", 4, "cache")}


def test_names_are_written_as_installed_completion_scripts_read_them(run, home, upgrade):
    upgrade(hours=0)
    path = home / ".cache" / "gpufleet" / "names"
    released = set(path.read_text().splitlines())
    path.unlink()
    run("--once")
    assert {"terminate leased cloud", "start parked cloud"} <= released <= set(path.read_text().splitlines())


def test_the_dashboard_opens_on_the_last_view_and_sort(tmux, upgrade):
    upgrade(hours=0)
    tmux.open(shlex.join([*COMMAND, "--read-only"]), (120, 30))
    names = ["stuck", "parked", "leased", "idle", "finishing"]
    wait_for(
        lambda: re.search(".*".join(["─ Nodes", *names]), tmux.screen, re.DOTALL), "nodes in reverse order"
    )


def test_leases_fire_on_each_built_in_cloud(run, home, request):
    clouds = [request.getfixturevalue(name) for name in CLOUDS]
    for fake in clouds:
        fake.add_machine(f"on-{fake.type}").created_at -= timedelta(hours=3)  # before its lease
    restore("clouds", home, placeholders(home, clouds), hours_ago=2)
    write_config(home, {fake.type: fake.settings for fake in clouds})
    (node,) = run("--provider", "lambda", "--format", "json").json["nodes"]
    assert hours_since(node["created_at"]) == 2  # Lambda tells no age: gpufleet stored when it first saw it.
    run("reap")
    assert not any(fake.machines for fake in clouds)


@pytest.mark.slow
def test_a_silent_host_keeps_the_cards_that_it_last_had(run, home):
    restore("last-seen", home, placeholders(home), hours_ago=2)
    (home / "ssh_config").write_text("ProxyCommand false\n")
    write_config(home, {"lab": {"type": "ssh", "hosts": "gpu-01", "ssh_config": "~/ssh_config"}})
    (node,) = run("--format", "json", expect=None).json["nodes"]
    assert (node["status"], node["gpus"]) == ("down", 4)


def test_a_job_folder_on_a_host_is_read(run, home, monkeypatch):
    restore("job-folder", home, placeholders(home))
    Driver(home / "host", 2)
    monkeypatch.setenv("PATH", str(home / "host" / "bin"), prepend=":")
    monkeypatch.setenv("GPUFLEET_HOST_FOLDER", str(home / "host"))
    write_config(home, {"lab": {"type": "ssh", "hosts": "localhost"}})
    job = by_name(run("--format", "json", "--all").json["jobs"])["old"]
    assert (job["status"], job["exit_code"], job["owner"]) == ("failed", 3, "ada")
    assert "last words" in run("logs", "old", expect=None).out


def test_the_demo_keeps_what_was_launched_and_leased(run, home):
    restore("demo", home, placeholders(home), hours_ago=2)
    assert "mine" in by_name(run("--demo", "--provider", "cirrus", "--format", "json").json["nodes"])
    assert "mine" in run("--demo", "reap", "--dry-run").out
