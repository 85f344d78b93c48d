"""Whether a node or an offer is what a task asks for, free or not."""

from collections.abc import Iterator

from gpufleet.catalogs.gpus import matches, spec
from gpufleet.model import Node, Offer, Task

_LEAST_MEMORY_SHARE = 0.93  # An "80 GB" card reports 79.6 GiB, and a "24 GB" one 22.5.


def suitable_parts(node: Node, task: Task, *, in_slices: bool) -> Iterator[Node]:
    """The node once for each model of which it has enough, with only the cards that the task could use."""
    if task.gpus and node.any_card and node.is_mixed:
        is_safe = all(is_right_card(task, node.model_of(card), card.memory_gib) for card in node.cards or ())
        if is_safe and _could_hold(node, task, in_slices):
            yield node
        return
    for part in node.by_model if task.gpus else (node,):
        cards = part.cards or ()
        if task.gpus and task.gpu_memory_gib and not node.any_card:
            large = [card for card in cards if is_right_card(task, part.gpu_model, card.memory_gib)]
            part = part.with_only(large) if 0 < len(large) < len(cards) else part
        if _could_hold(part, task, in_slices):
            yield part


def _could_hold(node: Node, task: Task, in_slices: bool) -> bool:
    if task.instance_type and (node.instance_type or "").lower() != task.instance_type.lower():
        return False
    if not task.gpus:
        return True
    slices = (kind.total for kind in node.slices if in_slices)
    has_enough = node.cards is None or max([len(node.cards), *slices]) >= task.gpus
    return has_enough and is_right_card(task, node.gpu_model, card_memory(node))


def card_memory(node: Node) -> float | None:
    return node.cards[0].memory_gib if node.cards else None


def is_right_card(task: Task, model: str | None, memory_gib: float | None) -> bool:
    known = spec(model)
    memory_gib = memory_gib or (known.memory_gib if known else None)
    if task.gpu_memory_gib and (memory_gib or 0) < task.gpu_memory_gib * _LEAST_MEMORY_SHARE:
        return False
    if task.gpu_vendor and not (known and known.vendor.lower() == task.gpu_vendor.lower()):
        return False
    return matches(task.gpu_model, model)


def is_big_enough(offer: Offer, task: Task) -> bool:
    if task.gpus:
        right_cards = offer.gpus >= task.gpus and is_right_card(task, offer.gpu_model, offer.gpu_memory_gib)
    else:  # Nobody means to rent GPUs for a task that asks for none, unless it names their machine.
        right_cards = offer.gpus == 0 or bool(task.instance_type)
    if task.instance_type:
        return right_cards and offer.key.lower() == task.instance_type.lower()
    sizes = ((offer.cpus, task.cpus), (offer.memory_gib, task.memory_gib))
    return right_cards and all(has is None or has >= (needs or 0) for has, needs in sizes)


def is_where_asked(offer: Offer, task: Task) -> bool:
    if task.region and offer.region and offer.region.lower() != task.region.lower():
        return False
    return offer.tier.lower() == task.tier.lower() if task.tier else task.spot or offer.tier != "spot"
