"""The nodes that could run a task, and the resource and selector with which a pod asks for them."""

import math
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpufleet.providers.kubernetes.conventions import (
    HOSTNAME_LABEL,
    INSTANCE_TYPE_KEYS,
    REGION_KEYS,
    ZONE_KEYS,
    NodeHandle,
)
from gpufleet.providers.kubernetes.launch.manifests import is_label_value
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.nodes.hardware import memory_of_unit
from gpufleet.providers.kubernetes.nodes.labels import PRODUCT
from gpufleet.providers.kubernetes.nodes.record import ListedNode
from gpufleet.providers.kubernetes.resources import GIB, nominal_unit, vendor_resource
from gpufleet.sdk import Node, Rejected, Task, canonical_name
from gpufleet.sdk.catalog import known_names, matches, spec
from gpufleet.sdk.text import counted

Label = tuple[str, str]

PLACE_KEYS = (*REGION_KEYS, *ZONE_KEYS)
MIG_PREFIX = "nvidia.com/mig-"


def filter_nodes(task: Task, model: str | None, nodes: Sequence[Node]) -> list[Node]:
    """Busy nodes included. All offer the same GPU resource or DRA class, since a pod can request only one."""
    suitable = [_with_fitting_slice(node, task) for node in nodes]
    asked: list[str] = []
    for need, meets in _needs(task, model):
        asked.append(need)
        suitable = [node for node in suitable if meets(node)]
        if not suitable:
            raise Rejected(f"No node has {' and '.join(asked)}", "Ask for less, or launch elsewhere.")
    if not task.gpus:
        return suitable
    # An offer for `H100` is for the nodes with exactly that model, if there are any, not for every variant.
    suitable = [node for node in suitable if node.gpu_model == model] or suitable
    suitable = [node for node in suitable if not hands_out_slices(node)] or suitable
    pools = defaultdict(list)
    for node in suitable:
        pools[node.handle.resource, node.handle.device_class].append(node)
    return max(pools.values(), key=lambda pool: (sum(_free(n) >= task.gpus for n in pool), len(pool)))


def _free(node: Node) -> int:
    """Cards, or the slices or shares that a launch would ask it for."""
    supply = node.handle.supplies.get(node.handle.resource)
    return supply.free if supply and node.status == "ready" and hands_out_slices(node) else node.counts.free


def hands_out_slices(node: Node) -> bool:
    """Whether a pod that asks this node for a GPU gets a MIG slice or a time-share."""
    handle: NodeHandle = node.handle
    if not (node.slices and handle.resource) or handle.shares_by_part:
        return False
    unit = nominal_unit(handle.resource)
    return bool(unit and unit.slice) or handle.allocatable.get(handle.resource, 0) > node.counts.total


def label_with(value: str | None, keys: Sequence[str], node: Node) -> Label | None:
    """The first of these labels that has this value on the node, spelt as it is there."""
    carried = ((key, node.labels[key]) for key in keys if key in node.labels)
    return next((label for label in carried if value and label[1].casefold() == value.casefold()), None)


def describe_gpus(task: Task, model: str | None) -> str:
    memory = f"of {task.gpu_memory_gib:g} GiB or more" if task.gpu_memory_gib else None
    return " ".join(filter(None, (f"{math.ceil(task.gpus)} x", task.gpu_vendor, model or "GPU", memory)))


def _needs(task: Task, model: str | None) -> Iterator[tuple[str, Callable[[Node], object]]]:
    def has(resource: str, amount: float) -> Callable[[Node], object]:
        return lambda node: node.handle.allocatable.get(resource, amount) >= amount

    if task.gpus:
        yield describe_gpus(task, model), lambda node: _has_gpus(node, task, model)
    if task.region:
        yield f"the region {task.region}", lambda node: label_with(task.region, PLACE_KEYS, node)
    if kind := task.instance_type:
        yield f"the instance type {kind}", lambda node: label_with(kind, INSTANCE_TYPE_KEYS, node)
    if cpus := task.cpus:
        yield counted(cpus, "CPU"), has("cpu", cpus)
    if memory := task.memory_gib:
        yield f"{memory:g} GiB of memory", has("memory", memory * GIB)
    if disk := task.disk_gib:
        yield f"{disk:g} GiB of disk", has("ephemeral-storage", disk * GIB)


def _has_gpus(node: Node, task: Task, model: str | None) -> bool:
    handle, card = node.handle, spec(node.gpu_model)
    offered = 0 if handle.shares_by_part else handle.allocatable.get(handle.resource or "", 0)
    units = max(node.counts.total, offered)
    return (
        bool(handle.resource or handle.device_class)
        and matches(model, node.gpu_model)
        and all(matches(task.gpu_model, part.gpu_model) for part in node.by_model)  # A pod may get any.
        and units >= task.gpus
        and _memory_of_one(node, handle.resource) >= (task.gpu_memory_gib or 0)
        and (task.gpu_vendor is None or (card is not None and card.vendor.lower() == task.gpu_vendor.lower()))
    )


def _memory_of_one(node: Node, resource: str | None) -> float:
    """The GiB that a pod is sure to get with one of this resource, or 0 if that is not known."""
    card = spec(node.gpu_model)
    marketed = (card and card.memory_gib) or 0
    whole = min((gpu.memory_gib for gpu in node.cards or () if gpu.memory_gib), default=marketed)
    if isinstance(node.handle, ListedNode) and resource:
        return memory_of_unit(node.handle.hardware, resource, whole, node.labels)
    return whole


def _with_fitting_slice(node: Node, task: Task) -> Node:
    """Where a node has only slices, the smallest kind that is large enough, and free if any is."""
    handle = node.handle
    if not (task.gpus and isinstance(handle, ListedNode) and hands_out_slices(node)):
        return node
    fitting = [
        (supply.free < task.gpus, memory, name)
        for name, supply in handle.supplies.items()
        if name == handle.resource or name.startswith(MIG_PREFIX)
        if (memory := _memory_of_one(node, name)) >= (task.gpu_memory_gib or 0)
        and (supply.total or 0) >= task.gpus
    ]
    return replace(node, handle=replace(handle, resource=min(fitting)[-1])) if fitting else node


class NodeSelection(NamedTuple):
    resource: str | None  # the extended resource to ask for
    device_class: str | None  # or the DRA class
    terms: Sequence[Json]  # a node must meet one of these, if there are any

    def avoiding(self, faulty: Sequence[Node]) -> "NodeSelection":
        """By hostname label where there is one: Karpenter adds no node for a pod with `matchFields`."""
        if not faulty:
            return self
        hostnames = sorted({node.labels[HOSTNAME_LABEL] for node in faulty if HOSTNAME_LABEL in node.labels})
        rules = {
            "matchExpressions": _none_of(HOSTNAME_LABEL, hostnames),
            "matchFields": [_named("NotIn", node) for node in faulty if HOSTNAME_LABEL not in node.labels],
        }
        terms = ({kind: [*term.get(kind, ()), *rules[kind]] for kind in rules} for term in self.terms or [{}])
        return self._replace(terms=[{kind: some for kind, some in term.items() if some} for term in terms])

    def pod_spec(self) -> Json:
        """A plain nodeSelector where one is enough, since people and autoscalers read it more easily."""
        match self.terms:
            case []:
                return {}
            case [{"matchExpressions": needs, **rest}] if not rest and all(
                n["operator"] == "In" and len(n["values"]) == 1 for n in needs
            ):
                return {"nodeSelector": {need["key"]: need["values"][0] for need in needs}}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(self.terms)}}
        return {"affinity": {"nodeAffinity": required}}


def select_nodes(task: Task, chosen: Sequence[Node], nodes: Sequence[Node]) -> NodeSelection:
    """Select `chosen` out of `nodes` by the labels that they carry, so that new nodes like them count too."""
    handle = chosen[0].handle if task.gpus else NodeHandle()
    unwanted = _unwanted_nodes(chosen, nodes) if task.gpus else []
    products = {node.labels.get(PRODUCT) for node in chosen}
    # The values of the model's label, by the other labels that are needed and by its key.
    groups: dict[tuple[tuple[Label, ...], str | None], set[str]] = defaultdict(set)
    by_name = []
    for node in chosen:
        key, value = (task.gpus and node.handle.model_label) or (None, "")
        if key is None and unwanted:
            by_name.append({"matchFields": [_named("In", node)]})
        else:
            place = label_with(task.region, PLACE_KEYS, node)
            machine = label_with(task.instance_type, INSTANCE_TYPE_KEYS, node)
            groups[tuple(filter(None, (place, machine))), key].add(value)
    terms = [
        _term({k: [v] for k, v in others} | ({key: sorted(values)} if key else {}), unwanted, products)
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
    resource = vendor_resource(vendor)
    if resource is None or vendor != (wanted_vendor or vendor).lower():
        raise Rejected(f"No known {model or 'GPU'} is made by {wanted_vendor}")
    return resource


def _models_with_memory(model: str | None, least_gib: float | None) -> list[str]:
    if model and not (least_gib and spec(model)):
        return [model]
    cards = (spec(name) for name in known_names() if matches(model, name))
    return [card.name for card in cards if card and (card.memory_gib or 0) >= (least_gib or 0)]


def _unwanted_nodes(chosen: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """The nodes that offer the same resource but with another model, or with slices in place of cards."""
    kinds = set(map(_kind, chosen))
    return [
        node
        for node in nodes
        if node.has_gpus and node.handle.resource == chosen[0].handle.resource and _kind(node) not in kinds
    ]


def _kind(node: Node) -> tuple[str | None, bool, float]:
    """A vGPU or a slice has its card's model, and less memory."""
    return node.gpu_model, hands_out_slices(node), _memory_of_one(node, node.handle.resource)


def _term(
    labels: Mapping[str, list[str]], unwanted: Sequence[Node] = (), products: Container[str | None] = ()
) -> Json:
    """One label can stand for two models, as `A100` does for both sizes.

    Such nodes are excluded by a product that is none of the wanted `products`, or else by name.
    """
    lookalikes = [n for n in unwanted if all(n.labels.get(key) in values for key, values in labels.items())]
    others = sorted({it for node in lookalikes if (it := node.labels.get(PRODUCT)) and it not in products})
    rules = [{"key": k, "operator": "In", "values": v} for k, v in labels.items()]
    term = {
        "matchExpressions": rules + _none_of(PRODUCT, others),
        "matchFields": [
            _named("NotIn", node) for node in lookalikes if node.labels.get(PRODUCT) not in others
        ],
    }
    return {kind: requirements for kind, requirements in term.items() if requirements}


def _none_of(key: str, values: list[str]) -> list[Json]:
    return [{"key": key, "operator": "NotIn", "values": values}] if values else []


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
        built = (form.format(name=name, lower=name.lower()) for name in names for form in scheme.patterns)
        listed = (value for value in scheme.values if any(matches(model, value) for model in models))
        if values := sorted(filter(is_label_value, {*built, *listed})):
            labels[key] = values
    return labels


@cache
def _schemes() -> Mapping[str, _Scheme]:
    document = tomllib.loads(Path(__file__).with_name("gpu_labels.toml").read_text(encoding="utf-8"))
    return msgspec.convert(document, dict[str, _Scheme])
