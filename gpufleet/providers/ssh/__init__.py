"""The user's own machines, over SSH."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from gpufleet.providers.ssh.hosts import LOCALHOST, expand_ranges, resolve
from gpufleet.sdk import Plugin, ProviderError, Search, Settings, UsageError
from gpufleet.sdk.settings import check_rates


class HostSettings(Settings, frozen=True, kw_only=True):
    ssh_config: Path | None = None  # None: ~/.ssh/config
    rates: Mapping[str, float] = {}  # USD per GPU-hour, by model
    runtime: Literal["docker", "podman"] | None = None  # None: docker where it works, else podman
    share_logs: bool = False  # let every login on a host read the logs of the jobs that this user launches
    queue: bool = False  # a launch that does not fit waits on a host

    def __post_init__(self) -> None:
        check_rates(self.rates)


class SshSettings(HostSettings, frozen=True, kw_only=True):
    hosts: tuple[str, ...]  # names, ranges, and patterns over the SSH config

    def __post_init__(self) -> None:
        if not expand_ranges(self.hosts):
            raise UsageError("hosts is empty", 'List some, as in [gpu-01, "gpu-[02-08]"].')
        super().__post_init__()


def discover(search: Search[SshSettings]) -> Mapping[str, SshSettings]:
    has_cards = any(map(shutil.which, ("nvidia-smi", "amd-smi", "rocm-smi")))
    return {"local": SshSettings(hosts=(LOCALHOST,))} if has_cards else {}


def propose(search: Search[SshSettings]) -> Mapping[str, SshSettings]:
    """Only the user knows which hosts of the SSH config have GPUs, so none is connected to unasked."""
    try:
        return {"lab": SshSettings(hosts=tuple(resolve(["*"], None).names))}
    except ProviderError:  # It names no host.
        return {}


plugin = Plugin(
    provider="gpufleet.providers.ssh.provider:SshProvider",
    settings=SshSettings,
    has_labels=True,
    discover=discover,
    propose=propose,
    looks_for="nvidia-smi, amd-smi or rocm-smi on this machine's PATH",
)
