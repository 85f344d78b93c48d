"""Vast's instances and volumes as the model's records."""

import math
from datetime import UTC, datetime
from typing import NamedTuple

from gpufleet.providers.vast.api import disk_price
from gpufleet.providers.vast.label import Label
from gpufleet.sdk import Node, NodeStatus, Volume
from gpufleet.sdk.cloud import as_rented, split_name
from gpufleet.sdk.http import Fields
from gpufleet.sdk.ssh import is_host_name
from gpufleet.sdk.ssh.keys import Login

SECRET_FIELDS = ("extra_env", "onstart", "jupyter_token", "instance_api_key", "image_login")
LONGEST_REASON = 200
OUTBID = (
    "It was outbid, or its GPUs were rented on demand. Vast starts it again, without its job, if its bid wins"
)

_BOOTING = (None, "created", "loading", "rebooting")
_HALTED = ("stopped", "exited")
_BROKEN = ("exited", "frozen", "offline", "unknown")


class Instance(NamedTuple):
    """A node's `handle`."""

    login: Login | None
    running_price: float | None


def to_node(provider: str, key: str, record: Fields) -> Node:
    raw, intended = word(record["actual_status"]), word(record["intended_status"])
    label, is_bid = Label.parse(record["label"].text), bool(record["is_bid"].flag)
    name, launch_id = split_name(label.text)
    if label.timer not in (None, key):
        launch_id = None  # Its label was copied from another instance.
    outbid = (
        is_bid
        and intended != "stopped"
        and (raw == "stopped" or (raw == "exited" and _bids_too_little(record)))
    )
    status = "stopped" if outbid else _status(raw, intended)
    size, rate, login = record["disk_space"].amount, disk_price(record), _login(record)
    disk = None if size is None or rate is None else round(size * rate, 6)
    gpus, total = record["dph_base"].amount, record["dph_total"].amount
    node = Node(
        provider=provider,
        key=key,
        name=name or key,
        status=status,
        raw_status=raw or ("provisioning" if intended else None),
        reason="outbid" if outbid else _reason(record, status, raw),
        cost_per_hour=disk if status == "stopped" or raw in _HALTED else total,
        region=region_of(record),
        spot=is_bid,
        address=login.address if login else None,
        owner=label.owner,
        created_at=_time(record["start_date"]),
        stops_at=_time(record["end_date"]),
        carries_lease=True,
        lease_note=label.lease,
        lease_timer=label.timer == key and status == "ready",
        interruption=OUTBID if outbid else None,
        launch_id=launch_id,
        actions=frozenset(["terminate", "start" if status == "stopped" and not outbid else "stop"]),
        handle=Instance(login, round(gpus + disk, 6) if gpus and disk is not None else total),
    )
    return as_rented(node, word(record["gpu_name"]), record["num_gpus"].gpu_count, card_memory(record))


def to_volume(provider: str, key: str, record: Fields) -> Volume:
    size, rate = record["disk_space"].amount, disk_price(record)
    return Volume(
        provider=provider,
        key=key,
        name=word(record["label"]) or key,
        attached=bool(record["instances"].members) if record["instances"].is_list else None,
        size_gb=size,
        region=region_of(record),
        cost_per_hour=round(size * rate, 6) if size and rate is not None else None,
        created_at=_time(record["start_date"]),
    )


def word(field: Fields) -> str | None:
    return (field.text or "").strip() or None


def region_of(record: Fields) -> str | None:
    """`US` for `Texas, US`."""
    return (record["geolocation"].text or "").rpartition(",")[2].strip() or None


def card_memory(record: Fields) -> float | None:
    return round(megabytes / 1024, 1) or None if (megabytes := record["gpu_ram"].amount) else None


def _status(raw: str | None, intended: str | None) -> NodeStatus:
    if intended == "stopped" and raw in ("running", *_HALTED, *_BOOTING):
        return "stopping" if raw == "running" else "stopped"
    if raw == "stopped":
        return "starting" if intended == "running" else "stopped"
    if raw in _BOOTING:
        return "starting" if raw or intended else "unknown"
    return "ready" if raw == "running" else "down" if raw in _BROKEN else "unknown"


def _reason(record: Fields, status: NodeStatus, raw: str | None) -> str | None:
    if status == "starting" and raw == "stopped":
        return "it waits for its GPUs to be free"
    if status == "stopped" and record["is_bid"].flag and _bids_too_little(record):
        return "its bid is under the lowest that wins"
    said = (word(record["status_msg"]) or "")[:LONGEST_REASON] or None
    return (said or f"Vast reports it {raw}") if status == "down" else said if status == "starting" else None


def _bids_too_little(record: Fields) -> bool:
    return (record["min_bid"].amount or 0) > (record["dph_base"].amount or math.inf)


def _login(record: Fields) -> Login | None:
    direct = next(iter(record["ports"]["22/tcp"].members), Fields())["HostPort"].count
    proxied, behind_jupyter = record["ssh_port"].count, "jupyter" in (record["image_runtype"].text or "")
    ways = (
        (word(record["public_ipaddr"]), direct),
        (word(record["ssh_host"]), proxied and proxied + behind_jupyter),
    )
    return next(
        (
            Login(host, "root", port)
            for host, port in ways
            if host and is_host_name(host) and port and port < 65536
        ),
        None,
    )


def _time(field: Fields) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if (seconds := field.amount) and seconds < 2**33 else None
