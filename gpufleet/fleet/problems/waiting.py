"""Jobs that wait, each with the reason."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from gpufleet.errors import explain
from gpufleet.fleet.problems.finding import Evidence, Explanation, about, sentence
from gpufleet.fleet.problems.shortage import explain_wait, may_go_elsewhere
from gpufleet.model import Demand, HindranceKind, Job, Problem, Snapshot
from gpufleet.tasks.policy import Policy

PLACED_WITHIN = timedelta(minutes=1)
# Explaining a demand walks every node. These bound the nodes walked in one renewal.
WALK_FOR_NEW_DEMANDS = 20_000
WALK_FOR_KNOWN_DEMANDS = 2_000
QUICK_SECONDS, REST_PER_SECOND_OF_WORK, LONGEST_REST_SECONDS = 0.005, 100, 10

# A sweep queues hundreds of jobs that ask for the same. One that is partly placed is a case of its own.
_Case = tuple[str, Demand | None, bool]

_HELD_BACK: dict[HindranceKind, str] = {
    "quota": "over quota: ",
    "admission": "",  # Its message names who holds the job back.
    "volume": "waits for a volume: ",
    "image": "cannot pull its image: ",
    "setup": "cannot start: ",
    "scaling": "",
}

_UNEXPLAINED, _NO_DEMAND = Explanation(fits=True), Explanation()

_log = logging.getLogger(__name__)


def waiting_jobs(snapshot: Snapshot) -> Sequence[Job]:
    return snapshot.shown_jobs.where(_is_waiting)


def providers_with_waits(snapshot: Snapshot) -> set[str]:
    """Those that have a job whose wait the nodes may explain."""
    return {job.provider for job in waiting_jobs(snapshot) if job.demand}


def find_waiting_jobs(evidence: Evidence) -> Iterator[Problem]:
    for job in waiting_jobs(evidence.snapshot):
        # A new job is not called a problem before anything is known against it.
        known = evidence.explanations.get(job.provider, {})
        explanation = known.get(job.id, _UNEXPLAINED) if job.demand else _NO_DEMAND
        if not (explanation.fits and _is_about_to_be_placed(job, evidence.snapshot)):
            yield _problem(job, explanation)


class Explainer:
    """Works out why one provider's jobs wait. On a large fleet, the explanations are renewed in turns."""

    def __init__(self, policy: Policy) -> None:
        self.by_job: Mapping[str, Explanation] = {}
        self._policy = policy
        self._by_case: dict[_Case, Explanation] = {}  # the longest unrenewed first
        self._rests_until = 0.0

    def renew(self, snapshot: Snapshot, jobs: Sequence[Job], *, sparingly: bool) -> bool:
        """Returns whether anything changed. `sparingly`, a slow renewal is followed by a longer rest."""
        # Jobs that ask for the same often share one demand, and hashing that is slow.
        alike: dict[object, list[Job]] = {}
        for job in jobs:
            alike.setdefault(job.id if job.gpus_held else (id(job.demand), may_go_elsewhere(job)), []).append(
                job
            )
        waiting = [(_case(some[0]), some) for some in alike.values()]
        cases, began = {case: some[-1] for case, some in waiting}, time.monotonic()
        known = {case: explanation for case, explanation in self._by_case.items() if case in cases}
        new = [case for case in cases if case not in known]
        old = [] if sparingly and began < self._rests_until else list(known)
        for due, walk in ((old, WALK_FOR_KNOWN_DEMANDS), (new, WALK_FOR_NEW_DEMANDS)):
            for case in due[: max(1, walk // max(1, len(snapshot.nodes)))]:
                known.pop(case, None)
                known[case] = self._explain(snapshot, cases[case])
        if old and (spent := time.monotonic() - began) > QUICK_SECONDS:
            self._rests_until = began + min(LONGEST_REST_SECONDS, spent * REST_PER_SECOND_OF_WORK)
        before, self._by_case = self.by_job, known
        self.by_job = {job.id: it for case, some in waiting if (it := known.get(case)) for job in some}
        return self.by_job != before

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
        return job.id, None, False
    return job.id if job.gpus_held else job.provider, job.demand, may_go_elsewhere(job)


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
    if hindrance and hindrance.note:
        why = f"{why.rstrip('.')}; {hindrance.note}"
    offer = explanation.offer if may_go_elsewhere(job) else None
    return about(
        job,
        "pending",
        message=sentence(why[:1].upper() + why[1:]),
        summary=why,
        details=details,
        since=job.created_at,
        remedy="launch" if offer else "describe",
        action=hindrance.remedy if hindrance and hindrance.remedy in job.actions else None,
        offer=offer,
    )
