"""Lambda's records as the model's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpufleet.sdk import Node, NodeStatus, Offer, Volume, canonical_name
from gpufleet.sdk.cloud import as_rented
from gpufleet.sdk.http import Fields

LAUNCH_TAG = "gpufleet-launch-id"
OWNER_TAG = "owner"

_STATUSES: dict[str | None, NodeStatus] = {
    "booting": "starting",
    "active": "ready",
    "unhealthy": "down",
    "preempted": "down",
    "terminating": "terminating",
}


class InstanceType(NamedTuple):
    key: str | None
    gpus: int | None
    gpu_model: str | None
    gpu_memory_gib: float | None
    price_per_hour: float | None

    @classmethod
    def read(cls, record: Fields) -> "InstanceType":
        gpus, cents = record["specs"]["gpus"].gpu_count, record["price_cents_per_hour"].amount
        description = record["gpu_description"].text if gpus != 0 else None
        size = re.search(r"\b(\d{1,4}) ?GB", description or "")  # Only this text tells it.
        memory = float(size[1]) if size else None
        model = canonical_name(description, memory) if description else None
        return cls(record["name"].text, gpus, model, memory, cents / 100 if cents else None)


def to_node(provider: str, key: str, record: Fields) -> Node | None:
    raw_status, kind = record["status"].text, InstanceType.read(record["instance_type"])
    if raw_status == "terminated":
        return None
    status = _STATUSES.get(raw_status, "unknown")
    tags = {name: tag["value"].text or "" for tag in record["tags"].members if (name := tag["key"].text)}
    launch_id = tags.pop(LAUNCH_TAG, None)
    node = Node(
        provider=provider,
        key=key,
        name=record["name"].text or record["hostname"].text or key,
        status=status,
        raw_status=raw_status,
        reason=f"Lambda reports it {raw_status}" if status == "down" else None,
        cost_per_hour=kind.price_per_hour,
        instance_type=kind.key,
        region=record["region"]["name"].text,
        address=record["ip"].text,
        owner=tags.get(OWNER_TAG),
        labels=tags,
        created_at=record["first_healthy"].time,
        launch_id=launch_id,
        actions=frozenset() if status == "terminating" else frozenset({"terminate"}),
        handle=tuple(record["file_system_names"].texts),
    )
    return as_rented(node, kind.gpu_model, kind.gpus, kind.gpu_memory_gib)


def to_offers(provider: str, entry: Fields) -> Iterator[Offer]:
    """One per region that has the type, or one that is sold out."""
    kind, specs = InstanceType.read(entry["instance_type"]), entry["instance_type"]["specs"]
    if kind.key is None or kind.gpus is None:
        return
    regions = [region["name"].text for region in entry["regions_with_capacity_available"].members]
    for region in dict.fromkeys(regions or [None]):
        yield Offer(
            provider=provider,
            key=kind.key,
            gpu_model=kind.gpu_model,
            gpus=kind.gpus,
            region=region,
            price_per_hour=kind.price_per_hour,
            available=region is not None,
            gpu_memory_gib=kind.gpu_memory_gib,
            cpus=specs["vcpus"].amount,
            memory_gib=specs["memory_gib"].amount,
        )


def to_volume(provider: str, key: str, record: Fields) -> Volume:
    """A filesystem. The API gives no price."""
    size = record["bytes_used"].count
    return Volume(
        provider=provider,
        key=key,
        name=record["name"].text or key,
        attached=record["is_in_use"].flag,
        size_gb=None if size is None else size / 10**9,
        region=record["region"]["name"].text,
        created_at=record["created"].time,
    )
