"""Jobs that hold GPUs and cannot get going."""

from collections.abc import Iterator
from datetime import timedelta

from gpufleet.fleet.problems.finding import Finding, about, cost_since, lost, sentence, waste_of_cards
from gpufleet.model import HindranceKind, Job, Snapshot
from gpufleet.text import counted
from gpufleet.units import brief_duration

STARTS_WITHIN = timedelta(minutes=15)

_CAUSES: dict[HindranceKind, str] = {
    "image": "cannot pull its image",
    "volume": "cannot mount a volume",
    "setup": "cannot start its container",
    "crash": "keeps crashing",
}


def find_stuck_jobs(snapshot: Snapshot) -> Iterator[Finding]:
    for job in snapshot.jobs:
        if (job.hindrance or job.status in ("queued", "starting")) and (finding := _stuck(snapshot, job)):
            yield finding


def _stuck(snapshot: Snapshot, job: Job) -> Finding | None:
    if job.finished or not job.gpus_held:
        return None
    now, since = snapshot.taken_at, job.started_at or job.created_at
    if job.hindrance and job.hindrance.kind in _CAUSES:
        cause, detail = _CAUSES[job.hindrance.kind], f": {job.hindrance.message}"
        since = job.hindrance.since or (None if job.hindrance.kind == "crash" else since)
    elif not job.demand and since and now - since > STARTS_WITHIN:
        if any(node.status == "starting" for node in snapshot.nodes_of(job)):
            return None  # The machine's own problem.
        cause, detail = f"has been starting for {brief_duration((now - since).total_seconds())}", ""
    else:
        return None
    cost = snapshot.cost_of(job)
    so_far = cost_since(cost, since, now)
    problem = about(
        job,
        "stuck",
        message=sentence(f"It holds {counted(round(job.gpus_held, 2), 'GPU')}, and {cause}{detail}"),
        summary=f"{cause}{lost(so_far)}",
        cost_per_hour=cost,
        cost_so_far=so_far,
        since=since,
        remedy="terminate" if "terminate" in job.actions else "describe",
    )
    return Finding(problem, waste_of_cards(snapshot.cards_of(job)))
