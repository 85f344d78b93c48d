"""One look at a cluster: a single inventory, or one after each change."""

import math
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus

import msgspec

from gpufleet.providers.kubernetes import KubernetesSettings, kinds
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.informers import Informer, Informers, Mode
from gpufleet.providers.kubernetes.kinds import Collection
from gpufleet.providers.kubernetes.load.reader import AssignmentStore
from gpufleet.providers.kubernetes.nodes.index import Gaps
from gpufleet.providers.kubernetes.state import ClusterState
from gpufleet.sdk import Deadline, Inventory, Job, Node, ProviderError, TimedOut
from gpufleet.sdk.text import counted

COALESCE_SECONDS = 0.3  # A burst of changes gives one inventory.
LOADING_STEP_SECONDS = 0.1
PENDING_REASON_SECONDS = 3  # How long finished rows wait for the reasons of queued jobs.
_MORE_ACCESS = "Ask for permission to list them; `gpufleet doctor` shows what you have."


def own_namespaces(settings: KubernetesSettings, client: Client) -> list[str]:
    """Those to read where not all may be listed. The first is where jobs are launched."""
    return list(dict.fromkeys([settings.namespace or client.access.namespace, *settings.namespaces]))


class ClusterSync:
    """Its threads run until `deadline` ends."""

    def __init__(
        self,
        provider: str,
        settings: KubernetesSettings,
        client: Client,
        mode: Mode,
        assignments: AssignmentStore,
        deadline: Deadline,
    ) -> None:
        self._server = client.access.server
        self._assignments = assignments
        self._deadline = deadline
        self._state = ClusterState(provider, settings)
        self._informers = Informers(
            client, own_namespaces(settings, client), mode, self._state.apply, deadline
        )

    def complete(self) -> Inventory:
        """Records are built while the lists still download."""
        informers, reasons_due = self._informers, math.inf
        with self._deadline.on_cancel(informers.settled.set):
            while True:
                with informers.lock:
                    self._advance()
                    if not informers.rows_are_loading:
                        timeout = self._deadline.remaining(2 * PENDING_REASON_SECONDS) / 2
                        reasons_due = min(reasons_due, time.monotonic() + timeout)
                        if not informers.loading or time.monotonic() >= reasons_due:
                            return self._inventory(loading=False)
                informers.settled.wait(self._deadline.remaining(LOADING_STEP_SECONDS))

    def reassigned(self) -> Inventory:
        """The complete inventory again, with the assignments that have come since."""
        with self._informers.lock:
            self._state.set_assignments(self._assignments.all())
            return self._inventory(loading=False)

    def changes(self, *, heartbeat: float, timeout: float) -> Iterator[Inventory]:
        """`timeout` is how long the first listing may go without any progress."""
        informers, loading = self._informers, True
        with (
            self._deadline.on_cancel(informers.changed.set),
            self._assignments.subscribe(informers.changed.set) as news,
        ):
            while True:
                began = time.monotonic()
                with informers.lock:
                    informers.changed.clear()
                    self._advance()
                    self._state.set_assignments(news())
                    loading = loading and informers.rows_are_loading
                    inventory = self._inventory(loading=loading)
                if inventory.nodes or inventory.jobs or not loading:
                    yield inventory
                    self._deadline.wait(began + COALESCE_SECONDS - time.monotonic())
                heard = informers.changed.wait(self._deadline.remaining(timeout if loading else heartbeat))
                if loading and not heard and not self._deadline.ended:
                    raise TimedOut(f"Timed out after {timeout:g}s waiting for {self._server}")

    @property
    def _pods_are_in(self) -> bool:
        pods = self._informers.get(kinds.PODS)
        return pods is not None and not any(informer.loading for informer in (pods, *pods.parts))

    def _advance(self) -> None:
        """Raise if the copy cannot be trusted, and start reading whatever has become relevant."""
        if self._informers.failure and not self._deadline.cancelled:
            raise self._informers.failure
        self._deadline.check(self._server)
        for collection in self._state.wanted(pods_are_in=self._pods_are_in):
            self._informers.want(collection)

    def _inventory(self, *, loading: bool) -> Inventory:
        nodes_hidden = self._refused(kinds.NODES) is not None
        pods = self._refused(kinds.PODS)
        if nodes_hidden and pods and pods.parts and all(part.refusal for part in pods.parts):
            raise ProviderError(
                f"You may list neither nodes nor the pods in {_names(pods.parts)}",
                "Set `namespace` to your own, in the kubeconfig's context or in the provider's config.",
            )
        gaps = Gaps(
            self._gap(kinds.PODS), self._gap(kinds.CLAIMS), self._gap(kinds.SLICES), not self._pods_are_in
        )
        nodes, jobs = self._state.nodes(gaps), self._state.jobs()
        if gaps.pods_arriving:  # A Job whose pods have not been seen yet would pass for queued.
            jobs = tuple(job for job in jobs if job.replicas)
        elif pods:
            readable = {part.namespace for part in pods.parts if not part.refusal}
            jobs = tuple(job if job.namespace in readable else _without_its_pods(job) for job in jobs)
        return Inventory(
            nodes=nodes,
            jobs=jobs,
            quotas=self._state.quotas(),
            partial=self._partial(nodes),
            nodes_hidden=nodes_hidden,
            loading=loading,
        )

    def _refused(self, collection: Collection) -> Informer | None:
        informer = self._informers.get(collection)
        return informer if informer and informer.refusal else None

    def _gap(self, collection: Collection) -> str | None:
        informer = self._informers.get(collection)
        if informer is None or not (informer.loading or informer.refusal or informer.skipped):
            return None
        state = "are still being listed" if informer.loading else "cannot all be read"
        return f"{collection.kind}s {state}, so what is free is unknown"

    def _partial(self, nodes: Sequence[Node]) -> str | None:
        relevant = [kinds.NODES, kinds.PODS, kinds.CLAIMS]
        if not self._refused(kinds.PODS):
            relevant.append(kinds.JOBS)
        if self._refused(kinds.SLICES) and _may_rely_on_dra(nodes):
            relevant.append(kinds.SLICES)
        refused = list(filter(None, map(self._refused, relevant)))
        findings = [_refusal_text(informer) for informer in refused] + [
            f"{counted(informer.skipped, informer.collection.kind)} could not be understood"
            for informer in self._informers.all()
            if informer.skipped and informer.collection in relevant
        ]
        if not findings:
            return None
        return f"{'; '.join(findings)}. {_MORE_ACCESS if any(map(_is_forbidden, refused)) else ''}".rstrip()


def _without_its_pods(job: Job) -> Job:
    """With no pod to be seen, a running Job looks like one that waits for them."""
    if job.status != "queued" or job.hindrance:
        return job
    return msgspec.structs.replace(job, status="unknown", reason="its pods cannot be listed", demand=None)


def _may_rely_on_dra(nodes: Sequence[Node]) -> bool:
    """Few users may list ResourceSlices. That matters only where device plugins do not explain the GPUs."""
    with_gpus = [node for node in nodes if node.has_gpus]
    return bool(nodes) and (not with_gpus or any(node.handle.hardware.unadvertised for node in with_gpus))


def _is_forbidden(informer: Informer) -> bool:
    return informer.refusal is not None and informer.refusal.status == HTTPStatus.FORBIDDEN


def _refusal_text(informer: Informer) -> str:
    what = f"{informer.collection.kind}s"
    if readable := [part for part in informer.parts if not part.refusal]:
        return f"{what} can be listed only in {_names(readable)}"
    cause = f" ({informer.refusal.cause})" if informer.refusal and not _is_forbidden(informer) else ""
    return f"{what} cannot be listed{cause}"


def _names(parts: Sequence[Informer]) -> str:
    return ", ".join(part.namespace or "" for part in parts)
