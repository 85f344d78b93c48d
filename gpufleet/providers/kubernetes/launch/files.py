"""How a task's files reach its pods: in a Secret where they fit, else streamed into each running pod."""

import base64
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.checks import can_i
from gpufleet.providers.kubernetes.launch.manifests import Names, owned
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.pod_config import MAIN_CONTAINER, for_main_container
from gpufleet.providers.kubernetes.pod_exec import SHOWN_OUTPUT_BYTES, run_in_pod
from gpufleet.sdk import Deadline, Progress, ProviderError
from gpufleet.sdk.threads import begin

MAX_SECRET_BYTES = 1_000_000  # The API server's limit is 1 MiB.
UPLOAD_WAIT_SECONDS = 900

_BUNDLE = "bundle.tar.gz"
_STORED = "/gpufleet/stored"
_UPLOADED = "/gpufleet/uploaded"
_PARTIAL = f"{_UPLOADED}/partial"

# A pod must not hold its GPUs for an upload that will never come. The timer restarts while the file grows.
AWAIT_BUNDLE = f"""\
_silent=0 _received=
until GPUFLEET_BUNDLE={_STORED}/{_BUNDLE}; [ -f $GPUFLEET_BUNDLE ] ||
  {{ GPUFLEET_BUNDLE={_UPLOADED}/{_BUNDLE}; [ -f $GPUFLEET_BUNDLE ]; }}; do
  [ "$_received" = "$(ls -ln {_UPLOADED})" ] || _silent=0 _received=$(ls -ln {_UPLOADED})
  [ $((_silent += 1)) -le "${{GPUFLEET_UPLOAD_WAIT_SECONDS:-{UPLOAD_WAIT_SECONDS}}}" ] ||
    fail "the task's files did not arrive: the launch was interrupted, or this pod replaces an earlier one"
  step sleep 1
done
"""
ATTEMPTS = 3
POLL_SECONDS = 1

_CHUNK_BYTES = 1 << 18
_REPORT_SECONDS = 0.2
STAY_SMALL = f"Files that pack into {MAX_SECRET_BYTES / 1e6:g} MB, or a git workdir, need no upload."


def pod_spec(names: Names) -> Json:
    """Volumes for both a Secret and an upload, since the size of the files is unknown when planning."""
    mounts = [
        {"name": "gpufleet-stored", "mountPath": _STORED, "readOnly": True},
        {"name": "gpufleet-uploaded", "mountPath": _UPLOADED},
    ]
    volumes = [
        {"name": "gpufleet-stored", "secret": {"secretName": names.part("files"), "optional": True}},
        {"name": "gpufleet-uploaded", "emptyDir": {}},
    ]
    return {**for_main_container(volumeMounts=mounts), "volumes": volumes}


def as_secret(bundle: Path, names: Names) -> Json | None:
    if bundle.stat().st_size > MAX_SECRET_BYTES:
        return None
    content = base64.b64encode(bundle.read_bytes()).decode()
    return owned("v1", "Secret", names.part("files"), names, immutable=True, data={_BUNDLE: content})


def check_upload_permission(client: Client, namespace: str, deadline: Deadline) -> None:
    """Fail now, rather than after hours in a queue. A WebSocket exec is a `get`."""
    with suppress(ApiError):  # If the review is refused, the upload itself reports a missing permission.
        if not can_i(client, "get pods/exec", namespace, deadline):
            cause = f"Uploading its files takes the permission pods/exec in {namespace}"
            raise ProviderError(cause, STAY_SMALL)


def upload(
    client: Client, namespace: str, pods: Sequence[str], bundle: Path, progress: Progress, deadline: Deadline
) -> None:
    """Send to all pods at once, since a pod that waited for its turn could time out."""
    size, sent = bundle.stat().st_size, dict.fromkeys(pods, 0)
    # A dropped connection looks like the end of the input, so the length is checked.
    complete = f"[ $(wc -c < {_PARTIAL}) -eq {size} ]"
    receive = ["sh", "-c", f"cat > {_PARTIAL} && {complete} && mv {_PARTIAL} {_UPLOADED}/{_BUNDLE}"]

    def chunks(pod: str) -> Iterator[bytes]:
        with bundle.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                sent[pod] = file.tell()

    def send(pod: str, attempts: int = ATTEMPTS) -> None:
        try:
            code, output = run_in_pod(client, namespace, pod, MAIN_CONTAINER, receive, chunks(pod), sending)
            if code:
                said = output[-SHOWN_OUTPUT_BYTES:].decode(errors="replace").strip()
                raise ProviderError(f"The upload to {pod} failed: {said or f'exit code {code}'}")
        except ProviderError as error:
            if is_final(error) or attempts == 1:
                raise
            sending.sleep(POLL_SECONDS, "the upload")
            send(pod, attempts - 1)

    with deadline.within() as sending:
        try:
            unfinished = {begin(partial(send, pod), "upload") for pod in pods}
            while unfinished:
                progress("Uploading files", sum(sent.values()) / (size * len(pods)))
                finished, unfinished = wait(unfinished, _REPORT_SECONDS, FIRST_EXCEPTION)
                for outcome in finished:
                    outcome.result()  # The first failure ends them all.
        finally:
            sending.cancel()
    progress("Uploading files", 1)


def is_final(error: ProviderError) -> bool:
    return isinstance(error, ApiError) and error.status in (401, 403, 404)
