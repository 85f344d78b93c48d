"""A shell, or one command, inside a pod."""

import os
import select
import tempfile
import termios
import time
import tty
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from http import HTTPStatus

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError, TimedOut
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.api.exec_session import (
    CLOSABLE,
    FRAME_BYTES,
    UNCLOSABLE,
    Channel,
    ExecSession,
    open_exec,
)
from gpufleet.providers.kubernetes.api.failures import ApiError, Dropped
from gpufleet.providers.kubernetes.api.pods import pod_path, read_pod
from gpufleet.threads import spawn

STDIN, STDOUT, STDERR = 0, 1, 2
BEST_SHELL = "command -v bash >/dev/null 2>&1 && exec bash; exec sh"
LOOKUP_SECONDS = 30
KEYBOARD_POLL_SECONDS = 0.1
PING_SECONDS = 10
SILENCE_SECONDS = 40  # with pings unanswered; in raw mode, Ctrl-C is no way out of a dead connection
SENDER_EXIT_SECONDS = 2
MAX_OUTPUT_BYTES = 1 << 20
SHOWN_OUTPUT_BYTES = 500
# The API server also reports success when its own connection to the node breaks, so the pod must confirm it.
SUCCEEDED = "gpufleet-command-succeeded"
# Input that is left unread can break or stall that connection, so it is drained.
RUN_ARGUMENTS = f'"$@" && printf {SUCCEEDED}; code=$?; cat >/dev/null; exit $code'


def open_shell(client: Client, namespace: str, pod: str, container: str | None) -> int:
    """Give standard input and output to bash there, or else sh, and return its exit code."""
    path = pod_path(namespace, pod)
    container = _running_container(client, path, container, Deadline(LOOKUP_SECONDS))
    interactive = os.isatty(STDIN) and os.isatty(STDOUT)
    # Few images know any terminal but xterm.
    term = "xterm-256color" if "256color" in os.environ.get("TERM", "") else "xterm"
    argv = ["sh", "-c", f"export TERM={term}; {BEST_SHELL}"]
    silence = SILENCE_SECONDS if interactive else float("inf")
    life = Deadline()
    with (
        open_exec(
            client,
            path,
            container,
            argv,
            life,
            protocols=(CLOSABLE, UNCLOSABLE),
            tty=interactive,
            silence=silence,
        ) as session,
        _raw_terminal() if interactive else nullcontext(),
        _sending(lambda: _forward_keys(session, interactive, life), life),
    ):
        return session.wait(_show)


def run_in_pod(
    client: Client,
    namespace: str,
    pod: str,
    container: str | None,
    argv: Sequence[str],
    stdin: Iterable[bytes],
    deadline: Deadline,
) -> tuple[int, bytes]:
    """The exit code, and the last MAX_OUTPUT_BYTES of standard output and error together. It needs sh."""
    path = pod_path(namespace, pod)
    container = container or _running_container(client, path, None, deadline)
    output = bytearray()

    def keep(_: Channel, content: bytes) -> None:
        output.extend(content)
        del output[: -MAX_OUTPUT_BYTES - len(SUCCEEDED)]

    def start(script: str, protocol: str) -> ExecSession:
        command = ["sh", "-c", script, "sh", *argv]
        return stack.enter_context(open_exec(client, path, container, command, life, protocols=[protocol]))

    with deadline.within() as life, ExitStack() as stack:
        try:
            session = start(RUN_ARGUMENTS, CLOSABLE)
        except ApiError as error:
            if not _is_unknown_protocol(error):
                raise
            size, stdin = stack.enter_context(_measured(stdin))
            session = start(f"head -c {size} | ({RUN_ARGUMENTS})", UNCLOSABLE)  # `head` ends the input.
        with _sending(lambda: _upload(session, stdin, life), life):
            code = session.wait(keep)
    before, confirmed, after = bytes(output).rpartition(SUCCEEDED.encode())
    if code == 0 and not confirmed:
        said = after[-SHOWN_OUTPUT_BYTES:].decode(errors="replace").strip()
        raise Dropped(f"The cluster lost the command's exit code. Its last output: {said or 'none'}")
    return code, (before + after)[-MAX_OUTPUT_BYTES:]


def _running_container(client: Client, path: str, wanted: str | None, deadline: Deadline) -> str:
    state = read_pod(client, path, deadline)
    container = state.choose_container(wanted)
    if not state.container(container).state.running:
        raise ProviderError(
            f"{state.metadata.name} is not running ({state.why_not_running(container)})",
            "Only a running container can be entered.",
        )
    return container


def _is_unknown_protocol(error: ApiError) -> bool:
    """An older cluster refuses the handshake itself, and so not in Kubernetes' own words."""
    return error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN) and error.reason != "Forbidden"


@contextmanager
def _measured(chunks: Iterable[bytes]) -> Iterator[tuple[int, Iterable[bytes]]]:
    with ExitStack() as stack:
        try:
            spool = stack.enter_context(tempfile.TemporaryFile())
            size = sum(map(spool.write, chunks))
            spool.seek(0)
        except OSError as error:
            raise ProviderError(f"Cannot prepare the upload: {error}", "Make room in TMPDIR.") from None
        yield size, iter(lambda: spool.read(FRAME_BYTES), b"")


@contextmanager
def _sending(send: Callable[[], None], life: Deadline) -> Iterator[None]:
    """Runs `send` beside the block, and ends `life` with it. If the input fails, so does the block."""
    failures: list[Exception] = []

    def run() -> None:
        try:
            send()
        except (Cancelled, Dropped, TimedOut):
            pass  # The command may have ended early. The reading side knows what happened.
        except Exception as error:
            failures.append(error)
            life.cancel()

    sender = spawn(run, "exec input")
    try:
        yield
    except Cancelled:
        if failures:
            raise failures[0] from None
        raise
    finally:
        life.cancel()
        sender.join(SENDER_EXIT_SECONDS)  # It must not take a key that is meant for what comes next.


def _upload(session: ExecSession, chunks: Iterable[bytes], life: Deadline) -> None:
    for chunk in chunks:
        life.check()
        session.write(chunk)
    if session.can_close_input:
        session.close_input()


def _forward_keys(session: ExecSession, interactive: bool, life: Deadline) -> None:
    """The size is polled, since only the main thread could have SIGWINCH."""
    size, pinged = None, time.monotonic()
    while not life.ended:
        if interactive and (latest := _terminal_size()) != size:
            size = latest
            session.resize(*latest)
        if time.monotonic() - pinged > PING_SECONDS:
            pinged = time.monotonic()
            session.ping()
        keys = _read_keys(life)
        if keys == b"":
            break
        session.write(keys or b"")
    if interactive:
        life.cancel()  # The terminal has hung up.
    elif session.can_close_input:
        session.close_input()
    else:
        session.write(b"\nexit\n")


def _read_keys(life: Deadline) -> bytes | None:
    """None while there are none, and empty at the end of the input."""
    try:
        ready, _, _ = select.select([STDIN], [], [], KEYBOARD_POLL_SECONDS)
        return os.read(STDIN, FRAME_BYTES) if ready and not life.ended else None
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
