"""The newest lines of a job's log, filled by one thread and read by another."""

import threading
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from gpufleet.fleet.actions import LogChunk
from gpufleet.views.logs import LogDecoder, LogLine

KEPT_LINES = 50_000
KEPT_WEIGHT = 8_000_000  # about bytes
_WEIGHT_OF_A_PEN = 64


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
            return (
                next(islice(self._pending.values(), index - len(self._rows), None), None)
                if index >= 0
                else None
            )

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
