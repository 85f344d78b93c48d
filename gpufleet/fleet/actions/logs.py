"""The logs of all of a job's replicas, as one stream."""

from collections.abc import Iterator
from functools import partial

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, UsageError, explain
from gpufleet.fleet.actions.log_queue import LogChunk, LogQueue
from gpufleet.fleet.collect.validation import validate_log_data
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.store.entries import is_same
from gpufleet.model import Job, Node, Replica, Target
from gpufleet.sdk.protocols import LogOptions, TailsLogs
from gpufleet.threads import spawn

MOST_REPLICAS = 256


def job_for_logs(fleet: Fleet, target: Target) -> Job:
    """A machine stands for the job that it was launched with, or else for its only one."""
    if isinstance(target, Job):
        return target
    jobs = [job for job in fleet.jobs_on(target) if "logs" in job.actions]
    launched = [job for job in jobs if job.launch_id and job.launch_id == target.launch_id]
    if launched or len(jobs) == 1:
        return (launched or jobs)[0]
    if jobs:
        raise UsageError(
            f"Several jobs are on {target.name}", f"Name one: {', '.join(job.id for job in jobs)}"
        )
    if target.status in ("stopped", "stopping"):
        raise FleetError(f"{target.name} is {target.status}, so no log on it can be read")
    raise FleetError(f"No job with a log is on {target.name}")


def stream_logs(
    fleet: Fleet, target: Target, options: LogOptions, deadline: Deadline, rank: int | None = None
) -> Iterator[LogChunk]:
    """Until every log has ended or `deadline` is cancelled. Following waits for replicas to come."""
    source = fleet.sources[target.provider]
    provider = source.able_to(TailsLogs, "read logs")
    if options.follow:
        fleet.pollers[source.name].keep_rows_current()
    with deadline.within() as reading:
        try:
            job = _wait_for_job(fleet, target, reading) if options.follow else job_for_logs(fleet, target)
            yield from _Streams(fleet, provider, job, options, rank, reading).chunks()
        except Cancelled:
            return
        finally:
            reading.cancel()


def _wait_for_job(fleet: Fleet, target: Target, deadline: Deadline) -> Job:
    """A machine that is still booting has no job yet."""
    while isinstance(target, Node) and not fleet.jobs_on(target) and _is_being_launched(fleet, target):
        deadline.sleep(1)
        fleet.journal.reload()
    return job_for_logs(fleet, target)


def _is_being_launched(fleet: Fleet, node: Node) -> bool:
    launches = fleet.journal.ledger.launches
    listing = fleet.sources[node.provider].listing
    listed = listing.find(node.id) if listing else None
    in_progress = any(one.id == node.launch_id and one.in_progress(fleet.clock()) for one in launches)
    return in_progress or (
        listed is not None and listed.launch_id is not None and listed.status == "starting"
    )


class _Streams:
    def __init__(
        self,
        fleet: Fleet,
        provider: TailsLogs,
        job: Job,
        options: LogOptions,
        rank: int | None,
        deadline: Deadline,
    ) -> None:
        self._fleet = fleet
        self._provider = provider
        self._job = job
        self._options = options
        self._rank = rank
        self._deadline = deadline
        self._queue = LogQueue(deadline)
        self._opened: set[str] = set()
        self._open = 0
        self._listing = fleet.sources[job.provider].listing
        self._job_is_gone = False

    def chunks(self) -> Iterator[LogChunk]:
        self._require_something_to_read()
        self._open_new_replicas()
        failed = False
        while self._open or not (failed or self._is_over()):
            self._deadline.check("the log")
            for chunk in self._queue.take():
                failed |= chunk.error is not None
                self._open -= chunk.ended
                if not self._open:
                    self._fleet.pollers[self._job.provider].hurry_rows()
                yield chunk
            if self._options.follow:
                self._follow_listing()
        if not self._opened:
            raise FleetError(
                f"{self._job.name} ended before it had a log: {self._job.reason or self._job.status}"
            )

    def _require_something_to_read(self) -> None:
        job = self._job
        ranks = sorted({replica.rank for replica in job.replicas})
        more_may_come = self._options.follow and job.status in ("queued", "starting")
        if self._rank is not None and ranks and self._rank not in ranks and not more_may_come:
            raise UsageError(
                f"{job.name} has no rank {self._rank}", f"Its ranks: {', '.join(map(str, ranks))}."
            )
        if "logs" not in job.actions and not more_may_come:
            why = f" ({job.reason})" if job.reason else ""
            raise FleetError(f"{job.name} has no log to read: it is a {job.status} {job.kind}{why}")
        if not ranks and not self._options.follow:
            fix = "" if job.finished else "Follow the log to wait for it."
            raise FleetError(f"{job.name} has no log: it is {job.status}, with no replica", fix)

    def _is_over(self) -> bool:
        if not self._options.follow or self._job_is_gone or self._job.finished:
            return True
        # One rank of a job that goes on.
        mine = [replica for replica in self._job.replicas if replica.rank == self._rank]
        return bool(mine) and all(replica.status in ("succeeded", "failed") for replica in mine)

    def _follow_listing(self) -> None:
        listing = self._fleet.sources[self._job.provider].listing
        if listing is None or listing is self._listing or listing.inventory.loading:
            return
        self._listing = listing
        found = listing.find(self._job.id)
        if isinstance(found, Job) and is_same(found, self._job.created_at):
            self._job = found
            self._open_new_replicas()
        else:
            self._job_is_gone = listing.is_complete(for_machines=False)

    def _open_new_replicas(self) -> None:
        for replica in self._job.replicas:
            if replica.name not in self._opened and self._rank in (None, replica.rank):
                if self._open >= MOST_REPLICAS:
                    raise UsageError(
                        f"{self._job.name} has over {MOST_REPLICAS} replicas", "Choose one rank."
                    )
                self._opened.add(replica.name)
                self._open += 1
                spawn(partial(self._read, replica), "log")

    def _read(self, replica: Replica) -> None:
        error = None
        try:
            for data in self._provider.logs(self._job, replica, self._options, self._deadline):
                if not self._queue.put(LogChunk(self._job, replica, validate_log_data(data))):
                    return
        except (Exception, SystemExit) as failure:
            error = explain(failure)
        self._queue.put(LogChunk(self._job, replica, ended=True, error=error))
