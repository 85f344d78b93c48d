"""The GPUs view: one row per physical card."""

from collections.abc import Iterable

import msgspec

from gpufleet.model import Gpu, Node
from gpufleet.views import figures, glyphs, table
from gpufleet.views.cells import Cell, Span, cell, fit, joined
from gpufleet.views.context import ViewContext
from gpufleet.views.nodes import order_of
from gpufleet.views.table import Column, Export, Row, TargetRows, View, attribute, name_key, word_key

HOT_CELSIUS = 85
METER_WIDTH = 8


class Card(msgspec.Struct, frozen=True, gc=False):
    node: Node
    gpu: Gpu


def card_rows(nodes: Iterable[Node], context: ViewContext) -> list[Row]:
    return [
        Row(f"{node_id}/{card.index}", Card(node, card), order + chr(place), node_id)
        for node in nodes
        for cards in [context.cards_in(node)]
        if cards
        for order, node_id in [(order_of(node, context) + "\0", node.id)]
        for place, card in enumerate(cards)
    ]


def _state(row: Card, context: ViewContext) -> Cell:
    card = row.gpu
    mark = figures.card_mark(card, context.snapshot.idle_below)
    return (mark, Span(f" {figures.shown_state(card)}", "text" if card.state == "used" else mark.tone))


def _memory(row: Card, context: ViewContext) -> Cell:
    used, size = row.gpu.memory_used_gib, row.gpu.memory_gib
    amount = figures.measured(used, "") + cell("/", "muted") + figures.measured(size, "G", "muted")
    return fit(amount, len("100/100G"), "right")


def _memory_meter(row: Card, context: ViewContext) -> Cell:
    used, size = row.gpu.memory_used_gib, row.gpu.memory_gib
    return figures.meter(used / size, METER_WIDTH, "working") if used is not None and size else ()


def _temperature(celsius: float | None) -> Cell:
    return figures.measured(celsius, "°C", "bad" if celsius and celsius >= HOT_CELSIUS else "text")


def _owner(row: Card, context: ViewContext) -> str | None:
    for job_id in row.gpu.jobs:  # A plain loop, since sorting calls this for every card.
        if (job := context.snapshot.jobs.get(job_id)) and job.owner and row.node.id in job.nodes:
            return job.owner
    return row.node.owner


def _note(row: Card, context: ViewContext) -> Cell:
    node, card = row.node, row.gpu
    fault = cell(f"{glyphs.FAILED} {card.fault}", "bad") if card.fault else ()
    names = cell(", ".join(job.name for job in context.holders(card)))
    reason = cell(node.reason, "muted") if card.state in ("unavailable", "unknown") and not fault else ()
    return joined((figures.alert(context, node.provider), fault, names, reason), " · ")


def _model(row: Card, context: ViewContext) -> str | None:
    return row.node.model_of(row.gpu)


def _load(row: Card, context: ViewContext) -> Cell:
    return figures.load(row.gpu.load, context, held=row.gpu.state == "used")


def _trend(row: Card, context: ViewContext) -> Cell:
    return figures.trend(context.histories([(row.node, row.gpu)]), context, held=row.gpu.state == "used")


_COLUMNS: list[Column[Card]] = [
    table.name_column("NODE", "node.name", lambda it, _: name_key(it.node)),
    Column("#", lambda it, _: cell(str(it.gpu.index), "muted"), align="right"),
    table.text_column("PROVIDER", "node.provider", 9, least=10),
    Column("GPU", lambda *it: figures.known(_model(*it)), lambda *it: word_key(_model(*it)), 3, least=9),
    Column("STATE", _state, attribute("gpu.state"), least=9),
    Column("TREND", _trend, priority=5, wanted=figures.has_history),
    table.figure_column("LOAD", _load, attribute("gpu.load"), 1),
    table.figure_column("MEMORY", _memory, attribute("gpu.memory_used_gib"), 4),
    Column("FILL", _memory_meter, priority=10, wanted=figures.has_history),
    table.number_column("TEMP", "gpu.temperature_c", 6, _temperature),
    table.number_column("POWER", "gpu.power_w", 8, lambda watts: figures.measured(watts, "W")),
    Column("OWNER", lambda it, context: cell(_owner(it, context), "muted"), _owner, priority=7, least=10),
    Column("JOBS", _note, priority=2, least=14),
]
_KEYS = "node index model state jobs load memory_gib memory_used_gib temperature_c power_w fault reserved"
_DERIVED = {key: attribute(f"gpu.{key}") for key in _KEYS.split()} | {
    "node": attribute("node.id"),
    "model": _model,
    "reserved": lambda row, _: figures.shown_state(row.gpu) == "reserved",
}
VIEW = View(
    columns=_COLUMNS,
    rows=TargetRows(lambda context: context.visible_nodes, card_rows),
    empty="No GPUs.",
    provider_of=lambda row: row.node.provider,
    export=Export("gpus", _KEYS, _DERIVED),
    needs_nodes=True,
)
