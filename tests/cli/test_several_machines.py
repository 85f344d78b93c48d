"""One launch that rents several machines: each is followed to its own end."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from gpufleet.errors import Uncertain
from gpufleet.fleet.actions.launch import attempt
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.sdk import Inventory, Job, Launched, Replica
from tests.support.renting import soon
from tests.support.shop import Shop
from tests.support.spending import LAUNCH, next_run, said_of

THREE = (*LAUNCH, "--nodes", "3", "--lease", "1h")
IDS = [f"shop/node/train-{rank}" for rank in range(3)]


def history(run):
    rows = run("history", "--format", "json").json["history"]
    return [
        (it["id"], it["outcome"], it["gpus"], it["price_per_hour"]) for it in rows if it["action"] == "launch"
    ]


def test_the_price_is_the_whole_and_each_machine_has_its_share_and_lease(shop, run):
    assert "$60.00/h is over the limit" in run(*THREE, "--max-price", "59", expect=1).err
    launched = run(*THREE, "--format", "json")
    assert "3 nodes of 8x H100-SXM on shop, $60.00/h" in launched.err
    assert (launched.json["id"], launched.json["ids"]) == (IDS[0], IDS)
    assert sorted(history(run)) == [(one, "active", 8, 20) for one in IDS]
    assert all(machine.lease_expires_at for machine in next_run().nodes)
    assert "already rented" in run(*THREE, expect=1).err
    assert shop.calls == [("submit", 3)]


def test_the_launchs_name_means_the_machines_that_are_left(shop, run):
    run(*THREE)
    run("down", "train-0", "--yes")
    assert [*shop.machines] == ["train-1", "train-2"]
    run("lease", "train", "5h", "--yes")
    shown = next_run()
    assert all(it.lease_expires_at - shown.taken_at > timedelta(hours=4) for it in shown.nodes)
    run("down", "train", "--yes")
    assert (shop.machines, {outcome for _, outcome, _, _ in history(run)}) == ({}, {"ended"})


def test_machines_that_are_not_listed_yet_are_in_the_totals(shop, run):
    shop.hidden = {"train-1", "train-2"}
    run(*THREE)
    assert (next_run().totals.gpus, next_run().totals.cost_per_hour) == (24, 60)


def test_a_lost_answer_is_made_up_for_by_the_listing(shop, run):
    shop.fault = Uncertain("No answer")
    assert run(*THREE, "--format", "json").json["ids"] == IDS
    assert shop.calls == [("submit", 3)]


@pytest.mark.parametrize("late", [{"train-0"}, {"train-1", "train-2"}, {"train-0", "train-1", "train-2"}])
def test_machines_that_turn_up_after_a_lost_answer_get_their_leases(shop, run, clock, monkeypatch, late):
    monkeypatch.setattr(attempt, "SEARCH_SECONDS", 0.2)
    shop.fault, shop.hidden = Uncertain("No answer"), late
    assert "may exist and be billing ($60.00/h" in run(*THREE, expect=5).err
    assert "Its launch" in said_of(next_run(), "unconfirmed")
    shop.hidden = set()
    clock.skip(hours=2)
    with open_fleet(Options(), clock) as fleet:
        assert [outcome.state for outcome in fleet.reaper.reap(soon())] == ["gone"] * 3
    assert shop.machines == {}
    assert sorted(history(run)) == [(one, "ended", 8, 20) for one in IDS]


def test_machines_that_never_turn_up_are_given_up_and_cost_nothing(shop, run, clock, monkeypatch):
    monkeypatch.setattr(attempt, "SEARCH_SECONDS", 0.2)
    shop.fault, shop.hidden = Uncertain("No answer"), {"train-2"}
    run(*THREE, expect=5)
    assert "3 machines, and 1 may yet appear" in said_of(next_run(), "unconfirmed")
    clock.skip(minutes=16)
    assert not said_of(next_run(clock), "unconfirmed")
    assert sorted(history(run)) == [(one, "active", 8, 20) for one in IDS[:2]]


def test_a_row_that_is_left_out_as_faulty_does_not_prove_its_teardown(shop, run, clock):
    run(*THREE)
    shop.add("train-1", cost_per_hour="20")
    clock.skip(days=3)
    assert next_run(clock).totals.cost_per_hour == 60
    assert {outcome for _, outcome, _, _ in history(run)} == {"active"}


def test_a_machine_that_turns_up_after_the_others_are_gone_gets_its_lease(shop, run, clock, monkeypatch):
    monkeypatch.setattr(attempt, "SEARCH_SECONDS", 0.2)
    shop.fault, shop.hidden = Uncertain("No answer"), {"train-2"}
    run(*THREE, expect=5)
    run("down", "train", "--yes")
    assert "1 may yet appear" in said_of(next_run(), "unconfirmed")
    shop.hidden = set()
    clock.skip(hours=2)
    with open_fleet(Options(), clock) as fleet:
        assert [outcome.state for outcome in fleet.reaper.reap(soon())] == ["gone"]
    assert sorted(history(run)) == [(one, "ended", 8, 20) for one in IDS]


def test_one_that_never_turns_up_after_the_others_are_gone_is_given_up(shop, run, clock, monkeypatch):
    monkeypatch.setattr(attempt, "SEARCH_SECONDS", 0.2)
    shop.fault, shop.hidden = Uncertain("No answer"), {"train-2"}
    run(*THREE, expect=5)
    run("down", "train", "--yes")
    clock.skip(minutes=16)
    assert not said_of(next_run(clock), "unconfirmed")
    assert sorted(history(run)) == [(one, "ended", 8, 20) for one in IDS[:2]]


def test_down_saves_the_log_of_each_machine(shop, run, monkeypatch):
    """Each machine's job has the launch's name, and counts as rank 0 of itself."""
    listing = Shop.inventory

    def with_jobs(self, deadline):
        listed = listing(self, deadline)
        jobs = [
            Job(
                provider="shop",
                key=machine.key,
                name="train",
                kind="process",
                status="succeeded",
                launch_id=machine.launch_id,
                replicas=(Replica(name="train", node=machine.id),),
            )
            for machine in listed.nodes
        ]
        return replace(listed, jobs=jobs)

    monkeypatch.setattr(Shop, "inventory", with_jobs)
    monkeypatch.setattr(Shop, "logs", lambda self, job, *_: [f"{job.key}\n".encode()], raising=False)
    run(*THREE, "--down")
    run("reap")
    assert shop.machines == {}
    assert [run("logs", name).out for name in ("train", *IDS)] == [f"train-{n}\n" for n in (0, 0, 1, 2)]


def test_a_plugin_without_pools_may_rent_several_nodes_as_one(shop, run, monkeypatch):
    def submit(self, plan, deadline):
        shop.add("cluster", launch_id=plan.launch_id)
        return Launched(kind="node", key="cluster", name="train")

    monkeypatch.setattr(Shop, "inventory", lambda self, deadline: Inventory(nodes=[*shop.machines.values()]))
    monkeypatch.setattr(Shop, "submit", submit)
    run(*THREE)
    assert not said_of(next_run(), "unconfirmed")
    assert history(run) == [("shop/node/cluster", "active", 24, 60)]


@pytest.mark.parametrize("command", ["down train-3", "stop train-3", "reboot train-3", "lease train-3 1m"])
def test_a_wrong_name_is_not_led_to_another_machine(shop, run, command):
    run(*THREE)
    assert "Did you mean" not in run(*command.split(), "--yes", expect=1).err
    assert "Did you mean" in run("logs", "train-3", expect=1).err


def test_the_commands_that_a_launch_prints_work_when_its_name_is_a_secret(shop, run, monkeypatch):
    monkeypatch.setenv("TOKEN", "q7w8e9r0t1")
    said = run(*THREE, "--name", "q7w8e9r0t1", "--secret", "TOKEN").err
    assert "q7w8e9r0t1" not in said
    run(*said.splitlines()[-1].split()[1:], "--yes")
    assert shop.machines == {}
