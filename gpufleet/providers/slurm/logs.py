"""A job's log, which is a file that the login node sees. Following it makes no call to Slurm."""

import posixpath
import threading
from collections.abc import Generator, Iterator
from typing import Literal

from gpufleet.providers.slurm import commands, notation
from gpufleet.providers.slurm.jobs import Seat
from gpufleet.providers.slurm.listing import Lister
from gpufleet.providers.slurm.records import NONE, JobRecord
from gpufleet.sdk import Deadline, Job, LogOptions, ProviderError, Rejected, TimedOut
from gpufleet.sdk.ssh.connection import Connection, ScriptFailed, Unreachable, assignments

FOLLOW_SECONDS = 5  # for one remote reader
MOST_READERS = 6  # sshd allows ten sessions on a connection.
PAUSE_SECONDS = 1
APPEARS_WITHIN_SECONDS = 90  # of the job's start
RECONNECT_ATTEMPTS = 300
_EXITS: dict[int, Literal["missing", "more"]] = {66: "missing", 75: "more"}  # of log.sh
_NO_TASK = "4294967294"


def log_path(record: JobRecord, place: int = 0, *, errors: bool = False) -> str:
    if record.launch_id:
        return f"{record.work_dir}/log{f'-{place}' if place else ''}"
    is_task = record.tasks != NONE
    pattern = notation.given(record.stderr if errors else record.stdout)
    # Until 22.05 squeue fills in the default as if it were no array.
    if is_task and pattern == posixpath.join(record.work_dir, f"slurm-{record.id}.out"):
        pattern = None
    values = {
        "A": record.array_id or record.id,
        "a": record.tasks if is_task else _NO_TASK,
        "b": record.tasks[-1] if is_task else _NO_TASK[-1],
        **dict.fromkeys("jJ", record.id),
        "N": record.nodes[0] if record.nodes else "",
        **dict.fromkeys("nt", "0"),
        "s": "batch",
        "u": record.user,
        "x": record.name,
    }
    name = notation.file_name(pattern or ("slurm-%A_%a.out" if is_task else "slurm-%j.out"), values)
    return posixpath.join(record.work_dir, name)


class Logs:
    def __init__(self, lister: Lister, connection: Connection) -> None:
        self._lister, self._connection = lister, connection
        self._readers = threading.Semaphore(MOST_READERS)
        self._followers: set[object] = set()

    def read(self, job: Job, seat: Seat, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        record = seat.record
        if options.previous:
            raise Rejected(f"Slurm keeps no log of an earlier run of {job.name}")
        if options.container not in (None, "stdout", "stderr"):
            raise Rejected(f"{job.name} has no container {options.container}", "Choose stdout or stderr.")
        is_many = record.tasks != NONE and not record.tasks.isdecimal()
        # The batch script runs on the first node of the first part, and only its output has a known place.
        has_log = record.launch_id or (seat.place == 0 and record.het_offset in (NONE, "0"))
        if not has_log or is_many:
            return
        if not (options.follow or record.nodes):
            if len(job.replicas) > 1 and (job.status != "queued" or job.replicas[0].handle != seat):
                return
            fix = "" if record.finished else "Follow the log to wait for it."
            raise ProviderError(f"{job.name} has not started, so it has no log", fix)
        position = _Position(options.tail)
        if options.follow:
            try:
                yield from self._follow(job, seat, position, options, deadline)
            finally:
                self._followers.discard(position)
        elif (yield from self._read(record, seat.place, position, 0, options, deadline)) == "missing":
            self._require_excuse(job, record, seat.place, options, deadline)

    def _follow(
        self, job: Job, seat: Seat, position: "_Position", options: LogOptions, deadline: Deadline
    ) -> Iterator[bytes]:
        record, failures = seat.record, 0
        while True:
            try:
                self._lister.current(deadline)
                row = self._lister.rows.get(job.id)
                seats = (it.handle for it in row.replicas) if isinstance(row, Job) else ()
                latest = next((it.record for it in seats if it.record.label == record.label), None)
                is_over, record = latest is None or latest.finished, latest or record
                self._followers.update([position] * bool(record.nodes))
                lingers = not is_over and len(self._followers) < MOST_READERS
                # Only a launched job's log has a name before the job has nodes.
                outcome = "missing"
                if record.nodes or record.launch_id:
                    seconds = FOLLOW_SECONDS * lingers
                    outcome = yield from self._read(record, seat.place, position, seconds, options, deadline)
                if outcome == "missing" and record.nodes:
                    self._require_excuse(job, record, seat.place, options, deadline)
                if outcome == "ended" and not is_over and seat.place == 0:
                    self._await_end(record, deadline)
                if is_over or outcome == "ended":
                    return
                failures = 0
            except (Unreachable, TimedOut):
                if (failures := failures + 1) > RECONNECT_ATTEMPTS or deadline.ended:
                    raise
                lingers = False
            if not (lingers and (record.nodes or record.launch_id)):
                deadline.sleep(PAUSE_SECONDS, f"the log of {job.name}")

    def _read(
        self,
        record: JobRecord,
        place: int,
        position: "_Position",
        seconds: int,
        options: LogOptions,
        deadline: Deadline,
    ) -> Generator[bytes, None, str]:
        reader = assignments(
            log=log_path(record, place, errors=options.container == "stderr"),
            ended=f"{record.work_dir}/ended" if record.launch_id else "",
            search=record.label.partition("+")[0] if not (record.launch_id or record.stdout) else "",
            folder=record.work_dir,
            started=notation.epoch(record.started) or 0,
            offset="" if position.offset is None else position.offset,
            lines="" if position.lines is None else max(0, position.lines),
            seconds=seconds,
        ) + commands.source("log")
        while not self._readers.acquire(timeout=deadline.remaining(0.2)):
            deadline.check("a turn to read the log")
        try:
            with self._connection.session(reader, deadline) as session:
                position.offset = notation.count(session.read_until("log").strip())
                for chunk in session.stream():
                    position.offset += len(chunk)
                    yield chunk
            return "ended"
        except ScriptFailed as error:
            if error.status not in _EXITS:
                raise
            if _EXITS[error.status] == "missing":
                position.lines = None  # All of it will be new.
            return _EXITS[error.status]
        finally:
            self._readers.release()

    def _require_excuse(
        self, job: Job, record: JobRecord, place: int, options: LogOptions, deadline: Deadline
    ) -> None:
        """A log may be missing if the job has only just started, or that rank never did."""
        now, path = (
            self._lister.current(deadline).now,
            log_path(record, place, errors=options.container == "stderr"),
        )
        is_new = now - (notation.epoch(record.started) or now) < APPEARS_WITHIN_SECONDS
        if place or record.status == "starting" or (is_new and not record.finished and options.follow):
            return
        if record.finished:
            fix = "It was moved or deleted, or only its node sees it."
        else:
            fix = f"An interactive job has none. If only its node sees it, try `gpufleet ssh {job.key}`."
        raise ProviderError(f"The log of {job.name} is not at {path}", fix)

    def _await_end(self, record: JobRecord, deadline: Deadline) -> None:
        """So that the listing which follows has the job's outcome."""
        for pause in (0.2, 0.5, 1, 2, 4):
            deadline.sleep(pause, "the job to end")
            words = ("squeue", "-h", "-j", record.id, "-t", "running,completing", "-o", "%i")
            if not commands.ask(self._connection, deadline, *words).text("answer").strip():
                return


class _Position:
    def __init__(self, lines: int | None) -> None:
        self.lines = lines
        self.offset: int | None = None
