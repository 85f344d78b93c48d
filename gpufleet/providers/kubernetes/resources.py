"""Quantities (`500m`, `1.5Gi`), which resources are accelerators, and how much of each a pod holds."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from gpufleet.providers.kubernetes.nodes.labels import model_named, vgpu_gib
from gpufleet.providers.kubernetes.objects import PodSpec, Quantities, Resources
from gpufleet.providers.kubernetes.schemes import resource_scheme
from gpufleet.sdk.catalog import mig_size
from gpufleet.sdk.catalog import spec as card_spec

GIB = 2**30

_LARGEST = 2.0**63  # The scheduler counts no further, and sums of larger amounts could be infinite.
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d{1,3})|([KMGTPE]i|[numkMGTPE]))?", re.ASCII)
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}
NVIDIA_GPU = "nvidia.com/gpu"
SHARED_SUFFIX = ".shared"
UNKNOWN_SIZE = 0  # as a fraction of a card
MIG_COMPUTE_SLICES = 7

_MIG_BACKED_VGPU = re.compile(r"-([1-7])-\d+[ABCQ]$")
_MOST_SMALLEST_VGPUS = 32  # of 1 GiB, however large the card
_AMD_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_VENDOR_RESOURCES = {
    "nvidia": NVIDIA_GPU,
    "amd": "amd.com/gpu",
    "google": "google.com/tpu",
    "intel": "habana.ai/gaudi",
    "aws": "aws.amazon.com/neuron",
}
_POD_LEVEL = ("cpu", "memory", "hugepages-")


@lru_cache(maxsize=4096)
def parse_quantity(quantity: str | float) -> float | None:
    """None for anything that the API server would refuse."""
    parts = _QUANTITY.fullmatch(str(quantity).strip())
    if parts is None:
        return None
    number, exponent, suffix = parts.groups("")
    value = float(Decimal(f"{number}e{exponent or 0}") * _FACTORS[suffix])
    return max(-_LARGEST, min(value, _LARGEST))


def amounts(quantities: Quantities) -> dict[str, float]:
    """A resource list as numbers."""
    return {name: amount for name, text in quantities.items() if (amount := parse_quantity(text)) is not None}


class Unit(NamedTuple):
    """One unit of an accelerator resource."""

    fraction: float = 1  # of a physical card, or UNKNOWN_SIZE
    slice: str | None = None  # None for a whole card
    partition: bool = False  # it comes from a card that is split up, and so cannot be had whole


@lru_cache(maxsize=1024)
def nominal_unit(resource: str) -> Unit | None:
    """A resource's unit by its name alone, or None if it is no accelerator. A node's labels may refine it."""
    scheme, name = resource_scheme(resource), resource.partition("/")[2]
    match scheme and scheme.unit:
        case None:
            return None
        case "mig":
            return mig_unit(name.removeprefix("mig-"))
        case "amd":
            return amd_unit(name)
        case "vgpu":
            return Unit(_vgpu_fraction(name), name, partition=True)
        case "share" if scheme and scheme.usual_shares:
            return Unit(1 / scheme.usual_shares, name)
        case "share":
            return Unit(
                1 if name.endswith((SHARED_SUFFIX, "-number", "vgpu", ".hami")) else UNKNOWN_SIZE, name
            )
    return Unit()


def _vgpu_fraction(profile: str) -> float:
    """A card holds vGPUs of one size, and what does not fit is unused."""
    card, size = card_spec(model_named("", profile)), vgpu_gib(profile)
    if not (card and card.memory_gib and size):
        return UNKNOWN_SIZE
    fitting = min(card.memory_gib, _MOST_SMALLEST_VGPUS) if size == 1 else card.memory_gib // size
    if backed := _MIG_BACKED_VGPU.search(profile):
        fitting = min(fitting, MIG_COMPUTE_SLICES // int(backed[1]))
    return 1 / max(1, fitting)


def mig_unit(profile: str, compute_slices: int = MIG_COMPUTE_SLICES) -> Unit:
    size = mig_size(profile)
    return Unit(min(1, (size.compute if size else 1) / compute_slices), f"mig-{profile}", partition=True)


def amd_unit(mode: str) -> Unit | None:
    """For a partition mode such as `cpx_nps4`."""
    parts = _AMD_PARTITIONS.get(mode.partition("_")[0])
    if parts is None:
        return None
    return Unit() if parts == 1 else Unit(1 / parts, mode, partition=True)


def vendor_resource(vendor: str) -> str | None:
    """The usual one for a card of this vendor, as the catalog names it."""
    return _VENDOR_RESOURCES.get(vendor.lower())


def accelerators(requests: Mapping[str, float]) -> tuple[tuple[str, int], ...]:
    return tuple([(name, int(n)) for name, n in requests.items() if n >= 1 and nominal_unit(name)])


def pod_requests(spec: PodSpec) -> dict[str, float]:
    """The scheduler's formula: the larger of what a pod needs while it starts and once it runs."""
    if len(spec.containers) == 1 and not (spec.init_containers or spec.resources or spec.overhead):
        return _requested(spec.containers[0].resources)
    running: dict[str, float] = {}
    starting: dict[str, float] = {}
    for container in spec.init_containers:
        with_sidecars = _plus(running, _requested(container.resources))
        if container.is_sidecar:
            running = with_sidecars
        else:
            starting = _larger(starting, with_sidecars)
    for container in spec.containers:
        running = _plus(running, _requested(container.resources))
    total = _larger(running, starting) if starting else running
    if spec.resources:
        whole_pod = amounts(spec.resources.requests)
        total |= {name: amount for name, amount in whole_pod.items() if name.startswith(_POD_LEVEL)}
    return _plus(total, amounts(spec.overhead)) if spec.overhead else total


def _requested(resources: Resources) -> dict[str, float]:
    # The API server copies limits to requests on pods, but not in templates.
    return amounts({**resources.limits, **resources.requests})


def _plus(left: dict[str, float], right: dict[str, float]) -> dict[str, float]:
    return left | {name: left.get(name, 0) + amount for name, amount in right.items()} if left else right


def _larger(left: dict[str, float], right: dict[str, float]) -> dict[str, float]:
    return left | {name: max(left.get(name, 0), amount) for name, amount in right.items()}
