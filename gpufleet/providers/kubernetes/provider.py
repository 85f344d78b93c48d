"""The Kubernetes provider. What a plain listing does not need is imported when it is first used."""

import hashlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING

from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.api.kubeconfig import load_kubeconfig
from gpufleet.providers.kubernetes.informers import Mode
from gpufleet.providers.kubernetes.load import (
    NO_LOAD,
    Measurement,
    exporter_failure,
    query_prometheus,
    scrape_exporters,
)
from gpufleet.providers.kubernetes.logs import Connections, pod_logs
from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment
from gpufleet.providers.kubernetes.state import Terms
from gpufleet.providers.kubernetes.sync import ClusterSync, own_namespaces
from gpufleet.sdk import (
    ActionCall,
    Changes,
    Check,
    Deadline,
    Details,
    FleetError,
    Folders,
    Inventory,
    Job,
    Launched,
    LogOptions,
    Node,
    Offer,
    Plan,
    Progress,
    Provider,
    ProviderError,
    Reading,
    Rejected,
    Replica,
    Target,
    Task,
)
from gpufleet.sdk.dcgm import Sample, has_load
from gpufleet.sdk.reach import Streams

if TYPE_CHECKING:
    from gpufleet.providers.kubernetes.launch.claims import Finding
    from gpufleet.providers.kubernetes.launch.launcher import Launcher
    from gpufleet.providers.kubernetes.teardown import Teardown

CACHE_LAG_SECONDS = 30  # For this long after a write, listings bypass the API server's cache.
ASSIGNMENT_SECONDS = 3  # How long a listing waits to read which pod is on which card.


class KubernetesProvider(Provider[KubernetesSettings]):
    def __init__(self, name: str, settings: KubernetesSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._client_lock = threading.Lock()
        self._cached_client: Client | None = None
        self._assignments: dict[str, GpuAssignment] = {}  # by node name, as last measured
        self._watches: list[ClusterSync] = []
        self._nodes: dict[str, Node] = {}  # as last reported; `plan` chooses among them
        self._terms = Terms()  # likewise
        self._claims: dict[str, Finding] = {}
        self._unread: dict[
            str, Exception
        ] = {}  # by node name, why its exporter failed when it was last asked
        self._log_connections = Connections()
        self._wrote_at = -float("inf")
        self._omits_hidden_jobs = False

    def inventory(self, deadline: Deadline) -> Inventory:
        just_wrote = time.monotonic() - self._wrote_at < CACHE_LAG_SECONDS
        with self._sync("consistent" if just_wrote else "listed", deadline) as sync:
            unclear = list(filter(_has_unclear_cards, sync.complete().nodes))
            seconds = deadline.remaining(2 * ASSIGNMENT_SECONDS) / 2
            with deadline.within(seconds) as limit, suppress(ProviderError):  # `readings` reports a failure.
                list(self._measure(unclear, limit))
            sync.assign(self._assignments.copy())
            inventory = sync.current()
            self._nodes, self._terms = sync.nodes, sync.terms
            return inventory

    def watch(self, deadline: Deadline) -> Iterator[Inventory | Changes]:
        with self._sync("watched", deadline) as sync, ExitStack() as stack:
            self._watches.append(sync)
            stack.callback(self._watches.remove, sync)
            sync.assign(self._assignments.copy())
            if not self._omits_hidden_jobs:  # That may have changed since the sync was made.
                sync.stop_parking()
            for report in sync.watch(heartbeat=self.refresh_seconds, timeout=self.timeout_seconds):
                if isinstance(report, Changes) or not report.loading:
                    self._nodes, self._terms = sync.nodes, sync.terms
                yield report

    def omit_hidden_jobs(self, omit: bool) -> None:
        self._omits_hidden_jobs = omit
        for sync in () if omit else self._watches.copy():
            sync.stop_parking()

    def account(self) -> str:
        try:
            server = self._client.access.server
        except FleetError:
            server = ""
        return hashlib.sha256(server.encode()).hexdigest()[:16]

    def close(self) -> None:
        if self._cached_client:
            self._cached_client.close()

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterable[Reading]:
        for node in nodes if self._unread else ():
            if not node.handle.exporter:  # It may have had one.
                self._unread.pop(node.key, None)
        for measurement in self._measure([node for node in nodes if node.cards], deadline):
            yield from measurement.readings(will_be_reassigned=bool(self._watches))
        # Nodes are read in turns, so a failure stands until its node has been asked again.
        up = (
            {name for name, node in self._nodes.copy().items() if node.status != "down"}
            if self._unread
            else ()
        )
        if failures := {name: error for name, error in self._unread.copy().items() if name in up}:
            raise exporter_failure(failures)

    def look_for_volumes(self, names: Sequence[str], deadline: Deadline) -> None:
        from gpufleet.providers.kubernetes.launch.claims import find_claim

        namespace = own_namespaces(self.settings, self._client)[0]
        self._claims |= {name: find_claim(self._client, namespace, name, deadline) for name in names}

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        from gpufleet.providers.kubernetes.launch.placing import Destination
        from gpufleet.providers.kubernetes.launch.plan import make_plan

        context, namespace = self._client.access.context, own_namespaces(self.settings, self._client)[0]
        nodes, terms = list(self._nodes.values()), self._terms
        faults = {node.key: fault for node in nodes if (fault := self._fault_on_offer(node))}
        to = Destination(
            self.name,
            self.settings,
            context,
            namespace,
            nodes,
            terms.templates,
            faults,
            terms.runtime_class,
            self._claims,
        )
        return make_plan(task, offer, launch_id, to)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        with self._writing():
            return self._launcher(plan).submit(deadline)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        with self._writing():
            self._launcher(plan).hand_over(bundle, progress, deadline)

    def teardown_notes(self, target: Target) -> Sequence[str]:
        from gpufleet.providers.kubernetes.teardown import teardown_notes

        return list(teardown_notes(_as_job(target)))

    def terminate(self, target: Target, deadline: Deadline) -> Sequence[str]:
        with self._writing():
            return self._teardown(target, deadline).request()

    def remains(self, target: Target, deadline: Deadline) -> str | None:
        with self._writing():  # The cluster is still acting on the deletion.
            return self._teardown(target, deadline).remains()

    def set_lease(self, job: Job, expires_at: datetime | None, deadline: Deadline) -> None:
        from gpufleet.providers.kubernetes.teardown import set_lease

        with self._writing():
            set_lease(self._client, job, expires_at, deadline)

    def read_lease(self, job: Job, deadline: Deadline) -> str | None:
        from gpufleet.providers.kubernetes.lease_notes import read_note

        return read_note(self._client, job, deadline)

    def write_lease(self, job: Job, note: str, deadline: Deadline) -> None:
        from gpufleet.providers.kubernetes.lease_notes import write_note

        with self._writing():
            write_note(self._client, job, note, deadline)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        from gpufleet.providers.kubernetes.details import describe

        return describe(self._client, target, deadline)

    def manifest(self, target: Target, replica: Replica | None, deadline: Deadline) -> object:
        from gpufleet.providers.kubernetes.details import manifest

        return manifest(self._client, target, replica, deadline)

    def on_call(self, step: str, call: ActionCall) -> str | Sequence[str]:
        from gpufleet.providers.kubernetes.on_call.commands import steps

        with self._writing():
            return steps(self._client, self.settings.owner_labels)[step](call)

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        return pod_logs(
            self._client, self._log_connections, job.namespace or "", replica.name, options, deadline
        )

    def shell(self, target: Target, replica: Replica | None) -> int:
        from gpufleet.providers.kubernetes.shell import open_shell

        return open_shell(self._client, *_pod_of(target, replica))

    def attach(
        self, target: Target, replica: Replica | None, script: str, streams: Streams, deadline: Deadline
    ) -> int:
        from gpufleet.providers.kubernetes.shell import attach

        return attach(self._client, *_pod_of(target, replica), script, streams, deadline)

    def forward(
        self, target: Target, replica: Replica | None, port: int, client: socket, deadline: Deadline
    ) -> None:
        from gpufleet.providers.kubernetes.shell import forward

        forward(self._client, *_pod_of(target, replica), port, client, deadline)

    def checks(self, deadline: Deadline) -> Iterable[Check]:
        from gpufleet.providers.kubernetes.checks import access_checks

        return access_checks(self._client, own_namespaces(self.settings, self._client), deadline)

    @property
    def _client(self) -> Client:
        """Kept once it is made, so that `kubectl config use-context` cannot move it to another cluster."""
        with self._client_lock:
            if self._cached_client is None:
                kubeconfig = load_kubeconfig(self.settings.kubeconfig)
                self._cached_client = Client(kubeconfig.access(self.settings.context))
            return self._cached_client

    def _measure(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Measurement]:
        answers: Iterable[tuple[Node, list[Sample] | Exception]]
        if self.settings.prometheus_url and nodes:
            answers = query_prometheus(
                self.settings.prometheus_url, nodes, deadline, list(self._nodes.values())
            )
        else:
            answers = scrape_exporters(self._client, nodes, deadline)
        for node, samples in answers:
            self._unread.pop(node.key, None)
            if isinstance(samples, Exception):
                self._unread[node.key] = samples
                continue
            if not (has_load(samples) or self.settings.prometheus_url):
                self._unread[node.key] = NO_LOAD
            measurement = Measurement(node, samples)
            assignment = self._assignments[node.key] = measurement.assignment()
            for sync in self._watches.copy():
                sync.assign({node.key: assignment})
            yield measurement

    def _fault_on_offer(self, node: Node) -> str | None:
        """Of a card that the device plugin has not withdrawn, and so may hand out."""
        faults = self._assignments[node.key].faults if node.key in self._assignments else {}
        withdrawn = sum(card.fault is not None for card in node.cards or ()) if faults else 0
        return next(iter(faults.values())) if len(faults) > withdrawn else None

    def _launcher(self, plan: Plan) -> "Launcher":
        from gpufleet.providers.kubernetes.launch.launcher import Launcher

        return Launcher(self._client, plan)

    def _teardown(self, target: Target, deadline: Deadline) -> "Teardown":
        from gpufleet.providers.kubernetes.teardown import Teardown

        return Teardown(self._client, _as_job(target), deadline)

    @contextmanager
    def _sync(self, mode: Mode, deadline: Deadline) -> Iterator[ClusterSync]:
        with deadline.within() as running:
            try:
                yield ClusterSync(
                    self.name, self.settings, self._client, mode, running, parks=self._omits_hidden_jobs
                )
            finally:
                running.cancel()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._wrote_at = time.monotonic()


def _has_unclear_cards(node: Node) -> bool:
    """Whether only its exporter can tell which card a job holds, or which one is lost and why."""
    return bool(node.handle.hardware.lost) or len({card.jobs for card in node.cards or ()}) > 1


def _pod_of(target: Target, replica: Replica | None) -> tuple[str, str]:
    """Its namespace and name."""
    job = _as_job(target)
    replica = replica or next((one for one in job.replicas if one.status == "running"), None)
    if replica is None:
        raise Rejected(f"{job.name} has no running pod")
    return job.namespace or "", replica.name


def _as_job(target: Target) -> Job:
    if isinstance(target, Node):
        raise Rejected(f"{target.name} is a node of the cluster", "Name a job on it.")
    return target
