"""Whether work fits on the user's own nodes right now, as a scheduler would see it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from gpufleet.catalogs.gpus import matches
from gpufleet.model import Demand, Node, Room

# In the order that they are tested: a later one is nearer to fitting.
Obstacle = Literal["model", "status", "rules", "size", "unknown", "gpus", "cpus", "memory", "replicas"]
_ROUNDING = 1e-6


class Shortfall(NamedTuple):
    obstacle: Obstacle
    detail: str


def shortfall(node: Node, demand: Demand) -> Shortfall | None:
    """Why one replica does not fit on this node, or None if it does."""
    size = units_installed(node, demand)
    if demand.gpus and (size == 0 or not matches(demand.gpu_model, node.gpu_model)):
        return Shortfall("model", f"has {node.gpu_model or 'no GPUs'}")
    if node.status != "ready":
        return Shortfall("status", f"is {node.status}")
    if demand.constraints and (objection := demand.constraints.objection(node)):
        return Shortfall("rules", objection)
    if size is not None and size < demand.gpus:
        return Shortfall("size", f"has only {size}")
    if (free := units_open(node, demand)) < demand.gpus:
        if size is None or (node.counts.unknown and free + node.counts.unknown >= demand.gpus):
            return Shortfall("unknown", "cannot tell what is free")
        return Shortfall("gpus", f"{free} of {size} free")
    return _lack_of_room(node.room or Room(), demand)


def replicas_that_fit(node: Node, demand: Demand) -> int:
    if shortfall(node, demand):
        return 0
    room = node.room or Room()
    supplies = (
        (units_open(node, demand), demand.gpus),
        (room.cpus, demand.cpus),
        (room.memory_gib, demand.memory_gib),
        (room.replicas, 1),
    )
    limits = [int(have / need + _ROUNDING) for have, need in supplies if have is not None and need]
    return min(limits, default=demand.replicas)


def fits_now(nodes: Iterable[Node], demand: Demand) -> bool | None:
    """Whether every replica has a place. None where unreadable nodes could decide it."""
    nodes = list(nodes)
    if sum(replicas_that_fit(node, demand) for node in nodes) >= demand.replicas:
        return True
    lacks = (shortfall(node, demand) for node in nodes)
    return None if any(lack and lack.obstacle == "unknown" for lack in lacks) else False


def largest_fit(nodes: Iterable[Node]) -> dict[str | None, int]:
    """By model, the most GPUs that one job could have on one owned node now."""
    largest: dict[str | None, int] = {}
    for node in nodes:
        if node.cards and not node.rented:
            stranded = node.room is not None and _is_exhausted(node.room)
            free = 0 if stranded else node.counts.free
            largest[node.gpu_model] = max(free, largest.get(node.gpu_model, 0))
    return largest


def units_installed(node: Node, demand: Demand) -> int | None:
    """Cards, or the slices that the demand counts in."""
    if demand.slice:
        return sum(kind.total for kind in node.slices if kind.name == demand.slice)
    return None if node.cards is None else len(node.cards)


def units_open(node: Node, demand: Demand) -> int:
    """How many of them this demand could take."""
    if demand.slice:
        kinds = [kind for kind in node.slices if kind.name == demand.slice]
        return sum(kind.total - kind.used for kind in kinds if kind.used is not None)
    if demand.constraints and node.counts.unavailable:
        # Cards reserved by a taint are open to a job whose rules have let it onto the node.
        return sum(card.state in ("free", "unavailable") and not card.fault for card in node.cards or ())
    return node.counts.free


def _lack_of_room(room: Room, demand: Demand) -> Shortfall | None:
    if demand.cpus and room.cpus is not None and room.cpus + _ROUNDING < demand.cpus:
        return Shortfall("cpus", f"only {max(0, room.cpus):.4g} CPUs free")
    if demand.memory_gib and room.memory_gib is not None and room.memory_gib + _ROUNDING < demand.memory_gib:
        return Shortfall("memory", f"only {max(0, room.memory_gib):.4g} GiB of memory free")
    if room.replicas is not None and room.replicas < 1:
        return Shortfall("replicas", "runs as many pods as it may")
    return None


def _is_exhausted(room: Room) -> bool:
    return any(left is not None and left <= 0 for left in (room.cpus, room.memory_gib, room.replicas))
