"""The `slurm` provider. What a listing does not need is imported late."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING

from gpufleet.providers.slurm import USUAL_CONFIGS, SlurmSettings
from gpufleet.providers.slurm.listing import Lister
from gpufleet.sdk import (
    Check,
    Deadline,
    Details,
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
from gpufleet.sdk.accounting import Past
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.ssh.connection import Connections, Route

if TYPE_CHECKING:
    from gpufleet.providers.slurm.control import Control
    from gpufleet.providers.slurm.load import OwnLoad
    from gpufleet.providers.slurm.logs import Logs
    from gpufleet.providers.slurm.steps import Steps


class SlurmProvider(Provider[SlurmSettings]):
    refresh_seconds = 30  # Every call holds a lock in the controller.
    timeout_seconds = 60

    def __init__(self, name: str, settings: SlurmSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._connections = Connections()
        route = Route(settings.host or "this machine", config=settings.ssh_config, local=not settings.host)
        self._connection = self._connections.to(route)
        self._lister = Lister(name, settings, folders, self._connection)

    @cached_property
    def _account(self) -> str:
        """Not this machine's name: several login nodes, also of other clusters, may share one journal."""
        for path in () if self.settings.host else (os.environ.get("SLURM_CONF", ""), *USUAL_CONFIGS):
            with suppress(OSError):
                if found := re.search(rb"(?im)^\s*ClusterName=([\w.-]+)", Path(path).read_bytes()):
                    return f"slurm:cluster {found[1].decode()}"
        return f"slurm:{self.settings.host or 'local'}"

    @cached_property
    def control(self) -> "Control":
        from gpufleet.providers.slurm.control import Control

        return Control(self._lister, self._connection)

    @cached_property
    def _logs(self) -> "Logs":
        from gpufleet.providers.slurm.logs import Logs

        return Logs(self._lister, self._connection)

    @cached_property
    def _steps(self) -> "Steps":
        from gpufleet.providers.slurm.steps import Steps

        return Steps(self._lister, self._connection)

    @cached_property
    def _own_load(self) -> "OwnLoad":
        from gpufleet.providers.slurm.load import OwnLoad

        return OwnLoad(self.name, self._lister, self._connection, self.folders.cache)

    def account(self) -> str:
        return self._account

    def close(self) -> None:
        self._connections.close()

    def inventory(self, deadline: Deadline) -> Inventory:
        return self._lister.inventory(deadline)

    def recall(self, name: str, deadline: Deadline) -> bool:
        return self._lister.recall(name, deadline)

    def past(self, since: datetime, until: datetime, deadline: Deadline) -> Past:
        from gpufleet.providers.slurm.past import past

        return past(self.name, self._connection, self._lister.current(deadline), since, until, deadline)

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterable[Reading]:
        if not self.settings.prometheus_url:
            return self._own_load.readings(nodes, deadline)
        from gpufleet.providers.slurm.load import from_prometheus

        return from_prometheus(self.settings.prometheus_url, self._lister.current(deadline), nodes, deadline)

    def look_for_volumes(self, names: Sequence[str], deadline: Deadline) -> None:
        """Each is a folder, which only the job's own nodes need to have."""

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        from gpufleet.providers.slurm.launch.plan import plan

        if self._lister.cluster is None:
            raise Rejected("it has not been listed yet")
        return plan(self.name, self._lister.cluster, task, offer, launch_id)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        from gpufleet.providers.slurm.launch.submit import submit

        return submit(self._connection, plan, deadline)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        from gpufleet.providers.slurm.launch.submit import hand_over

        hand_over(self._connection, self.control, plan, launched.key, bundle, progress, deadline)

    def teardown_notes(self, target: Target) -> Sequence[str]:
        return self.control.teardown_notes(_job(target))

    def terminate(self, target: Target, deadline: Deadline) -> Sequence[str]:
        self.control.cancel(_job(target), deadline)
        return [f"Its log and files stay in {target.handle[0].work_dir}."] if target.launch_id else []

    def remains(self, target: Target, deadline: Deadline) -> str | None:
        return self.control.remains(target, deadline)

    def lease_notes(self, job: Job, expires_at: datetime | None) -> Sequence[str]:
        return self.control.lease_notes(job, expires_at)

    def set_lease(self, job: Job, expires_at: datetime | None, deadline: Deadline) -> None:
        self.control.set_lease(job, expires_at, deadline)

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        return self._logs.read(job, replica.handle, options, deadline)

    def shell(self, target: Target, replica: Replica | None) -> int:
        return self._steps.shell(target, replica)

    def attach(
        self, target: Target, replica: Replica | None, script: str, streams: Streams, deadline: Deadline
    ) -> int:
        return self._steps.attach(target, replica, script, streams, deadline)

    def forward(
        self, target: Target, replica: Replica | None, port: int, client: socket, deadline: Deadline
    ) -> None:
        self._steps.forward(target, replica, port, client, deadline)

    def send_files(self, job: Job, path: str, streams: Streams, deadline: Deadline) -> int:
        return self._steps.send_files(job, path, streams, deadline)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        from gpufleet.providers.slurm.details import describe

        return describe(target)

    def manifest(self, target: Target, replica: Replica | None, deadline: Deadline) -> object:
        from gpufleet.providers.slurm.details import manifest

        return manifest(target, replica)

    def checks(self, deadline: Deadline) -> Iterable[Check]:
        from gpufleet.providers.slurm.details import checks

        return checks(self._lister.current(deadline), self._connection, deadline)


def _job(target: Target) -> Job:
    if isinstance(target, Node):
        raise Rejected(f"{target.name} is a node of the cluster, which gpufleet never tears down")
    return target
