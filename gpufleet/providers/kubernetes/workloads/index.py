"""The cluster's workloads, kept up to date at a cost that depends only on what changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TypeVar

from gpufleet.providers.kubernetes.workloads.owners import RootOwner, find_root_owner
from gpufleet.providers.kubernetes.workloads.parking import Parking
from gpufleet.providers.kubernetes.workloads.pods import Member, Pod, by_age
from gpufleet.providers.kubernetes.workloads.record import JobBuilder
from gpufleet.providers.kubernetes.workloads.workload import BatchJob, Workload
from gpufleet.sdk import Job, Target, job_id

KeyT = TypeVar("KeyT", bound=Hashable)


class WorkloadIndex:
    def __init__(
        self,
        builder: JobBuilder,
        touch_node: Callable[[str], None],
        changed: dict[str, Target | None],
        *,
        parks: bool,
    ) -> None:
        self.parking = Parking(is_used=parks)
        self._builder, self._touch_node, self._changed = builder, touch_node, changed
        self._members: dict[str, Member] = {}  # by UID: pods, and every controller that has been read
        self._roots: dict[str, RootOwner] = {}  # by UID of a pod or batch Job
        # Lists, since most hold one UID, and a set takes three times the memory.
        self._groups: defaultdict[str, list[str]] = defaultdict(list)  # the same UIDs, by job key
        self._below: defaultdict[str, list[str]] = defaultdict(list)  # and by each owner above them
        self._claimants: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # by namespace and claim
        self._placed: defaultdict[str, list[str]] = defaultdict(list)  # pods with accelerators, by node
        self.records: dict[str, Job] = {}
        self._stale: dict[str, None] = {}
        # These decide which further collections are read.
        self.unread_owners: set[tuple[str, str]] = set()  # API version and kind
        self.missing_pods_in: set[str] = set()  # job keys
        self.unplaced_in: set[str] = set()  # job keys
        self._not_namespaced: set[tuple[str, str]] = set()

    @property
    def wants_claims(self) -> bool:
        return bool(self._claimants)

    def member(self, uid: str) -> Member | None:
        return self._members.get(uid)

    def job_of(self, pod: Pod) -> str:
        root = self._roots.get(pod.uid) or find_root_owner(pod, self._members.get, self._not_namespaced)
        return job_id(self._builder.provider, root.key)

    def set_member(self, uid: str, member: Member | None) -> None:
        """Store or, with None, forget a pod or controller."""
        self._ungroup(uid)
        if member is None:
            self._members.pop(uid, None)
        else:
            self._members[uid] = member
            if not self.parking.takes(member):
                self._group(member)
                if self.parking.opens_namespace(member):
                    self._group_unparked()
        if uid in self._below:
            self._regroup(list(self._below[uid]))

    def stop_parking(self) -> None:
        if self.parking.is_used:
            self.parking.is_used = False
            self._group_unparked()

    def _group_unparked(self) -> None:
        for uid, member in self._members.items():
            if uid not in self._roots and not self.parking.takes(member):
                self._group(member)

    def rule_out_owners(self, api_version: str, kind: str) -> None:
        """The cluster has no such kind in namespaces, so one is never a workload."""
        self._not_namespaced.add((api_version, kind))
        unread = ((uid, root.unread) for uid, root in self._roots.items() if root.unread)
        self._regroup(
            [uid for uid, owner in unread if (owner.api_version, owner.kind) == (api_version, kind)]
        )

    def _regroup(self, uids: list[str]) -> None:
        for dependent in uids:
            before = self._ungroup(dependent)
            below = self._members[dependent]
            if self._group(below) != before and isinstance(below, Pod):
                self._touch_node(below.node)

    def touch(self, uid: str) -> None:
        """Rebuild the workload that this object is part of."""
        for member in (uid, *self._below.get(uid, ())):
            if root := self._roots.get(member):
                self._stale[root.key] = None

    def touch_claimants(self, claim: tuple[str, str]) -> None:
        for uid in self._claimants.get(claim, ()):
            self.touch(uid)

    def touch_jobs_on(self, node: str) -> None:
        """A job's model, and how much of a card its request is, come from its node."""
        for uid in self._placed.get(node, ()):
            self.touch(uid)

    def rebuild(self) -> None:
        stale, self._stale = self._stale, {}
        for key in stale:
            self.missing_pods_in.discard(key)
            self.unplaced_in.discard(key)
            if key not in self._groups:
                if gone := self.records.pop(key, None):
                    self._changed[gone.id] = None
                continue
            earlier, workload = self.records.get(key), self._workload(key)
            record = self._builder.build(workload, earlier)
            if record != earlier:
                self.records[key] = self._changed[record.id] = record
            if record.demand:
                self._note_waiting(workload)

    def _workload(self, key: str) -> Workload:
        members = list(map(self._members.__getitem__, self._groups[key]))
        if len(members) > 1:
            members.sort(key=by_age)
        pods = tuple([member for member in members if isinstance(member, Pod)])
        batch_jobs: tuple[BatchJob, ...] = ()
        if len(pods) < len(members):
            batch_jobs = tuple([member for member in members if isinstance(member, BatchJob)])
        if batch_jobs and any(job.stands_in_for for job in batch_jobs):
            batch_jobs = _without_needless_stand_ins(batch_jobs, pods)
        # The newest member with an owner decides: older pods may be left from a workload of the same name.
        for member in reversed(batch_jobs or members):
            root = self._roots[member.uid]
            if root.reference:
                break
        root_object = self._members.get(root.reference.uid) if root.reference else None
        return Workload(root, root_object, pods, batch_jobs)

    def _note_waiting(self, workload: Workload) -> None:
        if any(not job.suspension for job, _ in workload.missing_pods()):
            self.missing_pods_in.add(workload.root.key)
        if any(
            pod.uses_gpus and pod.hindrance and pod.hindrance.kind == "placement" for pod in workload.pods
        ):
            self.unplaced_in.add(workload.root.key)

    def _group(self, member: Member) -> str | None:
        if not isinstance(member, (Pod, BatchJob)):
            return None
        stands_in_for = None if isinstance(member, Pod) else member.stands_in_for
        root = find_root_owner(member, self._members.get, self._not_namespaced, stands_in_for)
        self._roots[member.uid] = root
        self._groups[root.key].append(member.uid)
        self._stale[root.key] = None
        for owner in root.chain:
            self._below[owner].append(member.uid)
        claims = member.claims if isinstance(member, Pod) else ()
        for claim in claims:
            self._claimants[member.namespace, claim].append(member.uid)
        if (uses_gpus := member.uses_gpus) and isinstance(member, Pod):
            self._placed[member.node].append(member.uid)
        if root.unread and (uses_gpus or root.is_in_doubt):
            self.unread_owners.add((root.unread.api_version, root.unread.kind))
        return root.key

    def _ungroup(self, uid: str) -> str | None:
        root = self._roots.pop(uid, None)
        if root is None:
            return None
        member = self._members[uid]
        _discard(self._groups, root.key, uid)
        self._stale[root.key] = None
        for owner in root.chain:
            _discard(self._below, owner, uid)
        if isinstance(member, Pod):
            _discard(self._placed, member.node, uid)
            for claim in member.claims:
                _discard(self._claimants, (member.namespace, claim), uid)
        return root.key


def _without_needless_stand_ins(jobs: tuple[BatchJob, ...], pods: tuple[Pod, ...]) -> tuple[BatchJob, ...]:
    """A workload's own Jobs and pods say more. Of several Workloads, the newest has replaced the others."""
    real = tuple([job for job in jobs if not job.stands_in_for])
    if any(not job.outcome for job in real) or any(not pod.finished for pod in pods):
        return real
    return tuple([job for job in jobs if job.stands_in_for == jobs[-1].stands_in_for])


def _discard(index: defaultdict[KeyT, list[str]], key: KeyT, uid: str) -> None:
    with suppress(ValueError):
        index[key].remove(uid)
    if not index[key]:
        del index[key]
