from types import SimpleNamespace

from gpufleet.deadline import Deadline
from gpufleet.fleet.actions import log_queue
from gpufleet.fleet.actions.log_queue import HELD_BYTES, LogChunk, LogQueue
from gpufleet.model import Replica
from gpufleet.threads import begin
from tests.support.rows import job

JOB, ONE, OTHER = job("train"), Replica(name="one"), Replica(name="other")


def test_runs_of_one_replica_are_joined_and_its_end_stays_apart():
    queue = LogQueue(Deadline())
    for replica, data in ((ONE, b"a"), (ONE, b"b"), (OTHER, b"x"), (ONE, b"c")):
        queue.put(LogChunk(JOB, replica, data))
    queue.put(LogChunk(JOB, ONE, ended=True, error="lost"))
    assert [(it.replica.name, it.data, it.error) for it in queue.take()] == [
        ("one", b"ab", None),
        ("other", b"x", None),
        ("one", b"c", None),
        ("one", b"", "lost"),
    ]


def test_a_full_queue_holds_its_writer_back_until_it_is_read_or_given_up():
    queue = LogQueue(deadline := Deadline())
    flood = LogChunk(JOB, ONE, bytes(HELD_BYTES))
    writes = begin(lambda: [queue.put(flood) for _ in range(5)])
    taken = []
    while len(taken) < 2:
        taken += [len(chunk.data) for chunk in queue.take()]
    deadline.cancel()
    assert taken == [HELD_BYTES, HELD_BYTES]
    assert writes.result(60)[-1] is False


def test_writers_and_the_reader_sit_out_what_is_left_of_a_pause(monkeypatch):
    now, slept, queue = [100.0], [], LogQueue(Deadline())
    monkeypatch.setattr(log_queue, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=slept.append))
    monkeypatch.setattr(log_queue.PAUSE, "until", 0.0)
    log_queue.PAUSE.begin(4)
    queue.put(LogChunk(JOB, ONE, b"a"))
    now[0] += 3
    assert [it.data for it in queue.take()] == [b"a"]
    now[0] += 3
    queue.put(LogChunk(JOB, ONE, b"b"))
    assert slept == [4, 1]
