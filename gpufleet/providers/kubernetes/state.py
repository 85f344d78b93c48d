"""A copy of the cluster, from which inventories are taken. It makes no request and takes no lock."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpufleet.providers.kubernetes import KubernetesSettings, kinds
from gpufleet.providers.kubernetes.conventions import OWNER_LABEL
from gpufleet.providers.kubernetes.kinds import Collection
from gpufleet.providers.kubernetes.node_pools import templates
from gpufleet.providers.kubernetes.nodes.dra import DeviceIndex
from gpufleet.providers.kubernetes.nodes.index import NodeIndex
from gpufleet.providers.kubernetes.nodes.record import Gaps
from gpufleet.providers.kubernetes.objects import KueueWorkloadObject, Object, QuotaObject, RuntimeClassObject
from gpufleet.providers.kubernetes.queues import queue_records
from gpufleet.providers.kubernetes.resources import amounts, nominal_unit
from gpufleet.providers.kubernetes.workloads.index import WorkloadIndex
from gpufleet.providers.kubernetes.workloads.kueue import stand_ins
from gpufleet.providers.kubernetes.workloads.pending_reasons import (
    PendingReason,
    PendingReasons,
    read_autoscaler_event,
    read_failed_create,
    read_kueue_condition,
)
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod, read_pod
from gpufleet.providers.kubernetes.workloads.record import JobBuilder
from gpufleet.providers.kubernetes.workloads.workload import read_batch_job, read_controller
from gpufleet.sdk import Node, Pool, Queue, Quota, Target, canonical_name


class Terms(NamedTuple):
    """What governs where work can go, apart from the nodes that exist."""

    pools: tuple[Pool, ...] = ()
    quotas: tuple[Quota, ...] = ()
    queues: tuple[Queue, ...] = ()
    templates: tuple[Node, ...] = ()  # of the nodes that Karpenter could add
    runtime_class: RuntimeClassObject | None = None  # NVIDIA's


class ClusterState:
    def __init__(self, provider: str, settings: KubernetesSettings, *, parks: bool = False) -> None:
        self._owner_labels = tuple(dict.fromkeys((*settings.owner_labels, OWNER_LABEL)))
        self._devices = DeviceIndex()
        self._reasons = PendingReasons()
        self._changed: dict[str, Target | None] = {}  # by id; None for a row that is gone
        self.nodes = NodeIndex(provider, settings.rates, self._devices, self._changed)
        zone = settings.dns_zone.strip(".")
        builder = JobBuilder(provider, zone, self.nodes.machine, self._devices, self._reasons)
        self.workloads = WorkloadIndex(builder, self.nodes.touch, self._changed, parks=parks)
        self._quotas: dict[str, list[Quota]] = {}  # only those that limit accelerators
        self._provider, self._autoscaling = provider, tuple(map(canonical_name, settings.autoscaling_gpus))
        self._extras: dict[Collection, dict[str, Any]] = {collection: {} for collection in kinds.EXTRAS}
        self._stand_ins: dict[str, list[str]] = {}  # UIDs, by that of their Kueue Workload
        self._terms: Terms | None = None
        self._terms_changed = False

    def apply(self, collection: Collection, updated: Iterable[Object], removed: Iterable[str] = ()) -> None:
        for uid in removed:
            self._set(collection, uid, None)
        for item in updated:
            self._set(collection, item.metadata.uid, item)

    def note_absence(self, collection: Collection) -> None:
        if collection.plural is None:
            self.workloads.rule_out_owners(collection.versions[0], collection.kind)

    def wanted(self, *, pods_listed: bool) -> Iterator[Collection]:
        """The collections to read. Most are needed only once an object in the cluster refers to them."""
        workloads = self.workloads
        workloads.rebuild()
        yield from kinds.ALWAYS_READ
        yield from (kinds.owners(*owner) for owner in workloads.unread_owners)
        if self._devices or workloads.wants_claims:
            yield kinds.CLAIMS
        if pods_listed and workloads.missing_pods_in:
            yield kinds.FAILED_CREATES
        if workloads.unplaced_in:
            yield kinds.SCALING_EVENTS

    def rebuild(self, gaps: Gaps) -> None:
        """Build the records of what has changed. `nodes` and `workloads` then hold current ones."""
        self.workloads.rebuild()
        self.nodes.rebuild(gaps, self.workloads.job_of)

    def take_changes(self) -> tuple[dict[str, Target | None], Terms | None]:
        """Since the last call: the changed records by id (None if gone), and the terms if any changed."""
        terms, self._terms_changed = self.terms() if self._terms_changed else None, False
        changed = self._changed.copy()
        self._changed.clear()
        return changed, terms

    def terms(self) -> Terms:
        if self._terms is None:
            extras = {collection: list(items.values()) for collection, items in self._extras.items()}
            addable = templates(self._provider, extras[kinds.NODE_POOLS])
            grows = tuple(dict.fromkeys((*self._autoscaling, *(node.gpu_model or "" for node in addable))))
            self._terms = Terms(
                pools=(Pool(queues=True, shares=True, max_nodes=math.inf, grows=grows),),
                quotas=tuple(quota for quotas in self._quotas.values() for quota in quotas),
                queues=queue_records(extras[kinds.CLUSTER_QUEUES], extras[kinds.LOCAL_QUEUES]),
                templates=addable,
                runtime_class=next(iter(extras[kinds.RUNTIME_CLASSES]), None),
            )
        return self._terms

    def _set(self, collection: Collection, uid: str, item: Any) -> None:
        """Store an object of the collection's `item_type` or, with None, forget it."""
        match collection:
            case kinds.PODS:
                pod = item and read_pod(item, self._owner_labels)
                # A deleted pod passes through Failed on its way out, which is not its job's outcome.
                self._set_member(uid, None if pod and pod.finished and pod.deleting else pod)
            case kinds.NODES:
                if node := self.nodes.set_node(uid, item):
                    self.workloads.touch_jobs_on(node)
            case kinds.JOBS:
                self._set_member(uid, item and read_batch_job(item, self._owner_labels))
            case kinds.SLICES:
                if node := self._devices.set_slice(uid, item):
                    self.nodes.reread_devices(node)
                    self.workloads.touch_jobs_on(node)
            case kinds.CLAIMS:
                claim, nodes = self._devices.set_claim(uid, item)
                if claim:
                    self.workloads.touch_claimants(claim)
                for node in nodes:
                    self.nodes.touch(node)
            case kinds.QUOTAS:
                self._set_quota(uid, item or QuotaObject())
            case kinds.FAILED_CREATES:
                self._set_reason(uid, item and read_failed_create(item))
            case kinds.SCALING_EVENTS:
                self._set_reason(f"scaling/{uid}", item and read_autoscaler_event(item))
            case kinds.KUEUE_WORKLOADS:
                self._set_kueue_workload(uid, item)
            case _ if collection in self._extras:
                self._extras[collection].pop(uid, None)
                self._extras[collection] |= {uid: item} if item else {}
                self._terms, self._terms_changed = None, True
            case _:
                self._set_member(uid, item and read_controller(item, self._owner_labels))

    def _set_reason(self, uid: str, reason: PendingReason | None) -> None:
        for subject in self._reasons.set(uid, reason):
            self.workloads.touch(subject)

    def _set_kueue_workload(self, uid: str, item: KueueWorkloadObject | None) -> None:
        known = self._stand_ins
        jobs = stand_ins(item, self._owner_labels) if item else []
        for old in known.pop(uid, ()):
            self._set_member(old, None)
        for job in jobs:
            known.setdefault(uid, []).append(job.uid)
            self._set_member(job.uid, job)
        self._set_reason(uid, read_kueue_condition(item) if item else None)

    def _set_member(self, uid: str, member: Member | None) -> None:
        old = self.workloads.member(uid)
        if old != member:
            self.workloads.set_member(uid, member)
            self.nodes.replace_pod(
                old if isinstance(old, Pod) else None, member if isinstance(member, Pod) else None
            )

    def _set_quota(self, uid: str, item: QuotaObject) -> None:
        namespace, name, used = item.metadata.namespace, item.metadata.name, amounts(item.status.used)
        quotas = [
            Quota(namespace=namespace, name=name, resource=resource, limit=limit, used=used.get(resource))
            for resource, limit in amounts(item.spec.hard or item.status.hard).items()
            if nominal_unit(resource.removeprefix("requests."))
        ]
        if quotas != self._quotas.get(uid, []):
            self._terms, self._terms_changed = None, True
        if quotas:
            self._quotas[uid] = quotas
        else:
            self._quotas.pop(uid, None)
