"""What EC2 sells in a region, and for how much. All but spot prices is kept on disk for a day."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpufleet.providers.aws.api import Api, Operation, where
from gpufleet.sdk import Deadline, ProviderError, canonical_name, write_private_file
from gpufleet.sdk.http import Fields
from gpufleet.sdk.text import HOURS_PER_MONTH

VERSION = 1
LASTS_SECONDS = 24 * 3600
SPOT_LASTS_SECONDS = 50
RETRY_SECONDS = 50
MOST_TYPES = 100  # in one request
PRICES_REGION = "us-east-1"  # where the price list is served

_ACCELERATED = re.compile(r"(u-)?(p|g|gr|dl|trn|inf)[0-9]")
_SPELLINGS = {"RTX PRO Server 6000": "RTX PRO 6000 Server"}
_ON_DEMAND_LINUX = {
    "tenancy": "Shared",
    "operatingSystem": "Linux",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}
GPU_FAMILY, OTHER_FAMILY = "GPU instance", "Machine Learning ASIC Instances"

T = TypeVar("T")


class InstanceType(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    gpus: int | None = None
    gpu_model: str | None = None
    gpu_memory_gib: float | None = None
    share: float | None = None  # of one card, where it has no whole one
    cpus: float | None = None
    memory_gib: float | None = None
    is_arm: bool = False
    zones: tuple[str, ...] = ()


def is_accelerated(instance_type: str | None) -> bool:
    return bool(_ACCELERATED.match(instance_type or ""))


def family_of(instance_type: str) -> str:
    """In the price list."""
    return GPU_FAMILY if instance_type.startswith(("p", "g")) else OTHER_FAMILY


class Catalog:
    """Each method asks AWS if what it has is old, and gives the old if that fails."""

    def __init__(self, api: Api, folder: Path) -> None:
        self._api, self._folder = api, folder
        self._kept: dict[str, tuple[float, Any]] = {}
        self._failed: dict[str, tuple[float, ProviderError]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def types(self, region: str, deadline: Deadline) -> Mapping[str, InstanceType]:
        def fetch() -> dict[str, InstanceType]:
            sold = partial(
                self._api.records,
                Operation("DescribeInstanceTypeOfferings", region),
                "InstanceTypeOfferings",
                deadline,
            )
            names = sorted(
                {
                    name
                    for it in sold(LocationType="region")
                    if is_accelerated(name := it["InstanceType"].text or "")
                }
            )
            types: dict[str, InstanceType] = {}
            for some in (names[at : at + MOST_TYPES] for at in range(0, len(names), MOST_TYPES)):
                places = sold(LocationType="availability-zone", Filters=where(instance_type=some))
                operation = Operation("DescribeInstanceTypes", region)
                for record in self._api.records(operation, "InstanceTypes", deadline, InstanceTypes=some):
                    name = record["InstanceType"].text or ""
                    zones = {it["Location"].text or "" for it in places if it["InstanceType"].text == name}
                    types[name] = _instance_type(name, record, tuple(sorted(zones)))
            return types

        return self._remembered(f"{region}-types", dict[str, InstanceType], fetch, deadline)

    def known_type(self, region: str, name: str) -> InstanceType | None:
        """It makes no request."""
        types: Mapping[str, InstanceType] = self._kept.get(f"{region}-types", (0, {}))[1]
        return types.get(name)

    def prices(self, region: str, deadline: Deadline, family: str = GPU_FAMILY) -> Mapping[str, float]:
        """On demand and per hour, by instance type."""

        def fetch() -> dict[str, float]:
            terms = {**_ON_DEMAND_LINUX, "regionCode": region, "instanceFamily": family}
            return dict(self._products("instanceType", terms, deadline))

        return self._remembered(f"{region}-{family.split()[0].lower()}", dict[str, float], fetch, deadline)

    def disk_prices(self, region: str, deadline: Deadline) -> Mapping[str, float]:
        """Per GB and hour, by volume type."""

        def fetch() -> dict[str, float]:
            found = self._products(
                "volumeApiName", {"regionCode": region, "productFamily": "Storage"}, deadline
            )
            return {kind: price / HOURS_PER_MONTH for kind, price in found}

        return self._remembered(f"{region}-disks", dict[str, float], fetch, deadline)

    def spot_prices(self, region: str, deadline: Deadline) -> Mapping[str, Mapping[str, float]]:
        """By instance type and zone."""

        def fetch() -> dict[str, dict[str, float]]:
            if not (names := sorted(self.types(region, deadline))):
                return {}
            records = self._api.records(
                Operation("DescribeSpotPriceHistory", region),
                "SpotPriceHistory",
                deadline,
                InstanceTypes=names,
                ProductDescriptions=["Linux/UNIX"],
                StartTime=datetime.now(UTC),
            )
            prices: dict[str, dict[str, float]] = {}
            for record in sorted(records, key=lambda it: it["Timestamp"].text or ""):
                name, zone = record["InstanceType"].text, record["AvailabilityZone"].text
                if name and zone and (price := record["SpotPrice"].amount):
                    prices.setdefault(name, {})[zone] = price
            return prices

        return self._remembered(f"{region}-spot", None, fetch, deadline)

    def _products(self, by: str, terms: Mapping[str, str], deadline: Deadline) -> Iterator[tuple[str, float]]:
        filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in terms.items()]
        operation = Operation("GetProducts", PRICES_REGION, "pricing")
        for text in self._api.records(
            operation, "PriceList", deadline, ServiceCode="AmazonEC2", Filters=filters
        ):
            product = Fields.parse(text.text or "") or Fields()
            name, on_demand = product["product"]["attributes"][by].text, product["terms"]["OnDemand"].members
            for dimension in (it for term in on_demand for it in term["priceDimensions"].members):
                if name and (price := dimension["pricePerUnit"]["USD"].amount):
                    yield name, price

    def _remembered(
        self, name: str, stored_as: type[T] | None, fetch: Callable[[], T], deadline: Deadline
    ) -> T:
        lock, path = self._locks.setdefault(name, threading.Lock()), self._folder / f"{name}.json"
        while not lock.acquire(timeout=0.05):
            deadline.check("AWS's prices")
        try:
            if stored_as and name not in self._kept:
                with suppress(OSError, ValueError):
                    version, at, data = msgspec.json.decode(path.read_bytes(), type=tuple[int, float, Any])
                    self._kept |= {name: (at, msgspec.convert(data, stored_as))} if version == VERSION else {}
            at, now = self._kept.get(name, (0, None))[0], time.time()
            is_old = not 0 <= now - at < (LASTS_SECONDS if stored_as else SPOT_LASTS_SECONDS)
            if is_old and not (name in self._failed and 0 <= now - self._failed[name][0] < RETRY_SECONDS):
                try:
                    self._kept[name] = now, fetch()
                except ProviderError as error:
                    self._failed[name] = 0 if deadline.ended else now, error
                else:
                    with suppress(OSError):
                        if stored_as:
                            write_private_file(path, msgspec.json.encode([VERSION, *self._kept[name]]))
            if name not in self._kept:
                raise ProviderError(self._failed[name][1].cause, self._failed[name][1].fix)
            value: T = self._kept[name][1]
            return value
        finally:
            lock.release()


def _instance_type(name: str, record: Fields, zones: tuple[str, ...]) -> InstanceType:
    card, *_ = *record["GpuInfo"]["Gpus"].members, *record["NeuronInfo"]["NeuronDevices"].members, Fields()
    model, mib, count = card["Name"].text, card["MemoryInfo"]["SizeInMiB"].amount, card["Count"].gpu_count
    if model and name.startswith(("p3", "p4", "p5")):
        model += " SXM"
    ram = record["MemoryInfo"]["SizeInMiB"].amount
    return InstanceType(
        name=name,
        gpus=count,
        gpu_model=model and canonical_name(_SPELLINGS.get(model, model), mib and mib / 1024),
        gpu_memory_gib=mib and round(mib / 1024, 2),
        share=card["GpuPartitionSize"].amount if count == 0 else None,
        cpus=record["VCpuInfo"]["DefaultVCpus"].amount,
        memory_gib=ram and ram / 1024,
        is_arm="arm64" in record["ProcessorInfo"]["SupportedArchitectures"].texts,
        zones=zones,
    )
