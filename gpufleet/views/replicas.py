"""A job's replicas side by side, so that a straggler stands out."""

from statistics import median
from typing import NamedTuple

from gpufleet.model import Gpu, Job, Node, Replica
from gpufleet.text import counted
from gpufleet.views import figures, glyphs, table
from gpufleet.views.cells import Cell, cell, joined
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Row, View, attribute

STRAGGLER_POINTS = 20  # of load, below the median of the job's ranks
METER_WIDTH = 12
TREND_STEPS = 20


class Rank(NamedTuple):
    job: Job
    replica: Replica
    node: Node | None
    cards: list[tuple[Node, Gpu]]  # the job's on that node: replicas that share a node cannot be told apart
    load: float | None
    lag: float = 0  # points of load below the median


def _rank(job: Job, replica: Replica, context: ViewContext) -> Rank:
    node = context.snapshot.find_node(replica.node or "")
    cards = (
        [(node, card) for card in node.cards or () if job.id in card.jobs] if node and replica.gpus else []
    )
    loads = [card.load for _, card in cards if card.load is not None]
    return Rank(job, replica, node, cards, sum(loads) / len(loads) if loads else None)


def ranks_of(job: Job, context: ViewContext) -> list[Rank]:
    ranks = [_rank(job, replica, context) for replica in job.replicas]
    loads = [rank.load for rank in ranks if rank.load is not None]
    usual = median(loads) if loads else 0
    return [rank if rank.load is None else rank._replace(lag=usual - rank.load) for rank in ranks]


def _meter(rank: Rank, context: ViewContext) -> Cell:
    if rank.load is None:
        return ()
    return figures.meter(rank.load / 100, METER_WIDTH, "warning" if rank.lag >= STRAGGLER_POINTS else "busy")


def _note(rank: Rank, context: ViewContext) -> Cell:
    replica = rank.replica
    notes = (
        figures.alert(context, rank.job.provider),
        cell(f"{glyphs.WARNING} straggler" if rank.lag >= STRAGGLER_POINTS else None, "warning"),
        cell(counted(replica.restarts, "restart") if replica.restarts else None, "warning"),
        cell(f"exit {replica.exit_code}" if replica.exit_code else None, "bad"),
        cell(replica.raw_status if replica.status not in ("running", "succeeded") else None, "muted"),
    )
    return joined(notes, " · ")


def _node(rank: Rank, context: ViewContext) -> Cell:
    return cell(rank.node.name) if rank.node else figures.NOTHING


def _load(rank: Rank, context: ViewContext) -> Cell:
    return figures.load(rank.load, context) if rank.replica.gpus else figures.NOTHING


def _trend(rank: Rank, context: ViewContext) -> Cell:
    return figures.trend(context.histories(rank.cards), context, steps=TREND_STEPS)


_COLUMNS: list[Column[Rank]] = [
    Column("RANK", lambda it, _: cell(str(it.replica.rank)), attribute("replica.rank"), align="right"),
    table.name_column("NAME", "replica.name"),
    Column("NODE", _node, priority=3, least=12, keeps_end=True),
    Column("STATUS", lambda it, _: figures.status(it.replica.status), attribute("replica.status")),
    Column("GPUS", lambda it, _: figures.number(it.replica.gpus), priority=5, align="right"),
    Column("TREND", _trend, priority=6, wanted=figures.has_history),
    Column("LOAD", _load, attribute("load"), priority=1, align="right"),
    Column("", _meter, priority=4, wanted=figures.has_history),
    Column("NOTE", _note, priority=2, least=12),
    Column("HOSTNAME", lambda rank, _: cell(rank.replica.hostname, "muted"), priority=7, least=24),
]


def replicas_view(job: Job) -> View[Rank]:
    def rows(context: ViewContext) -> list[Row]:
        current = context.snapshot.find_job(job.id)
        ranks = (it for it in ranks_of(current, context) if _passes(it, context)) if current else ()
        return [Row(f"{job.id}/{it.replica.rank}/{it.replica.name}", it) for it in ranks]

    return View(
        title=job.name,
        columns=_COLUMNS,
        rows=rows,
        empty="No replicas.",
        provider_of=lambda rank: rank.job.provider,
    )


def _passes(rank: Rank, context: ViewContext) -> bool:
    replica, node = rank.replica, rank.node.name if rank.node else None
    return context.passes({"name": replica.name, "status": replica.status, "node": node})
