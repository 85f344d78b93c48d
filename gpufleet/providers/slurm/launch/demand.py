"""What a task will take of each node, with the site's defaults, and how to ask for its GPU model."""

import math
from collections.abc import Iterable, Sequence

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.launch.section import Section
from gpufleet.providers.slurm.needs import Needs
from gpufleet.providers.slurm.nodes import NodeState
from gpufleet.providers.slurm.records import Partition
from gpufleet.sdk import Demand, Offer, Rejected, Task
from gpufleet.sdk.text import counted

_NOT_UP = ("down", "not_responding", "powered_down")


def demand_of(
    cluster: Cluster, partition: Partition, task: Task, offer: Offer, section: Section, seconds: int | None
) -> tuple[Demand, Needs]:
    """Of the ways to ask for the model, the first that has room, if need be in a reservation."""
    gpus, site = math.ceil(task.gpus), cluster.site
    nodes = [state for state in cluster.nodes.values() if partition.name in state.partitions]
    cpus, memory_mib = _resources(cluster, partition, task, nodes)
    demand = Demand(
        replicas=task.nodes,
        gpus=gpus,
        gpu_model=offer.gpu_model,
        cpus=cpus,
        memory_gib=(memory_mib or 0) / 1024,
        spread=True,
    )
    takes_nodes = partition.fields.get("OverSubscribe") == "EXCLUSIVE" or site.has("SelectType", "linear")
    ways = [
        Needs(
            partitions=frozenset([partition.name]),
            type=type,
            features="&".join(filter(None, (section.constraint, feature))),
            seconds=seconds,
            reservation=reservation,
            user=site.login,
            whole_nodes=takes_nodes or "--exclusive" in section.options,
            all_memory=memory_mib is None,
            is_new=True,
        )
        for reservation in (
            [section.reservation] if section.reservation else _reservations(cluster, partition)
        )
        for type, feature in (_names_of(offer.gpu_model, nodes, cluster) if gpus else [(None, None)])
    ]
    if cluster.nodes_hidden:
        return demand, ways[0]
    able = [it for it in ways if sum(_could_hold(state, demand, it) for state in nodes) >= task.nodes]
    if not able:
        wishes = (
            f"{gpus} {offer.gpu_model or 'GPUs'}" if gpus else None,
            counted(cpus, "CPU") if task.cpus else None,
            f"{task.memory_gib:g} GiB of memory" if task.memory_gib else None,
            section.constraint,
        )
        lack = "no node" if task.nodes == 1 else f"fewer than {task.nodes} nodes"
        raise Rejected(
            f"partition {partition.name} has {lack} with {', '.join(filter(None, wishes)) or 'a CPU'}"
        )
    return demand, max(able, key=lambda needs: _fits(nodes, demand, needs))


def waits_for_power(cluster: Cluster, demand: Demand, needs: Needs) -> bool:
    """Whether it fits only once Slurm has powered nodes on for it."""
    nodes = cluster.nodes.values()
    return not (needs.over_quota or _fits(nodes, demand, needs)) and _fits(nodes, demand, needs, off_too=True)


def _reservations(cluster: Cluster, partition: Partition) -> list[str | None]:
    own = [it.name for it in cluster.reservations if it.is_active and cluster.site.may_use(it)]
    if partition.fields.get("ReqResv") != "YES":
        return [None, *own]
    if not own:
        raise Rejected(f"partition {partition.name} needs a reservation, and you are in none now")
    return [*own]


def _names_of(
    model: str | None, nodes: Sequence[NodeState], cluster: Cluster
) -> Iterable[tuple[str | None, str | None]]:
    """Each GRES type and feature that stand for it. Where no node shows one, a guess."""
    units = (it for state in nodes for it in state.layout.units if not it.slice and it.model == model)
    if found := dict.fromkeys((unit.type, unit.feature) for unit in units):
        return found
    guess = model and model.lower()
    return [
        (next((word for word, it in cluster.settings.models.items() if it.lower() == guess), guess), None)
    ]


def _resources(
    cluster: Cluster, partition: Partition, task: Task, nodes: Sequence[NodeState]
) -> tuple[int, int | None]:
    """CPUs and MiB on each node. None is all of a node's memory."""
    site, gpus = cluster.site, math.ceil(task.gpus)
    defaults = notation.pairs(site.config.get("JobDefaults", ""))
    defaults |= notation.pairs(partition.fields.get("JobDefaults", ""))
    cpus = math.ceil(task.cpus or 0) or notation.count(defaults.get("DefCpuPerGPU", "")) * gpus or 1
    if site.has("SelectTypeParameters", "core"):
        threads = max([1, *(notation.count(it.record.threads) for it in nodes)])
        cpus = math.ceil(cpus / threads) * threads

    def setting(kind: str, per: str) -> int:
        """A partition's setting of either form replaces both of the cluster's."""
        is_own = any(name.startswith(kind) for name in partition.fields)
        return notation.count((partition.fields if is_own else site.config).get(f"{kind}Per{per}", ""))

    if task.memory_gib:
        memory = math.ceil(task.memory_gib * 1024)
        if (most := setting("MaxMem", "Node")) and memory > most:
            raise Rejected(f"partition {partition.name} allows {most / 1024:g} GiB of memory on a node")
        return max(cpus, math.ceil(memory / (setting("MaxMem", "CPU") or memory))), memory
    per_gpu = notation.count(defaults.get("DefMemPerGPU", "")) * gpus
    memory = per_gpu or setting("DefMem", "CPU") * cpus or setting("DefMem", "Node")
    return cpus, memory if memory or not site.counts_memory else None


def _could_hold(state: NodeState, demand: Demand, needs: Needs) -> bool:
    is_large = state.cpus >= demand.cpus and state.memory_mib >= demand.memory_gib * 1024
    return is_large and needs.suits(state) and (needs.units(state).total or 0) >= demand.gpus


def _fits(nodes: Iterable[NodeState], demand: Demand, needs: Needs, *, off_too: bool = False) -> bool:
    def has_room(state: NodeState) -> bool:
        is_up = state.flags.isdisjoint(_NOT_UP) or (off_too and state.is_off)
        has_memory = state.memory_free_mib is None or state.memory_free_mib >= demand.memory_gib * 1024
        is_open = is_up and needs.suits(state) and not needs.obstacle(state)
        return (
            is_open
            and has_memory
            and state.cpus_free >= demand.cpus
            and needs.units(state).free >= demand.gpus
        )

    return sum(map(has_room, nodes)) >= demand.replicas
