"""What a launch asks Vast for, and what the user is told of it. Nothing here makes a request."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpufleet.providers.vast import VastSettings
from gpufleet.providers.vast.label import Label
from gpufleet.sdk import Offer, Rejected, Secret, Task, login_name
from gpufleet.sdk.cloud import marked_name
from gpufleet.sdk.cloud.lease_timer import guest_script, timer_script

AWAIT_ONSTART = "for _ in $(seq 150); do [ -e /run/gpufleet/variables ] && break; sleep 0.2; done"


def instance_request(task: Task, offer: Offer, launch_id: str, settings: VastSettings) -> dict[str, Any]:
    offer = offer.with_disk(task.disk_gib)
    if offer.disk is None or offer.price_per_hour is None:
        raise Rejected(f"The offer {offer.key} has no price for its disk", "Search again.")
    if offer.disk.size_gb > (offer.disk.largest_gb or math.inf):
        raise Rejected(f"no such host has a disk of {offer.disk.size_gb:g} GB")
    request: dict[str, Any] = {
        "client_id": "me",
        "image": task.image or settings.default_image,
        "disk": float(offer.disk.size_gb),
        "label": str(Label(marked_name(task.name, launch_id), login_name())),
        "runtype": "ssh_direc ssh_proxy",  # sic
        "env": {},
        "onstart": "(starts the lease timer)",
        "cancel_unavail": True,  # Otherwise a taken offer leaves a stopped instance.
    }
    if offer.tier == "spot":
        bid = offer.price_per_hour - offer.disk.size_gb * offer.disk.price_per_gb_hour
        request["price"] = math.ceil(round(bid * 10_000, 1)) / 10_000
    if login := task.image and task.registry:
        password = login.password.reveal()
        if any(len(it.split()) != 1 for it in (login.username, password)):
            raise Rejected("Vast takes no registry login with spaces in it")
        request["image_login"] = Secret(f"-u {login.username} -p {password} {login.server or 'docker.io'}")
    return request


def onstart(url: str, launch_id: str) -> str:
    folder = Path(__file__).parent
    timer = timer_script(guest_script(folder / "guest.sh", url=url, launch=launch_id))
    return guest_script(folder / "onstart.sh", timer=timer)


def terms(offer: Offer, request: dict[str, Any], settings: VastSettings) -> Iterator[str]:
    host = "verified" if settings.verified_only or offer.stock == "verified" else "not verified"
    yield f"It runs on a third party's machine, which Vast has {host}. Its owner can read all on it."
    yield f"The price includes a {request['disk']:g} GB disk, which bills while stopped too, but no traffic."
    if "price" in request:
        yield "If it is outbid, its job ends and its disk keeps billing. Vast restarts it once the bid wins."


def warnings(task: Task) -> Iterator[str]:
    secrets = [*task.secrets, *["the registry's password"] * bool(task.image and task.registry)]
    if secrets:
        yield f"Secrets go to a third party's machine, whose owner can read them: {', '.join(secrets)}"
    if task.ports:
        yield "ports are not opened: reach them with `gpufleet forward`"
