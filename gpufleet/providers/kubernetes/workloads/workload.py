"""The objects that make up one workload, its status, and the ranks of its pods."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from gpufleet.providers.kubernetes.conventions import COMPLETION_INDEX
from gpufleet.providers.kubernetes.workloads.controllers import BatchJob
from gpufleet.providers.kubernetes.workloads.owners import RootOwner
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod, by_age
from gpufleet.sdk import JobStatus

# The first of these that a live pod has is the workload's. Pods that are all Pending make it `queued`.
_LIVE_STATUSES: Mapping[JobStatus, JobStatus] = {
    "running": "running",
    "starting": "queued",
    "queued": "queued",
    "unknown": "unknown",
}
_ROLE_LABELS = (
    "training.kubeflow.org/replica-type",
    "jobset.sigs.k8s.io/replicatedjob-name",
    "ray.io/node-type",
    "ray-node-type",
    "torchx.pytorch.org/role-name",
    "volcano.sh/task-spec",
    "spark-role",
)
_LEADING_ROLES = frozenset({"master", "chief", "launcher", "head", "leader", "driver"})
_INDEX_LABELS = (
    "leaderworkerset.sigs.k8s.io/group-index",
    "leaderworkerset.sigs.k8s.io/worker-index",
    "torchx.pytorch.org/role-index",
    "torchx.pytorch.org/replica-id",
    "jobset.sigs.k8s.io/job-index",
    "training.kubeflow.org/replica-index",
    "volcano.sh/task-index",
    "apps.kubernetes.io/pod-index",
)
_ORDER_LABELS = frozenset({*_ROLE_LABELS, *_INDEX_LABELS, COMPLETION_INDEX})
_INDEX = re.compile(r"[0-9]{1,9}")
_NUMBERED_NAME = re.compile(r"-(?:worker)?(\d{1,4})$")

Slot = tuple[bool, str, tuple[int, ...]]  # leaders first, then by role, then by index
_NO_SLOT: Slot = (True, "", ())


class Workload(NamedTuple):
    """`Job.handle`: the objects behind a record."""

    root: RootOwner
    root_object: Member | None  # the object that `root` names, if it has been read
    pods: tuple[Pod, ...]  # in order of rank, once the record is built
    batch_jobs: tuple[BatchJob, ...]

    @property
    def root_job(self) -> BatchJob | None:
        return self.root_object if isinstance(self.root_object, BatchJob) else None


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
    if workload.root_object and workload.root_object.deleting:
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
        return (
            "terminating"
            if workload.root_object is None or isinstance(workload.root_object, Pod)
            else "queued"
        )
    if missing or not workload.pods:
        return "queued"
    return "failed" if any(pod.status == "failed" for pod in workload.pods) else "succeeded"


def representative_pod(pods: Sequence[Pod], live: Sequence[Pod], status: JobStatus) -> Pod | None:
    """The pod whose status and exit code are shown for the workload."""
    if len(pods) < 2:
        return pods[0] if pods else None
    troubled = (pod for pod in live if pod.hindrance)
    alike = (pod for pod in pods if pod.status == status)
    return next(troubled, None) or next(alike, None) or (live or pods)[0]


def end_of(workload: Workload) -> datetime | None:
    members: Sequence[BatchJob | Pod] = (*workload.batch_jobs, *workload.pods)
    return max([member.finished_at for member in members if member.finished_at], default=None)


def failure_of(workload: Workload) -> str | None:
    """The Job's failure, unless it only ran out of retries: the last pod's then gives the cause."""
    of_job = next((job.failure for job in workload.batch_jobs if job.failure), None)
    of_pod = next((pod.failure for pod in workload.pods if pod.failure), None)
    return of_pod if of_pod and (of_job is None or of_job.startswith("BackoffLimitExceeded")) else of_job


def ranked(pods: Sequence[Pod]) -> list[tuple[int, Pod]]:
    """Each pod with a rank of its own. Attempts that have been replaced come last, the newest first."""
    if len(pods) == 1 and not pods[0].annotations:
        return [(0, pods[0])]
    live = sorted((pod for pod in pods if not pod.finished), key=lambda pod: (pod.deleting, by_age(pod)))
    ended = sorted((pod for pod in pods if pod.finished), key=by_age, reverse=True)
    current: list[tuple[Slot, Pod]] = []
    replaced: list[Pod] = []
    taken: set[Slot] = set()
    for pod in (*live, *ended):
        slot = _slot(pod)
        if slot in taken and pod.finished:
            replaced.append(pod)
        else:
            taken.add(slot)
            current.append((slot, pod))
    current.sort(key=lambda entry: entry[0])
    # A pod keeps its index as its rank while another is missing.
    indexed = len(taken) == len(current) and all(slot[1] == "" and len(slot[2]) == 1 for slot in taken)
    ranks = [slot[2][0] for slot, _ in current] if indexed else list(range(len(current)))
    first_spare = max(ranks, default=-1) + 1
    return [*zip(ranks, (pod for _, pod in current), strict=True), *enumerate(replaced, first_spare)]


def _slot(pod: Pod) -> Slot:
    labels = pod.labels
    if _ORDER_LABELS.isdisjoint(labels) and not pod.annotations:
        return _NO_SLOT
    role = next((labels[key].lower() for key in _ROLE_LABELS if key in labels), "")
    completion = labels.get(COMPLETION_INDEX) or pod.annotation(COMPLETION_INDEX)
    indices = [it for it in (*map(labels.get, _INDEX_LABELS), completion) if it and _INDEX.fullmatch(it)]
    if role and not indices and (numbered := _NUMBERED_NAME.search(pod.name)):
        indices = [numbered[1]]
    return role not in _LEADING_ROLES, role, tuple(map(int, indices))
