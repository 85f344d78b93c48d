"""Cards that are paid for or held, and measured to be doing nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import NamedTuple

from gpufleet.config import Idle
from gpufleet.fleet.problems.finding import (
    Evidence,
    about,
    cost_since,
    lost,
    share_of_card,
    teardown_or_describe,
)
from gpufleet.model import NO_SAMPLE, CardHistory, Gpu, Node, Problem, Snapshot, Target, Trace
from gpufleet.units import brief_duration

DENSE_SECONDS = 300  # Readings further apart than this are mentioned.
_UNREAD = bytes([NO_SAMPLE])


class Quiet(NamedTuple):
    """A run of low readings that reaches to now."""

    since: datetime
    until: datetime  # its last reading
    readings: int = 0  # at least; counted only where there are gaps
    longest_gap: float = 0  # seconds


_IdleCard = tuple[Node, Gpu, Quiet]


def find_idle(evidence: Evidence) -> Iterator[Problem]:
    snapshot, idle = evidence.snapshot, evidence.config.idle
    current = {provider.name for provider in snapshot.providers if provider.status in ("ok", "partial")}
    by_subject: dict[str, list[_IdleCard]] = {}
    for node in snapshot.nodes.where(_may_be_quiet(idle.load_percent)):
        if node.provider not in current:
            continue
        for card in node.cards or ():
            if _is_paid_for(node, card) and (quiet := _quiet_run(snapshot, node, card, idle)):
                # A rented machine bills whoever runs on it; an owned card is wasted by those who hold it.
                for subject in card.jobs if node.takes_jobs and card.state == "used" else (node.id,):
                    by_subject.setdefault(subject, []).append((node, card, quiet))
    for subject, cards in by_subject.items():
        if (target := snapshot.find(subject)) and (problem := _problem(snapshot, target, cards, idle)):
            yield problem


def may_be_idle(snapshot: Snapshot, threshold: float) -> Iterator[Target]:
    """Rented machines, and the jobs on other nodes, that have a card with no reading of work."""
    for node in snapshot.nodes.where(_may_be_quiet(threshold)):
        yield from filter(None, map(snapshot.find_job, _holders(node))) if node.takes_jobs else [node]


def wholly_quiet(snapshot: Snapshot, target: Target, idle: Idle) -> Quiet | None:
    """The time in which every one of its cards was measured to be idle."""
    if isinstance(target, Node):
        cards, held_since = [(target, card) for card in target.cards or ()], target.created_at
    else:
        cards, held_since = snapshot.cards_of(target), target.started_at or target.created_at
        if len(cards) < target.gpus_held:
            return None
    runs = [run for node, card in cards if (run := _quiet_run(snapshot, node, card, idle))]
    if not runs or len(runs) < len(cards):
        return None
    since = max(run.since for run in runs)
    return Quiet(max(since, held_since or since), min(run.until for run in runs))


def _holders(node: Node) -> set[str]:
    return {job for card in node.cards or () for job in card.jobs}


def _is_paid_for(node: Node, card: Gpu) -> bool:
    return card.state == "used" or (node.joined and card.state == "free")


@cache
def _may_be_quiet(threshold: float) -> Callable[[Node], bool]:
    """Rented machines are read in turns, so their last reading may be only in the history."""

    def test(node: Node) -> bool:
        used = (card.load for card in node.cards or () if _is_paid_for(node, card))
        return any(
            node.rented and node.status == "ready" if load is None else load < threshold for load in used
        )

    return test


def seconds_since_reading(past: CardHistory | None, now: datetime) -> float:
    """To within the step in which it was taken."""
    if past is None:
        return math.inf
    trace = past.recent if past.recent.load else past.long
    return now.timestamp() - (trace.last_step + 1) * trace.step_seconds


def quiet_run(trace: Trace, threshold: float, longest_gap: float, now: datetime) -> Quiet | None:
    step, load = int(now.timestamp()) // trace.step_seconds, trace.load
    if trace.last_step > step:  # A clock that is ahead wrote to it.
        load = load[: step - trace.last_step]
    apart = max(1, int(longest_gap // trace.step_seconds))
    run, unread, readings, widest = _last_run(load, math.ceil(threshold), apart)
    last = trace.last_step - (len(trace.load) - len(load)) - unread
    if run == 0 or step - last > apart:
        return None
    # The first sample may come from the very end of its step, and the last from its very start.
    since, until = (datetime.fromtimestamp(it * trace.step_seconds, UTC) for it in (last - run + 2, last))
    gap = widest * trace.step_seconds
    return (
        Quiet(min(now, since), until, readings, gap) if gap > DENSE_SECONDS else Quiet(min(now, since), until)
    )


@lru_cache(maxsize=16384)
def _last_run(load: bytes, threshold: int, apart: int) -> tuple[int, int, int, int]:
    """In steps: its length, those unread after it, its samples, and the most from one sample to the next."""
    read = load.rstrip(_UNREAD)
    run = read[len(read.rstrip(bytes(range(threshold)) + _UNREAD)) :]
    run = run.rpartition(_UNREAD * apart)[2].lstrip(_UNREAD)
    widest = next(steps for steps in range(1, apart + 1) if _UNREAD * steps not in run)
    return len(run), len(load) - len(read), len(run) - run.count(_UNREAD), widest


def _quiet_run(snapshot: Snapshot, node: Node, card: Gpu, idle: Idle) -> Quiet | None:
    is_read = card.load is not None
    if (card.load or 0) >= idle.load_percent or not (is_read or node.rented):
        return None
    if (history := snapshot.history.get((node.id, card.index))) is None:
        return None
    now, traces = snapshot.taken_at, (history.long, history.recent)
    if not (
        runs := [
            *filter(None, (quiet_run(it, idle.load_percent, idle.longest_gap_seconds, now) for it in traces))
        ]
    ):
        return None
    return min(runs)._replace(until=now if is_read else max(run.until for run in runs))


def _problem(snapshot: Snapshot, target: Target, cards: Sequence[_IdleCard], idle: Idle) -> Problem | None:
    now = snapshot.taken_at
    # A job does not answer for the time before it had the card.
    held_since = target.created_at if isinstance(target, Node) else target.started_at or target.created_at
    cards = [
        (node, card, it._replace(since=max(it.since, held_since or it.since))) for node, card, it in cards
    ]
    cards = [one for one in cards if (one[2].until - one[2].since).total_seconds() >= idle.after_seconds]
    if not cards:
        return None
    since = max(quiet.since for _, _, quiet in cards)
    waste: dict[tuple[str | int, ...], float] = {}
    so_far = 0.0
    for node, card, quiet in cards:
        if (rate := node.cost_of(card)) is not None:
            if isinstance(target, Node):
                waste[node.id, card.index] = rate
            else:
                rate = waste[node.id, card.index, target.id] = rate * share_of_card(
                    snapshot, target, node, card
                )
            so_far += cost_since(rate, quiet.since, now) or 0
    priced = len(waste) == len(cards)
    held = len(target.cards or ()) if isinstance(target, Node) else len(snapshot.cards_of(target))
    duration, part = brief_duration((now - since).total_seconds()), len(cards) < held
    sparsest = max((quiet for _, _, quiet in cards), key=lambda quiet: quiet.longest_gap)
    basis = ""
    if sparsest.longest_gap:
        apart = brief_duration(sparsest.longest_gap)
        basis = f" That rests on sparse readings: {sparsest.readings}, up to {apart} apart."
    return about(
        target,
        "idle",
        message=f"{_which(len(cards), held)} been under {idle.load_percent:g}% load for {duration}.{basis}",
        summary=f"{f'{len(cards)}/{held} ' if part else ''}idle {duration}{lost(so_far) if priced else ''}",
        cost_per_hour=sum(waste.values()) if priced else None,
        waste=waste,
        cost_so_far=so_far if priced else None,
        since=since,
        remedy="describe" if part else teardown_or_describe(target),
    )


def _which(idle: int, held: int) -> str:
    if idle < held:
        return f"{idle} of its {held} GPUs {'has' if idle == 1 else 'have'}"
    return {1: "Its GPU has", 2: "Both GPUs have"}.get(held, f"All {held} GPUs have")
