"""Everything that could be launched on: the user's own free cards, and what the clouds sell."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpufleet.catalogs.offers import bundled_offers
from gpufleet.fleet.collect.source import Source
from gpufleet.model import OWNED_TIER, Node, Offer, ProviderState, Rows


def all_offers(
    sources: Sequence[Source], states: Sequence[ProviderState], nodes: Rows[Node], *, bundled: bool
) -> list[Offer]:
    offers = list(_owned_offers(states, nodes))
    offers += [offer for source in sources for offer in source.offers]
    if bundled:
        priced = {source.type for source in sources if source.offers}
        offers += [offer for offer in bundled_offers() if offer.provider not in priced]
    return offers


class _Spare(NamedTuple):
    """All that an offer takes from an owned node. Most nodes are alike in it."""

    provider: str
    model: str | None
    free: int
    some_unknown: bool
    region: str | None
    rate: float | None
    memory_gib: float | None


def _spares(node: Node) -> tuple[_Spare, ...]:
    return tuple(map(_spare, node.by_model)) if node.cards and node.takes_jobs else ()


def _spare(node: Node) -> _Spare:
    assert node.cards
    counts, rate, memory_gib = node.counts, node.cost_per_gpu_hour, node.cards[0].memory_gib
    return _Spare(
        node.provider,
        node.gpu_model,
        0 if node.unfit else counts.free,
        counts.unknown > 0,
        node.region,
        rate,
        memory_gib,
    )


def _owned_offers(states: Sequence[ProviderState], nodes: Rows[Node]) -> Iterator[Offer]:
    """One per provider and model, sized to the most cards that are free on one node."""
    groups: dict[tuple[str, str | None], dict[_Spare, int]] = {}
    for spares, count in nodes.tally(_spares).items():
        for spare in spares:
            group = groups.setdefault((spare.provider, spare.model), {})
            group[spare] = group.get(spare, 0) + count
    by_name = {state.name: state for state in states}
    for (provider, model), group in groups.items():
        roomiest, state = max(group, key=lambda spare: spare.free), by_name[provider]
        gpus, free = roomiest.free or 1, sum(spare.free * count for spare, count in group.items())
        unknown = not free and any(spare.some_unknown for spare in group)
        yield Offer(
            provider=provider,
            key=model or "",
            gpu_model=model,
            gpus=gpus,
            region=roomiest.region,
            tier=OWNED_TIER,
            price_per_hour=None if roomiest.rate is None else roomiest.rate * gpus,
            available=None if unknown else free > 0,
            stock=None if unknown else f"{free} free",
            gpu_memory_gib=roomiest.memory_gib,
            source="cache" if state.status == "stale" else "live",
            as_of=state.as_of,
        )
