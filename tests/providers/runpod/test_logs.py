import math
import shlex

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError
from gpufleet.providers.runpod import logs
from gpufleet.sdk.protocols import LogOptions
from tests.fakes.server import Reply
from tests.support.renting import job_once, launch, log_of, only_node, soon


@pytest.fixture
def machine(runpod):
    machine = runpod.add_machine("theirs")
    runpod.write_log(machine, "first")
    return machine


def follow(provider, deadline=None):
    (job,) = provider.inventory(soon()).jobs
    return provider.logs(job, job.replicas[0], LogOptions(follow=True), deadline or soon())


def test_following_waits_for_the_start_streams_and_ends_with_the_command(runpod, provider, tmp_path):
    runpod.boots, go = False, tmp_path / "go"
    launch(
        provider, run=f"echo one; until [ -e {shlex.quote(str(go))} ]; do sleep 0.05; done; echo; echo two"
    )
    runpod.fail("logs", 409, times=logs.MOST_FAILURES_IN_A_ROW + 2)
    runpod.fail("logs", hook=lambda call: runpod.boot(runpod.created[0]))
    lines = follow(provider)
    assert next(lines) == b"one\n"
    go.touch()
    assert list(lines) == [b"\n", b"two\n"]


def test_a_finished_log_is_given_whole_or_by_its_tail(provider):
    launch(provider, run="seq 6000")
    job = job_once(provider, "succeeded")
    assert log_of(provider, job).split() == [str(number) for number in range(1, 6001)]
    assert log_of(provider, job, tail=2) == "5999\n6000\n"
    assert log_of(provider, job, tail=0, follow=True) == ""
    assert len(log_of(provider, job, tail=5500).split()) == 5500


def test_a_stream_that_keeps_breaking_is_resumed_with_no_line_lost_or_repeated(runpod, provider, machine):
    runpod.lines_per_stream = 1
    runpod.write_log(machine, "same", "same", "same time")
    runpod.write_log(machine, "last")
    for fault in (None, 503, None, "drop", 429):
        runpod.fail("logs", fault)
    lines = follow(provider)
    assert [next(lines) for _ in range(5)] == [b"first\n", b"same\n", b"same\n", b"same time\n", b"last\n"]
    provider.terminate(only_node(provider), soon())
    assert list(lines) == []


@pytest.mark.parametrize("tail", [0, 1])
def test_lines_written_between_two_streams_are_kept_though_none_came_before(runpod, provider, tail):
    machine = runpod.add_machine("quiet")
    (job,) = provider.inventory(soon()).jobs
    runpod.fail("logs", Reply(200, b"", {"Content-Type": "text/event-stream"}))
    runpod.fail("logs", hook=lambda call: runpod.write_log(machine, "one", "two"))
    runpod.fail("logs", 404)
    runpod.lines_per_stream = 2
    lines = provider.logs(job, job.replicas[0], LogOptions(follow=True, tail=tail), Deadline(10))
    assert list(lines) == [b"one\n", b"two\n"]


def test_following_ends_when_the_pod_is_stopped(provider, machine, monkeypatch):
    monkeypatch.setattr(logs, "RECHECK_SECONDS", 0.1)
    monkeypatch.setattr(logs, "END_SECONDS", 0.1)
    lines = follow(provider)
    assert next(lines) == b"first\n"
    machine.status = "EXITED"
    assert list(lines) == []


def test_following_can_be_cancelled(provider, machine):
    deadline = Deadline()
    lines = follow(provider, deadline)
    next(lines)
    deadline.cancel()
    with pytest.raises(Cancelled):
        next(lines)


@pytest.mark.parametrize("fault", [401, 500, Reply(200, {"not": "a stream"})])
def test_following_gives_up_on_a_lasting_failure(runpod, provider, machine, fault):
    runpod.fail("logs", fault, times=math.inf)
    with pytest.raises(ProviderError):
        list(follow(provider))


@pytest.mark.slow
def test_a_log_that_is_not_followed_ends_although_the_stream_stays_open(provider, machine):
    assert log_of(provider, job_once(provider, "running"), container="system") == "pulling the image\n"


def test_data_that_is_not_json_is_shown_and_anothers_end_mark_is_only_text(runpod, provider, machine):
    stream = b'data: plain [red]\n\ndata: {"line": "gpufleet-exit-0123456789ab=0"}\n\ndata: 42\n\n'
    runpod.fail("logs", Reply(200, stream, {"Content-Type": "text/event-stream"}))
    assert (
        log_of(provider, job_once(provider, "running")) == "plain [red]\ngpufleet-exit-0123456789ab=0\n42\n"
    )


def test_there_is_no_previous_log(provider, machine):
    with pytest.raises(ProviderError, match="previous"):
        log_of(provider, job_once(provider, "running"), previous=True)
