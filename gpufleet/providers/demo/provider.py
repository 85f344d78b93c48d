"""The simulated sites. Each kind implements the protocols that a real source of that kind would."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from socket import socket
from typing import ClassVar, TypeVar

import msgspec

from gpufleet.providers.demo import DemoSettings, batch, load, plans, rows, sites
from gpufleet.providers.demo.output import TICK_SECONDS, JobLog, run_shell
from gpufleet.providers.demo.world import (
    BOOT_SECONDS,
    SHUTDOWN_SECONDS,
    START_SECONDS,
    Machine,
    Placement,
    Run,
    World,
    WorldStore,
)
from gpufleet.sdk import (
    ActionCall,
    Check,
    Credit,
    Deadline,
    Details,
    Folders,
    Inventory,
    Job,
    Launched,
    LogOptions,
    NoCapacity,
    Node,
    Offer,
    Plan,
    Pool,
    Progress,
    Provider,
    ProviderError,
    Reading,
    Rejected,
    Replica,
    Target,
    Task,
    Volume,
)
from gpufleet.sdk.accounting import Past
from gpufleet.sdk.cloud.volumes import volumes_of
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.text import counted, dollars

UPLOAD_STEPS = 10
VOLUME_PRICE = 0.19
Found = TypeVar("Found", Run, Machine)


class DemoProvider(Provider[DemoSettings]):
    """What all sites do. Building one gives the subclass for its site, as `pathlib.Path` does."""

    refresh_seconds = 2
    pool: ClassVar[Pool] = Pool()
    clock: ClassVar[Callable[[], float]] = time.time

    def __new__(cls, name: str, settings: DemoSettings, folders: Folders) -> "DemoProvider":
        return super().__new__(_SITES[settings.site][0])

    def __init__(self, name: str, settings: DemoSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._store = WorldStore(folders.state, _SITES[settings.site][1])
        self._past_was_read = False

    def inventory(self, deadline: Deadline) -> Inventory:
        return self._list()[2]

    def _list(self) -> tuple[World, float, Inventory]:
        now = DemoProvider.clock()
        world = self._store.read(now)
        if world.schedule(now):
            with self._store.change(now) as world:
                world.schedule(now)
        site = rows.SiteRows(self.name, world, now, self.pool.queues, stoppable=isinstance(self, PodCloud))
        queues = site.queues() if self.pool.queues else []
        return world, now, Inventory(nodes=site.nodes, jobs=site.jobs, pools=[self.pool], queues=queues)

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterable[Reading]:
        now, wanted = DemoProvider.clock(), {node.id for node in nodes}
        with_past, self._past_was_read = not self._past_was_read, self._past_was_read or bool(nodes)
        readings = load.readings(self.name, self._store.read(now), now, with_past=with_past)
        return [reading for reading in readings if reading.node in wanted]

    def past(self, since: datetime, until: datetime, deadline: Deadline) -> Past:
        from gpufleet.providers.demo.past import past_of

        return past_of(self.name, self._store.read(DemoProvider.clock()), since, until, rents=self.pool.rents)

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        return plans.plan(task, offer, launch_id, cluster=self.pool.queues)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        now = DemoProvider.clock()
        run = plans.run_of(plan, "Job" if self.pool.queues else "Process", now)
        with self._store.change(now) as world:
            if not self.pool.queues and not world.place(run, now):
                raise NoCapacity(f"No machine in {self.name} has {counted(run.gpus, 'free GPU')}")
            world.runs.append(run)
            world.schedule(now)
        return Launched(kind="job", key=run.key, name=run.name)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        if launched.kind == "node":
            progress("Waiting for the machine to boot")
            deadline.sleep(BOOT_SECONDS / 2, "the machine")
            progress("Waiting for SSH")
            deadline.sleep(BOOT_SECONDS / 2, "SSH")
        if bundle is not None:
            for step in range(UPLOAD_STEPS + 1):
                progress("Uploading files", step / UPLOAD_STEPS)
                deadline.sleep(START_SECONDS / UPLOAD_STEPS, "the upload")

    def teardown_notes(self, target: Target) -> Sequence[str]:
        if isinstance(target, Node):
            return ["Its disk is erased."]
        return ["Its logs, and anything that it has not saved, are lost."]

    def terminate(self, target: Target, deadline: Deadline) -> Sequence[str]:
        now = DemoProvider.clock()
        if isinstance(target, Node) and not target.rented:
            raise Rejected(f"{target.name} is your own machine, so it is never torn down")
        with self._store.change(now) as world:
            if isinstance(target, Job) and (run := world.run(target.key, now)):
                run.deleted_at = run.deleted_at or now
            elif isinstance(target, Node) and (machine := world.machine(target.key, now)):
                machine.terminated_at = machine.terminated_at or now
                world.delete_runs_on(machine, now)
        return []

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        run, machine = self._await_start(job, replica, options, deadline)
        now = DemoProvider.clock()
        if options.previous and not run.restarts(now):
            raise ProviderError(f"{replica.name} has not restarted, so it has no previous log")
        output = JobLog(run, replica.rank, machine, options.container)
        tick = output.ticks_by(now)
        yield _tail(output.opening() + output.between(output.oldest_tick(now), tick), options.tail).encode()
        while options.follow and not options.previous and self._is_live(job, now):
            deadline.sleep(TICK_SECONDS, "more output")
            now = DemoProvider.clock()
            first, tick = max(tick, output.oldest_tick(now)), output.ticks_by(now)
            if text := output.between(first, tick):
                yield text.encode()

    def shell(self, target: Target, replica: Replica | None) -> int:
        if isinstance(target, Node):
            return run_shell(target.name, target.gpu_model or "GPU", target.counts.total)
        replica = replica or target.replicas[0]
        return run_shell(replica.name, target.gpu_model or "GPU", round(replica.gpus))

    def attach(
        self, target: Target, replica: Replica | None, script: str, streams: Streams, deadline: Deadline
    ) -> int:
        os.write(streams.stderr, f"{target.name} is simulated, so no command really runs there.\n".encode())
        return 0

    def forward(
        self, target: Target, replica: Replica | None, port: int, client: socket, deadline: Deadline
    ) -> None:
        page = f"Port {port} of {target.name}, which is simulated.\n".encode()
        client.recv(65_536)
        client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n" + page)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        now = DemoProvider.clock()
        world = self._store.read(now)
        if isinstance(target, Job):
            return rows.run_details(_require(world.run(target.key, now), target), now)
        return rows.machine_details(_require(world.machine(target.key, now), target), now)

    def manifest(self, target: Target, replica: Replica | None, deadline: Deadline) -> object:
        now = DemoProvider.clock()
        world = self._store.read(now)
        found = world.run(target.key, now) if isinstance(target, Job) else world.machine(target.key, now)
        if found is None:
            raise Rejected(f"{target.name} is gone")
        return {key: it for key, it in msgspec.to_builtins(found).items() if not key.endswith("_at")}

    def checks(self, deadline: Deadline) -> Iterable[Check]:
        inventory = self.inventory(deadline)
        found = f"{counted(len(inventory.nodes), 'machine')} and {counted(len(inventory.jobs), 'job')}"
        yield Check(outcome="ok", finding=f"Simulated: {found}")
        yield Check(outcome="ok", finding="You may launch, read logs and tear down; nothing real is touched")

    def _await_start(
        self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline
    ) -> tuple[Run, Machine]:
        while True:
            now = DemoProvider.clock()
            world = self._store.read(now)
            run = _require(world.run(job.key, now), job)
            if run.started_at is not None and run.started_at <= now:
                return run, _require(world.machine(run.placements[replica.rank].machine, now), job)
            if not options.follow or now >= run.ends_at:
                raise ProviderError(f"{job.name} has not started, so it has no log")
            deadline.sleep(TICK_SECONDS, f"{job.name} to start")

    def _is_live(self, job: Job, now: float) -> bool:
        run = self._store.read(now).run(job.key, now)
        return run is not None and now < run.ends_at


class Cluster(DemoProvider):
    pool = Pool(queues=True, shares=True, max_nodes=math.inf)
    # So that a task whose `infra` asks for a cluster can be tried here.
    aliases: tuple[str, ...] = ("kubernetes", "k8s")

    def set_lease(self, job: Job, expires_at: datetime | None, deadline: Deadline) -> None:
        now = DemoProvider.clock()
        with self._store.change(now) as world:
            run = _require(world.run(job.key, now), job)
            if now >= run.ends_at:
                raise Rejected(f"{job.name} has already ended")
            run.lease_expires_at = expires_at.timestamp() if expires_at else None

    def cordon(self, call: ActionCall, *, cordoned: bool = True) -> str:
        now = DemoProvider.clock()
        with self._store.change(now) as world:
            machine = _require(world.machine(call.target.key, now), call.target)
            if call.reason or not machine.cordoned:
                machine.cordon_reason = call.reason
            machine.cordoned = cordoned
        return f"{machine.name} is {'cordoned' if cordoned else 'uncordoned'}."

    def uncordon(self, call: ActionCall) -> str:
        return self.cordon(call, cordoned=False)

    def drain(self, call: ActionCall) -> str:
        self.cordon(call)
        now = DemoProvider.clock()
        with self._store.change(now) as world:
            evicted = world.evict_runs_on(_require(world.machine(call.target.key, now), call.target), now)
        call.progress(f"Draining {call.target.name}: {counted(evicted, 'job')} terminating")
        call.deadline.sleep(SHUTDOWN_SECONDS, "the drain")
        return f"{call.target.name} is drained: {counted(evicted, 'job')} evicted."


class Slurm(Cluster):
    pool = Pool(queues=True, max_nodes=math.inf)
    aliases = ("slurm",)

    def inventory(self, deadline: Deadline) -> Inventory:
        world, now, listed = self._list()
        return batch.as_slurm(listed, world, now)

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        if task.queue not in (None, offer.pool):
            raise Rejected(f"it has no partition {task.queue}", f"It has {', '.join(batch.PARTITIONS)}.")
        return super().plan(msgspec.structs.replace(task, queue=offer.pool), offer, launch_id)

    def hold(self, call: ActionCall, why: str | None) -> str:
        now = DemoProvider.clock()
        with self._store.change(now) as world:
            _require(world.run(call.target.key, now), call.target).held_for = why
        return f"{call.target.name} is {'held' if why else 'released'}."


class Cloud(DemoProvider):
    pool = Pool(payment="rented")

    def offers(self, deadline: Deadline, gpus: int | None = None) -> Sequence[Offer]:
        now, products = DemoProvider.clock(), sites.PRODUCTS[self.settings.site]
        return [product.offer(self.name, size, now) for product in products for size in product.sizes]

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        now, offer = DemoProvider.clock(), plan.offer
        if not any(current.available for current in self.offers(deadline) if current.id == offer.id):
            raise NoCapacity(f"{self.name} has no {offer.gpus} x {offer.gpu_model} left in {offer.region}")
        machine = Machine(
            key=f"m-{plan.launch_id}",
            name=plan.task.name,
            model=offer.gpu_model or "GPU",
            gpus=offer.gpus,
            created_at=now,
            price=offer.price_per_hour,
            region=offer.region,
            rented=True,
            owner=plans.OWNER,
            launch_id=plan.launch_id,
        )
        run = plans.run_of(plan, "Container" if plan.task.image else "Process", now)
        run.placements = (Placement(machine.key, tuple(range(offer.gpus))),)
        run.started_at = now + BOOT_SECONDS
        with self._store.change(now) as world:
            world.machines.append(machine)
            world.runs.append(run)
        return Launched(kind="node", key=machine.key, name=machine.name)


class PodCloud(Cloud):
    """A prepaid cloud with volumes, whose machines can be stopped."""

    @property
    def _volume(self) -> Volume:
        return Volume(
            provider=self.name,
            key="datasets",
            name="datasets",
            attached=True,
            size_gb=2000,
            cost_per_hour=VOLUME_PRICE,
        )

    def inventory(self, deadline: Deadline) -> Inventory:
        inventory = super().inventory(deadline)
        spend = VOLUME_PRICE + sum(node.cost_per_hour or 0 for node in inventory.nodes)
        credit = Credit(balance=2840.0, spend_per_hour=round(spend, 2))
        return msgspec.structs.replace(inventory, volumes=[self._volume], credit=credit)

    def look_for_volumes(self, names: Sequence[str], deadline: Deadline) -> None:
        """It has only the one."""

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        volumes_of(task, offer, [self._volume])
        return super().plan(task, offer, launch_id)

    def stop_notes(self, node: Node) -> Sequence[str]:
        return ["Its container is wiped.", f"Its disk still bills {dollars(rows.STOPPED_PRICE)}/h."]

    def start_price(self, node: Node, deadline: Deadline) -> float | None:
        now = DemoProvider.clock()
        return _require(self._store.read(now).machine(node.key, now), node).price

    def stop(self, node: Node, deadline: Deadline) -> None:
        now = DemoProvider.clock()
        with self._store.change(now) as world:
            machine = _require(world.machine(node.key, now), node)
            machine.stopped_at = machine.stopped_at or now
            world.delete_runs_on(machine, now)

    def start(self, node: Node, deadline: Deadline) -> None:
        now = DemoProvider.clock()
        with self._store.change(now) as world:
            machine = _require(world.machine(node.key, now), node)
            if machine.stopped_at is not None:
                machine.stopped_at, machine.restarted_at = None, now


_SITES: dict[str, tuple[type[DemoProvider], Callable[[float], World]]] = {
    "prod": (Cluster, sites.prod),
    "research": (Cluster, sites.research),
    "hpc": (Slurm, sites.hpc),
    "cirrus": (Cloud, sites.cirrus),
    "podbay": (PodCloud, sites.podbay),
    "lab": (DemoProvider, sites.lab),
}


def _require(found: Found | None, target: Target) -> Found:
    if found is None:
        raise Rejected(f"{target.name} is gone")
    return found


def _tail(text: str, lines: int | None) -> str:
    if lines is None:
        return text
    return "\n".join(text.split("\n")[-lines - text.endswith("\n") :]) if lines else ""
