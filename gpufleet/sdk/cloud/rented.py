"""All that clouds which rent out VMs share."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError, Rejected
from gpufleet.model import Inventory, Job, Launched, Node, Offer, Plan, Reading, Replica, Target, Task
from gpufleet.sdk.cloud.booting import await_ssh
from gpufleet.sdk.plugin import SettingsT
from gpufleet.sdk.protocols import LogOptions, Progress, Provider
from gpufleet.sdk.script import job_environment
from gpufleet.sdk.ssh import jobs, records
from gpufleet.sdk.ssh.connection import Connection, Connections, Route
from gpufleet.sdk.ssh.keys import Keys
from gpufleet.sdk.ssh.launching import persist, see_started, start_job
from gpufleet.sdk.ssh.login import Login
from gpufleet.sdk.ssh.names import is_user_name
from gpufleet.sdk.ssh.order import Order
from gpufleet.sdk.ssh.planning import check_task, has_job, job_preview
from gpufleet.sdk.ssh.probe import PROBE_SECONDS
from gpufleet.sdk.ssh.report import Report
from gpufleet.sdk.ssh.sightings import Sightings
from gpufleet.storage import Folders, make_private_folder

BOOT_SECONDS = 3600
# How long a listing waits for a machine's jobs.
FIRST_LOOK_SECONDS = 12.0  # at a machine that has been entered before
STRANGER_SECONDS = 3.0  # at any other
LATER_LOOK_SECONDS = 2.0  # while a recent look can stand in
RECENT_SECONDS = 60
_FRESH_SECONDS = 10


class RentedProvider(Provider[SettingsT]):
    """A cloud of VMs. A subclass supplies the vendor's API and its mapping; jobs, logs, load and shell come
    from here, over SSH.

        class Acme(RentedProvider[AcmeSettings]):  # its settings have `ssh_key: Path | None = None`
            def machines(self, deadline):
                return Inventory(nodes=[to_node(vm) for vm in self.api.list(deadline)])

            def login(self, node):
                return Login(node.address, user="ubuntu") if node.address else None

            def plan(self, task, offer, launch_id):
                request = {"type": offer.key, "name": f"{task.name}-{launch_id}"}
                return self.plan_rental(task, offer, launch_id, request)

            def submit(self, plan, deadline):
                public = self.keys.public_key(deadline)  # compare with `keys.same_key`
                created = self.api.create(plan.handle, public, deadline)  # `handle` is that request
                return Launched(kind="node", key=created.id, name=plan.task.name)

            def machine_teardown_notes(self, node):
                return ["Its disk is erased."]

            def terminate_machine(self, node, deadline):
                self.api.delete(node.key, deadline)
                return []

    Only "ready" nodes are entered; those get the action "shell". A subclass with a `close` calls this one.
    """

    queues = False

    def __init__(self, name: str, settings: SettingsT, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self.keys = Keys(getattr(settings, "ssh_key", None), folders.state)
        self._connections = Connections()
        self._sightings = Sightings()
        self._nodes: dict[str, Node] = {}

    @abstractmethod
    def machines(self, deadline: Deadline) -> Inventory:
        """The vendor's listing, with no jobs."""

    @abstractmethod
    def login(self, node: Node) -> Login | None:
        """Where its sshd listens, or None while that is not known. It makes no request."""

    @abstractmethod
    def machine_teardown_notes(self, node: Node) -> Sequence[str]:
        """As `Terminates.teardown_notes`, for a machine."""

    @abstractmethod
    def terminate_machine(self, node: Node, deadline: Deadline) -> Sequence[str]:
        """As `Terminates.terminate`, for a machine."""

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        """One machine, or None if there is none. Override it where the vendor has a cheaper call."""
        return next((node for node in self.machines(deadline).nodes if node.key == key), None)

    def plan_rental(
        self, task: Task, offer: Offer, launch_id: str, request: dict[str, Any], warnings: Sequence[str] = ()
    ) -> Plan:
        """A plan whose `handle` is the vendor's `request`, shown with the job under `then_over_ssh`.

        This answers for every field of the task except those that choose the offer.
        """
        shared = check_task(task)
        self.keys.check()
        if task.spot and offer.tier != "spot":
            raise Rejected(f"{self.name} has no spot machines", "Remove use_spot.")
        if task.disk_gib:
            shared.append("disk_size is ignored: the disk comes with the machine")
        if task.ports:
            shared.append(
                "ports are not opened: the job may listen on them, but the cloud's firewall decides"
            )
        shown = dict(request)
        if has_job(task):
            shown["then_over_ssh"] = job_preview(task, self._environment(task, offer, launch_id))
        return Plan(
            task=task,
            offer=offer,
            launch_id=launch_id,
            request=shown,
            warnings=(*shared, *warnings),
            handle=request,
        )

    def inventory(self, deadline: Deadline) -> Inventory:
        listing = self.machines(deadline)
        for key in self._nodes.keys() - {node.key for node in listing.nodes}:
            self._sightings.forget(key)
        self._nodes = {node.key: node for node in listing.nodes}
        open_to_us = {key: (way, self._patience(key)) for key, way in self._ways_in(listing.nodes).items()}
        sightings = self._sightings.look(open_to_us, deadline)
        nodes, found = [], list(listing.jobs)
        for node in listing.nodes:
            report = (sightings[node.key].report if node.key in sightings else None) or Report()
            held = records.jobs_of(report, node)
            found += [job for job, _ in held]
            nodes.append(self._as_entered(node, held, report.fault))
        heard = {key for key, sighting in sightings.items() if sighting.report and not sighting.error}
        unread = frozenset(node.id for node in nodes if node.key not in heard)
        return replace(listing, nodes=nodes, jobs=found, jobs_unread_on=unread)

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        wanted = {key: (way, float(PROBE_SECONDS)) for key, way in self._ways_in(nodes).items()}
        sightings = self._sightings.look(wanted, deadline, _FRESH_SECONDS)
        for node in nodes:
            sighting = sightings.get(node.key)
            if sighting and sighting.report and sighting.done.is_set() and not sighting.error:
                yield from records.readings_of(sighting.report, node)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        with deadline.within(BOOT_SECONDS) as booting:
            connection = self._await_ssh(launched, progress, booting)
        try:
            if has_job(plan.task):
                progress("Starting the job")
                order = Order(
                    task=plan.task,
                    launch_id=plan.launch_id,
                    environment=self._environment(plan.task, plan.offer, plan.launch_id),
                    runtimes=("docker", "sudo", "podman"),
                )
                whole_machine = None if plan.offer.gpus else ()
                persist(lambda: start_job(connection, order, lambda _: whole_machine, deadline), deadline)
                see_started(connection, order, bundle, progress, deadline)
        finally:
            self._sightings.forget(launched.key)

    def teardown_notes(self, target: Target) -> Sequence[str]:
        if isinstance(target, Node):
            return self.machine_teardown_notes(target)
        return jobs.teardown_notes(target)

    def terminate(self, target: Target, deadline: Deadline) -> Sequence[str]:
        if isinstance(target, Node):
            return self.terminate_machine(target, deadline)
        key = target.handle.node_key
        node = self._nodes.get(key) or self.machine(key, deadline)
        if node is None:
            return []
        notes = jobs.end_job(self._enter(node), target, deadline)
        self._sightings.forget(key)
        return notes

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        return jobs.read_log(self._enter(self._node_of(job)), job, options, deadline)

    def shell(self, target: Target, replica: Replica | None) -> int:
        if isinstance(target, Node):
            return self._enter(target).interact()
        return jobs.open_shell(self._enter(self._node_of(target)), target)

    def close(self) -> None:
        self._sightings.close()
        self._connections.close()

    def _environment(self, task: Task, offer: Offer, launch_id: str) -> dict[str, str]:
        return job_environment(task, launch_id=launch_id, provider=self.name, region=offer.region)

    def _as_entered(self, node: Node, held: Sequence[tuple[Job, set[int]]], driver_fault: str | None) -> Node:
        def jobs_on(index: int) -> tuple[str, ...]:
            return tuple(job.id for job, indices in held if index in indices)

        if not self._is_open(node):
            return node
        cards = node.cards and tuple(replace(card, jobs=jobs_on(card.index)) for card in node.cards)
        # It explains the missing load, but is no `fault`: that would call rent wasted while a job may run on.
        reason = node.reason or (driver_fault if cards else None)
        return replace(node, cards=cards, reason=reason, actions=node.actions | {"shell"})

    def _patience(self, key: str) -> float:
        if self._sightings.has_tried(key, within=RECENT_SECONDS):
            return LATER_LOOK_SECONDS
        return FIRST_LOOK_SECONDS if self._pinned_key(key).exists() else STRANGER_SECONDS

    def _pinned_key(self, key: str) -> Path:
        """Clouds reuse addresses, so a host key belongs to an instance id."""
        return self.folders.state / "host-keys" / hashlib.sha256(ascii(key).encode()).hexdigest()[:24]

    def _is_open(self, node: Node) -> bool:
        return node.status == "ready" and self.login(node) is not None

    def _ways_in(self, nodes: Sequence[Node]) -> dict[str, Connection]:
        ready = [node for node in nodes if self._is_open(node)]
        return {node.key: self._enter(node) for node in ready} if ready and self.keys.existing() else {}

    def _enter(self, node: Node) -> Connection:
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

    def _node_of(self, job: Job) -> Node:
        key = job.handle.node_key
        node = self._nodes.get(key) or self.machine(key, Deadline(self.timeout_seconds))
        if node is None:
            raise ProviderError(f"The machine of {job.name} is gone")
        return node

    def _await_ssh(self, launched: Launched, progress: Progress, deadline: Deadline) -> Connection:
        def look(booting: Deadline) -> Node | None:
            with booting.within(self.timeout_seconds) as step:
                return self.machine(launched.key, step)

        def way_in(node: Node) -> Connection | None:
            return self._enter(node) if self._is_open(node) else None

        return await_ssh(launched.name, look, way_in, progress, deadline)
