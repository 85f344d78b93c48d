"""The GPU resource, and the nodeSelector or affinity, with which a pod asks for the chosen nodes."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpufleet.providers.kubernetes.conventions import INSTANCE_TYPE_KEYS, NodeHandle
from gpufleet.providers.kubernetes.launch.manifests import is_label_value
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.node_filter import (
    PLACE_KEYS,
    Label,
    describe_gpus,
    handle_of,
    hands_out_slices,
    label_with,
)
from gpufleet.sdk import Node, Rejected, Task, canonical_name
from gpufleet.sdk.catalog import known_names, matches, spec

_VENDOR_RESOURCES = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "google": "google.com/tpu",
    "intel": "habana.ai/gaudi",
    "aws": "aws.amazon.com/neuron",
}


class NodeSelection(NamedTuple):
    resource: str | None  # the extended resource to ask for
    device_class: str | None  # or the DRA class
    terms: Sequence[Json]  # a node must meet one of these, if there are any

    def pod_spec(self) -> Json:
        """A plain nodeSelector where one is enough, since people and autoscalers read it more easily."""
        match self.terms:
            case []:
                return {}
            case [{"matchExpressions": needs, **rest}] if not rest and all(
                len(n["values"]) == 1 for n in needs
            ):
                return {"nodeSelector": {need["key"]: need["values"][0] for need in needs}}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(self.terms)}}
        return {"affinity": {"nodeAffinity": required}}


def select_nodes(task: Task, chosen: Sequence[Node], nodes: Sequence[Node]) -> NodeSelection:
    """Select `chosen` out of `nodes` by the labels that they carry, so that new nodes like them count too."""
    handle = handle_of(chosen[0]) if task.gpus else NodeHandle()
    unwanted = _unwanted_nodes(chosen, nodes) if task.gpus else []
    # The values of the model's label, by the other labels that are needed and by its key.
    groups: dict[tuple[tuple[Label, ...], str | None], set[str]] = defaultdict(set)
    by_name = []
    for node in chosen:
        key, value = (task.gpus and handle_of(node).model_label) or (None, "")
        if key is None and unwanted:
            by_name.append({"matchFields": [_named("In", node)]})
        else:
            groups[_other_labels(task, node), key].add(value)
    terms = [
        _term({k: [v] for k, v in others} | ({key: sorted(values)} if key else {}), unwanted)
        for (others, key), values in groups.items()
    ]
    # An empty term stands for a node that needs no selecting.
    return NodeSelection(handle.resource, handle.device_class, [*terms, *by_name] if all(terms) else [])


def select_by_known_labels(task: Task, model: str | None) -> NodeSelection:
    """For a user who may not list nodes: select on every known way to write the model."""
    others = {INSTANCE_TYPE_KEYS[0]: [task.instance_type]} if task.instance_type else {}
    resource = _usual_resource(model, task.gpu_vendor) if task.gpus else None
    if not (task.gpus and (model or task.gpu_memory_gib)):
        return NodeSelection(resource, None, [_term(others)] if others else [])
    labels = _likely_labels(_models_with_memory(model, task.gpu_memory_gib))
    if not labels:
        raise Rejected(f"No node label is known for {describe_gpus(task, model)}", "Check the GPU's name.")
    return NodeSelection(resource, None, [_term({key: values, **others}) for key, values in labels.items()])


def _usual_resource(model: str | None, wanted_vendor: str | None) -> str:
    card = spec(model)
    vendor = (card.vendor if card else wanted_vendor or "nvidia").lower()
    if vendor not in _VENDOR_RESOURCES or vendor != (wanted_vendor or vendor).lower():
        raise Rejected(f"No known {model or 'GPU'} is made by {wanted_vendor}")
    return _VENDOR_RESOURCES[vendor]


def _models_with_memory(model: str | None, least_gib: float | None) -> list[str]:
    if model and not (least_gib and spec(model)):
        return [model]
    cards = (spec(name) for name in known_names() if matches(model, name))
    return [card.name for card in cards if card and (card.memory_gib or 0) >= (least_gib or 0)]


def _other_labels(task: Task, node: Node) -> tuple[Label, ...]:
    place = label_with(task.region, PLACE_KEYS, node)
    return tuple(filter(None, (place, label_with(task.instance_type, INSTANCE_TYPE_KEYS, node))))


def _unwanted_nodes(chosen: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """The nodes that offer the same resource but with another model, or with slices in place of cards."""
    kinds = {(node.gpu_model, hands_out_slices(node)) for node in chosen}
    return [
        node
        for node in nodes
        if node.has_gpus
        and handle_of(node).resource == handle_of(chosen[0]).resource
        and (node.gpu_model, hands_out_slices(node)) not in kinds
    ]


def _term(labels: Mapping[str, list[str]], unwanted: Sequence[Node] = ()) -> Json:
    """One label can stand for two models, as `A100` does for both sizes: such nodes are excluded by name."""
    lookalikes = (n for n in unwanted if all(n.labels.get(key) in values for key, values in labels.items()))
    term = {
        "matchExpressions": [{"key": k, "operator": "In", "values": v} for k, v in labels.items()],
        "matchFields": [_named("NotIn", node) for node in lookalikes],
    }
    return {kind: requirements for kind, requirements in term.items() if requirements}


def _named(operator: str, node: Node) -> Json:
    return {"key": "metadata.name", "operator": operator, "values": [node.name]}


class _Scheme(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    patterns: tuple[str, ...] = ()
    values: tuple[str, ...] = ()


def _likely_labels(models: Sequence[str]) -> dict[str, list[str]]:
    """By label key, the values that a node with one of these models is likely to carry."""
    names = [re.sub(r"^NVIDIA\W+", "", canonical_name(model)).replace(" ", "-") for model in models]
    labels = {}
    for key, scheme in _schemes().items():
        built = (
            pattern.format(name=name, lower=name.lower()) for name in names for pattern in scheme.patterns
        )
        listed = (value for value in scheme.values if any(matches(model, value) for model in models))
        if values := sorted(filter(is_label_value, {*built, *listed})):
            labels[key] = values
    return labels


@cache
def _schemes() -> Mapping[str, _Scheme]:
    document = tomllib.loads(Path(__file__).with_name("gpu_labels.toml").read_text(encoding="utf-8"))
    return msgspec.convert(document, dict[str, _Scheme])
