"""The user's own jobs as they were last seen, kept in a file.

Before 24.05 the accounts do not say where a job's log is, and many clusters keep none.
"""

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.ended import KEPT_DAYS
from gpufleet.providers.slurm.records import VANISHED, JobRecord
from gpufleet.sdk import Rejected, write_private_file
from gpufleet.sdk.files import set_aside

DAY = 86_400
MOST_KEPT = 2000
MOST_LISTED = 100  # rows, of the last day

_OUTCOME = ("tasks", "state", "reason", "node_list", "started", "ends", "exit_code")
# A waiting job's reason and priority change all the time, and are not worth a write.
_gist = attrgetter("state", "submitted", "tasks", "name", "stdout")


class _Stored(msgspec.Struct):
    version: Literal[1]
    jobs: list[JobRecord]


class OwnJobs:
    """Of one cluster."""

    def __init__(self, folder: Path) -> None:
        self._path, self._dismissed = folder / "jobs.json", folder / "dismissed"
        self._lock = threading.Lock()
        self._recalled: set[str] = set()  # keys
        self._known = {record.id: record for record in self._stored()}

    def any_vanished(self, listed: Iterable[JobRecord]) -> bool:
        """Whether a job has left squeue without having been seen to end."""
        ids = {record.id for record in listed}
        return any(not it.finished and it.id not in ids for it in self._known.values())

    def merge(self, listed: Sequence[JobRecord], ended: Iterable[JobRecord], now: int) -> list[JobRecord]:
        """Takes in the user's jobs in squeue, and ended ones. Returns those to list besides."""
        live, names = {it.id for it in listed}, {it.key: it.name for it in listed}
        with self._lock:
            known = _with_outcomes(self._known, ended)
            known |= {it.id: it for it in listed if it.id not in known or _gist(known[it.id]) != _gist(it)}
            kept = {}
            for it in sorted(known.values(), key=attrgetter("submitted"), reverse=True):
                if it.id in live:
                    kept[it.id] = it
                elif names.get(it.key, it.name) != it.name:
                    continue  # Its id has been given out again.
                elif it.key in self._recalled or _age(it, now) < KEPT_DAYS * DAY:
                    kept[it.id] = it if it.finished else replace(it, state=VANISHED, ends=str(now))
            if kept != self._known:
                with suppress(OSError):  # Only the logs of forgotten jobs depend on it.
                    write_private_file(
                        self._path, msgspec.json.encode(_Stored(1, [*kept.values()][:MOST_KEPT]))
                    )
            self._known = kept
        gone = [it for it in kept.values() if it.id not in live]
        recent = (it.key for it in gone if it.state != VANISHED and it.node_list and _age(it, now) < DAY)
        keys = {*list(dict.fromkeys(recent))[:MOST_LISTED], *names}
        return [it for it in gone if it.key in self._recalled or it.key in keys]

    def recall(self, name: str, ended: Iterable[JobRecord]) -> bool:
        with self._lock:
            self._known = known = _with_outcomes(self._known, ended)
            named = [it for it in known.values() if name in (it.name, it.key, it.label)]
            self._recalled.update(it.key for it in sorted(named, key=attrgetter("submitted"))[-1:])
            return bool(named)

    def dismissed(self) -> dict[str, int]:
        """The jobs that were torn down from here, by key, with when they were submitted."""
        with suppress(OSError):
            marks = sorted(path.name.partition("@") for path in self._dismissed.iterdir())
            return {key: notation.epoch(at) or 0 for key, _, at in marks if key not in self._recalled}
        return {}

    def dismiss(self, parts: Sequence[JobRecord]) -> Path:
        """Once it has ended, the job is not listed. A file for each, so that two processes lose none."""
        path = self._dismissed / f"{parts[0].key}@{max(it.submitted for it in parts)}"
        self._recalled.discard(parts[0].key)
        try:
            write_private_file(path, b"")
        except OSError as error:
            raise Rejected(f"Cannot write to {self._dismissed}: {error.strerror}") from error
        with suppress(OSError):
            for old in [it for it in self._dismissed.iterdir() if time.time() - it.stat().st_mtime > 2 * DAY]:
                old.unlink()
        return path

    def _stored(self) -> list[JobRecord]:
        with suppress(OSError):
            try:
                return msgspec.json.decode(self._path.read_bytes(), type=_Stored).jobs
            except ValueError:
                set_aside(self._path)
        return []


def _with_outcomes(known: dict[str, JobRecord], ended: Iterable[JobRecord]) -> dict[str, JobRecord]:
    """What squeue once said of a job's request and its log is more than the accounts keep."""
    merged = dict(known)
    for record in ended:
        seen = known.get(record.id)
        if seen is None or (seen.name, seen.key) != (record.name, record.key):
            merged[record.id] = record
        elif not seen.finished or seen.state == VANISHED or record.reason:
            merged[record.id] = replace(seen, **{name: getattr(record, name) for name in _OUTCOME})
    return merged


def _age(record: JobRecord, now: int) -> int:
    return now - (notation.epoch(record.ends) or notation.epoch(record.submitted) or now)
