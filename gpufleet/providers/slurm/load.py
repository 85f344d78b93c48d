"""Load: of every card from Prometheus, or of the user's own jobs from the accounts or nvidia-smi."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.providers.slurm import commands, notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.jobs import Seat
from gpufleet.providers.slurm.listing import Lister
from gpufleet.providers.slurm.steps import step_options
from gpufleet.sdk import Deadline, Job, Node, Reading, node_id, write_private_file
from gpufleet.sdk.ssh.connection import Connection

# Each reading is a step in the job's record. It is just under the time for which the fleet shows one.
EVERY_SECONDS = 240
MOST_STEPS = 8  # in one round
STEP_SECONDS = 8


class _Taken(msgspec.Struct):
    at: float
    readings: list[Reading]


class _Stored(msgspec.Struct):
    version: Literal[1]
    seats: dict[str, _Taken]  # by job id and node


def from_prometheus(
    url: str, cluster: Cluster, nodes: Sequence[Node], deadline: Deadline
) -> Iterator[Reading]:
    from gpufleet.sdk import dcgm  # Its HTTP client is slow to import.

    samples = dcgm.samples_by_node(url, {name: name for name in cluster.nodes}, deadline, nodes)
    for node in nodes:
        for index, some in dcgm.by_card(node, samples.get(node.key, ())).items():
            if node.key not in cluster.holdings.guessed:
                yield dcgm.card_reading(node.id, index, some)
            elif fault := dcgm.card_fault(some):  # Its load could be put down to the wrong job.
                yield Reading(node=node.id, index=index, fault=fault)


class OwnLoad:
    """The readings are kept in a file, so that a script which runs gpufleet in a loop adds no steps."""

    def __init__(self, provider: str, lister: Lister, connection: Connection, cache: Path) -> None:
        self._provider, self._lister, self._connection = provider, lister, connection
        self._path = cache / "load.json"
        self._given: dict[str, float] = {}

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> list[Reading]:
        cluster, now, wanted = self._lister.current(deadline), time.time(), {node.id for node in nodes}
        own = (it for it in self._lister.rows.values() if isinstance(it, Job) and "shell" in it.actions)
        seats = {
            f"{replica.handle.record.id} {replica.hostname}": replica.handle
            for job in own
            for replica in job.replicas
            if replica.gpus >= 1 and replica.node in wanted and replica.raw_status == "RUNNING"
        }
        if not seats:
            return []
        taken = self._stored(now)
        due = sorted((it for it in seats if it not in taken), key=lambda it: self._given.get(it, 0))
        if cluster.site.has("AccountingStorageTRES", "gres/gpuutil") and due:
            taken |= self._from_accounts({it: seats[it] for it in due}, now, deadline)
        due = [it for it in due if it not in taken][:MOST_STEPS] if cluster.settings.probe_load else []
        if due:
            taken |= self._from_steps({it: seats[it] for it in due}, cluster, now, deadline)
        fresh = {it: taken[it] for it in seats if it in taken and self._given.get(it) != taken[it].at}
        if fresh:
            with suppress(OSError):
                write_private_file(self._path, msgspec.json.encode(_Stored(1, taken)))
        self._given = {it: at for it, at in self._given.items() if now - at < 10 * EVERY_SECONDS}
        self._given |= {key: it.at for key, it in fresh.items()}
        return self._with_neighbours(fresh, taken, seats)

    @staticmethod
    def _with_neighbours(
        fresh: dict[str, _Taken], taken: dict[str, _Taken], seats: dict[str, Seat]
    ) -> list[Reading]:
        """The fleet replaces all of a node's readings at once."""
        nodes = {seats[key].node for key in fresh}
        return [
            it for key in seats if key in taken and seats[key].node in nodes for it in taken[key].readings
        ]

    def _stored(self, now: float) -> dict[str, _Taken]:
        with suppress(OSError, ValueError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored).seats
            return {key: it for key, it in stored.items() if 0 <= now - it.at < EVERY_SECONDS}
        return {}

    def _from_accounts(self, seats: dict[str, Seat], now: float, deadline: Deadline) -> dict[str, _Taken]:
        """sstat sums over a step's cards, so each card is given the job's mean."""
        ids = ",".join(dict.fromkeys(seat.record.id for seat in seats.values()))
        words = (
            "timeout",
            str(STEP_SECONDS),
            "sstat",
            "-a",
            "-n",
            "-P",
            "-j",
            ids,
            "-o",
            "JobID,TRESUsageInTot",
        )
        totals: dict[str, tuple[float, float]] = {}
        for line in commands.ask(self._connection, deadline, *words).text("answer").splitlines():
            step, _, usage = line.partition("|")
            if "gres/gpuutil" in (amounts := notation.pairs(usage)):
                load, memory = totals.get(job := step.partition(".")[0], (0, 0))
                used = notation.count(amounts.get("gres/gpumem", "")) / 2**30
                totals[job] = load + notation.count(amounts["gres/gpuutil"]), memory + used
        found = {}
        for key, seat in seats.items():
            if total := totals.get(seat.record.id) or totals.get(seat.record.label):
                load, memory = (it / max(1, seat.record.request.total) for it in total)
                fields = {"load": min(100, round(load, 1)), "memory_used_gib": round(memory, 2)}
                found[key] = _Taken(now, [self._reading(seat, it, **fields) for it in seat.holding.units])
        return found

    def _from_steps(
        self, seats: dict[str, Seat], cluster: Cluster, now: float, deadline: Deadline
    ) -> dict[str, _Taken]:
        calls = (shlex.join(["probe", key, *step_options(seat, cluster.site)]) for key, seat in seats.items())
        text = commands.script("probe", seconds=STEP_SECONDS) + " &\n".join(calls) + " &\nwait\n"
        lines = [line.split("|") for line in self._connection.run(text, deadline).splitlines()]
        return {
            key: _Taken(
                now, list(self._of_step(seat, [it[1:] for it in lines if it[0] == key and it[2:]], cluster))
            )
            for key, seat in seats.items()
        }

    def _of_step(self, seat: Seat, lines: Sequence[Sequence[str]], cluster: Cluster) -> Iterator[Reading]:
        """Where devices are not confined, nvidia-smi shows the whole node, and else only the job's cards."""
        rows = [[it.strip() for it in line[1].split(",")] for line in lines if line[1].count(",") == 5]
        units = seat.holding.units
        if len(rows) != len(units):
            is_known = seat.node not in cluster.holdings.guessed
            real = notation.indices(lines[0][0]) if rows else ()
            rows = [row for row in rows if notation.epoch(row[0]) in (real or (units if is_known else ()))]
        for index, row in zip(units, rows, strict=True) if len(rows) == len(units) else ():
            load, used, size, temperature, power = map(_number, row[1:])
            yield self._reading(
                seat,
                index,
                load=load,
                memory_gib=round(size / 1024, 2) if size else None,
                memory_used_gib=None if used is None else round(used / 1024, 2),
                temperature_c=temperature or None,
                power_w=power,
            )

    def _reading(self, seat: Seat, index: int, **fields: float | None) -> Reading:
        return Reading(node=node_id(self._provider, seat.node or ""), index=index, **fields)  # type: ignore[arg-type]


def _number(text: str) -> float | None:
    return float(text) if text.replace(".", "", 1).isdecimal() else None
