"""Reads dcgm-exporter's metrics for all nodes with one query to a Prometheus server."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress

import msgspec

from gpufleet.providers.kubernetes.load.dcgm import METRICS, Sample
from gpufleet.sdk import Deadline, Node, ProviderError
from gpufleet.sdk.http import Client, Request, Server

QUERY_SECONDS = 30
MAX_REPLY_BYTES = 256 << 20
# These name the node, or the exporter's pod, depending on how each was set up.
_SOURCE_LABELS = ("kubernetes_node", "node", "nodename", "Hostname", "hostname", "pod", "instance")
_QUERY = f'{{__name__=~"{"|".join(METRICS)}"}}'
_FIX = "Check `prometheus_url`: it is the address that /api/v1/query is added to."


class _Series(msgspec.Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, str]


class _Result(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct):
    data: _Result


def query_prometheus(
    url: str, nodes: Sequence[Node], deadline: Deadline
) -> Iterator[tuple[Node, list[Sample]]]:
    server = Server(url, name="Prometheus", network_fix=_FIX)
    request = Request("GET", "/api/v1/query", {"query": _QUERY}, silence=QUERY_SECONDS)
    with closing(Client(server)) as client:
        body = client.fetch(request, deadline, MAX_REPLY_BYTES).body
    try:
        found = msgspec.json.decode(body, type=_Reply).data.result
    except (ValueError, RecursionError) as error:
        raise ProviderError(
            f"The reply of {server.host} is not what Prometheus sends ({error})", _FIX
        ) from None
    names = {node.handle.exporter.pod: node.key for node in nodes if node.handle.exporter}
    names |= {node.key: node.key for node in nodes}
    by_node: defaultdict[str, list[Sample]] = defaultdict(list)
    for series in found:
        if name := _node_of(series.metric, names):
            with suppress(ValueError):
                by_node[name].append(
                    Sample(series.metric.get("__name__", ""), series.metric, float(series.value[1]))
                )
    return ((node, by_node[node.key]) for node in nodes if node.key in by_node)


def _node_of(labels: Mapping[str, str], names: Mapping[str, str]) -> str | None:
    return next((names[labels[key]] for key in _SOURCE_LABELS if labels.get(key) in names), None)
