"""Idle rules, `--idle` and `autostop`, as `reap` from cron enforces them."""

import json
import math
import subprocess
from datetime import timedelta

import pytest

from tests.support.command import write_config
from tests.support.spending import LAUNCH, configure, next_run, reap, said_of, states
from tests.support.waiting import wait_for

RULE = {"action": "down", "after": "1h", "warn": "15m", "others": True}


@pytest.fixture
def ruled(member, folder_store, runpod):
    """Makes Ann, with one rule, on an account whose machines are idle."""
    runpod.load = 0
    return lambda **rule: member("ann", folder_store, idle={"rules": [RULE | rule]})


def old_machine(runpod, name="box", **overrides):
    machine = runpod.add_machine(name, **overrides)
    machine.created_at -= timedelta(days=1)
    return machine


def from_cron(reaping, clock, minutes):
    """Each outcome, with the minute at which it came."""
    outcomes = []
    for minute in range(0, minutes, 5):
        outcomes += [(minute, it) for it in reaping()]
        clock.skip(minutes=5)
    return outcomes


@pytest.mark.parametrize(("action", "left"), [("down", []), ("stop", ["EXITED"])])
def test_a_rule_warns_once_and_acts_no_sooner_than_it_said(ruled, runpod, clock, action, left):
    ann, _ = ruled(action=action), old_machine(runpod)
    (warned, warning), (acted, _) = from_cron(ann.reap, clock, 90)
    assert "gpufleet snooze box" in warning.message
    assert 45 <= warned <= 55
    assert max(60, warned + 15) <= acted <= 75
    assert [it.status for it in runpod.machines.values()] == left
    with ann.fleet() as fleet:
        events = fleet.past.events(clock() - timedelta(days=1), clock(), 100)
    assert [(it.kind, it.actor) for it in events if it.actor] == [(action, "ann"), ("warning", "ann")]


@pytest.mark.slow
def test_a_dry_run_tells_and_does_nothing(ruled, runpod, clock):
    ann, _ = ruled(), old_machine(runpod)
    *_, (_, last) = from_cron(lambda: ann.reap(dry_run=True), clock, 120)
    assert "so it is to be torn down in 15m" in last.message
    assert runpod.machines


@pytest.mark.slow
def test_a_teammates_snooze_answers_the_warning_and_a_new_one_comes_after_it(
    ruled, member, folder_store, runpod, clock
):
    ann, bob, _ = ruled(), member("bob", folder_store), old_machine(runpod)
    assert states(it for _, it in from_cron(ann.reap, clock, 60)) == ["due"]
    bob("snooze", "box", "3h", "--note", "compiling")
    assert from_cron(ann.reap, clock, 115) == []
    kept = [it for it in ann.look().problems if it.kind == "autostop"]
    assert [(it.snoozed_by, it.snooze_note) for it in kept] == [("bob", "compiling")]
    (warned, _), (acted, _) = from_cron(ann.reap, clock, 40)
    assert acted - warned >= 15


@pytest.mark.slow
def test_a_row_that_was_snoozed_while_busy_stays_quiet_when_it_goes_idle(ruled, runpod, clock):
    ann, _ = ruled(), old_machine(runpod)
    ann("snooze", "box", "3d", "--note", "a database")
    assert from_cron(ann.reap, clock, 90) == []
    notes = {it.kind: it.snooze_note for it in ann.look().problems if it.name == "box"}
    assert notes == {"idle": "a database", "autostop": "a database"}
    assert [it["message"] for it in ann.events()] == ["Snoozed for 3d: idleness. a database"]


def one_busy_card(runpod, machine):
    machine.overrides = {"runtime": {"gpus": [{"util": it} for it in (0, 0, 0, 0, 0, 0, 0, 80)]}}


def no_readings(runpod, machine):
    machine.overrides = {"runtime": None}


def readings_fail(runpod, machine):
    runpod.fail("get_machine", 403, times=math.inf)


@pytest.mark.parametrize("change", [one_busy_card, no_readings, readings_fail])
@pytest.mark.slow
def test_a_warned_machine_is_kept_unless_every_card_is_still_measured_idle(ruled, runpod, clock, change):
    ann, machine = ruled(), old_machine(runpod)
    assert len(from_cron(ann.reap, clock, 60)) == 1
    change(runpod, machine)
    assert from_cron(ann.reap, clock, 60) == []
    assert runpod.machines


@pytest.mark.slow
def test_a_teammates_shell_keeps_a_machine(ruled, member, folder_store, runpod, clock):
    ann, bob, _ = ruled(), member("bob", folder_store), old_machine(runpod)

    def with_a_shell_open():
        with bob.fleet() as fleet, fleet._sharing.session(fleet.collect(120).nodes[0]):
            live = f"SELECT 1 FROM sessions WHERE ends > {clock().timestamp()}"
            wait_for(lambda: folder_store.run(live), "the session to be noted")
            return ann.reap()

    assert from_cron(with_a_shell_open, clock, 90) == []
    assert states(it for _, it in from_cron(ann.reap, clock, 85)) == ["due", "gone"]


def test_a_login_on_a_vm_keeps_it_even_if_gpufleet_did_not_open_it(
    lambda_cloud, hosts, home, run, clock, brisk
):
    lambda_cloud.run_on(host := hosts.start_vm("192.0.2.7", gpus=8))
    configure(home, lambda_cloud, idle={"rules": [RULE | {"after": "10m"}]})
    run(*LAUNCH)
    host.authorize(hosts.key.with_suffix(".pub").read_text())
    options = ["-F", hosts.config, "-i", hosts.key, "-o", "StrictHostKeyChecking=accept-new", "-tt"]
    command = ["ssh", *options, f"ubuntu@{host.name}", "echo in; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as login:
        assert login.stdout.readline().strip() == b"in"
        assert from_cron(lambda: reap(clock), clock, 30) == []
        login.communicate(b"\n")
    assert states(it for _, it in from_cron(lambda: reap(clock), clock, 30)) == ["due", "gone"]


@pytest.mark.parametrize("rule", [{"others": False}, {"filter": "!name:box"}])
def test_a_rule_spares_what_it_does_not_cover(ruled, runpod, clock, rule):
    ann, _ = ruled(**rule), old_machine(runpod)
    assert from_cron(ann.reap, clock, 90) == []


@pytest.mark.slow
def test_the_teams_rule_is_for_the_watcher_to_enforce_on_what_others_launched(
    member, folder_store, runpod, clock, tmp_path
):
    (shared := tmp_path / "team.yaml").write_text(json.dumps({"idle": {"rules": [RULE]}}))
    ann, runpod.load, _ = member("ann", folder_store, include=shared), 0, old_machine(runpod)
    assert from_cron(ann.reap, clock, 90) == []
    assert "Only a watcher does that" in ann.reap(dry_run=True)[0].message
    watched = from_cron(lambda: ann.reap(as_watcher=True), clock, 25)
    assert states(it for _, it in watched) == ["due", "gone"]


def test_a_rule_on_labels_is_refused_where_machines_carry_none(ruled):
    said = ruled(filter="!label:keep")("reap", expect=2).err
    assert "tests a label, and ann-cloud carries none" in said
    ruled(filter="!label:keep !provider:ann-cloud")("reap")


def test_an_owned_node_is_never_ended(hosts, home, clock):
    hosts.start("gpu-01")
    write_config(
        home, {"lab": {"type": "ssh", "hosts": ["gpu-01"]}}, idle={"rules": [RULE | {"after": "10m"}]}
    )
    assert from_cron(lambda: reap(clock), clock, 30) == []
    assert [it.status for it in next_run(clock).nodes] == ["ready"]


def test_launch_idle_is_named_first_and_stops_the_machine(pods, run, clock):
    pods.load = 0
    assert "It is stopped once its GPUs have been idle for 30m" in run(*LAUNCH, "--idle", "30m").err
    (_, warning), (acted, _) = from_cron(lambda: reap(clock), clock, 60)
    assert "--idle 30m" in warning.message
    assert acted >= 30
    assert pods.created[0].status == "EXITED"


def launch_with_autostop(run, tmp_path, autostop, command):
    task = {"name": "train", "resources": {"accelerators": "H100:8", "autostop": autostop}, "run": command}
    (path := tmp_path / "task.yaml").write_text(json.dumps(task))
    return run("launch", path, "--yes").err


def await_job(status):
    wait_for(lambda: status in [job.status for job in next_run().jobs], f"a job that is {status}")


def test_autostop_counts_time_with_no_job_and_not_idle_cards(pods, run, clock, tmp_path):
    pods.load, done = 0, tmp_path / "done"
    said = launch_with_autostop(run, tmp_path, 10, f"until [ -e {done} ]; do sleep 0.1; done")
    assert "Its autostop has it stopped once no job has run on it for 10m" in said
    await_job("running")
    assert from_cron(lambda: reap(clock), clock, 30) == []
    done.touch()
    await_job("succeeded")
    assert "No job is running on it" in said_of(next_run(clock), "autostop")
    assert len(from_cron(lambda: reap(clock), clock, 20)) == 2
    assert pods.created[0].status == "EXITED"


@pytest.mark.parametrize("down", [False, True])
def test_where_a_vendor_cannot_stop_autostop_tears_down_only_with_down(
    lambda_cloud, hosts, home, run, clock, tmp_path, brisk, down
):
    lambda_cloud.run_on(hosts.start_vm("192.0.2.7", gpus=8))
    configure(home, lambda_cloud)
    said = launch_with_autostop(run, tmp_path, {"idle_minutes": 10, "down": down}, "true")
    assert ("cannot stop a machine, so autostop needs `down: true`" in said) != down
    await_job("succeeded")
    from_cron(lambda: reap(clock), clock, 30)
    assert bool(lambda_cloud.machines) != down
