"""A problem together with the money that it wastes, itemised so that no dollar is counted twice."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple

from gpufleet.model import Gpu, Job, Node, Problem, ProblemKind, Target, Volume
from gpufleet.units import dollars

# Dollars an hour by what is paid for: a node's card, or with no index a whole node or volume.
Waste = Mapping[tuple[str, int | None], float]


class Finding(NamedTuple):
    problem: Problem
    waste: Waste = MappingProxyType({})


def about(subject: Target | Volume, kind: ProblemKind, *, aspect: str = "", **fields: Any) -> Problem:
    return Problem(
        kind=kind,
        key=f"{kind}{aspect and '-' + aspect}:{subject.id}",
        subject=subject.id,
        name=subject.name,
        provider=subject.provider,
        **{"owner": subject.owner if isinstance(subject, Node | Job) else None, **fields},
    )


def waste_of_node(node: Node) -> Waste:
    if node.cards:
        return waste_of_cards((node, card) for card in node.cards)
    return {} if node.cost_per_hour is None else {(node.id, None): node.cost_per_hour}


def waste_of_cards(cards: Iterable[tuple[Node, Gpu]]) -> Waste:
    return {
        (node.id, card.index): node.cost_per_gpu_hour
        for node, card in cards
        if node.cost_per_gpu_hour is not None
    }


def cost_since(per_hour: float | None, since: datetime | None, now: datetime) -> float | None:
    if per_hour is None or since is None:
        return None
    return per_hour * max(0.0, (now - since).total_seconds()) / 3600


def lost(amount: float | None) -> str:
    """`, $330 lost`, or nothing where it is not known."""
    if not amount:
        return ""
    return f", ${amount:,.0f} lost" if amount >= 10 else f", {dollars(amount)} lost"


def sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."
