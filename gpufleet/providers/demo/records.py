"""A simulated world, as the records that a real provider would report."""

import zlib
from datetime import UTC, datetime

from gpufleet.providers.demo.world import (
    CPUS_PER_GPU,
    MEMORY_GIB_PER_GPU,
    SLICES_PER_CARD,
    Machine,
    Run,
    Seat,
    World,
)
from gpufleet.sdk import (
    Action,
    CardState,
    Demand,
    Gpu,
    Hindrance,
    Job,
    Node,
    Replica,
    Room,
    Slice,
    job_id,
    node_id,
)
from gpufleet.sdk.catalog import spec

STOPPED_PRICE = 0.04  # per hour, for the disk
CRASH_EVERY_SECONDS = 300
CARD_FAULT = "Xid 79: GPU has fallen off the bus"
NODE_SILENT = "no heartbeat from the node"
IMAGES = {"serve": "registry.example/inference:0.9", "idle": "registry.example/notebook:2.8"}
DEFAULT_IMAGE = "registry.example/trainer:2.8"


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def memory_gib(model: str) -> float | None:
    card = spec(model)
    return card.memory_gib if card else None


class Reporter:
    """One site at one moment."""

    def __init__(self, provider: str, world: World, now: float, *, cluster: bool, stoppable: bool) -> None:
        self._provider = provider
        self._now = now
        self._cluster = cluster
        self._stoppable = stoppable
        self._machines = {machine.key: machine for machine in world.machines_at(now)}
        self._runs = world.runs_at(now)

    def nodes(self) -> list[Node]:
        return [self._node(machine) for machine in self._machines.values()]

    def jobs(self) -> list[Job]:
        return [self._job(run) for run in self._runs]

    def _node(self, machine: Machine) -> Node:
        status = machine.status(self._now)
        tenants = [
            (run, seat)
            for run in self._runs
            for seat in run.seats
            if seat.machine == machine.key and run.holds_cards(self._now)
        ]
        spare = 2 * machine.gpus - sum(_share(run, seat) for run, seat in tenants)
        return Node(
            provider=self._provider,
            key=machine.key,
            name=machine.name,
            status=status,
            reason={"down": NODE_SILENT, "cordoned": "Cordoned for a driver upgrade"}.get(status),
            status_since=moment(machine.down_since or machine.stopped_at or machine.restarted_at),
            gpu_model=machine.model,
            cards=tuple(self._card(machine, index, tenants) for index in range(machine.gpus)),
            slices=_slices(machine, tenants),
            room=Room(cpus=spare * CPUS_PER_GPU, memory_gib=spare * MEMORY_GIB_PER_GPU),
            rented=machine.rented,
            cost_per_hour=STOPPED_PRICE if status == "stopped" else machine.price,
            cost_source=None if machine.price is None else "billed" if machine.rented else "rate",
            instance_type=f"{machine.gpus}x-{machine.model.lower()}" if machine.rented else None,
            region=machine.region,
            address=None if status in ("starting", "stopped") else _address(machine),
            owner=machine.owner,
            created_at=moment(machine.created_at),
            launch_id=machine.launch_id,
            actions=self._node_actions(machine),
        )

    def _node_actions(self, machine: Machine) -> frozenset[Action]:
        status = machine.status(self._now)
        possible: dict[Action, bool] = {
            "shell": status == "ready" and not self._cluster,
            "terminate": machine.rented and status != "terminating",
            "stop": self._stoppable and status == "ready",
            "start": self._stoppable and status == "stopped",
        }
        return frozenset(action for action, applies in possible.items() if applies)

    def _card(self, machine: Machine, index: int, tenants: list[tuple[Run, Seat]]) -> Gpu:
        jobs = tuple(job_id(self._provider, run.key) for run, seat in tenants if index in seat.cards)
        fault = CARD_FAULT if index == machine.faulty_card else None
        state: CardState = "free"
        if fault or machine.status(self._now) in ("down", "stopped"):
            state = "unavailable"
        elif jobs or machine.rented:
            state = "used"
        elif machine.cordoned:
            state = "unavailable"
        return Gpu(index=index, state=state, jobs=jobs, memory_gib=memory_gib(machine.model), fault=fault)

    def _job(self, run: Run) -> Job:
        status = run.status(self._now)
        finished = status in ("succeeded", "failed")
        hindrance = self._hindrance(run)
        machine = self._machines.get(run.seats[0].machine) if run.seats else None
        actions: dict[Action, bool] = {
            "logs": True,
            "shell": status == "running",
            "terminate": status != "terminating",
        }
        return Job(
            provider=self._provider,
            key=run.key,
            name=run.name,
            kind=run.kind,
            status=status,
            raw_status="CrashLoopBackOff" if hindrance and hindrance.kind == "crash" else None,
            reason="Its lease ended" if finished and run.outlasts_lease else None,
            namespace=run.owner if self._cluster else None,
            owner=run.owner,
            labels={"team": run.owner},
            gpus=round(run.slices / SLICES_PER_CARD, 2) or run.gpus * run.replicas,
            gpu_model=machine.model if machine else run.model,
            image=run.image or IMAGES.get(run.activity, DEFAULT_IMAGE),
            replicas=tuple(self._replica(run, rank) for rank in range(run.replicas)),
            demand=_demand(run) if status == "queued" else None,
            hindrance=hindrance,
            exit_code=run.exit_code if finished and not run.outlasts_lease else None,
            created_at=moment(run.created_at),
            started_at=moment(run.started_at),
            finished_at=moment(run.ends_at) if finished else None,
            lease_expires_at=None if finished else moment(run.lease_expires_at),
            enforces_own_lease=self._cluster,
            launch_id=run.launch_id,
            actions=frozenset(action for action, applies in actions.items() if applies),
        )

    def _replica(self, run: Run, rank: int) -> Replica:
        seat = run.seats[rank] if run.seats else None
        held = _share(run, seat) if seat and run.holds_cards(self._now) else 0
        name = f"{run.name}-{rank}" if self._cluster else run.name
        return Replica(
            name=name,
            rank=rank,
            status=run.status(self._now),
            node=node_id(self._provider, seat.machine) if seat else None,
            hostname=f"{name}.{run.owner}.example" if seat and self._cluster else None,
            gpus=held,
            cpus=held * CPUS_PER_GPU,
            memory_gib=held * MEMORY_GIB_PER_GPU,
            restarts=restarts(run, self._now),
            containers=("server", "metrics") if run.kind == "Deployment" else (),
        )

    def _hindrance(self, run: Run) -> Hindrance | None:
        status = run.status(self._now)
        if status == "queued":
            message = f"0/{len(self._machines)} nodes are available: not enough free GPUs"
            return Hindrance(kind="placement", message=message, since=moment(run.created_at))
        if status == "starting" and run.activity == "crash":
            return Hindrance(kind="crash", message="exit code 1", since=moment(run.started_at))
        return None


def restarts(run: Run, now: float) -> int:
    return int((now - run.created_at) // CRASH_EVERY_SECONDS) if run.activity == "crash" else 0


def _share(run: Run, seat: Seat) -> float:
    return run.slices / SLICES_PER_CARD or len(seat.cards)


def _slices(machine: Machine, tenants: list[tuple[Run, Seat]]) -> tuple[Slice, ...]:
    if not machine.sliced:
        return ()
    used = sum(run.slices for run, _ in tenants)
    return (Slice(name="mig-1g.10gb", total=machine.gpus * SLICES_PER_CARD, used=used),)


def _demand(run: Run) -> Demand:
    return Demand(
        replicas=run.replicas,
        gpus=run.gpus,
        gpu_model=run.model,
        cpus=run.gpus * CPUS_PER_GPU,
        memory_gib=run.gpus * MEMORY_GIB_PER_GPU,
    )


def _address(machine: Machine) -> str:
    # Both ranges are reserved for documentation, so they lead nowhere.
    network = "203.0.113" if machine.rented else "192.0.2"
    return f"{network}.{zlib.crc32(machine.key.encode()) % 250 + 2}"
