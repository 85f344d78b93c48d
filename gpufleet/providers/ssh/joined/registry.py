"""The folders that register.sh keeps on the bastion, one for each machine. Any login can make one."""

import os
import pwd
import stat
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from gpufleet.providers.ssh.joined import FOLDER_PREFIX, MACHINE_NAME, shared_folder
from gpufleet.sdk.ssh.probe import HostInfo

MAX_HEARTBEAT_BYTES = 4 << 20
MAX_HEARTBEAT_SECONDS = 300
_DOWN_AFTER = 3.5  # intervals: three heartbeats are missed, and not just late


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    every_seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_HEARTBEAT_SECONDS)]
    report: HostInfo


class Machine(NamedTuple):
    name: str
    login: str  # on the bastion, of whoever registered it
    heartbeat: Heartbeat | None  # None if it cannot be read
    heard_at: datetime  # by the bastion's clock

    @property
    def is_alive(self) -> bool:
        age = time.time() - self.heard_at.timestamp()
        return self.heartbeat is not None and age < _DOWN_AFTER * self.heartbeat.every_seconds


def folder_of(name: str) -> Path:
    return shared_folder() / f"{FOLDER_PREFIX}{name}"


def read_machines() -> dict[str, Machine]:
    names = (path.name.removeprefix(FOLDER_PREFIX) for path in shared_folder().glob(f"{FOLDER_PREFIX}*"))
    machines = (read_machine(name) for name in sorted(names) if MACHINE_NAME.fullmatch(name))
    return {machine.name: machine for machine in machines if machine}


def read_machine(name: str) -> Machine | None:
    folder = folder_of(name)
    try:
        status = folder.lstat()
        if not (stat.S_ISDIR(status.st_mode) and stat.S_ISREG((folder / "known_hosts").lstat().st_mode)):
            return None
    except OSError:
        return None
    login, heartbeat, heard_at = str(status.st_uid), None, datetime.now(UTC)
    with suppress(KeyError):
        login = pwd.getpwuid(status.st_uid).pw_name
    # Neither a link nor a pipe in its place may make us read another file, or wait.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    unreadable = suppress(OSError, ValueError, OverflowError, RecursionError)
    with unreadable, os.fdopen(os.open(folder / "heartbeat", flags), "rb") as file:
        heard_at = datetime.fromtimestamp(os.fstat(file.fileno()).st_mtime, UTC)
        heartbeat = msgspec.json.decode(file.read(MAX_HEARTBEAT_BYTES) or b"", type=Heartbeat)
    return Machine(name, login, heartbeat, heard_at)
