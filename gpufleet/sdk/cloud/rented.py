"""The base class for clouds that rent out VMs."""

import hashlib
import random
import shlex
import shutil
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from socket import socket
from typing import Any, ClassVar

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, ProviderError, RateLimited, TimedOut
from gpufleet.model import (
    Check,
    Inventory,
    Job,
    Launched,
    Node,
    Offer,
    Plan,
    Reading,
    Replica,
    SshAddress,
    Target,
    Task,
)
from gpufleet.sdk.cloud import base
from gpufleet.sdk.plugin import SettingsT
from gpufleet.sdk.protocols import LogOptions, Progress
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.script import job_environment
from gpufleet.sdk.ssh import is_user_name, jobs, rows
from gpufleet.sdk.ssh.background import BackgroundProbes
from gpufleet.sdk.ssh.connection import Connection, Connections, Route, Unreachable
from gpufleet.sdk.ssh.failures import LoginDenied
from gpufleet.sdk.ssh.keys import Keys, Login
from gpufleet.sdk.ssh.probe import PROBE_SECONDS, HostInfo
from gpufleet.storage import Folders, make_private_folder
from gpufleet.text import counted
from gpufleet.units import brief_duration

BOOT_SECONDS = 3600
BOOT_POLL_SECONDS = 3.0
KEY_ARRIVAL_SECONDS = 180  # sshd can be up before the cloud has installed the key.
DOWN_WHILE_BOOTING_SECONDS = 180  # A machine can fail a health check or two before it is up.
TIMER_SECONDS = 60  # sshd can be up before a first boot has started the lease timer.
_LISTINGS_TO_APPEAR = 20  # A new machine can be missing from the first few.
_LISTINGS_TO_VANISH = 2
_LISTING_ATTEMPTS = 20
# How long a listing waits for the probe of a machine's jobs.
KNOWN_HOST_SECONDS = 12.0  # on a machine that has been logged in to before
NEW_HOST_SECONDS = 3.0  # on any other
REPROBE_SECONDS = 2.0  # while there is a recent probe to fall back on
RECENT_SECONDS = 60
_FRESH_SECONDS = 10


class VmCloud(base.Cloud[SettingsT]):
    """A subclass lists, prices, creates and destroys machines. Jobs, logs, load and shell come from here.

    They work over SSH, on nodes that are "ready", with the key in the setting `ssh_key` if there is one.
    """

    boots_image: ClassVar[bool] = False  # the vendor runs the task's image, so the job needs no container

    def __init__(self, name: str, settings: SettingsT, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self.keys = Keys(getattr(settings, "ssh_key", None), folders.state)
        self._connections = Connections()
        self._probes = BackgroundProbes()
        self._nodes: dict[str, Node] = {}

    @abstractmethod
    def machines(self, deadline: Deadline) -> Inventory:
        """The vendor's listing, with no jobs. If it has no pools, `self.pools` are listed."""

    @abstractmethod
    def launch_request(self, task: Task, offer: Offer, launch_id: str) -> Mapping[str, Any]:
        """What to ask the vendor for: shown to the user, and kept as `plan.handle`. It makes no request."""

    @abstractmethod
    def create_machines(self, plan: Plan, public_key: str, deadline: Deadline) -> Iterable[str | None]:
        """Rent `plan.task.nodes` machines in one call, and return their ids. It fails as `submit` does."""

    @abstractmethod
    def terminate_machine(self, node: Node, deadline: Deadline) -> Sequence[str] | None:
        """As `Terminates.terminate`, for a machine."""

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        """One machine, or None if there is none. Override it where the vendor has a cheaper call."""
        return next((node for node in self.machines(deadline).nodes if node.key == key), None)

    def login(self, node: Node) -> Login | None:
        """Where its sshd listens, or None while that is not known. It makes no request."""
        return Login(node.address) if node.address else None

    def peer_address(self, node: Node) -> str | None:
        """The IP address at which the other machines of a launch reach it."""
        return node.address

    def may_recover(self, node: Node) -> bool:
        """Whether a machine that is "down" while it boots is worth waiting for."""
        return False

    def prepare_machine(self, node: Node, deadline: Deadline) -> None:
        """What a new machine needs once it takes SSH, before its job starts."""

    def note_working_timer(self, node: Node, deadline: Deadline) -> None:
        """For a plan with a `lease_timer`: mark the machine, so that teammates without SSH know of it too."""

    def machine_teardown_notes(self, node: Node) -> Sequence[str]:
        """As `Terminates.teardown_notes`, for a machine."""
        return ["Everything on its local disk is deleted."]

    def host_paths(self, task: Task, offer: Offer) -> dict[str, str]:
        """For a provider that `MountsVolumes`: where the vendor mounts each, by the task's path for it."""
        return {}

    def launch_warnings(self, task: Task, offer: Offer) -> list[str]:
        """What of the task the vendor ignores. Override it if the request sets the disk or opens ports."""
        ignored = {
            "disk_size is ignored: the disk comes with the machine": task.disk_gib,
            "ports are not opened: the job may listen on them, but the cloud's firewall decides": task.ports,
        }
        return [warning for warning, applies in ignored.items() if applies]

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        surplus = self.check_offer(task, offer)
        warnings = (*jobs.check_task(task, multi_node=True), *self.launch_warnings(task, offer), *surplus)
        self.keys.check()
        request = self.launch_request(task, offer, launch_id)
        shown = dict(request)
        peers = [f"(the address of node {rank})" for rank in range(task.nodes) if task.nodes > 1]
        if specs := self._job_specs(task, offer, launch_id, peers):
            shown["then_over_ssh"] = specs[0].preview()
        return Plan(
            task=task, offer=offer, launch_id=launch_id, request=shown, warnings=warnings, handle=request
        )

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        with base.preparing():
            public_key = self.keys.public_key(deadline)
        return base.launched(self.name, self.create_machines(plan, public_key, deadline), plan.task)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        machines, task = (launched, *launched.siblings), plan.task
        if len(machines) != task.nodes:
            created = f"{self.name} created {counted(len(machines), 'machine')}"
            raise ProviderError(f"{created}, and the task needs {task.nodes}", "That bills: tear it down.")
        with deadline.within(BOOT_SECONDS) as booting:
            nodes = [self._await_ssh(machine, progress, booting) for machine in machines]
        for node in nodes:
            jobs.retry(partial(self.prepare_machine, node, deadline), deadline)
        peers = [peer for node in nodes if task.nodes > 1 and (peer := self.peer_address(node))]
        if task.nodes > 1 and len(peers) < task.nodes:
            raise ProviderError("A machine has no address for its peers", "They bill: tear them down.")
        specs = self._job_specs(task, plan.offer, plan.launch_id, peers)
        cards = None if plan.offer.gpus else ()  # None is the whole machine.
        try:
            for connection, spec in zip(map(self._connect, nodes), specs, strict=False):
                progress("Starting the job")
                jobs.retry(partial(jobs.start_job, connection, spec, lambda _: cards, deadline), deadline)
            for connection, spec in zip(map(self._connect, nodes), specs, strict=False):
                jobs.upload_and_wait(connection, spec, bundle, progress, deadline)
            for node in nodes if plan.lease_timer else ():
                self._check_timer(node, TIMER_SECONDS if task.lease_seconds else 1, progress, deadline)
        finally:
            for machine in machines:
                self._probes.forget(machine.key)

    def inventory(self, deadline: Deadline) -> Inventory:
        listing = self.machines(deadline)
        for key in self._nodes.keys() - {node.key for node in listing.nodes}:
            self._probes.forget(key)
        self._nodes = {node.key: node for node in listing.nodes}
        self.pools = listing.pools or self.pools
        # On a large account a single run has no time for all, and none may always be last.
        in_turn = sorted(
            listing.nodes, key=lambda it: (self._probes.last_ended(it.key), not it.launch_id, random.random())
        )
        wanted = {key: (ssh, self._probe_timeout(key)) for key, ssh in self._reachable(in_turn).items()}
        probes = self._probes.refresh(wanted, deadline)
        nodes, found = [], list(listing.jobs)
        for node in listing.nodes:
            if login := self._ready_login(node):
                ssh = SshAddress(host=login.address, port=login.port, user=login.user)
                info = (probes[node.key].info if node.key in probes else None) or HostInfo()
                node, its_jobs = rows.attach_jobs(info, node)
                found += its_jobs
                # A broken driver is no `fault`: that would call the rent wasted while a job may still run.
                reason = node.reason or (info.fault if node.cards else None)
                timer = (
                    node.lease_timer if info.lease_timer is None else info.lease_timer and node.carries_lease
                )
                node = replace(
                    node, reason=reason, ssh=ssh, lease_timer=timer, actions=node.actions | {"shell"}
                )
            nodes.append(node)
        answered = {key for key, probe in probes.items() if probe.info and not probe.error}
        unread = frozenset(node.id for node in nodes if node.key not in answered)
        return replace(listing, nodes=nodes, jobs=found, pools=self.pools, jobs_unread_on=unread)

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        wanted = {key: (ssh, float(PROBE_SECONDS)) for key, ssh in self._reachable(nodes).items()}
        probes = self._probes.refresh(wanted, deadline, _FRESH_SECONDS)
        silent: list[Node] = []
        for node in nodes:
            probe = probes.get(node.key)
            if probe and probe.info and probe.done.is_set() and not probe.error:
                yield from rows.readings_of(probe.info, node)
            elif probe and probe.is_queued and not probe.error:
                yield from (Reading(node=it.id, index=0) for it in silent)
                raise RateLimited(f"There was no time to log in to all machines of {self.name}")
            else:
                silent.append(node)

    def run_command(self, node: Node, command: Sequence[str], deadline: Deadline) -> str:
        return self._connect(node).run(shlex.join(command), deadline)

    def teardown_notes(self, target: Target) -> Sequence[str]:
        if isinstance(target, Node):
            return self.machine_teardown_notes(target)
        return jobs.teardown_notes(target)

    def terminate(self, target: Target, deadline: Deadline) -> Sequence[str]:
        if isinstance(target, Node):
            return self.terminate_machine(target, deadline) or []
        key = target.handle.node_key
        if (
            node := self._nodes.get(key) or self.machine(key, deadline)
        ) is None or node.status == "terminating":
            return []
        notes = jobs.end_job(self._connect(node), target, deadline)
        self._probes.forget(key)
        return notes

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        return jobs.read_log(self._connect(self._node_of(job)), job, options, deadline)

    def shell(self, target: Target, replica: Replica | None) -> int:
        return jobs.open_shell(self._connect(self._node_of(target)), target)

    def attach(
        self, target: Target, replica: Replica | None, script: str, streams: Streams, deadline: Deadline
    ) -> int:
        return jobs.attach(self._connect(self._node_of(target)), target, script, streams, deadline)

    def forward(
        self, target: Target, replica: Replica | None, port: int, client: socket, deadline: Deadline
    ) -> None:
        self._connect(self._node_of(target)).forward(port, client, deadline)

    def send_files(self, job: Job, path: str, streams: Streams, deadline: Deadline) -> int:
        return jobs.send_files(self._connect(self._node_of(job)), job, path, streams, deadline)

    def ssh_options(self, target: Target, deadline: Deadline) -> Sequence[str]:
        return self._connect(self._node_of(target)).options(deadline)

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        if not shutil.which("ssh"):
            yield Check(outcome="failed", finding="There is no ssh here", fix="Install the OpenSSH client.")
        elif found := self.keys.usable(deadline):
            yield Check(outcome="ok", finding=f"Machines are logged in to with {found[0]}")
        else:
            yield Check(outcome="ok", finding="No SSH key works without a prompt: the first launch makes one")

    def close(self) -> None:
        self._probes.close()
        self._connections.close()
        super().close()

    def _await_ssh(self, machine: Launched, progress: Progress, deadline: Deadline) -> Node:
        name, began, first_denial = machine.name, time.monotonic(), None
        failures, chances, down_since = 0, _LISTINGS_TO_APPEAR, None
        while not deadline.ended:
            try:
                node = self._fetch(machine.key, deadline)
                failures, chances = 0, _LISTINGS_TO_VANISH if node else chances - 1
            except FleetError:
                node, failures = None, failures + 1
                if deadline.cancelled or failures >= _LISTING_ATTEMPTS:
                    raise
            if not chances:
                raise ProviderError(f"{name} vanished before it came up", "Launch it again.")
            if node:
                down_since = (down_since or time.monotonic()) if node.status == "down" else None
            stays_down = (
                down_since is not None and time.monotonic() - down_since >= DOWN_WHILE_BOOTING_SECONDS
            )
            stays_down |= node is not None and node.status == "down" and not self.may_recover(node)
            if node and (stays_down or node.status in ("stopping", "stopped", "terminating")):
                cause = f"{name} did not come up: it is {node.raw_status or node.status}"
                raise ProviderError(cause, "It may still bill: check, and tear it down.")
            ready, waited = node and self._ready_login(node), brief_duration(time.monotonic() - began)
            progress(f"Waiting for {f'SSH on {name}' if ready else f'{name} to boot'} ({waited})")
            try:
                if node and ready:
                    with deadline.within(PROBE_SECONDS) as step:
                        self._connect(node).run("true", step)
                    return node
            except LoginDenied:
                first_denial = first_denial or time.monotonic()
                if time.monotonic() - first_denial >= KEY_ARRIVAL_SECONDS:
                    raise
            except (Unreachable, TimedOut):
                pass
            deadline.wait(BOOT_POLL_SECONDS)
        if deadline.cancelled:
            raise Cancelled
        raise TimedOut(f"{name} did not open SSH in time", "It bills: tear it down, or wait for it.")

    def _check_timer(self, node: Node, seconds: int, progress: Progress, deadline: Deadline) -> None:
        """Its job runs whatever comes of this. A listing shows a timer that does not work."""
        progress("Checking its lease timer")
        script = (
            f"for _ in $(seq {seconds * 5}); do [ -e /run/gpufleet/timer ] && exit; sleep 0.2; done; exit 1"
        )
        with suppress(ProviderError), deadline.within(seconds + self.timeout_seconds) as step:
            self._connect(node).run(script, step)
            self.note_working_timer(node, step)

    def _job_specs(
        self, task: Task, offer: Offer, launch_id: str, peers: Sequence[str]
    ) -> list[jobs.JobSpec]:
        """One for each rank, or none if the task has nothing to run."""
        task = replace(task, image=None) if self.boots_image else task
        variables = partial(
            job_environment, task, launch_id=launch_id, provider=self.name, region=offer.region
        )
        spec = partial(jobs.JobSpec, task=task, launch_id=launch_id, runtimes=("docker", "sudo", "podman"))
        ranks = range(task.nodes if jobs.has_job(task) else 0)
        mounts = self.host_paths(task, offer)
        return [spec(environment=variables(rank=rank, peers=peers), mounts=mounts) for rank in ranks]

    def _probe_timeout(self, key: str) -> float:
        if self._probes.has_tried(key, within=RECENT_SECONDS):
            return REPROBE_SECONDS
        return KNOWN_HOST_SECONDS if self._pinned_key(key).exists() else NEW_HOST_SECONDS

    def _pinned_key(self, key: str) -> Path:
        """Clouds reuse addresses, so a host key belongs to an instance id."""
        return self.folders.state / "host-keys" / hashlib.sha256(ascii(key).encode()).hexdigest()[:24]

    def _ready_login(self, node: Node) -> Login | None:
        return self.login(node) if node.status == "ready" else None

    def _reachable(self, nodes: Sequence[Node]) -> dict[str, Connection]:
        ready = [node for node in nodes if self._ready_login(node)]
        return {node.key: self._connect(node) for node in ready} if ready and self.keys.existing() else {}

    def _connect(self, node: Node) -> Connection:
        login = self.login(node)
        if login is None:
            raise ProviderError(f"{node.name} has no SSH address yet", "Try again once it is ready.")
        pinned = self._pinned_key(node.key)
        with suppress(OSError):  # A read-only home must not hide machines that bill.
            make_private_folder(pinned.parent)
        if not is_user_name(login.user):
            login = Login(login.address, port=login.port)
        options = (
            *login.options(self.keys.existing(), pinned, pinned.name),
            "IdentitiesOnly=yes",
            "GlobalKnownHostsFile=/dev/null",
            "CheckHostIP=no",
        )
        return self._connections.to(Route(login.address, options, forget_key=f"delete {pinned}"))

    def _node_of(self, row: Target) -> Node:
        if isinstance(row, Node):
            return row
        key = row.handle.node_key
        node = self._nodes.get(key) or self._fetch(key, Deadline())
        if node is None:
            raise ProviderError(f"The machine of {row.name} is gone")
        return node

    def _fetch(self, key: str, deadline: Deadline) -> Node | None:
        with deadline.within(self.timeout_seconds) as step:
            return self.machine(key, step)
