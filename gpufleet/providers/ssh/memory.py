"""What each host had when it last answered, kept across runs."""

import hashlib
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.providers.machine.records import out_of_sight
from gpufleet.providers.machine.report import Report
from gpufleet.storage import write_private_file


class LastSeen(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    at: datetime
    report: Report


class Memory:
    """A file per host, so that two copies of gpufleet lose nothing of each other's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def recall(self, host: str) -> LastSeen | None:
        try:
            return msgspec.json.decode(self._path(host).read_bytes(), type=LastSeen)
        except (OSError, ValueError):
            return None

    def remember(self, host: str, seen: LastSeen) -> None:
        lasting = LastSeen(at=seen.at, report=out_of_sight(seen.report))
        with suppress(OSError, UnicodeError):  # A full or read-only home is no reason to stop listing.
            write_private_file(self._path(host), msgspec.json.encode(lasting))

    def _path(self, host: str) -> Path:
        return self._folder / f"{hashlib.sha256(host.encode()).hexdigest()[:24]}.json"
