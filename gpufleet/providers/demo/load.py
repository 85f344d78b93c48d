"""How busy the simulated cards are: a function of the time alone, so that past and present agree."""

import math
import zlib
from collections.abc import Iterator, Sequence

from gpufleet.providers.demo.world import SLICES_PER_CARD, Machine, Run, World, memory_gib, moment
from gpufleet.sdk import Reading, node_id

FINE_STEP, FINE_SPAN = 30, 1800
COARSE_STEP = 300
# Rented machines get enough history to show nine idle hours. More would slow start-up.
RENTED_SPAN, OWNED_SPAN = 12 * 3600, 2 * 3600
FULL_POWER_W = {"B200": 1000, "MI300X": 750, "H100-SXM": 700, "H200": 700, "L4": 72}
USUAL_POWER_W = 380


class _Card:
    def __init__(self, provider: str, machine: Machine, index: int, runs: Sequence[Run]) -> None:
        self._node = node_id(provider, machine.key)
        self._index = index
        self._memory = memory_gib(machine.model) or 0.0
        self._power = FULL_POWER_W.get(machine.model, USUAL_POWER_W)
        self._holders = [
            (run, rank, run.ends_at, zlib.crc32(run.name.encode()) % 1000)
            for run in runs
            for rank, placement in enumerate(run.placements)
            if placement.machine == machine.key and index in placement.cards
        ]

    def reading(self, time: float, *, past: bool = False) -> Reading:
        load, memory = self._use(time)
        return Reading(
            node=self._node,
            index=self._index,
            load=load,
            memory_gib=self._memory,
            memory_used_gib=memory,
            temperature_c=None if past else round(31 + self._index % 4 + load * 0.42),
            power_w=None if past else round(self._power * (0.1 + load * 0.0085)),
            at=moment(time) if past else None,
        )

    def _use(self, time: float) -> tuple[int, float]:
        for run, rank, ends_at, seed in self._holders:
            if time < ends_at and (time >= (run.started_at or 0) or run.activity == "idle"):
                load = _load(run, rank, time, seed) + 2 * math.sin(time / 11 + self._index * 2.3)
                if run.activity in ("idle", "crash") and time >= (run.started_at or 0):
                    return 0, 0.4
                share = run.slices / SLICES_PER_CARD or 1
                memory = self._memory * share * (0.6 + seed / 3000)
                return round(max(8, min(100, load * share))), round(memory, 1)
        return 0, 0.0


def _load(run: Run, rank: int, time: float, seed: int) -> float:
    wave = (math.sin(time / 47 + seed) + math.sin(time / 131 + 2 * seed) + math.sin(time / 890 + seed)) / 3
    if rank == run.straggler:
        return 41 + 14 * wave
    if run.activity == "serve":
        return 48 + 44 * wave
    if run.activity == "batch":
        return 68 + 32 * wave
    saving_checkpoint = (time + 7 * seed) % 660 < 35
    return 38 if saving_checkpoint else 88 + seed % 7 + 9 * wave


def readings(provider: str, world: World, now: float, *, with_past: bool) -> Iterator[Reading]:
    runs = world.runs_at(now)
    for machine in world.machines_at(now):
        if machine.status(now) not in ("ready", "cordoned"):
            continue
        span = RENTED_SPAN if machine.rented else OWNED_SPAN
        ages = (*range(span, FINE_SPAN, -COARSE_STEP), *range(FINE_SPAN, 0, -FINE_STEP)) if with_past else ()
        times = [now - age for age in ages if now - age >= (machine.restarted_at or machine.created_at)]
        for index in range(machine.gpus):
            if index != machine.faulty_card:
                card = _Card(provider, machine, index, runs)
                yield from (card.reading(time, past=True) for time in times)
                yield card.reading(now)
