"""Machines that this one cannot reach, and that have come to it with `gpufleet join`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from gpufleet.providers.ssh import HostSettings
from gpufleet.sdk import ActionSpec, Plugin, Search

FOLDER_PREFIX = "gpufleet-machine-"
# Short, since it is part of a socket's path. With no dot, so that it cannot pass for a host elsewhere.
MACHINE_NAME = re.compile(r"(?!localhost$)[a-z0-9][a-z0-9-]{0,39}")


def shared_folder() -> Path:
    return Path(os.environ.get("GPUFLEET_HOST_FOLDER") or "/var/tmp")


def discover(search: Search[HostSettings]) -> Mapping[str, HostSettings]:
    return {"joined": HostSettings()} if any(shared_folder().glob(f"{FOLDER_PREFIX}*")) else {}


FORGET = ActionSpec(
    name="forget",
    help="remove a machine that has joined",
    run=lambda provider, call: provider.forget(call.target),
    rows="node",
    notes=lambda provider, node: [
        "Its jobs go on, unlisted, and its name is free for anyone.",
        "It comes back when `gpufleet join` next connects from it, so disable that too.",
    ],
)

plugin = Plugin(
    provider="gpufleet.providers.ssh.joined.provider:JoinedProvider",
    settings=HostSettings,
    has_labels=True,
    discover=discover,
    with_team=True,
    actions=[FORGET],
    looks_for="machines that have run `gpufleet join` to this one",
)
