"""Reads load from the source that the settings name, and keeps which pod was seen on which card."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.load.dcgm import Measurement
from gpufleet.providers.kubernetes.load.exporters import scrape_exporters
from gpufleet.providers.kubernetes.load.prometheus import query_prometheus
from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment
from gpufleet.sdk import Deadline, Node, ProviderError, Reading

PLACEMENT_SECONDS = 3


class AssignmentStore:
    """The latest `GpuAssignment` of each node, by its name. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, GpuAssignment] = {}
        self._subscribers: dict[Callable[[], None], dict[str, GpuAssignment]] = {}

    @property
    def subscribed(self) -> bool:
        """Whether a watch is running, and so will report a new assignment at once."""
        return bool(self._subscribers)

    def all(self) -> dict[str, GpuAssignment]:
        with self._lock:
            return dict(self._latest)

    def record(self, node: str, assignment: GpuAssignment) -> None:
        with self._lock:
            if self._latest.get(node) != assignment:
                self._latest[node] = assignment
                for wake, unread in self._subscribers.items():
                    unread[node] = assignment
                    wake()

    @contextmanager
    def subscribe(self, wake: Callable[[], None]) -> Iterator[Callable[[], dict[str, GpuAssignment]]]:
        """Gives a function that returns what is new since it was last called."""

        def take_new() -> dict[str, GpuAssignment]:
            with self._lock:
                unread, self._subscribers[wake] = self._subscribers[wake], {}
            return unread

        with self._lock:
            self._subscribers[wake] = dict(self._latest)
        try:
            yield take_new
        finally:
            with self._lock:
                del self._subscribers[wake]


class LoadReader:
    def __init__(self, client: Client, prometheus_url: str | None, assignments: AssignmentStore) -> None:
        self._client = client
        self._prometheus_url = prometheus_url
        self._assignments = assignments

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        for measurement in self._measure([node for node in nodes if node.cards], deadline):
            yield from measurement.readings(will_be_reassigned=self._assignments.subscribed)

    def locate_jobs(self, nodes: Sequence[Node], deadline: Deadline) -> None:
        """Read which pod is on which card, where a node's cards differ in their jobs. It waits briefly."""
        mixed = [node for node in nodes if len({card.jobs for card in node.cards or ()}) > 1]
        seconds = min(PLACEMENT_SECONDS, deadline.remaining(float("inf")) / 2)
        with deadline.within(seconds) as limit, suppress(ProviderError):  # `readings` reports the failure.
            list(self._measure(mixed, limit))

    def _measure(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Measurement]:
        if self._prometheus_url and nodes:
            answers = query_prometheus(self._prometheus_url, nodes, deadline)
        else:
            answers = scrape_exporters(self._client, nodes, deadline)
        for node, samples in answers:
            measurement = Measurement(node, samples)
            self._assignments.record(node.key, measurement.assignment())
            yield measurement
