"""The Kubernetes provider. What a plain listing does not need is imported when it is first used."""

import hashlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.api.kubeconfig import load_kubeconfig
from gpufleet.providers.kubernetes.informers import Mode
from gpufleet.providers.kubernetes.load import Measurement, query_prometheus, scrape_exporters
from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment
from gpufleet.providers.kubernetes.sync import ClusterSync, own_namespaces
from gpufleet.sdk import (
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

if TYPE_CHECKING:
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
        self._wrote_at = -float("inf")

    def inventory(self, deadline: Deadline) -> Inventory:
        just_wrote = time.monotonic() - self._wrote_at < CACHE_LAG_SECONDS
        with self._sync("consistent" if just_wrote else "listed", deadline) as sync:
            mixed = [one for one in sync.complete().nodes if len({card.jobs for card in one.cards or ()}) > 1]
            seconds = deadline.remaining(2 * ASSIGNMENT_SECONDS) / 2
            with deadline.within(seconds) as limit, suppress(ProviderError):  # `readings` reports a failure.
                list(self._measure(mixed, limit))
            sync.assign(self._assignments.copy())
            self._nodes = sync.nodes
            return sync.current()

    def watch(self, deadline: Deadline) -> Iterator[Inventory | Changes]:
        with self._sync("watched", deadline) as sync, ExitStack() as stack:
            self._watches.append(sync)
            stack.callback(self._watches.remove, sync)
            sync.assign(self._assignments.copy())
            for report in sync.watch(heartbeat=self.refresh_seconds, timeout=self.timeout_seconds):
                if isinstance(report, Changes) or not report.loading:
                    self._nodes = sync.nodes
                yield report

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
        for measurement in self._measure([node for node in nodes if node.cards], deadline):
            yield from measurement.readings(will_be_reassigned=bool(self._watches))

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        from gpufleet.providers.kubernetes.launch.plan import Destination, make_plan

        context, namespace = self._client.access.context, own_namespaces(self.settings, self._client)[0]
        to = Destination(self.name, self.settings, context, namespace, list(self._nodes.values()))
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

    def describe(self, target: Target, deadline: Deadline) -> Details:
        from gpufleet.providers.kubernetes.details import describe

        return describe(self._client, target, deadline)

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        from gpufleet.providers.kubernetes.logs import pod_logs

        return pod_logs(self._client, job.namespace or "", replica.name, options, deadline)

    def shell(self, target: Target, replica: Replica | None) -> int:
        from gpufleet.providers.kubernetes.shell import open_shell

        job = _as_job(target)
        replica = replica or next((one for one in job.replicas if one.status == "running"), None)
        if replica is None:
            raise Rejected(f"{job.name} has no running pod")
        return open_shell(self._client, job.namespace or "", replica.name)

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
        if self.settings.prometheus_url and nodes:
            answers = query_prometheus(self.settings.prometheus_url, nodes, deadline)
        else:
            answers = scrape_exporters(self._client, nodes, deadline)
        for node, samples in answers:
            measurement = Measurement(node, samples)
            assignment = self._assignments[node.key] = measurement.assignment()
            for sync in self._watches.copy():
                sync.assign({node.key: assignment})
            yield measurement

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
                yield ClusterSync(self.name, self.settings, self._client, mode, running)
            finally:
                running.cancel()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._wrote_at = time.monotonic()


def _as_job(target: Target) -> Job:
    if isinstance(target, Node):
        raise Rejected(f"{target.name} is a node of the cluster", "Name a job on it.")
    return target
