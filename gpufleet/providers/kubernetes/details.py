"""What is fetched for one node or job: facts, events, conditions, annotations, and the object itself."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.api.reflector import Reflector
from gpufleet.providers.kubernetes.conventions import ZONE_KEYS
from gpufleet.providers.kubernetes.kinds import api_path, find_plural
from gpufleet.providers.kubernetes.nodes.faults import severity
from gpufleet.providers.kubernetes.nodes.labels import first
from gpufleet.providers.kubernetes.nodes.record import ListedNode
from gpufleet.providers.kubernetes.objects import LONG_AGO, Conditions, EventObject, Object
from gpufleet.providers.kubernetes.resources import GIB, accelerators
from gpufleet.providers.kubernetes.workloads.workload import Workload
from gpufleet.sdk import (
    Condition,
    Deadline,
    Details,
    Event,
    Fact,
    Job,
    Node,
    ProviderError,
    Rejected,
    Replica,
    Target,
)

MOST_SUBJECTS = 8  # Each takes a request; pods in trouble go first.
MOST_EVENTS = 100
MOST_MANIFESTS = 64
_NODE_LABELS = {
    "Zone": ZONE_KEYS,
    "Pool": (
        "cloud.google.com/gke-nodepool",
        "eks.amazonaws.com/nodegroup",
        "karpenter.sh/nodepool",
        "kubernetes.azure.com/agentpool",
    ),
    "Driver": ("nvidia.com/cuda.driver-version.full",),
}
_BAD_FOR_JOBS = {
    ("Failed", "True"),
    ("FailureTarget", "True"),
    ("PodScheduled", "False"),
    ("ReplicaFailure", "True"),
}


class _Subject(Object, frozen=True):
    status: Conditions = Conditions()


def describe(client: Client, target: Target, deadline: Deadline) -> Details:
    if isinstance(target, Node):
        facts, namespace = dict(_node_facts(target)), None
        selectors = [f"involvedObject.kind=Node,involvedObject.name={target.key}"]
    else:
        facts, namespace = dict(_job_facts(target)), target.namespace
        selectors = [f"involvedObject.uid={uid}" for uid in _subjects(target.handle)]
    path, events = api_path("v1", "events", namespace), list[EventObject]()
    try:
        for selector in selectors:
            events += Reflector(client, path, EventObject, {"fieldSelector": selector}).items(deadline)
    except ApiError as error:
        facts["Events"] = f"cannot be read: {error.cause}"
    events.sort(key=lambda event: event.last_seen or LONG_AGO)
    subject = _Subject()
    try:
        subject = client.get(next(_paths(client, target, None, deadline)), _Subject, deadline)
    except ProviderError as error:
        facts["Conditions"] = f"cannot be read: {error.cause}"
    shown = [Fact(label=label, value=value) for label, value in facts.items() if value]
    return Details(
        facts=shown,
        events=[_event(event) for event in events[-MOST_EVENTS:]],
        conditions=list(_conditions(subject.status, is_node=isinstance(target, Node))),
        annotations=subject.metadata.annotations,
    )


def manifest(client: Client, target: Target, replica: Replica | None, deadline: Deadline) -> object:
    """As `kubectl get -o yaml` shows it. Pods that no object groups come as a List."""
    try:
        found = [
            client.get(path, dict[str, Any], deadline)
            for path in islice(_paths(client, target, replica, deadline), MOST_MANIFESTS)
        ]
    except ApiError as error:
        if error.reason == "NotFound":
            raise Rejected(f"{(replica or target).name} is gone") from None
        raise
    for item in found:
        item.get("metadata", {}).pop("managedFields", None)
    return found[0] if len(found) == 1 else {"apiVersion": "v1", "kind": "List", "items": found}


def _paths(client: Client, target: Target, replica: Replica | None, deadline: Deadline) -> Iterator[str]:
    if isinstance(target, Node):
        yield api_path("v1", "nodes", name=target.key)
    elif (root := target.handle.root.reference) and not replica:
        plural = find_plural(client, root.api_version, root.kind, deadline)
        yield api_path(root.api_version, plural, target.namespace, root.name)
    else:
        yield from (
            api_path("v1", "pods", target.namespace, it.name)
            for it in ([replica] if replica else target.replicas)
        )


def _conditions(status: Conditions, *, is_node: bool) -> Iterator[Condition]:
    for one in status.conditions or ():
        is_bad = (
            (severity(one) or (one.type == "Ready" and one.status != "True"))
            if is_node
            else (one.type, one.status) in _BAD_FOR_JOBS
        )
        yield Condition(
            type=one.type,
            status=one.status,
            reason=one.reason,
            message=one.message,
            since=one.last_transition_time,
            warning=bool(is_bad),
        )


def _event(event: EventObject) -> Event:
    return Event(
        at=event.last_seen,
        reason=event.reason,
        message=event.message,
        subject=event.involved_object.name,
        warning=event.type == "Warning",
        count=event.series.count if event.series else event.count,
    )


def _node_facts(node: Node) -> Iterator[tuple[str, str | None]]:
    handle: ListedNode = node.handle
    allocatable = handle.allocatable
    yield "Model label", "=".join(handle.model_label or ())
    yield "Device class", handle.device_class
    sizes = [f"{count} {name}" for name, count in accelerators(allocatable)]
    sizes += [f"{allocatable['cpu']:g} CPUs"] if "cpu" in allocatable else []
    sizes += [f"{allocatable['memory'] / GIB:.0f} GiB"] if "memory" in allocatable else []
    yield "Allocatable", ", ".join(sizes)
    yield "Taints", ", ".join(f"{taint}:{taint.effect}" for taint in handle.taints)
    yield from ((label, first(node.labels, *keys)) for label, keys in _NODE_LABELS.items())
    yield "Exporter", f"{handle.exporter.namespace}/{handle.exporter.pod}" if handle.exporter else None


def _job_facts(job: Job) -> Iterator[tuple[str, str | None]]:
    workload: Workload = job.handle
    root, root_object, pods = workload.root, workload.root_object, workload.pods
    manager = root_object.controller if root_object else None
    verdicts = (pod.hindrance.message for pod in pods if pod.hindrance and pod.hindrance.kind == "placement")
    yield "Scheduler", next(verdicts, None)
    yield "API", root.reference.api_version if root.reference else None
    yield "Started by", f"{manager.kind} {manager.name}" if manager else None
    yield "Queue", job.queue
    requests = {pod.accelerators for pod in pods} | {batch.accelerators for batch in workload.batch_jobs}
    amounts = sorted(f"{count} {name}" for one in requests for name, count in one)
    yield "Each pod asks for", " or ".join(amounts)
    if (batch := workload.root_job) and batch.completions is not None:
        yield "Completions", f"{batch.succeeded} of {batch.completions}, {batch.parallelism} at a time"
    yield "Priority", "below zero: others can preempt it" if any(pod.preemptible for pod in pods) else None


def _subjects(workload: Workload) -> list[str]:
    root = workload.root
    pods = sorted(workload.pods, key=lambda pod: pod.hindrance is None and pod.status != "failed")
    controllers = [*root.chain, *(job.uid for job in workload.batch_jobs[:2])]
    return list(dict.fromkeys([*controllers, *(pod.uid for pod in pods)]))[:MOST_SUBJECTS]
