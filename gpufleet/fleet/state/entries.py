"""What the journal holds. Entries are stored as JSON, so a new field needs a default and nothing more."""

import os
import socket
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal

import msgspec

from gpufleet.model import Job, Target

# Longer than any launch or teardown takes, for work begun on another host that shares this home folder.
LONGEST_WORK = timedelta(hours=1)
TeardownCause = Literal["user", "lease", "down"]


class Process(msgspec.Struct, frozen=True):
    """The copy of gpufleet that is working on an entry."""

    host: str
    pid: int

    @classmethod
    def current(cls) -> "Process":
        return cls(socket.gethostname(), os.getpid())

    def may_be_running(self) -> bool:
        if self.host != socket.gethostname():
            return True
        try:
            os.kill(self.pid, 0)
        except OSError:
            return False
        return True


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    provider: str
    account: str
    name: str
    at: datetime
    rented: bool
    gpu_model: str | None = None
    gpus: float | None = None
    region: str | None = None
    price_per_hour: float | None = None
    target: str | None = None  # the id of the node or job
    key: str | None = None
    error: str | None = None
    ended_at: datetime | None = None  # when the provider first said that it was gone
    process: Process | None = None  # cleared when that process has done what it could

    def in_progress(self, now: datetime) -> bool:
        return self.process is not None and now - self.at < LONGEST_WORK and self.process.may_be_running()


class Launch(Entry, frozen=True, kw_only=True):
    """Written before the paid call. `sending` means that its outcome is not known."""

    state: Literal["sending", "created", "refused", "absent", "ended"] = "sending"
    handed_over: bool = False
    task_file: str = ""  # holds no secret
    lease_seconds: int | None = None  # only a lease that gpufleet must enforce
    down: bool = False

    @property
    def open(self) -> bool:
        return self.state in ("sending", "created")


class Teardown(Entry, frozen=True, kw_only=True):
    """Written before the request. It stays `unconfirmed` until the provider says that the target is gone."""

    state: Literal["unconfirmed", "done", "refused"] = "unconfirmed"
    cause: TeardownCause = "user"
    target_created_at: datetime | None = None

    @property
    def open(self) -> bool:
        return self.state == "unconfirmed"


class Lease(msgspec.Struct, frozen=True, kw_only=True):
    """A teardown ordered for later: at a time, or once the machine's job has succeeded."""

    id: str  # the target's
    provider: str
    account: str
    name: str
    at: datetime
    expires_at: datetime | None = None
    down: bool = False
    launch_id: str | None = None
    target_created_at: datetime | None = None
    claimed_until: datetime | None = None  # a reaper is acting on it

    def covers(self, target: Target) -> bool:
        if self.launch_id is not None:
            return self.launch_id == target.launch_id
        return is_same(target, self.target_created_at)

    def expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class Ledger(msgspec.Struct, frozen=True, kw_only=True):
    """All in the journal that still matters, as read at one moment."""

    launches: Sequence[Launch] = ()
    teardowns: Sequence[Teardown] = ()
    leases: Mapping[str, Lease] = {}
    snoozed_until: Mapping[str, datetime] = {}  # by problem key
    enforced_until: Mapping[str, datetime] = {}  # by provider: how long its leases can be counted on

    def is_enforced(self, provider: str, now: datetime) -> bool:
        return provider in self.enforced_until and self.enforced_until[provider] > now


def is_same(target: Target, created_at: datetime | None) -> bool:
    """A job's id is made from its name, which a later job can take again. A machine's id never returns."""
    return not isinstance(target, Job) or created_at is None or target.created_at in (None, created_at)
