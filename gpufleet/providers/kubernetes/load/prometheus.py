"""Reads dcgm-exporter's metrics for all nodes with one query to a Prometheus server."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import httpx
import msgspec

from gpufleet.providers.kubernetes.load.dcgm import METRICS, Sample
from gpufleet.sdk import USER_AGENT, Deadline, Node, ProviderError
from gpufleet.sdk.threads import abandonable

QUERY_SECONDS = 30
MAX_REPLY_BYTES = 256 << 20
# These name the node, or the exporter's pod, depending on how each was set up.
_SOURCE_LABELS = ("kubernetes_node", "node", "nodename", "Hostname", "hostname", "pod", "instance")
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
    host = urlsplit(url).netloc.rpartition("@")[2]  # without any password
    body = abandonable(partial(_fetch, url, host, deadline), deadline, f"Prometheus at {host}")
    try:
        found = msgspec.json.decode(body, type=_Reply).data.result
    except (ValueError, RecursionError) as error:
        raise ProviderError(f"The reply of {host} is not what Prometheus sends ({error})", _FIX) from None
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


def _fetch(url: str, host: str, deadline: Deadline) -> bytearray:
    body = bytearray()
    try:
        with httpx.stream(
            "GET",
            f"{url.rstrip('/')}/api/v1/query",
            params={"query": f'{{__name__=~"{"|".join(METRICS)}"}}'},
            headers={"User-Agent": USER_AGENT},
            timeout=deadline.remaining(QUERY_SECONDS),
        ) as reply:
            if not reply.is_success:
                raise ProviderError(f"Prometheus at {host} answered HTTP {reply.status_code}", _FIX)
            for chunk in reply.iter_bytes():
                deadline.check()
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise ProviderError(f"Prometheus at {host} sent more than {MAX_REPLY_BYTES >> 20} MiB")
    # The last two are for the proxy and the certificates that the environment names.
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OSError) as error:
        raise ProviderError(f"Prometheus at {host} cannot be reached: {error}", _FIX) from None
    return body
