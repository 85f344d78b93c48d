"""Waiting for a rented machine to boot and accept an SSH login."""

import time
from collections.abc import Callable

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, ProviderError, TimedOut
from gpufleet.model import Launched, Node
from gpufleet.sdk.protocols import Progress
from gpufleet.sdk.ssh.connection import Connection, Unreachable
from gpufleet.sdk.ssh.failures import LoginDenied
from gpufleet.sdk.ssh.probe import PROBE_SECONDS
from gpufleet.units import brief_duration

BOOT_POLL_SECONDS = 3.0
KEY_ARRIVAL_SECONDS = 180  # sshd can be up before the cloud has installed the key.
_LISTINGS_TO_APPEAR = 20  # A new machine can be missing from the first few.
_LISTINGS_TO_VANISH = 2
_LISTING_ATTEMPTS = 20


def await_ssh(
    machine: Launched,
    fetch: Callable[[str, Deadline], Node | None],
    connect: Callable[[Node], Connection | None],
    progress: Progress,
    deadline: Deadline,
) -> Node:
    """`fetch` asks the vendor for a machine by key. `connect` returns None while the machine is not ready."""
    name, began, first_denial = machine.name, time.monotonic(), None
    failures, chances = 0, _LISTINGS_TO_APPEAR
    while not deadline.ended:
        try:
            node = fetch(machine.key, deadline)
            failures, chances = 0, _LISTINGS_TO_VANISH if node else chances - 1
        except FleetError:
            node, failures = None, failures + 1
            if deadline.cancelled or failures >= _LISTING_ATTEMPTS:
                raise
        if not chances:
            raise ProviderError(f"{name} vanished before it came up", "Launch it again.")
        if node and node.status in ("down", "stopping", "stopped", "terminating"):
            cause = f"{name} did not come up: it is {node.raw_status or node.status}"
            raise ProviderError(cause, "It may still bill: check, and tear it down.")
        connection, waited = connect(node) if node else None, brief_duration(time.monotonic() - began)
        progress(
            f"Waiting for SSH on {name} ({waited})"
            if connection
            else f"Waiting for {name} to boot ({waited})"
        )
        try:
            if node and connection:
                with deadline.within(PROBE_SECONDS) as step:
                    connection.run("true", step)
                    return node
        except LoginDenied:
            first_denial = first_denial or time.monotonic()
            if time.monotonic() - first_denial >= KEY_ARRIVAL_SECONDS:
                raise
        except (Unreachable, TimedOut):
            pass
        deadline.wait(BOOT_POLL_SECONDS)
    if deadline.cancelled:
        raise Cancelled
    raise TimedOut(f"{name} did not open SSH in time", "It bills: tear it down, or wait for it.")
