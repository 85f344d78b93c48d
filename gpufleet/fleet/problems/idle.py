"""Cards that are paid for or held, and measured to be doing nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache

from gpufleet.config import Idle
from gpufleet.fleet.problems.finding import (
    Evidence,
    about,
    cost_since,
    lost,
    share_of_card,
    teardown_or_describe,
)
from gpufleet.model import NO_SAMPLE, Gpu, Node, Problem, Snapshot, Target, Trace
from gpufleet.units import brief_duration

_IdleCard = tuple[Node, Gpu, datetime]


def find_idle(evidence: Evidence) -> Iterator[Problem]:
    snapshot, idle = evidence.snapshot, evidence.config.idle
    current = {provider.name for provider in snapshot.providers if provider.status in ("ok", "partial")}
    by_subject: dict[str, list[_IdleCard]] = {}
    for node in snapshot.nodes.where(_has_quiet_card(idle.load_percent)):
        if node.provider not in current:
            continue
        for card in node.cards or ():
            if card.state == "used" and (since := _idle_since(snapshot, node, card, idle)):
                # A rented machine bills whoever runs on it; an owned card is wasted by those who hold it.
                for subject in (node.id,) if node.rented else card.jobs:
                    by_subject.setdefault(subject, []).append((node, card, since))
    for subject, cards in by_subject.items():
        if (target := snapshot.find(subject)) and (problem := _problem(snapshot, target, cards, idle)):
            yield problem


@cache
def _has_quiet_card(threshold: float) -> Callable[[Node], bool]:
    def test(node: Node) -> bool:
        return any(
            it.state == "used" and it.load is not None and it.load < threshold for it in node.cards or ()
        )

    return test


def quiet_since(trace: Trace, threshold: float, now: datetime) -> datetime | None:
    """The start of the unbroken run of low samples that reaches to now. A step with no sample breaks it."""
    step, load = int(now.timestamp()) // trace.step_seconds, trace.load
    if trace.last_step > step:  # A clock that is ahead wrote to it, and this step may not be read yet.
        load = load[: step - trace.last_step].removesuffix(bytes([NO_SAMPLE]))
    last = trace.last_step - (len(trace.load) - len(load))
    run = len(load) - len(load.rstrip(bytes(range(math.ceil(threshold)))))
    if run == 0 or step - last > 1:
        return None
    # The first sample may come from the very end of its step, so that step is not counted.
    return min(now, datetime.fromtimestamp((last - run + 2) * trace.step_seconds, UTC))


def _idle_since(snapshot: Snapshot, node: Node, card: Gpu, idle: Idle) -> datetime | None:
    if card.load is None or card.load >= idle.load_percent:
        return None
    if (history := snapshot.history.get((node.id, card.index))) is None:
        return None
    starts = (
        quiet_since(trace, idle.load_percent, snapshot.taken_at) for trace in (history.long, history.recent)
    )
    return min(filter(None, starts), default=None)


def _problem(snapshot: Snapshot, target: Target, cards: Sequence[_IdleCard], idle: Idle) -> Problem | None:
    now = snapshot.taken_at
    # A job does not answer for the time before it had the card.
    held_since = target.created_at if isinstance(target, Node) else target.started_at or target.created_at
    cards = [(node, card, max(since, held_since or since)) for node, card, since in cards]
    cards = [one for one in cards if (now - one[2]).total_seconds() >= idle.after_seconds]
    if not cards:
        return None
    since = max(since for _, _, since in cards)
    waste: dict[tuple[str | int, ...], float] = {}
    so_far = 0.0
    for node, card, idle_since in cards:
        if (rate := node.cost_per_gpu_hour) is not None:
            if isinstance(target, Node):
                waste[node.id, card.index] = rate
            else:
                rate = waste[node.id, card.index, target.id] = rate * share_of_card(
                    snapshot, target, node, card
                )
            so_far += cost_since(rate, idle_since, now) or 0
    priced = len(waste) == len(cards)
    held = len(target.cards or ()) if isinstance(target, Node) else len(snapshot.cards_of(target))
    duration, part = brief_duration((now - since).total_seconds()), len(cards) < held
    return about(
        target,
        "idle",
        message=f"{_which(len(cards), held)} been under {idle.load_percent:g}% load for {duration}.",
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
