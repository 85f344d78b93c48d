"""Cards that are paid for or held, and measured to be doing nothing."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from gpufleet.config import Idle
from gpufleet.fleet.problems.finding import Finding, about, cost_since, lost, waste_of_cards
from gpufleet.model import Gpu, Node, Snapshot, Target, Trace
from gpufleet.units import brief_duration

_IdleCard = tuple[Node, Gpu, datetime]


def find_idle(snapshot: Snapshot, idle: Idle) -> Iterator[Finding]:
    current = {provider.name for provider in snapshot.providers if provider.status in ("ok", "partial")}
    by_subject: dict[str, list[_IdleCard]] = {}
    for node in snapshot.nodes:
        if node.load is None or node.provider not in current:
            continue
        for card in node.cards or ():
            if card.state == "used" and (since := _idle_since(snapshot, node, card, idle)):
                # A rented machine bills whoever runs on it; an owned card is wasted by those who hold it.
                for subject in (node.id,) if node.rented else card.jobs:
                    by_subject.setdefault(subject, []).append((node, card, since))
    for subject, cards in by_subject.items():
        if (target := snapshot.find(subject)) and (finding := _finding(snapshot, target, cards, idle)):
            yield finding


def quiet_since(trace: Trace, threshold: float, now: datetime) -> datetime | None:
    """The start of the unbroken run of low samples that reaches to now. A step with no sample breaks it."""
    if int(now.timestamp()) // trace.step_seconds - trace.last_step > 1:
        return None
    run = len(trace.load) - len(trace.load.rstrip(bytes(load for load in range(101) if load < threshold)))
    if run == 0:
        return None
    # The first sample may come from the very end of its step, so that step is not counted.
    return min(now, datetime.fromtimestamp((trace.last_step - run + 2) * trace.step_seconds, UTC))


def _idle_since(snapshot: Snapshot, node: Node, card: Gpu, idle: Idle) -> datetime | None:
    history = snapshot.history.get((node.id, card.index))
    if history is None or card.load is None or card.load >= idle.load_percent:
        return None
    starts = (
        quiet_since(trace, idle.load_percent, snapshot.taken_at) for trace in (history.long, history.recent)
    )
    return min(filter(None, starts), default=None)


def _finding(snapshot: Snapshot, target: Target, cards: Sequence[_IdleCard], idle: Idle) -> Finding | None:
    now = snapshot.taken_at
    # A job does not answer for the time before it had the card.
    held_since = target.created_at if isinstance(target, Node) else target.started_at or target.created_at
    cards = [(node, card, max(since, held_since or since)) for node, card, since in cards]
    cards = [one for one in cards if (now - one[2]).total_seconds() >= idle.after_seconds]
    if not cards:
        return None
    since = max(since for _, _, since in cards)
    rates = [_share(target, node, card) for node, card, _ in cards]
    per_hour = None if None in rates else sum(filter(None, rates), 0.0)
    so_far = None
    if per_hour is not None:
        so_far = sum(cost_since(rate, one[2], now) or 0.0 for rate, one in zip(rates, cards, strict=True))
    held = len(target.cards or ()) if isinstance(target, Node) else len(snapshot.cards_of(target))
    duration = brief_duration((now - since).total_seconds())
    everything = len(cards) == held
    which = (
        f"{len(cards)} of its {held} GPUs have"
        if not everything
        else "Its GPU has"
        if held == 1
        else f"All {held} GPUs have"
    )
    problem = about(
        target,
        "idle",
        message=f"{which} been under {idle.load_percent:g}% load for {duration}.",
        summary=f"{'' if everything else f'{len(cards)}/{held} '}idle {duration}{lost(so_far)}",
        cost_per_hour=per_hour,
        cost_so_far=so_far,
        since=since,
        remedy="terminate" if everything and "terminate" in target.actions else "describe",
    )
    return Finding(problem, waste_of_cards((node, card) for node, card, _ in cards))


def _share(target: Target, node: Node, card: Gpu) -> float | None:
    if node.cost_per_gpu_hour is None:
        return None
    return node.cost_per_gpu_hour if isinstance(target, Node) else node.cost_per_gpu_hour / len(card.jobs)
