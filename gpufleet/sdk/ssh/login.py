"""Logging in to a rented machine, whose host key nobody has seen before."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpufleet.sdk.ssh.connection import path_option


@dataclass(frozen=True)
class Login:
    address: str
    user: str = "ubuntu"
    port: int = 22

    def options(self, keys: Iterable[Path], known_hosts: Path, alias: str) -> tuple[str, ...]:
        """For a `Route`. The host key is trusted on first use, and kept in `known_hosts` under `alias`."""
        return (
            f"User={self.user}",
            f"Port={self.port}",
            *(path_option("IdentityFile", key) for key in keys),
            f"HostKeyAlias={alias}",
            path_option("UserKnownHostsFile", known_hosts),
            "StrictHostKeyChecking=accept-new",
        )
