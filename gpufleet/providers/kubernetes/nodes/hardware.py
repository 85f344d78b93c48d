"""A node's cards, from its labels, annotations and resources. One cluster can mix schemes."""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import TypeVar

import msgspec

from gpufleet.providers.kubernetes.conventions import HOSTNAME_LABEL
from gpufleet.providers.kubernetes.nodes.counting import (
    Conflict,
    Evidence,
    Tally,
    count_family,
    is_outdated,
    read_claim,
)
from gpufleet.providers.kubernetes.nodes.labels import Labels, memory_gib, model_named, number, read_model
from gpufleet.providers.kubernetes.nodes.registers import Register, read_register
from gpufleet.providers.kubernetes.resources import NVIDIA_GPU, Unit, accelerators
from gpufleet.providers.kubernetes.schemes import resource_scheme, schemes
from gpufleet.sdk.catalog import mig_size, spec

ValueT = TypeVar("ValueT")

_FAMILY_MODELS = {"tpu": "TPU", "gaudi": "Gaudi", "neuron": "Neuron"}
_GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"
_WORKLOAD_CONFIG = "nvidia.com/gpu.workload.config"
# These differ between the nodes of one pool, and say nothing of their cards.
_LABELS_OF_ONE_NODE = frozenset({HOSTNAME_LABEL, "nvidia.com/gfd.timestamp"})

_Items = tuple[tuple[str, ValueT], ...]


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    """A node's accelerators, used or not."""

    model: str | None = None
    model_label: tuple[str, str] | None = None
    memory_gib: float | None = None
    count: int | None = 0  # physical cards; None where that cannot be derived
    doubt: str | None = None  # why not
    split: int = 0  # how many of them are cut into partitions
    lost: int = 0  # how many of them the device plugin has withdrawn
    units: Mapping[str, Unit] = {}  # by resource
    limits: Mapping[str, int] = {}  # by resource: how much of it is real, where more is on offer
    slices: Mapping[str, int] = {}  # how many of each kind are on offer
    resource: str | None = None  # what a launch asks for: whole cards, if the node has any
    register: Register | None = None  # set where a scheduler hands out parts of these cards
    uncounted: tuple[str, ...] = ()  # resources of an integrated GPU, beside the cards
    device_class: str | None = None  # set where the cards are offered through DRA
    unadvertised: bool = False  # labels show cards that neither a device plugin nor DRA offers


def read_hardware(
    labels: Labels,
    annotations: Mapping[str, str],
    capacity: Mapping[str, float],
    allocatable: Mapping[str, float],
) -> Hardware:
    """The nodes of a pool are alike, so they are read once and share the result."""
    registers = (key for scheme in schemes().registers for key in scheme.annotations)
    return _read_hardware(
        tuple([label for label in labels.items() if label[0] not in _LABELS_OF_ONE_NODE]),
        tuple([(key, annotations[key]) for key in registers if key in annotations]) if annotations else (),
        _extended_resources(capacity),
        _extended_resources(allocatable),
    )


def _extended_resources(amounts: Mapping[str, float]) -> _Items[float]:
    return tuple([amount for amount in amounts.items() if "/" in amount[0]])


@lru_cache(maxsize=256)
def _read_hardware(
    label_items: _Items[str], registers: _Items[str], installed: _Items[float], on_offer: _Items[float]
) -> Hardware:
    labels, annotations = dict(label_items), dict(registers)
    capacity, allocatable = dict(installed), dict(on_offer)
    families = _by_family(dict(accelerators({**allocatable, **capacity})))
    uncounted = tuple(families.pop("intel")) if _intel_is_integrated(families, labels) else ()
    offered = {name: amount for resources in families.values() for name, amount in resources.items()}
    register = read_register(annotations, offered or capacity)
    if register and offered and is_outdated(register, offered[register.resource], labels):
        register = None
    model = read_model(labels, _other_names(register, offered))
    name = model.name if model else next(filter(None, map(_FAMILY_MODELS.get, families)), None)
    memory = memory_gib(labels, name, register.cards[0].type if register and register.cards else "")
    described = Hardware(
        model=name, model_label=model.label if model else None, memory_gib=memory, uncounted=uncounted
    )
    evidence = Evidence(labels, capacity, allocatable, register, name)
    if not offered:
        return _unadvertised(described, evidence)
    tallies = [
        count_family(family, resources, evidence, is_first=not place)
        for place, (family, resources) in enumerate(families.items())
    ]
    units = {resource: unit for tally in tallies for resource, unit in tally.units.items()}
    doubt = next(filter(None, (tally.doubt for tally in tallies)), None)
    total = Tally(units, None) if doubt else _sum(tallies)
    return msgspec.structs.replace(
        described,
        count=total.count,
        doubt=doubt,
        split=total.split,
        lost=total.lost,
        units=units,
        limits=total.limits,
        slices={unit.slice: int(allocatable.get(it, 0)) for it, unit in units.items() if unit.slice},
        resource=_resource_for_launches(units, labels),
        register=register if register and register.cards else None,
    )


def memory_of_unit(hardware: Hardware, resource: str, card_gib: float, labels: Labels) -> float:
    """Partitions and MPS divide a card's memory. Time-slicing does not."""
    unit = hardware.units.get(resource, Unit())
    if size := mig_size(unit.slice or ""):
        return size.memory_gib
    is_mps = labels.get(f"{NVIDIA_GPU}.sharing-strategy") == "mps" or labels.get(_GKE_SHARING) == "mps"
    if unit.slice and is_mps and not hardware.register:
        factor = number(labels, *(key.format(resource=NVIDIA_GPU) for key in schemes().sharing.factors))
        return card_gib * unit.fraction or card_gib / (factor or 1)
    return card_gib * unit.fraction if unit.partition else card_gib


def _by_family(offered: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """In the order of the schemes."""
    families: dict[str, dict[str, int]] = {}
    found = [(name, scheme) for name in offered if (scheme := resource_scheme(name))]
    if len(found) > 1:
        found.sort(key=lambda it: schemes().resources.index(it[1]))
    for name, scheme in found:
        families.setdefault(scheme.family, {})[name] = offered[name]
    return families


def _intel_is_integrated(families: Collection[str], labels: Labels) -> bool:
    """Whether the node has other cards too, even if their device plugin is down."""
    if "intel" not in families:
        return False
    model = read_model(labels)
    card = spec(model.name) if model else None
    return len(families) > 1 or (card is not None and card.vendor.lower() != "intel")


def _other_names(register: Register | None, offered: Mapping[str, int]) -> Iterator[str]:
    if register and register.cards and (registered := register.cards[0].model):
        yield registered
    for resource in offered:
        scheme = resource_scheme(resource)
        if scheme and (scheme.for_vms or scheme.named):
            name = model_named("", resource.partition("/")[2])
            if spec(name):
                yield name


def _unadvertised(described: Hardware, evidence: Evidence) -> Hardware:
    try:
        claim = read_claim("nvidia", evidence)
    except Conflict as conflict:
        return msgspec.structs.replace(described, count=None, doubt=str(conflict), unadvertised=True)
    if not (claim or described.model):
        return described
    return msgspec.structs.replace(described, count=claim.cards if claim else None, unadvertised=True)


def _sum(tallies: list[Tally]) -> Tally:
    return Tally(
        {},
        sum(tally.count or 0 for tally in tallies),
        sum(tally.split for tally in tallies),
        sum(tally.lost for tally in tallies),
        {name: limit for tally in tallies for name, limit in tally.limits.items()},
    )


def _resource_for_launches(units: Mapping[str, Unit], labels: Labels) -> str | None:
    if labels.get(_WORKLOAD_CONFIG, "").startswith("vm-"):
        return None
    usable = [
        it
        for it in units
        if (scheme := resource_scheme(it)) and not (scheme.for_vms or scheme.other_scheduler)
    ]
    return min(usable, key=lambda name: units[name].slice is not None, default=None)
