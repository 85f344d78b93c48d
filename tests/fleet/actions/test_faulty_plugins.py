"""A plugin's slip in an action is that action's failure, and never hides what may be billing."""

import pytest

from gpufleet.errors import ProviderError, Rejected, Uncertain
from gpufleet.fleet.actions.launch import attempt
from gpufleet.model import Inventory, Plan
from gpufleet.sdk.protocols import LogOptions
from gpufleet.tasks.request import Overrides, build_request
from tests.support.renting import soon
from tests.support.rows import job, node, offer
from tests.support.sources import Polled, fleet_over

ACTIONS = frozenset({"terminate", "stop", "shell"})
MACHINE = node("box", provider="cloud", used=8, free=0, rented=True, actions=ACTIONS)
JOB = job("train", [MACHINE], "cloud", actions=frozenset({"logs"}))


def answering(method):
    return lambda self, *arguments: self._answer(method, *arguments)


class Cloud(Polled):
    queues = False
    plan, submit, logs, shell = map(answering, ("plan", "submit", "logs", "shell"))
    teardown_notes, terminate = map(answering, ("teardown_notes", "terminate"))
    stop_notes, start_price, stop, start = map(answering, ("stop_notes", "start_price", "stop", "start"))


@pytest.fixture
def cloud():
    return Cloud(
        "cloud",
        inventory=Inventory(nodes=[MACHINE], jobs=[JOB]),
        offers=[offer("H100-SXM", 3.0)],
        plan=lambda task, offer, launch_id: Plan(task=task, offer=offer, launch_id=launch_id, request={}),
    )


@pytest.fixture
def fleet(folders, cloud):
    with fleet_over(folders, cloud) as fleet:
        fleet.collect(120)
        yield fleet


def quiet(step, fraction=None):
    pass


def placed(fleet):
    request = build_request(None, Overrides(gpus="H100"))
    fleet.launcher.fetch_quotes(request, soon())
    return fleet.launcher.place(request, fleet.snapshot())


@pytest.mark.parametrize("answer", [None, SystemExit(0)])
def test_a_plan_that_breaks_rules_its_provider_out(fleet, cloud, answer):
    cloud.answers["plan"] = answer
    with pytest.raises(ProviderError, match=r"failed to plan|plan\(\) gave NoneType"):
        fleet.launcher.preview(placed(fleet))


def test_a_submit_that_does_not_say_what_it_made_has_an_unknown_outcome(fleet, cloud, monkeypatch):
    monkeypatch.setattr(attempt, "SEARCH_SECONDS", 0.01)
    cloud.answers["submit"] = None
    with pytest.raises(Uncertain, match="may exist and be billing"):
        fleet.launcher.launch(placed(fleet), quiet, soon())


def test_a_teardown_that_gives_no_notes_is_still_followed_to_its_end(fleet, cloud):
    cloud.answers["terminate"] = lambda *_: cloud.answers.update(inventory=Inventory())
    assert [one.state for one in fleet.actions.perform("terminate", [MACHINE], quiet, soon())] == ["gone"]


@pytest.mark.parametrize("fault", [KeyError("oops"), SystemExit("oops")])
@pytest.mark.parametrize(
    ("method", "act"),
    [
        ("teardown_notes", lambda fleet: fleet.actions.confirm("terminate", [MACHINE], soon())),
        ("stop_notes", lambda fleet: fleet.actions.confirm("stop", [MACHINE], soon())),
        ("shell", lambda fleet: fleet.actions.shell(MACHINE)),
    ],
)
def test_a_crash_is_blamed_on_its_provider(fleet, cloud, method, act, fault):
    cloud.answers[method] = fault
    with pytest.raises(ProviderError, match=r"made-up provider failed: .*oops"):
        act(fleet)


def test_a_refusal_keeps_its_own_words(fleet, cloud):
    cloud.answers["shell"] = Rejected("No key")
    with pytest.raises(Rejected, match=r"^No key$"):
        fleet.actions.shell(MACHINE)


@pytest.mark.parametrize("answer", [SystemExit(1), ["text, not bytes"]])
def test_a_log_that_breaks_ends_with_an_error(fleet, cloud, answer):
    cloud.answers["logs"] = answer
    (chunk,) = fleet.logs.stream(JOB, LogOptions(), soon())
    assert chunk.error
