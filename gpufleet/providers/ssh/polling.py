"""Probing many hosts at once, so that none waits for another, and keeping their last answers on disk."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from gpufleet.sdk import Cancelled, Deadline, write_private_file
from gpufleet.sdk.ssh.probe import HostInfo
from gpufleet.sdk.text import explain
from gpufleet.sdk.threads import spawn

PROBES_AT_ONCE = 16
MIN_SLOT_SECONDS = 0.5
RECHECK_SECONDS = 3.0  # how long a refresh waits for a host that failed last time
_MARGIN_SECONDS = 0.5
_TICK_SECONDS = 0.05
HANG_LASTS_SECONDS = 600

T = TypeVar("T")


class LastSeen(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    at: datetime
    info: HostInfo = msgspec.field(name="report")


class _Hang(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    at: float  # Unix time
    error: str


@dataclass(frozen=True, eq=False)
class HostState:
    """A new object after each probe. Times are monotonic."""

    seen: LastSeen | None = None  # its latest answer, perhaps to an earlier run
    error: str | None = None  # of its latest probe, or of one that hung in a recent run
    failures: int = 0  # in a row
    began: float | None = None  # its latest probe; None until one has ended
    ended: float = 0

    @property
    def info(self) -> HostInfo | None:
        """None unless its latest probe was answered."""
        return self.seen.info if self.seen and self.began is not None and not self.error else None

    def satisfies(self, requested_at: float) -> bool:
        """Whether its probe began after that request, or failed after it."""
        return self.began is not None and (self.ended if self.error else self.began) >= requested_at


class _ProbeLimiter:
    """Limits concurrent probes. One that takes far longer than usual continues, but frees its slot."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._began: list[float] = []
        self._usual_seconds = MIN_SLOT_SECONDS

    @contextmanager
    def slot(self, deadline: Deadline) -> Iterator[None]:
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
        limit = max(MIN_SLOT_SECONDS, 2 * self._usual_seconds)
        return self._began[-PROBES_AT_ONCE] + limit - time.monotonic()


@dataclass
class PolledHost:
    state: HostState
    requested_at: float = 0
    busy: bool = False
    started: bool = False  # a probe of it has begun


class HostPoller:
    """The latest state of each host. No two probes of one host overlap."""

    def __init__(self, probe: Callable[[str, Deadline], HostInfo], folder: Path) -> None:
        self._probe = probe
        self._folder = folder
        self._lock = threading.Lock()
        self._hosts: dict[str, PolledHost] = {}
        self._limiter = _ProbeLimiter()
        self._until_closed = Deadline()

    def host(self, name: str) -> PolledHost:
        if name not in self._hosts:
            hang = _read(self._path(name, "hang"), _Hang)
            error = hang.error if hang and 0 <= time.time() - hang.at < HANG_LASTS_SECONDS else None
            stored = HostState(seen=_read(self._path(name, "json"), LastSeen), error=error)
            self._hosts.setdefault(name, PolledHost(stored))
        return self._hosts[name]

    def state(self, name: str) -> HostState:
        return self.host(name).state

    def request(self, names: Sequence[str]) -> float:
        """Have these hosts probed again, and return the time for `HostState.satisfies`."""
        requested_at = time.monotonic()
        for name in names:
            host = self.host(name)
            with self._lock:
                host.requested_at, was_busy, host.busy = max(requested_at, host.requested_at), host.busy, True
            if not was_busy:
                spawn(partial(self._poll_until_current, name, host), f"poll {name}")
        return requested_at

    def wait(self, names: Sequence[str], requested_at: float, deadline: Deadline) -> list[str]:
        """Wait until all have answered or failed. Returns those that had not when time ran out."""
        while names := [name for name in names if not self.state(name).satisfies(requested_at)]:
            if deadline.cancelled or self._until_closed.cancelled:
                raise Cancelled
            if deadline.ended:
                break
            deadline.wait(_TICK_SECONDS)
        return list(names)

    def refresh(self, names: Sequence[str], deadline: Deadline, *, wait_for_all: bool = False) -> set[str]:
        """Probe these hosts, and return those that have not answered shortly before the deadline.

        Those that failed last time get only RECHECK_SECONDS, unless `wait_for_all` is set.
        """
        failing = {name for name in names if self.state(name).error and not wait_for_all}
        requested_at = self.request(names)
        seconds = deadline.remaining(3600)
        with deadline.within(seconds - min(_MARGIN_SECONDS, seconds / 4)) as in_time:
            with in_time.within(RECHECK_SECONDS) as briefly:
                self.wait(list(failing), requested_at, briefly)
            return set(self.wait([name for name in names if name not in failing], requested_at, in_time))

    def close(self) -> None:
        self._until_closed.cancel()

    def _path(self, name: str, suffix: str) -> Path:
        """Each host has its own files, so that two gpufleet processes never overwrite each other's hosts."""
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.{suffix}"

    def _poll_until_current(self, name: str, host: PolledHost) -> None:
        while True:
            try:
                state = self._poll(name, host)
            except Cancelled:
                return
            with self._lock:
                host.state = state
                if state.satisfies(host.requested_at):
                    host.busy = False
                    return

    def _poll(self, name: str, host: PolledHost) -> HostState:
        began = time.monotonic()
        try:
            with self._limiter.slot(self._until_closed):
                began, host.started = time.monotonic(), True
                seen = LastSeen(info=self._probe(name, self._until_closed), at=datetime.now(UTC))
        except Cancelled:
            raise
        except Exception as error:  # Whatever one host causes must not end its polling, or cost the others.
            if time.monotonic() - began > RECHECK_SECONDS:
                _write(self._path(name, "hang"), _Hang(at=time.time(), error=explain(error)))
            failures = host.state.failures + 1
            return replace(
                host.state, error=explain(error), failures=failures, began=began, ended=time.monotonic()
            )
        _write(self._path(name, "json"), LastSeen(at=seen.at, info=seen.info.stale()))
        with suppress(OSError):
            self._path(name, "hang").unlink()
        return HostState(seen=seen, began=began, ended=time.monotonic())


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError):
        return None


def _write(path: Path, record: msgspec.Struct) -> None:
    with suppress(OSError, UnicodeError):  # A full or read-only home is no reason to stop listing.
        write_private_file(path, msgspec.json.encode(record))
