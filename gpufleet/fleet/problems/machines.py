"""Machines, volumes and reservations that cost money and give nothing for it."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec.structs import replace

from gpufleet.config import Idle
from gpufleet.fleet.problems.finding import (
    Evidence,
    about,
    cost_since,
    lost,
    sentence,
    waste_of_cards,
    waste_of_whole,
    wholly_wasted,
)
from gpufleet.model import Node, Problem, Reservation, Snapshot, Volume, shown_by_default
from gpufleet.text import counted
from gpufleet.units import brief_duration

BOOTS_WITHIN = timedelta(minutes=15)


def find_machine_problems(evidence: Evidence) -> Iterator[Problem]:
    snapshot = evidence.snapshot
    for node in snapshot.nodes.where(_may_have_a_problem):
        rent = _rent(snapshot, node, evidence.config.idle) if node.rented else None
        if (health := _health(snapshot, node)) and (action := _isolation(snapshot, node)):
            health = replace(health, action=action, remedy="describe")
        if health and node.status == "cordoned":
            note = (node.reason or "cordoned").replace(node.fault or "", "").strip("; ")
            health = replace(health, details=(sentence(note), *health.details))
        yield from filter(None, (health, rent))
    for volume in snapshot.volumes:
        if volume.attached is False and volume.cost_per_hour != 0:
            yield _unattached(volume)
    yield from (_unused(reservation) for reservation in snapshot.reservations if reservation.unused)


def find_interruptions(evidence: Evidence) -> Iterator[Problem]:
    """Of machines that are gone. One that is only stopped is a problem of its rent."""
    terminations = (it for listing in evidence.listings.values() for it in listing.inventory.terminations)
    for termination in {it.node.key: it for it in terminations if it.interrupted}.values():
        yield about(
            termination.node,
            "interrupted",
            message=f"{sentence(termination.cause)} It is gone, and nothing was rented in its place.",
            summary="interrupted",
            since=termination.node.status_since,
            cost_per_hour=0.0,
            remedy="snooze",
        )


def _may_have_a_problem(node: Node) -> bool:
    is_troubled = node.status != "ready" or node.fault or node.counts.unavailable
    return node.rented or bool(is_troubled and shown_by_default(node))


def _isolation(snapshot: Snapshot, node: Node) -> str | None:
    """The next step in taking a faulty node out of use, where its provider has one."""
    if "uncordon" not in node.actions:
        return "cordon" if "cordon" in node.actions else None
    is_in_use = any(job.gpus_held for job in snapshot.jobs_on(node))
    return "drain" if is_in_use and "drain" in node.actions else None


def _health(snapshot: Snapshot, node: Node) -> Problem | None:
    if node.status == "down":
        since, cause = node.status_since, node.fault or node.reason or node.raw_status
        message = f"It has been down for {_age(since, snapshot)}" if since else "It is down"
        message += f": {cause}" if cause else ""
        return _whole(snapshot, node, "unhealthy", message, "down", since)
    if faulty := [card for card in node.cards or () if card.fault]:
        rate, cards = node.with_only(faulty).cost_per_gpu_hour, counted(len(faulty), "faulty GPU")
        cause, details = node.fault or faulty[0].fault, [f"GPU {card.index}: {card.fault}" for card in faulty]
        if node.unfit and node.status == "ready":
            details.append("gpufleet launches nothing here, but its scheduler may send other jobs.")
        if node.unfit and node.unfit not in (node.fault or "") and node.fault:
            cause = f"{cause}; {node.unfit}"
        return about(
            node,
            "unhealthy",
            message=sentence(f"It has {cards}: {cause}"),
            summary=cards,
            details=tuple(details),
            cost_per_hour=None if rate is None else rate * len(faulty),
            waste=waste_of_cards(node, faulty),
        )
    if node.fault:
        if not node.takes_jobs:
            return _whole(snapshot, node, "unhealthy", node.fault, node.fault, node.status_since)
        out_of_use = [it for it in node.cards or () if node.unfit and it.state == "unavailable"]
        waste = waste_of_cards(node, out_of_use)
        cost = sum(waste.values()) if waste else None
        message, since = sentence(node.fault), node.status_since if node.unfit else None
        return about(
            node,
            "unhealthy",
            message=message,
            summary=node.fault,
            cost_per_hour=cost,
            waste=waste,
            since=since,
        )
    return None


def _rent(snapshot: Snapshot, node: Node, idle: Idle) -> Problem | None:
    if node.interruption:
        message = f"{sentence(node.interruption)} Its disk still bills"
        return _whole(snapshot, node, "interrupted", message, "interrupted", node.status_since)
    if node.status == "stopped":
        if node.cost_per_hour == 0:
            return None
        message = "It is stopped, and " + ("may still bill" if node.cost_per_hour is None else "still bills")
        summary = "still bills after" if node.status_since else "still bills"
        return _whole(snapshot, node, "stopped", message, summary, node.status_since)
    if node.status == "starting":
        since = node.status_since or node.created_at
        if since and snapshot.taken_at - since > BOOTS_WITHIN:
            message = f"It has been starting for {_age(since, snapshot)}"
            return _whole(snapshot, node, "stuck", message, "booting", since)
    jobs = snapshot.jobs_on(node)
    # Someone can be working on it by hand, in processes that its provider does not list.
    busy = any(card.load is not None and card.load >= idle.load_percent for card in node.cards or ())
    if node.status == "ready" and jobs and not busy and all(job.finished for job in jobs):
        last = max(jobs, key=lambda job: job.finished_at or snapshot.taken_at)
        code = f" with exit code {last.exit_code}" if last.exit_code else ""
        ago = f" {_age(last.finished_at, snapshot)} ago" if last.finished_at else ""
        message = f"Its job {last.status}{ago}{code}, and the machine still bills"
        return _whole(snapshot, node, "finished", message, "job ended", last.finished_at)
    return None


def _whole(
    snapshot: Snapshot, node: Node, kind: str, message: str, summary: str, since: datetime | None
) -> Problem:
    so_far = cost_since(node.cost_per_hour, since, snapshot.taken_at)
    if since:
        summary += f" {_age(since, snapshot)}{' ago' if kind == 'finished' else ''}{lost(so_far)}"
    return wholly_wasted(snapshot, node, kind, since, message=sentence(message), summary=summary)


def _unattached(volume: Volume) -> Problem:
    size = f" of {volume.size_gb:,.0f} GB" if volume.size_gb else ""
    return about(
        volume,
        "stopped",
        message=f"This volume{size} is attached to nothing, and still bills.",
        summary="unattached",
        details=("gpufleet deletes no volumes: use the provider's console.",),
        cost_per_hour=volume.cost_per_hour,
        waste=waste_of_whole(volume),
    )


def _unused(reservation: Reservation) -> Problem:
    machines = f"{reservation.unused} of {counted(reservation.machines, 'reserved machine')}"
    kind = " in ".join(filter(None, (reservation.instance_type, reservation.region)))
    verb = "is" if reservation.unused == 1 else "are"
    return about(
        reservation,
        "reservation",
        message=f"{machines}{f' ({kind})' * bool(kind)} {verb} unused, and paid for.",
        summary=f"{reservation.unused} unused",
        details=("gpufleet changes no reservations: launch into it, or use the provider's console.",),
        cost_per_hour=reservation.cost_per_hour,
        waste=waste_of_whole(reservation),
    )


def _age(since: datetime, snapshot: Snapshot) -> str:
    return brief_duration((snapshot.taken_at - since).total_seconds())
