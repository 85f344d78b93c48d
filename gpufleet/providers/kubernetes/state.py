"""A copy of the cluster, from which inventories are taken. It makes no request and takes no lock."""

from collections.abc import Iterable, Iterator, Mapping

from gpufleet.providers.kubernetes import KubernetesSettings, kinds
from gpufleet.providers.kubernetes.conventions import OWNER_LABEL
from gpufleet.providers.kubernetes.kinds import Collection
from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment
from gpufleet.providers.kubernetes.nodes.dra import DeviceIndex
from gpufleet.providers.kubernetes.nodes.index import Gaps, NodeIndex
from gpufleet.providers.kubernetes.objects import (
    ClaimObject,
    EventObject,
    JobObject,
    KueueWorkloadObject,
    NodeObject,
    Object,
    PodObject,
    QuotaObject,
    SliceObject,
)
from gpufleet.providers.kubernetes.resources import amounts, nominal_unit
from gpufleet.providers.kubernetes.workloads.controllers import read_batch_job, read_controller
from gpufleet.providers.kubernetes.workloads.index import WorkloadIndex
from gpufleet.providers.kubernetes.workloads.pending_reasons import (
    PendingReason,
    PendingReasons,
    read_failed_create,
    read_kueue_condition,
)
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod, read_pod
from gpufleet.providers.kubernetes.workloads.record import JobBuilder
from gpufleet.sdk import Quota, Target


class ClusterState:
    def __init__(self, provider: str, settings: KubernetesSettings) -> None:
        self._owner_labels = tuple(dict.fromkeys((*settings.owner_labels, OWNER_LABEL)))
        self._devices = DeviceIndex()
        self._reasons = PendingReasons()
        self.nodes = NodeIndex(provider, settings.rates, self._devices)
        builder = JobBuilder(provider, settings.dns_zone, self.nodes.machine, self._devices, self._reasons)
        self.workloads = WorkloadIndex(provider, builder, lambda pod: self.nodes.touch(pod.node))
        self._quotas: dict[str, list[Quota]] = {}  # only those that limit accelerators
        self._quotas_changed = False

    def apply(self, collection: Collection, updated: Iterable[Object], removed: Iterable[str] = ()) -> None:
        for uid in removed:
            self._forget(collection, uid)
        for item in updated:
            self._store(item)

    def set_assignments(self, assignments: Mapping[str, GpuAssignment]) -> None:
        for node, assignment in assignments.items():
            self.nodes.set_assignment(node, assignment)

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
        return {**self.nodes.take_changes(), **self.workloads.take_changes()}, quotas

    def quotas(self) -> tuple[Quota, ...]:
        return tuple(quota for quotas in self._quotas.values() for quota in quotas)

    def _store(self, item: Object) -> None:
        uid = item.metadata.uid
        match item:
            case PodObject():
                pod = read_pod(item, self._owner_labels)
                # A deleted pod passes through Failed on its way out, which is not its job's outcome.
                self._set_member(uid, None if pod.finished and pod.deleting else pod)
            case NodeObject():
                self._set_node(uid, item)
            case JobObject():
                self._set_member(uid, read_batch_job(item, self._owner_labels))
            case SliceObject():
                self._set_slice(uid, item)
            case ClaimObject():
                self._set_claim(uid, item)
            case QuotaObject():
                self._set_quotas(uid, list(_gpu_quotas(item)))
            case EventObject():
                self._set_pending_reason(uid, read_failed_create(item))
            case KueueWorkloadObject():
                self._set_pending_reason(uid, read_kueue_condition(item))
            case _:
                self._set_member(uid, read_controller(item, self._owner_labels))

    def _forget(self, collection: Collection, uid: str) -> None:
        match collection:
            case kinds.NODES:
                self._set_node(uid, None)
            case kinds.SLICES:
                self._set_slice(uid, None)
            case kinds.CLAIMS:
                self._set_claim(uid, None)
            case kinds.QUOTAS:
                self._set_quotas(uid, [])
            case kinds.FAILED_CREATES | kinds.KUEUE_WORKLOADS:
                self._set_pending_reason(uid, None)
            case _:
                self._set_member(uid, None)

    def _set_member(self, uid: str, member: Member | None) -> None:
        old = self.workloads.member(uid)
        if old != member:
            self.workloads.set_member(uid, member)
            self.nodes.replace_pod(
                old if isinstance(old, Pod) else None, member if isinstance(member, Pod) else None
            )

    def _set_quotas(self, uid: str, quotas: list[Quota]) -> None:
        self._quotas_changed |= quotas != self._quotas.get(uid, [])
        if quotas:
            self._quotas[uid] = quotas
        else:
            self._quotas.pop(uid, None)

    def _set_slice(self, uid: str, item: SliceObject | None) -> None:
        if node := self._devices.set_slice(uid, item):
            self.nodes.reread_devices(node)
            self.workloads.touch_jobs_on(node)

    def _set_claim(self, uid: str, item: ClaimObject | None) -> None:
        claim, nodes = self._devices.set_claim(uid, item)
        if claim:
            self.workloads.touch_claimants(claim)
        for node in nodes:
            self.nodes.touch(node)

    def _set_pending_reason(self, uid: str, reason: PendingReason | None) -> None:
        for subject in self._reasons.set(uid, reason):
            self.workloads.touch(subject)

    def _set_node(self, uid: str, item: NodeObject | None) -> None:
        if changed := self.nodes.set_node(uid, item):
            self.workloads.touch_jobs_on(changed)


def _gpu_quotas(item: QuotaObject) -> Iterator[Quota]:
    used = amounts(item.status.used)
    for resource, limit in amounts(item.spec.hard or item.status.hard).items():
        if nominal_unit(resource.removeprefix("requests.")):
            yield Quota(
                namespace=item.metadata.namespace,
                name=item.metadata.name,
                resource=resource,
                limit=limit,
                used=used.get(resource),
            )
