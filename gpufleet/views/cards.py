"""The GPUs view: one row per physical card."""

from gpufleet.model import Gpu, Node
from gpufleet.views import figures, glyphs
from gpufleet.views.cells import Cell, Span, cell, fit, joined
from gpufleet.views.context import ViewContext
from gpufleet.views.nodes import in_order, name_key
from gpufleet.views.table import Column, Row, View, name_column, word_key

HOT_CELSIUS = 85
METER_WIDTH = 8

Card = tuple[Node, Gpu]


def card_rows(node: Node) -> list[Row]:
    return [Row(f"{node.id}/{card.index}", (node, card)) for card in node.cards or ()]


def _rows(context: ViewContext) -> list[Row]:
    nodes = in_order(context.snapshot.nodes, context)
    return [Row(f"{node.id}/{card.index}", (node, card)) for node in nodes for card in context.cards_in(node)]


def _state(pair: Card, context: ViewContext) -> Cell:
    card = pair[1]
    mark = figures.card_mark(card, context)
    return (mark, Span(f" {card.state}", "text" if card.state == "used" else mark.tone))


def _memory(pair: Card, context: ViewContext) -> Cell:
    used, size = pair[1].memory_used_gib, pair[1].memory_gib
    amount = figures.measured(used, "") + cell("/", "muted") + figures.measured(size, "G", "muted")
    return fit(amount, len("100/100G"), "right")


def _memory_meter(pair: Card, context: ViewContext) -> Cell:
    used, size = pair[1].memory_used_gib, pair[1].memory_gib
    return figures.meter(used / size, METER_WIDTH, "working") if used is not None and size else ()


def _temperature(pair: Card, context: ViewContext) -> Cell:
    celsius = pair[1].temperature_c
    return figures.measured(celsius, "°C", "bad" if celsius and celsius >= HOT_CELSIUS else "text")


def _owner(pair: Card, context: ViewContext) -> str | None:
    owners = (job.owner for job in context.holders(pair[1]))
    return next(filter(None, owners), pair[0].owner)


def _note(pair: Card, context: ViewContext) -> Cell:
    node, card = pair
    fault = cell(f"{glyphs.FAILED} {card.fault}", "bad") if card.fault else ()
    names = cell(", ".join(job.name for job in context.holders(card)))
    reason = cell(node.reason, "muted") if card.state in ("unavailable", "unknown") and not fault else ()
    return joined((figures.alert(context, node.provider), fault, names, reason), " · ")


_COLUMNS: list[Column[Card]] = [
    name_column("NODE", lambda it: it[0].name, lambda it: name_key(it[0])),
    Column("#", lambda it, _: cell(str(it[1].index), "muted"), align="right"),
    Column(
        "PROVIDER", lambda it, _: cell(it[0].provider, "muted"), lambda it, _: it[0].provider, 9, least=10
    ),
    Column(
        "GPU",
        lambda it, _: figures.known(it[0].model_of(it[1])),
        lambda it, _: word_key(it[0].model_of(it[1])),
        priority=3,
        least=9,
    ),
    Column("STATE", _state, lambda it, _: it[1].state, least=9),
    Column(
        "TREND",
        lambda it, context: figures.trend(context.histories([it]), context, held=it[1].state == "used"),
        priority=5,
        wanted=figures.has_history,
    ),
    Column(
        "LOAD",
        lambda it, context: figures.load(it[1].load, context, held=it[1].state == "used"),
        lambda it, _: it[1].load,
        priority=1,
        align="right",
        largest_first=True,
    ),
    Column("MEMORY", _memory, lambda it, _: it[1].memory_used_gib, 4, "right", largest_first=True),
    Column("FILL", _memory_meter, priority=10, wanted=figures.has_history),
    Column("TEMP", _temperature, lambda it, _: it[1].temperature_c, 6, "right", largest_first=True),
    Column(
        "POWER",
        lambda it, _: figures.measured(it[1].power_w, "W"),
        lambda it, _: it[1].power_w,
        priority=8,
        align="right",
        largest_first=True,
    ),
    Column("OWNER", lambda it, context: cell(_owner(it, context), "muted"), _owner, priority=7, least=10),
    Column("JOBS", _note, priority=2, least=14),
]

GPUS = View(
    name="gpus",
    title="GPUs",
    columns=_COLUMNS,
    rows=_rows,
    empty="No GPUs.",
    provider_of=lambda pair: pair[0].provider,
)
