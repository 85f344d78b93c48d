from datetime import timedelta

import pytest

from gpufleet.model import Details, Event, Fact
from gpufleet.views.cells import text_of, width_of
from gpufleet.views.context import ViewContext
from gpufleet.views.details import target_details
from tests.support.rows import NOW, history, job, node, problem, snapshot


def details(target, fleet, fetched="", width=76):
    lines = target_details(target, fetched, ViewContext(fleet), width, 20)
    assert max(map(width_of, lines)) <= width
    return "\n".join(map(text_of, lines))


def test_only_the_slow_rank_is_called_a_straggler():
    hosts = [
        node(f"n{n}", used=8, free=0, holder="big", load=load) for n, load in enumerate([92, 88, 40, 90])
    ]
    big = job("big", hosts)
    (line,) = [it for it in details(big, snapshot(hosts, [big])).splitlines() if "straggler" in it]
    assert "big-2" in line


def test_a_waiting_job_lists_the_reason_for_each_node():
    waiting = job("sft", status="queued")
    why = problem(waiting, "pending", details=("n1: 5 of 8 free", "n2: taint team=vision"))
    text = details(waiting, snapshot(jobs=[waiting], problems=[why]))
    assert "n1: 5 of 8 free" in text
    assert "n2: taint team=vision" in text


def test_a_reason_that_its_problem_gives_is_not_repeated_among_the_facts():
    waiting = job("sft", status="queued", reason="no room anywhere")
    why = problem(waiting, "pending", details=("The scheduler says: no room anywhere",))
    assert details(waiting, snapshot(jobs=[waiting], problems=[why])).count("no room anywhere") == 1
    assert "no room anywhere" in details(waiting, snapshot(jobs=[waiting]))


@pytest.mark.parametrize("width", [40, 76, 156])
def test_long_text_is_wrapped_and_never_cut(width):
    words = [f"word{n}" for n in range(200)]
    long = job("j", reason="\n".join(words))
    event = Event(at=NOW, reason="BackOff", message=" ".join(words), warning=True, count=3)
    text = details(
        long, snapshot(jobs=[long]), Details(events=[event], facts=[Fact(label="Taint", value="x")]), width
    )
    assert [text.split().count(word) for word in words] == [2] * len(words)
    assert "(×3)" in text


def test_charts_appear_only_with_readings():
    host = node("n", used=1, free=0)
    assert "Memory" not in details(host, snapshot([host]))
    text = details(host, snapshot([host], history={(host.id, 0): history([20, 40, 90])}))
    assert text.count("mean 50%  peak 90%") == 2


def test_a_jobs_chart_leaves_out_what_its_cards_did_before_it():
    host = node("n", used=1, free=0, holder="new")
    new = job("new", [host], started_at=NOW - timedelta(seconds=60))
    text = details(new, snapshot([host], [new], history={(host.id, 0): history([0, 0, 0, 80, 90])}))
    assert "mean 85%  peak 90%" in text


def test_a_waiting_job_has_its_queue_and_the_schedulers_estimate():
    waiting = job("sft", status="queued", queue="research", starts_at=NOW + timedelta(hours=3))
    text = " ".join(details(waiting, snapshot(jobs=[waiting])).split())
    assert "Queue research" in text
    assert "Starts in 3h (estimate)" in text


def test_the_sources_own_status_is_marked_as_such_where_it_differs():
    waiting, running = job("a", status="queued", raw_status="Running"), job("b", raw_status="Running")
    state = snapshot(jobs=[waiting, running])
    assert "queued (reported as Running)" in details(waiting, state)
    assert "reported as" not in details(running, state)
