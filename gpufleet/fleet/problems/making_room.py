"""The fewest jobs whose ending would let a waiting one start."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from gpufleet.model import Demand, Job, Node, Room, Snapshot
from gpufleet.tasks.fit import replicas_that_fit, shortfall, units_open

# Every subset of this many of a node's biggest jobs is tried.
MOST_JOBS_PER_NODE = 10


class _Amount(NamedTuple):
    gpus: float
    cpus: float
    memory_gib: float


def jobs_to_end(snapshot: Snapshot, nodes: Sequence[Node], demand: Demand, waiting: Job) -> list[Job]:
    """Exact for one replica; for several, the cheapest node is cleared first. Empty if nothing would do."""
    if demand.slice:
        return []
    missing = demand.replicas - sum(replicas_that_fit(node, demand) for node in nodes)
    lacks = ((node, shortfall(node, demand)) for node in nodes)
    crowded = [node for node, lack in lacks if lack and lack.obstacle in ("gpus", "cpus", "memory")]
    options: list[list[Job]] = []
    most_jobs = MOST_JOBS_PER_NODE
    for node in crowded:
        if jobs := _clear(snapshot, node, demand, waiting, most_jobs):
            options.append(jobs)
            if missing == 1:
                most_jobs = len(jobs)  # No need to try larger sets on the other nodes.
    if len(options) < missing:
        return []
    ending: dict[str, Job] = {}
    for _ in range(missing):
        best = min(options, key=lambda jobs: _harm([job for job in jobs if job.id not in ending]))
        options.remove(best)
        ending |= {job.id: job for job in best}
    return list(ending.values())


def _clear(snapshot: Snapshot, node: Node, demand: Demand, waiting: Job, most_jobs: int) -> list[Job] | None:
    room = node.room or Room()
    need = _Amount(
        demand.gpus - units_open(node, demand),
        0 if room.cpus is None else demand.cpus - room.cpus,
        0 if room.memory_gib is None else demand.memory_gib - room.memory_gib,
    )
    # Jobs without GPUs are mostly the node's own agents, and no advice to end them is any good.
    holders = [
        (_held(job, node), job) for job in snapshot.jobs_on(node) if job.gpus_held and job is not waiting
    ]
    holders = sorted(holders, key=lambda one: one[0], reverse=True)[:MOST_JOBS_PER_NODE]
    if not _covers([held for held, _ in holders], need):
        return None
    for size in range(1, min(most_jobs, len(holders)) + 1):
        enough = [one for one in combinations(holders, size) if _covers([held for held, _ in one], need)]
        if enough:
            return min(([job for _, job in one] for one in enough), key=_harm)
    return None


def _held(job: Job, node: Node) -> _Amount:
    here = [replica for replica in job.replicas if replica.node == node.id]
    return _Amount(sum(r.gpus for r in here), sum(r.cpus for r in here), sum(r.memory_gib for r in here))


def _covers(amounts: Sequence[_Amount], need: _Amount) -> bool:
    return all(sum(amount[part] for amount in amounts) + 1e-6 >= need[part] for part in range(len(need)))


def _harm(jobs: Sequence[Job]) -> tuple[int, float]:
    return len(jobs), sum(job.gpus_held for job in jobs)
