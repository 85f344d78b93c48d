"""The Groups view: GPUs, load and cost by owner, namespace, provider, model or label."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple

from gpufleet.model import Job, Node, Rows, UsageGroup
from gpufleet.model.past import LABEL_KEY, NOT_HELD, UNNAMED, UNREADABLE
from gpufleet.text import plain
from gpufleet.units import HOURS_PER_MONTH, dollars
from gpufleet.views import figures, jobs, nodes, table
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import Difference, ViewContext, among
from gpufleet.views.table import Column, Export, Gauge, Row, View, attribute, natural

SHARE_WIDTH = 16
BY_HARDWARE = ("provider", "model")  # The other keys go by who holds the cards.
DECIMALS = 6  # Sums are added to and taken from for hours, which leaves tiny errors.


class _Sums(msgspec.Struct):
    gpus: float = 0
    used: float = 0
    unpriced: float = 0
    queued: float = 0
    jobs: float = 0
    prices: float = 0  # how many known prices are in `cost`
    cost: float = 0
    measured: float = 0  # cards
    total_load: float = 0

    def add_cards(self, count: float, price: float | None, *, used: bool) -> None:
        self.gpus += count
        self.used += count * used
        if price is None:
            self.unpriced += count
        else:
            self.add_cost(count * price)

    def add_cost(self, per_hour: float) -> None:
        self.prices += 1
        self.cost += per_hour

    def add_load(self, load: float | None, cards: float) -> None:
        if load is not None:
            self.measured += cards
            self.total_load += load * cards


_ByName = defaultdict[str, _Sums]


class Group(NamedTuple):
    key: str
    name: str
    gpus: float
    gpus_used: float
    gpus_unpriced: float
    gpus_queued: float
    jobs: float
    cost_per_hour: float | None  # the sum of what is known; None where nothing in the group has a price
    load: float | None
    share: float  # of the cost of all groups

    def inside(self) -> View[Any]:
        key, name = self.key, self.name
        if key in BY_HARDWARE:
            return nodes.VIEW.only(
                name,
                lambda node, _: any(_hardware_group(node, key, it.gpu_model) == name for it in node.by_model),
            )
        if name in (NOT_HELD, UNREADABLE):
            return nodes.VIEW.only(name, lambda it, _: it.takes_jobs and it.counts.used < it.counts.total)
        if not self.jobs:
            return nodes.VIEW.only(
                name, lambda it, _: not it.takes_jobs and (key != "owner" or it.owner in (name, None))
            )
        return jobs.VIEW.only(name, lambda job, context: _job_group(job, key, context) == name)


def _job_group(job: Job, key: str, context: ViewContext) -> str:
    if key == "model":
        return jobs.model_of(job, context) or UNREADABLE
    if key == "owner" and not job.owner and job.namespace:
        # Most clusters label no owners, and give each team a namespace.
        return f"{job.namespace} (namespace)"
    return _label_of(job, key) or UNNAMED if key.startswith(LABEL_KEY) else getattr(job, key) or UNNAMED


def _label_of(row: Job | Node, key: str) -> str:
    return plain(row.labels.get(key.removeprefix(LABEL_KEY), "")) if key.startswith(LABEL_KEY) else ""


def _hardware_group(node: Node, key: str, model: str | None) -> str:
    return node.provider if key == "provider" else model or UNREADABLE


def _held(jobs: Rows[Job]) -> Mapping[str, float]:
    return jobs.derive(_held, lambda: _held_after({}, [(None, job) for job in jobs]), _held_after)


def _held_after(held: dict[str, float], changes: list[tuple[Job | None, Job | None]]) -> dict[str, float]:
    """Cards held on each node. Filtered out or not, a job holds its cards."""
    held = held.copy()
    for change in changes:
        for sign, job in zip((-1, 1), change, strict=True):
            for replica in job.replicas if job else ():
                if replica.node and abs(cards := held.pop(replica.node, 0) + sign * replica.gpus) > 1e-9:
                    held[replica.node] = cards
    return held


def _add_hardware(sums: _ByName, key: str, node: Node) -> None:
    for part in node.by_model:
        for model, state, count in nodes.kinds_of_card(part):
            group = sums[_hardware_group(node, key, model)]
            group.add_cards(count, part.cost_per_gpu_hour, used=state == "used")
    for card in (node.cards or ()) if node.load is not None else ():
        sums[_hardware_group(node, key, card.model or node.gpu_model)].add_load(card.load, 1)
    if not node.cards and node.cost_per_hour:
        sums[_hardware_group(node, key, node.gpu_model)].add_cost(node.cost_per_hour)


def _add_unheld(sums: _ByName, key: str, node: Node, held: float) -> None:
    """What no job holds of a node, so that the groups add up to the fleet."""
    if whole := not node.takes_jobs:
        group = sums[(key == "owner" and node.owner) or _label_of(node, key) or UNNAMED]
    else:
        group = sums[UNREADABLE if node.counts.unknown else NOT_HELD]
    if (left := round(node.counts.total - held, DECIMALS)) > 0:
        for cards, rate in _unheld(node, left):
            group.add_cards(cards, rate, used=whole and node.counts.used > 0)
        group.add_load(node.load if whole else None, left)
    elif not node.cards and node.cost_per_hour:
        group.add_cost(node.cost_per_hour)


def _unheld(node: Node, left: float) -> list[tuple[float, float | None]]:
    """So many cards, at each price."""
    spare = [card for card in node.cards or () if not card.jobs] if node.is_mixed else None
    if not spare:
        return [(left, node.cost_per_gpu_hour)]
    return [(left / len(spare), node.cost_of(card)) for card in spare]


def _add_held(group: _Sums, job: Job, context: ViewContext, held: Mapping[str, float]) -> None:
    group.add_load(context.load_of(job), job.gpus_held)
    if job.cost_per_hour is not None:
        group.add_cards(job.gpus_held, 0, used=True)
        group.add_cost(job.cost_per_hour)
        return
    for replica in job.replicas:
        node = context.snapshot.nodes.get(replica.node or "")
        if replica.gpus and node and node.cards:
            # Processes can share a card, and each then claims all of it.
            claims, cards = held.get(node.id, 0), len(node.cards)
            share = replica.gpus * (1 if claims <= cards else cards / claims)
            group.add_cards(share, node.held_by(job.id).cost_per_gpu_hour, used=True)
        elif replica.gpus:
            group.add_cards(replica.gpus, None, used=True)


def _sums(key: str, context: ViewContext, ids: set[str] | None = None) -> _ByName:
    """Over the nodes and jobs with these ids, or over all."""
    sums, by_holder = _ByName(_Sums), key not in BY_HARDWARE
    held = _held(context.snapshot.shown_jobs) if by_holder else {}
    for node in context.nodes if ids is None else among(context.nodes, ids):
        _add_unheld(sums, key, node, held.get(node.id, 0)) if by_holder else _add_hardware(sums, key, node)
    for job in context.jobs if ids is None else among(context.jobs, ids):
        group = sums[_job_group(job, key, context)]
        if by_holder and (job.gpus_held or job.cost_per_hour):
            _add_held(group, job, context, held)
        if not job.finished:
            group.jobs += 1
            group.queued += (job.gpus or 0) if job.status == "queued" else 0
    return sums


def groups_of(context: ViewContext, key: str) -> list[Group]:
    """The costliest first."""

    def update(sums: _ByName, difference: Difference) -> _ByName:
        for sign, parts in ((-1, _sums(key, *difference)), (1, _sums(key, context, difference.ids))):
            for name, part in parts.items():
                pairs = zip(astuple(sums.pop(name, _Sums())), astuple(part), strict=True)
                amounts = [before + sign * change for before, change in pairs]
                if any(round(amount, DECIMALS) for amount in amounts):
                    sums[name] = _Sums(*amounts)
        return sums

    sums = context.follow(("groups", key), lambda: _sums(key, context), update)
    total = round(sum(group.cost for group in sums.values()), DECIMALS)
    groups = []
    for name, exact in sums.items():
        it = _Sums(*(abs(round(amount, DECIMALS)) for amount in astuple(exact)))  # never -0.0
        if it.gpus or it.jobs or it.cost:
            counts, cost = (it.gpus, it.used, it.unpriced, it.queued, it.jobs), it.cost if it.prices else None
            load = abs(round(exact.total_load / exact.measured, DECIMALS)) if it.measured else None
            groups.append(Group(key, name, *counts, cost, load, it.cost / total if total else 0))
    return sorted(groups, key=lambda it: (-(it.cost_per_hour or 0), -it.gpus, natural(it.name), it.name))


def group_name(group: Group | UsageGroup) -> Cell:
    return cell(group.name, "muted" if group.name in (NOT_HELD, UNNAMED, UNREADABLE) else "strong")


def _spend(hours: int, group: Group, context: ViewContext) -> Cell:
    cost = group.cost_per_hour
    if cost is None:
        return figures.UNKNOWN if group.gpus else figures.NOTHING
    return cell(dollars(cost)) if hours == 1 else cell(f"${cost * hours:,.0f}", "muted")


def _mean_load(group: Group, context: ViewContext) -> Cell:
    return figures.load(group.load, context) if group.gpus_used else figures.NOTHING


def _metrics(key: str, context: ViewContext) -> Iterator[Gauge]:
    groups = groups_of(context, key)
    for name, summary, field in (
        ("group_gpus", "Cards by group.", "gpus"),
        ("group_load_percent", "Mean measured load by group.", "load"),
        ("group_cost_dollars_per_hour", "Known cost by group.", "cost_per_hour"),
    ):
        yield Gauge(name, summary, [(_labels(group), getattr(group, field)) for group in groups])


def _labels(group: Group) -> dict[str, str]:
    """A label's own name need not be one that Prometheus allows."""
    kind, _, label = group.key.partition(":")
    return {"label": label, "value": group.name} if label else {kind: group.name}


@cache
def view_by(key: str) -> View[Group]:
    count = partial(table.number_column, show=lambda value: figures.number(round(value, 1)))
    columns: list[Column[Group]] = [
        Column(key.upper(), lambda group, _: group_name(group), lambda it, _: natural(it.name), least=16),
        count("GPUS", "gpus"),
        *([count("USED", "gpus_used", 3)] if key in BY_HARDWARE else []),
        count("QUEUED", "gpus_queued", 6),
        count("JOBS", "jobs", 5),
        table.figure_column("LOAD", _mean_load, attribute("load"), 1),
        table.figure_column("$/H", partial(_spend, 1), attribute("cost_per_hour")),
        Column("PER DAY", partial(_spend, 24), priority=4, align="right"),
        Column("PER MONTH", partial(_spend, HOURS_PER_MONTH), priority=7, align="right"),
        count("UNPRICED", "gpus_unpriced", 2),
        Column("SHARE", lambda group, _: figures.meter(group.share, SHARE_WIDTH), priority=8),
    ]
    return View(
        name=f"by-{key}",
        title=f"By {key}",
        columns=columns,
        rows=lambda context: [Row(f"{key}/{group.name}", group) for group in groups_of(context, key)],
        empty="Nothing to group.",
        provider_of=lambda group: group.name if key == "provider" else None,
        export=Export("groups", "key name gpus gpus_used gpus_queued gpus_unpriced jobs load cost_per_hour"),
        metrics=partial(_metrics, key),
        needs_nodes=True,
    )
