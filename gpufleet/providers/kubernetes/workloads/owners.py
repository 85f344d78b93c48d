"""Which workload a pod or Job belongs to: up the owner references, and by labels where those end."""

from collections.abc import Callable, Container

import msgspec

from gpufleet.providers.kubernetes.conventions import job_key
from gpufleet.providers.kubernetes.objects import Reference
from gpufleet.providers.kubernetes.workloads.pods import SKYPILOT_CLUSTER, Member, Pod

SKYPILOT = "SkyPilot"
SKYPILOT_LABELS = (SKYPILOT_CLUSTER, "skypilot-cluster")
_JOBSET_LABEL = "jobset.sigs.k8s.io/jobset-name"
_LEADER_WORKER_LABEL = "leaderworkerset.sigs.k8s.io/name"
# Labels that name a pod's workload, the widest first.
WORKLOAD_LABELS = {
    **dict.fromkeys(SKYPILOT_LABELS, SKYPILOT),
    _LEADER_WORKER_LABEL: "LeaderWorkerSet",
    _JOBSET_LABEL: "JobSet",
    "training.kubeflow.org/job-name": "PyTorchJob",
    "ray.io/cluster": "RayCluster",
    "volcano.sh/job-name": "VolcanoJob",
    "kueue.x-k8s.io/pod-group-name": "PodGroup",
    "batch.kubernetes.io/job-name": "Job",
    "job-name": "Job",
}
# Known to live in their pods' namespace and to stand for one workload. Any other owner must be read first.
_WORKLOAD_GROUPS = frozenset(
    {
        "",
        "apps",
        "batch",
        "batch.volcano.sh",
        "jobset.x-k8s.io",
        "kubeflow.org",
        "leaderworkerset.x-k8s.io",
        "ray.io",
        "trainer.kubeflow.org",
    }
)
_SCHEDULE_WORDS = ("Cron", "Scheduled", "ScaledJob")
_DEEPEST = 12  # Owner references can form a loop.


class RootOwner(msgspec.Struct, frozen=True, gc=False):
    """The topmost owner of a pod or Job, which identifies its workload."""

    key: str
    kind: str
    name: str
    reference: Reference | None  # the object to delete; None where there are only pods
    chain: tuple[str, ...] = ()  # UIDs of the owners, from the nearest up
    unread: Reference | None = None  # the first owner that has not been read

    @property
    def is_in_doubt(self) -> bool:
        """Whether its object is of a kind that may turn out to belong to the whole cluster."""
        return (
            self.unread is not None
            and self.unread is self.reference
            and self.unread.group not in _WORKLOAD_GROUPS
        )


def find_root_owner(
    member: Member,
    lookup: Callable[[str], Member | None],
    not_namespaced: Container[tuple[str, str]] = (),
    stands_in_for: Reference | None = None,
) -> RootOwner:
    """`not_namespaced` are the API versions and kinds that the cluster has in no namespace."""
    reached = None
    if not isinstance(member, Pod):
        reached = stands_in_for or Reference("batch/v1", "Job", member.name, member.uid)
    above, chain, unread = member.controller, list[str](), None
    while above and _may_be_root(above, reached) and len(chain) < _DEEPEST:
        chain.append(above.uid)
        owner = lookup(above.uid)
        if (
            owner is None
            and (above.api_version, above.kind) in not_namespaced
            and above.group not in _WORKLOAD_GROUPS
        ):
            chain.pop()
            break
        if owner is None:
            unread = above
            if reached in (None, stands_in_for) or above.group in _WORKLOAD_GROUPS:
                reached = _inferred_owner(member, above) or above
            break
        reached, above = above, owner.controller
    if reached is None:
        assert isinstance(member, Pod)
        return _root_from_labels(member)
    kind = "VolcanoJob" if (reached.group, reached.kind) == ("batch.volcano.sh", "Job") else reached.kind
    return RootOwner(
        job_key(member.namespace, kind, reached.name), kind, reached.name, reached, tuple(chain), unread
    )


def _may_be_root(owner: Reference, below: Reference | None) -> bool:
    """Deleting a schedule, a Node or whatever installed a DaemonSet would end far more than one workload."""
    if (below and below.kind == "DaemonSet") or any(word in owner.kind for word in _SCHEDULE_WORDS):
        return False
    return bool(owner.group) or owner.kind in ("Pod", "ReplicationController")


def _inferred_owner(member: Member, unread: Reference) -> Reference | None:
    """Infer from labels the owner of an owner that could not be read. Its UID stays unknown."""
    labels = member.labels
    if (name := labels.get(_LEADER_WORKER_LABEL)) and unread.kind in ("StatefulSet", "Pod"):
        return Reference("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name)
    if (name := labels.get(_JOBSET_LABEL)) and unread.kind == "Job":
        return Reference("jobset.x-k8s.io/v1alpha2", "JobSet", name)
    suffix = f"-{labels.get('pod-template-hash')}"
    if unread.kind == "ReplicaSet" and unread.name.endswith(suffix):
        return Reference("apps/v1", "Deployment", unread.name.removesuffix(suffix))
    return None


def _root_from_labels(pod: Pod) -> RootOwner:
    if not WORKLOAD_LABELS.keys().isdisjoint(pod.labels):
        for label, kind in WORKLOAD_LABELS.items():
            # People write `job-name` on unrelated pods. A Job also leaves its UID on those that it made.
            if (name := pod.labels.get(label)) and (label != "job-name" or "controller-uid" in pod.labels):
                shown = pod.annotation(SKYPILOT_CLUSTER) or name
                return RootOwner(job_key(pod.namespace, kind, name), kind, shown, None)
    return RootOwner(job_key(pod.namespace, "Pod", pod.name), "Pod", pod.name, None)
