"""A copy of the cluster, from which inventories are taken. It makes no request and takes no lock."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpufleet.providers.kubernetes import KubernetesSettings, kinds
from gpufleet.providers.kubernetes.conventions import OWNER_LABEL
from gpufleet.providers.kubernetes.kinds import Collection
from gpufleet.providers.kubernetes.nodes.dra import DeviceIndex
from gpufleet.providers.kubernetes.nodes.index import NodeIndex
from gpufleet.providers.kubernetes.nodes.record import Gaps
from gpufleet.providers.kubernetes.objects import Object, QuotaObject
from gpufleet.providers.kubernetes.resources import amounts, nominal_unit
from gpufleet.providers.kubernetes.workloads.index import WorkloadIndex
from gpufleet.providers.kubernetes.workloads.pending_reasons import (
    PendingReasons,
    read_failed_create,
    read_kueue_condition,
)
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod, read_pod
from gpufleet.providers.kubernetes.workloads.record import JobBuilder
from gpufleet.providers.kubernetes.workloads.workload import read_batch_job, read_controller
from gpufleet.sdk import Quota, Target


class ClusterState:
    def __init__(self, provider: str, settings: KubernetesSettings) -> None:
        self._owner_labels = tuple(dict.fromkeys((*settings.owner_labels, OWNER_LABEL)))
        self._devices = DeviceIndex()
        self._reasons = PendingReasons()
        self._changed: dict[str, Target | None] = {}  # by id; None for a row that is gone
        self.nodes = NodeIndex(provider, settings.rates, self._devices, self._changed)
        zone = settings.dns_zone.strip(".")
        builder = JobBuilder(provider, zone, self.nodes.machine, self._devices, self._reasons)
        self.workloads = WorkloadIndex(builder, self.nodes.touch, self._changed)
        self._quotas: dict[str, list[Quota]] = {}  # only those that limit accelerators
        self._quotas_changed = False

    def apply(self, collection: Collection, updated: Iterable[Object], removed: Iterable[str] = ()) -> None:
        for uid in removed:
            self._set(collection, uid, None)
        for item in updated:
            self._set(collection, item.metadata.uid, item)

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
        if workloads.wants_kueue:
            yield kinds.KUEUE_WORKLOADS

    def rebuild(self, gaps: Gaps) -> None:
        """Build the records of what has changed. `nodes` and `workloads` then hold current ones."""
        self.workloads.rebuild()
        self.nodes.rebuild(gaps, self.workloads.job_of)

    def take_changes(self) -> tuple[dict[str, Target | None], tuple[Quota, ...] | None]:
        """Since the last call: the changed records by id (None if gone), and the quotas if any changed."""
        quotas, self._quotas_changed = self.quotas() if self._quotas_changed else None, False
        changed = self._changed.copy()
        self._changed.clear()
        return changed, quotas

    def quotas(self) -> tuple[Quota, ...]:
        return tuple(quota for quotas in self._quotas.values() for quota in quotas)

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
            case kinds.FAILED_CREATES | kinds.KUEUE_WORKLOADS:
                read = read_failed_create if collection == kinds.FAILED_CREATES else read_kueue_condition
                for subject in self._reasons.set(uid, item and read(item)):
                    self.workloads.touch(subject)
            case _:
                self._set_member(uid, item and read_controller(item, self._owner_labels))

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
        self._quotas_changed |= quotas != self._quotas.get(uid, [])
        if quotas:
            self._quotas[uid] = quotas
        else:
            self._quotas.pop(uid, None)
