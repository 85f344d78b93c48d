"""One simulated site, and where it is saved. Times are Unix times, and status follows from the clock."""

import copy
import fcntl
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.sdk import JobStatus, NodeStatus, Rejected, write_private_file
from gpufleet.sdk.catalog import matches, spec
from gpufleet.sdk.files import make_private_folder, set_aside

BOOT_SECONDS = 4
START_SECONDS = 1
SHUTDOWN_SECONDS = 1
CRASH_EVERY_SECONDS = 300
CPUS_PER_GPU = 12
MEMORY_GIB_PER_GPU = 96
SLICES_PER_CARD = 7

Activity = Literal["train", "serve", "batch", "idle", "crash", "command"]

RESET_AFTER_SECONDS = 6 * 3600


class Machine(msgspec.Struct, kw_only=True, omit_defaults=True):
    key: str
    name: str
    model: str
    gpus: int
    created_at: float
    price: float | None = None  # per hour while it runs
    region: str | None = None
    partition: str | None = None
    rented: bool = False
    owner: str | None = None
    launch_id: str | None = None
    sliced: bool = False  # every card is cut into MIG slices
    cordoned: bool = False
    cordon_reason: str = "driver upgrade"
    faulty_card: int | None = None
    down_since: float | None = None
    restarted_at: float | None = None
    stopped_at: float | None = None
    terminated_at: float | None = None

    def status(self, now: float) -> NodeStatus:
        if self.terminated_at is not None:
            return "terminating"
        if _passed(self.stopped_at, now):
            return "stopped" if _passed(self.stopped_at, now - SHUTDOWN_SECONDS) else "stopping"
        if _passed(self.down_since, now):
            return "down"
        if now < (self.restarted_at or self.created_at) + BOOT_SECONDS:
            return "starting"
        return "cordoned" if self.cordoned else "ready"

    def gone(self, now: float) -> bool:
        return _passed(self.terminated_at, now - SHUTDOWN_SECONDS)


class Placement(msgspec.Struct, frozen=True):
    """Where one replica runs."""

    machine: str  # key
    cards: tuple[int, ...]


class Run(msgspec.Struct, kw_only=True, omit_defaults=True):
    key: str
    name: str
    owner: str
    activity: Activity
    gpus: int  # per replica
    created_at: float
    kind: str = "Job"
    replicas: int = 1
    model: str | None = None
    image: str | None = None
    queue: str | None = None
    held_for: str | None = None  # why it is not scheduled
    tasks_waiting: int = 0  # of an array, whose replicas are the tasks that run
    command: tuple[str, ...] = ()
    slices: int = 0  # held in place of a whole card
    straggler: int | None = None  # the rank that falls behind
    placements: tuple[Placement, ...] = msgspec.field(default=(), name="seats")  # empty while queued
    started_at: float | None = None
    duration: float | None = None
    exit_code: int = 0
    lease_expires_at: float | None = None
    deleted_at: float | None = None
    launch_id: str | None = None

    @property
    def ends_at(self) -> float:
        done = None if self.started_at is None or self.duration is None else self.started_at + self.duration
        ends = (done, self.lease_expires_at, self.deleted_at)
        return min((end for end in ends if end is not None), default=math.inf)

    @property
    def outlasts_lease(self) -> bool:
        return self.ends_at == self.lease_expires_at

    def status(self, now: float) -> JobStatus:
        if self.deleted_at is not None:
            return "terminating"
        if now >= self.ends_at:
            return "failed" if self.exit_code or self.outlasts_lease else "succeeded"
        if self.started_at is None:
            return "queued"
        return "starting" if now < self.started_at or self.activity == "crash" else "running"

    def restarts(self, now: float) -> int:
        return int((now - self.created_at) // CRASH_EVERY_SECONDS) if self.activity == "crash" else 0

    def holds_cards(self, now: float) -> bool:
        return bool(self.placements) and now < self.ends_at

    def gone(self, now: float) -> bool:
        return _passed(self.deleted_at, now - SHUTDOWN_SECONDS)


class RecurringJob(msgspec.Struct, frozen=True, kw_only=True):
    """A short job that comes back every `period` seconds, unless its cards have been taken."""

    name: str
    owner: str
    placement: Placement = msgspec.field(name="seat")
    period: int
    duration: int

    def latest(self, now: float) -> Run:
        number = int(now // self.period)
        return Run(
            key=f"{self.name}-{number}",
            name=f"{self.name}-{number % 1000:03}",
            owner=self.owner,
            activity="batch",
            gpus=len(self.placement.cards),
            created_at=number * self.period,
            started_at=number * self.period + START_SECONDS,
            duration=self.duration,
            placements=(self.placement,),
        )


class World(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    changed_at: float
    machines: list[Machine]
    runs: list[Run]
    recurring: list[RecurringJob] = msgspec.field(default_factory=list, name="routines")

    def machines_at(self, now: float) -> list[Machine]:
        return [machine for machine in self.machines if not machine.gone(now)]

    def runs_at(self, now: float) -> list[Run]:
        return [run for run in (*self.runs, *self._recurring_runs(now)) if not run.gone(now)]

    def machine(self, key: str, now: float) -> Machine | None:
        return next((machine for machine in self.machines_at(now) if machine.key == key), None)

    def run(self, key: str, now: float) -> Run | None:
        """The run with this key. A recurring one is added to `runs`, so that a change to it is saved."""
        found = next((run for run in self.runs_at(now) if run.key == key), None)
        if found is not None and found not in self.runs:
            self.runs.append(found)
        return found

    def delete_runs_on(self, machine: Machine, now: float) -> None:
        for run in self.runs:
            if any(placement.machine == machine.key for placement in run.placements):
                run.deleted_at = run.deleted_at or now

    def evict_runs_on(self, machine: Machine, now: float) -> int:
        """Returns how many there were."""
        live = (run for run in self.runs_at(now) if run.holds_cards(now))
        keys = [run.key for run in live if any(it.machine == machine.key for it in run.placements)]
        for run in filter(None, (self.run(key, now) for key in keys)):
            if run.kind == "Deployment":
                run.placements, run.started_at = (), None
            else:
                run.deleted_at = now
        return len(keys)

    def place(self, run: Run, now: float) -> tuple[Placement, ...]:
        """A separate machine for each replica, the fullest first. Empty unless all replicas fit."""
        held, fitting = _held(self.runs_at(now), now), []
        for machine in self.machines_at(now):
            is_open = machine.status(now) == "ready" and machine.partition in (None, run.queue)
            if is_open and not machine.sliced and matches(run.model, machine.model):
                healthy = (card for card in range(machine.gpus) if card != machine.faulty_card)
                free = tuple(card for card in healthy if (machine.key, card) not in held)
                if len(free) >= run.gpus:
                    fitting.append(Placement(machine.key, free))
        if len(fitting) < run.replicas:
            return ()
        fitting.sort(key=lambda placement: len(placement.cards))
        return tuple(Placement(one.machine, one.cards[: run.gpus]) for one in fitting[: run.replicas])

    def schedule(self, now: float) -> list[Run]:
        """Start the queued runs that fit, oldest first, and return them."""
        started = []
        for run in self.runs:
            if run.status(now) == "queued" and not run.held_for and (placements := self.place(run, now)):
                run.placements, run.started_at = placements, now + START_SECONDS
                started.append(run)
        return started

    def estimate_starts(self, now: float) -> dict[str, float | None]:
        """When queued runs will start, by key. It schedules a copy again at each known end of a run."""
        future = msgspec.structs.replace(self, runs=[*map(copy.copy, self.runs)])
        starts: dict[str, float | None] = {}
        while ends := [run.ends_at for run in future.runs if now < run.ends_at < math.inf]:
            now = min(ends)
            starts |= {run.key: run.started_at for run in future.schedule(now)}
        return starts

    def _recurring_runs(self, now: float) -> Iterator[Run]:
        held, kept = _held(self.runs, now), {run.key for run in self.runs}
        for job in self.recurring:
            run, placement = job.latest(now), job.placement
            if run.key not in kept and not any((placement.machine, card) in held for card in placement.cards):
                yield run


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def memory_gib(model: str) -> float | None:
    card = spec(model)
    return card.memory_gib if card else None


def _held(runs: list[Run], now: float) -> set[tuple[str, int]]:
    placements = (placement for run in runs if run.holds_cards(now) for placement in run.placements)
    return {(placement.machine, card) for placement in placements for card in placement.cards}


def _passed(time: float | None, now: float) -> bool:
    return time is not None and time <= now


class WorldStore:
    """Nothing is stored until the first change, so an untouched demo always opens in its initial state."""

    def __init__(self, folder: Path, initial: Callable[[float], World]) -> None:
        self._path = folder / "world.json"
        self._initial = initial
        self._began_at: float | None = None
        self._lock = threading.Lock()  # On NFS, a file lock does not keep a process's own threads apart.

    def read(self, now: float, *, to_change: bool = False) -> World:
        try:
            world = msgspec.json.decode(self._path.read_bytes(), type=World)
            if abs(now - world.changed_at) < RESET_AFTER_SECONDS:
                return world
        except ValueError:
            if to_change:
                set_aside(self._path)
        except OSError as error:
            if to_change and not isinstance(error, FileNotFoundError):
                raise
        if self._began_at is None or abs(now - self._began_at) >= RESET_AFTER_SECONDS:
            self._began_at = now
        return self._initial(self._began_at)

    @contextmanager
    def change(self, now: float) -> Iterator[World]:
        """The world, saved if the block raises nothing. It is locked against other processes."""
        try:
            lock_path = make_private_folder(self._path.parent) / "lock"
            with self._lock, os.fdopen(os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield (world := self.read(now, to_change=True))
                world.changed_at = now
                write_private_file(self._path, msgspec.json.encode(world))
        except OSError as error:
            raise Rejected(
                f"The demo cannot save {self._path}: {error.strerror}",
                "Make room there, or set XDG_STATE_HOME to a folder that you can write.",
            ) from error
