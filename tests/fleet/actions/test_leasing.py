"""A change to a lease holds, or fails aloud."""

import math
import os
import pty
import signal
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.errors import FleetError
from gpufleet.fleet.actions import account_queue
from gpufleet.fleet.opening import Options, open_fleet
from tests.support.command import COMMAND, write_config
from tests.support.renting import soon
from tests.support.spending import LAUNCH, cut_off, id_of, next_run, reap, said_of, states


@pytest.fixture
def leased(pods, run):
    """A pod with a lease of an hour."""
    run(*LAUNCH, "--lease", "1h")
    return pods.created[0]


@pytest.fixture
def extend(leased, clock):
    """As a user who looked at the pod before: what they are told when they ask for another hour."""
    with open_fleet(Options(), clock) as fleet:
        (node,) = fleet.collect(120).nodes

        def attempt(call=None):
            try:
                attempt.said = fleet.leases.set(node, 3600, soon())
            except FleetError as error:
                attempt.said = f"failed: {error}"
            return attempt.said

        clock.skip(hours=2)
        yield attempt


@pytest.mark.slow
def test_a_question_that_waits_while_reap_destroys_the_machine_ends_in_failure(pods, leased, clock):
    terminal, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, "lease", "train", "4h"], stdin=theirs, stderr=subprocess.PIPE) as asking:
        said = b""
        while b"[y/N]" not in said:
            said += asking.stderr.read1()
        clock.skip(hours=2)
        assert states(reap(clock)) == ["gone"]
        os.write(terminal, b"y\n")
        assert b"train is gone" in asking.stderr.read()
    for descriptor in (terminal, theirs):
        os.close(descriptor)
    assert asking.returncode == 1


@pytest.mark.slow
def test_the_journal_alone_tells_that_it_is_gone(pods, extend, clock):
    reap(clock)
    pods.fail("list_machines", 500, times=math.inf)
    assert extend().startswith("failed: train is gone")


def test_a_listing_alone_tells_that_a_teammate_has_torn_it_down(pods, extend):
    pods.machines.clear()
    assert extend().startswith("failed: train is gone")


def test_an_extension_holds_while_the_vendor_cannot_be_read(pods, extend, clock):
    pods.fail("list_machines", 500, times=math.inf)
    assert "ends in 1h" in extend()
    pods.heal()
    assert reap(clock) == []


def test_an_extension_during_reaps_listing_holds(pods, extend, clock):
    pods.fail("list_machines", hook=extend)
    assert states(reap(clock)) == ["kept"]
    assert ("ends in 1h" in extend.said, len(pods.machines)) == (True, 1)


@pytest.mark.slow
def test_an_extension_while_the_teardown_waits_in_the_queue_holds(pods, extend, run, clock, monkeypatch):
    monkeypatch.setattr(account_queue, "MOST_CALLS", 1)
    pods.add_machine("costlier", cost=99)
    run("lease", "costlier", "1h", "--yes")
    pods.fail("terminate", hook=extend)
    assert sorted(states(reap(clock))) == ["gone", "kept"]
    assert ("ends in 1h" in extend.said, list(pods.machines)) == (True, [pods.created[0].id])
    assert not said_of(next_run(clock), "unconfirmed")


@pytest.mark.slow
def test_an_extension_after_the_request_fails_aloud_and_stops_the_next_one(pods, extend, clock):
    pods.fail("terminate", 500, hook=extend)
    assert states(reap(clock)) == ["unconfirmed"]
    assert extend.said.startswith("failed: The lease of train may not hold: its teardown has already begun")
    clock.skip(minutes=3)
    assert reap(clock) == []
    assert (len(pods.machines), said_of(next_run(clock), "unconfirmed")) == (1, "")
    assert "ends in 1h" in extend()


@pytest.mark.slow
def test_lifting_a_lease_while_the_vendor_is_down_calls_off_a_teardown_too(pods, leased, run, clock):
    cut_off(pods, "terminate", signal.SIGKILL, "down", "train", "--yes", after=False, expect=None)
    pods.fail(None, 500, times=math.inf)
    assert "already begun" in run("lease", id_of(pods, leased), "off", "--yes", expect=1).err
    pods.heal()
    clock.skip(hours=2)
    assert reap(clock) == []


@pytest.fixture
def net(runpod, home, brisk):
    write_config(home, {"runpod": runpod.settings | {"stop_after_lease": True}})
    return runpod


def minutes_to_stop(pod):
    stop_at = pod.overrides.get("stopAt")
    return stop_at and round((datetime.fromisoformat(stop_at) - datetime.now(UTC)) / timedelta(minutes=5)) * 5


def test_no_stop_time_is_sent_or_moved_unasked(pods, leased, run):
    leased.overrides["stopAt"] = (datetime.now(UTC) + timedelta(hours=2)).isoformat()  # set in the console
    run("lease", "train", "4h", "--yes")
    assert ("stopAt" in leased.request, pods.calls_of("update")) == (False, [])
    assert "runpod stops it 2h before its lease ends" in said_of(next_run(), "lease")


def test_the_stop_time_follows_the_lease(net, run):
    run(*LAUNCH, "--lease", "1h")
    times = [minutes_to_stop(pod := net.created[0])]
    for duration in ("4h", "30m", "off", "2h"):
        said = run("lease", "train", duration, "--yes").err
        times.append(minutes_to_stop(pod))
    assert (times, "runpod stops it at" in said) == ([75, 255, 45, None, 135], True)


def test_it_is_moved_also_where_the_setting_is_off(net, run, home):
    run(*LAUNCH, "--lease", "1h")
    write_config(home, {"runpod": net.settings})
    run("lease", "train", "4h", "--yes")
    assert minutes_to_stop(net.created[0]) == 255


@pytest.mark.parametrize("duration", ["4h", "off"])
@pytest.mark.parametrize("fault", [403, 500, "ignored", "unreadable"])
def test_an_extension_that_cannot_move_it_fails_and_changes_nothing(net, run, duration, fault):
    run(*LAUNCH, "--lease", "1h")
    before = next_run().nodes[0].lease_expires_at
    if fault == "ignored":
        net.stop_at = fault
    else:
        net.fail(*(["get_machine", 500] if fault == "unreadable" else ["update", fault]), times=math.inf)
    assert "was not changed" in run("lease", "train", duration, "--yes", expect=1).err
    assert next_run().nodes[0].lease_expires_at == before


def test_nor_is_a_lease_lifted_while_the_vendor_cannot_be_reached_to_lift_it(net, run):
    run(*LAUNCH, "--lease", "1h")
    net.fail(None, 500, times=math.inf)
    assert "cannot be moved now" in run("lease", id_of(net, net.created[0]), "off", "--yes", expect=1).err


@pytest.mark.slow
def test_a_shorter_lease_holds_although_it_cannot_be_moved(net, run, clock):
    run(*LAUNCH, "--lease", "8h")
    net.fail("update", 500)
    assert "as before" in run("lease", "train", "1h", "--yes").err
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]


@pytest.mark.parametrize("answer", ["ignored", "unknown"])
def test_it_is_not_trusted_unless_the_reply_has_it(net, run, answer):
    net.stop_at = answer
    assert "RunPod did not confirm stopAt" in run(*LAUNCH, "--lease", "1h").err
    assert "may not stop it" in run("lease", "train", "4h", "--yes").err
    assert (len(net.created), next_run().nodes[0].stops_at) == (1, None)


@pytest.mark.slow
def test_taking_off_a_lease_fails_if_reap_has_enforced_it_meanwhile(pods, leased, clock):
    with open_fleet(Options(), clock) as fleet:
        pods.fail("list_machines", 500, times=math.inf)
        stray = fleet.leases.unreachable(fleet.collect(120), id_of(pods, leased))
        pods.heal()
        clock.skip(hours=2)
        assert states(reap(clock)) == ["gone"]
        with pytest.raises(FleetError, match="train is gone"):
            fleet.leases.forget(stray)
