"""The Jobs view: one row per workload."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, get_args

from gpufleet.model import Job, JobStatus
from gpufleet.model.record import per_record
from gpufleet.text import counted
from gpufleet.units import brief_duration
from gpufleet.views import figures, table
from gpufleet.views.cells import Cell, cell, joined
from gpufleet.views.context import ViewContext
from gpufleet.views.table import (
    Column,
    Export,
    Gauge,
    Row,
    TargetRows,
    View,
    attribute,
    name_key,
    natural,
    word_key,
)

NAMED_NODES = 2
# Jobs that may need attention come first.
_STATUS_ORDER = ("queued", "starting", "running", "terminating", "unknown", "failed", "succeeded")


@per_record
def _order(job: Job) -> str:
    return f"{_status_and_size(job.status, job.gpus)}{natural(job.name)}\0{job.id}"


@lru_cache(maxsize=256)
def _status_and_size(status: str, gpus: float | None) -> str:
    rank = _STATUS_ORDER.index(status) if status in _STATUS_ORDER else 0
    return f"{rank}{1e9 - (gpus or 0):013.2f}"


def _rows(jobs: Iterable[Job], context: ViewContext) -> list[Row]:
    return [Row(job.id, job, _order(job), job.id) for job in jobs]


def model_of(job: Job, context: ViewContext) -> str | None:
    """The model that it holds, or else the one that it asks for."""
    node = context.snapshot.find_node(job.nodes[0]) if job.nodes else None
    part = node and node.held_by(job.id)
    if part and part.is_mixed and not job.gpus_held:
        return job.gpu_model or part.gpu_model
    return (part and part.gpu_model) or job.gpu_model


def _model(job: Job, context: ViewContext) -> Cell:
    if job.gpus == 0:
        return figures.NOTHING
    return cell(model_of(job, context)) or (cell("any", "muted") if job.demand else figures.UNKNOWN)


def _holds_nothing(job: Job) -> bool:
    return job.gpus == 0 or (job.status in ("queued", "succeeded", "failed") and not job.gpus_held)


def _load(job: Job, context: ViewContext) -> Cell:
    return figures.NOTHING if _holds_nothing(job) else figures.load(context.load_of(job), context)


def _cost(job: Job, context: ViewContext) -> Cell:
    cost = context.snapshot.cost_of(job)
    return figures.NOTHING if cost == 0 and _holds_nothing(job) else figures.money(cost)


def _places(job: Job, context: ViewContext) -> Cell:
    nodes = context.snapshot.nodes_of(job)
    if len(nodes) > NAMED_NODES:
        return cell(counted(len(nodes), "node"), "muted")
    # A rented machine is named after its job, which the row already names.
    return cell(", ".join(node.name for node in nodes if node.name != job.name), "muted")


def _note(job: Job, context: ViewContext) -> Cell:
    alert = figures.alert(context, job.provider, context.problem_of(job))
    queue = cell(f"queue {job.queue}" if job.queue and job.status == "queued" else None, "muted")
    if job.id in context.worst_problems:
        return joined((alert, queue), " · ")
    exit_code = cell(f"exit {job.exit_code}", "bad") if job.exit_code else ()
    reason = job.hindrance.message if job.hindrance else job.reason
    if reason == f"exit code {job.exit_code}":
        reason = None
    return joined((alert, exit_code, cell(reason), queue, _places(job, context)), " · ")


def _trend(job: Job, context: ViewContext) -> Cell:
    return figures.trend(context.histories(context.snapshot.cards_of(job)), context, since=job.started_at)


def starts_in(job: Job, context: ViewContext) -> Cell:
    """The scheduler's estimate, for a job that still waits."""
    if job.starts_at is None or job.status != "queued":
        return ()
    left = (job.starts_at - context.now).total_seconds()
    return cell(f"in {brief_duration(left)}" if left > 0 else "due", "accent")


def lease_of(job: Job, context: ViewContext) -> Cell:
    return () if job.finished else figures.lease(job.lease_expires_at, context)


def _asked_for(job: Job, context: ViewContext) -> float | None:
    return int(job.gpus) if isinstance(job.gpus, float) and job.gpus.is_integer() else job.gpus


def _replicas(job: Job, context: ViewContext) -> list[dict[str, Any]]:
    keys = ("name", "node", "hostname", "rank", "status", "exit_code")
    return [{key: getattr(replica, key) for key in keys} for replica in job.replicas]


def _metrics(context: ViewContext) -> Iterator[Gauge]:
    counts = Counter((job.provider, job.status) for job in context.jobs)
    listed = [provider.name for provider in context.snapshot.providers if provider.as_of]
    jobs = [
        ({"provider": name, "status": it}, counts[name, it]) for name in listed for it in get_args(JobStatus)
    ]
    yield Gauge("jobs", "Jobs by status.", jobs)


_ANY_LEASE, _ANY_ESTIMATE = table.any_has("jobs", "lease_expires_at"), table.any_has("jobs", "starts_at")
_COLUMNS: list[Column[Job]] = [
    table.name_column("NAME", key=lambda job, _: name_key(job)),
    table.text_column("OWNER", "owner", 5, least=11, tone="text", missing=figures.NOTHING),
    table.text_column("PROVIDER", "provider", 8, least=10),
    table.text_column("NAMESPACE", "namespace", 11, least=12, wanted=table.any_has("jobs", "namespace")),
    table.text_column("KIND", "kind", 12, least=11),
    table.status_column(least=9),
    table.number_column("GPUS", "gpus"),
    Column("GPU", _model, lambda job, context: word_key(model_of(job, context)), priority=6, least=9),
    Column("TREND", _trend, priority=7, wanted=figures.has_history),
    table.figure_column("LOAD", _load, lambda job, context: context.load_of(job), 2),
    table.figure_column("$/H", _cost, lambda job, context: context.snapshot.cost_of(job), 3),
    Column("LEASE", lease_of, attribute("lease_expires_at"), 9, "right", wanted=_ANY_LEASE),
    Column("STARTS", starts_in, attribute("starts_at"), 13, "right", wanted=_ANY_ESTIMATE),
    table.age_column(10),
    Column("NOTE", _note, priority=1, least=23),
]
_EXPORT: Export[Job] = Export(
    "jobs",
    "id provider namespace name kind status raw_status reason owner gpus cost_per_hour created_at "
    "replicas load exit_code lease_expires_at launch_id queue starts_at aliases labels lease_set_by",
    {
        "gpus": _asked_for,
        "cost_per_hour": lambda job, context: context.snapshot.cost_of(job),
        "load": lambda job, context: context.load_of(job),
        "replicas": _replicas,
        "labels": lambda job, _: dict(job.labels),
    },
)
VIEW = View(
    columns=_COLUMNS,
    rows=TargetRows(lambda context: context.jobs, _rows),
    empty="No jobs that use GPUs.",
    export=_EXPORT,
    metrics=_metrics,
)
