"""Why a job waits, and the ways out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple, get_args

from msgspec.structs import replace

from gpufleet.fleet.problems.finding import about, sentence
from gpufleet.fleet.problems.making_room import jobs_to_end
from gpufleet.model import Demand, HindranceKind, Job, Node, Offer, Problem, Snapshot, Task, shown_by_default
from gpufleet.tasks.fit import Obstacle, Shortfall, free_units, replicas_that_fit, shortfall, supply
from gpufleet.tasks.placement import describe_gpus, rank
from gpufleet.tasks.policy import Policy
from gpufleet.tasks.request import LaunchRequest
from gpufleet.text import counted
from gpufleet.units import dollars

MOST_NODES_LISTED = 40
PLACED_WITHIN = timedelta(minutes=1)

_HELD_BACK: dict[HindranceKind, str] = {
    "quota": "over quota: ",
    "admission": "",  # Its message names who holds the job back.
    "volume": "waits for a volume: ",
    "image": "cannot pull its image: ",
    "setup": "cannot start: ",
}


class _Explanation(NamedTuple):
    why: str | None  # None where the nodes show no reason
    details: tuple[str, ...]
    offer: Offer | None
    fits: bool = False


def find_waiting_jobs(snapshot: Snapshot, policy: Policy) -> Iterator[Problem]:
    # A sweep queues hundreds of jobs that ask for the same. One that is partly placed is a case of its own.
    explanations: dict[tuple[str, Demand | None], _Explanation] = {}
    for job in filter(_is_waiting, snapshot.shown_jobs):
        case = job.id if job.gpus_held else job.provider, job.demand
        if case not in explanations:
            explanations[case] = _explain(snapshot, job, policy)
        if not (explanations[case].fits and _is_about_to_be_placed(job, snapshot)):
            yield _problem(job, explanations[case])


def _is_waiting(job: Job) -> bool:
    if job.demand is None and (job.status != "queued" or job.gpus_held or (job.nodes and not job.hindrance)):
        return False
    return not job.finished and job.status != "terminating" and shown_by_default(job)


def _is_about_to_be_placed(job: Job, snapshot: Snapshot) -> bool:
    held_back = job.hindrance is not None and job.hindrance.kind in _HELD_BACK
    return not held_back and job.created_at is not None and snapshot.taken_at - job.created_at < PLACED_WITHIN


def _problem(job: Job, explanation: _Explanation) -> Problem:
    hindrance, details = job.hindrance, explanation.details
    if hindrance and hindrance.kind in _HELD_BACK:
        why = _HELD_BACK[hindrance.kind] + hindrance.message
        if explanation.why:
            details = (sentence(f"Besides that, it {explanation.why}"), *details)
    elif explanation.why:
        why = explanation.why
        details += (f"The scheduler says: {hindrance.message}",) if hindrance else ()
    else:
        why = hindrance.message if hindrance else job.reason or "waits to be scheduled"
    return about(
        job,
        "pending",
        message=sentence(why[:1].upper() + why[1:]),
        summary=why,
        details=details,
        since=job.created_at,
        remedy="launch" if explanation.offer else "describe",
        offer=explanation.offer,
    )


def _explain(snapshot: Snapshot, job: Job, policy: Policy) -> _Explanation:
    demand, provider = job.demand, snapshot.provider(job.provider)
    if demand is None or provider is None:
        return _Explanation(None, (), None)
    nodes = [node for node in snapshot.nodes if node.provider == job.provider]
    fitting = sum(replicas_that_fit(node, demand) for node in nodes)
    why, details = None, []
    if not provider.nodes_hidden and provider.status != "loading" and fitting < demand.replicas:
        lacks = [(node, lack) for node in nodes if (lack := shortfall(node, demand))]
        why = _why(demand, nodes, lacks, fitting)
        if ending := jobs_to_end(snapshot, nodes, demand, job):
            details.append(f"Ending {counted(len(ending), 'job')} would make room: {_names(ending)}.")
        details += _per_node(lacks)
    offer = _cheapest_elsewhere(snapshot, job, demand, policy)
    if offer:
        price = "your own GPUs" if offer.owned else f"{dollars(offer.price_per_hour)}/h"
        details.insert(
            0, f"It fits now on {offer.provider}: {describe_gpus(offer.gpus, offer.gpu_model)}, {price}."
        )
    return _Explanation(why, tuple(details), offer, fits=fitting >= demand.replicas)


def _why(
    demand: Demand, nodes: Sequence[Node], lacks: Sequence[tuple[Node, Shortfall]], fitting: int
) -> str | None:
    """One phrase, from the nodes that come nearest to fitting."""
    unit = demand.slice or demand.gpu_model or ("GPU" if demand.gpus == 1 else "GPUs")
    gpus = f"{demand.gpus} {unit}" if demand.gpus else "a node"
    able = f"nodes with {gpus} free" if demand.gpus else "the nodes"
    if any(lack.obstacle == "unknown" for _, lack in lacks):
        return None
    if fitting:
        each = f" of {gpus}" if demand.gpus else ""
        return f"needs {demand.replicas} replicas{each}; there is room for {fitting}"
    if not lacks:
        return "has no node to run on"
    obstacle = max((lack.obstacle for _, lack in lacks), key=get_args(Obstacle).index)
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
        case "size":
            largest = max(supply(node, demand).total or 0 for node, _ in nearest)
            return f"needs {gpus} on one node; the largest offers {largest}"
        case "gpus":
            free = list(free_units(nodes, demand))
            if any(supply(node, demand).unknown for node, _ in nearest):
                return f"needs {gpus} on one node; no node has that many free"
            if not any(free):
                return f"needs {gpus}; none are free"
            spread = f"{sum(free)} are free, at most {max(free)} together"
            return f"needs {gpus} on one node; " + (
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
    relevant.sort(
        key=lambda one: (-get_args(Obstacle).index(one[1].obstacle), -one[0].counts.free, one[0].name)
    )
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
    if not demand.gpus or demand.slice:
        return None
    task = Task(name=job.name, nodes=demand.replicas, gpus=demand.gpus, gpu_model=demand.gpu_model)
    # Only a provider that queues runs one job on several nodes.
    providers = [
        one for one in snapshot.providers if one.name != job.provider and (one.queues or task.nodes == 1)
    ]
    elsewhere = replace(snapshot, providers=providers)
    ranking = rank(LaunchRequest(tasks=(task,)), elsewhere, policy)
    return next((one.offer for one in ranking.candidates if one.outlook == "now"), None)
