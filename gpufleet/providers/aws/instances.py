"""EC2's instances as the model's nodes."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.providers.aws.catalog import InstanceType, is_accelerated
from gpufleet.sdk import Node, NodeStatus, Slice, Termination
from gpufleet.sdk.cloud import as_rented
from gpufleet.sdk.http import Fields

# The guest can read its tags only if no key has a slash or a space.
LAUNCH_TAG = "gpufleet-launch-id"
LEASE_TAG = "gpufleet-lease"
TIMER_TAG = "gpufleet-timer"  # the id of the instance whose timer was seen to work
OWNER_TAG = "owner"

GONE = ("shutting-down", "terminated")  # Neither bills, and neither can be undone.
_OWN_TAGS = (LAUNCH_TAG, LEASE_TAG, TIMER_TAG)
_STATUSES: dict[str | None, NodeStatus] = {
    "pending": "starting",
    "running": "ready",
    "stopping": "stopping",
    "stopped": "stopped",
    **dict.fromkeys(GONE, "terminating"),
}
_MANAGERS = {
    "aws:eks:cluster-name": "the EKS cluster {}",
    "eks:cluster-name": "the EKS cluster {}",
    "eks:nodegroup-name": "the EKS node group {}",
    "karpenter.sh/nodepool": "the Karpenter node pool {}",
    "parallelcluster:cluster-name": "the ParallelCluster {}",
    "aws:autoscaling:groupName": "the Auto Scaling group {}",
}
_INTERRUPTIONS = ("Server.SpotInstanceTermination", "Server.SpotInstanceShutdown")
_CAUSES: dict[str | None, str] = {
    "Client.InstanceInitiatedShutdown": "It was powered off from inside, by a user or by its lease timer",
    "Client.UserInitiatedShutdown": "It was terminated through EC2's API or console",
    "Server.InsufficientInstanceCapacity": "EC2 accepted the launch, and then had no capacity for it",
}


class Instance(NamedTuple):
    """A node's `handle`."""

    zone: str | None
    private_address: str | None
    has_public_address: bool
    kept_volumes: tuple[str, ...]  # ids of those that outlast it
    has_open_request: bool  # a spot request of someone else's, which may be persistent


def tags_of(record: Fields) -> dict[str, str]:
    return {key: tag["Value"].text or "" for tag in record["Tags"].members if (key := tag["Key"].text)}


def is_wanted(record: Fields) -> bool:
    """An account's other servers are none of gpufleet's business."""
    return is_accelerated(record["InstanceType"].text) or LAUNCH_TAG in tags_of(record)


def to_node(
    provider: str, region: str, record: Fields, kind: InstanceType | None, price: float | None
) -> Node:
    key, state, tags = record["InstanceId"].text or "", record["State"]["Name"].text, tags_of(record)
    status, lifecycle = _STATUSES.get(state, "unknown"), record["InstanceLifecycle"].text
    launch_id, note, timer = map(tags.get, _OWN_TAGS)
    if launch_id and not (record["ClientToken"].text or launch_id).startswith(launch_id):
        launch_id = None  # "Launch more like this" copies the tags.
    manager, options = _manager(record, tags), record["MetadataOptions"]
    reads_tags = (
        options["InstanceMetadataTags"].text == "enabled" and options["HttpEndpoint"].text != "disabled"
    )
    attached = (it["Attachment"] for it in record["NetworkInterfaces"].members)
    born = next((it["AttachTime"].time for it in attached if it["DeviceIndex"].count == 0), None)
    disks = (it["Ebs"] for it in record["BlockDeviceMappings"].members)
    is_off = status in ("stopping", "stopped", "terminating")
    node = Node(
        provider=provider,
        key=key,
        name=tags.get("Name") or key,
        status=status,
        raw_status=state,
        reason=f"part of {manager}"
        if manager
        else "a prepaid Capacity Block"
        if lifecycle == "capacity-block"
        else None,
        status_since=_changed_at(record) if is_off else record["LaunchTime"].time,
        cost_per_hour=price,
        cost_source=None if price is None else "list",
        instance_type=record["InstanceType"].text,
        region=region,
        spot=lifecycle == "spot",
        address=record["PublicIpAddress"].text or record["PrivateIpAddress"].text,
        owner=tags.get(OWNER_TAG) or tags.get("Owner") or tags.get("skypilot-user"),
        labels={name: value for name, value in tags.items() if name not in ("Name", *_OWN_TAGS)},
        created_at=born or record["LaunchTime"].time,
        created_at_estimated=born is None,  # LaunchTime is that of the latest start.
        carries_lease=not manager,
        lease_note=None if manager else note,
        lease_timer=timer == key and reads_tags and status == "ready" and not manager,
        interruption=_interruption(record) if is_off else None,
        managed_by=manager,
        launch_id=launch_id,
        actions=frozenset() if manager else _actions(status, spot=lifecycle == "spot"),
        handle=Instance(
            zone=record["Placement"]["AvailabilityZone"].text,
            private_address=record["PrivateIpAddress"].text,
            has_public_address=bool(record["PublicIpAddress"].text),
            kept_volumes=tuple(
                it["VolumeId"].text or "" for it in disks if it["DeleteOnTermination"].flag is False
            ),
            has_open_request=lifecycle == "spot" and not launch_id,
        ),
    )
    if kind is None:
        return as_rented(node, None, None if is_accelerated(node.instance_type) else 0)
    if kind.share:
        node = replace(node, slices=(Slice(name=f"{kind.share:g} of a card", total=1, used=int(not is_off)),))
    return as_rented(node, kind.gpu_model, kind.gpus, kind.gpu_memory_gib)


def to_termination(node: Node, record: Fields) -> Termination:
    reason = record["StateReason"]
    other = f"EC2 ended it: {reason['Message'].text}" if reason["Message"].text else "It is gone"
    cause = node.interruption or _CAUSES.get(reason["Code"].text, other)
    return Termination(node=node, cause=cause, interrupted=bool(node.interruption))


def _actions(status: NodeStatus, *, spot: bool) -> frozenset[str]:
    """A one-time spot instance cannot be stopped."""
    pauses = {"ready": ["stop"], "stopped": ["start"]}.get(status, []) if not spot else []
    return frozenset() if status == "terminating" else frozenset(["terminate", *pauses])


def _manager(record: Fields, tags: Mapping[str, str]) -> str | None:
    owners = [text.format(tags[tag]) for tag, text in _MANAGERS.items() if tag in tags]
    clusters = (
        key.removeprefix("kubernetes.io/cluster/") for key in tags if key.startswith("kubernetes.io/cluster/")
    )
    owners += [f"the Kubernetes cluster {name}" for name in clusters]
    if record["Operator"]["Managed"].flag:
        owners.append(record["Operator"]["Principal"].text or "an AWS service")
    return next(iter(owners), None)


def _interruption(record: Fields) -> str | None:
    if (code := record["StateReason"]["Code"].text) in _INTERRUPTIONS:
        return f"EC2 took this spot machine back, for lack of capacity or because its price rose ({code})"
    return None


def _changed_at(record: Fields) -> datetime | None:
    """From `User initiated (2026-12-31 10:02:03 GMT)`."""
    found = re.search(r"\(([0-9-]{10} [0-9:]{8}) (?:GMT|UTC)\)", record["StateTransitionReason"].text or "")
    return Fields(found and found[1]).time
