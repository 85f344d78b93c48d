"""What a provider reports."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal

from gpufleet.model.hardware import Node, Reservation, Volume
from gpufleet.model.record import Record
from gpufleet.model.work import Job, Target


class Quota(Record, frozen=True, kw_only=True):
    namespace: str
    name: str
    resource: str
    limit: float
    used: float | None


class Queue(Record, frozen=True, kw_only=True):
    """A scheduler's queue, with its quota in GPUs."""

    name: str
    kind: str = "queue"
    namespace: str | None = None
    parent: str | None = None  # the name of the queue, in no namespace, whose quota it draws on
    cohort: str | None = None  # the queues that it may borrow from
    gpus_limit: float | None = None  # without borrowing
    gpus_used: float | None = None
    gpus_borrowed: float | None = None  # of those used
    gpus_borrowable: float | None = None  # the most that it may borrow
    reason: str | None = None  # why it admits nothing
    note: str | None = None  # its other terms
    label: str | None = None  # a job is in it if this label of the job names it, among others after commas


class Credit(Record, frozen=True, kw_only=True):
    """A prepaid balance."""

    balance: float
    spend_per_hour: float | None = None

    @property
    def hours_left(self) -> float | None:
        return max(0.0, self.balance) / self.spend_per_hour if self.spend_per_hour else None


class Pool(Record, frozen=True, kw_only=True):
    """Capacity that takes launches on one set of terms: a cluster, a partition, a cloud's on-demand stock."""

    name: str = "default"
    # Owned and reserved pools are nodes that are paid for anyway. Rented and spot ones are offers.
    payment: Literal["owned", "reserved", "rented", "spot"] = "owned"
    queues: bool = False  # it accepts a job that does not fit yet
    shares: bool = False  # it may answer a request for GPUs with slices or time-shares
    grows: tuple[str, ...] = ()  # the GPU models of which it adds nodes on demand
    max_nodes: float | None = 1  # that one job may span: `math.inf` for any, None if only `plan` can tell
    gpus_limit: float | None = None  # its quota
    gpus_used: float | None = None  # of that quota
    by_name: bool = False  # it takes only tasks that name its provider, and itself as their queue or region

    @property
    def rents(self) -> bool:
        return self.payment in ("rented", "spot")


class Termination(Record, frozen=True, kw_only=True):
    """A rented machine that is gone, and why, for as long as its vendor tells."""

    node: Node  # as it last was
    cause: str  # "EC2 took its spot capacity back"
    interrupted: bool = False  # its vendor took it back


class Inventory(Record, frozen=True, kw_only=True):
    """Everything that one provider has. What is absent from it is gone, unless it is `partial`."""

    nodes: Sequence[Node] = ()
    jobs: Sequence[Job] = ()
    volumes: Sequence[Volume] = ()
    reservations: Sequence[Reservation] = ()
    terminations: Sequence[Termination] = ()
    pools: Sequence[Pool] = ()  # where launches can go
    quotas: Sequence[Quota] = ()
    queues: Sequence[Queue] = ()
    credit: Credit | None = None
    partial: str | None = None  # which nodes or jobs could not be read, and the fix
    nodes_complete: bool = False  # only jobs are missing from a partial one
    nodes_hidden: bool = False  # the user may not list nodes, so capacity is unknown
    jobs_unread_on: frozenset[str] = frozenset()  # ids of nodes whose jobs may be missing, with no error
    denied: str | None = None  # a right that the login lacks and that running jobs need, and the fix
    uncounted: str | None = None  # what may bill beside the machines but could not be read, and the fix
    login: str | None = None  # who the user is there, as `owner` spells it, on a source that many share
    reuses_names: bool = False  # so a name means the user's own job, and of those the live or the latest one
    omits_hidden_jobs: bool = False  # see `OmitsHiddenJobs`
    loading: bool = False  # from `watch` only: the first rows, with more to come


class Changes(Record, frozen=True, kw_only=True):
    """What differs from the inventory that a `watch` has reported so far. For anything else, yield all."""

    updated: Sequence[Target] = ()  # nodes and jobs that are new or changed
    removed: Sequence[str] = ()  # ids
    pools: Sequence[Pool] | None = None  # all of them; None if none changed
    quotas: Sequence[Quota] | None = None  # likewise
    queues: Sequence[Queue] | None = None


class Event(Record, frozen=True, kw_only=True):
    at: datetime | None
    reason: str
    message: str
    subject: str | None = None
    warning: bool = False
    count: int = 1


class Fact(Record, frozen=True, kw_only=True):
    label: str
    value: str


class Condition(Record, frozen=True, kw_only=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    since: datetime | None = None
    warning: bool = False


class Details(Record, frozen=True, kw_only=True):
    """What is fetched only when the user looks at one row."""

    facts: Sequence[Fact] = ()
    events: Sequence[Event] = ()
    conditions: Sequence[Condition] = ()
    annotations: Mapping[str, str] = {}  # as they came: pass them through `plain` to show them


class Check(Record, frozen=True, kw_only=True):
    """One line of `gpufleet doctor`."""

    outcome: Literal["ok", "warning", "failed"]
    finding: str
    fix: str | None = None
