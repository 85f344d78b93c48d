"""Running scripts on a machine through the system's `ssh`, so that the user's SSH config applies."""

import hashlib
import os
import pwd
import random
import shutil
import string
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from socket import socket

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError
from gpufleet.scratch import Scratch
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.ssh import is_host_name
from gpufleet.sdk.ssh.failures import LoginDenied, ScriptFailed, Throttled, Unreachable, connection_failure
from gpufleet.sdk.ssh.session import NEVER_PROMPT, Session, assignments, split_sections

__all__ = [
    "Connection",
    "Connections",
    "LoginDenied",
    "Route",
    "ScriptFailed",
    "Unreachable",
    "assignments",
    "for_any_shell",
    "path_option",
    "split_sections",
]

CONNECT_SECONDS = 10
KEEP_IDLE_SECONDS = 45  # Longer than the poll interval. A connection outlives a killed gpufleet by this long.
_THROTTLED_RETRIES = 4
_LONGEST_SOCKET_FOLDER = 50  # A socket's path holds 104 bytes, and ssh adds 17 to ours.
_MOST_ERROR_BYTES = 16_384
_PLAIN_BYTES = frozenset(f"{string.ascii_letters}{string.digits} /._=".encode())
_ONE_PATH = ("IdentityFile", "CertificateFile")
_WAY_TO_A_HOST = (
    "HostName",
    "Port",
    "User",
    *_ONE_PATH,
    "IdentitiesOnly",
    "HostKeyAlias",
    "UserKnownHostsFile",
    "ProxyJump",
    "ProxyCommand",
)
_SCRIPT_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "LogLevel=ERROR",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
)


def path_option(name: str, path: Path) -> str:
    quoted = str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'{name}="{quoted}"'


@dataclass(frozen=True)
class Route:
    """The destination and options of an ssh command."""

    host: str
    options: tuple[str, ...] = ()  # as for `ssh -o`
    config: Path | None = None  # in place of the user's SSH config
    local: bool = False  # this machine, without ssh
    forget_key: str = "remove its old key with `ssh-keygen -R`"  # the fix for a changed host key


class Connections:
    """One provider's connections, which are kept open between calls until `close`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sessions: set[Session] = set()
        self._sockets: list[Scratch] = []  # their folder, once one is needed
        self._release = weakref.finalize(self, _release, self._sessions, self._sockets)

    def to(self, route: Route) -> "Connection":
        return Connection(self, route)

    def close(self) -> None:
        with self._lock:
            self._release()

    @contextmanager
    def open(self, route: Route, deadline: Deadline, *, shared: bool) -> Iterator[Session]:
        try:
            with self._lock:
                if not self._release.alive:
                    raise Cancelled
                argv = ["sh"] if route.local else self._script_argv(route, shared)
            session = Session(argv, route.host, route.forget_key, deadline)
        except OSError as error:
            raise ProviderError(f"Cannot run ssh: {error}", "Install OpenSSH, and check $TMPDIR.") from error
        self._sessions.add(session)
        try:
            if not self._release.alive:
                raise Cancelled
            with deadline.on_cancel(session.kill):
                yield session
        finally:
            session.close()
            self._sessions.discard(session)

    def argv(self, route: Route, mode: str) -> list[str]:
        """For an ssh on the caller's own streams. It uses a kept connection, but becomes none."""
        with self._lock:
            sharing = path_option("ControlPath", self._socket_of(route))
        return _ssh_argv(route, mode, (*_SCRIPT_OPTIONS, "ControlMaster=no", sharing))

    def _script_argv(self, route: Route, shared: bool) -> list[str]:
        sharing = ["ControlPath=none", "ControlPersist=no"]
        if shared:
            path = self._socket_of(route)
            sharing = [path_option("ControlPath", path), f"ControlPersist={KEEP_IDLE_SECONDS}"]
        # Every login shell understands `exec sh`, and the script follows on stdin.
        return [*_ssh_argv(route, "-T", (*_SCRIPT_OPTIONS, "ControlMaster=auto", *sharing)), "exec sh"]

    def _socket_of(self, route: Route) -> Path:
        return self._socket_folder() / hashlib.sha256(repr(route).encode()).hexdigest()[:16]

    def _socket_folder(self) -> Path:
        # A long-open dashboard may see its folder swept from /tmp, and another login take the name.
        if not self._sockets or not _is_own_folder(self._sockets[-1].path):
            parent = tempfile.gettempdir()
            short = parent if len(parent) <= _LONGEST_SOCKET_FOLDER else "/tmp"
            self._sockets.append(Scratch(short))
        return self._sockets[-1].path


@dataclass(frozen=True)
class Connection:
    """Runs POSIX sh scripts on one host. `Connections.to` makes one."""

    connections: Connections
    route: Route

    @property
    def host(self) -> str:
        return self.route.host

    @contextmanager
    def session(self, script: str, deadline: Deadline) -> Iterator[Session]:
        """Start a script, to `stream` its output or `send` to its descriptor 3. Leaving the block ends it."""
        for retry in range(_THROTTLED_RETRIES + 1):
            # ssh discards a jump host's errors on a connection that it keeps, so a retry is not kept.
            with self.connections.open(self.route, deadline, shared=not retry) as session:
                try:
                    session.begin(script)
                except Throttled:
                    if retry == _THROTTLED_RETRIES or not deadline.wait(random.uniform(0.1, 0.8)):
                        raise
                else:
                    yield session
                    return

    def run(self, script: str, deadline: Deadline) -> str:
        """A script's output. Raises `ScriptFailed` unless it exits with 0."""
        with self.session(script, deadline) as session:
            return session.finish()

    def attach(self, script: str, streams: Streams, deadline: Deadline) -> int:
        """As `Attaches.attach`. If ssh itself fails, it says why on the streams, and the code is 255."""
        argv = ["sh", "-c", script]
        if not self.route.local:
            argv = [*self.connections.argv(self.route, "-tt" if streams.tty else "-T"), for_any_shell(script)]
        return _run(argv, streams, deadline)

    def forward(self, port: int, client: socket, deadline: Deadline) -> None:
        """As `Forwards.forward`."""
        if self.route.local:
            raise ProviderError(f"It runs on this machine, so port {port} needs no forwarding")
        argv = self.connections.argv(self.route, f"-Wlocalhost:{port}")
        with tempfile.TemporaryFile() as errors:
            code = _run(argv, Streams(client.fileno(), client.fileno(), errors.fileno()), deadline)
            errors.seek(0)
            said = errors.read(_MOST_ERROR_BYTES).decode(errors="replace")
        if code and "forwarding" in said.lower():
            fix = "Check that the server is up, and that sshd has AllowTcpForwarding."
            raise ProviderError(f"Nothing answers on port {port} of {self.host}", fix)
        if code and said:
            raise connection_failure(self.host, said, self.route.forget_key)

    def options(self, deadline: Deadline) -> list[str]:
        """As `TakesSsh.ssh_options`, with what the user's SSH config says of this host."""
        if self.route.local:
            raise ProviderError("It runs on this machine, so it needs no SSH")
        with tempfile.TemporaryFile() as output, Path(os.devnull).open("r+b") as null:
            streams = Streams(null.fileno(), output.fileno(), null.fileno())
            if _run(_ssh_argv(self.route, "-G", ()), streams, deadline):
                raise ProviderError(
                    f"ssh cannot read its config for {self.host}", f"Try `ssh -G {self.host}`."
                )
            output.seek(0)
            found = [os.fsdecode(line).partition(" ") for line in output.read().splitlines()]
        given = {option.partition("=")[0] for option in self.route.options}
        wanted = {name.lower(): name for name in _WAY_TO_A_HOST if name not in given}
        values = ((wanted[key], value) for key, _, value in found if key in wanted)
        # `ssh -G` quotes no path.
        added = [f'{key}="{value}"' if key in _ONE_PATH else f"{key}={value}" for key, value in values]
        return [*added, *self.route.options]

    def interact(self, command: str | None = None) -> int:
        """Give the terminal to a login shell, or to a command, which the login shell parses."""
        if self.route.local:
            argv = ["sh", "-c", command] if command else [os.environ.get("SHELL") or "sh"]
        else:
            # The user's own kept connection to a host of this name was not checked against our key.
            is_pinned = any(option.startswith("HostKeyAlias=") for option in self.route.options)
            argv = _ssh_argv(self.route, "-t" if os.isatty(0) else "-T", ["ControlPath=none"] * is_pinned)
            argv += [command] if command else []
        try:
            return subprocess.run(argv, check=False).returncode
        except OSError as error:
            raise ProviderError(f"Cannot run {argv[0]}: {error.strerror}", "Is it installed?") from error


def for_any_shell(script: str) -> str:
    """A command that runs the script, and that a login shell of any family parses alike."""
    data = script.encode(errors="surrogateescape")
    escaped = "".join(chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03o}" for byte in data)
    return f"""exec sh -c 'eval "$(printf "{escaped}")"'"""


def _run(argv: Sequence[str], streams: Streams, deadline: Deadline) -> int:
    try:
        process = subprocess.Popen(
            argv,
            stdin=streams.stdin,
            stdout=streams.stdout,
            stderr=streams.stderr,
            env=os.environ | NEVER_PROMPT,
        )
    except OSError as error:
        raise ProviderError(f"Cannot run {argv[0]}: {error.strerror}", "Is it installed?") from error
    try:
        with deadline.on_cancel(process.terminate):
            code = process.wait()
    finally:
        process.terminate()
        process.wait()
    deadline.check()
    return code if code >= 0 else 128 - code


def _ssh_argv(route: Route, terminal: str, options: Sequence[str]) -> list[str]:
    if not is_host_name(route.host):
        raise ProviderError(f"{route.host!r} is not a host name or an address")
    config = route.config or _config_of_moved_home()
    argv = ["ssh", terminal, *(["-F", str(config)] if config else [])]
    for option in (*route.options, *options, f"ConnectTimeout={CONNECT_SECONDS}", "RemoteCommand=none"):
        argv += ["-o", option]
    return [*argv, "--", route.host]


def _config_of_moved_home() -> Path | None:
    """ssh finds its config through the passwd entry; everything else in gpufleet follows $HOME."""
    with suppress(KeyError):
        if Path(pwd.getpwuid(os.getuid()).pw_dir) == Path.home():
            return None
    config = Path.home() / ".ssh" / "config"
    return config if os.access(config, os.R_OK) else None


def _is_own_folder(path: Path) -> bool:
    try:
        return not path.is_symlink() and path.stat().st_uid == os.getuid()
    except OSError:
        return False


def _release(sessions: set[Session], folders: list[Scratch]) -> None:
    for session in list(sessions):
        session.kill()
    for folder in filter(_is_own_folder, (scratch.path for scratch in folders)):
        with suppress(OSError):
            for closing in [_ask_to_exit(path) for path in folder.iterdir()]:
                with suppress(subprocess.TimeoutExpired):
                    closing.wait(2)
                closing.kill()
                closing.wait()
        shutil.rmtree(folder, ignore_errors=True)
    for scratch in folders:
        scratch.dismiss()


def _ask_to_exit(path: Path) -> subprocess.Popen[bytes]:
    argv = ["ssh", "-F", os.devnull, "-O", "exit", "-o", path_option("ControlPath", path), "closing"]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(argv, stdin=quiet, stdout=quiet, stderr=quiet)
