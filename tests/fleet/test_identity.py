"""One machine is one machine, whatever its provider is called and whichever key reads it."""

import math
import os
import signal
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.model import Inventory
from tests.fakes.runpod import FakeRunPod
from tests.support.command import gpufleet, write_config
from tests.support.renting import soon
from tests.support.rows import job, node
from tests.support.sources import Polled, fleet_over
from tests.support.spending import (
    LAUNCH,
    change_key,
    configure,
    cut_off,
    next_run,
    outcomes,
    reap,
    said_of,
    states,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("brisk")


@pytest.fixture(params=["renamed", "new key", "both"])
def upheaval(request, home):
    def cause(cloud):
        if request.param != "renamed":
            change_key(cloud)
        write_config(home, {cloud.type if request.param == "new key" else "renamed": cloud.settings})

    return cause


def test_a_lease_outlives_a_rename_and_a_new_key(cloud, home, run, clock, upheaval):
    configure(home, cloud)
    _, bystander = (cloud.add_machine(name) for name in ("box", "other"))
    run("lease", "box", "1h", "--yes")
    upheaval(cloud)
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]
    assert list(cloud.machines) == [bystander.id]
    assert reap(clock) == []


def test_a_launch_outlives_a_rename_and_a_new_key(vendor, run, upheaval):
    run(*LAUNCH, "--lease", "4h")
    upheaval(vendor)
    assert "already rented" in run(*LAUNCH, expect=1).err
    assert next_run().nodes[0].lease_expires_at
    run("down", "train", "--yes")
    assert outcomes(run) == [("launch", "ended"), ("teardown", "done")]
    assert len(vendor.created) == 1


@pytest.mark.slow
def test_a_launch_that_was_cut_off_gets_its_lease_after_either(pods, clock, upheaval):
    cut_off(pods, "launch", signal.SIGKILL, *LAUNCH, "--lease", "1h", after=True, expect=None)
    upheaval(pods)
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]


def test_a_machine_stays_in_the_totals_when_its_provider_cannot_be_read_after_either(pods, run, upheaval):
    run(*LAUNCH)
    upheaval(pods)
    pods.fail("list_machines", 500, times=math.inf)
    assert next_run().totals.cost_per_hour == 35.12


@pytest.mark.slow
def test_only_an_account_that_has_held_a_machine_proves_it_gone(pods, run, clock):
    run(*LAUNCH, "--lease", "1h")
    switch_back = pods.switch_account()
    clock.skip(days=3)
    assert "does not show it. It may still bill" in said_of(next_run(clock), "unconfirmed")
    (reaped,) = reap(clock)
    assert (reaped.state, "another key or account" in reaped.message) == ("failed", True)
    clock.skip(days=3)
    next_run(clock)
    switch_back()
    assert states(reap(clock)) == ["gone"]


def test_a_new_key_that_has_listed_a_machine_can_prove_it_gone(pods, run, clock):
    run(*LAUNCH)
    change_key(pods)
    next_run()
    pods.machines.clear()
    clock.skip(minutes=3)
    assert not next_run(clock).problems
    assert outcomes(run) == [("launch", "ended")]


@pytest.mark.parametrize("name", ["runpod", "fluidstack"])
@pytest.mark.parametrize("order", ["lease", "unconfirmed teardown"])
def test_no_order_falls_on_a_later_machine_with_the_same_id(request, home, run, clock, name, order):
    configure(home, cloud := request.getfixturevalue(name))
    machine = cloud.add_machine("box")
    machine.created_at -= timedelta(days=2)
    if order == "lease":
        run("lease", "box", "1h", "--yes")
    else:
        cut_off(cloud, "terminate", signal.SIGKILL, "down", "box", "--yes", after=False, expect=None)
    machine.created_at += timedelta(days=1)
    clock.skip(hours=2)
    assert reap(clock) == []
    (shown,) = next_run(clock).nodes
    assert (shown.lease_expires_at, shown.reason, list(cloud.machines)) == (None, None, [machine.id])


def test_a_launchs_lease_does_not_fall_on_a_later_pod_either(pods, run, clock):
    run(*LAUNCH, "--lease", "1h")
    pods.created[0].created_at = datetime.now(UTC)
    clock.skip(hours=2)
    assert reap(clock) == []
    assert outcomes(run) == [("launch", "ended")]


def test_a_confirmed_teardown_spares_a_later_machine_that_has_been_listed_since(pods):
    pod = pods.add_machine("box")
    with open_fleet(Options()) as fleet:
        (confirmed,) = fleet.collect(120).nodes
        pod.created_at = datetime.now(UTC)
        fleet.collect(120)
        assert states(fleet.actions.perform("terminate", [confirmed], lambda *_: None, soon())) == ["gone"]
    assert pods.machines


def test_a_plugin_that_works_out_creation_times_anew_keeps_its_leases(folders, clock):
    def listing(deadline):
        born = clock() - timedelta(days=1)
        return Inventory(nodes=[node("box", rented=True, created_at=born, actions=frozenset({"terminate"}))])

    with fleet_over(folders, Polled("prod", inventory=listing), clock=clock) as fleet:
        fleet.leases.set(fleet.collect(120).nodes[0], 3600, soon())
        clock.skip(minutes=30)
        assert fleet.collect(120).nodes[0].lease_expires_at


def test_one_id_at_two_addresses_is_two_machines(pods, home, tmp_path, run, clock):
    with FakeRunPod(tmp_path) as elsewhere:
        write_config(home, {"a": pods.settings, "b": elsewhere.settings})
        pod = pods.add_machine("box")
        elsewhere.machines[pod.id] = pod
        assert len(next_run().nodes) == 2
        run("lease", f"a/node/{pod.id}", "1h", "--yes")
        clock.skip(hours=2)
        assert states(reap(clock)) == ["gone"]
        assert (len(pods.machines), len(elsewhere.machines)) == (0, 1)


@pytest.mark.parametrize("keys", [1, 2])
def test_two_providers_on_one_account_show_one_machine_with_one_lease(cloud, home, run, clock, keys):
    write_config(
        home, {"a": cloud.settings, "b": cloud.settings if keys == 1 else cloud.settings_of("second")}
    )
    machine = cloud.add_machine("box")
    shown = run("--format", "json").json
    assert [(it["id"], it["aliases"]) for it in shown["nodes"]] == [
        (f"a/node/{machine.id}", [f"b/node/{machine.id}"])
    ]
    assert (shown["totals"]["cost_per_hour"], len(shown["jobs"])) == (
        machine.per_hour,
        cloud.type == "runpod",
    )
    run("lease", f"a/node/{machine.id}", "4s", "--yes")
    run("lease", f"b/node/{machine.id}", "8h", "--yes")
    clock.skip(hours=7)
    assert reap(clock) == []
    assert next_run().nodes[0].lease_expires_at > clock()
    clock.skip(hours=2)
    assert states(reap(clock)) == ["gone"]
    assert len(cloud.calls_of("terminate")) == 1


@pytest.mark.parametrize("names", [["box"], ["b/box"], ["b/node/{}"], ["a/node/{}", "b/node/{}"]])
def test_each_of_a_shared_machines_names_tears_it_down_once(pods, home, run, names):
    write_config(home, {"a": pods.settings, "b": pods.settings})
    pod = pods.add_machine("box")
    run("down", *(name.format(pod.id) for name in names), "--yes")
    assert (pods.machines, len(pods.calls_of("terminate"))) == ({}, 1)


def test_a_shared_account_is_read_and_counted_once_and_falls_to_the_key_that_works(pods, home, run):
    write_config(home, {"a": pods.settings, "b": pods.settings_of("second")})
    pods.add_volume("data", 100)
    run(*LAUNCH, "--provider", "a", "--lease", "4h")
    with open_fleet(Options()) as fleet:
        assert len(fleet.collect(120, load=True).volumes) == len(pods.calls_of("get_machine")) == 1
        pods.api_key = "revoked"
        (shown,) = fleet.collect(120).nodes
    assert (shown.provider, bool(shown.lease_expires_at)) == ("b", True)
    assert [it.provider for it in next_run().nodes] == ["b"]


@pytest.mark.slow
def test_a_machine_that_neither_key_lists_is_one_row(pods, home, run):
    write_config(home, {"a": pods.settings, "b": pods.settings_of("second")})
    run(*LAUNCH, "--provider", "a")
    next_run()  # Both keys have now held the launch. Only one will know of the teardown.
    cut_off(
        pods,
        "terminate",
        signal.SIGKILL,
        "down",
        "train",
        "--provider",
        "a",
        "--yes",
        after=True,
        expect=None,
    )
    pods.api_key = "revoked"
    assert [it.reason for it in next_run().nodes] == ["teardown unconfirmed"]


def test_a_provider_that_sees_another_part_of_one_cluster_proves_nothing_gone(folders, clock):
    class Part(Polled):
        def account(self):
            return "one cluster"

    work = job("sft", actions=frozenset({"terminate"}))
    mine = Part("prod", inventory=Inventory(jobs=[work]))
    with fleet_over(folders, mine, Part("office"), clock=clock) as fleet:
        fleet.leases.set(fleet.collect(120).jobs[0], 3600, soon())
        mine.answers["inventory"] = OSError("unreachable")
        for _ in range(2):
            clock.skip(days=2)
            fleet.collect(120)
        assert states(fleet.reaper.reap(soon())) == ["failed"]
    with fleet_over(
        folders, Part("renamed", inventory=Inventory(jobs=[replace(work, provider="renamed")]))
    ) as fleet:
        assert fleet.collect(120).jobs[0].lease_expires_at


@pytest.mark.slow
def test_a_dashboard_enforces_through_the_key_that_works(pods, home, run, clock):
    write_config(home, {"a": pods.settings, "b": pods.settings_of("second")})
    run(*LAUNCH, "--provider", "a", "--lease", "1h")
    with open_fleet(Options(), clock) as fleet:
        fleet.collect(120)
        pods.api_key = "revoked"
        clock.skip(hours=2)
        fleet.start(lambda: None)
        wait_for(lambda: not pods.machines)


def test_a_dashboard_that_has_slept_lists_again_before_it_destroys(pods, run, clock):
    run(*LAUNCH, "--lease", "1h")
    with open_fleet(Options(), clock) as fleet:
        fleet.collect(120)
        pods.created[0].created_at = datetime.now(UTC)
        clock.skip(hours=8)
        pods.fail(
            "list_machines", hook=lambda call: wait_for(lambda: fleet.store.journal.ledger.enforced_until)
        )
        fleet.start(lambda: None)
        wait_for(lambda: not fleet.store.journal.ledger.leases)
    assert not pods.calls_of("terminate")


@pytest.fixture
def other_home(tmp_path, monkeypatch):
    def move(*clouds):
        configure(tmp_path, *clouds)
        monkeypatch.setenv("HOME", str(tmp_path))

    return move


@pytest.mark.parametrize("machine", ["this one", "another"])
def test_a_name_is_taken_for_a_second_home_folder_until_its_machine_is_gone(
    vendor, run, other_home, home, tmp_path, monkeypatch, machine
):
    run(*LAUNCH)
    other_home(vendor)
    if machine == "another":
        monkeypatch.setenv("GPUFLEET_RUNTIME_DIR", str(tmp_path / "runtime"))
    assert "already rented" in run(*LAUNCH, expect=1).err
    assert len(vendor.created) == 1
    monkeypatch.setenv("HOME", str(home))
    run("down", "train", "--yes")
    run(*LAUNCH)


def test_a_name_stays_taken_while_its_provider_cannot_be_read_from_the_second_home(
    pods, lambda_cloud, run, other_home
):
    run(*LAUNCH)
    other_home(pods, lambda_cloud)
    pods.fail("list_machines", 500, times=math.inf)
    assert "from another home folder" in run(*LAUNCH, expect=1).err
    assert not lambda_cloud.created


def test_two_home_folders_that_launch_one_name_at_once_rent_one_machine(pods, run, tmp_path):
    configure(tmp_path, pods)
    said = []
    environment = {"HOME": str(tmp_path), "GPUFLEET_RUNTIME_DIR": os.environ["GPUFLEET_RUNTIME_DIR"]}
    pods.fail("launch", hook=lambda call: said.append(gpufleet(*LAUNCH, expect=1, env=environment).err))
    run(*LAUNCH)
    assert ("already being launched" in said[0], len(pods.created)) == (True, 1)


def test_a_name_stays_taken_for_the_second_home_while_its_machine_is_not_listed_yet(pods, run, other_home):
    cut_off(pods, "launch", signal.SIGKILL, *LAUNCH, after=True, expect=None)
    pods.machines.clear()
    other_home(pods)
    assert "may not have listed it yet" in run(*LAUNCH, expect=1).err


def test_a_teammates_machine_does_not_take_the_name(pods, run, other_home, monkeypatch):
    run(*LAUNCH)
    other_home(pods)
    monkeypatch.setenv("LOGNAME", "team-b")
    run(*LAUNCH)
    assert len(pods.created) == 2


def test_long_names_that_the_vendor_cuts_alike_are_told_apart_where_the_journal_knows_them(
    pods, run, other_home
):
    first, second = (("launch", "--name", "x" * 50 + end, *LAUNCH[3:]) for end in "ab")
    run(*first)
    run(*second)
    other_home(pods)
    assert "already rented" in run(*first, expect=1).err
