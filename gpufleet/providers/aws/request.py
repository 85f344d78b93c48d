"""What a launch asks EC2 for, and what the user is told of it. Nothing here makes a request."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpufleet.providers.aws import EVERYWHERE, AwsSettings
from gpufleet.providers.aws.instances import LAUNCH_TAG, LEASE_TAG, OWNER_TAG
from gpufleet.sdk import Offer, Task, login_name
from gpufleet.sdk.cloud.lease_timer import guest_script, timer_script

LONGEST_TAG_VALUE = 256
MOST_LABELS = 40  # of EC2's 50 tags

_TAG_KEY = re.compile(r"(?!aws:|gpufleet-|Name$|_index$|\.\.?$)[\w+=.,:@-]{1,128}", re.ASCII)
_OWNERSHIP = re.compile(r"(eks|parallelcluster):")  # With such a tag it could not be torn down from here.


def instance_request(task: Task, offer: Offer, launch_id: str, settings: AwsSettings) -> dict[str, Any]:
    """Without what is looked up in the region: the image, the key and the network."""
    tags = {**_labels(task), "Name": task.name[:LONGEST_TAG_VALUE], LAUNCH_TAG: launch_id}
    disk = {
        "VolumeSize": disk_size(task, settings),
        "VolumeType": "gp3",
        "Encrypted": True,
        "DeleteOnTermination": True,
    }
    request: dict[str, Any] = {
        "InstanceType": offer.key,
        "MinCount": 1,
        "MaxCount": 1,
        "ImageId": settings.image or "(the latest Deep Learning Base image)",
        "KeyName": settings.key_name or "(your SSH key)",
        "BlockDeviceMappings": [{"DeviceName": "(the image's root device)", "Ebs": disk}],
        "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
        "TagSpecifications": [
            {"ResourceType": kind, "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}
            for kind in ("instance", "volume")
        ],
    }
    if settings.instance_profile:
        field = "Arn" if settings.instance_profile.startswith("arn:") else "Name"
        request["IamInstanceProfile"] = {field: settings.instance_profile}
    if offer.tier == "spot":  # A persistent request would rent another machine by itself.
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": spot}
    if task.lease_seconds:
        request["InstanceInitiatedShutdownBehavior"] = "terminate"
        request["MetadataOptions"]["InstanceMetadataTags"] = "enabled"
        request["UserData"] = "(installs the lease timer)"
    return request


def add_lease(request: dict[str, Any], note: str | None, launch_id: str) -> None:
    if note:
        request["TagSpecifications"][0]["Tags"].append({"Key": LEASE_TAG, "Value": note})
    if "UserData" in request:
        folder = Path(__file__).parent
        timer = timer_script(guest_script(folder / "guest.sh", own_launch=launch_id))
        request["UserData"] = f"#!/bin/sh\n{guest_script(folder / 'user_data.sh', timer=timer)}"


def disk_size(task: Task, settings: AwsSettings) -> int:
    return math.ceil(task.disk_gib or settings.disk_gb)


def terms(task: Task, offer: Offer, settings: AwsSettings) -> Iterator[str]:
    if settings.security_group:
        opened = f"the security group {', '.join(settings.security_group)} decides what is open"
    else:
        everyone = "the whole internet" if settings.public_ip else "all who can reach it"
        sources = everyone if EVERYWHERE in settings.ssh_from else ", ".join(settings.ssh_from)
        opened = f"port {settings.ssh_port} (SSH) is opened to {sources}"
    yield f"It gets {'a' if settings.public_ip else 'no'} public address, and {opened}."
    yield f"Its {disk_size(task, settings)} GB disk and its traffic are billed beside this price."
    if offer.tier == "spot":
        yield "Its price can rise: up to --max-price if you gave one, or else up to the on-demand price."
    if task.lease_seconds or offer.tier == "spot":
        yield "`poweroff` or `shutdown` inside it destroys it, with its disk."


def warnings(task: Task, offer: Offer) -> Iterator[str]:
    if task.ports:
        yield "ports are not opened: use `gpufleet forward`, or name a security_group that has them"
    if offer.price_per_hour is None:
        yield "AWS's price list cannot be read, so the price is unknown. `gpufleet doctor` says why"
    for key in sorted(task.labels.keys() - _labels(task).keys()):
        yield f"The label {key} is not put on the machine: its tags cannot hold it"


def _labels(task: Task) -> dict[str, str]:
    owner = {OWNER_TAG: login} if (login := login_name()) else {}
    fitting = [
        (key, value)
        for key, value in {**owner, **task.labels}.items()
        if _TAG_KEY.fullmatch(key) and not _OWNERSHIP.match(key) and len(value) <= LONGEST_TAG_VALUE
    ]
    return dict(fitting[:MOST_LABELS])
