"""Probing rented machines in the background, so that a silent one holds up no listing."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.ssh.failures import Denied
from gpufleet.sdk.ssh.probe import probe
from gpufleet.sdk.ssh.records import out_of_sight
from gpufleet.sdk.ssh.report import Report
from gpufleet.threads import spawn

DENIED_PAUSE_SECONDS = 600  # Failed logins get an address banned.
_MARGIN_SECONDS = 0.5


@dataclass
class Sighting:
    connection: Connection
    report: Report | None = None  # the latest, or what still holds of it
    error: FleetError | None = None  # of the latest probe
    ended_at: float | None = None  # monotonic
    done: threading.Event = field(default_factory=threading.Event)

    def is_due(self, fresh_for: float) -> bool:
        pause = DENIED_PAUSE_SECONDS if isinstance(self.error, Denied) else fresh_for
        return self.done.is_set() and time.monotonic() - (self.ended_at or 0) >= pause


class Sightings:
    """The latest probe of each machine, by key. No two probes of one machine overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, Sighting] = {}
        self._life = Deadline()

    def look(
        self, machines: Mapping[str, tuple[Connection, float]], deadline: Deadline, fresh_for: float = 0
    ) -> dict[str, Sighting]:
        """Probe these machines, and wait for each as many seconds as given, unless it failed last time."""
        began = time.monotonic()
        with self._lock:
            sightings = {key: self._refresh(key, machines[key][0], fresh_for) for key in machines}
        for key, sighting in sightings.items():
            while not (sighting.error or sighting.done.is_set() or deadline.cancelled):
                left = min(
                    began + machines[key][1] - time.monotonic(), deadline.remaining(60) - _MARGIN_SECONDS
                )
                if left <= 0:
                    break
                sighting.done.wait(min(left, 0.1))
        return sightings

    def has_tried(self, key: str, within: float) -> bool:
        """Whether its first probe is under way, or its latest ended that few seconds ago."""
        sighting = self._latest.get(key)
        return sighting is not None and (
            sighting.ended_at is None or time.monotonic() - sighting.ended_at < within
        )

    def forget(self, key: str) -> None:
        with self._lock:
            self._latest.pop(key, None)

    def close(self) -> None:
        self._life.cancel()

    def _refresh(self, key: str, connection: Connection, fresh_for: float) -> Sighting:
        sighting = self._latest.get(key)
        if sighting is None or sighting.connection != connection:
            sighting = self._latest[key] = Sighting(connection)
        elif not sighting.is_due(fresh_for):
            return sighting
        sighting.done.clear()
        spawn(lambda: self._probe(sighting), f"probe {key}")
        return sighting

    def _probe(self, sighting: Sighting) -> None:
        try:
            sighting.report, sighting.error = probe(sighting.connection, self._life), None
        except FleetError as error:
            sighting.report, sighting.error = sighting.report and out_of_sight(sighting.report), error
        finally:
            sighting.ended_at = time.monotonic()
            sighting.done.set()
