"""Jobs that wait, each with the reason."""

import logging
from datetime import timedelta

from gpufleet.errors import explain
from gpufleet.fleet.problems.finding import about, sentence
from gpufleet.fleet.problems.shortage import Explanation, explain_wait
from gpufleet.model import Demand, HindranceKind, Job, Problem, Snapshot
from gpufleet.tasks.policy import Policy

PLACED_WITHIN = timedelta(minutes=1)
# Explaining a demand walks every node. These bound the nodes walked for one snapshot.
WALK_FOR_NEW_DEMANDS = 20_000
WALK_FOR_KNOWN_DEMANDS = 2_000

# A sweep queues hundreds of jobs that ask for the same. One that is partly placed is a case of its own.
_Case = tuple[str, Demand | None]

_HELD_BACK: dict[HindranceKind, str] = {
    "quota": "over quota: ",
    "admission": "",  # Its message names who holds the job back.
    "volume": "waits for a volume: ",
    "image": "cannot pull its image: ",
    "setup": "cannot start: ",
}

_log = logging.getLogger(__name__)


class WaitingJobs:
    """Remembers its explanations, so that on a large fleet they can take turns to be renewed."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._explanations: dict[_Case, Explanation] = {}  # the longest unrenewed first

    def find(self, snapshot: Snapshot) -> list[Problem]:
        waiting = [(_case(job), job) for job in snapshot.shown_jobs if _is_waiting(job)]
        self._renew(snapshot, dict(waiting))
        explained = ((job, self._explanations.get(case, Explanation())) for case, job in waiting)
        return [
            _problem(job, explanation)
            for job, explanation in explained
            if not (explanation.fits and _is_about_to_be_placed(job, snapshot))
        ]

    def _renew(self, snapshot: Snapshot, cases: dict[_Case, Job]) -> None:
        known = {case: explanation for case, explanation in self._explanations.items() if case in cases}
        new = [case for case in cases if case not in known]
        for due, walk in ((list(known), WALK_FOR_KNOWN_DEMANDS), (new, WALK_FOR_NEW_DEMANDS)):
            for case in due[: max(1, walk // max(1, len(snapshot.nodes)))]:
                known.pop(case, None)
                known[case] = self._explain(snapshot, cases[case])
        self._explanations = known

    def _explain(self, snapshot: Snapshot, job: Job) -> Explanation:
        try:
            return explain_wait(snapshot, job, self._policy)
        except (Exception, SystemExit) as error:  # A demand's constraints are a plugin's code.
            _log.debug("Cannot tell why %s waits", job.id, exc_info=error)
            return Explanation(details=(f"Its plugin failed to say where it may run: {explain(error)}",))


def _case(job: Job) -> _Case:
    try:
        hash(job.demand)
    except Exception:  # A plugin's constraints that cannot be compared with others.
        return job.id, None
    return job.id if job.gpus_held else job.provider, job.demand


def _is_waiting(job: Job) -> bool:
    if job.demand is None and (job.status != "queued" or job.gpus_held or (job.nodes and not job.hindrance)):
        return False
    return not job.finished and job.status != "terminating"


def _is_about_to_be_placed(job: Job, snapshot: Snapshot) -> bool:
    held_back = job.hindrance is not None and job.hindrance.kind in _HELD_BACK
    return not held_back and job.created_at is not None and snapshot.taken_at - job.created_at < PLACED_WITHIN


def _problem(job: Job, explanation: Explanation) -> Problem:
    hindrance, details = job.hindrance, explanation.details
    if hindrance and hindrance.kind in _HELD_BACK:
        why = _HELD_BACK[hindrance.kind] + hindrance.message
        if explanation.why:
            details = (sentence(f"Besides that, it {explanation.why}"), *details)
    elif explanation.why:
        why = explanation.why
        details += (f"The scheduler's verdict: {hindrance.message}",) if hindrance else ()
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
