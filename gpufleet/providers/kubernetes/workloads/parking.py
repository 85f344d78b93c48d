"""Pods that are left out of the workloads while jobs without GPUs are hidden. On most clusters, most are."""

from gpufleet.providers.kubernetes.conventions import LAUNCH_ID_LABEL
from gpufleet.providers.kubernetes.workloads.owners import WORKLOAD_LABELS
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod
from gpufleet.providers.kubernetes.workloads.workload import BatchJob

# All pods of such a controller come from one template, so one without GPUs speaks for the rest.
_UNIFORM_KINDS = frozenset({"DaemonSet", "Node", "ReplicaSet", "ReplicationController", "StatefulSet"})
_KEEPING_LABELS = frozenset({*WORKLOAD_LABELS, LAUNCH_ID_LABEL})


class Parking:
    """A namespace is opened for good once something in it might share a shown workload with a parked pod."""

    def __init__(self, *, is_used: bool) -> None:
        self.is_used = is_used
        self._open: set[str] = set()

    def takes(self, member: Member) -> bool:
        return self.is_used and member.namespace not in self._open and _is_plain(member)

    def opens_namespace(self, member: Member) -> bool:
        opens = self.is_used and member.namespace not in self._open and _may_have_parked_parts(member)
        if opens:
            self._open.add(member.namespace)
        return opens


def _is_plain(member: Member) -> bool:
    if not isinstance(member, Pod) or member.uses_gpus or member.lease:
        return False
    is_uniform = member.controller is None or member.controller.kind in _UNIFORM_KINDS
    return is_uniform and _KEEPING_LABELS.isdisjoint(member.labels)


def _may_have_parked_parts(member: Member) -> bool:
    if isinstance(member, BatchJob):
        may_use_gpus = member.uses_gpus or member.has_claims
        return member.stands_in_for is not None or (member.controller is not None and may_use_gpus)
    if not isinstance(member, Pod):
        return member.lease is not None or LAUNCH_ID_LABEL in member.labels
    # A Job's own owner is judged when the Job is read, and nothing above a DaemonSet is a workload.
    has_owner = member.controller is not None and member.controller.kind not in ("Job", "DaemonSet", "Node")
    return has_owner and (member.uses_gpus or LAUNCH_ID_LABEL in member.labels)
