"""Fluidstack's records as the model's."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from gpufleet.sdk import Action, Node, NodeStatus, Offer, Volume, canonical_name
from gpufleet.sdk.cloud import as_rented, split_name
from gpufleet.sdk.http import Fields, read_each
from gpufleet.sdk.ssh.keys import Login

_STATUSES: dict[str | None, NodeStatus] = {
    "pending": "starting",
    "provisioning": "starting",
    "starting": "starting",
    "running": "ready",
    "stopping": "stopping",
    "stopped": "stopped",
    "failed": "down",
}
_FURTHER_ACTIONS: dict[NodeStatus, set[Action]] = {"ready": {"stop"}, "stopped": {"start"}}


class Instance(NamedTuple):
    """A node's handle."""

    login: Login | None
    volumes: list[Volume]


def to_node(provider: str, key: str, record: Fields) -> Node | None:
    raw_status, configuration = record["status"].text, record["configuration"]
    if raw_status == "terminated":
        return None
    status = _STATUSES.get(raw_status, "unknown")
    name, launch_id = split_name(record["name"].text or key)
    gpus, gpu_type = configuration["gpu_count"].gpu_count, configuration["gpu_model"]["name"].text
    memory = configuration["gpu_model"]["memory_size_gb"].amount or _memory_in_name(gpu_type)
    per_gpu, address = record["current_gpu_hr_cost"], record["ip_address"].text
    is_free = per_gpu.number == 0 and gpus and status in ("stopped", "down")
    user, port = record["username"].text or Login.user, record["ssh_port"].count or Login.port
    node = Node(
        provider=provider,
        key=key,
        name=name,
        status=status,
        raw_status=raw_status,
        reason="Fluidstack reports it failed" if status == "down" else None,
        cost_per_hour=0.0
        if is_free
        else round(per_gpu.amount * gpus, 6)
        if per_gpu.amount and gpus
        else None,
        instance_type=gpu_type,
        region=configuration["region"].text,
        address=address,
        owner=record["user_email"].text,
        created_at=record["created_at"].time,
        launch_id=launch_id,
        actions=frozenset({"terminate", *_FURTHER_ACTIONS.get(status, ())}),
        handle=Instance(Login(address, user, port) if address else None, _volumes(provider, record)),
    )
    return as_rented(node, gpu_type, gpus, memory)


def to_offers(provider: str, record: Fields) -> Iterator[Offer]:
    """One per size and region. There is no stock figure: what is listed in a region is taken to be there."""
    key, price = record["gpu_type"].text, record["price_per_gpu_hr"].amount
    if key is None:
        return
    sizes = dict.fromkeys(filter(None, (size.gpu_count for size in record["gpu_counts"].members)))
    regions: list[str | None] = [*dict.fromkeys(record["regions"].texts)]
    for gpus, region in product(sizes, regions or [None]):
        yield Offer(
            provider=provider,
            key=key,
            gpu_model=canonical_name(key, _memory_in_name(key)),
            gpus=gpus,
            region=region,
            price_per_hour=round(price * gpus, 6) if price else None,
            available=region is not None,
            gpu_memory_gib=_memory_in_name(key),
        )


def _memory_in_name(gpu_type: str | None) -> float | None:
    match = re.search(r"_(\d{1,4})GB$", gpu_type or "")
    return float(match[1]) if match else None


def _volumes(provider: str, instance: Fields) -> list[Volume]:
    def to_volume(key: str, record: Fields) -> Volume:
        size, price = record["size_gb"].amount, record["cost_gb_hr"].amount
        return Volume(
            provider=provider,
            key=key,
            name=record["name"].text or key,
            attached=True,
            size_gb=size,
            region=instance["configuration"]["region"].text,
            cost_per_hour=size * price if size and price else None,
            created_at=record["created_at"].time,
        )

    return read_each(instance["volumes"].members, to_volume)
