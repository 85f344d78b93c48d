"""A launch's Job in the cluster.

What a Job owns can only be created after it, so a Job that owns anything is created suspended, and
released once they exist. A launch that dies in between leaves a Job that holds no GPUs.
"""

import msgspec

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.conventions import KUEUE_QUEUE_LABEL, LAUNCH_ID_LABEL
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.providers.kubernetes.launch.manifests import Names
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.objects import JobObject
from gpufleet.sdk import Deadline

SUSPENDED_SECONDS = 600

_STRICT = {"fieldValidation": "Strict"}  # Otherwise a misspelt field of a pod_config is silently dropped.


def suspended(job: Json) -> Json:
    """Kueue suspends and resumes a queued Job itself, so such a Job only gets the short deadline."""
    seconds = min(SUSPENDED_SECONDS, job["spec"].get("activeDeadlineSeconds", SUSPENDED_SECONDS))
    suspend = KUEUE_QUEUE_LABEL not in job["metadata"]["labels"]
    return {**job, "spec": {**job["spec"], "suspend": suspend, "activeDeadlineSeconds": seconds}}


def create(client: Client, manifest: Json, deadline: Deadline, owner: Json | None = None) -> None:
    version, metadata = manifest["apiVersion"], manifest["metadata"]
    collection = api_path(version, f"{manifest['kind'].lower()}s", metadata["namespace"])
    if owner:
        manifest = {**manifest, "metadata": {**metadata, "ownerReferences": [owner]}}
    client.send("POST", collection, manifest, msgspec.Raw, deadline, _STRICT)


def find(client: Client, names: Names, deadline: Deadline) -> JobObject | None:
    """None once it is gone, even if another Job has taken its name."""
    try:
        job = client.get(_path(names), JobObject, deadline)
    except ApiError as error:
        if error.not_found and error.reason:
            return None
        raise
    return job if job.metadata.labels.get(LAUNCH_ID_LABEL) == names.launch_id else None


def as_owner(job: JobObject, names: Names) -> Json:
    return {"apiVersion": "batch/v1", "kind": "Job", "name": names.job, "uid": job.metadata.uid}


def release(
    client: Client, job: JobObject, names: Names, lease_seconds: int | None, deadline: Deadline
) -> None:
    spec: Json = {"activeDeadlineSeconds": lease_seconds}
    if KUEUE_QUEUE_LABEL not in job.metadata.labels:  # Kueue may have added a default queue.
        spec["suspend"] = False
    client.send(
        "PATCH", _path(names), {"metadata": {"uid": job.metadata.uid}, "spec": spec}, msgspec.Raw, deadline
    )


def delete(client: Client, names: Names, deadline: Deadline) -> None:
    if job := find(client, names, deadline):
        client.delete(_path(names), job.metadata.uid, deadline)


def _path(names: Names) -> str:
    return api_path("batch/v1", "jobs", names.namespace, names.job)
