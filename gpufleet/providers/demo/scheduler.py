"""Gives queued runs their cards."""

from gpufleet.providers.demo.world import START_SECONDS, Run, Seat, World
from gpufleet.sdk.catalog import matches


def find_seats(world: World, run: Run, now: float) -> tuple[Seat, ...]:
    """A machine of its own for each replica, the fullest first, or nothing unless all replicas fit."""
    suitable = [
        Seat(machine.key, tuple(world.free_cards(machine, now)))
        for machine in world.machines_at(now)
        if machine.status(now) == "ready" and not machine.sliced and matches(run.model, machine.model)
    ]
    roomy = sorted((seat for seat in suitable if len(seat.cards) >= run.gpus), key=lambda s: len(s.cards))
    if len(roomy) < run.replicas:
        return ()
    return tuple(Seat(seat.machine, seat.cards[: run.gpus]) for seat in roomy[: run.replicas])


def can_start_any(world: World, now: float) -> bool:
    return any(find_seats(world, run, now) for run in world.runs if run.status(now) == "queued")


def start_what_fits(world: World, now: float) -> None:
    for run in world.runs:
        if run.status(now) == "queued" and (seats := find_seats(world, run, now)):
            run.seats, run.started_at = seats, now + START_SECONDS
