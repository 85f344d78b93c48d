"""Scripts that launch a job and go on when it ends, against the vendors' fakes."""

import math
import signal

import pytest

from gpufleet.fleet.actions import log_keeper
from gpufleet.sdk import Provider
from tests.support.spending import LAUNCH, finish, reap, start, states
from tests.support.waiting import wait_for

FAILS = ("--", "sh", "-c", "echo last words; exit 7")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(Provider, "refresh_seconds", 0.2)


def test_a_failed_jobs_log_and_exit_code_outlast_its_lease(vendor, run, clock):
    run(*LAUNCH, "--lease", "1h", *FAILS)
    assert "train failed: exit code 7" in run("wait", "train", expect=7).err
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]
    kept = run("logs", "train")
    assert ("last words" in kept.out, "train failed: exit code 7" in kept.err) == (True, True)
    run("wait", "train", expect=7)
    launch, _ = run("history", "--format", "json").json["history"]
    assert (launch["job_status"], launch["exit_code"]) == ("failed", 7)


def test_following_a_launch_prints_its_log_and_exits_as_the_job_did(vendor, run):
    followed = run(*LAUNCH, "--follow", *FAILS, expect=7)
    assert followed.out.splitlines()[0] == f"{vendor.type}/node/{vendor.created[0].id}"
    assert "last words" in followed.out


def test_following_with_down_leaves_nothing_billing(vendor, run):
    run(*LAUNCH, "--follow", "--down", "--", "echo", "done")
    assert not vendor.machines
    assert "train succeeded" in run("wait", "train").err


@pytest.mark.slow
def test_the_first_failure_in_the_order_given_is_the_exit_code(pods, run):
    for name, script in {"sweep-1": "true", "sweep-2": "sleep 1; exit 3", "sweep-3": "exit 9"}.items():
        run(*LAUNCH, "--name", name, "--", "sh", "-c", script)
    assert run("wait", "sweep-*", expect=None).err.count("sweep-") == 3
    run("wait", "sweep-1", "sweep-2", "sweep-3", expect=3)
    run("wait", "sweep-1")


def test_a_teardown_by_hand_keeps_the_log_of_a_job_that_still_runs(vendor, run):
    run(*LAUNCH, "--", "sh", "-c", "echo so far; sleep 600")
    wait_for(lambda: "so far" in run("logs", "train", expect=None).out)
    assert "The end of its log is saved first" in run("down", "train", "--yes").err
    assert "so far" in run("logs", "train").out
    assert "went away before it was seen to end" in run("wait", "train", expect=1).err


@pytest.mark.parametrize("fault", ["hang", 500])
def test_a_log_that_cannot_be_read_keeps_no_machine_billing(pods, run, monkeypatch, fault):
    monkeypatch.setattr(log_keeper, "SAVE_SECONDS", 0.5)
    run(*LAUNCH, "--", "sleep", "600")
    pods.fail("logs", fault, times=math.inf)
    assert "Its log could not be saved" in run("down", "train", "--yes").err
    assert not pods.machines


def test_an_outage_is_waited_out_and_ctrl_c_leaves_the_job(pods, run):
    run(*LAUNCH, "--", "sleep", "600")
    pods.fail("list_machines")
    pods.fail("list_machines", 403, times=math.inf)
    waiting = start("wait", "train")
    next(line for line in waiting.stderr if "is waited for" in line)
    waiting.send_signal(signal.SIGINT)
    finish(waiting, 130)
    assert len(pods.machines) == 1


def test_an_own_node_or_an_unknown_name_is_refused(run):
    assert "is a node" in run("--demo", "wait", "h100-01", expect=2).err
    assert "no node or job named" in run("--demo", "wait", "nothing", expect=1).err
