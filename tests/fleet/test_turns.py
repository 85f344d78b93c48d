"""Finding idle machines on accounts with more of them than the rate limit can keep up with."""

import math
import re
from types import SimpleNamespace

import pytest

from gpufleet.fleet.clock import system_clock
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.model import Inventory
from gpufleet.providers.runpod.api import RUNPOD
from gpufleet.sdk.ssh import background
from tests.support.command import write_config
from tests.support.requirements import REPOSITORY
from tests.support.rows import node
from tests.support.sources import Polled, fleet_over
from tests.support.spending import LAUNCH, configure, said_of

SLOW = 0.0001  # requests a second, so that no test waits for a turn


@pytest.fixture
def account(runpod, home, clock, monkeypatch):
    """RunPod, whose budget refills at the default pace as the test's clock skips ahead."""

    def monotonic():
        return round((clock() - system_clock()).total_seconds()) * RUNPOD.requests_per_second / SLOW

    monkeypatch.setattr("gpufleet.sdk.http.rate_limit.time", SimpleNamespace(monotonic=monotonic))
    monkeypatch.setattr("gpufleet.sdk.http.budget.time", SimpleNamespace(monotonic=monotonic))
    write_config(home, {"runpod": runpod.settings | {"requests_per_second": SLOW}})
    return runpod


def add_pod(cloud, name, load, **overrides):
    pod = cloud.add_machine(name, gpus=1, runtime={"gpus": [{"util": load}]}, **overrides)
    pod.created_at = pod.created_at.replace(year=2020)


def once(clock):
    with open_fleet(Options(), clock) as fleet:
        return fleet.collect(120, load=True)


def from_cron(clock, every, minutes):
    for _ in range(minutes // every):
        once(clock)
        clock.skip(minutes=every)
    return once(clock)


def names(snapshot, kind):
    return sorted(problem.name for problem in snapshot.problems if problem.kind == kind)


@pytest.mark.slow
def test_single_runs_take_turns_and_find_the_last_five_of_20_pods_idle(account, clock):
    for number in range(20):
        add_pod(account, f"m{number:02}", 0 if number >= 15 else 90)
    assert "cannot be judged on 10 machines ($43.90/h)" in said_of(once(clock), "unmeasured")
    clock.skip(minutes=4)
    shown = from_cron(clock, every=4, minutes=80)
    assert names(shown, "idle") == ["m15", "m16", "m17", "m18", "m19"]
    assert said_of(shown, "idle").count("That rests on sparse readings") == 5
    assert not names(shown, "unmeasured")


@pytest.mark.parametrize("page", ["scripting.md", "problems.md"])
def test_the_cron_lines_in_the_docs_find_an_idle_machine(account, clock, page):
    text = (REPOSITORY / "docs" / page).read_text()
    every = min(map(int, re.findall(r"(?m)^\*/(\d+) \* \* \* \* \S+ --once", text)))
    add_pod(account, "forgotten", 0)
    assert names(from_cron(clock, every, minutes=80), "idle") == ["forgotten"]


def test_readings_that_come_too_seldom_are_a_problem_and_not_silence(account, clock):
    add_pod(account, "forgotten", 0)
    add_pod(account, "busy", 90)
    shown = from_cron(clock, every=30, minutes=90)
    assert "on forgotten ($4.39/h). Load is low, but read too seldom" in said_of(shown, "unmeasured")
    assert not names(shown, "idle")


@pytest.mark.slow
def test_pods_that_give_no_reading_do_not_take_every_turn(account, clock):
    for number in range(12):
        add_pod(account, f"mute{number}", None, cost=9)
    add_pod(account, "forgotten", 0)
    shown = from_cron(clock, every=4, minutes=84)
    assert names(shown, "idle") == ["forgotten"]
    assert "on 12 machines ($108.00/h). No reading comes" in said_of(shown, "unmeasured")


@pytest.mark.slow
@pytest.mark.parametrize("prices", ["distinct", "equal"])
def test_of_500_idle_pods_the_costliest_are_judged_and_the_rest_are_unmeasured(account, clock, prices):
    for number in range(500):
        add_pod(account, f"m{number:03}", 0, cost=1 + number / 100 if prices == "distinct" else 1)
    with open_fleet(Options(), clock) as fleet:
        for _ in range(90):
            shown = fleet.collect(120, load=True)
            clock.skip(minutes=1)
    idle, (unmeasured,) = names(shown, "idle"), (it for it in shown.problems if it.kind == "unmeasured")
    assert len(idle) > 100
    assert said_of(shown, "idle").count("sparse readings") == len(idle)
    assert len(idle) + int(unmeasured.summary.split()[0]) >= 490
    assert "leaves too few turns" in unmeasured.message
    if prices == "distinct":
        assert idle[-100:] == [f"m{number}" for number in range(400, 500)]


def test_a_source_of_load_that_fails_is_a_problem_for_check(pods, run):
    pods.add_machine("box", gpus=1)
    assert run("--check").out == ""
    pods.add_machine("new")
    pods.fail("get_machine", 403, times=math.inf)
    assert "cannot be judged on new" in run("--check", expect=4).out


@pytest.mark.parametrize("used", [2, 0])
def test_so_it_is_on_owned_nodes(folders, used):
    source = Polled("prod", inventory=Inventory(nodes=[node("n", used=used)]), readings=OSError("refused"))
    with fleet_over(folders, source) as fleet:
        assert [problem.kind for problem in fleet.collect(120, load=True).problems] == ["unmeasured"]


def test_vms_are_read_a_few_at_a_time_and_one_that_cannot_be_is_named(
    lambda_cloud, hosts, home, run, clock, brisk, monkeypatch
):
    lambda_cloud.run_on(hosts.start_vm("192.0.2.7", gpus=8))
    configure(home, lambda_cloud)
    run(*LAUNCH)
    for number in range(6):
        lambda_cloud.add_machine(f"m{number}")
    lambda_cloud.add_machine("theirs", ip="192.0.2.99")  # The lab's SSH config leads it nowhere.
    running, most, probe = [], [], background.probe

    def counted(*arguments):
        running.append(None)
        most.append(len(running))
        try:
            return probe(*arguments)
        finally:
            running.pop()

    monkeypatch.setattr(background, "MOST_PROBES", 3)
    monkeypatch.setattr(background, "probe", counted)
    shown = once(clock)
    assert (max(most), sum(node.load is not None for node in shown.nodes)) == (3, 7)
    assert "on theirs ($36.72/h). No reading comes" in said_of(shown, "unmeasured")
