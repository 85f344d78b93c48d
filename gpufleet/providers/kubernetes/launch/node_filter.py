"""Filters a cluster's nodes down to those that could run one rank of a task."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from gpufleet.providers.kubernetes.conventions import INSTANCE_TYPE_KEYS, REGION_KEYS, ZONE_KEYS, NodeHandle
from gpufleet.providers.kubernetes.resources import GIB, nominal_unit
from gpufleet.sdk import Node, Rejected, Task
from gpufleet.sdk.catalog import matches, spec
from gpufleet.sdk.text import counted

Label = tuple[str, str]

PLACE_KEYS = (*REGION_KEYS, *ZONE_KEYS)


def filter_nodes(task: Task, model: str | None, nodes: Sequence[Node]) -> list[Node]:
    """Busy nodes included. All offer the same GPU resource or DRA class, since a pod can request only one."""
    suitable = list(nodes)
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
        pools[handle_of(node).resource, handle_of(node).device_class].append(node)
    return max(pools.values(), key=lambda pool: (sum(n.counts.free >= task.gpus for n in pool), len(pool)))


def handle_of(node: Node) -> NodeHandle:
    return node.handle if isinstance(node.handle, NodeHandle) else NodeHandle()


def hands_out_slices(node: Node) -> bool:
    """Whether a pod that asks this node for a GPU gets a MIG slice or a time-share."""
    handle = handle_of(node)
    if not (node.slices and handle.resource):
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
    if task.gpus:
        yield describe_gpus(task, model), lambda node: _has_gpus(node, task, model)
    if task.region:
        yield f"the region {task.region}", lambda node: label_with(task.region, PLACE_KEYS, node)
    if kind := task.instance_type:
        yield f"the instance type {kind}", lambda node: label_with(kind, INSTANCE_TYPE_KEYS, node)
    if cpus := task.cpus:
        yield counted(cpus, "CPU"), lambda node: _may_have(node, "cpu", cpus)
    if memory := task.memory_gib:
        yield f"{memory:g} GiB of memory", lambda node: _may_have(node, "memory", memory * GIB)
    if disk := task.disk_gib:
        yield f"{disk:g} GiB of disk", lambda node: _may_have(node, "ephemeral-storage", disk * GIB)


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
