"""What a node's labels say about it. Each node is read alone: one cluster can mix every scheme."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpufleet.providers.kubernetes.conventions import INSTANCE_TYPE_KEYS, SPOT_LABELS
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


class Model(NamedTuple):
    name: str
    label: tuple[str, str]  # as the node carries it


def read_model(labels: Labels) -> Model | None:
    """A name that the catalog knows if any label gives one, or else the first label's own."""
    named = [
        Model(model_named(key, labels[key], memory_gib(labels)), (key, labels[key])) for key in _keys(labels)
    ]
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


def is_spot(labels: Labels) -> bool:
    return any(labels.get(key) == value for key, value in SPOT_LABELS.items())


def first(labels: Labels, *keys: str) -> str | None:
    return next(filter(None, map(labels.get, keys)), None)


def number(labels: Labels, *keys: str, unit: str = "") -> int | None:
    """The first of these labels, if it is a whole number above zero."""
    digits = (first(labels, *keys) or "").removesuffix(unit)
    return int(digits) or None if digits.isdecimal() else None


def _keys(labels: Labels) -> list[str]:
    return [key for key in MODEL_KEYS if labels.get(key)]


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
