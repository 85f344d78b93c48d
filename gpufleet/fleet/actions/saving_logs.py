"""Keeping a job's log before its machine goes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpufleet.deadline import Deadline
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Launch
from gpufleet.model import Job
from gpufleet.sdk.protocols import LogOptions, TailsLogs
from gpufleet.secret import Secret, redact
from gpufleet.storage import write_private_parts

MAX_LINE_BYTES = 16 * 2**20  # A longer one is masked in parts.


def save_log(fleet: Fleet, job: Job, secret_names: Sequence[str], deadline: Deadline, seconds: float) -> Path:
    """The file appears only once it is whole and on disk."""
    source = fleet.sources[job.provider]
    provider = source.able_to(TailsLogs, "read logs")
    name = "".join(c if c.isalnum() or c in "-_" else "_" for c in f"{job.name[:80]}-{job.launch_id}")
    path = fleet.folders.state / "logs" / f"{name}.log"
    for secret_name in secret_names:  # Their values are stored nowhere, but may be exported here too.
        Secret(os.environ.get(secret_name, ""))

    def download(step: Deadline) -> None:
        logs = (provider.logs(job, replica, LogOptions(), step) for replica in job.replicas)
        try:
            write_private_parts(path, (text for log in logs for text in _masked(log)))
        except OSError as error:
            raise StateError(f"Cannot write {path}: {error.strerror or error}") from error

    source.call(download, deadline, seconds)
    return path


def find_saved_log(fleet: Fleet, name: str) -> Path | None:
    """Of the latest launch with this name or id, if that has ended."""
    named = [it for it in fleet.journal.entries(Launch) if name in (it.name, it.target) and it.target]
    if not named or named[-1].open or (fleet.limited and named[-1].provider not in fleet.sources):
        return None
    return next((fleet.folders.state / "logs").glob(f"*-{named[-1].id}.log"), None)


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
