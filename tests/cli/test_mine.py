"""Telling the user's own rows from teammates': `ls --mine`, `owner:me` and patterns."""

import math

import pytest

from gpufleet.tasks.request import Overrides, build_request
from tests.support.spending import LAUNCH, configure


@pytest.fixture
def sweep(pods, run):
    for name in ("sweep-1", "sweep-2", "other"):
        run(*LAUNCH, "--name", name)
    pods.add_machine("sweep-theirs")
    return pods


def listed(run, *arguments):
    return sorted(job["name"] for job in run(*arguments, "--format", "json").json["jobs"])


def test_ls_lists_jobs_and_mine_only_the_users_own(sweep, run):
    assert listed(run, "ls") == listed(run, "status") == ["other", "sweep-1", "sweep-2", "sweep-theirs"]
    assert listed(run, "ls", "--mine", "--filter", "sweep") == ["sweep-1", "sweep-2"]
    assert listed(run, "--view", "jobs", "--filter", "!owner:me") == ["sweep-theirs"]


def test_a_launch_is_the_users_own_where_the_vendor_names_another_owner(fluidstack, home, run, brisk, hosts):
    fluidstack.run_on(hosts.start_vm("192.0.2.7", gpus=8))
    configure(home, fluidstack)
    run(*LAUNCH)
    fluidstack.add_machine("theirs", status=fluidstack.starting)
    assert [it["name"] for it in run("--mine", "--format", "json").json["nodes"]] == ["train"]


@pytest.mark.slow
def test_a_pattern_takes_only_the_users_own_rows_unless_told(sweep, run):
    assert "Of 2: 2 gone" in run("down", "sweep-*", "--yes").err
    assert "Add --everyone to take" in run("down", "sweep-*", "--yes", expect=1).err
    assert listed(run, "ls") == ["other", "sweep-theirs"]
    run("down", "sweep-*", "--everyone", "--yes")
    assert listed(run, "ls") == ["other"]
    assert "matches nothing" in run("down", "sweep-*", "--everyone", "--yes", expect=1).err


def test_an_exact_name_wins_over_a_pattern(sweep, run):
    sweep.add_machine("sweep-*")
    run("down", "sweep-*", "--yes")
    assert listed(run, "ls") == ["other", "sweep-1", "sweep-2", "sweep-theirs"]


def test_lease_and_stop_take_a_pattern(sweep, run):
    run("lease", "sweep-?", "1h", "--yes")
    run("stop", "*-1", "--yes")
    nodes = run("--format", "json").json["nodes"]
    assert sorted(it["name"] for it in nodes if it["lease_expires_at"]) == ["sweep-1", "sweep-2"]
    assert [it["name"] for it in nodes if it["status"] == "stopped"] == ["sweep-1"]


@pytest.mark.slow
def test_a_pattern_is_not_done_while_a_provider_cannot_be_read(sweep, lambda_cloud, home, run):
    configure(home, sweep, lambda_cloud)
    lambda_cloud.fail("list_machines", 403, times=math.inf)
    assert "More may match on lambda" in run("down", "sweep-*", "--yes", expect=3).err


def test_no_rent_queues_on_own_gpus_and_spot_and_queue_reach_the_task(run):
    def candidates(*flags):
        launch = ("--demo", "launch", "--gpus", "H100:8", "--dry-run", "--format", "json")
        return run(*launch, *flags, expect=None).json

    assert candidates()["candidates"][0]["tier"] != "owned"
    assert [(it["tier"], it["outlook"]) for it in candidates("--no-rent")["candidates"]] == [
        ("owned", "queue")
    ]
    request = build_request(None, Overrides(gpus="L4", spot=True, queue="night"))
    assert (request.tasks[0].spot, request.tasks[0].queue) == (True, "night")
