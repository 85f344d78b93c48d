"""Probing many hosts at once, so that none waits for another."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from gpufleet.providers.ssh.memory import LastSeen, Memory
from gpufleet.sdk import Cancelled, Deadline
from gpufleet.sdk.ssh.probe import HostInfo
from gpufleet.sdk.text import explain
from gpufleet.sdk.threads import spawn

PROBES_AT_ONCE = 16
SHORTEST_TURN_SECONDS = 0.5
RECHECK_SECONDS = 3.0  # how long a survey waits for a host that failed last time
_MARGIN_SECONDS = 0.5
_TICK_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class HostState:
    """A new object after each probe. Times are monotonic."""

    seen: LastSeen | None = None  # its latest answer, perhaps to an earlier run
    error: str | None = None  # of its latest probe, or of one that hung in a recent run
    failures: int = 0  # in a row
    began: float | None = None  # its latest probe; None until one has ended
    ended: float = 0

    @property
    def report(self) -> HostInfo | None:
        """What it has now, if its latest probe was answered."""
        return self.seen.report if self.seen and self.began is not None and not self.error else None

    def answers(self, asked_at: float) -> bool:
        """A report must have been taken since then; silence need only have lasted until then."""
        return self.began is not None and (self.ended if self.error else self.began) >= asked_at


class Turns:
    """Bounds the probes at work. One that takes far longer than usual goes on, but stops counting."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._began: list[float] = []
        self._usual_seconds = SHORTEST_TURN_SECONDS

    @contextmanager
    def take(self, deadline: Deadline) -> Iterator[None]:
        with self._changed:
            while (wait := self._seconds_until_free()) > 0:
                deadline.check()
                self._changed.wait(min(wait, 1))
            self._began.append(began := time.monotonic())
        try:
            yield
            self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 4
        finally:
            with self._changed:
                self._began.remove(began)
                self._changed.notify()

    def _seconds_until_free(self) -> float:
        if len(self._began) < PROBES_AT_ONCE:
            return 0
        turn = max(SHORTEST_TURN_SECONDS, 2 * self._usual_seconds)
        return self._began[-PROBES_AT_ONCE] + turn - time.monotonic()


@dataclass
class _Host:
    state: HostState
    asked_at: float = 0
    busy: bool = False
    started: bool = False  # it has had its turn


class HostPoller:
    """The latest state of each host. No two probes of one host overlap."""

    def __init__(self, probe: Callable[[str, Deadline], HostInfo], memory: Memory) -> None:
        self._probe = probe
        self._memory = memory
        self._lock = threading.Lock()
        self._hosts: dict[str, _Host] = {}
        self._turns = Turns()
        self._life = Deadline()

    def state(self, name: str) -> HostState:
        return self._host(name).state

    def was_asked(self, name: str) -> bool:
        return self._host(name).started

    def is_busy(self, name: str) -> bool:
        return self._host(name).busy

    def ask(self, names: Sequence[str]) -> float:
        """Have these hosts probed afresh, and return the time for `HostState.answers`."""
        asked_at = time.monotonic()
        for name in names:
            host = self._host(name)
            with self._lock:
                host.asked_at, was_busy, host.busy = max(asked_at, host.asked_at), host.busy, True
            if not was_busy:
                spawn(partial(self._work, name, host), f"poll {name}")
        return asked_at

    def wait(self, names: Sequence[str], asked_at: float, deadline: Deadline) -> list[str]:
        """Until all have answered or failed. Returns those that had not when time ran out."""
        while names := [name for name in names if not self.state(name).answers(asked_at)]:
            if deadline.cancelled or self._life.cancelled:
                raise Cancelled
            if deadline.ended:
                break
            deadline.wait(_TICK_SECONDS)
        return list(names)

    def survey(self, names: Sequence[str], deadline: Deadline, *, patient: bool = False) -> set[str]:
        """Probe these hosts, and return those that are newly silent just before the deadline.

        Unless it is `patient`, it soon stops waiting for those that failed last time.
        """
        failing = {name for name in names if self.state(name).error and not patient}
        asked_at = self.ask(names)
        seconds = deadline.remaining(3600)
        with deadline.within(seconds - min(_MARGIN_SECONDS, seconds / 4)) as in_time:
            with in_time.within(RECHECK_SECONDS) as briefly:
                self.wait(list(failing), asked_at, briefly)
            return set(self.wait([name for name in names if name not in failing], asked_at, in_time))

    def close(self) -> None:
        self._life.cancel()

    def _host(self, name: str) -> _Host:
        if name not in self._hosts:
            remembered = HostState(seen=self._memory.recall(name), error=self._memory.recall_hang(name))
            self._hosts.setdefault(name, _Host(remembered))
        return self._hosts[name]

    def _work(self, name: str, host: _Host) -> None:
        while True:
            try:
                state = self._poll(name, host)
            except Cancelled:
                return
            with self._lock:
                host.state = state
                if state.answers(host.asked_at):
                    host.busy = False
                    return

    def _poll(self, name: str, host: _Host) -> HostState:
        began = time.monotonic()
        try:
            with self._turns.take(self._life):
                began, host.started = time.monotonic(), True
                seen = LastSeen(report=self._probe(name, self._life), at=datetime.now(UTC))
        except Cancelled:
            raise
        except Exception as error:  # Whatever one host causes must not end its polling, or cost the others.
            if time.monotonic() - began > RECHECK_SECONDS:
                self._memory.remember_hang(name, explain(error))
            failures = host.state.failures + 1
            return replace(
                host.state, error=explain(error), failures=failures, began=began, ended=time.monotonic()
            )
        self._memory.remember(name, seen)
        return HostState(seen=seen, began=began, ended=time.monotonic())
