"""A pod as one rented node, and what runs on it as a job."""

from datetime import datetime
from typing import NamedTuple

import msgspec

from gpufleet.providers.runpod.catalog import stopped_volume_per_hour
from gpufleet.providers.runpod.wrapper import STATE_VARIABLE, Stage
from gpufleet.sdk import (
    Action,
    Gpu,
    Job,
    JobStatus,
    Node,
    NodeStatus,
    Replica,
    Secret,
    canonical_name,
    job_id,
    node_id,
)
from gpufleet.sdk.catalog import spec
from gpufleet.sdk.cloud import split_name
from gpufleet.sdk.http import Fields

LAUNCH_VARIABLE = "GPUFLEET_LAUNCH_ID"
OWNER_VARIABLE = "GPUFLEET_OWNER"
SECRETS_VARIABLE = "GPUFLEET_SECRET_NAMES"
SSH_USER_VARIABLE = "SKYPILOT_RUNPOD_DOCKER_USERNAME"
LOG_SOURCES = ("container", "system")

_STATUSES: dict[str | None, NodeStatus] = {
    "PROVISIONING": "starting",
    "STARTING": "starting",
    "RUNNING": "ready",
    "EXITED": "stopped",
    "ERROR": "down",
}


class Pod(msgspec.Struct, frozen=True, kw_only=True):
    """The handle of both rows. Of the pod's variables, which hold secrets, it keeps four harmless ones."""

    id: str
    name: str
    raw_status: str | None
    gpu_type: str | None
    gpus: int | None
    tier: str | None
    rate: float | None
    region: str | None
    image: str | None
    disk_gb: float | None
    volume_gb: float | None  # 0 where it is known to have no volume
    volume_path: str | None
    network_volumes: tuple[str, ...]
    has_registry_login: bool
    cluster: str | None
    locked: bool
    created_at: datetime | None
    started_at: datetime | None
    launch_id: str | None
    owner: str | None
    state_folder: str | None  # set where the wrapper runs the command
    ssh_user: str | None

    @classmethod
    def read(cls, key: str, record: Fields) -> "Pod":
        gpu, mounts, env = record["gpu"], record["mounts"], record["env"]
        name, launch_id = split_name(record["name"].text or key)
        for secret_name in (env[SECRETS_VARIABLE].text or "").split():
            Secret(env[secret_name].text or "")  # From now on it is masked, also in the pod's log.
        has_only_cpus = record["cpu"].present and not gpu.present
        has_no_volume = mounts.is_object and not mounts["persistent"].present
        return cls(
            id=key,
            name=name,
            raw_status=record["status"].text,
            gpu_type=gpu["id"].text,
            gpus=0 if has_only_cpus else gpu["count"].gpu_count,
            tier=(record["cloud"].text or "").lower() or None,
            rate=record["cost"].amount,
            region=record["dataCenterId"].text,
            image=record["image"].text,
            disk_gb=record["disk"].amount,
            volume_gb=0 if has_no_volume else mounts["persistent"]["size"].amount,
            volume_path=mounts["persistent"]["path"].text,
            network_volumes=tuple(filter(None, (m["volumeId"].text for m in mounts["network"].members))),
            has_registry_login=record["registry"].present,
            cluster=record["cluster"]["id"].text,
            locked=bool(record["locked"].flag),
            created_at=record["createdAt"].time,
            started_at=record["startedAt"].time,
            launch_id=launch_id or env[LAUNCH_VARIABLE].text,  # The name can be changed in the console.
            owner=env[OWNER_VARIABLE].text,
            state_folder=env[STATE_VARIABLE].text,
            ssh_user=env[SSH_USER_VARIABLE].text,
        )

    @property
    def status(self) -> NodeStatus:
        return _STATUSES.get(self.raw_status, "unknown")

    @property
    def gone(self) -> bool:
        return self.raw_status == "TERMINATED"

    @property
    def halted(self) -> bool:
        return self.gone or self.status in ("stopped", "down")

    @property
    def stopped_rate(self) -> float | None:
        return None if self.volume_gb is None else stopped_volume_per_hour(self.volume_gb)

    @property
    def gpu_model(self) -> str | None:
        return canonical_name(self.gpu_type) if self.gpu_type else None

    @property
    def gpu_memory_gib(self) -> float | None:
        card = spec(self.gpu_model)
        return card.memory_gib if card else None


class PodObservation(NamedTuple):
    """What a pod's own record has, and the list of pods lacks."""

    address: str | None = None
    has_run: bool = False
    fault: str | None = None


def to_node(provider: str, pod: Pod, observation: PodObservation, job: Job | None) -> Node:
    stopped, ready = pod.status == "stopped", pod.status == "ready"
    # A stopped pod's record can keep the rate at which it ran.
    cost = pod.stopped_rate if stopped else pod.rate
    return Node(
        provider=provider,
        key=pod.id,
        name=pod.name,
        status=pod.status,
        raw_status=pod.raw_status,
        reason=_reason(pod),
        fault=observation.fault if ready else None,
        status_since=(pod.started_at or pod.created_at) if pod.status == "starting" else None,
        gpu_model=pod.gpu_model,
        cards=_cards(provider, pod, job),
        rented=True,
        cost_per_hour=cost,
        cost_source=None if cost is None else "list" if stopped else "billed",
        instance_type=pod.gpu_type,
        region=pod.region,
        address=observation.address if ready else None,
        owner=pod.owner,
        labels={"tier": pod.tier} if pod.tier else {},
        created_at=pod.created_at,
        launch_id=pod.launch_id,
        actions=_actions(pod),
        handle=pod,
    )


def to_job(provider: str, pod: Pod, stage: Stage | None) -> Job | None:
    """None for a halted pod, unless gpufleet gave it a command."""
    if pod.halted and not pod.state_folder:
        return None
    status, reason = _job_status(pod, stage)
    exit_code = stage.exit_code if stage else None
    replica = Replica(
        name=pod.name,
        status=status,
        raw_status=pod.raw_status,
        node=node_id(provider, pod.id),
        hostname=None if pod.raw_status == "PROVISIONING" else pod.id,
        gpus=0 if pod.halted or exit_code is not None else pod.gpus or 0,
        exit_code=exit_code,
        containers=LOG_SOURCES,
    )
    return Job(
        provider=provider,
        key=pod.id,
        name=pod.name,
        kind="Pod",
        status=status,
        raw_status=pod.raw_status,
        reason=reason,
        gpus=pod.gpus,
        gpu_model=pod.gpu_model,
        owner=pod.owner,
        image=pod.image,
        replicas=(replica,),
        exit_code=exit_code,
        created_at=pod.created_at,
        started_at=pod.started_at,
        launch_id=pod.launch_id,
        actions=frozenset({"logs", "shell"} if pod.status == "ready" else {"logs"}),
        handle=pod,
    )


def _job_status(pod: Pod, stage: Stage | None) -> tuple[JobStatus, str | None]:
    if stage and stage.exit_code is not None:
        return "failed" if stage.exit_code else "succeeded", f"exit code {stage.exit_code}"
    if pod.status != "ready":
        return "starting" if pod.status == "starting" else "unknown", None
    if not pod.state_folder:
        return "running", None
    if stage is None:
        return "unknown", "the pod has not yet told whether its command still runs"
    return ("running", None) if stage.started else ("starting", "waiting for its container or its files")


def _cards(provider: str, pod: Pod, job: Job | None) -> tuple[Gpu, ...] | None:
    if pod.gpus is None:
        return None
    return tuple(
        Gpu(
            index=index,
            state="unavailable" if pod.halted else "used",
            jobs=(job_id(provider, pod.id),) if job and job.gpus_held else (),
            memory_gib=pod.gpu_memory_gib,
        )
        for index in range(pod.gpus)
    )


def _reason(pod: Pod) -> str | None:
    if pod.cluster:
        return f"member of the cluster {pod.cluster}, which only RunPod's console can end"
    if pod.status == "stopped":
        return "stopped: only its volume bills"
    return "locked against stopping" if pod.locked else None


def _actions(pod: Pod) -> frozenset[Action]:
    applies: dict[Action, bool] = {
        "shell": pod.status == "ready",
        "terminate": not pod.cluster,
        "stop": pod.status in ("starting", "ready") and not (pod.cluster or pod.locked),
        "start": pod.halted and not pod.cluster,
    }
    return frozenset(action for action, does in applies.items() if does)
