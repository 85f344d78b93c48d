"""A machine's report as the model's cards, jobs and readings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from gpufleet.catalogs.gpus import canonical_name
from gpufleet.model import FINISHED, Action, CardState, Gpu, Hindrance, Job, Node, Reading, Replica, Slice
from gpufleet.sdk.ssh.report import Card, HostedJob, Process, Report

BUSY_MIB = 512  # Processes in other containers may be invisible, but their memory is not.


@dataclass(frozen=True)
class JobHandle:
    """The `handle` of a job: where it is, and what gpufleet knows of it if it launched it."""

    node_key: str
    hosted: HostedJob | None = None


def model_of(card: Card) -> str | None:
    return canonical_name(card.name, _gib(card.memory_mib)) if card.name else None


def state_of(card: Card, report: Report) -> CardState:
    if card.fault or report.fault:
        return "unavailable"
    if (
        any(card.uuid in process.cards for process in report.processes)
        or any(job.holds(card) for job in report.jobs)
        or (card.memory_used_mib or 0) >= BUSY_MIB
    ):
        return "used"
    if card.mig or card.prohibited:
        return "unavailable"
    readable = card.processes_known and card.uuid and card.memory_used_mib is not None
    return "free" if readable else "unknown"


def gpus_of(report: Report, node: Node, jobs: Sequence[tuple[Job, set[int]]]) -> tuple[Gpu, ...]:
    return tuple(
        Gpu(
            index=card.index,
            state=state_of(card, report),
            model=None if model_of(card) == node.gpu_model else model_of(card),
            jobs=tuple(job.id for job, indices in jobs if card.index in indices),
            load=card.load,
            memory_gib=_gib(card.memory_mib),
            memory_used_gib=_gib(card.memory_used_mib),
            temperature_c=card.temperature_c,
            power_w=card.power_w,
            uuid=card.uuid,
            fault=card.fault,
        )
        for card in report.cards or ()
    )


def readings_of(report: Report, node: Node) -> Iterator[Reading]:
    for gpu in gpus_of(report, node, ()):
        yield Reading(
            node=node.id,
            index=gpu.index,
            load=gpu.load,
            memory_gib=gpu.memory_gib,
            memory_used_gib=gpu.memory_used_gib,
            temperature_c=gpu.temperature_c,
            power_w=gpu.power_w,
            fault=gpu.fault,
        )


def slices_of(report: Report) -> tuple[Slice, ...]:
    """Processes name only the card, so the slices in use are unknown once there is any."""
    cards = report.cards or ()
    totals = Counter(profile for card in cards for profile in card.slices)
    busy = {profile for card in cards if state_of(card, report) == "used" for profile in card.slices}
    return tuple(
        Slice(name=f"mig-{profile}", total=total, used=None if profile in busy else 0)
        for profile, total in totals.items()
    )


def jobs_of(report: Report, node: Node) -> list[tuple[Job, set[int]]]:
    """gpufleet's jobs and everyone else's processes, each with the indices of the cards that it holds."""
    cards = report.cards or ()
    found: list[tuple[Job, set[int]]] = []
    for hosted in report.jobs:
        touched = {uuid for process in report.processes if hosted.runs(process) for uuid in process.cards}
        held = {card.index for card in cards if hosted.holds(card) or card.uuid in touched}
        found.append((_launched_job(hosted, node), held))
    for processes in _outside_work(report):
        touched = {uuid for process in processes for uuid in process.cards}
        held = {card.index for card in cards if card.uuid in touched}
        found.append((_outside_job(processes, node), held))
    holders = Counter(index for _, held in found for index in held)
    return [(_sharing(job, sum(1 / holders[index] for index in held)), held) for job, held in found]


def out_of_sight(report: Report) -> Report:
    """What still holds of a machine that no longer answers: its cards exist, and its jobs may."""
    return Report(
        cards=None
        if report.cards is None
        else tuple(
            Card(index=card.index, uuid=card.uuid, name=card.name, memory_mib=card.memory_mib)
            for card in report.cards
        ),
        jobs=tuple(
            job if job.status in FINISHED else replace(job, status="unknown", reason="its machine is silent")
            for job in report.jobs
        ),
    )


def place_of(process: Process) -> str:
    """The name of its replica. The processes of one container are one job."""
    return f"container-{process.container[:12]}" if process.container else f"pid-{process.pid}"


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _gib(mib: float | None) -> float | None:
    return None if mib is None else round(mib / 1024, 2)


def _outside_work(report: Report) -> list[list[Process]]:
    """Processes that no gpufleet launched."""
    groups: dict[str, list[Process]] = {}
    for process in report.processes:
        if not any(hosted.runs(process) for hosted in report.jobs):
            groups.setdefault(place_of(process), []).append(process)
    return list(groups.values())


def _sharing(job: Job, gpus: float) -> Job:
    """A card that several jobs use is split between them, so that its cost is counted once."""
    replicas = (replace(job.replicas[0], gpus=round(gpus, 4)),)
    return replace(job, replicas=replicas)


def _launched_job(hosted: HostedJob, node: Node) -> Job:
    record = hosted.record
    actions: set[Action] = {"logs"}
    if hosted.endable:
        actions |= {"terminate", "shell"} if hosted.status == "running" else {"terminate"}
    replica = Replica(
        name=record.name, status=hosted.status, node=node.id, hostname=node.name, exit_code=hosted.exit_code
    )
    pulling = hosted.status == "starting" and hosted.reason == "pulling its image"
    whole_machine = None if node.cards is None else len(node.cards)
    return Job(
        provider=node.provider,
        key=f"{node.key}/{hosted.launch_id}",
        name=record.name,
        kind="container" if record.image else "process",
        status=hosted.status,
        raw_status=hosted.status,
        reason=hosted.reason,
        owner=record.owner or hosted.login,
        labels=record.labels,
        gpus=whole_machine if record.cards is None else len(record.cards),
        gpu_model=node.gpu_model,
        image=record.image,
        replicas=(replica,),
        hindrance=Hindrance(kind="image", message=f"pulling {record.image}", since=moment(hosted.created))
        if pulling
        else None,
        exit_code=hosted.exit_code,
        created_at=moment(hosted.created),
        started_at=moment(hosted.started),
        finished_at=moment(hosted.finished),
        launch_id=hosted.launch_id,
        actions=frozenset(actions),
        handle=JobHandle(node.key, hosted),
    )


def _outside_job(processes: Sequence[Process], node: Node) -> Job:
    first = min(processes, key=lambda process: process.pid)
    place = place_of(first)
    return Job(
        provider=node.provider,
        key=f"{node.key}/{place}",
        name=first.container_name or f"{first.name}-{first.pid}",
        kind="container" if first.container else "process",
        status="running",
        raw_status="running",
        reason="not launched by gpufleet",
        owner=first.user,
        gpus=len({uuid for process in processes for uuid in process.cards}),
        gpu_model=node.gpu_model,
        image=first.image,
        replicas=(Replica(name=place, status="running", node=node.id, hostname=node.name),),
        created_at=moment(first.started),
        started_at=moment(first.started),
        handle=JobHandle(node.key),
    )
