"""A node's cards, from its labels and resources. Each node is read alone: one cluster can mix schemes."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from gpufleet.providers.kubernetes.conventions import INSTANCE_TYPE_KEYS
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
from gpufleet.sdk import canonical_name
from gpufleet.sdk.catalog import spec

Labels = Mapping[str, str]

PRODUCT = "nvidia.com/gpu.product"
# The most specific first.
MODEL_KEYS = (
    PRODUCT,
    "amd.com/gpu.product-name",
    "gpu.nvidia.com/class",
    "gpu.nvidia.com/model",
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-tpu-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "karpenter.k8s.aws/instance-accelerator-name",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "nebius.com/gpu-name",
    "skypilot.co/accelerator",
    "amd.com/gpu.device-id",
)
# Set by a cloud from the machine's type, so they count physical cards however those are split.
MACHINE_COUNT_KEYS = (
    "gpu.nvidia.com/count",
    "cloud.google.com/gke-accelerator-count",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
)

_LOCAL_MEANINGS = {
    ("cloud.google.com/gke-accelerator", "nvidia-tesla-a100"): "A100-40GB",
    ("nebius.com/gpu-name", "RTX6000"): "RTX-PRO-6000",
}
_AMD_DEVICE_IDS = {"74a0": "MI300A", "74a1": "MI300X", "74b5": "MI300X", "74a5": "MI325X", "740f": "MI210"}
_OLD_AMD_KEY = re.compile(r"beta\.amd\.com/gpu\.(?:product-name|device-id)\.(.+)")
# Plain EKS node groups carry no model label.
_EC2_FAMILIES = {
    "p3": "V100-16GB-SXM",
    "p3dn": "V100-32GB-SXM",
    "p4d": "A100-40GB-SXM",
    "p4de": "A100-80GB-SXM",
    "p5": "H100-SXM",
    "p5e": "H200",
    "p5en": "H200",
    "p6-b200": "B200",
    "g4dn": "T4",
    "g5": "A10G",
    "g5g": "T4G",
    "g6": "L4",
    "gr6": "L4",
    "g6e": "L40S",
    "trn1": "Trainium",
    "trn1n": "Trainium",
    "trn2": "Trainium2",
    "inf1": "Inferentia",
    "inf2": "Inferentia2",
}

MOST_CARDS = 1024  # A larger count on one node is taken as unknown.
_VENDORS_MODELS = {"google.com": "TPU", "habana.ai": "Gaudi", "aws.amazon.com": "Neuron"}
_A30_COMPUTE_SLICES = 4


class Model(NamedTuple):
    name: str
    label: tuple[str, str]  # as the node carries it


def read_model(labels: Labels) -> Model | None:
    """A name that the catalog knows if any label gives one, or else the first label's own."""
    found = ((key, value) for key in MODEL_KEYS if (value := labels.get(key)))
    named = [Model(model_named(*label, memory_gib(labels)), label) for label in found]
    candidates = [*named, *_implied_models(labels)]
    return next((model for model in candidates if spec(model.name)), named[0] if named else None)


def model_named(key: str, value: str, memory: float | None = None) -> str:
    """The physical card behind a model label's value."""
    product = value.removesuffix("-SHARED").partition("-MIG-")[0]
    return canonical_name(_LOCAL_MEANINGS.get((key, value)) or _AMD_DEVICE_IDS.get(value, product), memory)


def memory_gib(labels: Labels) -> float | None:
    """Per card. Karpenter's label is left out: it has held the total of the node."""
    if (mebibytes := number(labels, "nvidia.com/gpu.memory")) and not single_mig_profile(labels):
        return mebibytes / 1024
    return number(labels, "gpu.nvidia.com/vram") or number(labels, "amd.com/gpu.vram", unit="G")


def single_mig_profile(labels: Labels) -> str | None:
    """Set where `nvidia.com/gpu` counts MIG slices."""
    profile = labels.get(PRODUCT, "").removesuffix("-SHARED").partition("-MIG-")[2]
    return profile or labels.get("cloud.google.com/gke-gpu-partition-size") or None


def first(labels: Labels, *keys: str) -> str | None:
    return next(filter(None, map(labels.get, keys)), None)


def number(labels: Labels, *keys: str, unit: str = "") -> int | None:
    """The first of these labels, if it is a whole number above zero."""
    digits = (first(labels, *keys) or "").removesuffix(unit)
    return int(digits) or None if digits.isdecimal() else None


def _implied_models(labels: Labels) -> Iterator[Model]:
    for key, value in labels.items():
        if key.startswith("beta.amd.com/") and (old := _OLD_AMD_KEY.fullmatch(key)):
            yield Model(model_named(key, old[1]), (key, value))
    for key in INSTANCE_TYPE_KEYS:
        machine = labels.get(key, "")
        if model := _EC2_FAMILIES.get(machine.partition(".")[0]):
            yield Model(model, (key, machine))
        elif machine.startswith("Standard_N"):  # Azure spells it out: Standard_NC24ads_A100_v4
            yield Model(canonical_name(machine), (key, machine))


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
    model = read_model(labels)
    by_vendor = filter(None, (_VENDORS_MODELS.get(resource.partition("/")[0]) for resource in offered))
    name = model.name if model else next(by_vendor, None)
    known = spec(name)
    described = Hardware(
        model=name,
        model_label=model.label if model else None,
        memory_gib=(known.memory_gib if known else None) or memory_gib(labels),
    )
    if not offered:
        count = _labelled_count(labels)
        has_cards = bool(count or model)
        return msgspec.structs.replace(described, count=count if has_cards else 0, unadvertised=has_cards)
    units = {resource: _unit(resource, labels, offered, name) for resource in offered}
    count, split, lost = _count(labels, units, offered, allocatable)
    slices = {unit.slice: int(allocatable.get(it, 0)) for it, unit in units.items() if unit.slice}
    return msgspec.structs.replace(described, count=count, split=split, lost=lost, units=units, slices=slices)


def _labelled_count(labels: Labels) -> int | None:
    # Under MIG's single strategy, feature discovery counts slices.
    discovered = None if single_mig_profile(labels) else number(labels, "nvidia.com/gpu.count")
    count = number(labels, *MACHINE_COUNT_KEYS) or discovered
    return count if count and count <= MOST_CARDS else None


def _unit(resource: str, labels: Labels, offered: Mapping[str, int], model: str | None) -> Unit:
    unit = nominal_unit(resource) or Unit()
    if resource == "amd.com/gpu":
        return amd_unit(labels.get("amd.com/compute-memory-partition", "")) or unit
    if resource == NEURON_CORE and (chips := offered.get(NEURON_CHIP) or offered.get(NEURON_DEVICE)):
        return unit._replace(fraction=chips / offered[resource])
    if not resource.startswith("nvidia.com/"):
        return unit
    named = unit.slice if unit.partition else None
    profile = named.removeprefix("mig-") if named else single_mig_profile(labels)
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
    stated = number(labels, f"{plain}.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu")
    if stated or plain != NVIDIA_GPU:
        return stated or 1
    if resource != plain or labels.get(PRODUCT, "").endswith("-SHARED"):
        cards = _labelled_count(labels)
    else:  # Without feature discovery, the only sign of sharing is more on offer than the machine has.
        cards = None if single_mig_profile(labels) else number(labels, *MACHINE_COUNT_KEYS)
    return max(1, offered[resource] // cards) if cards else 1


def _count(
    labels: Labels, units: Mapping[str, Unit], offered: Mapping[str, int], allocatable: Mapping[str, float]
) -> tuple[int | None, int, int]:
    """Physical cards: all of them, those that are split, and those that are lost."""
    # One device plugin offers the same chips under all three names.
    repeats = [name for name in (NEURON_CHIP, NEURON_DEVICE, NEURON_CORE) if name in units][1:]
    counted = {name: unit for name, unit in units.items() if name not in repeats}

    def cards_behind(resources: Mapping[str, float], *, partition: bool) -> int:
        kind = {name: unit for name, unit in counted.items() if unit.partition == partition}
        return math.ceil(round(sum(resources.get(name, 0) * unit.fraction for name, unit in kind.items()), 6))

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
