"""Measures nodes, from whichever source the settings name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.load.dcgm import Measurement
from gpufleet.providers.kubernetes.load.exporters import scrape_exporters
from gpufleet.providers.kubernetes.load.sightings import Sightings
from gpufleet.sdk import Deadline, Node, ProviderError, Reading

PLACEMENT_SECONDS = 3


class Meter:
    def __init__(self, client: Client, prometheus_url: str | None, sightings: Sightings) -> None:
        self._client = client
        self._prometheus_url = prometheus_url
        self._sightings = sightings

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        for measurement in self._measure([node for node in nodes if node.cards], deadline):
            yield from measurement.readings(cards_will_move=self._sightings.followed)

    def locate_jobs(self, nodes: Sequence[Node], deadline: Deadline) -> None:
        """Find out who is on which card wherever that matters, as far as a short wait allows."""
        mixed = [node for node in nodes if len({card.jobs for card in node.cards or ()}) > 1]
        seconds = min(PLACEMENT_SECONDS, deadline.remaining(float("inf")) / 2)
        with deadline.within(seconds) as limit, suppress(ProviderError):  # `readings` reports the failure.
            list(self._measure(mixed, limit))

    def _measure(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Measurement]:
        if self._prometheus_url and nodes:
            # httpx is slow to import.
            from gpufleet.providers.kubernetes.load.prometheus import query_prometheus

            answers = query_prometheus(self._prometheus_url, nodes, deadline)
        else:
            answers = scrape_exporters(self._client, nodes, deadline)
        for node, samples in answers:
            measurement = Measurement(node, samples)
            self._sightings.record(node.key, measurement.sighting())
            yield measurement
