"""What one probe found on a machine. Times are Unix times by the machine's clock."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from gpufleet.catalogs.gpus import canonical_name
from gpufleet.model import FINISHED, CardState, JobStatus

BUSY_MIB = 512  # Processes in other containers may be invisible, but their memory is not.
_JETSON = re.compile(r"\(nvgpu\)|\bThor\b")


class Card(msgspec.Struct, frozen=True, kw_only=True):
    index: int
    uuid: str | None = None
    name: str | None = None
    memory_mib: float | None = None
    memory_used_mib: float | None = None
    load: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    fault: str | None = None
    mig: bool = False  # it is split, by MIG or into AMD's partitions
    slices: tuple[str, ...] = ()  # their profiles
    prohibited: bool = False  # its compute mode allows no process
    processes_known: bool = False
    # An AMD card's PCI address, and the numbers by which ROCm knows it. An MI250 has two of each.
    buses: tuple[str, ...] = ()
    ordinals: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()  # its own files in /dev

    @property
    def key(self) -> str | None:
        """What jobs and processes call it."""
        return self.buses[0] if self.buses else self.uuid or (f"card-{self.index}" if self.unified else None)

    @property
    def is_jetson(self) -> bool:
        return _JETSON.search(self.name or "") is not None

    @property
    def unified(self) -> bool:
        """It uses the machine's memory, so the driver reports none for it."""
        return self.memory_mib is None and (self.is_jetson or self.model == "GB10")

    @property
    def readable(self) -> bool:
        """Whether as much is known of its users as its driver ever tells."""
        measured = self.memory_used_mib is not None or self.unified
        return bool(self.key) and measured and (self.processes_known or self.is_jetson)

    @property
    def model(self) -> str | None:
        return canonical_name(self.name, gib(self.memory_mib)) if self.name else None


class Process(msgspec.Struct, frozen=True, kw_only=True):
    """A process on one or more cards. Fields from /proc are missing where it hides other users."""

    pid: int
    name: str
    cards: tuple[str, ...]  # keys
    lineage: tuple[int, ...] = ()  # itself and its ancestors
    user: str | None = None
    started: float | None = None
    container: str | None = None  # id
    container_name: str | None = None
    image: str | None = None

    @property
    def replica_name(self) -> str:
        """The processes of one container share it, and are listed as one job."""
        return f"container-{self.container[:12]}" if self.container else f"pid-{self.pid}"


class JobRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The file job.json in a job's folder, which teammates' copies of gpufleet read too."""

    version: int = 1
    name: str
    owner: str | None = None
    image: str | None = None
    labels: dict[str, str] = {}
    cards: tuple[str, ...] | None = ()  # keys; None is the whole machine


class Ticket(msgspec.Struct, frozen=True, kw_only=True):
    """A job's place in its host's queue."""

    number: int  # lower came earlier
    count: int  # how many it needs of these cards
    cards: tuple[str, ...]


class HostedJob(msgspec.Struct, frozen=True, kw_only=True):
    """A job that gpufleet launched, for this user or another."""

    launch_id: str
    record: JobRecord
    status: JobStatus
    reason: str | None = None
    exit_code: int | None = None
    login: str | None = None
    endable: bool = False  # the login that probed may end it
    runtime: str | None = None  # docker or podman
    sudo: bool = False
    supervisor: int | None = None
    container: str | None = None
    created: float | None = None
    started: float | None = None
    finished: float | None = None
    lease: str | None = None
    ticket: Ticket | None = None  # while it is queued

    def holds(self, card: Card) -> bool:
        return self.status not in FINISHED and (self.record.cards is None or card.key in self.record.cards)

    def runs(self, process: Process) -> bool:
        inside = self.container is not None and process.container == self.container
        return self.status not in FINISHED and (inside or self.supervisor in process.lineage)


class HostInfo(msgspec.Struct, frozen=True, kw_only=True):
    cards: tuple[Card, ...] | None = None  # None where they cannot be counted
    fault: str | None = None  # of the driver, so of every card
    driver: str | None = None
    processes: tuple[Process, ...] = ()
    jobs: tuple[HostedJob, ...] = ()
    cpus: float | None = None
    memory_gib: float | None = None
    memory_available_gib: float | None = None
    display_adapters: tuple[str, ...] = ()  # names; they are not among the cards
    devices: tuple[str, ...] = ()  # the files in /dev that a driver's cards share
    kfd_group: int | None = None  # the group that may use AMD cards
    booted: float | None = None
    in_use: bool = False  # someone is logged in, or is copying files
    lease_timer: bool | None = None  # one has read the machine's lease within two minutes
    identity: dict[str, str] = {}  # the fields of `Node` that tell which machine it is

    def state_of(self, card: Card) -> CardState:
        if card.fault or self.fault:
            return "unavailable"
        if (
            any(card.key in process.cards for process in self.processes)
            or any(job.holds(card) for job in self.jobs)
            or (card.memory_used_mib or 0) >= BUSY_MIB
        ):
            return "used"
        if card.mig or card.prohibited:
            return "unavailable"
        if not card.readable:
            return "unknown"
        return "unavailable" if self.waiting_for([card]) else "free"

    def waiting_for(self, cards: Sequence[Card]) -> list[HostedJob]:
        """The queued jobs that could use one of these cards, earliest first."""
        keys = {card.key for card in cards}
        waiting = (job for job in self.jobs if job.ticket and not keys.isdisjoint(job.ticket.cards))
        return sorted(waiting, key=lambda job: job.ticket.number if job.ticket else 0)

    def stale(self) -> "HostInfo":
        """What is still known once the host stops answering: its cards exist, and its jobs may."""
        cards = self.cards and tuple(
            Card(
                index=card.index, uuid=card.uuid, name=card.name, memory_mib=card.memory_mib, buses=card.buses
            )
            for card in self.cards
        )
        jobs = tuple(
            job
            if job.status in FINISHED
            else replace(job, status="unknown", reason="no answer from its host")
            for job in self.jobs
        )
        return HostInfo(cards=cards, jobs=jobs, identity=self.identity)


def gib(mib: float | None) -> float | None:
    return None if mib is None else round(mib / 1024, 2)


def to_datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
