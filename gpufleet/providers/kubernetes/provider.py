"""The Kubernetes provider. What a plain listing does not need is imported when it is first used."""

import hashlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.api.kubeconfig import load_kubeconfig
from gpufleet.providers.kubernetes.informers import Mode
from gpufleet.providers.kubernetes.load.reader import AssignmentStore, LoadReader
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


class KubernetesProvider(Provider[KubernetesSettings]):
    def __init__(self, name: str, settings: KubernetesSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._client_lock = threading.Lock()
        self._cached_client: Client | None = None
        self._assignments = AssignmentStore()
        self._nodes: dict[str, Node] = {}  # by id, as last reported; `plan` chooses among them
        self._wrote_at = -float("inf")

    def inventory(self, deadline: Deadline) -> Inventory:
        just_wrote = time.monotonic() - self._wrote_at < CACHE_LAG_SECONDS
        with self._sync("consistent" if just_wrote else "listed", deadline) as sync:
            self._load_reader.locate_jobs(sync.complete().nodes, deadline)
            inventory = sync.reassigned()
        self._nodes = {node.id: node for node in inventory.nodes}
        return inventory

    def watch(self, deadline: Deadline) -> Iterator[Inventory | Changes]:
        nodes: dict[str, Node] = {}  # Its own, since a listing beside the watch may be older than it.
        with self._sync("watched", deadline) as sync:
            for report in sync.watch(heartbeat=self.refresh_seconds, timeout=self.timeout_seconds):
                if isinstance(report, Changes):
                    nodes.update({row.id: row for row in report.updated if isinstance(row, Node)})
                    for id in report.removed:
                        nodes.pop(id, None)
                    self._nodes = nodes
                elif not report.loading:
                    self._nodes = nodes = {node.id: node for node in report.nodes}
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
        return self._load_reader.readings(nodes, deadline)

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        return self._launcher.plan(task, offer, launch_id, list(self._nodes.values()))

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        with self._writing():
            return self._launcher.submit(plan, deadline)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        with self._writing():
            self._launcher.hand_over(plan, launched, bundle, progress, deadline)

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
                self._cached_client = Client(
                    load_kubeconfig(self.settings.kubeconfig).access(self.settings.context)
                )
            return self._cached_client

    @property
    def _load_reader(self) -> LoadReader:
        return LoadReader(self._client, self.settings.prometheus_url, self._assignments)

    @property
    def _launcher(self) -> "Launcher":
        from gpufleet.providers.kubernetes.launch.launcher import Launcher

        return Launcher(self.name, self.settings, self._client)

    def _teardown(self, target: Target, deadline: Deadline) -> "Teardown":
        from gpufleet.providers.kubernetes.teardown import Teardown

        return Teardown(self._client, _as_job(target), deadline)

    @contextmanager
    def _sync(self, mode: Mode, deadline: Deadline) -> Iterator[ClusterSync]:
        with deadline.within() as running:
            try:
                yield ClusterSync(self.name, self.settings, self._client, mode, self._assignments, running)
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
