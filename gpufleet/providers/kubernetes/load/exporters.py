"""Reads each node's dcgm-exporter pod through the API server's proxy."""

import queue
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.providers.kubernetes.load.dcgm import METRICS
from gpufleet.providers.kubernetes.load.exposition import Sample, parse_samples
from gpufleet.providers.kubernetes.workloads.pods import Exporter
from gpufleet.sdk import Deadline, Node, ProviderError
from gpufleet.sdk.text import explain
from gpufleet.sdk.threads import spawn

AT_ONCE = 8
SCRAPE_SECONDS = 10
MAX_SCRAPE_BYTES = 8 << 20


def scrape_exporters(
    client: Client, nodes: Sequence[Node], deadline: Deadline
) -> Iterator[tuple[Node, list[Sample]]]:
    """In the order of the answers. It raises only if every exporter that was tried has failed."""
    waiting = deque(node for node in nodes if node.handle.exporter)
    answers: queue.SimpleQueue[tuple[Node, list[Sample] | Exception] | None] = queue.SimpleQueue()
    workers, answered, failure = min(AT_ONCE, len(waiting)), False, None

    def work(limit: Deadline) -> None:
        with suppress(IndexError):
            while not limit.ended:
                node = waiting.popleft()
                try:
                    answers.put((node, _scrape(client, node.handle.exporter, limit)))
                except Exception as error:
                    answers.put((node, error))
        answers.put(None)

    with deadline.within() as limit:
        for _ in range(workers):
            spawn(lambda: work(limit), "dcgm scrape")
        try:
            for _ in range(workers):
                for node, answer in iter(answers.get, None):
                    if isinstance(answer, Exception):
                        failure = failure or answer
                    else:
                        answered = True
                        yield node, answer
        finally:
            limit.cancel()
    if failure and not answered and not deadline.cancelled:
        raise ProviderError(
            f"dcgm-exporter cannot be read: {explain(failure)}",
            "Reading it takes `get` on pods/proxy in its namespace; or set `prometheus_url`.",
        )


def _scrape(client: Client, exporter: Exporter, deadline: Deadline) -> list[Sample]:
    path = f"{api_path('v1', 'pods', exporter.namespace, exporter.pod)}:{exporter.port}/proxy/metrics"
    body = bytearray()
    with deadline.within(SCRAPE_SECONDS) as limit, closing(client.stream(path, limit)) as chunks:
        for chunk in chunks:
            body += chunk
            if len(body) > MAX_SCRAPE_BYTES:
                raise ProviderError(f"{exporter.pod} sent more than {MAX_SCRAPE_BYTES >> 20} MiB")
    return list(parse_samples(body.decode(errors="replace"), METRICS))
