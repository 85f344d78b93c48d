"""The `ssh` provider, most of which the `joined` one shares."""

import time
from abc import abstractmethod
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from socket import socket
from typing import TypeVar

from msgspec.structs import replace

from gpufleet.providers.ssh import HostSettings, SshSettings, launch, rows
from gpufleet.providers.ssh.hosts import LOCALHOST, HostList, resolve
from gpufleet.providers.ssh.polling import HostPoller, HostState
from gpufleet.sdk import (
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
    Pool,
    Progress,
    Provider,
    ProviderError,
    Rejected,
    Replica,
    Target,
    Task,
)
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.ssh import jobs
from gpufleet.sdk.ssh.connection import Connection, Connections, Route
from gpufleet.sdk.ssh.probe import HostInfo, probe

LONGEST_PAUSE_SECONDS = 120  # between tries at a failing host
_LOADING_SECONDS = 5
_PUBLISH_SECONDS = 0.1

SettingsT = TypeVar("SettingsT", bound=HostSettings)


class HostsProvider(Provider[SettingsT]):
    refresh_seconds = 10

    def __init__(self, name: str, settings: SettingsT, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._connections = Connections()
        self._poller = HostPoller(self._probe, folders.state / "hosts")
        self._rows: dict[str, tuple[HostState, rows.Rows]] = {}

    def close(self) -> None:
        self._poller.close()
        self._connections.close()

    def inventory(self, deadline: Deadline) -> Inventory:
        return self._probe_all(deadline, wait_for_all=False)

    def watch(self, deadline: Deadline) -> Iterator[Inventory]:
        began = published_at = resolved_at = time.monotonic()
        hosts, shown = self._hosts(), None
        while not deadline.ended:
            now = time.monotonic()
            if now - resolved_at >= self.refresh_seconds:
                hosts, resolved_at = self._hosts(), now
            self._poller.request([name for name in hosts.names if self._is_due(name, now)])
            states = [self._poller.state(name) for name in hosts.names]
            loading = now - began < _LOADING_SECONDS and any(state.began is None for state in states)
            if (states, loading) != shown or now - published_at >= self.refresh_seconds / 2:
                shown, published_at = (states, loading), now
                yield replace(self._inventory(hosts), loading=loading)
            # In a large fleet some host has always just answered, so after loading, yield once a second.
            deadline.wait(_PUBLISH_SECONDS if any(state.began is None for state in states) else 1)

    def look_for_volumes(self, names: Sequence[str], deadline: Deadline) -> None:
        """Each is a folder, which the job's own host checks."""

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        return launch.plan(self.name, self.settings, task, offer, launch_id)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        try:
            names = [name for name in self._hosts_for(plan) if name not in plan.excluded_nodes]
        except FleetError as error:
            raise Rejected(error.cause, error.fix) from error
        name = launch.start_on_a_host(
            plan, names, self._poller, self._connection, deadline, may_queue=self.settings.queue
        )
        return Launched(kind="job", key=f"{name}/{plan.launch_id}", name=plan.task.name)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        name = launched.key.rpartition("/")[0]
        try:
            jobs.upload_and_wait(self._connection(name), plan.handle, bundle, progress, deadline)
        finally:
            self._poller.request([name])

    def teardown_notes(self, target: Target) -> Sequence[str]:
        return jobs.teardown_notes(_job(target))

    def terminate(self, target: Target, deadline: Deadline) -> Sequence[str]:
        return jobs.end_job(self._connection(_host_of(target)), _job(target), deadline)

    def read_lease(self, job: Job, deadline: Deadline) -> str | None:
        return jobs.exchange_lease(self._connection(_host_of(job)), job, "", deadline)

    def write_lease(self, job: Job, note: str, deadline: Deadline) -> None:
        jobs.exchange_lease(self._connection(_host_of(job)), job, note, deadline)
        self._poller.request([_host_of(job)])

    def remains(self, target: Target, deadline: Deadline) -> str | None:
        info = self._fresh_info(_host_of(target), deadline)
        left = next((job for job in info.jobs if job.launch_id == target.launch_id), None)
        return f"it is still {left.status}" if left else None

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        yield from jobs.read_log(self._connection(_host_of(job)), job, options, deadline)
        if options.follow:
            self._poller.request([_host_of(job)])  # The job has ended: let the watch show that at once.

    def shell(self, target: Target, replica: Replica | None) -> int:
        return jobs.open_shell(self._connection(_host_of(target)), target)

    def attach(
        self, target: Target, replica: Replica | None, script: str, streams: Streams, deadline: Deadline
    ) -> int:
        return jobs.attach(self._connection(_host_of(target)), target, script, streams, deadline)

    def forward(
        self, target: Target, replica: Replica | None, port: int, client: socket, deadline: Deadline
    ) -> None:
        self._connection(_host_of(target)).forward(port, client, deadline)

    def send_files(self, job: Job, path: str, streams: Streams, deadline: Deadline) -> int:
        return jobs.send_files(self._connection(_host_of(job)), job, path, streams, deadline)

    def ssh_options(self, target: Target, deadline: Deadline) -> Sequence[str]:
        return self._connection(_host_of(target)).options(deadline)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        info = self._fresh_info(_host_of(target), deadline)
        return rows.details_of_host(info) if isinstance(target, Node) else rows.details_of_job(target, info)

    def checks(self, deadline: Deadline) -> Iterator[Check]:
        nodes = self._probe_all(deadline, wait_for_all=True).nodes
        for pattern in self._hosts().unmatched:
            yield Check(outcome="warning", finding=_unmatched(pattern), fix="Correct it in `hosts`.")
        owners: dict[str, str] = {}
        for node in nodes:
            uuid = next((card.uuid for card in node.cards or () if card.uuid), None)
            if node.status != "ready":
                yield Check(outcome="failed", finding=f"{node.name}: {node.reason}")
            elif node.fault:
                yield Check(outcome="warning", finding=f"{node.name}: {node.fault}")
            elif uuid and owners.setdefault(uuid, node.name) != node.name:
                finding = f"{node.name} is the same machine as {owners[uuid]}, so its cards count twice"
                yield Check(outcome="warning", finding=finding, fix=f'Add "!{node.name}" to `hosts`.')
            else:
                parts = (
                    f"{it.counts.free} of {it.counts.total} {it.gpu_model or 'GPUs'}" for it in node.by_model
                )
                cards = f"{', '.join(parts)} free"
                yield Check(outcome="ok", finding=f"{node.name}: {cards}")

    @abstractmethod
    def _hosts(self) -> HostList:
        """Those to probe."""

    @abstractmethod
    def _route(self, name: str) -> Route: ...

    def _hosts_for(self, plan: Plan) -> Sequence[str]:
        return self._hosts().names

    def _probe_all(self, deadline: Deadline, *, wait_for_all: bool) -> Inventory:
        hosts = self._hosts()
        late = self._poller.refresh(hosts.names, deadline, wait_for_all=wait_for_all)
        return self._inventory(hosts, late)

    def _connection(self, name: str) -> Connection:
        return self._connections.to(self._route(name))

    def _probe(self, name: str, deadline: Deadline) -> HostInfo:
        info = probe(self._connection(name), deadline)
        seen = self._poller.state(name).seen
        if info.cards is None and seen:  # A broken driver hides the cards; they are still there.
            return replace(info, cards=seen.info.stale().cards)
        return info

    def _fresh_info(self, name: str, deadline: Deadline) -> HostInfo:
        if self._poller.wait([name], self._poller.request([name]), deadline):
            deadline.check(name)
        state = self._poller.state(name)
        if state.info is None:
            raise ProviderError(state.error or f"{name} does not answer")
        return state.info

    def _is_due(self, name: str, now: float) -> bool:
        state = self._poller.state(name)
        pause = min(LONGEST_PAUSE_SECONDS, self.refresh_seconds * max(1, state.failures))
        return not self._poller.host(name).busy and (state.began is None or now - state.ended >= pause)

    def _rows_of(self, name: str, *, late: bool) -> rows.Rows:
        host, known, rates = self._poller.host(name), self._rows.get(name), self.settings.rates
        state = host.state
        if late:
            error = f"{name} did not answer in time" if host.started else None
            return rows.unreachable_rows(self.name, name, state.seen, error, rates)
        if known and known[0] is state:
            return known[1]
        if state.info:
            fresh = rows.reachable_rows(self.name, name, state.info, rates)
        else:
            fresh = rows.unreachable_rows(self.name, name, state.seen, state.error, rates)
        self._rows[name] = (state, known[1] if known and known[1] == fresh else fresh)
        return self._rows[name][1]

    def _inventory(self, hosts: HostList, late: Container[str] = ()) -> Inventory:
        all_rows = [self._rows_of(name, late=name in late) for name in hosts.names]
        return self._listing(
            all_rows, [Pool(queues=self.settings.queue)], list(map(_unmatched, hosts.unmatched))
        )

    def _listing(
        self, all_rows: Sequence[rows.Rows], pools: Sequence[Pool], gaps: Sequence[str] = ()
    ) -> Inventory:
        gaps = [*filter(None, (host.unread for host in all_rows)), *gaps]
        return Inventory(
            pools=pools,
            queues=[rows.queue_of(host) for host in all_rows if any(job.queue for job in host.jobs)],
            nodes=[host.node for host in all_rows],
            jobs=[job for host in all_rows for job in host.jobs],
            partial=rows.first_few(gaps) or None,
        )


class SshProvider(HostsProvider[SshSettings]):
    def account(self) -> str:
        # Not the hosts: adding one must not void a lease, and a job's key already names its own.
        return f"ssh:{self.settings.ssh_config or 'default'}"

    def _hosts(self) -> HostList:
        return resolve(self.settings.hosts, self.settings.ssh_config)

    def _route(self, name: str) -> Route:
        return Route(name, config=self.settings.ssh_config, local=name == LOCALHOST)


def _job(target: Target) -> Job:
    if isinstance(target, Node):
        raise Rejected(f"{target.name} is your own machine, which gpufleet never tears down")
    return target


def _host_of(target: Target) -> str:
    return target.key if isinstance(target, Node) else str(target.handle.node_key)


def _unmatched(pattern: str) -> str:
    return f"{pattern} matches no Host in the SSH config"
