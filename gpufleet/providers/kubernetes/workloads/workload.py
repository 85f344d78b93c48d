"""The objects that make up one workload, and how far it has got."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from gpufleet.providers.kubernetes.workloads.controllers import BatchJob
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod
from gpufleet.providers.kubernetes.workloads.tops import Top
from gpufleet.sdk import JobStatus

# The first of these that a live pod has is the workload's. Pods that are all Pending make it `queued`.
_LIVE_STATUSES: Mapping[JobStatus, JobStatus] = {
    "running": "running",
    "starting": "queued",
    "queued": "queued",
    "unknown": "unknown",
}


class Workload(NamedTuple):
    """`Job.handle`: the objects behind a record."""

    top: Top
    head: Member | None  # the top object, if it has been read
    pods: tuple[Pod, ...]  # in order of rank, once the record is built
    batch_jobs: tuple[BatchJob, ...]

    @property
    def batch_head(self) -> BatchJob | None:
        return self.head if isinstance(self.head, BatchJob) else None


def missing_pods(workload: Workload) -> list[tuple[BatchJob, int]]:
    """Each batch Job that wants more pods than it has, and how many."""
    if not workload.batch_jobs:
        return []
    pods_of: dict[str, list[Pod]] = {}
    for pod in workload.pods:
        pods_of.setdefault(pod.controller.uid if pod.controller else "", []).append(pod)
    counts = ((job, job.pods_missing(pods_of.get(job.uid, ()))) for job in workload.batch_jobs)
    return [(job, count) for job, count in counts if count]


def status_of(workload: Workload, live: list[Pod], missing: list[tuple[BatchJob, int]]) -> JobStatus:
    if workload.head and workload.head.deleting:
        return "terminating"
    present = {pod.status for pod in live}
    for of_pod, of_workload in _LIVE_STATUSES.items():
        if of_pod in present:
            return of_workload
    outcomes = {job.outcome for job in workload.batch_jobs}
    if "failed" in outcomes and not missing:
        return "failed"
    if outcomes == {"succeeded"}:
        return "succeeded"
    if live:
        # Pods also terminate when they are evicted or replaced, and then their controller lives on.
        return "terminating" if workload.head is None or isinstance(workload.head, Pod) else "queued"
    if missing or not workload.pods:
        return "queued"
    return "failed" if any(pod.status == "failed" for pod in workload.pods) else "succeeded"


def most_telling(pods: Sequence[Pod], live: Sequence[Pod], status: JobStatus) -> Pod | None:
    """The pod whose own status and exit code stand for the workload's."""
    if len(pods) < 2:
        return pods[0] if pods else None
    troubled = (pod for pod in live if pod.hindrance)
    alike = (pod for pod in pods if pod.status == status)
    return next(troubled, None) or next(alike, None) or (live or pods)[0]


def end_of(workload: Workload) -> datetime | None:
    members: Sequence[BatchJob | Pod] = (*workload.batch_jobs, *workload.pods)
    return max([member.finished_at for member in members if member.finished_at], default=None)


def failure_of(workload: Workload) -> str | None:
    """A Job that ran out of tries says less than the pod that used the last one."""
    of_job = next((job.failure for job in workload.batch_jobs if job.failure), None)
    of_pod = next((pod.failure for pod in workload.pods if pod.failure), None)
    return of_pod if of_pod and (of_job is None or of_job.startswith("BackoffLimitExceeded")) else of_job
