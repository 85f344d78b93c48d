"""A lease on a batch Job is its `activeDeadlineSeconds`, which the cluster enforces by itself."""

import math
from datetime import UTC, datetime
from http import HTTPStatus

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.providers.kubernetes.objects.common import Fields
from gpufleet.providers.kubernetes.objects.jobs import JobObject
from gpufleet.providers.kubernetes.workloads.workload import Workload
from gpufleet.sdk import Deadline, Job, Rejected


def set_lease(client: Client, job: Job, expires_at: datetime | None, deadline: Deadline) -> None:
    workload: Workload = job.handle
    if workload.batch_head is None:
        raise Rejected(f"{job.name} is a {job.kind}, and only a Job can be given a deadline")
    path, uid = api_path("batch/v1", "jobs", job.namespace, job.name), workload.batch_head.uid
    try:
        current = client.get(path, JobObject, deadline)
        if current.metadata.uid != uid:
            raise Rejected(f"{job.name} has been replaced by another Job of the same name", "List it again.")
        if any(current.status.condition(name, "True") for name in ("Complete", "Failed", "FailureTarget")):
            raise Rejected(f"{job.name} has already ended")
        # The UID cannot change, so naming it makes the patch fail on any other Job.
        patch = {"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": _seconds(current, expires_at)}}
        client.send("PATCH", path, patch, Fields, deadline)
    except ApiError as error:
        if error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
            raise Rejected(error.cause, error.fix) from None
        raise


def _seconds(current: JobObject, expires_at: datetime | None) -> int | None:
    """Counted from the Job's start. One that has not started gets its whole lease once it does."""
    if expires_at is None:
        return None
    started = None if current.spec.suspend else current.status.start_time
    return max(1, math.ceil((expires_at - (started or datetime.now(UTC))).total_seconds()))
