"""One command inside a pod, with input of any size and an exit code that can be trusted."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus

from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.api.exec_session import (
    CLOSABLE,
    FRAME_BYTES,
    UNCLOSABLE,
    Channel,
    ExecSession,
    open_exec,
    sending_beside,
)
from gpufleet.providers.kubernetes.api.failures import ApiError, Dropped
from gpufleet.providers.kubernetes.live_pod import pod_path
from gpufleet.sdk import Deadline, ProviderError

MAX_OUTPUT_BYTES = 1 << 20
SHOWN_OUTPUT_BYTES = 500
# The API server also reports success when its own connection to the node breaks, so the pod must confirm it.
SUCCEEDED = "gpufleet-command-succeeded"
# Input that is left unread can break or stall that connection, so it is drained.
RUN_ARGUMENTS = f'"$@" && printf {SUCCEEDED}; code=$?; cat >/dev/null; exit $code'


def run_in_pod(
    client: Client,
    namespace: str,
    pod: str,
    container: str,
    argv: Sequence[str],
    stdin: Iterable[bytes],
    deadline: Deadline,
) -> tuple[int, bytes]:
    """The exit code, and the last MAX_OUTPUT_BYTES of standard output and error together. It needs sh."""
    path = pod_path(namespace, pod)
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
        with sending_beside(lambda: _upload(session, stdin, life), life):
            code = session.wait(keep)
    before, confirmed, after = bytes(output).rpartition(SUCCEEDED.encode())
    if code == 0 and not confirmed:
        said = after[-SHOWN_OUTPUT_BYTES:].decode(errors="replace").strip()
        raise Dropped(f"The cluster lost the command's exit code. Its last output: {said or 'none'}")
    return code, (before + after)[-MAX_OUTPUT_BYTES:]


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


def _upload(session: ExecSession, chunks: Iterable[bytes], life: Deadline) -> None:
    for chunk in chunks:
        life.check()
        session.write(chunk)
    if session.can_close_input:
        session.close_input()
