"""The joining machine's side: one ssh connection, which carries its heartbeats out and logins back in."""

import os
import random
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NoReturn

import msgspec

from gpufleet.providers.ssh.hosts import LOCALHOST
from gpufleet.providers.ssh.joined import MACHINE_NAME
from gpufleet.providers.ssh.joined.registry import MAX_HEARTBEAT_SECONDS, Heartbeat
from gpufleet.sdk import Deadline, ProviderError, TimedOut, UsageError
from gpufleet.sdk.ssh import is_host_name
from gpufleet.sdk.ssh.connection import (
    Connections,
    LoginDenied,
    Route,
    ScriptFailed,
    Unreachable,
    assignments,
    path_option,
)
from gpufleet.sdk.ssh.probe import HostInfo, probe
from gpufleet.sdk.text import explain

LONGEST_PAUSE_SECONDS = 30
DENIED_PAUSE_SECONDS = 300  # Failed logins get an address banned.
_STEP_SECONDS = 30
_REFUSED = 77  # the exit code of register.sh


class Tunnel:
    def __init__(
        self, bastion: str, name: str, port: int, every_seconds: float, say: Callable[[str], None]
    ) -> None:
        if not is_host_name(bastion):
            raise UsageError(
                f"{bastion!r} is not a host name",
                "Write HOST or USER@HOST; a port belongs in the SSH config.",
            )
        if not MACHINE_NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot name a machine",
                "Give --name up to 40 lower-case letters, digits and hyphens.",
            )
        if not 0 < port < 65_536:
            raise UsageError(
                f"--port {port} is not a port", "Give the one that this machine's sshd listens on."
            )
        if not 1 <= every_seconds <= MAX_HEARTBEAT_SECONDS:
            raise UsageError(f"--heartbeat takes 1 to {MAX_HEARTBEAT_SECONDS} seconds")
        self._bastion, self._name, self._port, self._every, self._say = (
            bastion,
            name,
            port,
            every_seconds,
            say,
        )
        self._has_joined = False
        self._failures = 0
        self._last_error = ""

    def keep_open(self, deadline: Deadline) -> NoReturn:
        """Until it has joined once, only a bastion that cannot be reached is tried again."""
        while True:
            try:
                self._connect(deadline)
            except ProviderError as error:
                if isinstance(error, ScriptFailed) and error.status == _REFUSED:
                    raise UsageError(error.cause) from error
                is_denied = isinstance(error, LoginDenied)
                if not self._has_joined and (is_denied or not isinstance(error, Unreachable | TimedOut)):
                    raise
                if self._last_error != (message := explain(error).removesuffix(".")):
                    self._say(f"{message}. Trying again.")
                self._last_error, self._failures = message, min(self._failures + 1, 10)
                pause = DENIED_PAUSE_SECONDS if is_denied else min(LONGEST_PAUSE_SECONDS, 2**self._failures)
                deadline.sleep(pause * random.uniform(0.5, 1), self._bastion)

    def _connect(self, deadline: Deadline) -> NoReturn:
        script = assignments(
            name=self._name,
            host_keys=self._host_keys(),
            token=secrets.token_hex(8),
            silence_seconds=round(4 * self._every + _STEP_SECONDS),
        )
        script += Path(__file__).with_name("register.sh").read_text(encoding="utf-8")
        # Not below TMPDIR, which may be too long for a socket's path.
        with (
            tempfile.TemporaryDirectory(prefix="gpufleet-join-", dir="/tmp") as folder,
            closing(Connections()) as ssh,
        ):
            control = path_option("ControlPath", Path(folder) / "control")
            route = Route(self._bastion, (control, "ControlMaster=yes", "ControlPersist=no"))
            with ssh.to(route).session(script, deadline) as session:
                self._forward(control, session.read_until("registered").strip())
                is_new = True
                while True:
                    began = time.monotonic()
                    heartbeat = Heartbeat(every_seconds=self._every, report=_look(ssh, deadline))
                    session.send(msgspec.json.encode(heartbeat) + b"\n")
                    session.read_until("heard")
                    if is_new:
                        self._say(f"{self._name} has joined {self._bastion}.")
                    is_new, self._has_joined, self._failures, self._last_error = False, True, 0, ""
                    deadline.sleep(max(0.0, began + self._every - time.monotonic()), self._bastion)

    def _host_keys(self) -> str:
        """From the sshd that logins will reach, which also shows that it runs."""
        lines = _run("ssh-keyscan", "-p", str(self._port), "--", "127.0.0.1").stdout.splitlines()
        keys = [line.partition(" ")[2] for line in lines if line and not line.startswith("#")]
        if not keys:
            fix = "Start one, which may listen on 127.0.0.1 alone, or name its port with --port."
            raise ProviderError(f"No sshd answers on port {self._port} of this machine", fix)
        return "\n".join(sorted(keys, key=lambda key: ("ed25519" not in key, key)))

    def _forward(self, control: str, path: str) -> None:
        """To a Unix socket, which no setting of the bastion's can open to the network."""
        way = f"{path}:127.0.0.1:{self._port}"
        done = _run("ssh", "-F", os.devnull, "-o", control, "-O", "forward", "-R", way, "bastion")
        if done.returncode:
            fix = (
                "Its sshd must allow remote forwarding: see AllowStreamLocalForwarding and DisableForwarding."
            )
            raise ProviderError(f"{self._bastion} refused to listen on {path}", fix)


def _look(ssh: Connections, deadline: Deadline) -> HostInfo:
    try:
        return probe(ssh.to(Route(LOCALHOST, local=True)), deadline)
    except ProviderError as error:
        return HostInfo(fault=explain(error))


def _run(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_STEP_SECONDS,
            check=False,
        )
    except OSError as error:
        raise ProviderError(f"Cannot run {argv[0]}: {error.strerror}", "Install OpenSSH's client.") from error
    except subprocess.TimeoutExpired as error:
        raise Unreachable(f"{argv[0]} did not finish in {_STEP_SECONDS} s") from error
