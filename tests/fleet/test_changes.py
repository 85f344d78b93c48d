"""A provider that reports differences, and what the fleet does with each."""

import cProfile
import pstats
import queue
import threading

import pytest

from gpufleet.fleet.clock import system_clock
from gpufleet.model import Changes, Demand, Inventory, Pool, Supply
from tests.support.analysis import ago
from tests.support.rows import job, node
from tests.support.sources import Polled, fleet_over, once_it_is, started
from tests.support.waiting import wait_for


class Reporting(Polled):
    def __init__(self, name, *nodes):
        super().__init__(name, *nodes)
        self.reports = queue.Queue()

    def watch(self, deadline):
        yield self.inventory(deadline)
        with deadline.on_cancel(lambda: self.reports.put(None)):
            yield from iter(self.reports.get, None)


def test_the_snapshot_follows_each_change(folders):
    provider = Reporting("prod", node("a"), node("b"), node("c"))
    with started(fleet_over(folders, provider)) as fleet:
        before = once_it_is("ok", fleet, "prod")
        busy = node("a", used=8, free=0, holder="train")
        provider.reports.put(
            Changes(updated=[busy, job("train", [busy])], removed=[node("b").id, "unheard/of"])
        )
        provider.reports.put(Changes(pools=[Pool(name="batch")]))
        wait_for(lambda: fleet.snapshot().provider("prod").pools == [Pool(name="batch")])
        after = fleet.snapshot()
    assert (after.totals.gpus, after.totals.gpus_used) == (16, 8)
    assert [it.name for it in after.jobs_on(busy)] == ["train"]
    assert after.find(node("c").id) is before.find(node("c").id)
    assert (before.totals.gpus, before.totals.gpus_used) == (24, 0)


def test_a_faulty_change_makes_the_provider_partial_until_that_row_is_mended(folders):
    provider = Reporting("prod", node("a"), node("b"))
    with started(fleet_over(folders, provider)) as fleet:
        provider.reports.put(Changes(updated=[node("a", room="plenty")]))
        provider.reports.put(Changes(updated=[node("c")]))
        wait_for(lambda: fleet.snapshot().find(node("c").id))
        assert [it.name for it in once_it_is("partial", fleet, "prod").nodes] == ["b", "c"]
        provider.reports.put(Changes(updated=[node("a")]))
        assert len(once_it_is("ok", fleet, "prod").nodes) == 3


def test_a_listing_in_between_is_no_base_for_the_changes_of_a_watch(folders):
    provider = Reporting("prod", node("a"))
    with started(fleet_over(folders, provider)) as fleet:
        once_it_is("ok", fleet, "prod")
        provider.answers["inventory"] = Inventory(nodes=[node("a"), node("brief")])
        fleet.collect(90)
        provider.reports.put(Changes(updated=[node("b")]))
        wait_for(lambda: [it.name for it in fleet.snapshot().nodes] == ["a", "b"])


def calls_for_changes(folders, size):
    def machine(number, used):
        host = node(f"n{number}", used=used, free=8 - used, holder=f"j{number}", cost_per_hour=8.0)
        return host, job(f"j{number}", [host], owner=f"user{number % 5}")

    nodes, jobs = zip(*(machine(number, 4) for number in range(size)), strict=True)
    with fleet_over(folders, Polled("prod", inventory=Inventory(nodes=nodes, jobs=jobs))) as fleet:
        assert fleet.collect(90).totals.gpus_used == 4 * size
        source, profile = fleet._collector.sources["prod"], cProfile.Profile()
        for number in range(21):
            changes = Changes(updated=machine(number, 5))
            if number:  # The first builds the indexes.
                profile.enable()
            source.record(changes, system_clock(), source.listing)
            used = fleet.snapshot().totals.gpus_used
            profile.disable()
    assert used == 4 * size + 21
    return pstats.Stats(profile).total_calls


def test_work_per_change_does_not_grow_with_the_fleet(folders):
    assert calls_for_changes(folders, 2000) < 1.05 * calls_for_changes(folders, 50)


class SlowRules:
    def __init__(self):
        self.asked, self.may_answer = threading.Event(), threading.Event()

    def objection(self, node):
        self.asked.set()
        self.may_answer.wait()
        return "taint slow"

    def supply(self, node):
        return Supply(total=8, free=8)

    def units_held(self, replica):
        return 0


@pytest.fixture
def rules():
    slow = SlowRules()
    yield slow
    slow.may_answer.set()


def with_a_waiting_job(name, demand):
    waits = job("waits", provider=name, status="queued", demand=demand, created_at=ago(hours=1))
    return Polled(name, inventory=Inventory(nodes=[node("n", provider=name)], jobs=[waits]))


def reasons(snapshot):
    return {problem.provider: problem.summary for problem in snapshot.problems}


def test_slow_constraints_delay_only_their_own_provider(folders, rules):
    slow = with_a_waiting_job("slow", Demand(gpus=1, constraints=rules))
    quick = with_a_waiting_job("quick", Demand(gpus=16))
    with started(fleet_over(folders, slow, quick)) as fleet:
        wait_for(lambda: fleet.snapshot() and rules.asked.is_set())
        wait_for(lambda: "needs 16" in reasons(fleet.snapshot()).get("quick", ""))
        quick.answers["inventory"] = Inventory(nodes=[node("new", provider="quick")])
        wait_for(lambda: fleet.snapshot().find("quick/node/new"))
        assert "taint" not in reasons(fleet.snapshot())["slow"]
        rules.may_answer.set()
        wait_for(lambda: "taint slow" in reasons(fleet.snapshot())["slow"])


def test_a_single_run_does_not_wait_for_constraints_that_hang(folders, rules, monkeypatch):
    monkeypatch.setattr("gpufleet.fleet.collect.collector.ONCE_EXPLAIN_SECONDS", 0.1)
    with fleet_over(folders, with_a_waiting_job("slow", Demand(gpus=1, constraints=rules))) as fleet:
        assert reasons(fleet.collect(90)) == {"slow": "waits to be scheduled"}
