"""Probing rented machines in the background, so that a silent one holds up no listing."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.ssh.failures import LoginDenied
from gpufleet.sdk.ssh.host import HostInfo
from gpufleet.sdk.ssh.probe import probe
from gpufleet.threads import spawn

DENIED_PAUSE_SECONDS = 600  # Failed logins get an address banned.
_MARGIN_SECONDS = 0.5


@dataclass
class ProbeResult:
    connection: Connection
    info: HostInfo | None = None  # stale if there is an error
    error: FleetError | None = None  # of the latest probe
    ended_at: float | None = None  # monotonic
    done: threading.Event = field(default_factory=threading.Event)

    def is_due(self, fresh_for: float) -> bool:
        pause = DENIED_PAUSE_SECONDS if isinstance(self.error, LoginDenied) else fresh_for
        return self.done.is_set() and time.monotonic() - (self.ended_at or 0) >= pause


class BackgroundProbes:
    """The latest probe of each machine, by key. No two probes of one machine overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, ProbeResult] = {}
        self._until_closed = Deadline()

    def refresh(
        self, machines: Mapping[str, tuple[Connection, float]], deadline: Deadline, fresh_for: float = 0
    ) -> dict[str, ProbeResult]:
        """Probe these machines, and wait up to the given seconds for each that did not fail last time."""
        began = time.monotonic()
        with self._lock:
            results = {key: self._start_if_due(key, machines[key][0], fresh_for) for key in machines}
        for key, result in results.items():
            while not (result.error or result.done.is_set() or deadline.cancelled):
                left = min(
                    began + machines[key][1] - time.monotonic(), deadline.remaining(60) - _MARGIN_SECONDS
                )
                if left <= 0:
                    break
                result.done.wait(min(left, 0.1))
        return results

    def has_tried(self, key: str, within: float) -> bool:
        """Whether its first probe is under way, or its latest ended less than `within` seconds ago."""
        result = self._latest.get(key)
        return result is not None and (result.ended_at is None or time.monotonic() - result.ended_at < within)

    def forget(self, key: str) -> None:
        with self._lock:
            self._latest.pop(key, None)

    def close(self) -> None:
        self._until_closed.cancel()

    def _start_if_due(self, key: str, connection: Connection, fresh_for: float) -> ProbeResult:
        result = self._latest.get(key)
        if result is None or result.connection != connection:
            result = self._latest[key] = ProbeResult(connection)
        elif not result.is_due(fresh_for):
            return result
        result.done.clear()
        spawn(lambda: self._probe(result), f"probe {key}")
        return result

    def _probe(self, result: ProbeResult) -> None:
        try:
            result.info, result.error = probe(result.connection, self._until_closed), None
        except FleetError as error:
            result.info, result.error = result.info and result.info.stale(), error
        finally:
            result.ended_at = time.monotonic()
            result.done.set()
