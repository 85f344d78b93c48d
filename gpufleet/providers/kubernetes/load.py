"""Load from dcgm-exporter or AMD's exporter: samples from their pods or Prometheus, as readings of cards."""

import queue
import re
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment, Layout
from gpufleet.providers.kubernetes.nodes.record import ListedNode
from gpufleet.sdk import Deadline, Node, ProviderError, Reading, Rejected
from gpufleet.sdk.amd_exporter import is_amd_metric, with_amd_translated
from gpufleet.sdk.dcgm import Metric, Sample, by_card, card_fault, card_reading, mig_instance, samples_by_node
from gpufleet.sdk.http import Request
from gpufleet.sdk.text import counted, explain
from gpufleet.sdk.threads import spawn

# Prometheus renames an exporter's labels where they clash with those of the exporter's own pod.
_POD_LABELS = (("exported_namespace", "exported_pod"), ("pod_namespace", "pod_name"), ("namespace", "pod"))

_AKS_EXPORTER_LABEL, _AKS_EXPORTER_PORT = "kubernetes.azure.com/dcgm-exporter", 19400

SCRAPES_AT_ONCE = 8
SCRAPE_SECONDS = 10
MAX_SCRAPE_BYTES = 8 << 20
MAX_LINE_CHARACTERS = 1 << 16

_NAME = re.compile(r"[ \t]*([a-zA-Z_:][a-zA-Z0-9_:]*)[ \t]*")
_LABEL = re.compile(r'[ \t]*([a-zA-Z_][a-zA-Z0-9_]*)[ \t]*=[ \t]*"((?:[^"\\]++|\\.)*+)"[ \t]*,?')
_ESCAPE = re.compile(r"\\(.)")

NO_LOAD = ProviderError(
    f"it serves neither {Metric.UTILISATION} nor {Metric.ENGINE_ACTIVE}, nor AMD's gpu_gfx_activity",
    "Add one to the exporter's list of counters.",
)


class Measurement:
    """One scrape of one node."""

    def __init__(self, node: Node, samples: Iterable[Sample]) -> None:
        self._node, self._samples = node, by_card(node, samples)

    def assignment(self) -> GpuAssignment:
        cards_of: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for index, samples in sorted(self._samples.items()):
            for pod in set(filter(None, (pod_of(sample.labels) for sample in samples))):
                cards_of[pod].append(index)
        return GpuAssignment(
            cards_of={pod: tuple(cards) for pod, cards in cards_of.items()},
            split=frozenset(
                card for card, samples in self._samples.items() if any(map(mig_instance, samples))
            ),
            faults={card: fault for card, samples in self._samples.items() if (fault := card_fault(samples))},
        )

    def readings(self, *, will_be_reassigned: bool) -> Iterator[Reading]:
        """Load is given only for cards whose jobs are certain. Faults are given for all.

        `will_be_reassigned` says that the node is about to be reported again, with this assignment applied.
        """
        handle: ListedNode = self._node.handle
        layout = Layout(handle.hardware, handle.holders, self.assignment())
        guessed = layout.guessed()
        for shown, real in zip(self._node.cards or (), layout.cards("free"), strict=True):
            samples = self._samples.get(shown.index)
            if samples and shown.index not in guessed and (will_be_reassigned or shown.jobs == real.jobs):
                yield card_reading(self._node.id, shown.index, samples)
            elif samples and (fault := card_fault(samples)):
                yield Reading(node=self._node.id, index=shown.index, fault=fault)


def pod_of(labels: Mapping[str, str]) -> tuple[str, str] | None:
    for namespace, pod in _POD_LABELS:
        if labels.get(pod):
            return labels.get(namespace, ""), labels[pod]
    return None


def scrape_exporters(
    client: Client, nodes: Sequence[Node], deadline: Deadline
) -> Iterator[tuple[Node, list[Sample] | Exception]]:
    """In the order of the answers. A scrape that `deadline` cuts short is left out."""
    waiting = deque(node for node in nodes if _metrics_path(node))
    answers: queue.SimpleQueue[tuple[Node, list[Sample] | Exception] | None] = queue.SimpleQueue()
    workers = min(SCRAPES_AT_ONCE, len(waiting))

    def work(limit: Deadline) -> None:
        with suppress(IndexError):
            while not limit.ended:
                node = waiting.popleft()
                try:
                    answers.put((node, _scrape(client, _metrics_path(node) or "", limit)))
                except Exception as error:
                    if not limit.ended:
                        answers.put((node, error))
        answers.put(None)

    with deadline.within() as limit:
        for _ in range(workers):
            spawn(lambda: work(limit), "dcgm scrape")
        try:
            for _ in range(workers):
                yield from iter(answers.get, None)
        finally:
            limit.cancel()


def exporter_failure(failures: Mapping[str, Exception]) -> ProviderError:
    """`failures` are by node."""
    node, error = next(iter(failures.items()))
    where = node + (f" and {counted(len(failures) - 1, 'other node')}" if len(failures) > 1 else "")
    why = error.cause if isinstance(error, ProviderError) else explain(error)
    cause = f"dcgm-exporter cannot be read on {where}: {why}"
    if isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN:
        return Rejected(
            cause, "Reading it takes `get` on pods/proxy in its namespace; or set `prometheus_url`."
        )
    return ProviderError(cause, error.fix if error is NO_LOAD else "Check its pod, or set `prometheus_url`.")


def _metrics_path(node: Node) -> str | None:
    if exporter := node.handle.exporter:
        pod = f"{'https:' * exporter.tls}{quote(exporter.pod, safe='')}:{exporter.port}"
        return f"{api_path('v1', 'pods', exporter.namespace)}/{pod}/proxy/metrics"
    if node.labels.get(_AKS_EXPORTER_LABEL) == "enabled":  # It is a service of the node, with no pod.
        return f"{api_path('v1', 'nodes', name=node.key)}:{_AKS_EXPORTER_PORT}/proxy/metrics"
    return None


def _scrape(client: Client, path: str, deadline: Deadline) -> list[Sample]:
    body = client.http.fetch(Request("GET", path, timeout=SCRAPE_SECONDS), deadline, MAX_SCRAPE_BYTES).body
    return with_amd_translated(parse_samples(body.decode(errors="replace"), set(Metric)))


def parse_samples(text: str, wanted: Container[str]) -> Iterator[Sample]:
    """The samples of the wanted metrics, and of AMD's. Malformed lines are skipped."""
    for line in text.split("\n"):
        name = _NAME.match(line)
        if name and (name[1] in wanted or is_amd_metric(name[1])) and len(line) <= MAX_LINE_CHARACTERS:
            with suppress(ValueError, IndexError):
                yield Sample(name[1], *_labels_and_value(line, name.end()))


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


def query_prometheus(
    url: str, nodes: Sequence[Node], deadline: Deadline, all_nodes: Sequence[Node] = ()
) -> Iterator[tuple[Node, list[Sample]]]:
    names = {node.handle.exporter.pod: node.key for node in (*all_nodes, *nodes) if node.handle.exporter}
    by_node = samples_by_node(
        url, names | {node.key: node.key for node in (*all_nodes, *nodes)}, deadline, nodes
    )
    return ((node, by_node[node.key]) for node in nodes if node.key in by_node)
