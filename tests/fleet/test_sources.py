import threading
from datetime import datetime, timedelta

import pytest
from msgspec.structs import replace

from gpufleet.errors import Cancelled, ProviderError
from gpufleet.fleet import fleet as fleet_module
from gpufleet.fleet.collect import collector, polling, source
from gpufleet.model import Changes, Demand, Gpu, Inventory, Replica, Room, Slice, Volume
from tests.support.rows import job, node, offer
from tests.support.sources import JumpingClock, Polled, Watched, fleet_over, hang, once_it_is, started
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(polling, "LONGEST_BACKOFF_SECONDS", 0.05)
    monkeypatch.setattr(collector, "SILENCE_TICK_SECONDS", 0.02)


def bad_node(**fields):
    return Inventory(nodes=[node("n", provider="bad", **fields)])


def bad_job(**fields):
    return Inventory(jobs=[job("j", provider="bad", **fields)])


def names(snapshot):
    return [row.name for row in snapshot.nodes]


VOLUME = Volume(provider="bad", key="v", name="v", attached=False)
FAULTS = {
    "says why": (ProviderError("No key", "Set one."), "No key. Set one."),
    "raises": (KeyError("gpus"), "KeyError: 'gpus'"),
    "exits": (SystemExit(3), "SystemExit: 3"),
    "claims to be cancelled": (Cancelled(), "Cancelled"),
    "returns nothing": (None, "NoneType, not an Inventory"),
    "lists no list": (Inventory(nodes=iter([])), "a list of Node"),
    "lists a pool in words": (Inventory(pools=["gpu"]), "`pools[0]` in Inventory"),
    "begins with changes": (Changes(), "Changes before any Inventory"),
}
BAD_ROWS = {
    "dicts": (Inventory(jobs=[{"name": "j"}]), "dict in place of Job"),
    "another's": (Inventory(nodes=[node("n", provider="good")]), "provider='bad'"),
    "a price in text": (bad_node(cost_per_hour="2.10"), "`cost_per_hour` in Node n"),
    "a count in place of cards": (bad_node(cards=8), "`cards` in Node n"),
    "None for no actions": (bad_node(actions=None), "`actions`"),
    "an invented state": (bad_node(cards=(Gpu(index=0, state="busy"),)), "`cards[0].state`"),
    "no time zone": (bad_node(created_at=datetime.fromisoformat("2026-01-01")), "with a timezone"),
    "a time in text": (bad_node(created_at="2026-01-01T00:00:00Z"), "`created_at`"),
    "a whole dict as room": (bad_node(room={"cpus": 4, "memory_gib": 1, "replicas": 1}), "`room`"),
    "a dict as room": (bad_node(room={"cpus": 4}), "`room`"),
    "room in text": (bad_node(room=Room(cpus="4")), "`room.cpus`"),
    "slices in text": (bad_node(slices=(Slice(name="1g", total="7", used=0),)), "`slices[0].total`"),
    "a list as labels": (bad_node(labels=["a"]), "`labels`"),
    "a key that is no text": (Inventory(nodes=[replace(node("n", provider="bad"), key=None)]), "`key`"),
    "a volume's size in text": (Inventory(volumes=[replace(VOLUME, size_gb="9")]), "`size_gb` in Volume v"),
    "a volume twice": (Inventory(volumes=[VOLUME, VOLUME]), "two Volume records with the key v"),
    "a count in text": (bad_job(gpus="8"), "`gpus` in Job j"),
    "a demand in text": (bad_job(demand=Demand(gpus="8")), "`demand.gpus`"),
    "half a rank": (bad_job(replicas=(Replica(name="r", rank=0.5),)), "`replicas[0].rank`"),
}


@pytest.mark.parametrize(("answer", "message"), BAD_ROWS.values(), ids=BAD_ROWS)
def test_a_faulty_row_is_left_out_and_makes_its_provider_partial(folders, answer, message):
    answer = replace(answer, nodes=[*answer.nodes, node("fine", provider="bad")])
    with fleet_over(folders, Polled("bad", inventory=answer), Polled("good")) as fleet:
        snapshot = fleet.collect(90, offers=True, load=True)
    assert [it.status for it in snapshot.providers] == ["partial", "ok"]
    assert message in snapshot.provider("bad").error
    assert (names(snapshot), list(snapshot.jobs)) == (["fine", "good-1"], [])


def test_two_nodes_with_one_key_count_once(folders):
    twins = [node("n", provider="bad"), node("n", provider="bad")]
    with fleet_over(folders, Polled("bad", *twins)) as fleet:
        snapshot = fleet.collect(90)
    assert (snapshot.totals.gpus, snapshot.provider("bad").status) == (8, "partial")
    assert "two Node records with the key n" in snapshot.provider("bad").error


def test_lists_pass_for_tuples_and_any_real_number_for_another(folders):
    class Float64(float):
        pass

    loose = node(
        "n",
        provider="bad",
        cards=[Gpu(index=0, state="free")],
        actions=["logs"],
        room=Room(cpus=Float64(1), replicas=2.0),
    )
    with fleet_over(folders, Polled("bad", loose)) as fleet:
        assert fleet.collect(90).provider("bad").status == "ok"


@pytest.mark.parametrize(("answer", "message"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_plugin_fails_alone_when_asked_once(folders, answer, message):
    with fleet_over(folders, Polled("bad", inventory=answer), Polled("good")) as fleet:
        snapshot = fleet.collect(90, offers=True, load=True)
    assert [it.status for it in snapshot.providers] == ["error", "ok"]
    assert message in snapshot.provider("bad").error
    assert names(snapshot) == ["good-1"]


@pytest.mark.parametrize(("answer", "message"), FAULTS.values(), ids=FAULTS)
def test_a_failing_provider_keeps_its_rows_and_their_age_until_it_recovers(folders, answer, message):
    bad = Polled("bad")
    with started(fleet_over(folders, bad)) as fleet:
        once_it_is("ok", fleet, "bad")
        bad.answers["inventory"] = answer
        as_of = once_it_is("stale", fleet, "bad").provider("bad").as_of
        tries = bad.calls.count("inventory")
        wait_for(lambda: bad.calls.count("inventory") > tries + 1)
        snapshot = fleet.snapshot()
        assert (names(snapshot), snapshot.provider("bad").as_of) == (["bad-1"], as_of)
        assert message in snapshot.provider("bad").error

        bad.answers["inventory"] = bad_node()
        snapshot = once_it_is("ok", fleet, "bad")
        assert (names(snapshot), snapshot.provider("bad").error) == (["n"], None)


@pytest.mark.parametrize("method", ["inventory", "offers", "readings"])
@pytest.mark.slow
def test_collecting_ends_though_a_plugin_ignores_its_deadline(folders, method):
    with fleet_over(folders, Polled("bad", **{method: hang}), Polled("good")) as fleet:
        bad, good = fleet.collect(2, offers=True, load=True).providers
    errors = {"inventory": bad.error, "offers": bad.offers_error, "readings": bad.load_error}
    assert "Timed out" in errors.pop(method)
    assert [*errors.values(), good.status] == [None, None, "ok"]


@pytest.mark.parametrize("method", ["offers", "readings"])
def test_calls_that_never_return_do_not_pile_up(folders, monkeypatch, method):
    monkeypatch.setattr(source, "MOST_OPEN_CALLS", 1)
    bad = Polled("bad", **{method: hang})
    with fleet_over(folders, bad) as fleet:
        wait_for(lambda: fleet.collect(0.2, offers=True, load=True) and method in bad.calls)
        fleet.collect(0.2, offers=True, load=True)
    assert bad.calls.count(method) == 1


@pytest.mark.parametrize("kind", [Polled, Watched])
def test_a_hung_plugin_is_marked_and_retried_while_the_others_go_on(folders, kind):
    clock, bad, good = JumpingClock(), kind("bad", inventory=hang), Polled("good")
    with started(fleet_over(folders, bad, good, clock=clock)) as fleet:
        wait_for(lambda: "inventory" in bad.calls)
        assert once_it_is("ok", fleet, "good").provider("bad").status == "loading"
        clock.jump(minutes=11)
        assert "No answer for 11m" in once_it_is("error", fleet, "bad").provider("bad").error
        good.answers["inventory"] = Inventory(nodes=[node("new", provider="good")])
        wait_for(lambda: names(fleet.snapshot()) == ["new"])
        wait_for(lambda: bad.calls.count("inventory") == 2)
        bad.answers["inventory"] = bad_node()
        clock.jump(minutes=11)
        assert "n" in names(once_it_is("ok", fleet, "bad"))


def test_a_plugin_that_always_hangs_is_said_to_and_asked_again_once_a_call_returns(folders):
    clock, release = JumpingClock(), threading.Event()
    bad = Polled("bad", inventory=lambda _: release.wait() and bad_node())
    with started(fleet_over(folders, bad, clock=clock)) as fleet:
        for calls in range(1, polling.MOST_HUNG_CALLS + 1):
            wait_for(lambda calls=calls: bad.calls.count("inventory") == calls)
            clock.jump(minutes=11)
        wait_for(lambda: "Its plugin hangs" in fleet.snapshot().provider("bad").error)
        assert bad.calls.count("inventory") == polling.MOST_HUNG_CALLS
        release.set()
        once_it_is("ok", fleet, "bad")


@pytest.mark.slow
def test_a_thread_that_crashes_is_reported_and_restarted(folders, monkeypatch):
    notices, provider, pause = [], Polled("prod"), polling.Poller._poll_rows
    crashes = [ZeroDivisionError("oops")]

    def crash_once(poller):
        if crashes:
            raise crashes.pop()
        return pause(poller)

    monkeypatch.setattr(polling.Poller, "_poll_rows", crash_once)
    with fleet_over(folders, provider) as fleet:
        fleet.on_notice = notices.append
        once_it_is("ok", started(fleet), "prod")
    (notice,) = notices
    assert "the rows of prod crashed, and is being restarted: ZeroDivisionError: oops" in notice.message


@pytest.mark.parametrize("kind", [Polled, Watched])
def test_after_a_sleep_the_rows_are_stale_until_they_are_listed_anew(folders, kind):
    clock, provider, network = JumpingClock(), kind("prod"), threading.Event()
    provider.refresh_seconds = 600 if kind is Polled else 0.05
    with started(fleet_over(folders, provider, clock=clock)) as fleet:
        once_it_is("ok", fleet, "prod")
        provider.answers["inventory"] = lambda _: network.wait() and Inventory(nodes=[node("new")])
        clock.jump(hours=1)
        snapshot = once_it_is("stale", fleet, "prod")
        assert snapshot.taken_at - snapshot.provider("prod").as_of >= timedelta(hours=1)
        assert names(snapshot) == ["prod-1"]
        network.set()
        assert names(once_it_is("ok", fleet, "prod")) == ["new"]


@pytest.mark.parametrize("answer", [None, ["H100"], [offer("H100", "2.10")], RuntimeError("down")])
def test_bad_prices_leave_the_rows_and_the_last_prices(folders, answer):
    cloud = Polled("cloud", offers=[offer("L4", 0.5)])
    with fleet_over(folders, cloud) as fleet:
        fleet.collect(90, offers=True)
        cloud.answers["offers"] = answer
        snapshot = fleet.collect(90, offers=True)
    assert [(it.gpu_model, it.source) for it in snapshot.offers if not it.owned] == [("L4", "cache")]
    assert snapshot.provider("cloud").status == "ok"
    assert snapshot.provider("cloud").offers_error


def test_closing_ends_though_a_plugin_does_not(folders, monkeypatch):
    monkeypatch.setattr(fleet_module, "CLOSE_SECONDS", 0.1)
    good = Polled("good", close=None)
    with fleet_over(folders, Polled("bad", close=hang), good) as fleet:
        fleet.collect(90)
    wait_for(lambda: "close" in good.calls)
