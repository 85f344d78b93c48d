"""Reading the logs of all of a job's replicas as one stream, and saving them."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, UsageError, explain
from gpufleet.fleet.actions.log_queue import PAUSE, LogChunk, LogQueue
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.store import StateError, Store
from gpufleet.fleet.store.entries import is_same
from gpufleet.model import Job, Node, Replica, Target
from gpufleet.sdk.protocols import LogOptions, TailsLogs
from gpufleet.secret import Secret, redact
from gpufleet.storage import write_private_parts
from gpufleet.threads import begin, spawn

MOST_REPLICAS = 4096  # Each has a thread.
MOST_DOWNLOADS = 64  # at once, of logs that are not followed
MAX_LINE_BYTES = 16 * 2**20  # A longer one is masked in parts.
KEPT_LINES, KEPT_BYTES, KEPT_REPLICAS = 2000, 2**20, 8


class Logs:
    def __init__(self, collector: Collector, store: Store) -> None:
        self._collector, self._store = collector, store

    def pause_reading(self, seconds: float) -> None:
        """Of all logs. No line is lost."""
        PAUSE.begin(seconds)

    def stream(
        self, target: Target, options: LogOptions, deadline: Deadline, rank: int | None = None
    ) -> Iterator[LogChunk]:
        """Until every log has ended or `deadline` is cancelled. Following waits for replicas to come."""
        if isinstance(target, Node) and target.aliases and self._collector.aliases.jobs_on(target):
            target = self._job_of(target)  # It may be another provider's.
        source = self._collector.sources[target.provider]
        provider = source.able_to(TailsLogs, "read logs")
        if options.follow:
            self._collector.keep_rows_current(source.name)
        with deadline.within() as reading:
            try:
                job = self._wait_for_job(target, reading) if options.follow else self._job_of(target)
                _learn_secrets(self._store.secret_names_of(job))
                yield from _Streams(source, provider, job, options, rank, reading).chunks()
            except Cancelled:
                return
            finally:
                reading.cancel()

    def save(self, job: Job, secret_names: Sequence[str], deadline: Deadline, seconds: float) -> Path:
        """The file appears only once it is whole and on disk."""
        source, path = self._collector.sources[job.provider], self._store.log_path(job)
        provider = source.able_to(TailsLogs, "read logs")
        _learn_secrets(secret_names)

        def download(step: Deadline) -> None:
            logs = (provider.logs(job, replica, LogOptions(), step) for replica in job.replicas)
            try:
                write_private_parts(path, (text for log in logs for text in _masked(log)))
            except OSError as error:
                raise StateError(f"Cannot write {path}: {error.strerror or error}") from error

        source.call(download, deadline, seconds)
        return path

    def save_end(self, job: Job, deadline: Deadline) -> None:
        """The last lines of its failed replicas, and then of the first. An unreadable one is left out."""
        source, path = self._collector.sources[job.provider], self._store.log_path(job)
        provider = source.able_to(TailsLogs, "read logs")
        _learn_secrets(self._store.secret_names_of(job))
        replicas = sorted(job.replicas, key=lambda it: it.status != "failed")[:KEPT_REPLICAS]

        def read(replica: Replica, step: Deadline) -> bytes:
            kept = bytearray()
            for data in _masked(provider.logs(job, replica, LogOptions(tail=KEPT_LINES), step)):
                kept += data
                del kept[:-KEPT_BYTES]
            prefix = f"[rank {replica.rank}] ".encode() * (len(job.replicas) > 1)
            lines = bytes(kept).removesuffix(b"\n").split(b"\n") if kept else ()
            return b"".join(prefix + line + b"\n" for line in lines)

        reads = [begin(partial(source.call, partial(read, it), deadline, None, 0), "log") for it in replicas]
        ends = [it.result() for it in reads if not it.exception()] or [it.result() for it in reads]
        try:
            if any(ends) or not path.exists():
                write_private_parts(path, ends)
        except OSError as error:
            raise StateError(f"Cannot write {path}: {error.strerror or error}") from error

    def _job_of(self, target: Target) -> Job:
        """A machine stands for the job that it was launched with, or else for its only one."""
        if isinstance(target, Job):
            return target
        jobs = [job for job in self._collector.aliases.jobs_on(target) if "logs" in job.actions]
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

    def _wait_for_job(self, target: Target, deadline: Deadline) -> Job:
        """A machine that is still booting has no job yet."""
        while (
            isinstance(target, Node)
            and not self._collector.aliases.jobs_on(target)
            and self._is_being_launched(target)
        ):
            deadline.sleep(1)
            self._store.journal.reload()
        return self._job_of(target)

    def _is_being_launched(self, node: Node) -> bool:
        launches = self._store.journal.ledger.launches
        listing = self._collector.sources[node.provider].listing
        listed = listing.find(node.id) if listing else None
        in_progress = any(
            one.launch_id == node.launch_id and one.in_progress(self._collector.clock()) for one in launches
        )
        return in_progress or (
            listed is not None and listed.launch_id is not None and listed.status == "starting"
        )


class _Streams:
    def __init__(
        self,
        source: Source,
        provider: TailsLogs,
        job: Job,
        options: LogOptions,
        rank: int | None,
        deadline: Deadline,
    ) -> None:
        self._source = source
        self._provider = provider
        self._job = job
        self._options = options
        self._rank = rank
        self._deadline = deadline
        self._queue = LogQueue(deadline)
        self._opened: set[str] = set()
        self._open = 0
        self._slots = threading.Semaphore(MOST_REPLICAS if options.follow else MOST_DOWNLOADS)
        self._listing = source.listing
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
                    self._source.rows_wanted.set()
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
        hosts = [self._listing.nodes.get(it) for it in self._job.nodes] if self._listing else []
        if hosts and all(it and it.rented and it.status in ("stopped", "down") for it in hosts):
            return True
        # One rank of a job that goes on.
        mine = [replica for replica in self._job.replicas if replica.rank == self._rank]
        return bool(mine) and all(replica.status in ("succeeded", "failed") for replica in mine)

    def _follow_listing(self) -> None:
        listing = self._source.listing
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
            with self._slots:
                self._deadline.check("the log")
                for data in self._provider.logs(self._job, replica, self._options, self._deadline):
                    if type(data) is not bytes:
                        data = validated(bytes(data) if isinstance(data, bytearray) else data, bytes, "logs")
                    if not self._queue.put(LogChunk(self._job, replica, data)):
                        return
        except (Exception, SystemExit) as failure:
            error = explain(failure)
        self._queue.put(LogChunk(self._job, replica, ended=True, error=error))


def _learn_secrets(names: Sequence[str]) -> None:
    """Their values are stored nowhere, but may be exported here too."""
    for name in names:
        Secret(os.environ.get(name, ""))


def _masked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """In whole lines, since a chunk can end inside a secret."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = len(rest) if len(rest) > MAX_LINE_BYTES else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        yield _without_secrets(rest[:end])
        rest = rest[end:]
    yield _without_secrets(rest)


def _without_secrets(data: bytes) -> bytes:
    return redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
