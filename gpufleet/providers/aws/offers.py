"""What can be rented in a region. EC2 tells no stock: only a launch finds that out."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpufleet.providers.aws import AwsSettings
from gpufleet.providers.aws.catalog import GPU_FAMILY, Catalog, InstanceType, family_of
from gpufleet.sdk import Deadline, Offer, ProviderError
from gpufleet.sdk.catalog import spec

# The image has NVIDIA's open driver, which takes no card from before Turing.
_TOO_OLD = ("p2", "p3", "g2", "g3")


def list_offers(
    provider: str, region: str, catalog: Catalog, settings: AwsSettings, deadline: Deadline
) -> list[Offer]:
    """The smallest first, which decides between those whose prices are unknown."""
    kinds = [it for it in catalog.types(region, deadline).values() if it.gpus and it.zones]
    kinds = [it for it in kinds if settings.image or _suits_the_image(it)]
    prices: dict[str, float] | None = None
    spot: Mapping[str, Mapping[str, float]] = {}
    with suppress(ProviderError):
        families = sorted({family_of(it.name) for it in kinds})
        prices = {name: it for one in families for name, it in catalog.prices(region, deadline, one).items()}
    with suppress(ProviderError):
        spot = catalog.spot_prices(region, deadline)
    deadline.check(f"the prices in {region}")
    kinds.sort(key=lambda it: (it.gpus, it.cpus or 0, it.name))
    return [
        offer
        for kind in kinds
        for offer in _offers_of(provider, region, kind, prices, spot.get(kind.name, {}))
    ]


def _suits_the_image(kind: InstanceType) -> bool:
    known = spec(kind.gpu_model)
    is_nvidia = known.vendor == "NVIDIA" if known else family_of(kind.name) == GPU_FAMILY
    return is_nvidia and not kind.name.startswith(_TOO_OLD)


def _offers_of(
    provider: str,
    region: str,
    kind: InstanceType,
    prices: Mapping[str, float] | None,
    spot: Mapping[str, float],
) -> Iterator[Offer]:
    """A type that the price list lacks is sold only in Capacity Blocks."""
    tiers: dict[str, float | None] = {}
    if prices is None or kind.name in prices:
        tiers["on-demand"] = (prices and prices[kind.name]) or None
    if zones := [price for zone, price in spot.items() if zone in kind.zones]:
        tiers["spot"] = min(zones)
    for tier, price in tiers.items():
        yield Offer(
            provider=provider,
            key=kind.name,
            gpu_model=kind.gpu_model,
            gpus=kind.gpus or 0,
            region=region,
            tier=tier,
            pool=tier,
            price_per_hour=price,
            gpu_memory_gib=kind.gpu_memory_gib,
            cpus=kind.cpus,
            memory_gib=kind.memory_gib,
        )
