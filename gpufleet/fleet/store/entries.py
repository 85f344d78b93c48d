"""What the journal holds. Entries are stored as JSON, so a new field needs a default and nothing more."""

import os
import socket
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.model import Job, Node, Target

# After this long a process counts as dead, though it be on another host or its number be taken again.
LONGEST_REQUEST = timedelta(minutes=3)  # a paid call or a teardown, with the search for its outcome
LONGEST_HAND_OVER = timedelta(hours=1)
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
        return not self._is_zombie()

    def _is_zombie(self) -> bool:
        """Dead, but not yet waited for: in a container with no init, that lasts. Only Linux tells."""
        try:
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] == [b"Z"]
        except OSError:
            return False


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

    @property
    def longest_work(self) -> timedelta:
        return LONGEST_REQUEST

    def in_progress(self, now: datetime) -> bool:
        recent = now - self.at < self.longest_work
        return recent and self.process is not None and self.process.may_be_running()


class Launch(Entry, frozen=True, kw_only=True):
    """Written before the paid call. `sending` means that its outcome is not known.

    One that rents several machines becomes an entry for each, so that each is followed to its own end.
    The first keeps the launch's id, and the others have `ID-1`, `ID-2` and so on.
    """

    state: Literal["sending", "created", "refused", "absent", "ended"] = "sending"
    handed_over: bool = False
    task_file: str = ""  # holds no secret
    lease_seconds: int | None = None  # only a lease that gpufleet must enforce
    down: bool = False
    secret_names: tuple[str, ...] = ()
    machines: int = 1  # how many the whole launch asked to rent
    siblings: tuple[str, ...] = ()  # on the first entry, the targets of the others

    @property
    def open(self) -> bool:
        return self.state in ("sending", "created")

    @property
    def launch_id(self) -> str:
        return self.id.partition("-")[0]

    @property
    def unseen(self) -> int:
        """How many of the things that the launch asked for are not in the journal."""
        return self.machines - bool(self.target) - len(self.siblings) if self.id == self.launch_id else 0

    @property
    def longest_work(self) -> timedelta:
        return LONGEST_REQUEST if self.state == "sending" else LONGEST_HAND_OVER


class Teardown(Entry, frozen=True, kw_only=True):
    """Written before the request. It stays `unconfirmed` until the provider says that the target is gone."""

    state: Literal["unconfirmed", "done", "refused"] = "unconfirmed"
    cause: TeardownCause = "user"
    target_created_at: datetime | None = None
    hosts: tuple[str, ...] = ()  # ids of the nodes that a job was on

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
    rented: bool
    expires_at: datetime | None = None
    down: bool = False
    launch_id: str | None = None
    secret_names: tuple[str, ...] = ()  # of its launch, to mask in the saved log
    target_created_at: datetime | None = None
    hosts: tuple[str, ...] = ()  # ids of the nodes that a job was on
    missing_since: datetime | None = None  # since when its provider has not listed the target
    claimed_by: Process | None = None  # the reaper that is acting on it
    claimed_until: datetime | None = None

    def covers(self, target: Target) -> bool:
        if isinstance(target, Node):  # Renaming a machine in the vendor's console can cost it its launch id.
            return target.launch_id in (None, self.launch_id)
        return self.launch_id == target.launch_id and is_same(target, self.target_created_at)

    def is_unchanged_in(self, stored: "Lease | None") -> bool:
        """Whether the user's order still stands, whatever has been noted on it since."""
        terms = ("account", "at", "expires_at", "down")
        return stored is not None and all(getattr(stored, term) == getattr(self, term) for term in terms)

    def is_claimed(self, now: datetime) -> bool:
        lasts = self.claimed_until is not None and self.claimed_until > now
        return lasts and self.claimed_by is not None and self.claimed_by.may_be_running()

    def expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class Ledger(msgspec.Struct, frozen=True, kw_only=True):
    """All in the journal that still matters, as read at one moment."""

    launches: Sequence[Launch] = ()
    awaited: Sequence[Launch] = ()  # first entries that have ended, while their launch has unseen machines
    teardowns: Sequence[Teardown] = ()
    leases: Mapping[str, Lease] = {}
    snoozed_until: Mapping[str, datetime] = {}  # by problem key
    enforced_until: Mapping[tuple[str, str], datetime] = {}  # by provider and account

    def is_enforced(self, provider: str, account: str, now: datetime) -> bool:
        return self.enforced_until.get((provider, account), now) > now


def is_same(target: Target, created_at: datetime | None) -> bool:
    """A job's id is made from its name, which a later job can take again. A machine's id never returns."""
    return not isinstance(target, Job) or created_at is None or target.created_at in (None, created_at)
