"""Adds the problems to a Snapshot, ranked by dollars."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpufleet.config import Config
from gpufleet.fleet.problems.idle import find_idle
from gpufleet.fleet.problems.journal_problems import find_journal_problems
from gpufleet.fleet.problems.machines import find_machine_problems
from gpufleet.fleet.problems.spending import find_overspending
from gpufleet.fleet.problems.stuck import find_stuck_jobs
from gpufleet.fleet.problems.waiting import WaitingJobs
from gpufleet.fleet.store.entries import Ledger
from gpufleet.model import Job, Problem, Snapshot, total_waste
from gpufleet.tasks.policy import Policy


class Analyst:
    """It remembers the jobs that it has given a reason, so that they stay the same objects."""

    def __init__(self, config: Config, policy: Policy) -> None:
        self._config = config
        self._waiting = WaitingJobs(policy)
        self._explained: dict[str, tuple[Job, Job]] = {}

    def analyse(self, rows: Snapshot, ledger: Ledger, accounts: Mapping[str, str]) -> Snapshot:
        found = [
            *find_journal_problems(rows, ledger, accounts),
            *find_machine_problems(rows, self._config.idle),
            *find_stuck_jobs(rows),
            *self._waiting.find(rows),
            *find_overspending(rows, self._config.budget),
        ]
        # Idleness is no news where its cause is already named.
        causes = {problem.subject: problem for problem in found if problem.kind in ("finished", "stuck")}
        found += [
            idle
            for idle in find_idle(rows, self._config.idle)
            if not _explains(causes.get(idle.subject), idle)
        ]
        distinct = {problem.key: problem for problem in reversed(found)}
        problems = [_with_snooze(problem, rows, ledger) for problem in distinct.values()]
        return replace(
            rows,
            jobs=self._with_reasons(rows.jobs, problems),
            problems=sorted(problems, key=_urgency),
            wasted_per_hour=total_waste(problems),
        )

    def _with_reasons(self, jobs: Sequence[Job], problems: Sequence[Problem]) -> Sequence[Job]:
        reasons = {problem.subject: problem.summary for problem in problems if problem.kind == "pending"}
        earlier, self._explained = self._explained, {}

        def explained(job: Job) -> Job:
            known = earlier.get(job.id)
            if not (known and known[0] is job and known[1].reason == reasons[job.id]):
                known = job, replace(job, reason=reasons[job.id])
            self._explained[job.id] = known
            return known[1]

        return [explained(job) if job.id in reasons else job for job in jobs] if reasons else jobs


def _explains(cause: Problem | None, idle: Problem) -> bool:
    return cause is not None and total_waste([cause, idle]) == total_waste([cause])


def _with_snooze(problem: Problem, rows: Snapshot, ledger: Ledger) -> Problem:
    until = ledger.snoozed_until.get(problem.key)
    return replace(problem, snoozed_until=until) if until and until > rows.taken_at else problem


def _urgency(problem: Problem) -> tuple[bool, float, bool, str]:
    return (
        problem.snoozed_until is not None,
        -(problem.cost_per_hour or 0),
        problem.kind == "pending",
        problem.key,
    )
