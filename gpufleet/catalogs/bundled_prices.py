"""A few dated prices for a user who has no API key. They are listed in `bundled_prices.toml`."""

import tomllib
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path

import msgspec

from gpufleet.catalogs import gpus
from gpufleet.model import Offer


class _Machine(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    model: str
    gpus: int
    price: float
    tier: str = "on-demand"


class _PriceList(msgspec.Struct, forbid_unknown_fields=True):
    as_of: datetime
    providers: Mapping[str, Sequence[_Machine]]


@cache
def bundled_offers() -> Sequence[Offer]:
    """Their `provider` is a type of provider, and their stock is unknown."""
    document = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    listed = msgspec.convert(document, _PriceList)
    return tuple(
        Offer(
            provider=provider,
            key=machine.key,
            gpu_model=gpus.canonical_name(machine.model),
            gpus=machine.gpus,
            tier=machine.tier,
            price_per_hour=machine.price,
            gpu_memory_gib=card.memory_gib if (card := gpus.spec(machine.model)) else None,
            source="bundled",
            as_of=listed.as_of,
        )
        for provider, machines in listed.providers.items()
        for machine in machines
    )
