"""Which cards of one host a task gets."""

import math
from collections.abc import Sequence

from gpufleet.sdk import NoCapacity, Task
from gpufleet.sdk.catalog import matches
from gpufleet.sdk.ssh.probe import Card, HostInfo

# A card sold as 48 GB reports 45 GiB.
_USABLE_MEMORY_SHARE = 0.9


def free_cards(report: HostInfo) -> list[Card]:
    return [card for card in report.cards or () if report.state_of(card) == "free"]


def pick_cards(report: HostInfo, task: Task, model: str | None) -> Sequence[Card]:
    """Free cards of one model. Raises `NoCapacity`, with a phrase that follows the host's name."""
    if task.cpus and report.cpus is not None and report.cpus < task.cpus:
        raise NoCapacity(f"has only {report.cpus:g} CPUs")
    memory = report.memory_available_gib
    if task.memory_gib and memory is not None and memory < task.memory_gib:
        raise NoCapacity(f"has only {memory:g} GiB of memory available")
    wanted = math.ceil(task.gpus)
    if not wanted:
        return ()
    if report.fault:
        raise NoCapacity(f"cannot use its cards: {report.fault}")
    suitable = [card for card in report.cards or () if _suits(card, task, model)]
    if not suitable:
        raise NoCapacity("has no such cards")
    by_model: dict[str | None, list[Card]] = {}
    for card in free_cards(report):
        if card in suitable:
            by_model.setdefault(card.model, []).append(card)
    most = max(by_model.values(), key=len, default=[])
    if len(most) < wanted:
        raise NoCapacity(f"has {len(most)} of {len(suitable)} free")
    return neighbours(most, wanted)


def neighbours(free: Sequence[Card], wanted: int) -> Sequence[Card]:
    """The closest cards, taken from the shortest run that holds them, so that longer runs stay whole."""
    indices = {card.index for card in free}

    def run_around(index: int) -> int:
        low = high = index
        while low - 1 in indices:
            low -= 1
        while high + 1 in indices:
            high += 1
        return high - low

    windows = [free[at : at + wanted] for at in range(len(free) - wanted + 1)]
    return min(windows, key=lambda cards: (cards[-1].index - cards[0].index, run_around(cards[0].index)))


def _suits(card: Card, task: Task, model: str | None) -> bool:
    enough_memory = (card.memory_mib or 0) / 1024 >= (task.gpu_memory_gib or 0) * _USABLE_MEMORY_SHARE
    return enough_memory and matches(model, card.model) and matches(task.gpu_model, card.model)
