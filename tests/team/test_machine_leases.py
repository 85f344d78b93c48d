"""Leases that are written on a machine, and the timers that obey them. No store is shared."""

import math
import shlex
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.cli.watch import watcher_of
from gpufleet.config import Channel
from gpufleet.errors import Rejected
from gpufleet.fleet.store.entries import Lease, Scope
from gpufleet.fleet.store.lease_notes import carried_lease, machine_note
from gpufleet.fleet.team.delivery import Sender
from gpufleet.sdk.leases import TIMER_GRACE_SECONDS
from tests.support.renting import soon
from tests.support.rows import node
from tests.support.spending import LAUNCH, said_of, states
from tests.support.team import Member
from tests.support.waiting import wait_for

HOUR = 3600
both = pytest.mark.parametrize("cloud", ["aws", "vast"], indirect=True)
on_aws, on_vast = (pytest.mark.parametrize("cloud", [it], indirect=True) for it in ("aws", "vast"))


@pytest.fixture
def host(cloud, hosts):
    cloud.run_on(host := hosts.start_vm("192.0.2.7", gpus=8))
    cloud.quick_timers = True
    return host


@pytest.fixture
def ann(cloud, host, home, run, clock, monkeypatch, brisk):
    return Member("ann", home, cloud, run, clock, monkeypatch).configure(None)


@pytest.fixture
def bob(cloud, tmp_path, run, clock, monkeypatch, brisk):
    """He has no key that the machines take."""
    return Member("bob", tmp_path / "bob", cloud, run, clock, monkeypatch).configure(None)


def survives(cloud, seconds_ahead):
    """Whether it is still there once its timer has had several looks at that time."""
    cloud.seconds_ahead, looks = seconds_ahead, len(cloud.calls_of("guest_reads"))
    wait_for(
        lambda: not cloud.machines or len(cloud.calls_of("guest_reads")) > looks + 10, "the timer's looks"
    )
    return bool(cloud.machines)


def edit_note(cloud, change):
    """As in the vendor's console."""
    (machine,) = cloud.machines.values()
    if cloud.type == "aws":
        cloud.set_tags(machine.id, {"gpufleet-lease": change(cloud.tags_of(machine)["gpufleet-lease"])})
    else:
        head, note = machine.name.removesuffix(")").split("gf-lease(")
        machine.name = f"{head}gf-lease({change(note)})"


@both
def test_a_lease_that_a_teammate_moved_is_obeyed_with_no_gpufleet_running(cloud, ann, bob, clock):
    said = ann(*LAUNCH, "--lease", "1h", "--", "sleep", "600").err
    assert "its own timer tears it down 2m after the lease ends. No log or output is saved" in said
    assert ("`poweroff` or `shutdown` inside it destroys it" in said) == (cloud.type == "aws")
    assert not [word for word in ("private", "Nothing is enforcing", "does not work") if word in said]
    assert [bob.row("train")[key] for key in ("lease_set_by", "lease_timer")] == ["ann", True]
    assert said_of(bob.look(), "lease") == ""
    assert "ann set its lease" in bob("lease", "train", "3h", "--yes").err
    assert survives(cloud, 2 * HOUR)
    assert survives(cloud, 3 * HOUR + TIMER_GRACE_SECONDS - 90)
    assert ann.row("train")["lease_set_by"] == "bob"
    assert not survives(cloud, 3 * HOUR + TIMER_GRACE_SECONDS + 1)
    assert (len(cloud.calls_of("guest_ends")), cloud.calls_of("terminate")) == (1, [])
    clock.skip(hours=4)
    for machine in cloud.created:
        machine.overrides["reason"] = f"User initiated ({clock():%F %T} GMT)"
    with ann.fleet() as fleet:
        fleet.recorder.record(fleet.collect(120))
        (entry,) = fleet.store.history()
    assert (entry.outcome, entry.cause, "nothing of its job was saved" in entry.error) == (
        "ended",
        "lease",
        True,
    )
    assert "ended (lease)" in ann("history").out
    (gone,) = [it for it in ann.events("--until", "2099-01-01") if it["kind"] == "node-gone"]
    assert "timer" in gone["message"]


@both
def test_the_timer_acts_only_on_a_deadline_that_it_has_just_read(cloud, ann, bob):
    ann(*LAUNCH, "--lease", "1h")
    assert survives(cloud, 0)
    cloud.fail("guest_reads", 500, times=math.inf)
    assert survives(cloud, 0)
    assert survives(cloud, 2 * HOUR)
    bob("lease", "train", "off", "--yes")
    cloud.heal()
    assert survives(cloud, 100 * HOUR)
    cloud.seconds_ahead = 0
    assert survives(cloud, 0)
    bob("lease", "train", "10m", "--yes")
    assert not survives(cloud, HOUR)


@both
def test_an_end_that_is_edited_in_the_console_counts_for_the_timer_and_for_reap(cloud, ann, clock):
    ann(*LAUNCH, "--lease", "1h")
    later = (datetime.now(UTC) + timedelta(hours=5)).replace(microsecond=0)
    edit_note(cloud, lambda note: f"until={later:%FT%TZ} {note.partition(' ')[2]}")
    clock.skip(hours=2)
    assert "gone" not in states(ann.reap())
    assert (survives(cloud, 2 * HOUR), ann.look().nodes[0].lease_expires_at) == (True, later)
    clock.skip(hours=4)
    assert states(ann.reap()) == ["gone"]


@both
@pytest.mark.parametrize(
    ("old", "new"),
    [("until=2", "until=soon2"), (" for=", " for=another-"), (" v=1", " v=2"), ("Z for", " for")],
)
def test_a_note_that_is_not_this_machines_own_ends_nothing(cloud, ann, clock, old, new):
    ann(*LAUNCH, "--lease", "1h")
    edit_note(cloud, lambda note: note.replace(old, new))
    clock.skip(hours=2)
    assert ("gone" in states(ann.reap()), survives(cloud, 2 * HOUR)) == (False, True)
    assert ("cannot be read" in said_of(ann.look(), "lease")) == (old in ("until=2", "Z for"))


@on_aws
def test_a_machine_that_joins_a_group_is_not_ended_by_the_lease_that_is_now_hidden(cloud, ann):
    ann(*LAUNCH, "--lease", "1h")
    cloud.set_tags(cloud.created[0].id, {"eks:cluster-name": "prod"})
    assert survives(cloud, 0)
    assert survives(cloud, 2 * HOUR)
    assert ann.row("train")["lease_timer"] is False


@on_vast
def test_a_copy_of_a_label_carries_no_lease(cloud, ann):
    ann(*LAUNCH, "--lease", "1h")
    (machine,) = cloud.created
    machine.name = machine.name.replace(f"gf-timer({machine.id})", "gf-timer(1)")
    assert survives(cloud, 2 * HOUR)
    assert ann.row("train")["launch_id"] is None


@on_aws
def test_a_copy_of_an_instance_inherits_no_lease(cloud, ann):
    ann(*LAUNCH, "--lease", "1h")
    (original,) = cloud.created
    copy = cloud.add_machine("copy", tags=cloud.tags_of(original) | {"Name": "copy"})
    ann("down", "train", "--yes")
    copy.request = original.request
    cloud.boot(copy)
    assert survives(cloud, 2 * HOUR)
    assert [ann.row("copy")[key] for key in ("launch_id", "lease_expires_at")] == [None, None]


@both
def test_a_machine_without_a_timer_needs_reap_and_only_its_setter_or_a_watcher_ends_it(
    cloud, ann, bob, clock
):
    cloud.add_machine("theirs", status=cloud.starting)
    said = bob("lease", "theirs", "1h", "--yes").err
    assert "no working timer of its own, so its lease needs `gpufleet reap`" in said
    assert "It has no working timer of its own. Nothing is enforcing it" in said_of(bob.look(), "lease")
    assert "needs reap or watch" in ann("describe", "theirs").out
    clock.skip(hours=2)
    assert ann.reap() == []
    assert states(ann.reap(as_watcher=True)) == ["gone"]


@on_vast
def test_a_timer_that_cannot_see_the_label_does_nothing_and_is_reported(cloud, ann, bob, monkeypatch):
    monkeypatch.setattr("gpufleet.sdk.cloud.rented.TIMER_SECONDS", 1)
    cloud.shows_label_to_guests = False
    assert "The lease timer in train does not work yet" in ann(*LAUNCH, "--lease", "1h").err
    assert [it.row("train")["lease_timer"] for it in (ann, bob)] == [False, False]
    assert survives(cloud, 2 * HOUR)


@both
def test_a_timer_that_has_stopped_is_noticed(cloud, host, ann):
    ann(*LAUNCH, "--lease", "1h")
    cloud.fail("guest_reads", 500, times=math.inf)
    assert survives(cloud, 0)
    host.run("touch -d '3 minutes ago' /run/gpufleet/timer")
    assert "no working timer" in said_of(ann.look(), "lease")


@both
def test_a_stopped_machine_needs_reap_and_its_start_warns_of_an_ended_lease(cloud, ann, clock):
    ann(*LAUNCH, "--lease", "1h")
    assert "its timer cannot enforce its lease" in ann("stop", "train", "--yes").err
    assert "no working timer" in said_of(ann.look(), "lease")
    clock.skip(hours=2)
    with ann.fleet() as fleet:
        (item,) = fleet.actions.confirm("start", list(fleet.collect(120).nodes), soon()).items
    assert "Its lease has ended, so it may be torn down at once. Change the lease first." in item.notes


@both
def test_an_extension_between_the_listing_and_the_teardown_holds(cloud, ann, clock):
    ann(*LAUNCH, "--lease", "1h")
    clock.skip(hours=2)
    later = clock() + timedelta(hours=5)
    moved = lambda note: f"until={later:%FT%TZ} {note.partition(' ')[2]}"  # noqa: E731
    cloud.fail("list_machines", after=True, hook=lambda call: edit_note(cloud, moved))
    assert (states(ann.reap()), len(cloud.machines)) == (["kept"], 1)


@both
@pytest.mark.slow
def test_extending_an_ended_lease_fails_aloud_if_the_machine_goes_meanwhile(cloud, bob, clock, monkeypatch):
    monkeypatch.setattr("gpufleet.fleet.actions.leasing.SETTLE_SECONDS", 0)
    machine = cloud.add_machine("box", status=cloud.starting)

    def extend():
        clock.skip(hours=2)
        with bob.fleet() as fleet:
            return fleet.leases.set(fleet.collect(120).nodes[0], HOUR, soon())

    def end(call):
        cloud.end(machine, "Client.UserInitiatedShutdown") if cloud.type == "aws" else cloud.machines.clear()

    bob("lease", "box", "1h", "--yes")
    assert "check in two minutes" in extend()
    cloud.fail("tag" if cloud.type == "aws" else "change", after=True, hook=end)
    with pytest.raises(Exception, match="may not hold: its teardown has already begun"):
        extend()


@both
def test_down_on_success_is_shared_and_can_be_lifted_by_a_teammate(cloud, ann, bob, clock):
    ann(*LAUNCH, "--down", "--lease", "1h", "--", "true")
    bob("lease", "train", "2h", "--yes")
    assert [it.row("train")["down_on_success"] for it in (ann, bob)] == [True, True]
    bob("lease", "train", "off", "--yes")
    ann("wait", "train")
    assert ("gone" in states(ann.reap()), ann.row("train")["down_on_success"]) == (False, False)


@both
def test_down_on_success_saves_the_log_first(cloud, ann):
    assert "all done" in ann(*LAUNCH, "--down", "--follow", "--", "echo", "all done").out
    assert (cloud.machines, "all done" in ann("logs", "train").out) == ({}, True)


@on_aws
@pytest.mark.slow
def test_a_lease_takes_the_right_to_tear_down_and_is_never_private_beside_a_tag(cloud, bob):
    cloud.add_machine("box", status=cloud.starting)
    cloud.allowed = {"ec2:DescribeInstances", "ec2:CreateTags"}
    assert "takes the right to tear box down" in bob("lease", "box", "1h", "--yes", expect=1).err
    cloud.allowed = {"ec2:DescribeInstances", "ec2:TerminateInstances"}
    assert "It is private: you may not tag box" in bob("lease", "box", "1h", "--yes").err
    cloud.allowed = None
    bob("lease", "box", "2h", "--yes")
    cloud.allowed = {"ec2:DescribeInstances", "ec2:TerminateInstances"}
    assert "ec2:CreateTags" in bob("lease", "box", "9h", "--yes", expect=1).err


@on_vast
def test_a_lease_keeps_the_rest_of_a_label_whatever_it_holds(cloud, ann, bob):
    ann(*LAUNCH)
    (machine,) = cloud.created
    machine.name = text = 'Ann\'s "big" run \\ $(touch x) é'
    bob("lease", text, "1h", "--yes")
    assert (machine.name.startswith(f"{text} gf-lease(until="), survives(cloud, 0)) == (True, True)
    assert not survives(cloud, 2 * HOUR)


@both
def test_an_interruption_is_an_event_a_problem_and_an_alert_and_nothing_is_rented_again(
    cloud, ann, clock, webhook
):
    ann.configure(None, alerts=[{"webhook_env": "HOOK", "filter": "problem:interrupted"}])
    assert "It is a spot machine" in ann(*LAUNCH, "--spot", "--max-price", "30", "--", "sleep", "600").err
    (machine,) = cloud.created
    with ann.fleet() as fleet:
        watch = watcher_of(fleet)
        for turn in range(4):
            if turn == 1:
                cloud.outbid(machine) if cloud.type == "vast" else cloud.end(
                    machine, "Server.SpotInstanceTermination"
                )
            fleet.recorder.record(snapshot := fleet.collect(120))
            watch.step(snapshot)
            while watch.deliver(Sender(Channel(webhook_env="HOOK", filter="problem:interrupted")), soon()):
                pass
            clock.skip(seconds=10)
    cause = "It was outbid" if cloud.type == "vast" else "EC2 took this spot machine back"
    events = [
        it
        for it in ann.events("--until", "2099-01-01")
        if it["kind"] != "launch" and "/node/" in it["subject"]
    ]
    assert [(it["kind"], cause in it["message"]) for it in events] == [("interrupted", True)]
    ((alert,),) = [[call.body["text"]] for call in webhook.calls]
    assert alert.startswith(f"gpufleet: interrupted: train (ann-cloud, ann). {cause}")
    (problem,) = [it for it in snapshot.problems if it.kind in ("interrupted", "stopped")]
    assert (bool(problem.cost_per_hour), "disk still bills" in problem.message) == (cloud.type == "vast",) * 2
    assert (len(cloud.created), "ended (interrupted)" in ann("history").out) == (1, cloud.type == "aws")


@both
def test_an_interruption_ends_a_wait(cloud, ann):
    ann(*LAUNCH, "--spot", "--", "sleep", "600")
    (machine,) = cloud.created
    cloud.outbid(machine) if cloud.type == "vast" else cloud.end(machine, "Server.SpotInstanceTermination")
    said = ann("wait", "train", expect=1).err
    assert ("outbid" if cloud.type == "vast" else "spot machine back") in said


def test_a_note_fits_a_tag_however_many_have_set_it():
    at, row = datetime(2027, 1, 4, 10, 0, 0, 123456, UTC), node("i-0123456789abcdef0", rented=True)
    backers = tuple((f"user {number}@corp.example", at + timedelta(hours=number)) for number in range(30))
    order = {"id": row.id, "provider": "", "account": "", "name": "", "at": at, "rented": True}
    lease = Lease(
        **order, expires_at=backers[-1][1], actor=backers[-1][0], backers=backers, down=True, launcher="é"
    )
    note = machine_note(lease, row.key)
    read = carried_lease(row, note, Scope("", ""), lease.actor)
    assert (len(note) <= 256, shlex.split(note)) == (True, note.split())
    assert (read.at, read.actor, read.launcher, read.foreign) == (at, lease.actor, "é", False)
    assert timedelta() <= read.expires_at - lease.expires_at < timedelta(seconds=1)
    with pytest.raises(Rejected, match="shorter `team"):
        machine_note(Lease(**order, actor="x" * 300), row.key)
