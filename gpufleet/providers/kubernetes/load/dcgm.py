"""From dcgm-exporter's samples for one node to readings of its cards."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment, Layout
from gpufleet.providers.kubernetes.nodes.labels import first
from gpufleet.providers.kubernetes.nodes.record import ListedNode
from gpufleet.providers.kubernetes.resources import mig_unit
from gpufleet.sdk import Node, Reading

_UTILISATION = "DCGM_FI_DEV_GPU_UTIL"
_ENGINE_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
_MEMORY_USED = "DCGM_FI_DEV_FB_USED"
_MEMORY_FREE = "DCGM_FI_DEV_FB_FREE"
_MEMORY_RESERVED = "DCGM_FI_DEV_FB_RESERVED"
_TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
_POWER = "DCGM_FI_DEV_POWER_USAGE"
_LAST_XID = "DCGM_FI_DEV_XID_ERRORS"
_REMAP_FAILURE = "DCGM_FI_DEV_ROW_REMAP_FAILURE"
METRICS = (
    _UTILISATION,
    _ENGINE_ACTIVE,
    _MEMORY_USED,
    _MEMORY_FREE,
    _MEMORY_RESERVED,
    _TEMPERATURE,
    _POWER,
    _LAST_XID,
    _REMAP_FAILURE,
)

# DCGM's codes for "no reading" start here for 32-bit fields, and higher for the others.
_NO_READING = 0x7FFFFFF0
# Most other XIDs are a program's own errors, and do not mean that the card is faulty.
_HARDWARE_XIDS = {
    48: "double-bit ECC error",
    64: "row remapping failed",
    74: "NVLink error",
    79: "fallen off the bus",
    95: "uncontained ECC error",
    119: "GSP timeout",
    120: "GSP error",
    140: "unrecovered ECC error",
}
# Prometheus renames an exporter's labels where they clash with those of the exporter's own pod.
_POD_LABELS = (("exported_namespace", "exported_pod"), ("pod_namespace", "pod_name"), ("namespace", "pod"))


class Sample(NamedTuple):
    metric: str
    labels: Mapping[str, str]
    value: float


class Measurement:
    """One scrape of one node."""

    def __init__(self, node: Node, samples: Iterable[Sample]) -> None:
        self._node = node
        by_uuid = {card.uuid: card.index for card in node.cards or () if card.uuid}
        self._samples: defaultdict[int, list[Sample]] = defaultdict(list)
        for sample in samples:
            number = sample.labels.get("gpu", "")
            if by_uuid:
                index = by_uuid.get(first(sample.labels, "UUID", "uuid") or "")
            else:
                index = int(number) if number.isdecimal() and len(number) < 5 else None
            if index is not None and index < len(node.cards or ()):
                self._samples[index].append(sample)

    def assignment(self) -> GpuAssignment:
        cards_of: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for index, samples in sorted(self._samples.items()):
            for pod in set(filter(None, (pod_of(sample.labels) for sample in samples))):
                cards_of[pod].append(index)
        return GpuAssignment(
            cards_of={pod: tuple(cards) for pod, cards in cards_of.items()},
            split=frozenset(
                index for index, samples in self._samples.items() if any(map(_instance, samples))
            ),
            faulty=frozenset(index for index, samples in self._samples.items() if _fault(samples)),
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
                yield _reading(self._node.id, shown.index, samples)
            elif samples and (fault := _fault(samples)):
                yield Reading(node=self._node.id, index=shown.index, fault=fault)


def pod_of(labels: Mapping[str, str]) -> tuple[str, str] | None:
    for namespace, pod in _POD_LABELS:
        if labels.get(pod):
            return labels.get(namespace, ""), labels[pod]
    return None


def _reading(node: str, index: int, samples: Sequence[Sample]) -> Reading:
    used, free = _total(samples, _MEMORY_USED), _total(samples, _MEMORY_FREE)
    # MIG slices need not cover their card, so their sum is not its size.
    sized = used is not None and free is not None and not any(map(_instance, samples))
    size = (used or 0) + (free or 0) + (_total(samples, _MEMORY_RESERVED) or 0)
    return Reading(
        node=node,
        index=index,
        load=_load(samples),
        memory_gib=round(size / 1024, 2) if sized else None,
        memory_used_gib=None if used is None else round(used / 1024, 2),
        temperature_c=max(_values(samples, _TEMPERATURE).values(), default=None),
        power_w=max(_values(samples, _POWER).values(), default=None),
        fault=_fault(samples),
    )


def _load(samples: Sequence[Sample]) -> float | None:
    if utilisation := _values(samples, _UTILISATION):
        return min(100, max(utilisation.values()))
    active = _values(samples, _ENGINE_ACTIVE)
    if not active:
        return None
    weights = {
        _instance(sample): mig_unit(sample.labels.get("GPU_I_PROFILE", "")).fraction for sample in samples
    }
    mean = sum(active[part] * weights[part] for part in active) / sum(weights[part] for part in active)
    return round(min(100, 100 * mean), 1)


def _fault(samples: Sequence[Sample]) -> str | None:
    for xid in map(int, _values(samples, _LAST_XID).values()):
        if xid in _HARDWARE_XIDS:
            return f"XID {xid}: {_HARDWARE_XIDS[xid]}"
    return "row remapping failed" if any(_values(samples, _REMAP_FAILURE).values()) else None


def _total(samples: Sequence[Sample], metric: str) -> float | None:
    values = _values(samples, metric)
    return values.get("", sum(values.values())) if values else None


def _values(samples: Sequence[Sample], metric: str) -> dict[str, float]:
    """By MIG instance, or under "" for the whole card. A shared card repeats its samples for each pod."""
    return {
        _instance(sample): sample.value
        for sample in samples
        if sample.metric == metric and math.isfinite(sample.value) and 0 <= sample.value < _NO_READING
    }


def _instance(sample: Sample) -> str:
    return sample.labels.get("GPU_I_ID", "")
