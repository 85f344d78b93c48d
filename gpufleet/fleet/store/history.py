"""What was launched and torn down from here, and about what it cost."""

from datetime import datetime
from typing import Literal

import msgspec

from gpufleet.fleet.store.entries import Entry, Launch, Teardown
from gpufleet.fleet.store.journal import Journal

_LAUNCH_OUTCOMES = {
    "sending": "unconfirmed",
    "created": "active",
    "refused": "refused",
    "absent": "never created",
    "ended": "ended",
}


class HistoryEntry(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are `gpufleet history`'s JSON keys."""

    at: datetime
    action: Literal["launch", "teardown"]
    name: str
    provider: str
    id: str | None
    gpu_model: str | None
    gpus: float | None
    rented: bool
    outcome: str
    cause: str | None = None  # of a teardown: user, lease, down or idle; of a launch, what else ended it
    error: str | None
    ended_at: datetime | None
    price_per_hour: float | None
    estimated_cost: float | None  # the price, times the time until it was first seen to be gone
    exit_code: int | None = None  # of a launch's job
    job_status: str | None = None
    actor: str | None = None


def read_history(journal: Journal, now: datetime) -> list[HistoryEntry]:
    """Oldest first. What was both launched and torn down from here has its cost on the launch alone."""
    launches = journal.entries(Launch)
    teardowns = journal.entries(Teardown)
    torn_down = {teardown.path for teardown in teardowns if teardown.state == "done"}
    costed: dict[str, list[Entry]] = {}
    history = []
    for launch in launches:
        costed.setdefault(launch.path, []).append(launch)
        cost = 0.0 if launch.state in ("refused", "absent") else _cost(launch, launch.at, now)
        ended_unseen = launch.queued and launch.state == "ended" and launch.path not in torn_down
        known = None if launch.state == "sending" or ended_unseen else cost
        entry = _entry(launch, "launch", _LAUNCH_OUTCOMES[launch.state], known)
        history.append(
            msgspec.structs.replace(
                entry, exit_code=launch.exit_code, job_status=launch.job_status, cause=launch.end_cause
            )
        )
    for teardown in teardowns:
        own_cost = teardown.state == "done" and not any(
            map(teardown.has_same_key, costed.get(teardown.path, ()))
        )
        if own_cost and teardown.rented:  # It may have taken several tries.
            costed.setdefault(teardown.path, []).append(teardown)
        cost = _cost(teardown, teardown.target_created_at, now) if own_cost else None
        entry = _entry(teardown, "teardown", teardown.state, cost)
        history.append(
            msgspec.structs.replace(entry, cause="idle" if teardown.for_idleness else teardown.cause)
        )
    return sorted(history, key=lambda entry: entry.at)


def _cost(entry: Entry, since: datetime | None, now: datetime) -> float | None:
    if entry.queued:
        return 0.0
    if entry.price_per_hour is None or (since := entry.started_at or since) is None:
        return None
    return round(entry.price_per_hour * max(0, ((entry.ended_at or now) - since).total_seconds()) / 3600, 2)


def _entry(
    entry: Launch | Teardown, action: Literal["launch", "teardown"], outcome: str, cost: float | None
) -> HistoryEntry:
    return HistoryEntry(
        at=entry.at,
        action=action,
        name=entry.name,
        provider=entry.provider,
        id=entry.target,
        gpu_model=entry.gpu_model,
        gpus=entry.gpus,
        rented=entry.rented,
        outcome=outcome,
        error=entry.error,
        ended_at=entry.ended_at,
        price_per_hour=entry.price_per_hour,
        estimated_cost=cost,
        actor=entry.actor,
    )
