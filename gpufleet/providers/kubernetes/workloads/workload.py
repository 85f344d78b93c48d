"""The pods and batch Jobs that make up one workload, its status, and the ranks of its pods."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import msgspec

from gpufleet.providers.kubernetes.conventions import COMPLETION_INDEX, KUEUE_QUEUE_LABEL, LEASE_ANNOTATION
from gpufleet.providers.kubernetes.objects import JobObject, Object, Reference
from gpufleet.providers.kubernetes.resources import accelerators, pod_requests
from gpufleet.providers.kubernetes.workloads.constraints import read_demand
from gpufleet.providers.kubernetes.workloads.owners import RootOwner
from gpufleet.providers.kubernetes.workloads.pods import (
    Member,
    Pod,
    awaiting_kueue,
    by_age,
    main_image,
    read_owner,
)
from gpufleet.providers.kubernetes.workloads.shares import Share, read_share
from gpufleet.sdk import Demand, Hindrance, JobStatus

_OUTCOMES: dict[str, JobStatus] = {
    "Complete": "succeeded",
    "Failed": "failed",
    "SuccessCriteriaMet": "succeeded",
    "FailureTarget": "failed",
}
_INDEXES = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")
_LONGEST_DEADLINE = timedelta(days=365 * 1000)  # Beyond it, dates overflow.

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


class BatchJob(Member, frozen=True, kw_only=True, gc=False):
    """More is kept of a Job than of other controllers, since it can wait or end with no pod."""

    raw_status: str
    outcome: JobStatus | None
    failure: str | None
    parallelism: int
    completions: int | None
    succeeded: int
    failed_indexes: int  # indexes that are not tried again
    retries: int | None  # None where a failure policy decides
    suspension: Hindrance | None
    accelerators: tuple[tuple[str, int], ...]  # this and the next four are of each pod
    share: Share | None
    has_claims: bool
    demand: Demand
    image: str | None
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    stands_in_for: Reference | None = None  # the Kueue Workload, if this is only one of its pod sets

    @property
    def uses_gpus(self) -> bool:
        return bool(self.accelerators or self.share)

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
    return Member(
        uid=item.metadata.uid,
        namespace=item.metadata.namespace,
        name=item.metadata.name,
        labels=item.metadata.labels,
        owner=read_owner(item.metadata, owner_labels),
        controller=item.metadata.controller,
        created_at=item.metadata.creation_timestamp,
        deleting=item.metadata.deletion_timestamp is not None,
        lease=item.metadata.annotations.get(LEASE_ANNOTATION),
    )


def read_batch_job(item: JobObject, owner_labels: Sequence[str]) -> BatchJob:
    spec, state, template = item.spec, item.status, item.spec.template.spec
    ending = state.first_true(*_OUTCOMES)
    outcome = _OUTCOMES[ending.type] if ending else None
    requests = pod_requests(template)
    share = read_share(spec.template.metadata, requests)
    return BatchJob(
        **msgspec.structs.asdict(read_controller(item, owner_labels)),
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
        share=share,
        has_claims=bool(template.resource_claims),
        demand=read_demand(template, requests, share),
        image=main_image(template),
        started_at=state.start_time,
        finished_at=ending.last_transition_time if ending else None,
        expires_at=None if outcome else _expiry(item),
    )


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
        remedy=None if queue else "resume",
        since=suspended.last_transition_time if suspended else item.metadata.creation_timestamp,
    )


def _expiry(item: JobObject) -> datetime | None:
    """The clock of `activeDeadlineSeconds` does not run while a Job is suspended."""
    seconds, started = item.spec.active_deadline_seconds, item.status.start_time
    if seconds is None or started is None or item.spec.suspend or seconds > _LONGEST_DEADLINE.total_seconds():
        return None
    return started + timedelta(seconds=seconds)


class Workload(msgspec.Struct, frozen=True, gc=False):
    """`Job.handle`: the objects behind a record."""

    root: RootOwner
    root_object: Member | None  # the object that `root` names, if it has been read
    pods: tuple[Pod, ...]  # in order of rank, once the record is built
    batch_jobs: tuple[BatchJob, ...]

    @property
    def root_job(self) -> BatchJob | None:
        return self.root_object if isinstance(self.root_object, BatchJob) else None

    def missing_pods(self) -> list[tuple[BatchJob, int]]:
        """Each batch Job that wants more pods than it has, and how many."""
        if not self.batch_jobs:
            return []
        pods_of: dict[str, list[Pod]] = {}
        for pod in self.pods:
            pods_of.setdefault(pod.controller.uid if pod.controller else "", []).append(pod)
        counts = ((job, job.pods_missing(pods_of.get(job.uid, ()))) for job in self.batch_jobs)
        return [(job, count) for job, count in counts if count]

    def status(self, live: list[Pod], missing: list[tuple[BatchJob, int]]) -> JobStatus:
        if self.root_object and self.root_object.deleting:
            return "terminating"
        present = {pod.status for pod in live}
        for of_pod, of_workload in _LIVE_STATUSES.items():
            if of_pod in present:
                return of_workload
        outcomes = {job.outcome for job in self.batch_jobs}
        if "failed" in outcomes and not missing:
            return "failed"
        if outcomes == {"succeeded"}:
            return "succeeded"
        if live:
            # Pods also terminate when they are evicted or replaced, and then their controller lives on.
            controlled = self.root_object and not isinstance(self.root_object, Pod)
            return "queued" if controlled else "terminating"
        if missing or not self.pods:
            return "queued"
        return "failed" if any(pod.status == "failed" for pod in self.pods) else "succeeded"

    def finished_at(self) -> datetime | None:
        members: Sequence[BatchJob | Pod] = (*self.batch_jobs, *self.pods)
        return max([member.finished_at for member in members if member.finished_at], default=None)

    def failure(self) -> str | None:
        """The Job's failure, unless it only ran out of retries: the last pod's then gives the cause."""
        of_job = next((job.failure for job in self.batch_jobs if job.failure), None)
        of_pod = next((pod.failure for pod in self.pods if pod.failure), None)
        return of_pod if of_pod and (of_job is None or of_job.startswith("BackoffLimitExceeded")) else of_job


def representative_pod(pods: Sequence[Pod], live: Sequence[Pod], status: JobStatus) -> Pod | None:
    """The pod whose status and exit code are shown for the workload."""
    if len(pods) < 2:
        return pods[0] if pods else None
    troubled = (pod for pod in live if pod.hindrance)
    alike = (pod for pod in pods if pod.status == status)
    return next(troubled, None) or next(alike, None) or (live or pods)[0]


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
