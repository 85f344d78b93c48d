"""The controllers that own pods. More is kept of a batch Job, since it can wait or end with no pod."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from gpufleet.providers.kubernetes.conventions import KUEUE_QUEUE_LABEL
from gpufleet.providers.kubernetes.objects import JobObject, Object
from gpufleet.providers.kubernetes.resources import accelerators, pod_requests
from gpufleet.providers.kubernetes.workloads.constraints import read_demand
from gpufleet.providers.kubernetes.workloads.pod_status import awaiting_kueue
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod, main_image, read_owner
from gpufleet.sdk import Demand, Hindrance, JobStatus

_OUTCOMES: dict[str, JobStatus] = {
    "Complete": "succeeded",
    "Failed": "failed",
    "SuccessCriteriaMet": "succeeded",
    "FailureTarget": "failed",
}
_INDEXES = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")
_LONGEST_DEADLINE = timedelta(days=365 * 1000)  # Beyond it, dates overflow.


class BatchJob(Member, frozen=True, kw_only=True, gc=False):
    raw_status: str
    outcome: JobStatus | None
    failure: str | None
    parallelism: int
    completions: int | None
    succeeded: int
    failed_indexes: int  # indexes that are not tried again
    retries: int | None  # None where a failure policy decides
    suspension: Hindrance | None
    accelerators: tuple[tuple[str, int], ...]  # this and the next three are of each pod
    has_claims: bool
    demand: Demand
    image: str | None
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None

    @property
    def width(self) -> int:
        """The most pods that it runs at once."""
        return self.parallelism if self.completions is None else min(self.parallelism, self.completions)

    def pods_missing(self, pods: Sequence[Pod]) -> int:
        """How many pods it still wants to create. The Job's own counters lag, so `pods` are counted."""
        statuses = [pod.status for pod in pods]
        succeeded, failed = statuses.count("succeeded"), statuses.count("failed")
        if self.outcome or self.deleting or (self.retries is not None and failed > self.retries):
            return 0
        done = max(self.succeeded, succeeded)
        if self.completions is None:
            wanted = 0 if done else self.parallelism
        else:
            wanted = min(self.parallelism, self.completions - done - self.failed_indexes)
        return max(0, wanted - (len(pods) - succeeded - failed))


def read_controller(item: Object, owner_labels: Sequence[str]) -> Member:
    return Member(**_member_fields(item, owner_labels))


def read_batch_job(item: JobObject, owner_labels: Sequence[str]) -> BatchJob:
    spec, state, template = item.spec, item.status, item.spec.template.spec
    ending = state.first_true(*_OUTCOMES)
    outcome = _OUTCOMES[ending.type] if ending else None
    requests = pod_requests(template)
    return BatchJob(
        **_member_fields(item, owner_labels),
        raw_status=_kubectl_status(item),
        outcome=outcome,
        failure=f"{ending.reason}: {ending.message}".strip(": ") if ending and outcome == "failed" else None,
        parallelism=spec.parallelism,
        completions=spec.completions,
        succeeded=state.succeeded,
        failed_indexes=sum(
            int(last or first) - int(first) + 1 for first, last in _INDEXES.findall(state.failed_indexes)
        ),
        retries=None if spec.pod_failure_policy else spec.backoff_limit,
        suspension=_suspension(item) if spec.suspend and not outcome else None,
        accelerators=accelerators(requests),
        has_claims=bool(template.resource_claims),
        demand=read_demand(template, requests),
        image=main_image(template),
        started_at=state.start_time,
        finished_at=ending.last_transition_time if ending else None,
        expires_at=None if outcome else _expiry(item),
    )


def _member_fields(item: Object, owner_labels: Sequence[str]) -> dict[str, Any]:
    metadata = item.metadata
    return {
        "uid": metadata.uid,
        "namespace": metadata.namespace,
        "name": metadata.name,
        "labels": metadata.labels,
        "owner": read_owner(metadata, owner_labels),
        "controller": metadata.controller,
        "created_at": metadata.creation_timestamp,
        "deleting": metadata.deletion_timestamp is not None,
    }


def _kubectl_status(item: JobObject) -> str:
    ended = item.status.first_true("Complete", "Failed")
    if not ended and item.metadata.deletion_timestamp:
        return "Terminating"
    condition = ended or item.status.first_true("Suspended", "FailureTarget", "SuccessCriteriaMet")
    return condition.type if condition else "Running"


def _suspension(item: JobObject) -> Hindrance:
    queue = item.metadata.labels.get(KUEUE_QUEUE_LABEL)
    suspended = item.status.condition("Suspended", "True")
    return Hindrance(
        kind="admission",
        message=awaiting_kueue(queue) if queue else "the Job is suspended",
        since=suspended.last_transition_time if suspended else item.metadata.creation_timestamp,
    )


def _expiry(item: JobObject) -> datetime | None:
    """The clock of `activeDeadlineSeconds` does not run while a Job is suspended."""
    seconds, started = item.spec.active_deadline_seconds, item.status.start_time
    if seconds is None or started is None or item.spec.suspend or seconds > _LONGEST_DEADLINE.total_seconds():
        return None
    return started + timedelta(seconds=seconds)
