"""Leases and --down, with a clock that skips ahead."""

import math
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.fleet.store.entries import Lease
from gpufleet.providers.runpod import logs as pod_logs
from gpufleet.secret import MASK
from gpufleet.threads import in_parallel
from tests.support.command import gpufleet
from tests.support.spending import (
    LAUNCH,
    configure,
    cut_off,
    id_of,
    next_run,
    outcomes,
    reap,
    said_of,
    states,
)
from tests.support.waiting import wait_for

UNENFORCED = "Nothing is enforcing"


@pytest.fixture
def leased(pods, run):
    """A pod with a lease of an hour."""
    run(*LAUNCH, "--lease", "1h")
    return pods.created[0]


def leases():
    with open_fleet(Options()) as fleet:
        return fleet.store.journal.entries(Lease)


def await_job(status):
    wait_for(lambda: status in [job.status for job in next_run().jobs], f"a job that has {status}")


def saved_log(home):
    (path,) = (home / ".local/state/gpufleet/logs").iterdir()
    assert path.stat().st_mode & 0o077 == 0
    return path.read_text()


def test_a_lease_fires_once_and_only_on_its_machine(cloud, home, run, clock, brisk):
    configure(home, cloud)
    _, bystander = (cloud.add_machine(name) for name in ("box", "other"))
    run("lease", "box", "1h", "--yes")
    clock.skip(minutes=55)
    assert reap(clock) == []
    clock.skip(minutes=6)
    assert states(reap(clock)) == ["gone"]
    assert reap(clock) == []
    assert (list(cloud.machines), len(cloud.calls_of("terminate"))) == ([bystander.id], 1)
    assert "teardown (lease)" in run("history").out


@pytest.mark.parametrize("duration", ["3h", "off"])
def test_an_extended_or_lifted_lease_does_not_fire(pods, leased, run, clock, duration):
    run("lease", "train", duration, "--yes")
    clock.skip(hours=2)
    assert reap(clock) == []
    assert pods.machines


@pytest.mark.slow
def test_two_reaps_at_once_send_one_request(pods, leased, clock):
    both_have_looked = threading.Barrier(2)
    pods.fail("list_machines", times=2, after=True, hook=lambda call: both_have_looked.wait(120))
    clock.skip(hours=2)
    assert sorted(in_parallel(lambda _: states(reap(clock)), range(2))) == [["gone"], ["kept"]]
    assert len(pods.calls_of("terminate")) == 1


@pytest.mark.slow
def test_a_reap_that_was_killed_or_refused_leaves_the_lease_to_the_next(pods, leased, run):
    run("lease", "train", "1s", "--yes")
    wait_for(lambda: "would be torn down" in run("reap", "--dry-run").out)
    cut_off(pods, "terminate", signal.SIGKILL, "reap", after=False, expect=None)
    pods.fail("terminate", 403)
    assert "was not torn down" in run("reap", expect=1).err
    assert "train is gone" in run("reap").out
    assert run("reap").out == ""


@pytest.mark.slow
def test_reap_alone_enforces_the_lease_of_a_launch_that_was_killed_before_it_had_an_id(pods, clock):
    cut_off(pods, "launch", signal.SIGKILL, *LAUNCH, "--lease", "1h", after=True, expect=None)
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]


@pytest.mark.slow
def test_neither_read_only_nor_once_destroys(pods, leased, run, clock):
    run("lease", "train", "1s", "--yes")
    wait_for(lambda: "would be torn down" in run("reap", "--read-only").out)
    assert "lease ended" in run("--once", "--check", expect=4).out
    assert UNENFORCED in said_of(next_run(), "lease")
    assert not pods.calls_of("terminate")


def test_a_lease_whose_provider_is_gone_fails_until_it_is_given_up(
    pods, leased, lambda_cloud, home, run, clock
):
    configure(home, lambda_cloud)
    clock.skip(hours=2)
    assert f"gpufleet lease {id_of(pods, leased)} off" in reap(clock)[0].message
    run("lease", id_of(pods, leased), "off", "--yes")
    assert reap(clock) == []


def test_a_lease_never_passes_to_a_new_machine_of_the_same_name(pods, leased, clock):
    pods.machines.clear()
    pods.add_machine(leased.name)
    clock.skip(hours=2)
    assert reap(clock) == []
    assert pods.machines


def test_a_machine_renamed_in_the_console_keeps_its_lease(pods, leased, clock):
    leased.overrides = {"name": "renamed", "env": {}}
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]


def test_a_lease_survives_faulty_listings_and_is_forgotten_after_a_days_absence(pods, leased, clock):
    machines = pods.machines
    for listed in ({}, machines, {}):
        clock.skip(days=30)
        pods.machines = listed
        next_run(clock)
    assert leases()
    clock.skip(hours=25)
    next_run(clock)
    assert not leases()


def test_a_job_on_a_silent_machine_keeps_its_lease(lambda_cloud, hosts, home, run, clock, brisk):
    lambda_cloud.run_on(host := hosts.start_vm("192.0.2.7", gpus=8))
    configure(home, lambda_cloud)
    run(*LAUNCH, "--", "sleep", "600")
    run("lease", next_run().jobs[0].id, "1h", "--yes")
    host.go_silent()
    for _ in range(2):
        clock.skip(days=30)
        assert "its machine does not answer" in reap(clock)[0].message
    host.come_back()
    assert states(reap(clock)) == ["gone"]
    assert lambda_cloud.machines


def test_nothing_is_enforcing_it_is_said_just_when_it_is_true(pods, run, clock, monkeypatch):
    assert UNENFORCED in run(*LAUNCH, "--lease", "4h").err
    with monkeypatch.context() as by_hand:
        by_hand.setattr(sys.stdin, "isatty", lambda: True)
        run("reap")
    key = pods.key_file.read_text()
    pods.key_file.unlink()
    run("reap")  # as from a cron that lacks the key
    pods.key_file.write_text(key)
    run("reap", "--dry-run")
    assert UNENFORCED in said_of(next_run(), "lease")

    run("reap")
    assert UNENFORCED not in run("lease", "train", "5h", "--yes").err
    assert not said_of(next_run(), "lease")
    clock.skip(minutes=17)
    assert UNENFORCED in said_of(next_run(clock), "lease")


@pytest.mark.slow
def test_an_open_dashboard_vouches_for_leases_warns_once_and_enforces(pods, leased, clock):
    notices = []
    with open_fleet(Options(), clock) as fleet:
        fleet.on_notice = lambda notice: notices.append(notice.message)
        fleet.start(lambda: None)
        wait_for(lambda: UNENFORCED not in said_of(next_run(clock), "lease"))
        clock.skip(minutes=52)
        wait_for(lambda: notices)
        assert pods.machines
        clock.skip(minutes=9)
        wait_for(lambda: any("train is gone" in notice for notice in notices))
    assert sum("ends in" in notice for notice in notices) == len(pods.calls_of("terminate")) == 1


def test_a_closed_dashboard_no_longer_vouches(leased):
    with open_fleet(Options()) as fleet:
        fleet.start(lambda: None)
        wait_for(lambda: not said_of(next_run(), "lease"))
    wait_for(lambda: UNENFORCED in said_of(next_run(), "lease"), seconds=60)


def test_a_read_only_dashboard_neither_vouches_nor_enforces(pods, leased, clock):
    clock.skip(hours=2)
    with open_fleet(Options(read_only=True), clock) as fleet:
        fleet.start(lambda: None)
        wait_for(lambda: fleet.refresh() or len(pods.calls_of("list_machines")) > 8)
        assert UNENFORCED in said_of(fleet.snapshot(), "lease")
    assert pods.machines


def test_down_saves_the_whole_log_masked_and_then_tears_down(vendor, run, home):
    environment = os.environ | {"TOKEN": f"sécret-{vendor.api_key[::-1]}"}  # New to this process.
    script = 'seq 6000; echo "token $TOKEN"'
    gpufleet(*LAUNCH, "--down", "--secret", "TOKEN", "--", "sh", "-c", script, env=environment)
    await_job("succeeded")
    # A pod tells its secrets. Those of a job on a VM are known only where they are exported.
    assert "train is gone" in gpufleet("reap", env=None if vendor.type == "runpod" else environment).out
    assert saved_log(home).splitlines() == [*map(str, range(1, 6001)), f"token {MASK}"]
    assert not vendor.machines
    assert "teardown (down)" in run("history").out
    assert run("logs", "train").out == saved_log(home)
    assert run("logs", "train", "--tail", "2").out == f"6000\ntoken {MASK}\n"
    stored = b"".join(path.read_bytes() for path in Path(home, ".local").rglob("*") if path.is_file())
    assert environment["TOKEN"].encode() not in stored


def test_a_failed_job_keeps_its_machine_until_its_lease_ends_and_its_log_then_too(pods, run, clock, home):
    run(*LAUNCH, "--down", "--lease", "1h", "--", "sh", "-c", "echo oops; exit 3")
    await_job("failed")
    assert reap(clock) == []
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]
    assert saved_log(home) == "oops\n"


def test_a_running_job_keeps_its_machine_and_a_new_lease_keeps_down(pods, run, clock, tmp_path):
    run(*LAUNCH, "--down", "--", "sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    run("lease", "train", "5h", "--yes")
    assert "on success or 4h5" in run("--view", "nodes").out
    assert run("--format", "json").json["nodes"][0]["down_on_success"] is True
    await_job("running")
    assert reap(clock) == []
    (tmp_path / "go").touch()
    await_job("succeeded")
    assert states(reap(clock)) == ["gone"]


@pytest.fixture
def succeeded(pods, run, request):
    """A pod with --down and a lease of an hour, whose job has counted to 10, or to the parameter."""
    run(*LAUNCH, "--down", "--lease", "1h", "--", "seq", getattr(request, "param", 10))
    await_job("succeeded")
    lines = pods.log_lines[pods.created[0].id]
    wait_for(lambda: lines and "gpufleet-exit" in lines[-1][1])
    return lines


def test_a_log_stream_that_keeps_breaking_is_saved_whole(pods, succeeded, clock, home):
    pods.lines_per_stream = 3
    assert states(reap(clock)) == ["gone"]
    assert saved_log(home).split() == [str(number) for number in range(1, 11)]


def test_a_log_that_stops_short_keeps_the_machine(pods, succeeded, clock, home, monkeypatch):
    monkeypatch.setattr(pod_logs, "END_SECONDS", 0.2)
    del succeeded[5:]
    (reaped,) = reap(clock)
    assert (reaped.state, "the machine is kept" in reaped.message) == ("failed", True)
    assert pods.machines
    assert not list((home / ".local/state/gpufleet/logs").iterdir())


@pytest.mark.parametrize("succeeded", [5100], indirect=True)
def test_a_log_that_runpod_may_have_cut_at_its_limit_says_so(pods, succeeded, clock, home):
    del succeeded[: -pod_logs.LONGEST_TAIL]
    reap(clock)
    assert saved_log(home).endswith("5100\n" + pod_logs.MAY_BE_CUT.decode())


def test_an_ended_lease_does_not_wait_for_a_log_that_cannot_be_had(pods, succeeded, run, clock):
    pods.fail("logs", 500, times=math.inf)
    assert states(reap(clock)) == ["failed"]
    clock.skip(hours=2)
    assert "its log could not be saved" in reap(clock)[0].message
    assert outcomes(run) == [("launch", "ended"), ("teardown", "done")]
