"""Reads each node's dcgm-exporter pod through the API server's proxy, and parses Prometheus's text format."""

import queue
import re
from collections import deque
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress

from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.providers.kubernetes.load.dcgm import METRICS, Sample
from gpufleet.providers.kubernetes.workloads.pods import Exporter
from gpufleet.sdk import Deadline, Node, ProviderError
from gpufleet.sdk.http import Request
from gpufleet.sdk.text import explain
from gpufleet.sdk.threads import spawn

AT_ONCE = 8
SCRAPE_SECONDS = 10
MAX_SCRAPE_BYTES = 8 << 20
MAX_LINE_CHARACTERS = 1 << 16

_NAME = re.compile(r"[ \t]*([a-zA-Z_:][a-zA-Z0-9_:]*)[ \t]*")
_LABEL = re.compile(r'[ \t]*([a-zA-Z_][a-zA-Z0-9_]*)[ \t]*=[ \t]*"((?:[^"\\]++|\\.)*+)"[ \t]*,?')
_ESCAPE = re.compile(r"\\(.)")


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
    request = Request("GET", path, timeout=SCRAPE_SECONDS)
    body = client.http.fetch(request, deadline, MAX_SCRAPE_BYTES).body
    return list(parse_samples(body.decode(errors="replace"), METRICS))


def parse_samples(text: str, wanted: Container[str]) -> Iterator[Sample]:
    """The samples of the wanted metrics. Malformed lines are skipped."""
    for line in text.split("\n"):
        name = _NAME.match(line)
        if name and name[1] in wanted and len(line) <= MAX_LINE_CHARACTERS:
            try:
                yield Sample(name[1], *_labels_and_value(line, name.end()))
            except (ValueError, IndexError):
                continue


def _labels_and_value(line: str, position: int) -> tuple[dict[str, str], float]:
    labels = {}
    rest = line[position:]
    if rest.startswith("{"):
        position += 1
        while label := _LABEL.match(line, position):
            labels[label[1]] = _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], label[2])
            position = label.end()
        unparsed, _, rest = line[position:].partition("}")
        if unparsed.strip():
            raise ValueError("malformed labels")
    return labels, float(rest.split()[0])
