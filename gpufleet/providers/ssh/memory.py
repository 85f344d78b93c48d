"""What each host had when it last answered, and whether it has hung since, kept across runs."""

import hashlib
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from gpufleet.sdk import write_private_file
from gpufleet.sdk.ssh.probe import HostInfo

HANG_LASTS_SECONDS = 600

T = TypeVar("T")


class LastSeen(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    at: datetime
    report: HostInfo


class _Hang(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    at: float  # Unix time
    error: str


class Memory:
    """Files per host, so that two copies of gpufleet lose nothing of each other's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def recall(self, host: str) -> LastSeen | None:
        return _read(self._path(host, "json"), LastSeen)

    def remember(self, host: str, seen: LastSeen) -> None:
        _write(self._path(host, "json"), LastSeen(at=seen.at, report=seen.report.stale()))
        with suppress(OSError):
            self._path(host, "hang").unlink()

    def recall_hang(self, host: str) -> str | None:
        """The error of a host that was lately waited for in vain."""
        hang = _read(self._path(host, "hang"), _Hang)
        return hang.error if hang and 0 <= time.time() - hang.at < HANG_LASTS_SECONDS else None

    def remember_hang(self, host: str, error: str) -> None:
        _write(self._path(host, "hang"), _Hang(at=time.time(), error=error))

    def _path(self, host: str, suffix: str) -> Path:
        return self._folder / f"{hashlib.sha256(host.encode()).hexdigest()[:24]}.{suffix}"


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError):
        return None


def _write(path: Path, record: msgspec.Struct) -> None:
    with suppress(OSError, UnicodeError):  # A full or read-only home is no reason to stop listing.
        write_private_file(path, msgspec.json.encode(record))
