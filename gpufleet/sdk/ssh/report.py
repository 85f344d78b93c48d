"""What one probe found on a machine. Times are Unix times by the machine's clock."""

import msgspec

from gpufleet.model import FINISHED, JobStatus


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
    mig: bool = False
    slices: tuple[str, ...] = ()  # MIG profiles
    prohibited: bool = False  # its compute mode allows no process
    processes_known: bool = False


class Process(msgspec.Struct, frozen=True, kw_only=True):
    """A process on one or more cards. What /proc tells is missing where that hides other users."""

    pid: int
    name: str
    cards: tuple[str, ...]  # UUIDs
    lineage: tuple[int, ...] = ()  # itself and its ancestors
    user: str | None = None
    started: float | None = None
    container: str | None = None  # id
    container_name: str | None = None
    image: str | None = None


class JobRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The file job.json in a job's folder, which teammates' copies of gpufleet read too."""

    version: int = 1
    name: str
    owner: str | None = None
    image: str | None = None
    labels: dict[str, str] = {}
    cards: tuple[str, ...] | None = ()  # UUIDs; None is the whole machine


class HostedJob(msgspec.Struct, frozen=True, kw_only=True):
    """A job that some gpufleet launched."""

    launch_id: str
    record: JobRecord
    status: JobStatus
    reason: str | None = None
    exit_code: int | None = None
    login: str | None = None
    endable: bool = False  # by the login that probed
    runtime: str | None = None  # docker or podman
    sudo: bool = False
    supervisor: int | None = None
    container: str | None = None
    created: float | None = None
    started: float | None = None
    finished: float | None = None

    def holds(self, card: Card) -> bool:
        return self.status not in FINISHED and (self.record.cards is None or card.uuid in self.record.cards)

    def runs(self, process: Process) -> bool:
        inside = self.container is not None and process.container == self.container
        return self.status not in FINISHED and (inside or self.supervisor in process.lineage)


class Report(msgspec.Struct, frozen=True, kw_only=True):
    cards: tuple[Card, ...] | None = None  # None where they cannot be counted
    fault: str | None = None  # of the driver, so of every card
    driver: str | None = None
    processes: tuple[Process, ...] = ()
    jobs: tuple[HostedJob, ...] = ()
    cpus: float | None = None
    memory_available_gib: float | None = None
    booted: float | None = None
