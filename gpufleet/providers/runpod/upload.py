"""Bringing a task's files into a pod, through RunPod's exec call: it needs no sshd and no public address."""

import base64
from collections.abc import Sequence
from pathlib import Path

from gpufleet.providers.runpod.api import NO_CONTAINER, execute, pod_path
from gpufleet.providers.runpod.pods import Pod
from gpufleet.sdk import Deadline, Progress, ProviderError
from gpufleet.sdk.http import Api, Priority, Refused

# A call takes 256 arguments of 4096 characters, in a body of 1 MiB.
ARGUMENT_CHARACTERS = 4096
PART_BYTES = 240 * ARGUMENT_CHARACTERS * 3 // 4
START_SECONDS = 3600
MOST_FAILURES_IN_A_ROW = 20
LONGEST_PAUSE_SECONDS = 15

# Each script can be run again, or twice at once, after a call whose outcome is unknown.
_PREPARE = 'mkdir -p "$0.parts" && command -v base64'
_WRITE_PART = """\
part=$0.parts/$1; shift
printf %s "$@" | base64 -d >"$0.$$" && mv "$0.$$" "$part"
"""
_JOIN = """\
[ -f "$0" ] && exit
cat "$0.parts"/* >"$0.$$" && [ $(wc -c <"$0.$$") = "$1" ] && mv "$0.$$" "$0" && rm -r "$0.parts"
"""


class Upload:
    def __init__(self, api: Api, pod_id: str, destination: str) -> None:
        self._api = api
        self._pod_id = pod_id
        self._destination = destination
        self._pause = min(LONGEST_PAUSE_SECONDS, 4 / api.requests_per_second)

    def send(self, bundle: Path, progress: Progress, deadline: Deadline) -> None:
        """The file appears at its destination only once it is whole."""
        progress("Waiting for the pod to start")
        with deadline.within(START_SECONDS) as starting:
            self._run(_PREPARE, [], starting)
        size = bundle.stat().st_size
        with bundle.open("rb") as file:
            for number, part in enumerate(iter(lambda: file.read(PART_BYTES), b"")):
                progress("Uploading the task's files", number * PART_BYTES / size)
                self._run(_WRITE_PART, [f"{number:06}", *_as_arguments(part)], deadline)
        self._run(_JOIN, [str(size)], deadline)
        progress("Uploading the task's files", 1.0)

    def _run(self, script: str, arguments: Sequence[str], deadline: Deadline) -> None:
        command = ["sh", "-c", script, self._destination, *arguments]
        failures = 0
        while (failure := self._try(command, deadline)) is not None:
            is_starting = isinstance(failure, Refused) and failure.status == NO_CONTAINER
            failures = 0 if is_starting else failures + 1
            if failures >= MOST_FAILURES_IN_A_ROW:
                raise _failed(failure.cause)
            deadline.sleep(self._pause, "the pod to take the task's files")

    def _try(self, command: Sequence[str], deadline: Deadline) -> ProviderError | None:
        """Return a failure that may pass, and raise any other."""
        try:
            # As the user's own it would take every turn for minutes, and leases need listings meanwhile.
            output = execute(self._api, self._pod_id, command, deadline, Priority.LISTING)
        except Refused as error:
            if error.status != NO_CONTAINER or self._has_halted(deadline):
                raise _failed(error.cause) from None
            return error
        except ProviderError as error:
            return error
        if output.exit_code:
            raise _failed(output.stderr.strip() or "the image needs sh and base64, and the volume free space")
        return None if output.exit_code == 0 else ProviderError("the pod is too slow")

    def _has_halted(self, deadline: Deadline) -> bool:
        try:
            return Pod.read(self._pod_id, self._api.read(pod_path(self._pod_id), deadline)).halted
        except ProviderError:
            return False


def _as_arguments(part: bytes) -> list[str]:
    text = base64.b64encode(part).decode()
    return [text[start : start + ARGUMENT_CHARACTERS] for start in range(0, len(text), ARGUMENT_CHARACTERS)]


def _failed(cause: str) -> ProviderError:
    return ProviderError(
        f"The task's files did not reach the pod: {cause}",
        "Tear the pod down, then launch again or use a git workdir.",
    )
