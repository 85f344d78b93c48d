"""A shell inside a pod."""

import os
import select
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.providers.kubernetes.live_pod import LivePod
from gpufleet.providers.kubernetes.pod_exec import (
    FRAME_BYTES,
    Channel,
    ExecSession,
    open_exec,
    sending_in_background,
)
from gpufleet.sdk import Deadline, ProviderError

STDIN, STDOUT, STDERR = 0, 1, 2
BEST_SHELL = "command -v bash >/dev/null 2>&1 && exec bash; exec sh"
LOOKUP_SECONDS = 30
KEYBOARD_POLL_SECONDS = 0.1
PING_SECONDS = 10


def open_shell(client: Client, namespace: str, pod: str) -> int:
    """Give standard input and output to bash there, or else sh, and return its exit code."""
    path = api_path("v1", "pods", namespace, pod)
    state = client.get(path, LivePod, Deadline(LOOKUP_SECONDS))
    container = state.choose_container(None)
    if not state.container(container).state.running:
        cause = f"{pod} is not running ({state.why_not_running(container)})"
        raise ProviderError(cause, "A shell needs a running container.")
    interactive = os.isatty(STDIN) and os.isatty(STDOUT)
    # Few images know any terminal but xterm.
    term = "xterm-256color" if "256color" in os.environ.get("TERM", "") else "xterm"
    script, running = f"export TERM={term}; {BEST_SHELL}", Deadline()
    with (
        open_exec(client, path, container, script, running, tty=interactive) as session,
        _raw_terminal() if interactive else nullcontext(),
        sending_in_background(lambda: _forward_keys(session, interactive, running), running),
    ):
        return session.wait(_show)


def _forward_keys(session: ExecSession, interactive: bool, running: Deadline) -> None:
    """The size is polled, since only the main thread could have SIGWINCH."""
    size, pinged = None, time.monotonic()
    while not running.ended:
        if interactive and (latest := _terminal_size()) != size:
            size = latest
            session.resize(*latest)
        if time.monotonic() - pinged > PING_SECONDS:
            pinged = time.monotonic()
            session.ping()
        keys = _read_keys(running)
        if keys == b"":
            break
        session.write(keys or b"")
    if interactive:
        running.cancel()  # The terminal has hung up.
    elif session.can_close_input:
        session.close_input()
    else:
        session.write(b"\nexit\n")


def _read_keys(running: Deadline) -> bytes | None:
    """None while there are none, and empty at the end of the input."""
    try:
        ready, _, _ = select.select([STDIN], [], [], KEYBOARD_POLL_SECONDS)
        return os.read(STDIN, FRAME_BYTES) if ready and not running.ended else None
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _terminal_size() -> tuple[int, int]:
    try:
        columns, rows = os.get_terminal_size(STDOUT)
    except OSError:
        columns = rows = 0
    return columns or 80, rows or 24


def _show(channel: Channel, content: bytes) -> None:
    descriptor = STDERR if channel is Channel.STDERR else STDOUT
    while content:
        select.select([], [descriptor], [])
        content = content[os.write(descriptor, content) :]


@contextmanager
def _raw_terminal() -> Iterator[None]:
    modes = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(STDIN, termios.TCSADRAIN, modes)
