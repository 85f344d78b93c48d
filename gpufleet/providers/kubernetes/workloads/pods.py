"""The fields that are kept of each pod."""

import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec

from gpufleet.providers.kubernetes.conventions import COMPLETION_INDEX, DEFAULT_CONTAINER
from gpufleet.providers.kubernetes.objects import LONG_AGO, Metadata, PodObject, PodSpec, Reference
from gpufleet.providers.kubernetes.resources import GIB, accelerators, pod_requests
from gpufleet.providers.kubernetes.workloads.constraints import read_demand
from gpufleet.providers.kubernetes.workloads.pod_status import kubectl_status, pod_hindrance, pod_status
from gpufleet.sdk import FINISHED, Demand, Hindrance, JobStatus

SKYPILOT_CLUSTER = "skypilot-cluster-name"  # as a label, its name in the cloud; as an annotation, as typed
SKYPILOT_MANAGED_JOB = "skypilot-managed-job-id"
STATIC_POD = "kubernetes.io/config.mirror"
_KEPT_ANNOTATIONS = (SKYPILOT_CLUSTER, SKYPILOT_MANAGED_JOB, COMPLETION_INDEX, STATIC_POD)
_EXPORTER_NAMES = frozenset({"dcgm-exporter", "nvidia-dcgm-exporter"})
_EXPORTER_PORT = 9400
_RUNTIME_LAYERS = re.compile(r"^.*(container process|container init): |: unknown$")


class Exporter(NamedTuple):
    namespace: str
    pod: str
    port: int


class Member(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """Any part of a workload: a pod, or a controller above it."""

    uid: str
    namespace: str
    name: str
    labels: Mapping[str, str]
    owner: str | None  # the person or team
    controller: Reference | None
    created_at: datetime | None
    deleting: bool


class Pod(Member, frozen=True, kw_only=True, gc=False):
    annotations: Mapping[str, str] | None
    node: str  # empty until it is placed
    status: JobStatus
    raw_status: str
    accelerators: tuple[tuple[str, int], ...]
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
    exporter: Exporter | None  # set on a running dcgm-exporter

    @property
    def finished(self) -> bool:
        return self.status in FINISHED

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


def read_pod(item: PodObject, owner_labels: Sequence[str]) -> Pod:
    metadata, spec, state = item.metadata, item.spec, item.status
    requests, status, raw_status = pod_requests(spec), pod_status(item), kubectl_status(item)
    containers = container_names(spec, metadata.annotations.get(DEFAULT_CONTAINER))
    exit_code, finished_at = _outcome(item) if status in FINISHED else (None, None)
    noted = metadata.annotations
    return Pod(
        uid=metadata.uid,
        namespace=sys.intern(metadata.namespace),
        name=metadata.name,
        labels=metadata.labels,
        owner=read_owner(metadata, owner_labels),
        controller=metadata.controller,
        created_at=metadata.creation_timestamp,
        deleting=metadata.deletion_timestamp is not None,
        annotations={key: noted[key] for key in _KEPT_ANNOTATIONS if key in noted} or None if noted else None,
        node=sys.intern(spec.node_name),
        status=status,
        raw_status=sys.intern(raw_status),
        accelerators=accelerators(requests),
        claims=_claim_names(item),
        cpus=requests.get("cpu", 0),
        memory_gib=requests.get("memory", 0) / GIB,
        preemptible=spec.priority < 0,
        ip=state.pod_ip,
        image=main_image(spec, containers),
        containers=containers,
        restarts=sum([it.restart_count for it in state.init_container_statuses + state.container_statuses]),
        exit_code=exit_code,
        failure=_failure(item, raw_status) if status == "failed" else None,
        started_at=state.start_time,
        finished_at=finished_at,
        demand=read_demand(spec, requests) if status == "queued" else None,
        hindrance=pod_hindrance(item) if status in ("queued", "starting", "running") else None,
        exporter=_exporter(item) if status == "running" else None,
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
    if _EXPORTER_NAMES.isdisjoint((labels.get("app"), labels.get("app.kubernetes.io/name"))):
        return None
    ports = (port for container in item.spec.containers for port in container.ports)
    port = next((port.container_port for port in ports if port.name.endswith("metrics")), _EXPORTER_PORT)
    return Exporter(item.metadata.namespace, item.metadata.name, port)
