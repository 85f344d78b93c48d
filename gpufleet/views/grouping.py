"""Who holds what: GPUs, load and cost by owner, namespace, provider or model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from gpufleet.errors import UsageError
from gpufleet.model import Job, Node, Rows, Snapshot
from gpufleet.units import HOURS_PER_MONTH, dollars
from gpufleet.views import figures
from gpufleet.views.cells import Cell, cell
from gpufleet.views.census import kinds_of_card
from gpufleet.views.context import ViewContext
from gpufleet.views.jobs import model_of
from gpufleet.views.table import Column, Row, View, natural

GROUP_KEYS = ("owner", "namespace", "provider", "model")
NOT_HELD, UNNAMED, UNREADABLE = "(not held)", "(none)", "(unknown)"
SHARE_WIDTH = 16


@dataclass
class Group:
    """`cost_per_hour` is the sum of what is known, and None where nothing in the group has a price."""

    key: str
    name: str
    gpus: float = 0
    gpus_used: float = 0
    gpus_queued: float = 0
    gpus_unpriced: float = 0
    jobs: int = 0
    load: float | None = None
    cost_per_hour: float | None = None
    share: float = 0  # of the cost of all groups
    _measured: float = field(default=0, repr=False)

    def add_cards(self, count: float, price: float | None, *, used: bool) -> None:
        self.gpus += count
        self.gpus_used += count if used else 0
        if price is None:
            self.gpus_unpriced += count
        else:
            self.add_cost(count * price)

    def add_cost(self, per_hour: float) -> None:
        self.cost_per_hour = (self.cost_per_hour or 0) + per_hour

    def add_load(self, load: float | None, cards: float) -> None:
        if load is not None and cards:
            self._measured += cards
            self.load = (self.load or 0) + (load - (self.load or 0)) * cards / self._measured


class _Groups(dict[str, Group]):
    def __init__(self, key: str) -> None:
        self.key = key

    def __missing__(self, name: str) -> Group:
        group = self[name] = Group(self.key, name)
        return group


def job_group(job: Job, key: str, context: ViewContext) -> str:
    if key == "model":
        return model_of(job, context) or UNREADABLE
    if key == "owner" and not job.owner and job.namespace:
        return (
            f"{job.namespace} (namespace)"  # Most clusters label no owners, and give each team a namespace.
        )
    name: str | None = getattr(job, key)
    return name or UNNAMED


def _add_hardware(groups: _Groups, node: Node) -> None:
    price = node.cost_per_gpu_hour
    for kind in kinds_of_card(node):
        group = groups[node.provider if groups.key == "provider" else kind.model or UNREADABLE]
        group.add_cards(kind.cards, price, used=kind.state == "used")
        group.add_load(kind.load, kind.measured)
    if not node.cards and node.cost_per_hour:
        name = node.provider if groups.key == "provider" else node.gpu_model or UNREADABLE
        groups[name].add_cost(node.cost_per_hour)


def _add_holdings(groups: _Groups, context: ViewContext) -> None:
    """Each job's share of its nodes, and then what is left of each node, so that the costs add up."""
    held: dict[str | None, float] = {}
    for job in context.whole.shown_jobs:  # Filtered out or not, a job holds its cards.
        for replica in job.replicas:
            held[replica.node] = held.get(replica.node, 0) + replica.gpus
    nodes = context.whole.nodes
    for job in context.jobs:
        if job.gpus_held or job.cost_per_hour:
            group = groups[job_group(job, groups.key, context)]
            _add_job(group, job, nodes, held)
            group.add_load(context.job_loads.get(job.id), job.gpus_held)
    for node in context.nodes:
        _add_remainder(groups, node, held.get(node.id, 0))


def _add_job(group: Group, job: Job, nodes: Rows[Node], held: Mapping[str | None, float]) -> None:
    if job.cost_per_hour is not None:
        group.add_cards(job.gpus_held, 0, used=True)
        group.add_cost(job.cost_per_hour)
        return
    for replica in job.replicas:
        node = nodes.get(replica.node or "")
        if replica.gpus and node and node.cards:
            # Processes can share a card, and each then claims all of it.
            cards = replica.gpus * min(1, len(node.cards) / held[node.id])
            group.add_cards(cards, node.cost_per_gpu_hour, used=True)
        elif replica.gpus:
            group.add_cards(replica.gpus, None, used=True)


def _add_remainder(groups: _Groups, node: Node, held: float) -> None:
    if node.rented:
        group = groups[(groups.key == "owner" and node.owner) or UNNAMED]
    else:
        group = groups[UNREADABLE if node.counts.unknown else NOT_HELD]
    if (left := round(node.counts.total - held, 6)) > 0:
        group.add_cards(left, node.cost_per_gpu_hour, used=node.rented and node.counts.used > 0)
        group.add_load(node.load if node.rented else None, left)
    elif not node.cards and node.cost_per_hour:
        group.add_cost(node.cost_per_hour)


def groups_of(context: ViewContext, key: str) -> list[Group]:
    """The costliest first."""
    if key not in GROUP_KEYS:
        raise UsageError(f"Cannot group by {key!r}", f"Use {', '.join(GROUP_KEYS)}.")
    groups = _Groups(key)
    if key in ("owner", "namespace"):
        _add_holdings(groups, context)
    else:
        for node in context.nodes:
            _add_hardware(groups, node)
    for job in context.jobs:
        if not job.finished:
            group = groups[job_group(job, key, context)]
            group.jobs += 1
            group.gpus_queued += (job.gpus or 0) if job.status == "queued" else 0
    found = [group for group in groups.values() if group.gpus or group.jobs or group.cost_per_hour]
    total = sum(group.cost_per_hour or 0 for group in found)
    for group in found:
        group.share = (group.cost_per_hour or 0) / total if total else 0
    return sorted(found, key=lambda it: (-(it.cost_per_hour or 0), -it.gpus, natural(it.name)))


def group_by(snapshot: Snapshot, key: str) -> list[Group]:
    """Over all that the snapshot has: narrow it first to apply a filter."""
    return groups_of(ViewContext(snapshot, show_all=True), key)


def group_name(group: Group) -> Cell:
    return cell(group.name, "muted" if group.name in (NOT_HELD, UNNAMED, UNREADABLE) else "strong")


def _spend(hours: int, group: Group, context: ViewContext) -> Cell:
    if group.cost_per_hour is None:
        return figures.UNKNOWN if group.gpus else figures.NOTHING
    return (
        cell(dollars(group.cost_per_hour))
        if hours == 1
        else cell(f"${group.cost_per_hour * hours:,.0f}", "muted")
    )


def _cost(group: Group, context: ViewContext) -> float | None:
    return group.cost_per_hour


def _count(title: str, value: Callable[[Group], float], priority: int) -> Column[Group]:
    return Column(
        title,
        lambda it, _: figures.number(round(value(it), 1)),
        lambda it, _: value(it),
        priority,
        "right",
        None,
        True,
    )


def _columns(key: str) -> Iterator[Column[Group]]:
    yield Column(key.upper(), lambda group, _: group_name(group), lambda it, _: natural(it.name), least=16)
    yield _count("GPUS", lambda group: group.gpus, 0)
    if key in ("provider", "model"):
        yield _count("USED", lambda group: group.gpus_used, 3)
    yield _count("QUEUED", lambda group: group.gpus_queued, 6)
    yield _count("JOBS", lambda group: group.jobs, 5)
    yield Column(
        "LOAD",
        lambda group, context: figures.load(group.load, context) if group.gpus_used else figures.NOTHING,
        lambda group, _: group.load,
        priority=1,
        align="right",
        largest_first=True,
    )
    yield Column("$/H", partial(_spend, 1), _cost, align="right", largest_first=True)
    yield Column("PER DAY", partial(_spend, 24), priority=4, align="right")
    yield Column("PER MONTH", partial(_spend, HOURS_PER_MONTH), priority=7, align="right")
    yield _count("UNPRICED", lambda group: group.gpus_unpriced, 2)
    yield Column("SHARE", lambda group, _: figures.meter(group.share, SHARE_WIDTH), priority=8)


def _rows(key: str, context: ViewContext) -> list[Row]:
    return [Row(f"{key}/{group.name}", group) for group in groups_of(context, key)]


GROUP_VIEWS: Mapping[str, View[Group]] = {
    key: View(
        name=f"by-{key}",
        title=f"By {key}",
        columns=list(_columns(key)),
        rows=partial(_rows, key),
        empty="Nothing to group.",
        provider_of=lambda group: group.name if group.key == "provider" else None,
    )
    for key in GROUP_KEYS
}
