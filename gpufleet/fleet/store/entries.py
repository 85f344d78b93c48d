"""What the journal holds: launches, teardowns and leases.

Entries are stored as JSON, so a new field needs a default. An older gpufleet drops the fields that it does
not know when it changes an entry, so each default must be the safe reading.
"""

import os
import socket
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

import msgspec
from msgspec.structs import replace

from gpufleet.model import Job, Target

# After this long a process counts as dead, though it be on another host or its number be taken again.
LONGEST_REQUEST = timedelta(minutes=3)  # a paid call or a teardown, with the search for its outcome
LONGEST_HAND_OVER = timedelta(hours=1)
# How long a provider may take to list what it has created, or a request to arrive that was sent in vain.
LISTING_LAG = timedelta(minutes=2)
REQUEST_LAG = timedelta(minutes=15)
REPEATED_FOR = timedelta(days=1)  # After that, an unconfirmed teardown's target may be in use again.
TeardownCause = Literal["user", "lease", "down"]
OrderT = TypeVar("OrderT", bound="Order")


class Process(msgspec.Struct, frozen=True):
    """The copy of gpufleet that is working on an entry."""

    host: str
    pid: int

    @classmethod
    def current(cls) -> "Process":
        return cls(socket.gethostname(), os.getpid())

    def may_be_running(self, *, of_any_user: bool = False) -> bool:
        if self.host != socket.gethostname():
            return True
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            return of_any_user
        except OSError:
            return False
        return not self._is_zombie()

    def _is_zombie(self) -> bool:
        """Dead, but not yet waited for: in a container with no init, that lasts. Only Linux tells."""
        try:
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] == [b"Z"]
        except OSError:
            return False


class Scope(NamedTuple):
    """Who is asking: a provider, its account, and the namespace within which its keys are unique."""

    provider: str
    account: str
    namespace: str = ""
    is_global: bool = False  # the namespace spans accounts


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """What launches, teardowns and leases share: the identity of the machine or job that they are about."""

    id: str
    provider: str  # the name under which it was last seen
    account: str
    name: str
    at: datetime
    rented: bool
    namespace: str = ""  # of its key; empty in what an older gpufleet wrote
    held_by: tuple[str, ...] = ()  # the other accounts that have listed it
    target_created_at: datetime | None = None

    @property
    def target_id(self) -> str | None:
        raise NotImplementedError

    @property
    def path(self) -> str:
        """The target's id without its provider: `/node/KEY`. Empty until a launch has a target."""
        return (self.target_id or "").removeprefix(self.provider)

    @property
    def accounts(self) -> tuple[str, ...]:
        return (self.account, *self.held_by)

    def has_same_key(self, other: "Order") -> bool:
        if not self.path or self.path != other.path:
            return False
        named, own = self.provider == other.provider, not set(self.accounts).isdisjoint(other.accounts)
        if self.namespace and other.namespace:
            return self.namespace == other.namespace or (named and own)
        return (named or own) if self.rented else (named and own)

    def moved(self, provider: str, account: str) -> Self:
        """As if it had been ordered through that provider."""
        others = tuple(it for it in self.accounts if it != account)
        return replace(self, provider=provider, account=account, held_by=others, **self._ids_under(provider))

    def _ids_under(self, provider: str) -> dict[str, object]:
        raise NotImplementedError


class Entry(Order, frozen=True, kw_only=True):
    gpu_model: str | None = None
    gpus: float | None = None
    region: str | None = None
    price_per_hour: float | None = None
    target: str | None = None  # the id of the node or job
    key: str | None = None
    error: str | None = None
    ended_at: datetime | None = None  # when the provider first said that it was gone
    process: Process | None = None  # cleared when that process has done what it could
    queued: bool = False  # a job that was last seen waiting, which costs nothing
    started_at: datetime | None = None  # when a job stopped waiting

    @property
    def target_id(self) -> str | None:
        return self.target

    @property
    def busy_until(self) -> datetime:
        return self.at + LONGEST_REQUEST

    def in_progress(self, now: datetime) -> bool:
        return now < self.busy_until and self.process is not None and self.process.may_be_running()

    def _ids_under(self, provider: str) -> dict[str, object]:
        return {"target": self.target and provider + self.path}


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
    uploads: bool = False  # its job waits for files that the hand-over sends
    machines: int = 1  # how many the whole launch asked to rent
    siblings: tuple[str, ...] = ()  # on the first entry, the targets of the others
    job_status: str | None = None  # this and the next two, once its job was seen to have ended
    exit_code: int | None = None
    job_reason: str | None = None
    actor: str | None = None
    has_outputs: bool = False
    outputs_fetched: bool = False  # after its job had ended; `task_file` names them
    carries_lease: bool = False  # its request wrote the lease on the machine
    lease_timer: bool = False  # and started a timer there
    end_cause: Literal["interrupted", "lease"] | None = None  # where gpufleet did not end it
    deadline_at: datetime | None = None  # the earliest that its provider ends the job, and may delete its log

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
    def busy_until(self) -> datetime:
        return self.at + (LONGEST_REQUEST if self.state == "sending" else LONGEST_HAND_OVER)

    def lease_on(self, target_id: str) -> "Lease":
        ends = self.at + timedelta(seconds=self.lease_seconds) if self.lease_seconds else None
        backers = ((self.actor or "", ends),) if ends and self.carries_lease else ()
        return Lease(
            id=target_id,
            provider=self.provider,
            account=self.account,
            namespace=self.namespace,
            held_by=self.held_by,
            name=self.name,
            at=self.at,
            rented=self.rented,
            expires_at=ends,
            down=self.down,
            launch_id=self.launch_id,
            secret_names=self.secret_names,
            actor=self.actor,
            launcher=self.actor,
            has_outputs=self.has_outputs,
            carried=self.carries_lease,
            backers=backers,
        )

    def _ids_under(self, provider: str) -> dict[str, object]:
        siblings = tuple(provider + it.removeprefix(self.provider) for it in self.siblings)
        return {"target": self.target and provider + self.path, "siblings": siblings}


class Teardown(Entry, frozen=True, kw_only=True):
    """Written before the request. It stays `unconfirmed` until the provider says that the target is gone."""

    state: Literal["unconfirmed", "done", "refused"] = "unconfirmed"
    cause: TeardownCause = "user"
    hosts: tuple[str, ...] = ()  # ids of the nodes that a job was on
    action: str = ""  # An older gpufleet names none. It promised not to send a teardown again, so none is.
    asked: bool = True  # a request may have reached the provider
    asked_at: datetime | None = None  # when the latest was sent
    renewed_at: datetime | None = None  # when its process last showed that it is still at work
    actor: str | None = None
    for_idleness: bool = False  # its cause is `lease`, since an older gpufleet can read no other
    called_off: bool = False  # a later order stands in its place, so it is not sent again

    @property
    def open(self) -> bool:
        return self.state == "unconfirmed"

    @property
    def busy_until(self) -> datetime:
        return (self.renewed_at or self.at) + LONGEST_REQUEST

    def is_to_be_repeated(self, now: datetime) -> bool:
        """One that a lease caused is repeated for as long as that lease stands, and not by itself."""
        return (
            self.cause == "user"
            and bool(self.action)
            and not self.called_off
            and now - self.at < REPEATED_FOR
        )

    def may_yet_arrive(self, now: datetime) -> bool:
        """Whether a target that is whole at that time could still be ended by what has been sent."""
        return self.asked and (self.in_progress(now) or now - (self.asked_at or self.at) < LISTING_LAG)

    def _ids_under(self, provider: str) -> dict[str, object]:
        hosts = tuple(provider + it.removeprefix(self.provider) for it in self.hosts)
        return {"target": self.target and provider + self.path, "hosts": hosts}


class Lease(Order, frozen=True, kw_only=True):
    """A teardown ordered for later: at a time, or once the machine's job has succeeded.

    Its id is its target's. A machine has one, so that an older gpufleet finds no outdated one to act on.
    """

    expires_at: datetime | None = None
    down: bool = False
    launch_id: str | None = None
    secret_names: tuple[str, ...] = ()  # of its launch, to mask in the saved log
    hosts: tuple[str, ...] = ()  # ids of the nodes that a job was on
    stops_at: datetime | None = None  # when its vendor's own timer was last seen to stop it
    missing_since: datetime | None = None  # since when its provider has not listed the target
    claimed_by: Process | None = None  # the reaper that is acting on it
    claimed_until: datetime | None = None
    actor: str | None = None  # who gave this order
    backers: tuple[tuple[str, datetime], ...] = ()  # all who have set a lease on it, with their own ends
    launcher: str | None = None
    has_outputs: bool = False
    store: str = ""  # the id of the team's store that holds it
    serial: int = 0  # its place in that store's order of writes
    stored_as: str = ""  # its key there
    carried: bool = False  # it is written on its target
    foreign: bool = False  # it is carried, and this user has no part in it

    @property
    def target_id(self) -> str:
        return self.id

    @property
    def machine(self) -> str:
        return self.namespace + self.path

    @property
    def is_shared(self) -> bool:
        return self.carried or bool(self.store)

    @property
    def is_lifted(self) -> bool:
        """A shared lease that is taken off stays as an order, so that no earlier one comes back."""
        return self.expires_at is None and not self.down

    @property
    def slot(self) -> str:
        """Its key in the journal. One that is not its id is hidden from an older gpufleet."""
        if self.store:
            return f"{self.store}:{self.serial}"
        return self.machine if self.foreign else self.id

    def concerns(self, user: str) -> bool:
        return not self.is_shared or user in dict(self.backers) or (self.down and user == self.launcher)

    def has_ended_for(self, user: str, now: datetime) -> bool:
        """A teammate's order can put off what a user's gpufleet destroys, and never bring it forward."""
        own = dict(self.backers).get(user) if self.is_shared else self.expires_at
        return own is not None and own <= now and self.expired(now)

    def after(self, earlier: "Lease | None") -> "Lease":
        """As the order that follows an earlier one on the same target."""
        if earlier is None:
            return self
        if self.is_lifted:
            return self.inheriting(replace(earlier, down=False))
        backers = tuple({**dict(earlier.backers), **dict(self.backers)}.items())
        return replace(self, backers=backers).inheriting(earlier)

    def inheriting(self, earlier: "Lease") -> "Lease":
        held_by = tuple(dict.fromkeys(it for it in (*self.held_by, *earlier.accounts) if it != self.account))
        lease = replace(
            self,
            held_by=held_by,
            launcher=self.launcher or earlier.launcher,
            has_outputs=self.has_outputs or earlier.has_outputs,
        )
        if earlier.down:
            return replace(lease, down=True, launch_id=earlier.launch_id, secret_names=earlier.secret_names)
        return lease

    def _ids_under(self, provider: str) -> dict[str, object]:
        hosts = tuple(provider + it.removeprefix(self.provider) for it in self.hosts)
        return {"id": provider + self.path, "hosts": hosts}

    def is_claimed(self, now: datetime) -> bool:
        lasts = self.claimed_until is not None and self.claimed_until > now
        return lasts and self.claimed_by is not None and self.claimed_by.may_be_running()

    def expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now


def is_same(target: Target, created_at: datetime | None) -> bool:
    """A job's id is made from its name, which a later job can take again."""
    return not isinstance(target, Job) or created_at is None or target.created_at in (None, created_at)
