"""What to run, where it could run, and what would be sent."""

import math
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from gpufleet.model.record import Record
from gpufleet.model.work import Demand
from gpufleet.secret import Secret
from gpufleet.text import plain

OfferSource = Literal["live", "cache", "bundled"]
OWNED_TIER = "owned"


class Disk(Record, frozen=True, kw_only=True):
    """The disk in an offer's price, where the renter chooses its size."""

    size_gb: float
    price_per_gb_hour: float
    largest_gb: float | None = None


class Offer(Record, frozen=True, kw_only=True):
    """One machine for rent, or room on the user's own nodes."""

    provider: str
    key: str  # what the provider calls this kind of machine; it comes back to `plan`
    gpu_model: str | None
    gpus: int  # per machine; on the user's own nodes, the most that are free together
    region: str | None = None
    tier: str = "on-demand"  # or the vendor's word, "spot", or OWNED_TIER
    pool: str | None = None  # its name; without one, the first pool that is paid for as the tier says
    price_per_hour: float | None = None  # for all of `gpus`
    available: bool | None = None
    stock: str | None = None  # a word or two: "low", "19 free"
    gpu_memory_gib: float | None = None  # per card
    cpus: float | None = None
    memory_gib: float | None = None
    disk: Disk | None = None
    source: OfferSource = "live"
    as_of: datetime | None = None

    @property
    def id(self) -> str:
        pool = f"/{self.pool}" if self.owned and self.pool not in (None, "default") else ""
        return f"{self.provider}/offer/{self.key!a}/{self.gpus}/{self.region}/{self.tier}{pool}"

    @property
    def owned(self) -> bool:
        return self.tier == OWNED_TIER

    @property
    def place(self) -> str | None:
        """Its region, or on the user's own nodes its pool, such as a partition."""
        return self.pool if self.owned and self.pool not in (None, "default") else self.region

    @property
    def price_per_gpu_hour(self) -> float | None:
        return self.price_per_hour / self.gpus if self.gpus and self.price_per_hour is not None else None

    def with_disk(self, size_gb: float | None) -> "Offer":
        if not (self.disk and size_gb) or self.price_per_hour is None:
            return self
        price = self.price_per_hour + (math.ceil(size_gb) - self.disk.size_gb) * self.disk.price_per_gb_hour
        return replace(
            self, price_per_hour=round(price, 6), disk=replace(self.disk, size_gb=math.ceil(size_gb))
        )


class GitSource(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    ref: str | None = None


class RegistryLogin(msgspec.Struct, frozen=True, kw_only=True):
    server: str
    username: str
    password: Secret


class Bucket(msgspec.Struct, frozen=True, kw_only=True):
    store: Literal["s3", "r2", "gcs"] | None  # None until the config's default is filled in
    name: str  # `${NAME}` in it stands for one of the task's secrets
    path: str = ""  # a folder or a file in it
    mounted: bool = False  # else it is only copied in
    endpoint: str = ""  # from the config; the task's own variables come first

    @property
    def url(self) -> str:
        scheme = {"gcs": "gs://", None: ""}.get(self.store, f"{self.store}://")
        return f"{scheme}{self.name}/{self.path}".removesuffix("/")


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """One way to run a job. A task file with alternative resources gives several."""

    name: str
    nodes: int = 1
    gpus: float = 0  # per node
    gpu_model: str | None = None  # None: any; "H100" matches every variant
    gpu_memory_gib: float | None = None  # this and the next three are minimums
    cpus: float | None = None
    memory_gib: float | None = None
    disk_gib: float | None = None
    gpu_vendor: str | None = None
    infra: str | None = None  # a provider's name, or a type's name or alias
    region: str | None = None  # or a Kubernetes context
    tier: str | None = None
    instance_type: str | None = None
    spot: bool = False
    fast_network: bool = False
    image: str | None = None  # None: the provider's default, or no container on a machine
    command: tuple[str, ...] = ()  # an argument list; it takes the place of `run`
    setup: str | None = None  # shell text
    run: str | None = None  # shell text
    env: Mapping[str, str] = {}
    secrets: Mapping[str, Secret] = {}
    registry: RegistryLogin | None = None
    ports: tuple[int, ...] = ()
    labels: Mapping[str, str] = {}
    queue: str | None = None
    priority_class: str | None = None
    workdir: Path | GitSource | None = None
    file_mounts: Mapping[str, Path] = {}  # destination to local source
    downloads: Mapping[str, str] = {}  # destination to http(s) URL
    buckets: Mapping[str, Bucket] = {}  # by destination; local files may be placed in one
    volumes: Mapping[str, str] = {}  # an absolute path in the job, to the name of what is mounted there
    outputs: Mapping[str, Path] = {}  # a path in the job, to the local one that it is fetched to
    config: Mapping[str, Any] = {}  # by provider type: {"kubernetes": {"pod_config": ...}}
    lease_seconds: int | None = None
    down: bool = False  # tear a rented machine down once the job has succeeded
    idle_seconds: int | None = None  # stop it, or else tear it down, once its GPUs are idle for so long
    autostop_seconds: int | None = None  # stop a rented machine once no job has run on it for so long
    autostop_down: bool = False  # tear it down instead
    dev: bool = False  # after `setup` it stays up, and has no `run` or `command`

    @property
    def uploads(self) -> bool:
        """Whether local files must travel to where it runs."""
        return isinstance(self.workdir, Path) or bool(self.file_mounts)

    @property
    def has_files(self) -> bool:
        """From anywhere. They are put in place by `job_command`."""
        return bool(self.workdir or self.file_mounts or self.downloads or self.buckets)


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """A launch, worked out but not sent."""

    task: Task
    offer: Offer
    launch_id: str
    request: Any  # JSON data in which each secret is a `Secret`, so that showing it masks them
    warnings: tuple[str, ...] = ()  # each field of the task that is ignored, and why
    changes: tuple[str, ...] = ()  # what the provider's overlays added or overrode
    enforces_own_lease: bool = False  # the request carries the task's lease
    demand: Demand | None = None  # what a scheduler would be asked for, where one places the job
    adds_nodes: bool | None = None  # whether a pool that grows would do so for this job; None: it may
    excluded_nodes: frozenset[str] = frozenset()  # keys of nodes that it must not use; set by gpufleet alone
    terms: tuple[str, ...] = ()  # for the confirmation: what else the user agrees to
    can_stop: bool = True  # False where the provider can stop other machines, but not this one
    carries_lease: bool = False  # the request will hold `lease_note`
    lease_timer: bool = False  # and starts a timer in the machine that obeys it
    lease_note: str | None = None  # set by gpufleet alone, just before `submit`
    max_price: float | None = None  # likewise: the user's limit for one machine, if they set one
    price_ceiling: float | None = None  # likewise: that limit or else the policy's, for a price that can rise
    handle: Any = None

    def __post_init__(self) -> None:
        for name in ("warnings", "changes", "terms"):
            msgspec.structs.force_setattr(self, name, tuple(map(plain, getattr(self, name))))


class Launched(Record, frozen=True, kw_only=True):
    """What a launch created: a rented machine, or a job on the user's own nodes."""

    kind: Literal["node", "job"]
    key: str
    name: str
    siblings: tuple["Launched", ...] = ()  # the other machines that the same call rented, in order of rank
    warnings: tuple[str, ...] = ()  # what the vendor did otherwise than it was asked
