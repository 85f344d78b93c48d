"""What the nodes lack for a waiting job, and the ways out."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from gpufleet.fleet.problems.finding import Explanation
from gpufleet.fleet.problems.preemption import jobs_to_end
from gpufleet.model import Demand, Job, Node, Offer, Snapshot, Task
from gpufleet.tasks.fit import Obstacle, Shortfall, free_units, replicas_that_fit, shortfall, supply
from gpufleet.tasks.policy import Policy
from gpufleet.text import counted, describe_gpus
from gpufleet.units import hourly

MOST_NODES_LISTED = 40
_NEARNESS = get_args(Obstacle)


def explain_wait(snapshot: Snapshot, job: Job, policy: Policy) -> Explanation:
    demand, provider = job.demand, snapshot.provider(job.provider)
    if demand is None or provider is None:
        return Explanation()
    nodes = snapshot.nodes_scheduled_by(job.provider)
    lacks = [(node, lack) for node in nodes if (lack := shortfall(node, demand))]
    lacking = {node.id for node, _ in lacks}
    fitting = sum(replicas_that_fit(node, demand) for node in nodes if node.id not in lacking)
    why, details = None, []
    if not provider.nodes_hidden and provider.status != "loading" and fitting < demand.replicas:
        why = _why(demand, nodes, lacks, fitting)
        if ending := jobs_to_end(snapshot, nodes, demand, job):
            details.append(f"Ending {counted(len(ending), 'job')} would make room: {_names(ending)}.")
        details += _per_node(lacks)
    offer = _cheapest_elsewhere(snapshot, job, demand, policy) if may_go_elsewhere(job) else None
    if offer:
        price = "your own GPUs" if offer.owned else hourly(offer.price_per_hour)
        details.insert(
            0, f"It fits now on {offer.provider}: {describe_gpus(offer.gpus, offer.gpu_model)}, {price}."
        )
    return Explanation(why, tuple(details), offer, fits=fitting >= demand.replicas)


def may_go_elsewhere(job: Job) -> bool:
    """A copy of a job that a quota or a queue holds back would get around that limit."""
    return job.hindrance is None or job.hindrance.kind not in ("quota", "admission", "scaling")


def _why(
    demand: Demand, nodes: Sequence[Node], lacks: Sequence[tuple[Node, Shortfall]], fitting: int
) -> str | None:
    """One phrase, from the nodes that come nearest to fitting."""
    unit = demand.slice or demand.gpu_model or ("GPU" if demand.gpus == 1 else "GPUs")
    gpus = f"{demand.gpus} {unit}" if demand.gpus else "a node"
    able = f"nodes with {gpus} free" if demand.gpus else "the nodes"
    together = (
        f"on each of {demand.replicas} nodes" if demand.spread and demand.replicas > 1 else "on one node"
    )
    if any(lack.obstacle == "unknown" for _, lack in lacks):
        return None
    if fitting:
        each = f" of {gpus}" if demand.gpus else ""
        parts = "nodes" if demand.spread else "replicas"
        return f"needs {demand.replicas} {parts}{each}; there is room for {fitting}"
    if not lacks:
        return "has no node to run on"
    obstacle = max((lack.obstacle for _, lack in lacks), key=_NEARNESS.index)
    nearest = [(node, lack.detail) for node, lack in lacks if lack.obstacle == obstacle]
    those = "the only such node" if len(nearest) == 1 else f"all {len(nearest)} such nodes"
    match obstacle:
        case "model":
            return f"needs {gpus}; no node offers {'any' if unit.startswith('GPU') else 'that GPU'}"
        case "status":
            states = " or ".join(sorted({node.status for node, _ in nearest}))
            return f"needs {gpus}; {those} {'is' if len(nearest) == 1 else 'are'} {states}"
        case "rules":
            ((rule, _),) = Counter(detail for _, detail in nearest).most_common(1)
            return f"needs {gpus}; kept off {those}: {rule}"
        case "fault":
            return f"needs {gpus}; {those} {'is' if len(nearest) == 1 else 'are'} faulty"
        case "size":
            largest = max(supply(node, demand).total or 0 for node, _ in nearest)
            return f"needs {gpus} {together}; the largest offers {largest}"
        case "gpus":
            free = list(free_units(nodes, demand))
            if any(supply(node, demand).unknown for node, _ in nearest):
                return f"needs {gpus} {together}; no node has that many free"
            if not any(free):
                return (
                    f"needs {gpus}{f' {together}' * (demand.spread and demand.replicas > 1)}; none are free"
                )
            spread = f"{sum(free)} are free, at most {max(free)} together"
            return f"needs {gpus} {together}; " + (
                spread if sum(free) > max(free) else f"only {max(free)} free"
            )
        case "cpus":
            most = max((node.room.cpus or 0 for node, _ in nearest if node.room), default=0)
            return f"needs {counted(demand.cpus, 'CPU')}; {able} have at most {most:.4g} left"
        case "memory":
            most = max((node.room.memory_gib or 0 for node, _ in nearest if node.room), default=0)
            need = f"{demand.memory_gib:.4g} GiB of memory"
            return f"needs {need}; {able} have at most {most:.4g} GiB left"
        case _:
            return f"needs room for a pod; {able} run as many as they may"


def _per_node(lacks: Sequence[tuple[Node, Shortfall]]) -> list[str]:
    relevant = [one for one in lacks if one[1].obstacle != "model"]
    relevant.sort(key=lambda one: (-_NEARNESS.index(one[1].obstacle), -one[0].counts.free, one[0].name))
    lines = [f"{node.name}: {lack.detail}" for node, lack in relevant[:MOST_NODES_LISTED]]
    if len(relevant) > len(lines):
        lines.append(f"{counted(len(relevant) - len(lines), 'more node')}: no nearer to fitting")
    if others := len(lacks) - len(relevant):
        lines.append(f"{counted(others, 'other node')}: no such GPU on offer")
    return lines


def _names(jobs: Sequence[Job]) -> str:
    return ", ".join(
        f"{job.name} ({whose})" if (whose := job.owner or job.namespace) else job.name for job in jobs
    )


def _cheapest_elsewhere(snapshot: Snapshot, job: Job, demand: Demand, policy: Policy) -> Offer | None:
    from gpufleet.tasks.ranking import rank  # Slow to import, and wanted only once a job waits.
    from gpufleet.tasks.request import LaunchRequest

    if not demand.gpus or demand.slice:
        return None
    task = Task(name=job.name, nodes=demand.replicas, gpus=demand.gpus, gpu_model=demand.gpu_model)
    own = snapshot.provider(job.provider)
    cluster = {job.provider, own.same_as if own else None} - {None}
    others = [one for one in snapshot.providers if cluster.isdisjoint((one.name, one.same_as))]
    elsewhere = replace(snapshot, providers=others)
    ranking = rank(LaunchRequest(tasks=(task,)), elsewhere, policy)
    return next((one.offer for one in ranking.candidates if one.outlook == "now"), None)
