"""Logging in to a rented machine: where, as whom, and with which of the user's SSH keys."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpufleet.deadline import Deadline
from gpufleet.documents import read_text
from gpufleet.errors import Rejected, UsageError
from gpufleet.sdk.ssh.connection import path_option
from gpufleet.storage import make_private_folder

__all__ = ["Keys", "Login", "same_key"]

_USUAL_NAMES = ("id_ed25519", "id_ecdsa", "id_rsa")
_TOOL_SECONDS = 20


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


def same_key(one: str | None, other: str | None) -> bool:
    """Whether two public keys are equal, whatever their comments."""
    words = (one or "").split()[:2]
    return len(words) == 2 and words == (other or "").split()[:2]


@dataclass(frozen=True)
class Keys:
    """The user's SSH keys, and one that gpufleet creates in `state` if none of them works."""

    configured: Path | None  # the setting ssh_key: a private key, or its .pub
    state: Path

    def existing(self) -> list[Path]:
        """Private keys to offer to a machine, best first."""
        if self.configured:
            private = self.configured.with_name(self.configured.name.removesuffix(".pub"))
            # A key that lives only in an agent is named by its public half.
            return [path for path in (private, self.configured) if os.path.isfile(path)][:1]  # noqa: PTH113
        usual = [Path.home() / ".ssh" / name for name in _USUAL_NAMES]
        return [path for path in (*usual, self._own) if os.access(path, os.R_OK)]

    def check(self) -> None:
        if self.configured and not self.existing():
            raise Rejected(f"ssh_key: there is no file {self.configured}", "Correct or remove that setting.")

    def usable(self, deadline: Deadline) -> tuple[Path, str] | None:
        """The best key that works without a prompt, and its public half. Raises if `ssh_key` does not."""
        self.check()
        for path in self.existing():
            if public := _usable_public_key(path, deadline):
                return path, public
        if self.configured:
            raise _unusable(self.configured)
        return None

    def public_key(self, deadline: Deadline) -> str:
        """The public half of the usable key. Creates a key if there is none."""
        if found := self.usable(deadline):
            return found[1]
        self._create(deadline)
        if public := _usable_public_key(self._own, deadline):
            return public
        raise _unusable(self._own)

    @property
    def _own(self) -> Path:
        return self.state / "id_ed25519"

    def _create(self, deadline: Deadline) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=make_private_folder(self.state)) as folder:
                draft = Path(folder) / "key"
                _output(
                    ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "gpufleet", "-f", draft], deadline
                )
                os.link(draft, self._own)  # Unlike a rename, it never replaces a key that is in use.
        except FileExistsError:
            pass
        except OSError as error:
            raise Rejected(
                f"Cannot create an SSH key in {self.state}: {error.strerror}", "Set ssh_key."
            ) from error


def _unusable(path: Path) -> Rejected:
    return Rejected(
        f"The SSH key {path} cannot be used without a prompt, so gpufleet could not log in to a machine",
        "Load it with ssh-add, and check that it is a private key which only you can read.",
    )


def _usable_public_key(path: Path, deadline: Deadline) -> str | None:
    if derived := _output(["ssh-keygen", "-y", "-P", "", "-f", path], deadline):
        return derived
    try:
        public = read_text(path.with_name(f"{path.name.removesuffix('.pub')}.pub"), "public key").strip()
    except UsageError:
        return None
    in_agent = _output(["ssh-add", "-L"], deadline).splitlines()
    return public if any(same_key(public, key) for key in in_agent) else None


def _output(argv: list[str | Path], deadline: Deadline) -> str:
    """What an OpenSSH tool prints, or nothing if it fails."""
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            timeout=deadline.remaining(_TOOL_SECONDS),
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Rejected(f"Cannot run {argv[0]}: {error}", "Check that OpenSSH is installed.") from error
    return done.stdout.decode(errors="replace").strip() if done.returncode == 0 else ""
