"""Which nodes a task may use, and how its pod asks for them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufleet.catalogs.gpus import known_names, matches, spec
from gpufleet.errors import Rejected
from gpufleet.model import Node, Task
from gpufleet.providers.kubernetes.conventions import NodeHandle
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.spellings import likely_labels
from gpufleet.providers.kubernetes.quantities import GIB
from gpufleet.text import counted

_PLACE_LABELS = tuple(
    f"{prefix}/{level}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for level in ("region", "zone")
)
_INSTANCE_TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
_VENDOR_RESOURCES = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "google": "google.com/tpu",
    "intel": "habana.ai/gaudi",
    "aws": "aws.amazon.com/neuron",
}


class Selection(NamedTuple):
    resource: str | None  # the extended resource to ask for
    device_class: str | None  # or the DRA class
    terms: Sequence[Json]  # a node must meet one of these, if there are any

    def pod_spec(self) -> Json:
        """A plain nodeSelector where that says it all, since it is what people and autoscalers read."""
        match self.terms:
            case []:
                return {}
            case [{"matchExpressions": needs, **rest}] if not rest and all(
                len(n["values"]) == 1 for n in needs
            ):
                return {"nodeSelector": {need["key"]: need["values"][0] for need in needs}}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(self.terms)}}
        return {"affinity": {"nodeAffinity": required}}


def handle_of(node: Node) -> NodeHandle:
    return node.handle if isinstance(node.handle, NodeHandle) else NodeHandle()


def suitable_nodes(task: Task, model: str | None, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that could run one rank once they are free. All offer their GPUs in the same way."""
    suitable = list(nodes)
    asked: list[str] = []
    for need, meets in _needs(task, model):
        asked.append(need)
        suitable = [node for node in suitable if meets(node)]
        if not suitable:
            raise Rejected(f"No node has {' and '.join(asked)}", "Ask for less, or launch elsewhere.")
    if not task.gpus:
        return suitable
    # An offer for `H100` is for the nodes that go by that name, if there are any, not for every variant.
    suitable = [node for node in suitable if node.gpu_model == model] or suitable
    pools = defaultdict(list)
    for node in suitable:
        pools[handle_of(node).resource, handle_of(node).device_class].append(node)
    return max(pools.values(), key=lambda pool: (sum(n.counts.free >= task.gpus for n in pool), len(pool)))


def in_place(place: str, nodes: Sequence[Node]) -> bool:
    """Whether some node is in this region or zone."""
    return any(_label_with(place, _PLACE_LABELS, node) for node in nodes)


def select_nodes(task: Task, chosen: Sequence[Node], nodes: Sequence[Node]) -> Selection:
    """Select `chosen` out of `nodes` by the labels that they carry, so that new nodes like them count too."""
    # By the other labels that are needed and the key of the model's label: its values.
    groups: dict[tuple[tuple[tuple[str, str], ...], str | None], set[str]] = defaultdict(set)
    by_name = []
    for node in chosen:
        others = (
            _label_with(task.region, _PLACE_LABELS, node),
            _label_with(task.instance_type, _INSTANCE_TYPE_LABELS, node),
        )
        key, value = (task.gpus and handle_of(node).model_label) or (None, "")
        if task.gpus and key is None and any(map(_differs_from(chosen), nodes)):
            by_name.append({"matchFields": [_named("In", node)]})
        else:
            groups[tuple(filter(None, others)), key].add(value)
    terms = [
        _term({**{k: [v] for k, v in others}, **({key: sorted(values)} if key else {})}, chosen, nodes)
        for (others, key), values in groups.items()
    ]
    terms = [*terms, *by_name] if all(terms) else []
    if not task.gpus:
        return Selection(None, None, terms)
    return Selection(handle_of(chosen[0]).resource, handle_of(chosen[0]).device_class, terms)


def select_unseen(task: Task, model: str | None) -> Selection:
    """For a user who may not list nodes: select on every known way to write the model."""
    others = {_INSTANCE_TYPE_LABELS[0]: [task.instance_type]} if task.instance_type else {}
    if not task.gpus:
        return Selection(None, None, [_term(others)] if others else [])
    card = spec(model)
    vendor = (card.vendor if card else task.gpu_vendor or "nvidia").lower()
    if vendor not in _VENDOR_RESOURCES or vendor != (task.gpu_vendor or vendor).lower():
        raise Rejected(f"No known {model or 'GPU'} is made by {task.gpu_vendor}")
    resource = _VENDOR_RESOURCES[vendor]
    if model is None and not task.gpu_memory_gib:
        return Selection(resource, None, [_term(others)] if others else [])
    labels = likely_labels(_models_with_memory(model, task.gpu_memory_gib))
    if not labels:
        raise Rejected(f"No node label is known for {_describe_gpus(task, model)}", "Check the GPU's name.")
    return Selection(resource, None, [_term({key: values, **others}) for key, values in labels.items()])


def _models_with_memory(model: str | None, least_gib: float | None) -> list[str]:
    if model and not (least_gib and spec(model)):
        return [model]
    cards = (spec(name) for name in known_names() if matches(model, name))
    return [card.name for card in cards if card and (card.memory_gib or 0) >= (least_gib or 0)]


def _needs(task: Task, model: str | None) -> Iterator[tuple[str, Callable[[Node], object]]]:
    if task.gpus:
        yield _describe_gpus(task, model), lambda node: _has_gpus(node, task, model)
    if task.region:
        yield f"the region {task.region}", lambda node: _label_with(task.region, _PLACE_LABELS, node)
    if kind := task.instance_type:
        yield f"the instance type {kind}", lambda node: _label_with(kind, _INSTANCE_TYPE_LABELS, node)
    if cpus := task.cpus:
        yield counted(cpus, "CPU"), lambda node: _may_have(node, "cpu", cpus)
    if memory := task.memory_gib:
        yield f"{memory:g} GiB of memory", lambda node: _may_have(node, "memory", memory * GIB)
    if disk := task.disk_gib:
        yield f"{disk:g} GiB of disk", lambda node: _may_have(node, "ephemeral-storage", disk * GIB)


def _describe_gpus(task: Task, model: str | None) -> str:
    memory = f"of {task.gpu_memory_gib:g} GiB or more" if task.gpu_memory_gib else None
    return " ".join(filter(None, (f"{math.ceil(task.gpus)} x", task.gpu_vendor, model or "GPU", memory)))


def _has_gpus(node: Node, task: Task, model: str | None) -> bool:
    handle, card = handle_of(node), spec(node.gpu_model)
    units = max(node.counts.total, handle.allocatable.get(handle.resource or "", 0))
    memory = (card and card.memory_gib) or max((gpu.memory_gib or 0 for gpu in node.cards or ()), default=0)
    return (
        bool(handle.resource or handle.device_class)
        and matches(model, node.gpu_model)
        and units >= task.gpus
        and memory >= (task.gpu_memory_gib or 0)
        and (task.gpu_vendor is None or (card is not None and card.vendor.lower() == task.gpu_vendor.lower()))
    )


def _may_have(node: Node, resource: str, amount: float) -> bool:
    return handle_of(node).allocatable.get(resource, amount) >= amount


def _label_with(value: str | None, keys: Sequence[str], node: Node) -> tuple[str, str] | None:
    carried = ((key, node.labels[key]) for key in keys if key in node.labels)
    return next((label for label in carried if value and label[1].casefold() == value.casefold()), None)


def _differs_from(chosen: Sequence[Node]) -> Callable[[Node], bool]:
    """A test for nodes that would serve the same request with another model."""
    models, resource = {node.gpu_model for node in chosen}, handle_of(chosen[0]).resource
    return lambda node: (
        node.has_gpus and node.gpu_model not in models and handle_of(node).resource == resource
    )


def _term(labels: Mapping[str, list[str]], chosen: Sequence[Node] = (), nodes: Sequence[Node] = ()) -> Json:
    """One label can stand for two models, as `A100` does for both sizes: those nodes are left out by name."""
    term: Json = {}
    if labels:
        term["matchExpressions"] = [{"key": k, "operator": "In", "values": v} for k, v in labels.items()]
    lookalikes = [
        node
        for node in (filter(_differs_from(chosen), nodes) if chosen else ())
        if all(node.labels.get(key) in values for key, values in labels.items())
    ]
    if lookalikes:
        term["matchFields"] = [_named("NotIn", node) for node in lookalikes]
    return term


def _named(operator: str, node: Node) -> Json:
    return {"key": "metadata.name", "operator": operator, "values": [node.name]}
