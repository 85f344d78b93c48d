"""A host's probe as nodes, jobs and readings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpufleet.model import Action, Gpu, Hindrance, Job, Node, Reading, Replica, Slice
from gpufleet.sdk.ssh.host import Card, HostedJob, HostInfo, Process, gib, to_datetime

_Holders = list[tuple[Job, set[int]]]  # each job, with the indices of the cards that it holds


@dataclass(frozen=True)
class JobHandle:
    """The `handle` of a job: where it is, and what gpufleet knows of it if it launched it."""

    node_key: str
    hosted: HostedJob | None = None


def host_rows(info: HostInfo, node: Node) -> tuple[Node, list[Job]]:
    """The node with the probed cards, and the jobs on it. Each job's `handle.node_key` is the node's key."""
    models = Counter(filter(None, (card.model for card in info.cards or ())))
    node = replace(node, gpu_model=next((model for model, _ in models.most_common(1)), None))
    holders = _holders(info, node)
    cards = tuple(
        Gpu(
            index=card.index,
            state=(state := info.state_of(card)),
            model=None if card.model == node.gpu_model else card.model,
            jobs=_jobs_on(card.index, holders),
            uuid=card.uuid,
            reserved=state == "unavailable" and not (card.fault or info.fault),
            **_measurements(card),
        )
        for card in info.cards or ()
    )
    node = replace(node, cards=None if info.cards is None else cards, slices=_slices(info), **_identity(info))
    return node, [job for job, _ in holders]


def attach_jobs(info: HostInfo, node: Node) -> tuple[Node, list[Job]]:
    """As `host_rows`, for a node that keeps the cards which its vendor lists."""
    holders = _holders(info, node)
    cards = node.cards and tuple(replace(card, jobs=_jobs_on(card.index, holders)) for card in node.cards)
    return replace(node, cards=cards, in_use=info.in_use, **_identity(info)), [job for job, _ in holders]


def readings_of(info: HostInfo, node: Node) -> list[Reading]:
    return [Reading(node=node.id, index=card.index, **_measurements(card)) for card in info.cards or ()]


def _identity(info: HostInfo) -> dict[str, str | None]:
    return {name: info.identity.get(name) for name in ("boot_id", "system_uuid", "machine_id")}


def _measurements(card: Card) -> dict[str, Any]:
    sizes = {"memory_gib": gib(card.memory_mib), "memory_used_gib": gib(card.memory_used_mib)}
    return sizes | {name: getattr(card, name) for name in ("load", "temperature_c", "power_w", "fault")}


def _slices(info: HostInfo) -> tuple[Slice, ...]:
    """A process names only its card, so the slices in use are unknown once the card has a process."""
    cards = info.cards or ()
    slices = [
        (card, profile if card.buses else f"mig-{profile}") for card in cards for profile in card.slices
    ]
    totals = Counter(name for _, name in slices)
    busy = {name for card, name in slices if info.state_of(card) == "used"}
    return tuple(
        Slice(name=name, total=total, used=None if name in busy else 0) for name, total in totals.items()
    )


def _jobs_on(index: int, holders: _Holders) -> tuple[str, ...]:
    return tuple(job.id for job, indices in holders if index in indices)


def _holders(info: HostInfo, node: Node) -> _Holders:
    """The jobs that gpufleet launched, then all other GPU processes."""
    cards = info.cards or ()
    found: _Holders = []
    for hosted in info.jobs:
        used = {uuid for process in info.processes if hosted.runs(process) for uuid in process.cards}
        held = {card.index for card in cards if hosted.holds(card) or card.key in used}
        job = _launched_job(hosted, node)
        found.append((_waiting(job, hosted, info) if hosted.ticket else job, held))
    foreign: dict[str, list[Process]] = {}
    for process in info.processes:
        if not any(hosted.runs(process) for hosted in info.jobs):
            foreign.setdefault(process.replica_name, []).append(process)
    for processes in foreign.values():
        used = {uuid for process in processes for uuid in process.cards}
        found.append((_foreign_job(processes, node), {card.index for card in cards if card.key in used}))
    # A card that several jobs use is split between them, so that its cost is counted once.
    users = Counter(index for _, held in found for index in held)
    return [
        (_holding(job, [card for card in cards if card.index in held], users), held) for job, held in found
    ]


def _holding(job: Job, cards: Sequence[Card], users: Mapping[int, int]) -> Job:
    gpus = round(sum(1 / users[card.index] for card in cards), 4)
    model = cards[0].model if cards else None
    return replace(job, gpu_model=model or job.gpu_model, replicas=(replace(job.replicas[0], gpus=gpus),))


def _waiting(job: Job, hosted: HostedJob, info: HostInfo) -> Job:
    assert hosted.ticket
    cards = [card for card in info.cards or () if card.key in hosted.ticket.cards]
    job = replace(job, gpus=hosted.ticket.count, gpu_model=cards[0].model if cards else job.gpu_model)
    if hosted.status != "queued" or not cards:
        return job
    host = job.replicas[0].hostname
    reason = f"place {info.waiting_for(cards).index(hosted) + 1} in the queue of {host}"
    hindrance = Hindrance(kind="placement", message=reason, since=job.created_at)
    return replace(job, reason=reason, queue=host, hindrance=hindrance)


def _launched_job(hosted: HostedJob, node: Node) -> Job:
    record = hosted.record
    actions: set[Action] = {"logs"}
    if hosted.endable:
        actions |= {"terminate", "shell"} if hosted.status == "running" else {"terminate"}
    replica = Replica(
        name=record.name, status=hosted.status, node=node.id, hostname=node.name, exit_code=hosted.exit_code
    )
    pull = Hindrance(kind="image", message=f"pulling {record.image}", since=to_datetime(hosted.created))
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
        hindrance=pull if hosted.status == "starting" and hosted.reason == "pulling its image" else None,
        exit_code=hosted.exit_code,
        created_at=to_datetime(hosted.created),
        started_at=to_datetime(hosted.started),
        finished_at=to_datetime(hosted.finished),
        carries_lease=not node.rented,
        lease_note=None if node.rented else hosted.lease,
        launch_id=hosted.launch_id,
        actions=frozenset(actions),
        handle=JobHandle(node.key, hosted),
    )


def _foreign_job(processes: Sequence[Process], node: Node) -> Job:
    first = min(processes, key=lambda process: process.pid)
    name = first.replica_name
    return Job(
        provider=node.provider,
        key=f"{node.key}/{name}",
        name=first.container_name or f"{first.name}-{first.pid}",
        kind="container" if first.container else "process",
        status="running",
        raw_status="running",
        reason="not launched by gpufleet",
        owner=first.user,
        gpus=len({uuid for process in processes for uuid in process.cards}),
        gpu_model=node.gpu_model,
        image=first.image,
        replicas=(Replica(name=name, status="running", node=node.id, hostname=node.name),),
        created_at=to_datetime(first.started),
        started_at=to_datetime(first.started),
        handle=JobHandle(node.key),
    )
