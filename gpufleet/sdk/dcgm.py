"""dcgm-exporter's samples as readings of cards, and asking Prometheus for them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress

import msgspec

from gpufleet.catalogs.gpus import mig_size, spec
from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.model import Node, Reading
from gpufleet.sdk.amd_exporter import AMD_METRICS, is_amd_metric, with_amd_translated
from gpufleet.sdk.gpu_samples import FAULT, Metric, Sample
from gpufleet.sdk.http import Client, Request, Server
from gpufleet.sdk.xids import describe_xid, is_fatal_xid
from gpufleet.threads import in_parallel

__all__ = [
    "Metric",
    "Sample",
    "by_card",
    "card_fault",
    "card_reading",
    "has_load",
    "mig_instance",
    "samples_by_node",
]

# DCGM's codes for "no reading" start here for 32-bit fields, and higher for the others.
_NO_READING = 0x7FFFFFF0
QUERY_SECONDS = 30
QUERIES_AT_ONCE = 4
MAX_REPLY_BYTES = 256 << 20
# These name the node, or the exporter's pod, depending on how each was set up.
_SOURCE_LABELS = ("kubernetes_node", "node", "nodename", "Hostname", "hostname", "pod", "instance")
_PROMETHEUS_FIX = "Check `prometheus_url`: it is the address that /api/v1/query is added to."


def by_card(node: Node, samples: Iterable[Sample]) -> dict[int, list[Sample]]:
    by_uuid = {card.uuid: card.index for card in node.cards or () if card.uuid}
    by_number = {str(card.index): card.index for card in node.cards or ()}
    found: dict[int, list[Sample]] = {}
    for sample in samples:
        labels = sample.labels
        uuid = labels.get("UUID") or labels.get("uuid") or ""
        index = (
            by_uuid.get(uuid) if by_uuid and "gpu_id" not in labels else by_number.get(labels.get("gpu", ""))
        )
        if index is not None:
            found.setdefault(index, []).append(sample)
    return found


def card_reading(node: str, index: int, samples: Sequence[Sample]) -> Reading:
    used, free = _total(samples, Metric.MEMORY_USED), _total(samples, Metric.MEMORY_FREE)
    # MIG slices need not cover their card, so their sum is not its size.
    sized = used is not None and free is not None and not any(map(mig_instance, samples))
    size = (used or 0) + (free or 0) + (_total(samples, Metric.MEMORY_RESERVED) or 0)
    return Reading(
        node=node,
        index=index,
        load=_load(samples),
        memory_gib=round(size / 1024, 2) if sized else None,
        memory_used_gib=None if used is None else round(used / 1024, 2),
        temperature_c=max(_values(samples, Metric.TEMPERATURE).values(), default=None),
        power_w=max(_values(samples, Metric.POWER).values(), default=None),
        fault=card_fault(samples),
    )


def _load(samples: Sequence[Sample]) -> float | None:
    if utilisation := _values(samples, Metric.UTILISATION):
        return min(100, max(utilisation.values()))
    active = _values(samples, Metric.ENGINE_ACTIVE)
    if not active:
        return None
    weights = {mig_instance(it): _compute_slices(it.labels.get("GPU_I_PROFILE", "")) for it in samples}
    mean = sum(active[part] * weights[part] for part in active) / sum(weights[part] for part in active)
    return round(min(100, 100 * mean), 1)


def _compute_slices(profile: str) -> int:
    return size.compute if (size := mig_size(profile)) else 1


def card_fault(samples: Sequence[Sample]) -> str | None:
    for metric in (Metric.LAST_XID, Metric.LAST_XID_RENAMED):
        for xid in _values(samples, metric).values():
            if is_fatal_xid(int(xid)):
                return describe_xid(int(xid))
    if any(_values(samples, Metric.REMAP_FAILURE).values()):
        return "row remapping failed"
    return next((sample.labels[FAULT] for sample in samples if sample.metric == FAULT), None)


def _total(samples: Sequence[Sample], metric: str) -> float | None:
    values = _values(samples, metric)
    return values.get("", sum(values.values())) if values else None


def _values(samples: Sequence[Sample], metric: str) -> dict[str, float]:
    """By MIG instance, or under "" for the whole card. A shared card repeats its samples for each pod."""
    return {
        mig_instance(sample): sample.value
        for sample in samples
        if sample.metric == metric and math.isfinite(sample.value) and 0 <= sample.value < _NO_READING
    }


def mig_instance(sample: Sample) -> str:
    return sample.labels.get("GPU_I_ID", "")


def has_load(samples: Iterable[Sample]) -> bool:
    return any(sample.metric in (Metric.UTILISATION, Metric.ENGINE_ACTIVE) for sample in samples)


class _Series(msgspec.Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, str]


class _Result(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct):
    data: _Result


def samples_by_node(
    url: str, names: Mapping[str, str], deadline: Deadline, nodes: Iterable[Node] = ()
) -> dict[str, list[Sample]]:
    """`names` maps what a series may call a node to its key. AMD's metrics are read if `nodes` may have them.

    One query a metric, for all nodes: Google's managed Prometheus refuses a pattern of names.
    """
    server = Server(url, name="Prometheus", network_fix=_PROMETHEUS_FIX)

    def query(metric: str) -> list[tuple[str, _Series]]:
        request = Request("GET", "/api/v1/query", {"query": metric}, silence=QUERY_SECONDS)
        body = client.fetch(request, deadline, MAX_REPLY_BYTES).body
        try:
            result = msgspec.json.decode(body, type=_Reply).data.result
        except (ValueError, RecursionError) as error:
            cause = f"The reply of {server.host} is not what Prometheus sends ({error})"
            raise ProviderError(cause, _PROMETHEUS_FIX) from None
        return [(metric, series) for series in result if series.metric.get("__name__", metric) == metric]

    metrics = [metric.value for metric in Metric]
    if any(node.cards and (not (card := spec(node.gpu_model)) or card.vendor == "AMD") for node in nodes):
        metrics += [prefix + name for prefix in ("", "amd_") for name in AMD_METRICS]
    with closing(Client(server)) as client:
        found = [it for result in in_parallel(query, metrics, QUERIES_AT_ONCE) for it in result]
    if not any(it in (Metric.UTILISATION, Metric.ENGINE_ACTIVE) or is_amd_metric(it) for it, _ in found):
        raise ProviderError(
            f"{server} has no {Metric.UTILISATION}", "Have it scrape dcgm-exporter, or AMD's exporter."
        )
    by_node: defaultdict[str, list[Sample]] = defaultdict(list)
    for metric, series in found:
        labels = series.metric
        called = [labels[key] for key in _SOURCE_LABELS if key in labels]
        called += [re.split("[.:]", it)[0] for it in called]  # without a domain or a port
        if name := next((names[it] for it in called if it in names), None):
            with suppress(ValueError):
                by_node[name].append(Sample(metric, labels, float(series.value[1])))
    if not by_node and names:
        fix = f"Each series must name its node in one of these labels: {', '.join(_SOURCE_LABELS[:5])}."
        raise ProviderError(f"No series of {server} is about a node of this cluster", fix)
    return {name: with_amd_translated(samples) for name, samples in by_node.items()}
