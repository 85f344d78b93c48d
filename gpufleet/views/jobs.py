"""The Jobs view: one row per workload."""

from functools import lru_cache

from gpufleet.model import Job
from gpufleet.text import counted
from gpufleet.views import figures
from gpufleet.views.cells import Cell, cell, joined
from gpufleet.views.context import ViewContext
from gpufleet.views.memo import per_record
from gpufleet.views.table import Column, Row, View, name_column, natural, word_key

NAMED_NODES = 2
# What may need a hand comes first.
_STATUS_ORDER = ("queued", "starting", "running", "terminating", "unknown", "failed", "succeeded")


@per_record
def _name_key(job: Job) -> str:
    return natural(job.name)


@per_record
def _order(job: Job) -> str:
    return f"{_standing(job.status, job.gpus)}{natural(job.name)}\0{job.id}"


@lru_cache(maxsize=256)
def _standing(status: str, gpus: float | None) -> str:
    rank = _STATUS_ORDER.index(status) if status in _STATUS_ORDER else 0
    return f"{rank}{1e9 - (gpus or 0):013.2f}"


def model_of(job: Job, context: ViewContext) -> str | None:
    """The model that it holds, or else the one that it asks for."""
    node = context.snapshot.find_node(job.nodes[0]) if job.nodes else None
    return (node and node.gpu_model) or job.gpu_model


def _model(job: Job, context: ViewContext) -> Cell:
    if job.gpus == 0:
        return figures.NOTHING
    return cell(model_of(job, context)) or (cell("any", "muted") if job.demand else figures.UNKNOWN)


def _holds_nothing(job: Job) -> bool:
    return job.gpus == 0 or (job.status in ("queued", "succeeded", "failed") and not job.gpus_held)


def _load(job: Job, context: ViewContext) -> Cell:
    return figures.NOTHING if _holds_nothing(job) else figures.load(context.snapshot.load_of(job), context)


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
    if job.id in context.worst_problems:
        return alert
    exit_code = cell(f"exit {job.exit_code}", "bad") if job.exit_code else ()
    reason = job.hindrance.message if job.hindrance else job.reason
    if reason == f"exit code {job.exit_code}":
        reason = None
    return joined((alert, exit_code, cell(reason), _places(job, context)), " · ")


_COLUMNS: list[Column[Job]] = [
    name_column("NAME", lambda job: job.name, _name_key),
    Column("OWNER", lambda job, _: cell(job.owner) or figures.NOTHING, lambda job, _: job.owner, 5, least=11),
    Column("PROVIDER", lambda job, _: cell(job.provider, "muted"), lambda job, _: job.provider, 8, least=10),
    Column(
        "NAMESPACE",
        lambda job, _: cell(job.namespace, "muted"),
        lambda job, _: job.namespace,
        priority=11,
        least=12,
        wanted=lambda context: any(job.namespace for job in context.jobs),
    ),
    Column("KIND", lambda job, _: cell(job.kind, "muted"), lambda job, _: job.kind, 12, least=11),
    Column(
        "STATUS", lambda job, _: figures.status(job.status, job.raw_status), lambda it, _: it.status, least=9
    ),
    Column(
        "GPUS",
        lambda job, _: figures.number(job.gpus),
        lambda job, _: job.gpus,
        0,
        "right",
        largest_first=True,
    ),
    Column("GPU", _model, lambda job, context: word_key(model_of(job, context)), priority=6, least=9),
    Column(
        "TREND",
        lambda job, context: figures.trend(
            context.histories(context.snapshot.cards_of(job)), context, since=job.started_at
        ),
        priority=7,
        wanted=figures.has_history,
    ),
    Column("LOAD", _load, lambda job, context: context.job_loads.get(job.id), 2, "right", largest_first=True),
    Column("$/H", _cost, lambda job, context: context.snapshot.cost_of(job), 3, "right", largest_first=True),
    Column(
        "LEASE",
        lambda job, context: () if job.finished else figures.lease(job.lease_expires_at, context),
        lambda job, _: job.lease_expires_at,
        priority=9,
        align="right",
        wanted=lambda context: any(job.lease_expires_at for job in context.jobs),
    ),
    Column(
        "AGE",
        lambda job, context: figures.age(job.created_at, context),
        lambda job, context: context.seconds_since(job.created_at),
        priority=10,
        align="right",
    ),
    Column("NOTE", _note, priority=1, least=23),
]

JOBS = View(
    name="jobs",
    title="Jobs",
    columns=_COLUMNS,
    rows=lambda context: [Row(job.id, job) for job in sorted(context.jobs, key=_order)],
    empty="No jobs that use GPUs.",
    provider_of=lambda job: job.provider,
)
