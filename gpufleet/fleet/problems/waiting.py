"""Why a job waits, and the ways out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from gpufleet.fleet.problems.finding import Finding, about, sentence
from gpufleet.fleet.problems.making_room import jobs_to_end
from gpufleet.model import Demand, HindranceKind, Job, Node, Offer, Snapshot, Task, shown_by_default
from gpufleet.tasks.fit import Obstacle, Shortfall, replicas_that_fit, shortfall, units_installed, units_open
from gpufleet.tasks.placement import describe_gpus, rank
from gpufleet.tasks.policy import Policy
from gpufleet.tasks.request import LaunchRequest
from gpufleet.text import counted
from gpufleet.units import dollars

MOST_NODES_LISTED = 40

_HELD_BACK: dict[HindranceKind, str] = {
    "quota": "over quota",
    "admission": "not admitted",
    "volume": "waits for a volume",
    "image": "cannot pull its image",
    "setup": "cannot start",
}


class _Explanation(NamedTuple):
    why: str | None  # None where the nodes show no reason
    details: tuple[str, ...]
    offer: Offer | None


def find_waiting_jobs(snapshot: Snapshot, policy: Policy) -> Iterator[Finding]:
    # A sweep queues hundreds of jobs that ask for the same.
    explanations: dict[tuple[str, Demand | None], _Explanation] = {}
    for job in snapshot.jobs:
        if _is_waiting(job):
            if (job.provider, job.demand) not in explanations:
                explanations[job.provider, job.demand] = _explain(snapshot, job, policy)
            yield _finding(job, explanations[job.provider, job.demand])


def _is_waiting(job: Job) -> bool:
    if job.demand is None and (job.status != "queued" or job.gpus_held):
        return False
    return not job.finished and job.status != "terminating" and shown_by_default(job)


def _finding(job: Job, explanation: _Explanation) -> Finding:
    hindrance, details = job.hindrance, explanation.details
    if hindrance and hindrance.kind in _HELD_BACK:
        why = f"{_HELD_BACK[hindrance.kind]}: {hindrance.message}"
        if explanation.why:
            details = (sentence(f"Besides that, it {explanation.why}"), *details)
    elif explanation.why:
        why = explanation.why
        details += (f"The scheduler says: {hindrance.message}",) if hindrance else ()
    else:
        why = hindrance.message if hindrance else job.reason or "waits to be scheduled"
    problem = about(
        job,
        "pending",
        message=sentence(why[:1].upper() + why[1:]),
        summary=why,
        details=details,
        since=job.created_at,
        remedy="launch" if explanation.offer else "describe",
        offer=explanation.offer,
    )
    return Finding(problem)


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
    return _Explanation(why, tuple(details), offer)


def _why(
    demand: Demand, nodes: Sequence[Node], lacks: Sequence[tuple[Node, Shortfall]], fitting: int
) -> str | None:
    """One phrase, from the nodes that come nearest to fitting."""
    unit = demand.slice or demand.gpu_model or ("GPU" if demand.gpus == 1 else "GPUs")
    gpus = f"{demand.gpus} {unit}"
    if any(lack.obstacle == "unknown" for _, lack in lacks):
        return None
    if fitting:
        return f"needs {demand.replicas} x {gpus}; there is room for {fitting}"
    if not lacks:
        return "has no node to run on"
    obstacle = max((lack.obstacle for _, lack in lacks), key=get_args(Obstacle).index)
    nearest = [(node, lack.detail) for node, lack in lacks if lack.obstacle == obstacle]
    those = "the only such node" if len(nearest) == 1 else f"all {len(nearest)} such nodes"
    match obstacle:
        case "model":
            return f"needs {gpus}; no node has {'any' if unit.startswith('GPU') else 'that GPU'}"
        case "status":
            states = " or ".join(sorted({node.status for node, _ in nearest}))
            return f"needs {gpus}; {those} {'is' if len(nearest) == 1 else 'are'} {states}"
        case "rules":
            ((rule, _),) = Counter(detail for _, detail in nearest).most_common(1)
            return f"needs {gpus}; kept off {those}: {rule}"
        case "size":
            largest = max(units_installed(node, demand) or 0 for node, _ in nearest)
            return f"needs {gpus} on one node; the largest has {largest}"
        case "gpus":
            free = [units_open(node, demand) for node, lack in lacks if lack.obstacle in ("gpus", "size")]
            if not any(free):
                return f"needs {gpus}; none are free"
            spread = f"{sum(free)} are free, at most {max(free)} together"
            return f"needs {gpus} on one node; " + (
                spread if sum(free) > max(free) else f"only {max(free)} free"
            )
        case "cpus":
            most = max((node.room.cpus or 0 for node, _ in nearest if node.room), default=0)
            return f"needs {demand.cpus:g} CPUs; nodes with {gpus} free have at most {max(0, most):.4g}"
        case "memory":
            most = max((node.room.memory_gib or 0 for node, _ in nearest if node.room), default=0)
            need = f"{demand.memory_gib:.4g} GiB of memory"
            return f"needs {need}; nodes with {gpus} free have at most {max(0, most):.4g} GiB"
        case _:
            return f"needs {gpus}; the nodes that have them free run as many pods as they may"


def _per_node(lacks: Sequence[tuple[Node, Shortfall]]) -> list[str]:
    relevant = [one for one in lacks if one[1].obstacle != "model"]
    relevant.sort(
        key=lambda one: (-get_args(Obstacle).index(one[1].obstacle), -one[0].counts.free, one[0].name)
    )
    lines = [f"{node.name}: {lack.detail}" for node, lack in relevant[:MOST_NODES_LISTED]]
    if len(relevant) > len(lines):
        lines.append(f"{counted(len(relevant) - len(lines), 'more node')}: no nearer to fitting")
    if others := len(lacks) - len(relevant):
        lines.append(f"{counted(others, 'other node')}: no such GPU")
    return lines


def _names(jobs: Sequence[Job]) -> str:
    return ", ".join(f"{job.name} ({job.owner})" if job.owner else job.name for job in jobs)


def _cheapest_elsewhere(snapshot: Snapshot, job: Job, demand: Demand, policy: Policy) -> Offer | None:
    if not demand.gpus or demand.slice:
        return None
    task = Task(name=job.name, nodes=demand.replicas, gpus=demand.gpus, gpu_model=demand.gpu_model)
    # Only a provider that queues runs one job on several nodes.
    providers = [
        one for one in snapshot.providers if one.name != job.provider and (one.queues or task.nodes == 1)
    ]
    elsewhere = replace(snapshot, providers=providers)
    ranking = rank(LaunchRequest(tasks=(task,)), elsewhere, policy, lambda task, offer: None)
    return next((one.offer for one in ranking.candidates if one.outlook == "now"), None)
