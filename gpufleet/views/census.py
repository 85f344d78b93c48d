"""A node's cards, counted once, so that sums over a fleet need not visit every card."""

from typing import NamedTuple

from gpufleet.model import CardState, Node
from gpufleet.views.memo import per_record


class Alike(NamedTuple):
    """The cards of one model that are in one state."""

    model: str | None
    state: CardState
    cards: int
    load: float | None  # the mean over those that are measured
    measured: int


@per_record
def kinds_of_card(node: Node) -> list[Alike]:
    loads: dict[tuple[str | None, CardState], list[float | None]] = {}
    for card in node.cards or ():
        loads.setdefault((card.model or node.gpu_model, card.state), []).append(card.load)
    kinds = []
    for (model, state), of_each in loads.items():
        known = [load for load in of_each if load is not None]
        kinds.append(
            Alike(model, state, len(of_each), sum(known) / len(known) if known else None, len(known))
        )
    return kinds
