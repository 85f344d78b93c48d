"""Keeps a copy of the cluster in sync, and reports it: once, or as an inventory and then its changes."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpufleet.providers.kubernetes import KubernetesSettings, kinds
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.informers import Informer, Informers, Mode
from gpufleet.providers.kubernetes.kinds import Collection
from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment
from gpufleet.providers.kubernetes.nodes.record import Gaps
from gpufleet.providers.kubernetes.state import ClusterState, Terms
from gpufleet.sdk import Changes, Deadline, Inventory, Job, ProviderError, TimedOut
from gpufleet.sdk.text import counted

COALESCE_SECONDS = 0.28  # A burst of changes gives one report.
LOADING_STEP_SECONDS = 0.1
LONGEST_LOADING_PAUSE_SECONDS = 2
PENDING_REASON_SECONDS = 3  # How long finished rows wait for the optional collections.
_MORE_ACCESS = "Ask for permission to list them; `gpufleet doctor` shows what you have."


def own_namespaces(settings: KubernetesSettings, client: Client) -> list[str]:
    """Those to read where not all may be listed. The first is where jobs are launched."""
    return list(dict.fromkeys([settings.namespace or client.access.namespace, *settings.namespaces]))


class _Coverage(NamedTuple):
    """How much of the cluster can be seen. `Changes` cannot carry this: it takes a whole inventory."""

    loading: bool
    partial: str | None
    nodes_hidden: bool
    pods_listed: bool
    omits_hidden_jobs: bool
    pod_namespaces: frozenset[str | None] | None  # where pods can be read; None for everywhere

    def shown(self, job: Job) -> Job | None:
        """A running Job whose pods are not seen would look queued."""
        if not self.pods_listed:
            return job if job.replicas else None
        readable = self.pod_namespaces is None or job.namespace in self.pod_namespaces
        if readable or job.status != "queued" or job.hindrance:
            return job
        return msgspec.structs.replace(job, status="unknown", reason="its pods cannot be listed", demand=None)


class ClusterSync:
    """Its threads run until `deadline` ends."""

    def __init__(
        self,
        provider: str,
        settings: KubernetesSettings,
        client: Client,
        mode: Mode,
        deadline: Deadline,
        *,
        parks: bool = False,
    ) -> None:
        self._server, self._deadline = client.access.server, deadline
        self._state = ClusterState(provider, settings, parks=parks)
        self.nodes = self._state.nodes.records  # by name, kept current
        namespaces = own_namespaces(settings, client)
        self._informers = Informers(
            client, namespaces, mode, self._state.apply, self._state.note_absence, deadline
        )
        self.terms = Terms()  # as last reported

    def assign(self, assignments: Mapping[str, GpuAssignment]) -> None:
        """Which pod is on which card, by node. A watch reports at once what that changes."""
        with self._informers.lock:
            for node, assignment in assignments.items():
                if self._state.nodes.set_assignment(node, assignment):
                    self._informers.changed.set()

    def stop_parking(self) -> None:
        with self._informers.lock:
            self._state.workloads.stop_parking()
            self._informers.changed.set()

    def complete(self) -> Inventory:
        """Wait for the lists. Records are built while they still download."""
        informers, reasons_due = self._informers, math.inf
        with self._deadline.on_cancel(informers.settled.set):
            while True:
                with informers.lock:
                    self._advance()
                    if not informers.rows_are_loading:
                        timeout = self._deadline.remaining(2 * PENDING_REASON_SECONDS) / 2
                        reasons_due = min(reasons_due, time.monotonic() + timeout)
                        if not informers.loading or time.monotonic() >= reasons_due:
                            return self._inventory(self._rebuild(loading=False))
                informers.settled.wait(self._deadline.remaining(LOADING_STEP_SECONDS))

    def current(self) -> Inventory:
        """The complete inventory again, without waiting for anything."""
        with self._informers.lock:
            return self._inventory(self._rebuild(loading=False))

    def watch(self, *, heartbeat: float, timeout: float) -> Iterator[Inventory | Changes]:
        """Whole inventories while loading or when the coverage changes, and otherwise only differences.

        `timeout` is how long the first listing may go without any progress.
        """
        informers, loading, reported, started = self._informers, True, None, time.monotonic()
        with self._deadline.on_cancel(informers.changed.set):
            while True:
                began = time.monotonic()
                with informers.lock:
                    informers.changed.clear()
                    self._advance()
                    loading = loading and informers.rows_are_loading
                    coverage = self._rebuild(loading=loading)
                    whole = loading or coverage != reported
                    report = self._inventory(coverage) if whole else self._changes(coverage)
                    reported = coverage
                if isinstance(report, Changes) or report.nodes or report.jobs or not loading:
                    yield report
                    if loading:  # Each report is whole, so at a fixed rate their cost would be quadratic.
                        pause = min((began - started) / 2, LONGEST_LOADING_PAUSE_SECONDS, timeout / 2)
                        self._wait_while_loading(until=began + max(COALESCE_SECONDS, pause))
                    else:
                        self._deadline.wait(began + COALESCE_SECONDS - time.monotonic())
                heard = informers.changed.wait(self._deadline.remaining(timeout if loading else heartbeat))
                if loading and not heard and not self._deadline.ended:
                    raise TimedOut(f"Timed out after {timeout:g}s waiting for {self._server}")

    def _wait_while_loading(self, *, until: float) -> None:
        while (left := until - time.monotonic()) > 0 and not self._deadline.ended:
            with self._informers.lock:
                if self._informers.failure or not self._informers.rows_are_loading:
                    return
            self._informers.settled.wait(min(left, LOADING_STEP_SECONDS))

    @property
    def _pods_listed(self) -> bool:
        pods = self._informers.by_collection.get(kinds.PODS)
        return pods is not None and not any(informer.loading for informer in (pods, *pods.parts))

    def _advance(self) -> None:
        """Raise if the copy cannot be trusted, and start reading whatever has become relevant."""
        if self._informers.failure and not self._deadline.cancelled:
            raise self._informers.failure
        self._deadline.check(self._server)
        for collection in self._state.wanted(pods_listed=self._pods_listed):
            self._informers.want(collection)

    def _rebuild(self, *, loading: bool) -> _Coverage:
        nodes_hidden = self._refused(kinds.NODES) is not None
        pods = self._refused(kinds.PODS)
        if nodes_hidden and pods and pods.parts and all(part.refusal for part in pods.parts):
            raise ProviderError(
                f"You may list neither nodes nor the pods in {_names(pods.parts)}",
                "Set `namespace` to your own, in the kubeconfig's context or in the provider's config.",
            )
        gaps = Gaps(
            self._gap(kinds.PODS), self._gap(kinds.CLAIMS), self._gap(kinds.SLICES), not self._pods_listed
        )
        self._state.rebuild(gaps)
        readable = frozenset(part.namespace for part in pods.parts if not part.refusal) if pods else None
        parks = self._state.workloads.parking.is_used
        return _Coverage(loading, self._partial(), nodes_hidden, self._pods_listed, parks, readable)

    def _inventory(self, coverage: _Coverage) -> Inventory:
        self._state.take_changes()  # They are all in it.
        self.terms = terms = self._state.terms()
        return Inventory(
            nodes=tuple(self.nodes.values()),
            jobs=tuple(filter(None, map(coverage.shown, self._state.workloads.records.values()))),
            pools=terms.pools,
            quotas=terms.quotas,
            queues=terms.queues,
            partial=coverage.partial,
            nodes_hidden=coverage.nodes_hidden,
            omits_hidden_jobs=coverage.omits_hidden_jobs,
            loading=coverage.loading,
        )

    def _changes(self, coverage: _Coverage) -> Changes:
        changed, terms = self._state.take_changes()
        self.terms = terms or self.terms
        shown = {id: coverage.shown(row) if isinstance(row, Job) else row for id, row in changed.items()}
        return Changes(
            updated=[row for row in shown.values() if row],
            removed=[id for id, row in shown.items() if row is None],
            pools=terms and terms.pools,
            quotas=terms and terms.quotas,
            queues=terms and terms.queues,
        )

    def _refused(self, collection: Collection) -> Informer | None:
        informer = self._informers.by_collection.get(collection)
        return informer if informer and informer.refusal else None

    def _gap(self, collection: Collection) -> str | None:
        informer = self._informers.by_collection.get(collection)
        if informer is None or not (informer.loading or informer.refusal or informer.skipped):
            return None
        state = "are still being listed" if informer.loading else "cannot all be read"
        return f"{collection.kind}s {state}, so what is free is unknown"

    def _partial(self) -> str | None:
        relevant = [kinds.NODES, kinds.PODS, kinds.CLAIMS]
        if not self._refused(kinds.PODS):
            relevant.append(kinds.JOBS)
        # Few users may list slices, and on most clusters that hides nothing.
        if self._refused(kinds.SLICES) and self._state.nodes.may_rely_on_dra:
            relevant.append(kinds.SLICES)
        refused = list(filter(None, map(self._refused, relevant)))
        findings = [_refusal_text(informer) for informer in refused] + [
            f"{counted(informer.skipped, informer.collection.kind)} could not be understood"
            for informer in self._informers.all()
            if informer.skipped and informer.collection in relevant
        ]
        if queued := self._informers.by_collection.get(kinds.KUEUE_WORKLOADS):
            # Most clusters have no Kueue, and a user who lacks the right cannot tell whether this one has.
            if queued.refusal and not queued.forbidden:
                findings.append(f"Kueue's {_refusal_text(queued)}")
            elif queued.loading and self._informers.mode != "watched":
                findings.append("Kueue's Workloads were not listed in time, so queued jobs may be missing")
        fix = _MORE_ACCESS if any(informer.forbidden for informer in refused) else ""
        return f"{'; '.join(findings)}. {fix}".rstrip() if findings else None


def _refusal_text(informer: Informer) -> str:
    what = f"{informer.collection.kind}s"
    if readable := [part for part in informer.parts if not part.refusal]:
        return f"{what} can be listed only in {_names(readable)}"
    cause = f" ({informer.refusal.cause})" if informer.refusal and not informer.forbidden else ""
    return f"{what} cannot be listed{cause}"


def _names(parts: Sequence[Informer]) -> str:
    return ", ".join(part.namespace or "" for part in parts)
