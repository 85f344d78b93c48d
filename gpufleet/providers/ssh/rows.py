"""A host as a node and its jobs."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.providers.ssh.hosts import LOCALHOST
from gpufleet.providers.ssh.polling import LastSeen
from gpufleet.sdk import CardState, Details, Fact, Job, Node, NodeStatus, Queue, Room, SshAddress
from gpufleet.sdk.catalog import rate_for, with_rates
from gpufleet.sdk.ssh.probe import HostInfo, host_rows
from gpufleet.sdk.text import counted

_REASONS_SHOWN = 3


class Rows(NamedTuple):
    node: Node
    jobs: Sequence[Job]
    unread: str | None = None  # why its jobs could not be read


def reachable_rows(provider: str, host: str, info: HostInfo, rates: Mapping[str, float]) -> Rows:
    node, jobs, _ = _rows(provider, host, info, rates)
    faults = [info.fault, *(f"GPU {card.index} {card.fault}" for card in info.cards or () if card.fault)]
    fault = "; ".join(filter(None, faults)) or None
    node = replace(
        node,
        raw_status="degraded" if fault else "up",
        fault=fault,
        reason="; ".join(filter(None, [fault, *_notes(info)])) or None,
        room=Room(cpus=info.cpus, memory_gib=info.memory_available_gib),
    )
    return Rows(node, jobs)


def unreachable_rows(
    provider: str, host: str, seen: LastSeen | None, error: str | None, rates: Mapping[str, float]
) -> Rows:
    """A host that failed with `error`, or, without one, that has not been heard from yet."""
    node, jobs, _ = _rows(provider, host, seen.info.stale() if seen else HostInfo(), rates)
    status: NodeStatus = "down" if error else "unknown"
    state: CardState = "unavailable" if error else "unknown"
    last_seen = f"last seen {seen.at:%Y-%m-%d %H:%M} UTC" if seen else "never seen"
    node = replace(
        node,
        status=status,
        raw_status="unreachable" if error else "connecting",
        reason=f"{(error or 'No answer yet').removesuffix('.')} ({last_seen})",
        status_since=seen.at if seen and error else None,
        cards=node.cards and tuple(replace(card, state=state, reserved=False) for card in node.cards),
    )
    return Rows(node, jobs, error or f"No answer yet from {host}")


def queue_of(host: Rows) -> Queue:
    node = host.node
    limit = None if node.cards is None else node.counts.total
    return Queue(name=node.name, kind="host", gpus_limit=limit, gpus_used=node.counts.used)


def first_few(reasons: Sequence[str]) -> str:
    """One line for any number of hosts."""
    more = [f"and {len(reasons) - _REASONS_SHOWN} more"] if len(reasons) > _REASONS_SHOWN else []
    return "; ".join([*(reason.removesuffix(".") for reason in reasons[:_REASONS_SHOWN]), *more])


def details_of_host(info: HostInfo) -> Details:
    booted = info.booted and 0 < info.booted < 2**33 and datetime.fromtimestamp(info.booted, UTC)
    facts: dict[str, object] = {
        "Driver": info.driver,
        "CPUs": info.cpus and f"{info.cpus:g}",
        "Memory available": info.memory_available_gib and f"{info.memory_available_gib:g} GiB",
        "Display adapters": ", ".join(info.display_adapters),
        "Up since": booted and f"{booted:%Y-%m-%d %H:%M} UTC",
    }
    for card in info.cards or ():
        facts[f"GPU {card.index}"] = ", ".join(
            filter(None, (card.name, card.uuid, *card.buses, *card.slices, card.fault))
        )
    return _details(facts)


def details_of_job(job: Job, info: HostInfo) -> Details:
    hosted = next((hosted for hosted in info.jobs if hosted.launch_id == job.launch_id), None)
    processes = [
        process
        for process in info.processes
        if (hosted.runs(process) if hosted else process.replica_name == job.replicas[0].name)
    ]
    facts: dict[str, object] = {}
    if hosted:
        facts = {
            "Login": hosted.login,
            "Container": hosted.runtime and f"{hosted.runtime}: gpufleet-{hosted.launch_id}",
            "Files": not hosted.runtime and f"~{hosted.login}/gpufleet-jobs/{hosted.launch_id}",
        }
    for process in processes:
        indices = ",".join(str(card.index) for card in info.cards or () if card.key in process.cards)
        facts[f"Process {process.pid}"] = f"{process.name} of {process.user or '?'} on GPU {indices}"
    return _details(facts)


def _details(facts: Mapping[str, object]) -> Details:
    return Details(facts=[Fact(label=label, value=str(value)) for label, value in facts.items() if value])


def _rows(provider: str, host: str, info: HostInfo, rates: Mapping[str, float]) -> Rows:
    ssh = None if host == LOCALHOST else SshAddress(host=host)
    node = Node(provider=provider, key=host, name=host, address=host, ssh=ssh, actions=frozenset({"shell"}))
    node, jobs = host_rows(info, node)
    if node.is_mixed:
        node = with_rates(node, rates)
    elif node.cards and (rate := rate_for(node.gpu_model, rates)) is not None:
        node = replace(node, cost_per_hour=round(rate * len(node.cards), 4), cost_source="rate")
    return Rows(node, jobs)


def _notes(info: HostInfo) -> list[str]:
    cards = info.cards or ()
    kinds = {
        "split by MIG": [card for card in cards if card.mig and not card.buses],
        "partitioned": [card for card in cards if card.mig and card.buses],
        "kept for queued jobs": [
            it for it in cards if info.state_of(it) != "used" and info.waiting_for([it])
        ],
        "in compute mode Prohibited": [card for card in cards if card.prohibited],
        "unreadable": [card for card in cards if info.state_of(card) == "unknown"],
    }
    return [f"{counted(len(some), 'GPU')} {kind}" for kind, some in kinds.items() if some]
