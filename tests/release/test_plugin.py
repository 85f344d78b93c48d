"""A plugin written for the first release, driven by commands."""

import shlex
from datetime import UTC, datetime, timedelta
from importlib import import_module

import pytest

from gpufleet.providers.api import Folders
from gpufleet.providers.contract import LaunchContract
from tests.support.command import COMMAND


def launch(run, name, *flags, gpus="L40S", expect=0):
    return run(
        "launch", "--name", name, "--gpus", gpus, "--yes", *flags, "--", "python", "x.py", expect=expect
    )


def row(run, kind, name):
    return next(row for row in run("--format", "json").json[kind] if row["name"] == name)


def hours_until(time):
    return round((datetime.fromisoformat(time) - datetime.now(UTC)) / timedelta(hours=1))


def test_a_machine_is_rented_tailed_logged_in_to_stopped_started_leased_and_torn_down(run, acme):
    acme.configure("cloud")
    offers = run("--view", "prices", "--format", "json").json["offers"]
    assert sorted(offer["price_per_hour"] for offer in offers if offer["provider"] == "cloud") == [1, 2, 4]

    assert launch(run, "train").out == "cloud/node/key-train\n"
    made = acme.cloud.rows["key-train"]
    assert (made["region"], made["command"], made["job"]) == ("moon-0", ["python", "x.py"], "running")
    assert row(run, "nodes", "train")["launch_id"] == made["launch_id"]
    assert run("logs", "train").out == "started\nrank 0 of train\n"
    assert run("logs", "train", "--tail", "1").out == "rank 0 of train\n"
    run("ssh", "train", expect=42)

    assert "Its disk still bills." in run("stop", "train", "--yes").err
    assert acme.cloud.rows["key-train"]["status"] == "stopped"
    assert "$2.00" in run("start", "train", "-y").err
    assert acme.cloud.rows["key-train"]["status"] == "ready"

    run("lease", "train", "4h", "--yes")
    assert hours_until(row(run, "nodes", "train")["lease_expires_at"]) == 4
    run("lease", "cloud/node/key-train", "off", "--yes")
    assert row(run, "nodes", "train")["lease_expires_at"] is None

    assert "Its disk is wiped." in run("down", "train", "--yes").err
    assert not acme.cloud.rows
    outcomes = {
        entry["action"]: entry["outcome"] for entry in run("history", "--format", "json").json["history"]
    }
    assert outcomes.items() >= {"launch": "ended", "teardown": "done"}.items()


def test_no_capacity_tries_the_next_offer_and_a_rejection_does_not(run, acme):
    acme.configure("cloud")
    acme.cloud.fail("refuses")
    assert "Acme refuses" in launch(run, "train", "--max-price", "9", expect=1).err
    assert not acme.cloud.rows
    acme.cloud.fail("sells out")
    launch(run, "train", "--max-price", "9")
    assert acme.cloud.rows["key-train"]["region"] == "moon-1"


def test_a_launch_whose_answer_is_lost_is_found_by_its_id(run, acme):
    acme.configure("cloud")
    acme.cloud.fail("loses answers")
    assert launch(run, "train", "--max-price", "9").out == "cloud/node/key-train\n"
    assert acme.cloud.rows["key-train"]["region"] == "moon-0"


def test_it_is_handed_the_workdir(run, acme, tmp_path):
    acme.configure("cloud")
    (tmp_path / "task.yaml").write_text(f"name: train\nworkdir: {tmp_path}\nresources: {{gpus: 1}}\nrun: ls")
    run("launch", tmp_path / "task.yaml", "--yes")
    assert acme.cloud.rows["key-train"]["uploaded"]


def test_it_is_discovered_and_diagnosed_with_no_config(run, acme, home):
    acme.cloud.path.rename(home / "acme.json")
    providers = run("--format", "json").json["providers"]
    assert {one["name"]: one["type"] for one in providers} == {
        "found": "acme-cloud",
        "acme-rack": "acme-rack",
    }
    assert "Acme knows this account" in run("doctor").out


@pytest.mark.parametrize("name", ["cluster", "hosts"])
def test_a_job_spans_several_nodes_whether_or_not_its_provider_queues(run, acme, name):
    acme.configure(name)
    launched = launch(run, "wide", "--nodes", "2", "--format", "json", gpus="H100:8").json
    assert (launched["id"], launched["outlook"], launched["nodes"]) == (f"{name}/job/key-wide", "now", 2)
    assert getattr(acme, name).rows["key-wide"]["on"] == ["n0", "n1"]
    assert "rank 1 of wide" in run("logs", "wide", "--rank", "1").out
    run("down", "wide", "--yes")
    assert not getattr(acme, name).rows


def test_a_job_that_does_not_fit_is_queued_only_by_a_provider_that_queues(run, acme):
    for source in (acme.cluster, acme.hosts):
        source.put("full", gpus=8, on=["n0", "n1"])
    acme.configure("hosts")
    launch(run, "next", gpus="H100:8", expect=1)
    assert list(acme.hosts.rows) == ["key-full"]
    acme.configure("hosts", "cluster")
    launched = launch(run, "next", "--format", "json", gpus="H100:8").json
    assert (launched["provider"], launched["outlook"]) == ("cluster", "queue")
    assert row(run, "jobs", "next")["status"] == "queued"


def test_free_cards_rank_before_renting_and_renting_before_a_queue(run, acme):
    acme.cluster.put("full", gpus=8, on=["n0", "n1"])
    acme.configure("cluster", "cloud", "hosts")
    candidates = launch(run, "any", "--dry-run", "--format", "json", gpus="1").json["candidates"]
    assert [one["provider"] for one in candidates] == ["hosts", "cloud", "cloud", "cloud", "cluster"]


def test_a_source_that_enforces_leases_is_given_them(run, acme):
    acme.configure("cluster")
    acme.cluster.put("train", gpus=1, on=["n0"])
    run("lease", "train", "2h", "--yes")
    assert hours_until(acme.cluster.rows["key-train"]["ends"]) == 2


def test_a_watch_that_yields_whole_inventories_keeps_the_dashboard_current(acme, tmux):
    acme.configure("cluster")
    acme.cluster.put("earlier", gpus=1, on=["n0"])
    tmux.open(shlex.join([*COMMAND, "--view", "jobs"]), (120, 30))
    tmux.send([], "earlier")
    acme.cluster.write(rows={"key-later": {"name": "later", "gpus": 1, "on": ["n1"]}})
    tmux.send([], "later")
    assert "earlier" not in tmux.screen


def test_a_policy_hook_changes_accepts_or_rejects_a_task(run, acme):
    def labels(name, *flags):
        return launch(run, name, "--dry-run", "--format", "json", *flags).json["request"]["task"]["labels"]

    acme.configure("cloud")
    assert labels("train") == {}
    acme.configure("cloud", policy={"hooks": ["projects"]})
    assert labels("train", "--env", "PROJECT=apollo") == {"project": "apollo"}
    assert labels("free") == {}
    assert "The task has no project" in launch(run, "train", expect=1).err
    assert not acme.cloud.rows


class TestContract(LaunchContract):
    poll_seconds = 0.01

    @pytest.fixture(params=["cloud", "cluster"])
    def provider(self, request, acme, tmp_path):
        acme.configure_all()
        plugin, name = import_module("gpufleet_acme"), request.param
        settings = plugin.AcmeSettings(source=getattr(acme, name).path)
        return getattr(plugin, name.title())(name, settings, Folders(tmp_path / "state", tmp_path / "cache"))

    @pytest.fixture
    def hung_provider(self, acme, tmp_path):
        acme.cloud.fail("hangs")
        plugin = import_module("gpufleet_acme")
        return plugin.Cloud("cloud", plugin.AcmeSettings(source=acme.cloud.path), Folders(tmp_path, tmp_path))
