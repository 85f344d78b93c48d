"""The user's jobs that squeue has forgotten: from the accounts, their own notes, and earlier listings.

Before 24.05 the accounts do not say where a job's log is, and many clusters keep none. So the user's own jobs
are kept in a file, as they were last seen.
"""

import re
import shlex
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from gpufleet.providers.slurm import SlurmSettings, commands, notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.commands import Reply
from gpufleet.providers.slurm.records import NONE, VANISHED, JobRecord
from gpufleet.sdk import Rejected, write_private_file

DAY = 86_400
KEPT_DAYS, MOST_KEPT = 30, 2000
MOST_LISTED = 100  # rows, of the last day
ACCOUNTS_SECONDS = 8

_JOB_ID = re.compile(r"([0-9]+)(?:_\[?([^\]]+)\]?|\+([0-9]+))?")


class _Stored(msgspec.Struct):
    version: Literal[1]
    jobs: list[JobRecord]


def script(mark: str, settings: SlurmSettings, name: str = "") -> str:
    """It defines `ended`, which looks for the last day's jobs, or for those with this id or name."""
    found = _JOB_ID.fullmatch(name)
    return commands.script(
        "ended",
        mark=mark,
        root=settings.job_folder,
        days=KEPT_DAYS if name else 1,
        job=found[1] if found else "",
        job_name="" if found else name,
        accounts_seconds=ACCOUNTS_SECONDS,
    )


def read_ended(reply: Reply, mark: str, cluster: Cluster) -> list[JobRecord]:
    site = cluster.site
    found = (
        _from_notes(reply.text("notes"), site.login, cluster.folder)
        if "notes" in reply
        else _from_accounts(reply.text("ended"), mark)
    )
    own = f"by uid {site.uid}"
    return [replace(it, reason=f"by {site.login}") if it.reason == own else it for it in found if it.finished]


def from_sacct(row: dict[str, str]) -> JobRecord:
    row = {column.lower(): value for column, value in row.items()}
    parts = _JOB_ID.fullmatch(row["jobid"])
    lead, tasks, offset = parts.groups() if parts else (row["jobidraw"], None, None)
    state, _, by = row["state"].partition(" ")
    stdout, stderr = _logs_in(row.get("submitline", ""))
    return JobRecord(
        id=row["jobidraw"],
        array_id=lead,
        tasks=tasks or NONE,
        het_id=lead if offset else NONE,
        het_offset=offset or NONE,
        user=row["user"],
        account=row["account"],
        qos=row["qos"],
        partition=row["partition"],
        state=state,
        reason=by.replace("by ", "by uid "),
        node_list=notation.given(row["nodelist"]) or "",
        node_count=row["nnodes"],
        tres=row["alloctres"] or row.get("reqtres", ""),
        submitted=row.get("submit", ""),
        started=row["start"],
        ends=row["end"],
        time_limit=row["timelimit"],
        exit_code=row["exitcode"],
        work_dir=row.get("workdir", ""),
        stdout=row.get("stdout") or stdout,
        stderr=row.get("stderr") or stderr,
        name=row["jobname"],
    )


def _from_accounts(text: str, mark: str) -> Iterator[JobRecord]:
    """No mark follows a row's last field, which is its number, and a line break."""
    header, _, body = text.partition("\n")
    columns = header.split(mark)
    row = re.escape(mark).join(["(.*?)"] * (len(columns) - 1) + [r"([0-9]+)\n"])
    for values in re.findall(row, body, re.S) if columns[1:] else ():
        yield from_sacct(dict(zip(columns, values, strict=True)))


def _logs_in(command_line: str) -> tuple[str, str]:
    with suppress(ValueError):
        line = " ".join(shlex.split(command_line))
        found = (re.search(rf" (?:-{flag[0]} ?|--{flag}[= ])(\S+)", line) for flag in ("output", "error"))
        stdout, stderr = (it[1] if it else "" for it in found)
        return stdout, stderr
    return "", ""


def _from_notes(text: str, login: str, folder: str) -> Iterator[JobRecord]:
    """As shell/job.sh writes them, each after its path."""
    for line in text.splitlines():
        work_dir, _, note = line.rpartition("/ended:1 ")
        if len(fields := note.split(" ", 8)) == 9 and work_dir.replace("//", "/").startswith(f"{folder}/"):
            job, started, ends, code, partition, nodes, node_count, gpus, name = fields
            yield JobRecord(
                id=job,
                user=login,
                partition=partition,
                state="COMPLETED" if code == "0" else "FAILED",
                node_list=nodes,
                node_count=node_count,
                per_node=f"gpu:{gpus}",
                submitted=started,
                started=started,
                ends=ends,
                exit_code=f"{code}:0",
                work_dir=work_dir,
                name=name,
            )


class OwnJobs:
    def __init__(self, folder: Path) -> None:
        self._path, self._dismissed = folder / "jobs.json", folder / "dismissed"
        self._lock = threading.Lock()
        self._known: dict[str, JobRecord] | None = None  # by label
        self._recalled: set[str] = set()  # keys

    def any_vanished(self, listed: Iterable[JobRecord]) -> bool:
        """Whether a job has left squeue without having been seen to end."""
        with self._lock:
            ids = {record.id for record in listed}
            return any(not it.finished and it.id not in ids for it in self._records().values())

    def merge(self, listed: Sequence[JobRecord], ended: Iterable[JobRecord], now: int) -> list[JobRecord]:
        """Takes in the user's jobs in squeue, and ended ones. Returns those to list besides."""
        with self._lock:
            before, live = self._records(), {record.id: record for record in listed}
            known = self._with(before, ended)
            for job_id, record in known.items():
                if not record.finished and job_id not in live:
                    known[job_id] = replace(record, state=VANISHED, ends=str(now))
            # A waiting job's reason and priority change all the time, and are not worth a write.
            changed = {it.id: it for it in listed if not _is_as_known(it, known.get(it.id))}
            newest = sorted((known | changed).values(), key=lambda it: it.submitted, reverse=True)
            kept = (
                it
                for it in newest
                if it.id in live or it.key in self._recalled or _age(it, now) < KEPT_DAYS * DAY
            )
            self._known = known = {it.id: it for it in kept}
            if known != before:
                with suppress(OSError):  # Only the logs of forgotten jobs depend on it.
                    write_private_file(
                        self._path, msgspec.json.encode(_Stored(1, [*known.values()][:MOST_KEPT]))
                    )
            gone = [it for it in known.values() if it.id not in live]
            recent = (it for it in gone if it.state != VANISHED and it.node_list and _age(it, now) < DAY)
            keys = {*list(dict.fromkeys(it.key for it in recent))[:MOST_LISTED], *(it.key for it in listed)}
            return [
                it for it in gone if it.key in self._recalled or (it.key in keys and it.state != VANISHED)
            ]

    def recall(self, name: str, ended: Iterable[JobRecord]) -> bool:
        with self._lock:
            self._known = known = self._with(self._records(), ended)
            named = [it for it in known.values() if name in (it.name, it.key, it.label)]
            self._recalled.update(it.key for it in sorted(named, key=lambda it: it.submitted)[-1:])
            return bool(named)

    def dismissed(self) -> set[str]:
        """The keys of the jobs that were torn down from here, which are not listed once they have ended."""
        with suppress(OSError):
            return {path.name for path in self._dismissed.iterdir()} - self._recalled
        return set()

    def dismiss(self, key: str, now: float) -> None:
        """A file for each, so that two processes lose none of each other's."""
        self._recalled.discard(key)
        try:
            write_private_file(self._dismissed / key, b"")
        except OSError as error:
            raise Rejected(f"Cannot write to {self._dismissed}: {error.strerror}") from error
        with suppress(OSError):
            for path in [it for it in self._dismissed.iterdir() if now - it.stat().st_mtime > 2 * DAY]:
                path.unlink()

    def restore(self, key: str) -> None:
        with suppress(OSError):
            (self._dismissed / key).unlink()

    def _records(self) -> dict[str, JobRecord]:
        if self._known is None:
            self._known = {}
            with suppress(OSError, ValueError):
                self._known = {
                    it.id: it for it in msgspec.json.decode(self._path.read_bytes(), type=_Stored).jobs
                }
        return self._known

    @staticmethod
    def _with(known: dict[str, JobRecord], ended: Iterable[JobRecord]) -> dict[str, JobRecord]:
        """What squeue once said of a job's request and its log is more than the accounts keep."""
        merged = dict(known)
        for record in ended:
            seen = known.get(record.id)
            if seen is None or (seen.name, seen.key) != (record.name, record.key):
                merged[record.id] = record
            elif not seen.finished or seen.state == VANISHED or record.reason:
                outcome = ("tasks", "state", "reason", "node_list", "started", "ends", "exit_code")
                merged[record.id] = replace(seen, **{name: getattr(record, name) for name in outcome})
        return merged


def _is_as_known(record: JobRecord, known: JobRecord | None) -> bool:
    return known is not None and (record.state, record.submitted, record.tasks, record.name) == (
        known.state,
        known.submitted,
        known.tasks,
        known.name,
    )


def _age(record: JobRecord, now: int) -> int:
    return now - (notation.epoch(record.ends) or notation.epoch(record.submitted) or now)
