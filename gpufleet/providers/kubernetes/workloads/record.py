"""The `Job` record of a workload."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from ipaddress import ip_address
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec

from gpufleet.providers.kubernetes.conventions import LAUNCH_ID_LABEL, QUEUE_LABELS
from gpufleet.providers.kubernetes.nodes.dra import DeviceIndex
from gpufleet.providers.kubernetes.nodes.hardware import Hardware
from gpufleet.providers.kubernetes.nodes.holders import card_memory, unit_held
from gpufleet.providers.kubernetes.nodes.record import Machine
from gpufleet.providers.kubernetes.resources import UNKNOWN_SIZE
from gpufleet.providers.kubernetes.workloads.pending_reasons import (
    PendingReasons,
    summarise_scheduler_message,
)
from gpufleet.providers.kubernetes.workloads.pods import STATIC_POD, Member, Pod, by_age
from gpufleet.providers.kubernetes.workloads.shares import Share
from gpufleet.providers.kubernetes.workloads.workload import BatchJob, Workload, ranked, representative_pod
from gpufleet.sdk import FINISHED, Demand, Hindrance, Job, JobStatus, Replica, node_id

LOST = "Lost"

_ANY_NODE = Hardware()
_node_id = lru_cache(maxsize=8192)(node_id)  # A node's replicas then share one string, too.
_size = attrgetter("gpus", "cpus", "memory_gib")  # of a demand


class JobBuilder(msgspec.Struct):
    provider: str
    dns_zone: str
    machine: Callable[[str], Machine | None]
    devices: DeviceIndex
    reasons: PendingReasons

    def build(self, workload: Workload, earlier: Job | None) -> Job:
        ranks = ranked(workload.pods)
        if len(ranks) > 1:
            workload = msgspec.structs.replace(workload, pods=tuple([pod for _, pod in ranks]))
        if _only_serves(workload):
            first = workload.pods[0]
            actions = _STATIC_ACTIONS if first.annotation(STATIC_POD) else _SERVING_ACTIONS
            return self._job(workload, ranks, earlier, "running", first.raw_status, actions)
        may_use_gpus = workload.batch_jobs or [pod for pod in workload.pods if pod.uses_gpus]
        lost = [pod for pod in workload.pods if self._is_lost(pod)] if may_use_gpus else []
        if lost:
            ranks = [(rank, _as_lost(pod) if self._is_lost(pod) else pod) for rank, pod in ranks]
            workload = msgspec.structs.replace(workload, pods=tuple([pod for _, pod in ranks]))
        pods, batch_jobs, root_job = workload.pods, workload.batch_jobs, workload.root_job
        live = [pod for pod in pods if pod.status not in FINISHED]
        missing = workload.missing_pods()
        status = workload.status(live, missing)
        ended = status in FINISHED
        active = not ended and status != "terminating"
        waits = active and (bool(missing) or any(pod.hindrance for pod in live))
        hindrance = self._hindrance(workload, live, missing) if waits else None
        if active and root_job and root_job.suspension:  # Its pods may still be ending.
            hindrance = self._kueue_reason(workload, root_job) or root_job.suspension
        demand = self._demand(live, missing) if waits else None
        representative = representative_pod(pods, live, status)
        reason = hindrance.message if hindrance else workload.failure() if status == "failed" else None
        is_lost = bool(lost) and status == "unknown"
        actions = _actions(
            logs=bool(pods) or active,
            shell="running" in [pod.status for pod in live],
            terminate=status != "terminating" and not (pods and pods[0].annotation(STATIC_POD)),
            deletable=bool(live) and status != "terminating" and not pods[0].annotation(STATIC_POD),
            switch=_switch(workload, hindrance) if active and batch_jobs else None,
        )
        return self._job(
            workload,
            ranks,
            earlier,
            status,
            LOST if is_lost else (root_job or representative or batch_jobs[0]).raw_status,
            actions,
            reason=_loss(lost, len(live)) if lost and not ended else reason,
            gpus=self._gpus(workload, live, missing) if may_use_gpus else 0,
            gpu_model=self._gpu_model(workload, demand) if may_use_gpus or demand else None,
            demand=demand,
            hindrance=hindrance,
            exit_code=representative.exit_code if representative and ended else None,
            finished_at=workload.finished_at() if ended else None,
            lease_expires_at=root_job.expires_at if root_job else None,
            enforces_own_lease=root_job is not None,
        )

    def _job(
        self,
        workload: Workload,
        ranks: Sequence[tuple[int, Pod]],
        earlier: Job | None,
        status: JobStatus,
        raw_status: str,
        actions: frozenset[str],
        **particulars: Any,
    ) -> Job:
        """Adds the fields that every workload has."""
        root, root_object = workload.root, workload.root_object
        pods, batch_jobs = workload.pods, workload.batch_jobs
        members: tuple[Member, ...] = ((root_object,) if root_object else ()) + pods[:1] + batch_jobs[:1]
        owner = launch_id = None
        for member in members:
            owner, launch_id = owner or member.owner, launch_id or member.labels.get(LAUNCH_ID_LABEL)
        parts = pods + batch_jobs
        if len(pods) == 1:
            started_at = pods[0].started_at
        else:
            started_at = min([pod.started_at for pod in pods if pod.started_at], default=None)
        carrier = root_object or (pods[0] if root.kind == "Pod" and pods else None)
        if isinstance(carrier, BatchJob):
            carrier = None
        return Job(
            provider=self.provider,
            key=root.key,
            name=root.name,
            kind=root.kind,
            status=status,
            raw_status=raw_status,
            namespace=members[0].namespace,
            queue=_queue(members),
            owner=owner,
            labels=members[0].labels or members[-1].labels,
            image=parts[0].image,
            replicas=self._replicas(ranks, earlier),
            created_at=(root_object or (min(parts, key=by_age) if len(parts) > 1 else parts[0])).created_at,
            started_at=started_at,
            carries_lease=carrier is not None,
            lease_note=carrier.lease if carrier else None,
            uid=parts[0].uid or None,
            launch_id=launch_id or None,
            actions=actions,
            handle=workload,
            **particulars,
        )

    def _replicas(self, ranks: Sequence[tuple[int, Pod]], earlier: Job | None) -> tuple[Replica, ...]:
        """A DaemonSet has thousands. Those without accelerators depend on nothing but their pod."""
        if earlier is None:
            return tuple(starmap(self._replica, ranks))
        known = {replica.name: replica for replica in earlier.replicas}
        replicas = []
        for rank, pod in ranks:
            old = known.get(pod.name)
            reusable = old and old.handle is pod and old.rank == rank and not pod.uses_gpus
            replicas.append(old if old and reusable else self._replica(rank, pod))
        return tuple(replicas)

    def _replica(self, rank: int, pod: Pod) -> Replica:
        uses_gpus = pod.uses_gpus
        holds = pod.holds and not (uses_gpus and self._is_lost(pod))
        return Replica(
            name=pod.name,
            rank=rank,
            status=pod.status,
            raw_status=pod.raw_status,
            node=_node_id(self.provider, pod.node) if pod.node else None,
            hostname=f"{_dashed(pod.ip)}.{pod.namespace}.pod.{self.dns_zone}" if pod.ip else None,
            gpus=(self._cards(pod) or 0) if holds and uses_gpus else 0,
            cpus=pod.cpus if holds else 0,
            memory_gib=pod.memory_gib if holds else 0,
            restarts=pod.restarts,
            exit_code=pod.exit_code,
            containers=pod.containers,
            handle=pod,
        )

    def _is_lost(self, pod: Pod) -> bool:
        """Nobody updates the status of a pod on a dead node, and that node's cards count as unavailable."""
        machine = self.machine(pod.node) if pod.uses_gpus and pod.holds else None
        return machine is not None and machine.health.status == "down"

    def _cards(self, pod: Pod) -> float | None:
        """What the pod asks for, in physical cards of its node."""
        if not pod.uses_gpus or pod.reserves is not None:
            return 0  # The fractions of a reservation are counted instead.
        machine = self.machine(pod.node)
        requested = _in_cards(pod.accelerators, pod.share, machine.hardware if machine else _ANY_NODE)
        if not pod.claims:
            return requested
        claimed = [self._claimed_cards(pod, name, machine) for name in pod.claims]
        if None in claimed:
            return requested or None
        # A request that DRA serves shows both as a request and as a claim.
        return _rounded(max(requested or 0, sum(filter(None, claimed))))

    def _claimed_cards(self, pod: Pod, name: str, machine: Machine | None) -> float | None:
        claim = self.devices.claim(pod.namespace, name)
        if claim is None or not claim.devices:
            return claim.asked if claim else None
        units = machine.devices.units if machine else {}
        held = sum(units[device][1].fraction if device in units else 1 for device in claim.devices)
        return held / max(1, len(claim.pods))

    def _gpus(self, workload: Workload, live: list[Pod], missing: list[tuple[BatchJob, int]]) -> float | None:
        pods: Sequence[Pod] = live
        if not live and not missing:  # It has ended: what it asked for while it ran.
            width = sum(job.width for job in workload.batch_jobs)
            pods = workload.pods[: width or None]
            missing = [] if pods else [(job, job.width) for job in workload.batch_jobs]
        asked = [self._cards(pod) for pod in pods]
        for job, count in missing:
            is_known = job.uses_gpus or not job.has_claims
            each = _in_cards(job.accelerators, job.share, _ANY_NODE) if is_known else None
            asked.append(each and count * each)
        return None if None in asked else _rounded(sum(filter(None, asked)))

    def _gpu_model(self, workload: Workload, demand: Demand | None) -> str | None:
        for pod in workload.pods:
            if pod.uses_gpus and (machine := self.machine(pod.node)):
                return machine.hardware.model
        if demand:
            return demand.gpu_model
        models = (job.demand.gpu_model for job in workload.batch_jobs if job.uses_gpus)
        return next(filter(None, models), None)

    def _demand(self, live: list[Pod], missing: list[tuple[BatchJob, int]]) -> Demand | None:
        """If replicas differ, as a launcher and its workers do, the demand is that of the largest."""
        waiting = []
        for pod in live:
            if demand := pod.demand:
                claimed = self._cards(pod) if pod.claims and not demand.gpus else None
                waiting.append((msgspec.structs.replace(demand, gpus=int(claimed)) if claimed else demand, 1))
        waiting += [(job.demand, count) for job, count in missing]
        if not waiting:
            return None
        largest = max((demand for demand, _ in waiting), key=_size)
        replicas = sum(count for demand, count in waiting if _size(demand) == _size(largest))
        return msgspec.structs.replace(largest, replicas=replicas)

    def _hindrance(
        self, workload: Workload, live: list[Pod], missing: list[tuple[BatchJob, int]]
    ) -> Hindrance | None:
        for job, _ in missing:
            if job.suspension:
                return self._kueue_reason(workload, job) or job.suspension
            if refusal := self.reasons.latest(job.uid, "controller"):
                return refusal
        for pod in live:
            if pod.hindrance:
                of_kueue = self._kueue_reason(workload, pod) if pod.hindrance.kind == "admission" else None
                return of_kueue or self._of_pod(pod, pod.hindrance)
        return None

    def _kueue_reason(self, workload: Workload, member: Member) -> Hindrance | None:
        # A stand-in's UID begins with its Workload's.
        subjects = (member.uid.partition("/")[0], *workload.root.chain)
        return next(filter(None, (self.reasons.latest(uid, "kueue") for uid in subjects)), None)

    def _of_pod(self, pod: Pod, hindrance: Hindrance) -> Hindrance:
        """The pod's own hindrance keeps the scheduler's full message, for the details."""
        if hindrance.kind != "placement":
            return hindrance
        scaling = self.reasons.latest(pod.uid, "autoscaler")
        if scaling and scaling.kind == "scaling":
            return msgspec.structs.replace(scaling, since=hindrance.since)
        summary = summarise_scheduler_message(hindrance.message)
        return msgspec.structs.replace(hindrance, message=summary, note=scaling and scaling.message)


def _only_serves(workload: Workload) -> bool:
    """Most of a cluster's workloads run without trouble and without accelerators, and need no analysis."""
    root = workload.root_object
    if workload.batch_jobs or (root and (root.deleting or isinstance(root, BatchJob))):
        return False
    return not [pod for pod in workload.pods if pod.status != "running" or pod.hindrance or pod.uses_gpus]


def _as_lost(pod: Pod) -> Pod:
    if pod.deleting:
        return pod
    return msgspec.structs.replace(pod, status="unknown", raw_status=LOST, hindrance=None)


def _loss(lost: Sequence[Pod], of: int) -> str:
    nodes = sorted({pod.node for pod in lost})
    where = f"its node {nodes[0]} is down" if len(nodes) == 1 else f"{len(nodes)} of its nodes are down"
    return f"lost: {where}" if len(lost) == of else f"{len(lost)} of {of} pods lost: {where}"


def _switch(workload: Workload, hindrance: Hindrance | None) -> str | None:
    """Whichever of suspend and resume applies: to a batch Job, or to anything that waits in Kueue."""
    if hindrance and hindrance.remedy and (workload.root_job or "Kueue" in hindrance.message):
        return hindrance.remedy
    return "suspend" if workload.root_job or workload.batch_jobs[0].stands_in_for else None


def _queue(members: Sequence[Member]) -> str | None:
    for member in members:
        for key in QUEUE_LABELS:
            if queue := member.labels.get(key):
                return queue
    return None


def _in_cards(
    accelerators: Sequence[tuple[str, int]], share: Share | None, hardware: Hardware
) -> float | None:
    """None where the node does not tell how large its shares are."""
    if share and (share.devices or not hardware.register):
        part = share.part_of(card_memory(hardware))
        return part and _rounded(part * (share.devices or sum(count for _, count in accelerators)))
    held = [(count, unit) for name, count in accelerators if (unit := unit_held(hardware, name, share))]
    if any(unit.fraction == UNKNOWN_SIZE for _, unit in held):
        return None
    return _rounded(sum(count * unit.fraction for count, unit in held))


def _rounded(cards: float) -> float:
    rounded = round(cards, 3)
    return int(rounded) if rounded == int(rounded) else rounded


def _dashed(ip: str) -> str:
    if ":" not in ip:
        return ip.replace(".", "-")
    try:  # In full, since a label cannot start or end with a dash.
        return ip_address(ip).exploded.replace(":", "-")
    except ValueError:
        return ip.replace(":", "-")


@cache
def _actions(
    *, logs: bool, shell: bool, terminate: bool, deletable: bool, switch: str | None
) -> frozenset[str]:
    allowed = {"logs": logs, "shell": shell, "terminate": terminate, "delete-replica": deletable}
    return frozenset(filter(None, (*(action for action in allowed if allowed[action]), switch)))


_STATIC_ACTIONS = _actions(logs=True, shell=True, terminate=False, deletable=False, switch=None)
_SERVING_ACTIONS = _actions(logs=True, shell=True, terminate=True, deletable=True, switch=None)
