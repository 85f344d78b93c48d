"""The Nodes view: one row per machine."""

from collections.abc import Iterable

from gpufleet.model import Node
from gpufleet.views import figures
from gpufleet.views.cells import Cell, cell, fit, joined, merged
from gpufleet.views.context import ViewContext
from gpufleet.views.memo import per_record
from gpufleet.views.table import Column, Row, View, name_column, natural, word_key

STRIP_WIDTH = 8
NAMED_TENANTS = 3


@per_record
def name_key(node: Node) -> str:
    return natural(node.name)


@per_record
def _order(node: Node) -> str:
    return f"{node.provider}\0{name_key(node)}\0{node.key}"


def in_order(nodes: Iterable[Node], context: ViewContext) -> list[Node]:
    """By provider, as the config lists them, and then by name."""
    places = {provider.name: place for place, provider in enumerate(context.snapshot.providers)}
    return sorted(sorted(nodes, key=_order), key=lambda node: places.get(node.provider, 0))


def _cards(node: Node, context: ViewContext) -> Cell:
    if not node.cards:
        return figures.UNKNOWN if node.cards is None else figures.NOTHING
    counts = node.counts
    if counts.total > STRIP_WIDTH:
        strip = figures.state_bar(counts[1:], STRIP_WIDTH)
    else:
        strip = merged(figures.card_mark(card, context) for card in node.cards)
    used = "?" if counts.unknown else counts.used
    return fit(strip, STRIP_WIDTH) + cell(f" {used}", "text") + cell(f"/{counts.total}", "muted")


def _free(node: Node) -> int | None:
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
    alert = figures.alert(context, node.provider, context.problem_of(node))
    notes = (
        joined((cell(names), cell(more, "muted"))),
        cell(", ".join(slices), "muted"),
        cell(remark, "muted"),
    )
    return joined((alert, *notes), " · ")


def lease_of(node: Node, context: ViewContext) -> Cell:
    on_success = cell("on success" if node.down_on_success else None)
    return joined((on_success, figures.lease(node.lease_expires_at, context)), " or ")


def _model(node: Node, context: ViewContext) -> Cell:
    return figures.known(node.gpu_model) if node.has_gpus else figures.NOTHING


_COLUMNS: list[Column[Node]] = [
    name_column("NAME", lambda node: node.name, name_key),
    Column(
        "PROVIDER", lambda node, _: cell(node.provider, "muted"), lambda node, _: node.provider, 5, least=10
    ),
    Column("GPU", _model, lambda node, _: word_key(node.gpu_model), 1, least=9),
    Column("CARDS", _cards, lambda node, _: node.counts.used, largest_first=True),
    Column(
        "FREE",
        lambda node, _: figures.number(_free(node), "good"),
        lambda node, _: _free(node),
        priority=8,
        align="right",
        largest_first=True,
    ),
    Column("TREND", _trend, priority=7, wanted=figures.has_history),
    Column(
        "LOAD",
        _load,
        lambda node, _: node.load,
        priority=4,
        align="right",
        largest_first=True,
    ),
    Column(
        "$/H",
        lambda node, _: figures.money(node.cost_per_hour),
        lambda node, _: node.cost_per_hour,
        priority=3,
        align="right",
        largest_first=True,
    ),
    Column(
        "STATUS",
        lambda node, _: figures.status(node.status, node.raw_status),
        lambda it, _: it.status,
        least=8,
    ),
    Column(
        "LEASE",
        lease_of,
        lambda node, _: node.lease_expires_at,
        priority=6,
        align="right",
        wanted=lambda context: any(node.lease_expires_at or node.down_on_success for node in context.nodes),
    ),
    Column(
        "REGION",
        lambda node, _: cell(node.region, "muted"),
        lambda node, _: node.region,
        priority=10,
        least=14,
        wanted=lambda context: any(node.region for node in context.nodes),
    ),
    Column(
        "AGE",
        lambda node, context: figures.age(node.created_at, context),
        lambda node, context: context.seconds_since(node.created_at),
        priority=9,
        align="right",
    ),
    Column("JOBS", _note, priority=2, least=16),
]

NODES = View(
    name="nodes",
    title="Nodes",
    columns=_COLUMNS,
    rows=lambda context: [Row(node.id, node) for node in in_order(context.nodes, context)],
    empty="No nodes with GPUs.",
    provider_of=lambda node: node.provider,
)
