"""Reads a job's log on a thread of its own, and keeps the newest lines for the screen."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from gpufleet.deadline import Deadline
from gpufleet.errors import explain
from gpufleet.fleet.actions import LogChunk
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Target
from gpufleet.sdk.protocols import LogOptions
from gpufleet.threads import spawn
from gpufleet.views.logs import LogDecoder, LogLine

KEPT_LINES = 50_000
KEPT_WEIGHT = 8_000_000  # about bytes
_WEIGHT_OF_A_PEN = 64
FIRST_LINES = 2000
FEWEST_PER_REPLICA = 50


class LogRow(NamedTuple):
    rank: int
    line: LogLine

    @property
    def weight(self) -> int:
        return len(self.line.text) + _WEIGHT_OF_A_PEN * len(self.line.pens)


class LogBuffer:
    """Rows keep their numbers as older ones are dropped. Lines still being drawn come last."""

    def __init__(self) -> None:
        self.version = 0
        self._lock = threading.Lock()
        self._rows: deque[LogRow] = deque()
        self._dropped = 0
        self._weight = 0
        self._decoders: dict[str, LogDecoder] = {}
        self._pending: dict[str, LogRow] = {}

    def add(self, chunk: LogChunk) -> None:
        name, rank = chunk.replica.name, chunk.replica.rank
        decoder = self._decoders.setdefault(name, LogDecoder())
        lines = decoder.feed(chunk.data) + (decoder.finish() if chunk.ended else [])
        rows, pending = [LogRow(rank, line) for line in lines], decoder.pending
        with self._lock:
            self._append(rows)
            if pending:
                self._pending[name] = LogRow(rank, pending)
            else:
                self._pending.pop(name, None)
            self.version += 1

    def numbers(self) -> range:
        with self._lock:
            return range(self._dropped, self._dropped + len(self._rows) + len(self._pending))

    def row(self, number: int) -> LogRow | None:
        with self._lock:
            index = number - self._dropped
            if 0 <= index < len(self._rows):
                return self._rows[index]
            pending = islice(self._pending.values(), max(0, index - len(self._rows)), None)
            return next(pending, None) if index >= 0 else None

    def rows(self) -> tuple[int, list[LogRow]]:
        """The first row's number, and every row."""
        with self._lock:
            return self._dropped, [*self._rows, *self._pending.values()]

    def _append(self, rows: Iterable[LogRow]) -> None:
        for row in rows:
            self._rows.append(row)
            self._weight += row.weight
        while len(self._rows) > KEPT_LINES or self._weight > KEPT_WEIGHT:
            self._weight -= self._rows.popleft().weight
            self._dropped += 1


@dataclass(frozen=True)
class LogScope:
    rank: int | None = None  # None: all
    container: str | None = None
    previous: bool = False
    from_start: bool = False


class LogReader:
    def __init__(self, fleet: Fleet, target: Target, scope: LogScope, job: Job | None) -> None:
        self.buffer = LogBuffer()
        self.scope = scope
        self.job = job  # as last listed; a machine's is known once it has written something
        self.error = ""
        self.ended = False
        self._deadline = Deadline()
        spawn(lambda: self._read(fleet, target), "log-view")

    def stop(self) -> None:
        self._deadline.cancel()

    def _options(self) -> LogOptions:
        scope = self.scope
        replicas = len(self.job.replicas) if self.job and scope.rank is None else 1
        return LogOptions(
            follow=not scope.previous,
            tail=None if scope.from_start else max(FEWEST_PER_REPLICA, FIRST_LINES // max(1, replicas)),
            previous=scope.previous,
            container=scope.container,
        )

    def _read(self, fleet: Fleet, target: Target) -> None:
        try:
            with fleet.running.on_cancel(self.stop):
                for chunk in fleet.logs.stream(target, self._options(), self._deadline, self.scope.rank):
                    self.job = chunk.job
                    self.error = chunk.error or self.error
                    self.buffer.add(chunk)
        except Exception as error:
            self.error = explain(error)
        self.ended = True
