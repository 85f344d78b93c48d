"""What the simulated clouds rent out. The prices are made up."""

from typing import NamedTuple

from gpufleet.providers.demo.world import CPUS_PER_GPU, MEMORY_GIB_PER_GPU, memory_gib, moment
from gpufleet.sdk import Offer

RESTOCK_SECONDS = 90


class Product(NamedTuple):
    model: str
    sizes: tuple[int, ...]
    price_per_gpu_hour: float
    region: str
    stock: str = "high"  # "low", "none", or "sporadic": sold out for a while, then back
    tier: str = "on-demand"

    def in_stock(self, now: float) -> bool:
        if self.stock == "sporadic":
            return now // RESTOCK_SECONDS % 2 == 1
        return self.stock != "none"


PRODUCTS = {
    "cirrus": (
        Product("B200", (8,), 5.2, "us-east", "sporadic"),
        Product("H200", (8,), 3.9, "us-west", "low"),
        Product("H100-SXM", (1, 2, 4, 8), 3.4, "us-east"),
        Product("H100-PCIe", (1,), 2.6, "us-west"),
        Product("A100-80GB-SXM", (4, 8), 1.7, "us-east"),
        Product("A10", (1,), 0.7, "us-west"),
    ),
    "podbay": (
        Product("H200", (1, 2, 4), 3.75, "eu-north"),
        Product("H100-SXM", (1, 2, 4, 8), 2.85, "eu-north", "low"),
        Product("H100-SXM", (8,), 2.35, "us-central", "none", "community"),
        Product("MI300X", (8,), 2.45, "us-central", "none"),
        Product("A100-80GB-SXM", (1, 2), 1.45, "eu-north"),
        Product("L40S", (1, 2, 4), 0.95, "eu-north"),
        Product("RTX-4090", (1, 2), 0.6, "eu-north"),
        Product("RTX-4090", (1,), 0.35, "us-central", "low", "community"),
        Product("L4", (1,), 0.45, "eu-north"),
    ),
}


def list_offers(provider: str, site: str, now: float) -> list[Offer]:
    return [_offer(provider, product, gpus, now) for product in PRODUCTS[site] for gpus in product.sizes]


def _offer(provider: str, product: Product, gpus: int, now: float) -> Offer:
    available = product.in_stock(now)
    return Offer(
        provider=provider,
        key=f"{gpus}x-{product.model.lower()}",
        gpu_model=product.model,
        gpus=gpus,
        region=product.region,
        tier=product.tier,
        price_per_hour=round(product.price_per_gpu_hour * gpus, 2),
        available=available,
        stock=("high" if product.stock == "high" else "low") if available else None,
        gpu_memory_gib=memory_gib(product.model),
        cpus=2 * CPUS_PER_GPU * gpus,
        memory_gib=2 * MEMORY_GIB_PER_GPU * gpus,
        as_of=moment(now),
    )
