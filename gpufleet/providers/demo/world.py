"""The machines and runs of one simulated site. Times are Unix times, and status follows from the clock."""

import math
from collections.abc import Iterator
from typing import Literal

import msgspec

from gpufleet.sdk import JobStatus, NodeStatus

BOOT_SECONDS = 4
START_SECONDS = 1
SHUTDOWN_SECONDS = 1
CPUS_PER_GPU = 12
MEMORY_GIB_PER_GPU = 96
SLICES_PER_CARD = 7

Activity = Literal["train", "serve", "batch", "idle", "crash", "command"]


class Machine(msgspec.Struct, kw_only=True, omit_defaults=True):
    key: str
    name: str
    model: str
    gpus: int
    created_at: float
    price: float | None = None  # per hour while it runs
    region: str | None = None
    rented: bool = False
    owner: str | None = None
    launch_id: str | None = None
    sliced: bool = False  # every card is cut into MIG slices
    cordoned: bool = False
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


class Seat(msgspec.Struct, frozen=True):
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
    command: tuple[str, ...] = ()
    slices: int = 0  # held in place of a whole card
    straggler: int | None = None  # the rank that falls behind
    seats: tuple[Seat, ...] = ()  # empty while it is queued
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

    def holds_cards(self, now: float) -> bool:
        return bool(self.seats) and now < self.ends_at

    def gone(self, now: float) -> bool:
        return _passed(self.deleted_at, now - SHUTDOWN_SECONDS)


class Routine(msgspec.Struct, frozen=True, kw_only=True):
    """A short job that comes back every `period` seconds, unless its cards have been taken."""

    name: str
    owner: str
    seat: Seat
    period: int
    duration: int

    def latest(self, now: float) -> Run:
        number = int(now // self.period)
        return Run(
            key=f"{self.name}-{number}",
            name=f"{self.name}-{number % 1000:03}",
            owner=self.owner,
            activity="batch",
            gpus=len(self.seat.cards),
            created_at=number * self.period,
            started_at=number * self.period + START_SECONDS,
            duration=self.duration,
            seats=(self.seat,),
        )


class World(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    changed_at: float
    machines: list[Machine]
    runs: list[Run]
    routines: list[Routine] = []

    def machines_at(self, now: float) -> list[Machine]:
        return [machine for machine in self.machines if not machine.gone(now)]

    def runs_at(self, now: float) -> list[Run]:
        return [run for run in (*self.runs, *self._routine_runs(now)) if not run.gone(now)]

    def machine(self, key: str, now: float) -> Machine | None:
        return next((machine for machine in self.machines_at(now) if machine.key == key), None)

    def run(self, key: str, now: float) -> Run | None:
        """The run with this key. A routine's joins `runs`, so that a change to it is kept."""
        found = next((run for run in self.runs_at(now) if run.key == key), None)
        if found is not None and found not in self.runs:
            self.runs.append(found)
        return found

    def runs_on(self, machine: Machine) -> list[Run]:
        return [run for run in self.runs if any(seat.machine == machine.key for seat in run.seats)]

    def free_cards(self, machine: Machine, now: float) -> list[int]:
        if machine.status(now) != "ready":
            return []
        held = _held(self.runs_at(now), now)
        cards = (card for card in range(machine.gpus) if card != machine.faulty_card)
        return [card for card in cards if (machine.key, card) not in held]

    def _routine_runs(self, now: float) -> Iterator[Run]:
        held, kept = _held(self.runs, now), {run.key for run in self.runs}
        for routine in self.routines:
            run, seat = routine.latest(now), routine.seat
            if run.key not in kept and not any((seat.machine, card) in held for card in seat.cards):
                yield run


def _held(runs: list[Run], now: float) -> set[tuple[str, int]]:
    seats = (seat for run in runs if run.holds_cards(now) for seat in run.seats)
    return {(seat.machine, card) for seat in seats for card in seat.cards}


def _passed(moment: float | None, now: float) -> bool:
    return moment is not None and moment <= now
