"""What is inside a row, and what a command on it acts on.

A new view's records need no case here: they may have a `name`, a `subject` (an id) and an `inside()` method.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from gpufleet.model import Job, Node, Offer, Problem, Target, TimelineEvent
from gpufleet.text import plain_name
from gpufleet.views import gpus, jobs
from gpufleet.views.context import ViewContext, among
from gpufleet.views.gpus import Card, card_rows
from gpufleet.views.replicas import Rank, replicas_view
from gpufleet.views.table import Row, View

CLOCKS_DIFFER_BY = timedelta(minutes=1)


def _holds(job: Job, node_id: str, index: int, context: ViewContext) -> bool:
    node = context.snapshot.find_node(node_id) if node_id in job.nodes else None
    return any(card.index == index and job.id in card.jobs for card in (node.cards if node else None) or ())


def inside(record: object) -> View[Any] | None:
    """A node opens to its cards, a card to its jobs, and a job to its replicas."""
    match record:
        case Node(cards=cards, id=node_id) if cards:

            def rows(context: ViewContext) -> list[Row]:
                return card_rows(among(context.snapshot.nodes, [node_id]), context)

            return replace(gpus.VIEW, title=record.name, rows=rows)
        case Node():
            return jobs.VIEW.only(f"Jobs on {record.name}", lambda job, _: record.id in job.nodes)
        case Card(node, card) if card.jobs:
            return jobs.VIEW.only(
                f"GPU {card.index}", lambda job, context: _holds(job, node.id, card.index, context)
            )
        case Job(replicas=replicas) if replicas:
            return replicas_view(record)
    return record.inside() if hasattr(record, "inside") else None


def target_of(record: object, context: ViewContext) -> Target | None:
    """A card stands for the one job that holds it, or else for its machine."""
    match record:
        case Node() | Job():
            return record
        case Rank():
            return record.job
        case Card(node, card):
            holders = context.holders(card)
            return holders[0] if len(holders) == 1 else node
        case TimelineEvent():  # A later job may have its name.
            found = context.snapshot.find(record.subject)
            is_later = found and found.created_at and found.created_at - record.at > CLOCKS_DIFFER_BY
            return found if found and found.launch_id == record.launch_id and not is_later else None
    return context.snapshot.find(getattr(record, "subject", ""))


def node_ids_in(record: object) -> Sequence[str]:
    subject = record.node if isinstance(record, Card) else record.job if isinstance(record, Rank) else record
    return (subject.id,) if isinstance(subject, Node) else subject.nodes if isinstance(subject, Job) else ()


def problem_of(record: object, context: ViewContext) -> Problem | None:
    if isinstance(record, Node | Job):
        return context.problem_of(record)
    return record if isinstance(record, Problem) else None


def name_of(record: object) -> str:
    """What `c` copies."""
    match record:
        case Rank():
            return plain_name(record.replica.name)
        case Offer():
            return f"{record.gpu_model}:{record.gpus}" if record.gpu_model else record.id
        case Card(node, card):
            return card.uuid or plain_name(f"{node.name}/{card.index}")
    return plain_name(getattr(record, "name", ""))
