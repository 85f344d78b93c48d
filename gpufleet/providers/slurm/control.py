"""Changing jobs and nodes: cancel, hold, release, time limits, drain and resume."""

import math
import shlex
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from gpufleet.providers.slurm import commands, notation
from gpufleet.providers.slurm.limits import limits_on, longest
from gpufleet.providers.slurm.listing import Lister
from gpufleet.providers.slurm.records import NONE, JobRecord
from gpufleet.sdk import ActionCall, Deadline, Job, ProviderError, Rejected, Target
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.text import counted, exact_duration, plain

SHARED_SECONDS = 0.5  # One look at the queue serves all the teardowns that are waiting for it.
DRAIN_CHECK_SECONDS = 30
LONGEST_REASON = 500

_GONE = ("already completing or completed", "invalid job id", "already finished")
_NO_EXTENSION = "Slurm lets only an operator raise the time limit of a job that has started"


class Control:
    def __init__(self, lister: Lister, connection: Connection) -> None:
        self._lister, self._connection = lister, connection
        self._looking = threading.Lock()
        self._live: dict[str, tuple[float, dict[str, str]]] = {}  # by user: when, and the states by key

    def teardown_notes(self, job: Job) -> list[str]:
        parts: Sequence[JobRecord] = job.handle
        notes = ["It has ended, so it only leaves the list." if job.finished else "Slurm cancels it."]
        if parts[0].tasks != NONE and not job.finished:
            left = sum(notation.tasks(it.tasks).number for it in parts if not it.finished)
            notes = [f"Slurm cancels the whole array: {counted(left, 'task')}."]
        return [
            *notes,
            f"Its log and files stay in {parts[0].work_dir}." if job.launch_id else "Its files stay.",
        ]

    def cancel(self, job: Job, deadline: Deadline) -> None:
        # First, since whoever is cut off after scancel must still find the job gone.
        mark = self._lister.own_jobs(self._lister.site).dismiss(job.handle)
        folder = job.handle[0].work_dir if job.launch_id else None
        if job.finished:  # Its id may be another job's by now.
            if folder:
                self._connection.run(f"{_tidying(folder)}; :", deadline)
            return
        try:
            self.cancel_key(job.key, folder, deadline)
        except Rejected:
            mark.unlink(missing_ok=True)
            raise

    def cancel_key(self, key: str, folder: str | None, deadline: Deadline) -> None:
        tidy = f"[ $? != 0 ] || {_tidying(folder)}" if folder else ""
        failure = commands.ask(self._connection, deadline, "scancel", key, then=tidy).failure("answer")
        if failure and not any(words in failure.cause.lower() for words in _GONE):
            raise failure

    def remains(self, job: Target, deadline: Deadline) -> str | None:
        """scancel says nothing of a job that it does not know, so only the queue tells."""
        user = job.owner or ""
        with self._looking:
            if user not in self._live or time.monotonic() - self._live[user][0] > SHARED_SECONDS:
                words = ("squeue", "-h", "-a", f"--user={user}", "-O", "ArrayJobID:|,HetJobID:|,State:|")
                lines = commands.ask(self._connection, deadline, *words)
                if error := lines.error("answer"):
                    raise ProviderError(f"Slurm does not list its jobs: {error}")
                rows = (line.split("|") for line in lines.text("answer").splitlines() if line.count("|") == 3)
                self._live[user] = time.monotonic(), {key: row[2] for row in rows for key in row[:2]}
            state = self._live[user][1].get(job.key)
        return state and f"it is still {state.lower()}"

    def cancel_task(self, call: ActionCall) -> str:
        assert call.replica is not None
        record: JobRecord = call.replica.handle.record
        if record.finished:
            return f"{record.label} has already ended."
        if not record.tasks.isdecimal():
            fix = (
                f"Cancel one with `scancel {record.array_id}_TASK`, or the whole array with `gpufleet down`."
            )
            raise Rejected(f"{record.label} stands for many tasks", fix)
        self.cancel_key(record.label, None, call.deadline)  # The bare id of an array means all of it.
        return f"{record.label} is cancelled."

    def hold(self, call: ActionCall) -> str:
        self._scontrol(
            call.deadline, "uhold", call.target.key
        )  # `hold` by an operator would lock the owner out.
        return f"{call.target.name} is held."

    def release(self, call: ActionCall) -> str:
        self._scontrol(call.deadline, "release", call.target.key)
        return f"{call.target.name} is released."

    def lease_notes(self, job: Job, expires_at: datetime | None) -> list[str]:
        site, cluster = self._lister.site, self._lister.cluster
        record: JobRecord = next(it for it in job.handle if not it.finished)
        seconds = None if expires_at is None else _seconds_until(expires_at)
        if record.tasks != NONE and job.status != "queued":
            fix = f"Use `scontrol update JobId={job.key} TimeLimit=MINUTES`."
            raise Rejected(
                f"{job.name} is an array that has started, whose tasks each end at their own time", fix
            )
        is_later = job.lease_expires_at and (expires_at is None or expires_at > job.lease_expires_at)
        if is_later and job.lease_expires_at and not site.is_operator:
            left = exact_duration(60 * (_seconds_until(job.lease_expires_at) // 60))
            cause = f"The lease of {job.name} cannot be extended: {_NO_EXTENSION}"
            raise Rejected(cause, f"It has {left} left. Ask your administrators, or save its work.")
        partition = cluster.partitions.get(record.partition) if cluster else None
        most = partition and longest(partition, limits_on(site, partition, record.qos, record.account))
        if most and job.status == "queued" and (seconds or math.inf) > most[0]:
            raise Rejected(f"{job.name} would never start: {most[1]} allows {exact_duration(most[0])}")
        if seconds is None:
            return ["It then has no time limit."]
        if job.status == "queued":
            return [
                f"Its time limit becomes {exact_duration(60 * _minutes(seconds))}, counted from its start."
            ]
        return [
            "Slurm ends it then, or up to a minute later.",
            *[f"That is final: {_NO_EXTENSION}."] * (not site.is_operator),
        ]

    def set_lease(self, job: Job, expires_at: datetime | None, deadline: Deadline) -> None:
        seconds = None if expires_at is None else _seconds_until(expires_at)
        text = commands.script("lease", job=job.key, seconds="" if seconds is None else max(1, seconds))
        failure = commands.run(self._connection, text, deadline).failure("answer")
        if failure and "permission denied" in failure.cause and job.owner == self._lister.site.login:
            raise Rejected(f"The lease of {job.name} cannot be extended: {_NO_EXTENSION}")
        if failure:
            raise failure

    def check_node(self, call: ActionCall, *, resumes: bool) -> list[str]:
        if not (self._lister.site.is_operator or self._lister.site.accounts_error):
            raise Rejected("only Slurm's administrators may change a node", "Ask them.")
        if len(call.reason) > LONGEST_REASON:
            raise Rejected(f"the reason is over {LONGEST_REASON} characters long", "Shorten it.")
        if resumes:
            return [f"It takes jobs again. It is now: {call.target.reason or call.target.status}."]
        return ["No new job starts there. Those on it run to their end."]

    def cordon(self, call: ActionCall) -> str:
        """Slurm wants a reason. A node that is out of service already keeps its own."""
        earlier = (
            notation.given(call.target.handle.record.reason) if "resume" in call.target.actions else None
        )
        reason = plain(call.reason).strip() or earlier or "drained with gpufleet"
        self._scontrol(
            call.deadline, "update", f"NodeName={call.target.key}", "State=DRAIN", f"Reason={reason}"
        )
        return f"{call.target.name} takes no new jobs."

    def drain(self, call: ActionCall) -> str:
        with call.deadline.within(DRAIN_CHECK_SECONDS) as step:
            self.cordon(call._replace(deadline=step))
        name, since = call.target.name, time.monotonic()
        while True:
            with call.deadline.within(2 * DRAIN_CHECK_SECONDS) as step:
                nodes = self._lister.inventory(step, since).nodes
            node = next((it for it in nodes if it.key == call.target.key), None)
            if node is None or "resume" not in node.actions:
                raise ProviderError(f"{name} was resumed or removed in the meantime")
            if node.handle.is_idle:
                return f"{name} is drained."
            if not call.patient:
                return f"{name} is draining: its jobs run to their end. Add --wait to wait for that."
            call.progress(f"Draining {name}: its jobs still run")
            since = time.monotonic()
            call.deadline.sleep(DRAIN_CHECK_SECONDS, f"{name} to drain")

    def resume(self, call: ActionCall) -> str:
        # It counts as not responding until it has been pinged, and would show as down until the next listing.
        is_silent = f"sinfo -h -a -n {shlex.quote(call.target.key)} -o %t | grep -qF '*'"
        settle = f"[ $? != 0 ] || for pause in 1 2 3; do {is_silent} || break; sleep $pause; done"
        self._scontrol(call.deadline, "update", f"NodeName={call.target.key}", "State=RESUME", then=settle)
        return f"{call.target.name} takes jobs again."

    def _scontrol(self, deadline: Deadline, *words: str, then: str = "") -> None:
        if failure := commands.ask(self._connection, deadline, "scontrol", *words, then=then).failure(
            "answer"
        ):
            if "Invalid user id" in failure.cause:
                raise Rejected("Slurm refuses: only its administrators may do that", "Ask them.")
            raise failure


def _tidying(folder: str) -> str:
    """A launch that never starts would leave its secrets in its folder."""
    return f"(cd {shlex.quote(folder)} && rm -f variables* registry bundle*)"


def _seconds_until(moment: datetime) -> int:
    return math.ceil((moment - datetime.now(UTC)).total_seconds())


def _minutes(seconds: int) -> int:
    return max(1, math.ceil(seconds / 60))
