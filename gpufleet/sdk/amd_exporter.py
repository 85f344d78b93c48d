"""The samples of AMD's device-metrics-exporter, put as dcgm-exporter puts them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpufleet.sdk.gpu_samples import FAULT, Metric, Sample

__all__ = ["AMD_METRICS", "is_amd_metric", "with_amd_translated"]

_LOAD, _LOAD_OF_A_DIE = "gpu_gfx_activity", "gpu_gfx_busy_instantaneous"
_USED, _TOTAL = "gpu_used_vram", "gpu_total_vram"
_ERRORS, _HEALTH = "gpu_ecc_uncorrect_total", "gpu_health"
# A card reports 0 for the sensor that it lacks, and the highest reading is used.
_AS_THEY_ARE = {
    "gpu_power_usage": Metric.POWER,
    "gpu_package_power": Metric.POWER,
    "gpu_junction_temperature": Metric.TEMPERATURE,
    "gpu_edge_temperature": Metric.TEMPERATURE,
    _USED: Metric.MEMORY_USED,
    _LOAD: Metric.UTILISATION,
}
AMD_METRICS = (*_AS_THEY_ARE, _LOAD_OF_A_DIE, _TOTAL, _ERRORS, _HEALTH)
_PREFIXED = tuple(f"_{name}" for name in AMD_METRICS)


def is_amd_metric(name: str) -> bool:
    """With any prefix, or none."""
    return name in AMD_METRICS or name.endswith(_PREFIXED)


def with_amd_translated(samples: Iterable[Sample]) -> list[Sample]:
    """Of one node."""
    others: list[Sample] = []
    devices: defaultdict[int, list[Sample]] = defaultdict(list)
    for sample in samples:
        if not is_amd_metric(sample.metric):
            others.append(sample)
        elif (number := sample.labels.get("gpu_id", "")).isdecimal() and len(number) < 5:
            devices[int(number)].append(sample)
    serials: dict[str, int] = {}
    skipped = 0
    for device, own in sorted(devices.items()):
        labels = own[0].labels
        place = {"gpu": str(device - skipped)}
        if labels.get("gpu_compute_partition_type", "").lower() in ("dpx", "tpx", "qpx", "cpx"):
            # Each partition has an id of its own, and its card's serial number.
            skipped += (serial := labels.get("serial_number", "")) in serials
            place = {"gpu": str(serials.setdefault(serial, device - skipped)), "GPU_I_ID": str(device)}
        others += _translated(own, {**labels, **place})
    return others


def _translated(samples: Sequence[Sample], labels: Mapping[str, str]) -> Iterator[Sample]:
    values: defaultdict[str, list[float]] = defaultdict(list)
    for sample in samples:
        values[next(name for name in AMD_METRICS if sample.metric.endswith(name))].append(sample.value)
    found: dict[str, float] = {}
    if dies := values.get(_LOAD_OF_A_DIE):
        values.setdefault(_LOAD, [sum(dies) / len(dies)])
    for name, metric in _AS_THEY_ARE.items():
        if name in values:
            found[metric] = max(*values[name], found.get(metric, 0))
    if _USED in values and _TOTAL in values:
        found[Metric.MEMORY_FREE] = values[_TOTAL][0] - values[_USED][0]
    yield from (Sample(metric, labels, value) for metric, value in found.items())
    if (errors := max(values.get(_ERRORS, [0]))) > 0:
        yield Sample(FAULT, {**labels, FAULT: f"uncorrected ECC errors: {errors:.0f}"}, 1)
    elif 0 in values.get(_HEALTH, ()):
        yield Sample(FAULT, {**labels, FAULT: "its exporter reports it unhealthy"}, 1)
