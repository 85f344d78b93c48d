"""One row for a machine that providers of different kinds list."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from gpufleet.model import Gpu, Node

_OF_THE_BILL = (
    *("owner", "instance_type", "region", "spot", "launch_id", "stops_at"),
    *("carries_lease", "lease_note", "lease_timer", "interruption", "managed_by"),
)
_MEASURED = ("load", "memory_used_gib", "temperature_c", "power_w")


def joined_fields(shown: Node, others: Sequence[Node]) -> dict[str, Any]:
    """Holders stay those of the shown row. The price is the bill's, and the load is whoever's has it."""
    fields: dict[str, Any] = {"actions": shown.actions.union(*(node.actions for node in others))}
    priced = [node for node in (shown, *others) if node.cost_per_hour is not None]
    bill = next((node for node in (shown, *others) if node.rented), None)
    if price := bill or next(iter(priced), None):
        fields |= {"cost_per_hour": price.cost_per_hour, "cost_source": price.cost_source}
    if bill and bill is not shown:
        fields |= {name: getattr(bill, name) or getattr(shown, name) for name in _OF_THE_BILL}
        fields |= {"rented": True, "joined": True}
    counted = next((node for node in others if node.cards), None)
    if counted and counted.cards and not shown.cards:
        # Its scheduler does not hand these cards out, or cannot count them.
        fields["cards"] = tuple(replace(card, state="unknown") for card in counted.cards)
    fields["gpu_model"] = shown.gpu_model or next(filter(None, (node.gpu_model for node in others)), None)
    cards = fields.get("cards") or shown.cards or ()
    alike = [node for node in others if cards and len(node.cards or ()) == len(cards)]
    if shown.status != "down" and alike:
        measured = next((node for node in alike if node.load is not None), None)
        if measured and shown.load is None:
            cards = _with_load(cards, measured.cards or ())
        fields["cards"] = _with_faults(
            cards, [card for node in alike for card in node.cards or () if card.fault]
        )
    return fields


def _with_load(cards: Sequence[Gpu], measured: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """A scheduler tells how many cards a job holds, but not which. So the fullest count as the held ones.

    If several jobs hold them, each gets their mean: a job is never called idle on another's card.
    """
    held_first = sorted(cards, key=lambda card: card.state != "used")
    fullest = sorted(measured, key=lambda card: (-(card.memory_used_gib or 0), -(card.load or 0)))
    held = [card for card in held_first if card.state == "used"]
    if len(held) == len(cards):
        fullest = list(measured)
    figures = [{name: getattr(card, name) for name in _MEASURED} for card in fullest]
    if len({card.jobs for card in held}) > 1:
        columns = {name: [it[name] for it in figures[: len(held)]] for name in _MEASURED}
        shared = {
            name: None if None in values else round(sum(values) / len(values), 1)
            for name, values in columns.items()
        }
        figures[: len(held)] = [shared] * len(held)
    by_index = {card.index: replace(card, **it) for card, it in zip(held_first, figures, strict=True)}
    return tuple(by_index[card.index] for card in cards)


def _with_faults(cards: Sequence[Gpu], faulty: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Unless the shown row knows of as many itself, which may be the same ones under other numbers."""
    faults = {card.index: card.fault for card in faulty}
    if len(faults) <= sum(card.fault is not None for card in cards):
        return tuple(cards)
    return tuple(
        replace(card, fault=faults[card.index], state="unavailable", reserved=False)
        if card.index in faults
        else card
        for card in cards
    )
