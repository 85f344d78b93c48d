"""What is inside a row, and what a command on it acts on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpufleet.model import Gpu, Job, Node, Offer, Problem, Target
from gpufleet.views.cards import GPUS, card_rows
from gpufleet.views.context import ViewContext
from gpufleet.views.grouping import NOT_HELD, UNREADABLE, Group, job_group
from gpufleet.views.jobs import JOBS
from gpufleet.views.nodes import NODES
from gpufleet.views.replicas import Rank, replicas_view
from gpufleet.views.table import Row, View


def _only(view: View[Any], title: str, keep: Callable[[Any, ViewContext], bool]) -> View[Any]:
    return replace(
        view, title=title, rows=lambda context: [it for it in view.rows(context) if keep(it.record, context)]
    )


def _cards_of(node_id: str, context: ViewContext) -> list[Row]:
    if context.filtered:
        return [row for row in GPUS.rows(context) if row.record[0].id == node_id]
    node = context.snapshot.find_node(node_id)
    return card_rows(node) if node else []


def jobs_on(node: Node) -> View[Job]:
    return _only(JOBS, f"Jobs on {node.name}", lambda job, _: node.id in job.nodes)


def _holds(job: Job, node_id: str, index: int, context: ViewContext) -> bool:
    node = context.snapshot.find_node(node_id) if node_id in job.nodes else None
    return any(card.index == index and job.id in card.jobs for card in (node.cards if node else None) or ())


def _members(group: Group) -> View[Any]:
    key, name = group.key, group.name
    if key == "provider":
        return _only(NODES, name, lambda node, _: node.provider == name)
    if key == "model":
        return _only(NODES, name, lambda node, _: (node.gpu_model or UNREADABLE) == name)
    if name in (NOT_HELD, UNREADABLE):
        return _only(NODES, name, lambda node, _: not node.rented and node.counts.used < node.counts.total)
    if not group.jobs:
        return _only(
            NODES, name, lambda node, _: node.rented and (key != "owner" or node.owner in (name, None))
        )
    return _only(JOBS, name, lambda job, context: job_group(job, key, context) == name)


def inside(record: object) -> View[Any] | None:
    """Node, cards, jobs, replicas. None where there is nothing further in."""
    match record:
        case Node(cards=cards) if cards:
            return replace(GPUS, title=record.name, rows=lambda context: _cards_of(record.id, context))
        case Node():
            return jobs_on(record)
        case (Node() as node, Gpu(jobs=jobs, index=index)) if jobs:
            return _only(JOBS, f"GPU {index}", lambda job, context: _holds(job, node.id, index, context))
        case Job(replicas=replicas) if replicas:
            return replicas_view(record)
        case Group():
            return _members(record)
    return None


def target_of(record: object, context: ViewContext) -> Target | None:
    """A card stands for the one job that holds it, or else for its machine."""
    match record:
        case Node() | Job():
            return record
        case Rank():
            return record.job
        case Problem():
            return context.snapshot.find(record.subject)
        case (Node() as node, Gpu() as card):
            holders = context.holders(card)
            return holders[0] if len(holders) == 1 else node
    return None


def problem_of(record: object, context: ViewContext) -> Problem | None:
    if isinstance(record, Node | Job):
        return context.problem_of(record)
    return record if isinstance(record, Problem) else None


def name_of(record: object) -> str:
    """What `c` copies."""
    match record:
        case Node() | Job() | Problem() | Group():
            return record.name
        case Rank():
            return record.replica.name
        case Offer():
            return f"{record.gpu_model}:{record.gpus}" if record.gpu_model else record.id
        case (Node() as node, Gpu() as card):
            return card.uuid or f"{node.name}/{card.index}"
    raise TypeError(f"{type(record).__name__} is no kind of row")
