"""Whether work fits on the user's own nodes right now, as a scheduler would see it."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from gpufleet.catalogs.gpus import matches
from gpufleet.model import Demand, Node, Room, Supply

# In the order that they are tested: a later one is nearer to fitting.
Obstacle = Literal[
    "model", "status", "rules", "fault", "size", "unknown", "gpus", "cpus", "memory", "replicas"
]
ROUNDING = 1e-10  # less than a byte, in GiB


class Shortfall(NamedTuple):
    obstacle: Obstacle
    detail: str


def shortfall(node: Node, demand: Demand) -> Shortfall | None:
    """Why one replica does not fit on this node, or None if it does."""
    units = supply(node, demand)
    if barrier := _barrier(node, demand, units):
        return barrier
    if units.total is not None and units.total < demand.gpus:
        return Shortfall("size", f"offers only {units.total}")
    if demand.gpus and units.free < demand.gpus:
        if units.total is None or units.free + units.unknown >= demand.gpus:
            return Shortfall("unknown", "cannot tell what is free")
        at_most = "at most " if units.unknown else ""
        return Shortfall("gpus", f"{at_most}{max(0, units.free + units.unknown)} of {units.total} free")
    return _lack_of_room(node.room or Room(), demand)


def replicas_that_fit(node: Node, demand: Demand) -> int:
    if shortfall(node, demand):
        return 0
    room = node.room or Room()
    supplies = (
        (supply(node, demand).free, demand.gpus),
        (room.cpus, demand.cpus),
        (room.memory_gib, demand.memory_gib),
        (room.replicas, 1),
        (1, demand.spread),
    )
    limits = [int((have + ROUNDING) / need) for have, need in supplies if have is not None and need]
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
    for node in (part for whole in nodes for part in whole.by_model):
        if node.cards and node.takes_jobs:
            stranded = node.unfit or (node.room is not None and _is_exhausted(node.room))
            free = 0 if stranded else node.counts.free
            largest[node.gpu_model] = max(free, largest.get(node.gpu_model, 0))
    return largest


def supply(node: Node, demand: Demand) -> Supply:
    if demand.constraints:
        return demand.constraints.supply(node)
    if demand.slice:
        kinds = [kind for kind in node.slices if kind.name == demand.slice]
        return Supply(
            total=sum(kind.total for kind in kinds),
            free=sum(kind.total - kind.used for kind in kinds if kind.used is not None),
            unknown=sum(kind.total for kind in kinds if kind.used is None),
        )
    if node.is_mixed and not node.any_card:  # A replica gets cards of one model.
        parts = [supply(it, demand) for it in node.by_model if matches(demand.gpu_model, it.gpu_model)]
        return max(
            parts,
            key=lambda it: ((it.total or 0) >= demand.gpus, it.free, it.unknown, it.total or 0),
            default=Supply(0, 0),
        )
    return Supply(None if node.cards is None else len(node.cards), node.counts.free, node.counts.unknown)


def free_units(nodes: Iterable[Node], demand: Demand) -> Iterator[int]:
    """For each node that the demand may use, how many of its cards, slices or shares are free."""
    for node in nodes:
        units = supply(node, demand)
        if not _barrier(node, demand, units):
            yield max(0, units.free)


def _barrier(node: Node, demand: Demand, units: Supply) -> Shortfall | None:
    """What keeps the demand off this node however empty it is."""
    if demand.gpus and units.total == 0:
        return Shortfall("model", "offers no such GPU")
    objection = demand.constraints.objection(node) if demand.constraints else None
    # A job's own rules have the last word: its model is only read from them, and they may waive a cordon.
    welcome = demand.constraints is not None and objection is None
    if demand.gpus and not welcome and not _has_model(node, demand.gpu_model):
        return Shortfall("model", "offers no such GPU")
    if node.status != "ready" and not (welcome and node.status == "cordoned"):
        return Shortfall("status", f"is {node.status}")
    if node.unfit and demand.gpus:
        return Shortfall("fault", f"is faulty: {node.unfit}")
    return Shortfall("rules", objection) if objection else None


def _has_model(node: Node, model: str | None) -> bool:
    return any(matches(model, part.gpu_model) for part in node.by_model)


def _lack_of_room(room: Room, demand: Demand) -> Shortfall | None:
    if demand.cpus and room.cpus is not None and room.cpus + ROUNDING < demand.cpus:
        return Shortfall("cpus", f"only {max(0, room.cpus):.4g} CPUs free")
    if demand.memory_gib and room.memory_gib is not None and room.memory_gib + ROUNDING < demand.memory_gib:
        return Shortfall("memory", f"only {max(0, room.memory_gib):.4g} GiB of memory free")
    if room.replicas is not None and room.replicas < 1:
        return Shortfall("replicas", "runs as many pods as it may")
    return None


def _is_exhausted(room: Room) -> bool:
    return any(left is not None and left <= 0 for left in (room.cpus, room.memory_gib, room.replicas))
