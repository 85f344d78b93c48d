"""Everything that could be launched on: the user's own free cards, and what the clouds sell."""

from collections.abc import Iterator, Sequence

from gpufleet.catalogs.bundled_prices import bundled_offers
from gpufleet.fleet.collect.source import Source
from gpufleet.model import OWNED_TIER, Node, Offer, ProviderState


def all_offers(
    sources: Sequence[Source], states: Sequence[ProviderState], nodes: Sequence[Node], *, bundled: bool
) -> list[Offer]:
    offers = list(_owned_offers(states, nodes))
    offers += [offer for source in sources for offer in source.offers]
    if bundled:
        priced = {source.type for source in sources if source.offers}
        offers += [offer for offer in bundled_offers() if offer.provider not in priced]
    return offers


def _owned_offers(states: Sequence[ProviderState], nodes: Sequence[Node]) -> Iterator[Offer]:
    """One per provider and model, sized to the most cards that are free on one node."""
    groups: dict[tuple[str, str | None], list[Node]] = {}
    for node in nodes:
        if node.cards and not node.rented:
            groups.setdefault((node.provider, node.gpu_model), []).append(node)
    by_name = {state.name: state for state in states}
    for (provider, model), group in groups.items():
        roomiest = max(group, key=lambda node: node.counts.free)
        free, unknown = sum(node.counts.free for node in group), any(node.counts.unknown for node in group)
        gpus, rate, state = roomiest.counts.free or 1, roomiest.cost_per_gpu_hour, by_name[provider]
        yield Offer(
            provider=provider,
            key=model or "",
            gpu_model=model,
            gpus=gpus,
            region=roomiest.region,
            tier=OWNED_TIER,
            price_per_hour=None if rate is None else rate * gpus,
            available=None if unknown and not free else free > 0,
            stock=None if unknown and not free else f"{free} free",
            gpu_memory_gib=roomiest.cards[0].memory_gib if roomiest.cards else None,
            source="cache" if state.status == "stale" else "live",
            as_of=state.as_of,
        )
