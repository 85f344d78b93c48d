"""The kinds of problem, and adding them to a Snapshot, ranked by dollars."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.config import Config
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.keys import problem_key
from gpufleet.fleet.problems.autostop import find_autostops
from gpufleet.fleet.problems.finding import Evidence
from gpufleet.fleet.problems.idle import find_idle
from gpufleet.fleet.problems.journal_problems import find_journal_problems
from gpufleet.fleet.problems.machines import find_interruptions, find_machine_problems
from gpufleet.fleet.problems.spending import find_overspending
from gpufleet.fleet.problems.stuck import find_stuck_jobs
from gpufleet.fleet.problems.unmeasured import find_denied, find_uncounted, find_unmeasured
from gpufleet.fleet.problems.waiting import Explainer, find_waiting_jobs, providers_with_waits, waiting_jobs
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.model import Job, Overlay, Problem, Snapshot, total_waste
from gpufleet.tasks.policy import Policy


class Kind(NamedTuple):
    finders: Sequence[Callable[[Evidence], Iterable[Problem]]]  # One may find several kinds; it runs once.
    severe: bool = False  # shown as an error, not a warning
    wastes: bool = True  # so a missing cost is unknown, not nothing
    headline: bool = False  # the Overview shows one early, though it costs nothing yet
    explains_idle: bool = False  # its subject is not also reported as idle
    fails_check: bool = True


# Every kind of problem. Of two problems with one key, the earlier finder's is kept.
KINDS: Mapping[str, Kind] = {
    "unconfirmed": Kind([find_journal_problems], severe=True),
    "lease": Kind([find_journal_problems], wastes=False, headline=True),
    "unhealthy": Kind([find_machine_problems], severe=True),
    "finished": Kind([find_machine_problems], explains_idle=True),
    "stopped": Kind([find_machine_problems]),
    "interrupted": Kind([find_machine_problems, find_interruptions], severe=True, headline=True),
    "reservation": Kind([find_machine_problems]),
    "stuck": Kind(
        [find_journal_problems, find_machine_problems, find_stuck_jobs], severe=True, explains_idle=True
    ),
    "pending": Kind([find_waiting_jobs], wastes=False, headline=True),
    "budget": Kind([find_overspending], severe=True, wastes=False),
    "idle": Kind([find_idle]),
    "autostop": Kind([find_autostops], wastes=False, headline=True),
    "unmeasured": Kind([find_unmeasured], wastes=False),
    "uncounted": Kind([find_uncounted], fails_check=False),  # A key may be limited on purpose.
    "access": Kind([find_denied], severe=True, wastes=False),
}


class Analyst:
    def __init__(self, config: Config, policy: Policy) -> None:
        self._config = config
        self._explainers: defaultdict[str, Explainer] = defaultdict(partial(Explainer, policy))
        self._with_reasons: Overlay[Job] = Overlay(sparse=True)
        self._waiting: Container[str] = ()

    def analyse(
        self,
        rows: Snapshot,
        ledger: Ledger,
        accounts: Mapping[str, str],
        listings: Mapping[str, Listing] = {},
    ) -> Snapshot:
        """It runs no plugin's code: why a job waits is as `explain_waits` last found it."""
        self._waiting = providers_with_waits(rows)
        explanations = {name: self._explainers[name].by_job for name in self._waiting}
        evidence = Evidence(rows, self._config, ledger, accounts, explanations, listings)
        finders = dict.fromkeys(finder for kind in KINDS.values() for finder in kind.finders)
        found = [problem for finder in finders for problem in finder(evidence)]
        causes = {problem.subject: problem for problem in found if KINDS[problem.kind].explains_idle}
        found = [it for it in found if not (it.kind == "idle" and _explains(causes.get(it.subject), it))]
        distinct = {problem.key: problem for problem in reversed(found)}
        problems = [*distinct.values()]
        if ledger.snoozed_until or ledger.team.snoozes:
            problems = [_with_snooze(problem, evidence) for problem in problems]
        reasons = {it.subject: {"reason": it.summary} for it in problems if it.kind == "pending"}
        return replace(
            rows,
            jobs=self._with_reasons.apply({"": rows.jobs}, lambda job: reasons.get(job.id, {}), reasons),
            problems=sorted(problems, key=_urgency),
            wasted_per_hour=total_waste(problems),
        )

    def has_waits(self, provider: str) -> bool:
        """Whether the snapshot last analysed has anything for `explain_waits`."""
        return provider in self._waiting

    def sizes_waited_for(self, snapshot: Snapshot) -> list[int]:
        """In GPUs on one node, the commonest first."""
        sizes = Counter(
            job.demand.gpus for job in waiting_jobs(snapshot) if job.demand and job.demand.gpus > 1
        )
        return [size for size, _ in sizes.most_common()]

    def explain_waits(self, snapshot: Snapshot, provider: str, *, sparingly: bool = False) -> bool:
        """Runs the provider's `Constraints`, which may be slow. Returns whether anything changed."""
        jobs = [job for job in waiting_jobs(snapshot) if job.provider == provider and job.demand]
        return self._explainers[provider].renew(snapshot, jobs, sparingly=sparingly)


def _explains(cause: Problem | None, idle: Problem) -> bool:
    return cause is not None and total_waste([cause, idle]) == total_waste([cause])


def _with_snooze(problem: Problem, evidence: Evidence) -> Problem:
    """Without a team the journal decides, since an older gpufleet writes only there."""
    ledger, rows = evidence.ledger, evidence.snapshot
    until = ledger.snoozed_until.get(problem.key)
    noted = (
        ledger.team.snoozes.get(problem_key(problem, rows, evidence.scopes)) if ledger.team.snoozes else None
    )
    if noted and (ledger.has_team or (until and abs(until - noted.until).total_seconds() < 1)):
        until, problem = noted.until, replace(problem, snoozed_by=noted.actor, snooze_note=noted.note or None)
    if until and until > rows.taken_at:
        return replace(problem, snoozed_until=until)
    return replace(problem, snoozed_by=None, snooze_note=None) if noted else problem


def _urgency(problem: Problem) -> tuple[bool, float, bool, str]:
    return (
        problem.snoozed_until is not None,
        -(problem.cost_per_hour or 0),
        problem.kind == "pending",
        problem.key,
    )
