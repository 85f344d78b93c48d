"""Reads one part of a job's logs into a buffer, on a thread of its own."""

from dataclasses import dataclass

from gpufleet.deadline import Deadline
from gpufleet.errors import explain
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Target
from gpufleet.sdk.protocols import LogOptions
from gpufleet.threads import spawn
from gpufleet.tui.logs.buffer import LogBuffer

FIRST_LINES = 2000
FEWEST_PER_REPLICA = 50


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
