"""How a task's files reach its pods: in a Secret where they fit, else streamed into each running pod."""

import base64
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.checks import Permission, can_i
from gpufleet.providers.kubernetes.conventions import LAUNCH_ID_LABEL
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.providers.kubernetes.launch import live_job
from gpufleet.providers.kubernetes.launch.manifests import Names, owned
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.pod_config import MAIN_CONTAINER, for_main_container
from gpufleet.providers.kubernetes.live_pod import LivePod
from gpufleet.providers.kubernetes.objects import JobObject
from gpufleet.providers.kubernetes.pod_exec import SHOWN_OUTPUT_BYTES, run_in_pod
from gpufleet.sdk import Deadline, Progress, ProviderError, TimedOut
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
_STAY_SMALL = f"Files that pack into {MAX_SECRET_BYTES / 1e6:g} MB, or a git workdir, need no upload."


def pod_spec(names: Names) -> Json:
    """Volumes for both a Secret and an upload, since the size of the files is unknown when planning."""
    mounts = [
        {"name": "gpufleet-stored", "mountPath": _STORED, "readOnly": True},
        {"name": "gpufleet-uploaded", "mountPath": _UPLOADED},
    ]
    volumes = [
        {"name": "gpufleet-stored", "secret": {"secretName": names.files, "optional": True}},
        {"name": "gpufleet-uploaded", "emptyDir": {}},
    ]
    return {**for_main_container(volumeMounts=mounts), "volumes": volumes}


def as_secret(bundle: Path, names: Names) -> Json | None:
    if bundle.stat().st_size > MAX_SECRET_BYTES:
        return None
    content = base64.b64encode(bundle.read_bytes()).decode()
    return owned("v1", "Secret", names.files, names, immutable=True, data={_BUNDLE: content})


def _receiving_command(size: int) -> list[str]:
    """A dropped connection looks like the end of the input, so the length is checked."""
    complete = f"[ $(wc -c < {_PARTIAL}) -eq {size} ]"
    return ["sh", "-c", f"cat > {_PARTIAL} && {complete} && mv {_PARTIAL} {_UPLOADED}/{_BUNDLE}"]


class _Pods(msgspec.Struct, frozen=True):
    items: tuple[LivePod, ...] = ()


class Upload:
    def __init__(self, client: Client, names: Names, bundle: Path, ranks: int, progress: Progress) -> None:
        self._client = client
        self._names = names
        self._bundle = bundle
        self._size = bundle.stat().st_size
        self._ranks = ranks
        self._progress = progress
        self._sent: dict[str, int] = {}  # bytes, by pod

    def check_permission(self, deadline: Deadline) -> None:
        """Fail now, rather than after hours in a queue. A WebSocket exec is a `get`."""
        with suppress(ApiError):  # If the review is refused, the upload itself reports a missing permission.
            if not can_i(self._client, Permission("get", "pods/exec"), self._names.namespace, deadline):
                raise ProviderError(
                    f"Uploading its files takes the permission pods/exec in {self._names.namespace}",
                    _STAY_SMALL,
                )

    def run(self, deadline: Deadline) -> None:
        """Send to all pods at once, since a pod that waited for its turn could time out."""
        pods = self._wait_for_pods(deadline)
        self._sent = dict.fromkeys(pods, 0)
        with deadline.within() as sending:
            try:
                unfinished = {begin(partial(self._send, pod, sending), "upload") for pod in pods}
                while unfinished:
                    self._report()
                    finished, unfinished = wait(unfinished, _REPORT_SECONDS, FIRST_EXCEPTION)
                    for outcome in finished:
                        outcome.result()  # The first failure ends them all.
            finally:
                sending.cancel()
        self._report()

    def _wait_for_pods(self, deadline: Deadline) -> list[str]:
        while True:
            job, pods = self._fetch_job_and_pods(deadline)
            running = [pod for pod in pods if pod.container(MAIN_CONTAINER).state.running]
            reasons = (pod.why_not_running(MAIN_CONTAINER) for pod in pods if pod not in running)
            state = next(reasons, "queued")
            if job is None:
                raise ProviderError("Something else removed the Job while it waited to start")
            if failed := job.status.first_true("FailureTarget", "Failed"):
                cause = failed.message or failed.type
                raise ProviderError(f"The Job failed before its files were sent ({state}): {cause}")
            if len(running) >= self._ranks:
                return [pod.metadata.name for pod in running]
            self._progress(f"Waiting for the Job to start ({state}); keep gpufleet open to upload its files")
            try:
                deadline.sleep(POLL_SECONDS, f"the Job to start ({state}), so that its files could be sent")
            except TimedOut as error:
                raise TimedOut(
                    error.cause, f"Launch it with --wait, which has no limit. {_STAY_SMALL}"
                ) from None

    def _fetch_job_and_pods(self, deadline: Deadline) -> tuple[JobObject | None, Sequence[LivePod]]:
        """A wait can last hours, so only a definite refusal ends it."""
        path = api_path("v1", "pods", self._names.namespace)
        selector = {"labelSelector": f"{LAUNCH_ID_LABEL}={self._names.launch_id}"}
        while True:
            try:
                pods = self._client.get(path, _Pods, deadline, selector).items
                return live_job.find(self._client, self._names, deadline), pods
            except ProviderError as error:
                if _is_final(error):
                    raise
                self._progress(f"Waiting for the cluster: {error.cause}")
                deadline.sleep(POLL_SECONDS, "the Job to start")

    def _report(self) -> None:
        self._progress("Uploading files", sum(self._sent.values()) / (self._size * len(self._sent)))

    def _send(self, pod: str, deadline: Deadline) -> None:
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                self._send_once(pod, deadline)
                return
            except ProviderError as error:
                if _is_final(error) or not attempts_left:
                    raise
                deadline.sleep(POLL_SECONDS, "the upload")

    def _send_once(self, pod: str, deadline: Deadline) -> None:
        command = _receiving_command(self._size)
        code, output = run_in_pod(
            self._client, self._names.namespace, pod, MAIN_CONTAINER, command, self._chunks(pod), deadline
        )
        if code:
            said = output[-SHOWN_OUTPUT_BYTES:].decode(errors="replace").strip()
            raise ProviderError(f"The upload to {pod} failed: {said or f'exit code {code}'}")

    def _chunks(self, pod: str) -> Iterator[bytes]:
        with self._bundle.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                self._sent[pod] = file.tell()


def _is_final(error: ProviderError) -> bool:
    return isinstance(error, ApiError) and error.status in (401, 403, 404)
