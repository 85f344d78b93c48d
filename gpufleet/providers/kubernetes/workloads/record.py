"""The `Job` record of a workload."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from ipaddress import ip_address
from operator import attrgetter

import msgspec

from gpufleet.providers.kubernetes.conventions import LAUNCH_ID_LABEL, QUEUE_LABELS
from gpufleet.providers.kubernetes.nodes.dra import DeviceIndex
from gpufleet.providers.kubernetes.nodes.record import Machine
from gpufleet.providers.kubernetes.resources import Unit, nominal_unit
from gpufleet.providers.kubernetes.workloads.pending_reasons import (
    PendingReasons,
    summarise_scheduler_message,
)
from gpufleet.providers.kubernetes.workloads.pods import STATIC_POD, Member, Pod, by_age
from gpufleet.providers.kubernetes.workloads.workload import BatchJob, Workload, ranked, representative_pod
from gpufleet.sdk import FINISHED, Action, Demand, Hindrance, Job, Replica, node_id

_node_id = lru_cache(maxsize=8192)(node_id)  # A node's replicas then share one string, too.
_size = attrgetter("gpus", "cpus", "memory_gib")  # of a demand


@dataclass
class JobBuilder:
    provider: str
    dns_zone: str
    machine: Callable[[str], Machine | None]
    devices: DeviceIndex
    reasons: PendingReasons

    def build(self, workload: Workload, earlier: Job | None) -> Job:
        """It runs for every workload of a cluster, so what only a waiting or ended one needs is skipped."""
        ranks = ranked(workload.pods)
        if len(ranks) > 1:
            workload = workload._replace(pods=tuple([pod for _, pod in ranks]))
        root, root_object, pods, batch_jobs = workload
        live = [pod for pod in pods if pod.status not in FINISHED]
        missing = workload.missing_pods()
        status = workload.status(live, missing)
        ended = status in FINISHED
        active = not ended and status != "terminating"
        waits = active and (bool(missing) or any(pod.hindrance for pod in live))
        hindrance = self._hindrance(workload, live, missing) if waits else None
        demand = self._demand(live, missing) if waits else None
        members: tuple[Member, ...] = ((root_object,) if root_object else ()) + pods[:1] + batch_jobs[:1]
        owner = launch_id = None
        for member in members:
            owner, launch_id = owner or member.owner, launch_id or member.labels.get(LAUNCH_ID_LABEL)
        root_job, representative = workload.root_job, representative_pod(pods, live, status)
        may_use_gpus = batch_jobs or [pod for pod in pods if pod.accelerators or pod.claims]
        parts, starts = pods + batch_jobs, [pod.started_at for pod in pods if pod.started_at]
        return Job(
            provider=self.provider,
            key=root.key,
            name=root.name,
            kind=root.kind,
            status=status,
            raw_status=(root_job or representative or batch_jobs[0]).raw_status,
            reason=hindrance.message if hindrance else workload.failure() if status == "failed" else None,
            namespace=members[0].namespace,
            queue=_queue(members),
            owner=owner,
            labels=members[0].labels or members[-1].labels,
            gpus=self._gpus(workload, live, missing) if may_use_gpus else 0,
            gpu_model=self._gpu_model(workload, demand) if may_use_gpus or demand else None,
            image=(pods or batch_jobs)[0].image,
            replicas=self._replicas(ranks, earlier),
            demand=demand,
            hindrance=hindrance,
            exit_code=representative.exit_code if representative and ended else None,
            created_at=(root_object or (min(parts, key=by_age) if len(parts) > 1 else parts[0])).created_at,
            started_at=min(starts) if starts else None,
            finished_at=workload.finished_at() if ended else None,
            lease_expires_at=root_job.expires_at if root_job else None,
            enforces_own_lease=root_job is not None,
            launch_id=launch_id or None,
            actions=_actions(
                logs=bool(pods) or active,
                shell="running" in [pod.status for pod in live],
                terminate=status != "terminating" and not (pods and pods[0].annotation(STATIC_POD)),
            ),
            handle=workload,
        )

    def _replicas(self, ranks: Sequence[tuple[int, Pod]], earlier: Job | None) -> tuple[Replica, ...]:
        """A DaemonSet has thousands. Those without accelerators depend on nothing but their pod."""
        known = {replica.name: replica for replica in earlier.replicas} if earlier else {}
        replicas = []
        for rank, pod in ranks:
            old = known.get(pod.name)
            reusable = old and old.handle is pod and old.rank == rank and not (pod.accelerators or pod.claims)
            replicas.append(old if old and reusable else self._replica(rank, pod))
        return tuple(replicas)

    def _replica(self, rank: int, pod: Pod) -> Replica:
        holds = pod.holds
        return Replica(
            name=pod.name,
            rank=rank,
            status=pod.status,
            raw_status=pod.raw_status,
            node=_node_id(self.provider, pod.node) if pod.node else None,
            hostname=f"{_dashed(pod.ip)}.{pod.namespace}.pod.{self.dns_zone}" if pod.ip else None,
            gpus=(self._cards(pod) or 0) if holds else 0,
            cpus=pod.cpus if holds else 0,
            memory_gib=pod.memory_gib if holds else 0,
            restarts=pod.restarts,
            exit_code=pod.exit_code,
            containers=pod.containers,
            handle=pod,
        )

    def _cards(self, pod: Pod) -> float | None:
        """What the pod asks for, in physical cards of its node."""
        if not pod.accelerators and not pod.claims:
            return 0
        machine = self.machine(pod.node)
        requested = _in_cards(pod.accelerators, machine.hardware.units if machine else {})
        claimed = [self._claimed_cards(pod, name, machine) for name in pod.claims]
        if None in claimed:
            return requested or None
        # A request that DRA serves shows both as a request and as a claim.
        return _rounded(max(requested, sum(filter(None, claimed))))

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
        asked += [
            count * _in_cards(job.accelerators, {}) if job.accelerators or not job.has_claims else None
            for job, count in missing
        ]
        return None if None in asked else _rounded(sum(filter(None, asked)))

    def _gpu_model(self, workload: Workload, demand: Demand | None) -> str | None:
        for pod in workload.pods:
            if (pod.accelerators or pod.claims) and (machine := self.machine(pod.node)):
                return machine.hardware.model
        if demand:
            return demand.gpu_model
        models = (job.demand.gpu_model for job in workload.batch_jobs if job.accelerators)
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
            if refusal := self.reasons.latest(job.uid, from_kueue=False):
                return refusal
        for pod in live:
            if pod.hindrance:
                gated = pod.hindrance.kind == "admission"
                return (self._kueue_reason(workload, pod) if gated else None) or _summarised(pod.hindrance)
        return None

    def _kueue_reason(self, workload: Workload, member: Member) -> Hindrance | None:
        verdicts = (self.reasons.latest(uid, from_kueue=True) for uid in (member.uid, *workload.root.chain))
        return next(filter(None, verdicts), None)


def _summarised(hindrance: Hindrance) -> Hindrance:
    """The pod's own hindrance keeps the scheduler's full message, for the details."""
    if hindrance.kind != "placement":
        return hindrance
    return msgspec.structs.replace(hindrance, message=summarise_scheduler_message(hindrance.message))


def _queue(members: Sequence[Member]) -> str | None:
    for member in members:
        for key in QUEUE_LABELS:
            if queue := member.labels.get(key):
                return queue
    return None


def _in_cards(accelerators: Sequence[tuple[str, int]], units: Mapping[str, Unit]) -> float:
    shares = (n * (units.get(name) or nominal_unit(name) or Unit()).fraction for name, n in accelerators)
    return _rounded(sum(shares))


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
def _actions(*, logs: bool, shell: bool, terminate: bool) -> frozenset[Action]:
    allowed: dict[Action, bool] = {"logs": logs, "shell": shell, "terminate": terminate}
    return frozenset(action for action in allowed if allowed[action])
