"""Searching Vast's offers. Searches have a daily quota, so their results are kept for a while."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, time, timedelta

from gpufleet.providers.vast import VastSettings
from gpufleet.providers.vast.api import VAST, disk_price
from gpufleet.providers.vast.instances import card_memory, region_of, word
from gpufleet.sdk import Deadline, Disk, Offer, ProviderError, RateLimited, canonical_name
from gpufleet.sdk.http import Api, ApiError, Fields, Priority, read_each

OVERVIEW_LASTS = timedelta(minutes=15)
QUOTE_LASTS = timedelta(seconds=50)  # for one size
ATTEMPTS = 3
MOST_FOUND, MOST_PAGES = 3000, 4
MOST_ALIKE = 3  # that a quote keeps of one model, tier and country
SHORTEST_CONTRACT_SECONDS = 24 * 3600

_TYPES = {"on-demand": "on-demand", "spot": "bid"}


class _SearchApi(Api):
    def fingerprint(self) -> str:
        """A budget of its own, so that a limit on searches never holds a teardown back."""
        return f"{super().fingerprint()}-search"


class Market:
    def __init__(self, provider: str, settings: VastSettings) -> None:
        self._provider, self._settings, self._api = provider, settings, _SearchApi(VAST, settings)
        self._lock = threading.Lock()
        self._found: dict[int | None, tuple[datetime, list[Offer]]] = {}  # by size
        self._closed_until = datetime.min.replace(tzinfo=UTC)

    def offers(self, gpus: int | None, deadline: Deadline) -> list[Offer]:
        """For one size, or else the cheapest of each kind."""
        now, known = datetime.now(UTC), self._found.get(gpus)
        if known and abs(now - known[0]) < (QUOTE_LASTS if gpus else OVERVIEW_LASTS):
            return known[1]
        found = [offer for tier in _TYPES for offer in self._search(tier, gpus, now, deadline)]
        with self._lock:
            self._found[gpus] = now, list(_cheapest(found, is_quote=bool(gpus)))
            return self._found[gpus][1]

    def forget(self, key: str) -> None:
        """It has been rented, by this user or another."""
        with self._lock:
            self._found = {
                size: (at, [it for it in some if it.key != key]) for size, (at, some) in self._found.items()
            }

    def close(self) -> None:
        self._api.close()

    def _search(self, tier: str, gpus: int | None, now: datetime, deadline: Deadline) -> list[Offer]:
        query = {
            **({"verified": {"eq": True}} if self._settings.verified_only else {}),
            "external": {"eq": False},
            "rentable": {"eq": True},
            "rented": {"eq": False},
            "num_gpus": {"gte": gpus or 1},
            "disk_space": {"gte": self._settings.disk_gb},
            "cuda_max_good": {"gte": float(self._settings.min_cuda_version)},
            "duration": {"gte": SHORTEST_CONTRACT_SECONDS},
            "order": [["dph_total", "asc"]],
            "type": _TYPES[tier],
            "limit": MOST_FOUND,
            "allocated_storage": self._settings.disk_gb,
        }
        records = page = self._page(query, now, gpus, deadline)
        for _ in range(MOST_PAGES - 1):
            if len(page) >= MOST_FOUND:  # The dearest machines would be left out.
                page = self._page(
                    query | {"dph_total": {"gte": page[-1]["dph_total"].amount}}, now, gpus, deadline
                )
                records = records + page
        return read_each(records, lambda key, record: self._offer(key, record, tier, now))

    def _page(self, query: object, now: datetime, gpus: int | None, deadline: Deadline) -> list[Fields]:
        over_quota = ProviderError(
            "Vast's daily quota of searches is used up", "It is renewed at midnight UTC."
        )
        if now < self._closed_until:
            raise over_quota
        priority = Priority.USER if gpus else Priority.LISTING
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                reply = self._api.search("/api/v0/bundles/", deadline, query, priority)
                break
            except ApiError as error:
                if "search_quota_exceeded" in f"{error.code} {error.message}":
                    self._closed_until = datetime.combine(now.date() + timedelta(days=1), time(), UTC)
                    raise over_quota from None
                if not (attempts_left and isinstance(error, RateLimited)):  # The limiter holds the next back.
                    raise
        if not reply["offers"].is_list:
            raise self._api.unreadable("no offers")
        return reply["offers"].members

    def _offer(self, key: str, record: Fields, tier: str, now: datetime) -> Offer | None:
        """Without a whole price, an offer can be neither ranked nor bid for."""
        gpus, name, rate = record["num_gpus"].gpu_count, word(record["gpu_name"]), disk_price(record)
        price = record["min_bid" if tier == "spot" else "dph_total"].amount
        if not (gpus and name and price) or rate is None:
            return None
        own_cpus, all_cpus, ram = (
            record[it].amount for it in ("cpu_cores_effective", "cpu_cores", "cpu_ram")
        )
        return Offer(
            provider=self._provider,
            key=key,
            gpu_model=canonical_name(name, card_memory(record)),
            gpus=gpus,
            region=region_of(record),
            tier=tier,
            pool=tier,
            price_per_hour=round(price + rate * self._settings.disk_gb * (tier == "spot"), 6),
            available=True,
            stock=None if self._settings.verified_only else word(record["verification"]) or "unverified",
            gpu_memory_gib=card_memory(record),
            cpus=own_cpus,
            memory_gib=round(ram * own_cpus / all_cpus / 1024, 1) if ram and own_cpus and all_cpus else None,
            disk=Disk(
                size_gb=self._settings.disk_gb, price_per_gb_hour=rate, largest_gb=record["disk_space"].amount
            ),
            as_of=now,
        )


def _cheapest(offers: Iterable[Offer], *, is_quote: bool) -> Iterator[Offer]:
    """A quote also keeps each offer that has more CPUs, memory or disk than all the cheaper ones."""
    kept: Counter[object] = Counter()
    most: dict[object, tuple[float, ...]] = {}
    for offer in sorted(offers, key=lambda it: it.price_per_hour or 0):
        kind = offer.gpu_model, offer.gpus, offer.tier, offer.region if is_quote else None
        sizes = offer.cpus or 0, offer.memory_gib or 0, (offer.disk and offer.disk.largest_gb) or 0
        before, most[kind] = most.get(kind), tuple(map(max, sizes, most.get(kind, sizes)))
        if (kept[kind] < MOST_ALIKE or before != most[kind]) if is_quote else not kept[kind]:
            kept[kind] += 1
            yield offer
