"""What launching is like on every cloud."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from gpufleet.errors import FleetError, NoCapacity, Rejected, Uncertain
from gpufleet.model import Launched, Offer, Task
from gpufleet.sdk.http import Fields, Vendor
from gpufleet.text import counted

LONGEST_NAME = 60  # that all vendors are known to take

_MARKED_NAME = re.compile(r"(.*)-gf([0-9a-f]{12})", re.DOTALL)


def marked_name(name: str, launch_id: str) -> str:
    """A machine's name that carries its launch id."""
    mark = f"-gf{launch_id}"
    return name[: LONGEST_NAME - len(mark)] + mark


def split_name(name: str) -> tuple[str, str | None]:
    """The user's own name, and the launch id if the name carries one."""
    match = _MARKED_NAME.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def size_warnings(task: Task, offer: Offer) -> list[str]:
    if task.gpus >= offer.gpus:
        return []
    return [f"The task asks for {counted(task.gpus, 'GPU')}, but this machine has and bills {offer.gpus}"]


@contextmanager
def preparing() -> Iterator[None]:
    """Around the calls that come before the paid one: however they fail, no machine was created."""
    try:
        yield
    except FleetError as error:
        raise Rejected(error.cause, error.fix) from None


def launched(vendor: Vendor, machine_id: Fields, task: Task) -> Launched:
    if not machine_id.text:
        raise Uncertain(f"{vendor.name} accepted the launch but gave no id")
    return Launched(kind="node", key=machine_id.text, name=task.name)


def sold_out(vendor: Vendor, offer: Offer) -> NoCapacity:
    place = f" in {offer.region}" if offer.region else ""
    return NoCapacity(f"{vendor.name} has no {offer.gpus}x {offer.gpu_model or offer.key} left{place}")
