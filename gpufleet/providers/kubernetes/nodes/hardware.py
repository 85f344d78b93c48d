"""How many physical cards a node has, and what each unit of its resources is."""

import math
from collections.abc import Mapping

import msgspec

from gpufleet.providers.kubernetes.nodes import labels as read
from gpufleet.providers.kubernetes.nodes.labels import Labels
from gpufleet.providers.kubernetes.resources import (
    NEURON_CHIP,
    NEURON_CORE,
    NEURON_DEVICE,
    NVIDIA_GPU,
    SHARED_SUFFIX,
    Unit,
    accelerators,
    amd_unit,
    mig_unit,
    nominal_unit,
)
from gpufleet.sdk.catalog import spec

MOST_CARDS = 1024  # A larger count on one node is taken as unknown.
_VENDORS_MODELS = {"google.com": "TPU", "habana.ai": "Gaudi", "aws.amazon.com": "Neuron"}
_A30_COMPUTE_SLICES = 4


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    """A node's accelerators, used or not."""

    model: str | None = None
    model_label: tuple[str, str] | None = None
    memory_gib: float | None = None
    count: int | None = 0  # physical cards; None where that cannot be derived
    split: int = 0  # how many of them are cut into partitions
    lost: int = 0  # how many of them the device plugin has withdrawn
    units: Mapping[str, Unit] = {}  # by resource
    slices: Mapping[str, int] = {}  # how many of each kind are on offer
    device_class: str | None = None  # set where the cards are offered through DRA
    unadvertised: bool = False  # labels show cards that neither a device plugin nor DRA offers

    @property
    def resource(self) -> str | None:
        """What to ask for: whole cards, if the node has any."""
        return min(self.units, key=lambda name: self.units[name].slice is not None, default=None)


def read_hardware(
    labels: Labels, capacity: Mapping[str, float], allocatable: Mapping[str, float]
) -> Hardware:
    offered = dict(accelerators({**allocatable, **capacity}))
    model = read.read_model(labels)
    name = model.name if model else _vendors_model(offered)
    known = spec(name)
    described = Hardware(
        model=name,
        model_label=model.label if model else None,
        memory_gib=(known.memory_gib if known else None) or read.memory_gib(labels),
    )
    if not offered:
        count = _labelled_count(labels)
        has_cards = bool(count or model)
        return msgspec.structs.replace(described, count=count if has_cards else 0, unadvertised=has_cards)
    units = {resource: _unit(resource, labels, offered, name) for resource in offered}
    count, split, lost = _count(labels, units, offered, allocatable)
    slices = {unit.slice: int(allocatable.get(it, 0)) for it, unit in units.items() if unit.slice}
    return msgspec.structs.replace(described, count=count, split=split, lost=lost, units=units, slices=slices)


def _vendors_model(offered: Mapping[str, int]) -> str | None:
    return next(filter(None, (_VENDORS_MODELS.get(name.partition("/")[0]) for name in offered)), None)


def _labelled_count(labels: Labels) -> int | None:
    # Under MIG's single strategy, feature discovery counts slices.
    discovered = None if read.single_mig_profile(labels) else read.number(labels, "nvidia.com/gpu.count")
    count = read.number(labels, *read.MACHINE_COUNT_KEYS) or discovered
    return count if count and count <= MOST_CARDS else None


def _unit(resource: str, labels: Labels, offered: Mapping[str, int], model: str | None) -> Unit:
    unit = nominal_unit(resource) or Unit()
    if resource == "amd.com/gpu":
        return amd_unit(labels.get("amd.com/compute-memory-partition", "")) or unit
    if resource == NEURON_CORE and (chips := offered.get(NEURON_CHIP) or offered.get(NEURON_DEVICE)):
        return unit._replace(fraction=chips / offered[resource])
    if not resource.startswith("nvidia.com/"):
        return unit
    profile = (
        unit.slice.removeprefix("mig-") if unit.partition and unit.slice else read.single_mig_profile(labels)
    )
    if profile:
        unit = mig_unit(profile, _A30_COMPUTE_SLICES) if model == "A30" else mig_unit(profile)
    shares = _shares(resource, labels, offered)
    if shares == 1:
        return unit
    return unit._replace(fraction=unit.fraction / shares, slice=unit.slice or f"gpu{SHARED_SUFFIX}")


def _shares(resource: str, labels: Labels, offered: Mapping[str, int]) -> int:
    """Into how many time-slices or MPS shares each device is divided."""
    if resource + SHARED_SUFFIX in offered:
        return 1  # The shared devices were renamed, so these are the others.
    plain = resource.removesuffix(SHARED_SUFFIX)
    stated = read.number(labels, f"{plain}.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu")
    if stated or plain != NVIDIA_GPU:
        return stated or 1
    if resource != plain or labels.get(read.PRODUCT, "").endswith("-SHARED"):
        cards = _labelled_count(labels)
    else:  # Without feature discovery, the only sign of sharing is more on offer than the machine has.
        cards = None if read.single_mig_profile(labels) else read.number(labels, *read.MACHINE_COUNT_KEYS)
    return max(1, offered[resource] // cards) if cards else 1


def _count(
    labels: Labels, units: Mapping[str, Unit], offered: Mapping[str, int], allocatable: Mapping[str, float]
) -> tuple[int | None, int, int]:
    """Physical cards: all of them, those that are split, and those that are lost."""
    # One device plugin offers the same chips under all three names.
    repeats = [name for name in (NEURON_CHIP, NEURON_DEVICE, NEURON_CORE) if name in units][1:]
    counted = {name: unit for name, unit in units.items() if name not in repeats}

    def cards_behind(resources: Mapping[str, float], *, partition: bool) -> int:
        parts = (
            resources.get(name, 0) * unit.fraction
            for name, unit in counted.items()
            if unit.partition == partition
        )
        return math.ceil(round(sum(parts), 6))

    whole, split = cards_behind(offered, partition=False), cards_behind(offered, partition=True)
    healthy = cards_behind(allocatable, partition=False)
    labelled = _labelled_count(labels)
    only_mig = not whole and any(name.startswith("nvidia.com/") for name in units)
    # Slices need not fill their cards, so their number does not tell how many there are.
    if whole + split > MOST_CARDS or (only_mig and not labelled):
        return None, 0, 0
    if split:
        split = max(split, (labelled or 0) - whole)
    elif labelled and labelled > whole and "google.com/tpu" not in units:
        whole = labelled  # A device plugin that restarts forgets the cards that have fallen off the bus.
    return whole + split, split, max(0, whole - healthy)
