"""The Nodes view: one row per machine."""

from collections.abc import Iterable, Iterator
from typing import get_args

from msgspec.structs import asdict

from gpufleet.model import CardState, Node
from gpufleet.model.record import per_record
from gpufleet.views import figures, table
from gpufleet.views.cells import Cell, cell, fit, joined, merged
from gpufleet.views.context import ViewContext
from gpufleet.views.table import (
    Column,
    Export,
    Gauge,
    Getter,
    Row,
    TargetRows,
    View,
    attribute,
    name_key,
    word_key,
)

STRIP_WIDTH = 8
NAMED_TENANTS = 3
_UP = ("ready", "cordoned")
_ANY_LEASE = table.any_has("nodes", "lease_expires_at", "down_on_success")


@per_record
def kinds_of_card(node: Node) -> tuple[tuple[str | None, str, int], ...]:
    """How many cards it has of each model and state."""
    kinds = [(card.model or node.gpu_model, figures.shown_state(card)) for card in node.cards or ()]
    return tuple([(*kind, kinds.count(kind)) for kind in dict.fromkeys(kinds)])


def order_of(node: Node, context: ViewContext) -> str:
    """By provider, as the config lists them, and then by name."""
    return f"{context.provider_places.get(node.provider, 0):04}{name_key(node)}\0{node.id}"


def _rows(nodes: Iterable[Node], context: ViewContext) -> list[Row]:
    return [Row(node.id, node, order_of(node, context), node.id) for node in nodes]


def _cards(node: Node, context: ViewContext) -> Cell:
    if not node.cards:
        return figures.UNKNOWN if node.cards is None else figures.NOTHING
    counts = node.counts
    if counts.total > STRIP_WIDTH:
        strip = figures.state_bar(figures.shown_counts(node), STRIP_WIDTH)
    else:
        strip = merged(figures.card_mark(card, context.snapshot.idle_below) for card in node.cards)
    used = "?" if counts.unknown else counts.used
    return fit(strip, STRIP_WIDTH) + cell(f" {used}", "text") + cell(f"/{counts.total}", "muted")


def _free(node: Node, context: ViewContext) -> int | None:
    return None if node.cards is None or (node.counts.unknown and not node.counts.free) else node.counts.free


def _load(node: Node, context: ViewContext) -> Cell:
    return figures.load(node.load, context, node.counts.used > 0) if node.has_gpus else figures.NOTHING


def _trend(node: Node, context: ViewContext) -> Cell:
    histories = context.histories((node, card) for card in node.cards or ())
    return figures.trend(histories, context, held=node.counts.used > 0)


def _note(node: Node, context: ViewContext) -> Cell:
    tenants = context.tenants(node)
    names = ", ".join(job.name for job in tenants[:NAMED_TENANTS])
    more = f"+{len(tenants) - NAMED_TENANTS}" if len(tenants) > NAMED_TENANTS else None
    slices = (f"{'?' if it.used is None else it.used}/{it.total} {it.name}" for it in node.slices)
    remark = None if node.id in context.worst_problems else node.fault or node.reason
    if node.status == "cordoned" and node.fault:  # Who cordoned it, and why, comes before the fault.
        remark = (node.reason or "").replace(node.fault, "").strip("; ")
    alert = figures.alert(context, node.provider, context.problem_of(node))
    jobs = joined((cell(names), cell(more, "muted")))
    return joined((alert, jobs, cell(", ".join(slices), "muted"), cell(remark, "muted")), " · ")


def lease_of(node: Node, context: ViewContext) -> Cell:
    on_success = cell("on success" if node.down_on_success else None)
    return joined((on_success, figures.lease(node.lease_expires_at, context)), " or ")


def _model(node: Node, context: ViewContext) -> Cell:
    if node.is_mixed:
        return figures.known(node.gpu_model) + cell(f" +{len(node.by_model) - 1}", "muted")
    return figures.known(node.gpu_model) if node.has_gpus else figures.NOTHING


def _count(state: str) -> Getter[Node]:
    return lambda node, _: None if node.cards is None else getattr(node.counts, state)


def _metrics(context: ViewContext) -> Iterator[Gauge]:
    """By id too, since two rented machines can have one name."""
    nodes = [
        ({"provider": it.provider, "node": it.name, "id": it.id, "model": it.gpu_model}, it)
        for it in context.nodes
    ]
    yield Gauge("node_up", "1 if it is ready or cordoned.", [(at, it.status in _UP) for at, it in nodes])
    states, counted = get_args(CardState), [(at, it.counts) for at, it in nodes if it.cards is not None]
    cards = [(at | {"state": state}, getattr(counts, state)) for at, counts in counted for state in states]
    yield Gauge("node_gpus", "A node's cards by state.", cards)
    yield Gauge("node_load_percent", "A node's mean measured load.", [(at, it.load) for at, it in nodes])
    yield Gauge("node_cost_dollars_per_hour", "A node's cost.", [(at, it.cost_per_hour) for at, it in nodes])


_COLUMNS: list[Column[Node]] = [
    table.name_column("NAME", key=lambda node, _: name_key(node)),
    table.text_column("PROVIDER", "provider", 5, least=10),
    Column("GPU", _model, lambda node, _: word_key(node.gpu_model), 1, least=9),
    Column("CARDS", _cards, attribute("counts.used"), largest_first=True),
    table.number_column("FREE", _free, 8, lambda free: figures.number(free, "good")),
    Column("TREND", _trend, priority=7, wanted=figures.has_history),
    table.figure_column("LOAD", _load, attribute("load"), 4),
    table.number_column("$/H", "cost_per_hour", 3, figures.money),
    table.status_column(least=8),
    Column("LEASE", lease_of, attribute("lease_expires_at"), 6, "right", wanted=_ANY_LEASE),
    table.text_column("REGION", "region", 10, least=14, wanted=table.any_has("nodes", "region")),
    table.age_column(9),
    Column("JOBS", _note, priority=2, least=16),
]
_EXPORT: Export[Node] = Export(
    "nodes",
    "id provider name status raw_status reason gpu_model gpus gpus_used gpus_free gpus_unavailable "
    "gpus_unknown slices load cost_per_hour cost_source region address created_at lease_expires_at "
    "rented instance_type launch_id down_on_success aliases gpus_reserved labels ssh lease_set_by "
    "lease_timer spot",
    {
        "reason": lambda node, _: node.reason or node.fault,
        "gpus": _count("total"),
        **{f"gpus_{state}": _count(state) for state in get_args(CardState)},
        "gpus_reserved": lambda node, _: None if node.cards is None else node.gpus_reserved,
        "labels": lambda node, _: dict(node.labels),
        "ssh": lambda node, _: node.ssh and asdict(node.ssh),
        "slices": lambda node, _: [
            {"name": it.name, "total": it.total, "used": it.used} for it in node.slices
        ],
    },
)
VIEW = View(
    columns=_COLUMNS,
    rows=TargetRows(lambda context: context.nodes, _rows),
    empty="No nodes with GPUs.",
    export=_EXPORT,
    metrics=_metrics,
    needs_nodes=True,
)
