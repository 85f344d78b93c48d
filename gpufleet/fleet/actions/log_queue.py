"""Carries what a job's replicas write from their threads to one reader."""

import threading
import time
from collections.abc import Iterator
from itertools import groupby

import msgspec

from gpufleet.deadline import Deadline
from gpufleet.model import Job, Replica

HELD_BYTES = 256 * 1024  # A slow reader holds the providers back, instead of filling memory.
POLL_SECONDS = 0.25
GATHER_SECONDS = (
    0.02  # A kubelet sends each line alone, and waking a thread for each costs more than the line.
)
_BYTES_OF_A_CHUNK = 100


class LogChunk(msgspec.Struct, frozen=True):
    job: Job  # as last listed
    replica: Replica
    data: bytes = b""
    ended: bool = False  # this replica has no more
    error: str | None = None  # why, if it failed


class _Pause:
    """Log threads compete with the screen for the interpreter, so they wait while a key is answered."""

    until = 0.0

    def begin(self, seconds: float) -> None:
        self.until = time.monotonic() + seconds

    def sit_out(self) -> None:
        if (left := self.until - time.monotonic()) > 0:
            time.sleep(left)


PAUSE = _Pause()


class LogQueue:
    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._changed = threading.Condition()
        self._chunks: list[LogChunk] = []
        self._bytes = 0

    def put(self, chunk: LogChunk) -> bool:
        """False once nobody is reading."""
        PAUSE.sit_out()
        with self._changed:
            while self._bytes >= HELD_BYTES and not self._deadline.ended:
                self._changed.wait(POLL_SECONDS)
            self._chunks.append(chunk)
            self._bytes += len(chunk.data) + _BYTES_OF_A_CHUNK
            if len(self._chunks) == 1 or self._bytes >= HELD_BYTES:
                self._changed.notify_all()
        return not self._deadline.ended

    def take(self) -> Iterator[LogChunk]:
        """All that has come, with each run of one replica's data joined. It waits a moment at most."""
        with self._changed:
            if self._changed.wait_for(lambda: self._chunks, POLL_SECONDS):
                self._changed.wait_for(lambda: self._bytes >= HELD_BYTES, GATHER_SECONDS)
            chunks, self._chunks, self._bytes = self._chunks, [], 0
            self._changed.notify_all()
        for _, alike in groupby(chunks, key=lambda chunk: (chunk.replica.name, chunk.ended)):
            run = list(alike)
            PAUSE.sit_out()
            yield msgspec.structs.replace(run[-1], data=b"".join([chunk.data for chunk in run]))
