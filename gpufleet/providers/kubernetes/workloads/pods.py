"""What is kept of each pod: its fields, its STATUS as kubectl shows it, and what keeps it from running."""

import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, TypeVar

import msgspec

from gpufleet.providers.kubernetes.conventions import (
    COMPLETION_INDEX,
    DEFAULT_CONTAINER,
    KUEUE_QUEUE_LABEL,
    LEASE_ANNOTATION,
)
from gpufleet.providers.kubernetes.objects import (
    LONG_AGO,
    ContainerStatus,
    Metadata,
    PodObject,
    PodSpec,
    Reference,
    Terminated,
)
from gpufleet.providers.kubernetes.resources import GIB, accelerators, pod_requests
from gpufleet.providers.kubernetes.workloads.constraints import read_demand
from gpufleet.providers.kubernetes.workloads.pending_reasons import read_scheduler_message
from gpufleet.providers.kubernetes.workloads.shares import Share, read_share, reservation_group
from gpufleet.sdk import FINISHED, Demand, Hindrance, HindranceKind, JobStatus

SKYPILOT_CLUSTER = "skypilot-cluster-name"  # as a label, its name in the cloud; as an annotation, as typed
SKYPILOT_MANAGED_JOB = "skypilot-managed-job-id"
STATIC_POD = "kubernetes.io/config.mirror"
_KEPT_ANNOTATIONS = (SKYPILOT_CLUSTER, SKYPILOT_MANAGED_JOB, COMPLETION_INDEX, STATIC_POD)
_EXPORTER_NAMES = frozenset({"dcgm-exporter", "nvidia-dcgm-exporter", "gke-managed-dcgm-exporter"})
_EXPORTER_PORT, _AMD_EXPORTER_PORT = 9400, 5000
_CLOUDWATCH_OPERATOR = "amazon-cloudwatch-agent-operator"
_RUNTIME_LAYERS = re.compile(r"^.*(container process|container init): |: unknown$")

_STATUSES: dict[str, JobStatus] = {"Running": "running", "Succeeded": "succeeded", "Failed": "failed"}
_WAITING_KINDS: dict[str, HindranceKind] = {
    "ErrImagePull": "image",
    "ImagePullBackOff": "image",
    "ErrImageNeverPull": "image",
    "InvalidImageName": "image",
    "ImageInspectError": "image",
    "RegistryUnavailable": "image",
    "SignatureValidationFailed": "image",
    "CreateContainerConfigError": "setup",
    "CreateContainerError": "setup",
    "RunContainerError": "setup",
    "CrashLoopBackOff": "crash",
}

ValueT = TypeVar("ValueT")


class Exporter(NamedTuple):
    namespace: str
    pod: str
    port: int
    tls: bool = False


class Member(msgspec.Struct, frozen=True, gc=False):
    """Any part of a workload: a pod, or a controller above it."""

    uid: str
    namespace: str
    name: str
    labels: Mapping[str, str]
    owner: str | None  # the person or team
    controller: Reference | None
    created_at: datetime | None
    deleting: bool
    lease: str | None


class Pod(Member, frozen=True, gc=False):
    annotations: Mapping[str, str] | None
    node: str  # empty until it is placed
    status: JobStatus
    raw_status: str
    accelerators: tuple[tuple[str, int], ...]
    share: Share | None
    reserves: str | None  # for a pod that holds a card for others' fractions, their group
    claims: tuple[str, ...]  # names of ResourceClaims; empty for one that is not created yet
    cpus: float
    memory_gib: float
    preemptible: bool
    ip: str
    image: str | None
    containers: tuple[str, ...]
    restarts: int
    exit_code: int | None
    failure: str | None
    started_at: datetime | None
    finished_at: datetime | None
    demand: Demand | None  # while it has no node
    hindrance: Hindrance | None
    exporter: Exporter | None  # set on a running exporter of GPU metrics

    @property
    def finished(self) -> bool:
        return self.status in FINISHED

    @property
    def uses_gpus(self) -> bool:
        return bool(self.accelerators or self.claims or self.share)

    @property
    def holds(self) -> bool:
        """Whether the scheduler counts it against a node."""
        return bool(self.node) and self.status not in FINISHED

    def annotation(self, key: str) -> str | None:
        return self.annotations.get(key) if self.annotations else None


def by_age(member: Member) -> tuple[datetime, str]:
    return member.created_at or LONG_AGO, member.name


def read_owner(metadata: Metadata, owner_labels: Sequence[str]) -> str | None:
    labels, annotations = metadata.labels, metadata.annotations
    for key in owner_labels:
        if (key in labels or key in annotations) and (owner := labels.get(key) or annotations.get(key)):
            return owner
    return None


@lru_cache(maxsize=512)
def _shared(value: ValueT) -> ValueT:
    """An equal one that is in memory already. Pods that were made together have the same sizes and times."""
    return value


def read_pod(item: PodObject, owner_labels: Sequence[str]) -> Pod:
    metadata, spec, state = item.metadata, item.spec, item.status
    requests, status, raw_status = pod_requests(spec), pod_status(item), kubectl_status(item)
    containers = container_names(spec, metadata.annotations.get(DEFAULT_CONTAINER))
    exit_code, finished_at = _outcome(item) if status in FINISHED else (None, None)
    noted, asked, share = metadata.annotations, accelerators(requests), read_share(metadata, requests)
    annotations = {key: noted[key] for key in _KEPT_ANNOTATIONS if key in noted} if noted else None
    # By position: Python passes this many keywords in a dict, which was a third of the time to read a pod.
    return Pod(
        metadata.uid,
        sys.intern(metadata.namespace),
        metadata.name,
        metadata.labels,
        read_owner(metadata, owner_labels),
        metadata.controller,
        _shared(metadata.creation_timestamp),
        metadata.deletion_timestamp is not None,
        noted.get(LEASE_ANNOTATION),
        annotations or None,
        sys.intern(spec.node_name),
        status,
        sys.intern(raw_status),
        _shared(asked),
        share,
        reservation_group(metadata) if asked else None,
        _claim_names(item),
        requests.get("cpu", 0),
        _shared(requests.get("memory", 0) / GIB),
        spec.priority < 0,
        state.pod_ip,
        main_image(spec, containers),
        containers,
        sum([it.restart_count for it in state.init_container_statuses + state.container_statuses]),
        exit_code,
        _failure(item, raw_status) if status == "failed" else None,
        _shared(state.start_time),
        finished_at,
        read_demand(spec, requests, share) if status == "queued" else None,
        pod_hindrance(item) if status in ("queued", "starting", "running") else None,
        _exporter(item) if status == "running" else None,
    )


def container_names(spec: PodSpec, default: str | None = None) -> tuple[str, ...]:
    """Empty where there is no choice. The default comes first, as kubectl picks it."""
    if len(spec.containers) + len(spec.init_containers) < 2:
        return ()
    names = [container.name for container in (*spec.containers, *spec.init_containers)]
    return tuple(sorted(names, key=lambda name: name != default))


def main_image(spec: PodSpec, names: Sequence[str] = ()) -> str | None:
    for container in spec.containers:
        if container.image and (not names or container.name == names[0]):
            return sys.intern(container.image)
    return None


def _claim_names(item: PodObject) -> tuple[str, ...]:
    extended = item.status.extended_resource_claim_status
    if not item.spec.resource_claims and extended is None:
        return ()
    generated = {claim.name: claim.resource_claim_name for claim in item.status.resource_claim_statuses}
    claims = (*item.spec.resource_claims, *([extended] if extended else []))
    return tuple(claim.resource_claim_name or generated.get(claim.name) or "" for claim in claims)


def _outcome(item: PodObject) -> tuple[int | None, datetime | None]:
    """The first exit code that is not 0, and when the last container ended."""
    sidecars = {container.name for container in item.spec.init_containers if container.is_sidecar}
    parts = (*item.status.init_container_statuses, *item.status.container_statuses)
    endings = [part.state.terminated for part in parts if part.state.terminated and part.name not in sidecars]
    success = 0 if item.status.phase == "Succeeded" else None
    exit_code = next((ending.exit_code for ending in endings if ending.exit_code), success)
    return exit_code, max((ending.finished_at for ending in endings if ending.finished_at), default=None)


def _failure(item: PodObject, raw_status: str) -> str:
    """A command that could not start leaves no log: only the runtime's error names the cause."""
    endings = (part.state.terminated for part in item.status.container_statuses)
    unstarted = next((it.message for it in endings if it and it.reason == "StartError"), "")
    cause = item.status.message or _RUNTIME_LAYERS.sub("", unstarted)
    return f"{raw_status}: {cause}".removesuffix(": ")


def _exporter(item: PodObject) -> Exporter | None:
    labels = item.metadata.labels
    app, name = labels.get("app", ""), labels.get("app.kubernetes.io/name")
    is_amds = app.endswith("amdgpu-metrics-exporter") or (
        name == "metrics-exporter"  # which anyone's may be called
        and any("device-metrics-exporter" in (it.image or "") for it in item.spec.containers)
    )
    if not is_amds and _EXPORTER_NAMES.isdisjoint((app, name)):
        return None
    usual = _AMD_EXPORTER_PORT if is_amds else _EXPORTER_PORT
    ports = (port for container in item.spec.containers for port in container.ports)
    port = next((port.container_port for port in ports if port.name.endswith("metrics")), usual)
    tls = labels.get("app.kubernetes.io/managed-by") == _CLOUDWATCH_OPERATOR
    return Exporter(item.metadata.namespace, item.metadata.name, port, tls)


def pod_status(pod: PodObject) -> JobStatus:
    phase = pod.status.phase
    if pod.metadata.deletion_timestamp and phase not in ("Succeeded", "Failed"):
        return "terminating"
    if phase == "Pending":
        return "starting" if pod.spec.node_name else "queued"
    return _STATUSES.get(phase, "unknown")


def kubectl_status(pod: PodObject) -> str:
    state = pod.status
    if pod.metadata.deletion_timestamp:
        if state.reason == "NodeLost":
            return "Unknown"
        if state.phase not in ("Succeeded", "Failed"):
            return "Terminating"
    word = state.reason or state.phase
    unscheduled = None if pod.spec.node_name else state.condition("PodScheduled", "False")
    if unscheduled and unscheduled.reason == "SchedulingGated":
        word = unscheduled.reason
    if state.init_container_statuses and (initialising := _init_status(pod)):
        word = initialising
        if not state.condition("Initialized", "True"):
            return word
    return _containers_status(pod, word)


def _init_status(pod: PodObject) -> str | None:
    sidecars = {container.name for container in pod.spec.init_containers if container.is_sidecar}
    for position, container in enumerate(pod.status.init_container_statuses):
        ended, waiting = container.state.terminated, container.state.waiting
        if (ended and ended.exit_code == 0) or (container.name in sidecars and container.started):
            continue
        if ended:
            return f"Init:{_ending(ended)}"
        if waiting and waiting.reason not in ("", "PodInitializing"):
            return f"Init:{waiting.reason}"
        return f"Init:{position}/{len(pod.spec.init_containers)}"
    return None


def _containers_status(pod: PodObject, word: str) -> str:
    any_running, failure = False, None
    for container in reversed(pod.status.container_statuses):
        state = container.state
        if state.waiting and state.waiting.reason:
            word = state.waiting.reason
        elif state.terminated:
            word = _ending(state.terminated)
            failure = word if state.terminated.exit_code else failure
        elif container.ready and state.running:
            any_running = True
    if word != "Completed":
        return word
    if any_running and pod.status.condition("Ready", "True"):
        return "Running"
    # As newer servers do; 1.34 shows `Completed` even if a later container failed.
    return failure or ("NotReady" if any_running else word)


def _ending(ended: Terminated) -> str:
    return ended.reason or (f"Signal:{ended.signal}" if ended.signal else f"ExitCode:{ended.exit_code}")


def pod_hindrance(pod: PodObject) -> Hindrance | None:
    """For a pod that has not finished."""
    if not pod.spec.node_name:
        return _scheduling_hindrance(pod)
    for container in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if found := _container_trouble(container):
            unready = pod.status.condition("Ready", "False")
            since = unready.last_transition_time if unready else pod.status.start_time
            return Hindrance(kind=found[0], message=found[1], since=since)
    return None


def _scheduling_hindrance(pod: PodObject) -> Hindrance:
    created = pod.metadata.creation_timestamp
    if gates := ", ".join(gate.name for gate in pod.spec.scheduling_gates):
        queue = pod.metadata.labels.get(KUEUE_QUEUE_LABEL)
        message = awaiting_kueue(queue) if queue else f"held by the scheduling gate {gates}"
        return Hindrance(kind="admission", message=message, since=created)
    verdict = pod.status.condition("PodScheduled", "False")
    if verdict is None:
        return Hindrance(kind="placement", message="the scheduler has not looked at it yet", since=created)
    kind, message = read_scheduler_message(verdict.message or verdict.reason)
    return Hindrance(kind=kind, message=message, since=verdict.last_transition_time or created)


def awaiting_kueue(queue: str) -> str:
    return f"Kueue has not admitted it from the queue {queue}"


def _container_trouble(container: ContainerStatus) -> tuple[HindranceKind, str] | None:
    waiting, ended = container.state.waiting, container.state.terminated
    kind = _WAITING_KINDS.get(waiting.reason) if waiting else None
    if waiting and kind and kind != "crash":
        return kind, f"{waiting.reason}: {waiting.message}".removesuffix(": ")
    # Between two restarts, a crashing container shows as ended rather than as waiting.
    if kind or (ended and ended.exit_code and container.restart_count):
        last = ended or container.last_state.terminated
        how = f", last with exit code {last.exit_code} ({_ending(last)})" if last else ""
        return "crash", f"CrashLoopBackOff: container {container.name} keeps ending{how}"
    return None
