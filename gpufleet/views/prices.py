"""The Prices view: every offer, by model and cheapest first."""

import math

from gpufleet.catalogs import gpus
from gpufleet.model import Offer
from gpufleet.units import brief_duration
from gpufleet.views import figures, glyphs
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Row, View, word_key


def _memory(offer: Offer, context: ViewContext) -> float | None:
    spec = gpus.spec(offer.gpu_model)
    return offer.gpu_memory_gib or (spec.memory_gib if spec else None)


def _order(offer: Offer) -> tuple[str, bool, float, int, str]:
    price = offer.price_per_gpu_hour
    model = word_key(offer.gpu_model) or "~"
    return model, offer.available is False, math.inf if price is None else price, offer.gpus, offer.id


def _model(offer: Offer, context: ViewContext) -> Cell:
    return figures.known(offer.gpu_model, "strong" if offer.id in context.cheapest_offers else "muted")


def _price_per_gpu(offer: Offer, context: ViewContext) -> Cell:
    if offer.id in context.cheapest_offers:
        return cell(f"{glyphs.BEST} ", "good") + figures.money(offer.price_per_gpu_hour, "good")
    return figures.money(offer.price_per_gpu_hour, "muted" if offer.available is False else "text")


def _stock(offer: Offer, context: ViewContext) -> Cell:
    if offer.id in context.watched:
        return cell(f"{glyphs.HALF} watching", "accent")
    if offer.available is None:
        return figures.known(offer.stock, "muted")
    if offer.available:
        return cell(f"{glyphs.FULL} {offer.stock or 'in stock'}", "good")
    return cell(f"{glyphs.HOLLOW} {'none free' if offer.owned else 'sold out'}", "muted")


def _source(offer: Offer, context: ViewContext) -> Cell:
    if offer.as_of is None:
        return cell(offer.source, "muted")
    if offer.source == "bundled":
        return cell(f"bundled {offer.as_of:%Y-%m-%d}", "warning")
    seconds = (context.now - offer.as_of).total_seconds()
    old = f" {brief_duration(seconds)} old" if seconds >= 60 else ""
    return cell(offer.source + old, "muted" if offer.source == "live" else "warning")


_COLUMNS: list[Column[Offer]] = [
    Column("GPU", _model, lambda offer, _: word_key(offer.gpu_model), least=13),
    Column(
        "MEMORY",
        lambda offer, context: figures.measured(_memory(offer, context), "G", "muted"),
        _memory,
        priority=7,
        align="right",
        largest_first=True,
    ),
    Column("GPUS", lambda offer, _: figures.number(offer.gpus), lambda offer, _: offer.gpus, align="right"),
    Column("$/GPU-H", _price_per_gpu, lambda offer, _: offer.price_per_gpu_hour, align="right"),
    Column(
        "$/H", lambda it, _: figures.money(it.price_per_hour), lambda it, _: it.price_per_hour, 2, "right"
    ),
    Column("PROVIDER", lambda offer, _: cell(offer.provider), lambda offer, _: offer.provider, least=10),
    Column("REGION", lambda offer, _: cell(offer.region, "muted"), lambda it, _: it.region, 5, least=10),
    Column(
        "TIER",
        lambda offer, _: cell(offer.tier, "accent" if offer.owned else "muted"),
        lambda offer, _: offer.tier,
        priority=4,
        least=9,
    ),
    Column("STOCK", _stock, lambda offer, _: offer.available, priority=1, least=10, largest_first=True),
    Column("SOURCE", _source, lambda offer, context: context.seconds_since(offer.as_of), priority=3),
    Column(
        "CPUS",
        lambda offer, _: figures.number(offer.cpus, "muted"),
        lambda offer, _: offer.cpus,
        priority=8,
        align="right",
        largest_first=True,
    ),
    Column(
        "RAM",
        lambda offer, _: figures.measured(offer.memory_gib, "G", "muted"),
        lambda offer, _: offer.memory_gib,
        priority=9,
        align="right",
        largest_first=True,
    ),
]

PRICES = View(
    name="prices",
    title="Prices",
    columns=_COLUMNS,
    rows=lambda context: [Row(offer.id, offer) for offer in sorted(context.offers, key=_order)],
    empty="No prices.",
)
