"""Jobs that hold GPUs and cannot get going."""

from collections.abc import Iterator
from datetime import timedelta

from gpufleet.fleet.problems.finding import (
    Evidence,
    about,
    cost_since,
    lost,
    sentence,
    teardown_or_describe,
    waste_of_replicas,
)
from gpufleet.model import HindranceKind, Job, Problem, Replica, Snapshot
from gpufleet.text import counted
from gpufleet.units import brief_duration

STARTS_WITHIN = timedelta(minutes=15)

_CAUSES: dict[HindranceKind, str] = {
    "image": "cannot pull its image",
    "volume": "cannot mount a volume",
    "setup": "cannot start its container",
    "crash": "keeps crashing",
}


def find_stuck_jobs(evidence: Evidence) -> Iterator[Problem]:
    snapshot = evidence.snapshot
    return filter(None, (_stuck(snapshot, job) for job in snapshot.shown_jobs.where(_may_be_stuck)))


def _may_be_stuck(job: Job) -> bool:
    return bool(job.gpus_held and (job.hindrance or job.status in ("queued", "starting")))


def _stuck(snapshot: Snapshot, job: Job) -> Problem | None:
    troubled = [replica for replica in job.replicas if replica.gpus and _is_troubled(replica, job)]
    if job.finished or not troubled:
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
    held, waste = sum(replica.gpus for replica in troubled), waste_of_replicas(snapshot, job, troubled)
    cost = snapshot.cost_of(job)
    if cost is not None:
        cost = sum(waste.values()) or cost * held / job.gpus_held
    so_far = cost_since(cost, since, now)
    if held == job.gpus_held:
        message = f"It holds {counted(round(held, 2), 'GPU')}, and {cause}"
    else:
        message = f"On {held:.3g} of its {counted(round(job.gpus_held, 2), 'GPU')}, it {cause}"
    return about(
        job,
        "stuck",
        message=sentence(message + detail),
        summary=f"{cause}{lost(so_far)}",
        cost_per_hour=cost,
        waste=waste,
        cost_so_far=so_far,
        since=since,
        remedy=teardown_or_describe(job) if held == job.gpus_held else "describe",
    )


def _is_troubled(replica: Replica, job: Job) -> bool:
    """One bad replica of a server does not make a waste of the others."""
    if replica.status == "running":
        return replica.restarts > 0 and job.hindrance is not None and job.hindrance.kind in _CAUSES
    return replica.status != "terminating"
