"""The Prices view: every offer, by model and cheapest first."""

import math
from collections.abc import Iterator

from gpufleet.catalogs import gpus
from gpufleet.model import Offer
from gpufleet.units import brief_duration
from gpufleet.views import figures, glyphs, table
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Export, Gauge, Row, View, attribute, word_key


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


def _tier(offer: Offer, context: ViewContext) -> Cell:
    return cell(offer.tier, "accent" if offer.owned else "muted")


def _gibibytes(size: float | None) -> Cell:
    return figures.measured(size, "G", "muted")


def _metrics(context: ViewContext) -> Iterator[Gauge]:
    prices: dict[tuple[str, str | None, str], float] = {}
    for offer in context.offers:
        kind, price = (offer.provider, offer.gpu_model, offer.tier), offer.price_per_gpu_hour
        if offer.source == "live" and offer.available is not False and price is not None:
            prices[kind] = min(price, prices.get(kind, price))
    keys = ("provider", "model", "tier")
    cheapest = [(dict(zip(keys, kind, strict=True)), price) for kind, price in prices.items()]
    yield Gauge("offer_dollars_per_gpu_hour", "The lowest live price that is not sold out.", cheapest)


_COLUMNS: list[Column[Offer]] = [
    Column("GPU", _model, lambda offer, _: word_key(offer.gpu_model), least=13),
    table.number_column("MEMORY", _memory, 7, _gibibytes),
    Column("GPUS", lambda offer, _: figures.number(offer.gpus), attribute("gpus"), align="right"),
    Column("$/GPU-H", _price_per_gpu, attribute("price_per_gpu_hour"), align="right"),
    Column("$/H", lambda it, _: figures.money(it.price_per_hour), attribute("price_per_hour"), 2, "right"),
    table.text_column("PROVIDER", "provider", 0, least=10, tone="text"),
    table.text_column("REGION", "region", 5, least=10),
    Column("TIER", _tier, attribute("tier"), priority=4, least=9),
    Column("STOCK", _stock, attribute("available"), priority=1, least=10, largest_first=True),
    Column("SOURCE", _source, lambda offer, _: table.age_key(offer.as_of), priority=3),
    table.number_column("CPUS", "cpus", 8, lambda cpus: figures.number(cpus, "muted")),
    table.number_column("RAM", "memory_gib", 9, _gibibytes),
]
EXPORT: Export[Offer] = Export(
    "offers",
    "provider gpu_model gpus region tier price_per_hour price_per_gpu_hour available source as_of "
    "gpu_memory_gib stock",
)
VIEW = View(
    columns=_COLUMNS,
    rows=lambda context: [Row(offer.id, offer) for offer in sorted(context.offers, key=_order)],
    empty="No prices.",
    provider_of=lambda offer: None,  # An offer has its own age, in SOURCE.
    export=EXPORT,
    metrics=_metrics,
    needs_offers=True,
)
