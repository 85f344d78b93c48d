"""What runs, or waits to run, on the machines."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from gpufleet.model.hardware import Node
from gpufleet.model.record import Record, cached, job_id

JobStatus = Literal["queued", "starting", "running", "succeeded", "failed", "terminating", "unknown"]
FINISHED: frozenset[JobStatus] = frozenset({"succeeded", "failed"})
HindranceKind = Literal["placement", "quota", "admission", "volume", "image", "setup", "crash", "scaling"]


class Replica(Record, frozen=True, kw_only=True):
    """One pod, container or process of a job."""

    name: str
    rank: int = 0
    status: JobStatus = "unknown"
    raw_status: str | None = None
    node: str | None = None  # id; None until it is placed
    hostname: str | None = None
    gpus: float = 0  # physical cards held now; a slice or share is a fraction
    cpus: float = 0  # held now
    memory_gib: float = 0  # held now
    restarts: int = 0
    exit_code: int | None = None
    containers: tuple[str, ...] = ()  # where there is a choice, the default first
    handle: Any = None


class Supply(NamedTuple):
    """What a node has of the cards, slices or shares that a demand counts in."""

    total: int | None
    free: int  # negative where more are held than are left on offer
    unknown: int = 0  # these may be free too


class Constraints(Protocol):
    """A job's rules for where it may run. Equal rules compare and hash equal."""

    def objection(self, node: Node) -> str | None:
        """Why the job may not use this node however empty it is, as a phrase: `taint team=vision`."""

    def supply(self, node: Node) -> Supply:
        """As the job's scheduler counts it, whether or not the job may use the node."""

    def units_held(self, replica: Replica) -> int:
        """How much of that supply another job's replica would give back."""


class Demand(Record, frozen=True, kw_only=True):
    """What each replica that has no node yet needs on one node."""

    replicas: int = 1
    gpus: int = 0
    gpu_model: str | None = None
    slice: str | None = None  # set where `gpus` counts this kind of slice instead of cards
    cpus: float = 0
    memory_gib: float = 0
    constraints: Constraints | None = None
    spread: bool = False  # no two replicas share a node


class Hindrance(Record, frozen=True, kw_only=True):
    """What keeps a job from running, in its source's words."""

    kind: HindranceKind
    message: str
    since: datetime | None = None
    note: str | None = None  # what the nodes cannot show, such as why an autoscaler adds none
    remedy: str | None = None  # the name of the action that lifts it


class Job(Record, frozen=True, kw_only=True, dict=True):
    """One workload: a top controller and its pods, a container, or someone's process."""

    provider: str
    key: str  # stable, and unique within the provider
    name: str
    kind: str
    status: JobStatus
    raw_status: str | None = None
    reason: str | None = None
    namespace: str | None = None
    queue: str | None = None  # the scheduler's queue or partition
    owner: str | None = None
    labels: Mapping[str, str] = {}  # as they came: pass them through `plain` to show them
    gpus: float | None = 0  # asked for in all
    gpu_model: str | None = None
    image: str | None = None
    replicas: tuple[Replica, ...] = ()  # in order of rank
    demand: Demand | None = None  # set while some replica has no node
    hindrance: Hindrance | None = None
    exit_code: int | None = None
    cost_per_hour: float | None = None  # only for a job that bills by itself, on no listed node
    created_at: datetime | None = None
    starts_at: datetime | None = None  # the scheduler's estimate, while it waits
    started_at: datetime | None = None
    finished_at: datetime | None = None
    lease_expires_at: datetime | None = None
    enforces_own_lease: bool = False  # its source ends it on time, with gpufleet closed
    carries_lease: bool = False  # its source has a place for a lease, which gpufleet enforces
    lease_note: str | None = None  # what is in that place
    lease_set_by: str | None = None  # set by gpufleet alone
    uid: str | None = None  # unique across clusters; rows of two providers that share it are one job
    aliases: tuple[str, ...] = ()  # its ids under other providers; set by gpufleet alone
    launch_id: str | None = None  # set on what gpufleet launched
    actions: frozenset[str] = frozenset()  # each an `Action`, or the name of one of its plugin's own
    handle: Any = None  # the provider's own; never shown or stored

    @cached
    def id(self) -> str:
        return job_id(self.provider, self.key)

    @cached
    def nodes(self) -> tuple[str, ...]:
        """Ids of the nodes that its replicas are on."""
        return tuple({replica.node: None for replica in self.replicas if replica.node})

    @cached
    def gpus_held(self) -> float:
        return sum([replica.gpus for replica in self.replicas])

    @property
    def finished(self) -> bool:
        return self.status in FINISHED


Target = Node | Job
