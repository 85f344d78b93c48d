"""The Queues view: each queue and quota, with its limit, its use, and who waits."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpufleet.model import Job, ProviderState, Queue
from gpufleet.text import counted
from gpufleet.views import figures, jobs, table
from gpufleet.views.cells import Cell, cell, joined
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Export, Gauge, Row, View, attribute, natural

QUOTA = "ResourceQuota"
METER_WIDTH = 10
NAMED_OWNERS = 3

_Place = tuple[str | None, str | None]  # a job's namespace and queue


class QueueRow(NamedTuple):
    provider: str
    queue: Queue
    resource: str | None  # the one that a quota limits
    holds: Callable[[Job], bool]  # whether a job is under it
    waiting: Sequence[Job]  # the oldest first

    @property
    def name(self) -> str:
        return self.queue.name

    @property
    def gpus_queued(self) -> float | None:
        asked = [job.gpus and max(0, job.gpus - job.gpus_held) for job in self.waiting]
        return None if None in asked else round(sum(filter(None, asked)), 3)

    def inside(self) -> View[Any]:
        return jobs.VIEW.only(self.name, lambda job, _: self.holds(job) and not job.finished)


def _may_be_listed(job: Job) -> bool:
    return not job.finished and (job.queue is not None or job.hindrance is not None)


def _queue_rows(provider: ProviderState, context: ViewContext) -> Iterator[QueueRow]:
    """Providers that read one cluster may each see other parts of it."""
    twins = [it for it in context.snapshot.providers if provider.name in (it.name, it.same_as)]
    names = {it.name for it in twins}
    listed = [job for job in context.visible_jobs.where(_may_be_listed) if job.provider in names]
    labelled = {(it.kind, it.name): it for twin in reversed(twins) for it in twin.queues if it.label}
    yield from _labelled_rows(provider.name, names, list(labelled.values()), listed, context)
    by_place: dict[_Place, list[Job]] = {}
    for job in () if labelled else listed:
        by_place.setdefault((job.namespace, job.queue), []).append(job)

    def row(
        queue: Queue, places: Callable[[_Place], bool], held_by: str | None, resource: str | None = None
    ) -> QueueRow:
        found = [job for place, some in by_place.items() if places(place) for job in some]
        waiting = sorted(
            (job for job in found if _waits(job, held_by)), key=lambda job: job.created_at or context.now
        )
        return QueueRow(provider.name, queue, resource, partial(_is_under, names, places), waiting)

    queues = {(it.namespace, it.name): it for twin in reversed(twins) for it in twin.queues if not it.label}
    for twin in twins:
        for pool in (it for it in twin.pools if it.gpus_limit is not None):
            queue = Queue(name=pool.name, kind="pool", gpus_limit=pool.gpus_limit, gpus_used=pool.gpus_used)
            queues.setdefault((None, pool.name), queue)
    children: dict[str | None, set[_Place]] = {}
    for place, queue in queues.items():
        children.setdefault(queue.parent, set()).add(place)
    for place, queue in queues.items():
        if queue.namespace or queue.name in children or queue.kind == "ClusterQueue":
            places = {place} if queue.namespace else children.get(queue.name, set())
            yield row(queue, places.__contains__, "admission")
        else:
            yield row(queue, partial(_has_queue, queue.name), None)
    # Jobs name queues of schedulers whose own objects are not read, or may not be.
    unlisted = {
        place for place in by_place if place[1] and place not in queues and (None, place[1]) not in queues
    }
    for namespace, name in unlisted:
        used = round(sum(job.gpus_held for job in by_place[namespace, name]), 3)
        yield row(
            Queue(name=name or "", namespace=namespace, gpus_used=used),
            {(namespace, name)}.__contains__,
            None,
        )
    for quota in {(it.namespace, it.name, it.resource): it for twin in twins for it in twin.quotas}.values():
        queue = Queue(
            name=quota.name,
            kind=QUOTA,
            namespace=quota.namespace,
            gpus_limit=quota.limit,
            gpus_used=quota.used,
        )
        yield row(
            queue, partial(_has_namespace, quota.namespace), "quota", quota.resource.removeprefix("requests.")
        )


def _labelled_rows(
    provider: str, names: set[str], queues: Sequence[Queue], listed: Sequence[Job], context: ViewContext
) -> Iterator[QueueRow]:
    waiting: dict[tuple[str, str], list[Job]] = {}
    labels = {queue.label or "" for queue in queues}
    queued = (job for job in listed if job.status == "queued") if queues else ()
    for job in sorted(queued, key=lambda job: job.created_at or context.now):
        for label in labels:
            for name in job.labels.get(label, "").split(","):
                waiting.setdefault((label, name), []).append(job)
    for queue in queues:
        place = queue.label or "", queue.name
        yield QueueRow(provider, queue, None, partial(_has_label, names, *place), waiting.get(place, ()))


def _has_label(providers: set[str], label: str, name: str, job: Job) -> bool:
    return job.provider in providers and name in job.labels.get(label, "").split(",")


def _is_under(providers: set[str], places: Callable[[_Place], bool], job: Job) -> bool:
    return job.provider in providers and places((job.namespace, job.queue))


def _has_namespace(namespace: str, place: _Place) -> bool:
    return place[0] == namespace


def _has_queue(name: str, place: _Place) -> bool:
    return place[1] == name


def _waits(job: Job, held_by: str | None) -> bool:
    """A job that has been admitted, and waits for a node, is part of the queue's use."""
    if held_by is None:
        return job.status == "queued"
    return job.hindrance is not None and job.hindrance.kind == held_by


def queue_rows(context: ViewContext) -> list[QueueRow]:
    """By provider. Each queue comes under the one that it draws on, and quotas come last."""

    def order(row: QueueRow) -> tuple[object, ...]:
        queue = row.queue
        family = natural(queue.parent or queue.name), queue.parent is not None
        return (
            context.provider_places[row.provider],
            queue.kind == QUOTA,
            queue.label or "",
            family,
            queue.namespace or "",
            queue.name,
        )

    providers = (it for it in context.snapshot.providers if not it.same_as)
    return sorted(
        (row for it in providers for row in _queue_rows(it, context) if _passes(row, context)), key=order
    )


def _passes(row: QueueRow, context: ViewContext) -> bool:
    queue = row.queue
    fields = {"name": queue.name, "queue": queue.name, "provider": row.provider, "namespace": queue.namespace}
    owners = (("owner", job.owner) for job in row.waiting)
    return context.passes(fields, [("kind", queue.kind), ("queue", queue.parent), *owners])


def _meter(row: QueueRow, context: ViewContext) -> Cell:
    used, limit = row.queue.gpus_used, row.queue.gpus_limit
    if used is None or not limit:
        return ()
    return figures.meter(used / limit, METER_WIDTH, "warning" if used >= limit else "busy")


def _limit(row: QueueRow, context: ViewContext) -> Cell:
    queue = row.queue
    has_none = queue.label and queue.gpus_limit is None and queue.gpus_used is not None
    return figures.NOTHING if has_none else figures.number(queue.gpus_limit)


def _borrowed(row: QueueRow, context: ViewContext) -> Cell:
    queue = row.queue
    if not queue.cohort:
        return figures.NOTHING
    most = (
        cell("/", "muted") + figures.number(queue.gpus_borrowable, "muted")
        if queue.gpus_borrowable is not None
        else ()
    )
    return figures.number(queue.gpus_borrowed, "warning") + most


def _who_waits(row: QueueRow, context: ViewContext) -> Cell:
    queue, owners = row.queue, Counter(job.owner or job.name for job in row.waiting)
    named = [name if count == 1 else f"{name} ({count})" for name, count in owners.items()][:NAMED_OWNERS]
    more = f" +{len(owners) - len(named)}" if len(owners) > len(named) else ""
    waits = f"{counted(len(row.waiting), 'job')}: {', '.join(named)}{more}" if named else None
    other_unit = row.resource if row.resource and not row.resource.endswith("/gpu") else None
    remarks = (
        queue.note,
        queue.parent and f"draws on {queue.parent}",
        queue.cohort and f"cohort {queue.cohort}",
        other_unit and f"counts {other_unit}",
    )
    notes = (cell(queue.reason, "warning"), cell(waits), *(cell(it, "muted") for it in remarks))
    return joined((figures.alert(context, row.provider), *notes), " · ")


def _metrics(context: ViewContext) -> Iterator[Gauge]:
    rows = queue_rows(context)
    for name, summary, value in (
        ("queue_gpus_limit", "A queue's quota, without borrowing.", attribute("queue.gpus_limit")),
        ("queue_gpus_used", "What is used of a queue's quota.", attribute("queue.gpus_used")),
        ("queue_gpus_queued", "GPUs that the jobs waiting in a queue ask for.", attribute("gpus_queued")),
    ):
        yield Gauge(name, summary, [(_labels(row), value(row, context)) for row in rows])


def _labels(row: QueueRow) -> dict[str, str | None]:
    queue = row.queue
    return {
        "provider": row.provider,
        "kind": queue.kind,
        "namespace": queue.namespace,
        "name": queue.name,
        "resource": row.resource,
    }


def _row_id(row: QueueRow) -> str:
    return "/".join(value or "" for value in _labels(row).values())


_COLUMNS: list[Column[QueueRow]] = [
    table.name_column("NAME"),
    table.text_column("PROVIDER", "provider", 7, least=10),
    table.text_column("NAMESPACE", "queue.namespace", 4, least=10, missing=figures.NOTHING),
    table.text_column("KIND", "queue.kind", 5, least=7),
    table.number_column("USED", "queue.gpus_used"),
    table.figure_column("LIMIT", _limit, attribute("queue.gpus_limit")),
    Column("", _meter, priority=6),
    table.figure_column("BORROWED", _borrowed, attribute("queue.gpus_borrowed"), 3),
    table.number_column("QUEUED", "gpus_queued", 1, partial(figures.number, tone="warning")),
    Column("WHO WAITS", _who_waits, priority=2, least=16),
]
_OWN_KEYS = "gpus_limit gpus_used kind namespace parent cohort gpus_borrowed gpus_borrowable reason note"
_EXPORT: Export[QueueRow] = Export(
    "queues",
    "provider name gpus_limit gpus_used gpus_queued jobs_queued kind namespace parent cohort gpus_borrowed "
    "gpus_borrowable resource reason waiting note",
    {
        **{key: attribute(f"queue.{key}") for key in _OWN_KEYS.split()},
        "jobs_queued": lambda row, _: len(row.waiting),
        "waiting": lambda row, _: [job.id for job in row.waiting],
    },
)
VIEW = View(
    columns=_COLUMNS,
    rows=lambda context: [Row(_row_id(row), row) for row in queue_rows(context)],
    empty="No queues, and no quota on GPUs.",
    export=_EXPORT,
    metrics=_metrics,
)
