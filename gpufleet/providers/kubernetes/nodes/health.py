"""Whether a node takes new pods, and why not."""

from datetime import datetime
from typing import NamedTuple

from gpufleet.providers.kubernetes.objects.nodes import NodeObject
from gpufleet.sdk import CardState, NodeStatus

CORDON_TAINT = "node.kubernetes.io/unschedulable"
_DOWN_TAINTS = frozenset(
    f"node.kubernetes.io/{name}" for name in ("not-ready", "unreachable", "out-of-service")
)
_LEAVING_TAINTS = frozenset({"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"})
_BAD_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


class Health(NamedTuple):
    status: NodeStatus
    idle: CardState  # the state of a card that nobody holds
    reason: str | None = None
    since: datetime | None = None


def read_health(node: NodeObject) -> Health:
    ready = node.status.condition("Ready")
    taints = [taint for taint in node.spec.taints if taint.repels and not taint.marks_gpus]
    keys = {taint.key for taint in taints}
    if ready and ready.status != "True":
        cause = ready.message or ready.reason or f"its Ready condition is {ready.status}"
        return Health("down", "unavailable", f"not ready: {cause}", ready.last_transition_time)
    if down := keys & _DOWN_TAINTS:
        return Health("down", "unavailable", f"taint {min(down)}")
    if node.metadata.deletion_timestamp or keys & _LEAVING_TAINTS:
        since = node.metadata.deletion_timestamp
        return Health("terminating", "unavailable", "being removed from the cluster", since)
    if node.spec.unschedulable or CORDON_TAINT in keys:
        return Health("cordoned", "unavailable", "cordoned")
    if taints:
        return Health("ready", "unavailable", f"reserved by taint {', '.join(map(str, taints))}")
    if ready is None:
        return Health("unknown", "unknown", "its kubelet has not reported yet")
    return Health("ready", "free")


def pressures(node: NodeObject) -> list[str]:
    return [name for name in _BAD_CONDITIONS if node.status.condition(name, "True")]


def kubectl_status(node: NodeObject) -> str:
    ready = node.status.condition("Ready")
    word = "Unknown" if ready is None else "Ready" if ready.status == "True" else "NotReady"
    return f"{word},SchedulingDisabled" if node.spec.unschedulable else word
