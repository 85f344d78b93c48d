"""A launch's Job in the cluster.

What a Job owns can only be created after it, so a Job that owns anything starts out held, and is released
once all is there. A launch that dies in between leaves a Job that holds no GPUs and takes the rest with it.
"""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec

from gpufleet.deadline import Deadline
from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.conventions import LAUNCH_ID_LABEL
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.names import Names
from gpufleet.providers.kubernetes.launch.objects import QUEUE_LABEL
from gpufleet.secret import Secret

HELD_SECONDS = 600

_STRICT = {"fieldValidation": "Strict"}  # Otherwise a misspelt field of a pod_config is dropped in silence.


class _Metadata(msgspec.Struct, frozen=True):
    uid: str
    labels: Mapping[str, str] = {}


class _Condition(msgspec.Struct, frozen=True):
    type: str = ""
    status: str = ""
    message: str = ""


class _Status(msgspec.Struct, frozen=True):
    conditions: tuple[_Condition, ...] = ()


class LiveJob(msgspec.Struct, frozen=True):
    metadata: _Metadata
    status: _Status = _Status()

    @property
    def failure(self) -> str | None:
        true = (condition for condition in self.status.conditions if condition.status == "True")
        return next((c.message or c.type for c in true if c.type in ("FailureTarget", "Failed")), None)


def held(job: Json) -> Json:
    """Kueue suspends and resumes a queued Job as it sees fit, so there only a short deadline can guard it."""
    seconds = min(HELD_SECONDS, job["spec"].get("activeDeadlineSeconds", HELD_SECONDS))
    suspend = QUEUE_LABEL not in job["metadata"]["labels"]
    return {**job, "spec": {**job["spec"], "suspend": suspend, "activeDeadlineSeconds": seconds}}


def create(client: Client, manifest: Json, deadline: Deadline, owner: Json | None = None) -> None:
    version, metadata = manifest["apiVersion"], manifest["metadata"]
    root = "api" if version == "v1" else "apis"
    collection = f"/{root}/{version}/namespaces/{metadata['namespace']}/{manifest['kind'].lower()}s"
    if owner:
        manifest = {**manifest, "metadata": {**metadata, "ownerReferences": [owner]}}
    client.send(
        "POST",
        collection,
        msgspec.to_builtins(manifest, enc_hook=Secret.reveal),
        msgspec.Raw,
        deadline,
        params=_STRICT,
    )


def find(client: Client, names: Names, deadline: Deadline) -> LiveJob | None:
    """None once it is gone, even if another Job has taken its name."""
    try:
        job = client.get(_path(names), LiveJob, deadline)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND and error.reason:
            return None
        raise
    return job if job.metadata.labels.get(LAUNCH_ID_LABEL) == names.launch_id else None


def as_owner(job: LiveJob, names: Names) -> Json:
    return {"apiVersion": "batch/v1", "kind": "Job", "name": names.job, "uid": job.metadata.uid}


def release(
    client: Client, job: LiveJob, names: Names, lease_seconds: int | None, deadline: Deadline
) -> None:
    spec: Json = {"activeDeadlineSeconds": lease_seconds}
    if QUEUE_LABEL not in job.metadata.labels:  # Kueue may have added a default queue.
        spec["suspend"] = False
    client.send(
        "PATCH", _path(names), {"metadata": {"uid": job.metadata.uid}, "spec": spec}, msgspec.Raw, deadline
    )


def delete(client: Client, names: Names, deadline: Deadline) -> None:
    if job := find(client, names, deadline):
        options = {"propagationPolicy": "Background", "preconditions": {"uid": job.metadata.uid}}
        client.send("DELETE", _path(names), options, msgspec.Raw, deadline)


def _path(names: Names) -> str:
    return f"/apis/batch/v1/namespaces/{names.namespace}/jobs/{names.job}"
