"""Waiting for a rented machine to boot and accept an SSH login."""

import time
from collections.abc import Callable, Iterator

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, ProviderError, TimedOut
from gpufleet.model import Node
from gpufleet.sdk.protocols import Progress
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.ssh.failures import LoginDenied, Unreachable
from gpufleet.sdk.ssh.probe import PROBE_SECONDS
from gpufleet.units import brief_duration

BOOT_POLL_SECONDS = 3.0
KEY_ARRIVAL_SECONDS = 180  # sshd can be up before the cloud has installed the key.
_LISTINGS_TO_APPEAR = 20  # A new machine can be missing from the first few.
_LISTINGS_TO_VANISH = 2
_LISTING_ATTEMPTS = 20

Fetch = Callable[[Deadline], Node | None]  # asks the vendor for the machine


def await_ssh(
    name: str,
    fetch: Fetch,
    connect: Callable[[Node], Connection | None],
    progress: Progress,
    deadline: Deadline,
) -> tuple[Node, Connection]:
    """`connect` returns None while the machine has no address or is not ready."""
    began = time.monotonic()
    first_denial = None
    for node in _watch_boot(name, fetch, deadline):
        waited = brief_duration(time.monotonic() - began)
        connection = connect(node) if node else None
        if node is None or connection is None:
            progress(f"Waiting for {name} to boot ({waited})")
            continue
        progress(f"Waiting for SSH on {name} ({waited})")
        try:
            with deadline.within(PROBE_SECONDS) as step:
                connection.run("true", step)
                return node, connection
        except LoginDenied:
            first_denial = first_denial or time.monotonic()
            if time.monotonic() - first_denial >= KEY_ARRIVAL_SECONDS:
                raise
        except (Unreachable, TimedOut):
            pass
    raise TimedOut(f"{name} did not open SSH in time", "It bills: tear it down, or wait for it.")


def _watch_boot(name: str, fetch: Fetch, deadline: Deadline) -> Iterator[Node | None]:
    """The machine every few seconds while it may still come up; None while it cannot be seen."""
    failures, chances = 0, _LISTINGS_TO_APPEAR
    while not deadline.ended:
        try:
            node = fetch(deadline)
        except FleetError:
            failures += 1
            if deadline.cancelled or failures >= _LISTING_ATTEMPTS:
                raise
            yield None
        else:
            failures = 0
            chances = chances - 1 if node is None else _LISTINGS_TO_VANISH
            if not chances:
                raise ProviderError(f"{name} vanished before it came up", "Launch it again.")
            if node and node.status in ("down", "stopping", "stopped", "terminating"):
                raise ProviderError(
                    f"{name} did not come up: it is {node.raw_status or node.status}",
                    "It may still bill: check, and tear it down.",
                )
            yield node
        deadline.wait(BOOT_POLL_SECONDS)
    if deadline.cancelled:
        raise Cancelled
