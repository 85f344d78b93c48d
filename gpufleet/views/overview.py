"""The Overview: what is free by model, where the money goes, and the worst problems."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec.structs import replace

from gpufleet.fleet.problems import KINDS
from gpufleet.model import Node
from gpufleet.model.record import per_record
from gpufleet.tasks.fit import largest_fit
from gpufleet.text import counted
from gpufleet.units import HOURS_PER_MONTH, dollars
from gpufleet.views import figures, problems, summary
from gpufleet.views.cells import Cell, Span, cell, fit, flow, joined, width_of, wrap
from gpufleet.views.context import ViewContext
from gpufleet.views.groups import Group, group_name, groups_of
from gpufleet.views.layout import arrange, measure, table_lines
from gpufleet.views.nodes import kinds_of_card
from gpufleet.views.table import Column, Row, natural

SHORTEST_BAR, LONGEST_BAR = 8, 96
LONGEST_GROUP_NAME = 16
SPEND_GAP = 3
PRINTED_WIDTH, PRINTED_SPENDERS, PRINTED_PROBLEMS = 80, 10, 10


class Capacity(msgspec.Struct):
    model: str | None
    cards: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(figures.CARD_STATES, 0))
    fits: int | None = None  # None where every such card is in a rented machine

    @property
    def total(self) -> int:
        return sum(self.cards.values())


@per_record
def _capacity_kind(node: Node) -> tuple[Any, Any]:
    return kinds_of_card(node), tuple(largest_fit([node]).items())


def capacities(context: ViewContext) -> list[Capacity]:
    """By model, the most numerous first."""
    found: dict[str | None, Capacity] = {}
    kinds = context.nodes.tally(_capacity_kind)
    largest = dict(sorted((fit for _, fits in kinds for fit in fits), key=lambda fit: fit[1]))
    for (cards, _), nodes in kinds.items():
        for model, state, count in cards:
            if model not in found:
                found[model] = Capacity(model, fits=largest.get(model))
            found[model].cards[state] += count * nodes
    return sorted(found.values(), key=lambda it: (-it.total, natural(it.model or "")))


def _used(capacity: Capacity, context: ViewContext) -> Cell:
    used = "?" if capacity.cards["unknown"] and not capacity.cards["used"] else capacity.cards["used"]
    return (Span(str(used)), Span(f"/{capacity.total}", "muted"))


def _at_least(count: int, capacity: Capacity) -> Cell:
    """Cards that cannot be read may be free as well."""
    if capacity.cards["unknown"]:
        return cell(f"{count}+", "good") if count else figures.UNKNOWN
    return figures.number(count, "good")


_CAPACITY_COLUMNS: list[Column[Capacity]] = [
    Column("MODEL", lambda it, _: figures.known(it.model, "strong"), least=13),
    Column("", lambda it, _: cell(" " * LONGEST_BAR), least=SHORTEST_BAR),
    Column("USED", _used, align="right"),
    Column("FREE", lambda it, _: _at_least(it.cards["free"], it), align="right"),
    Column(
        "RESERVED", lambda it, _: figures.number(it.cards["reserved"], "warning"), priority=3, align="right"
    ),
    Column("DOWN", lambda it, _: figures.number(it.cards["unavailable"], "bad"), priority=2, align="right"),
    Column(
        "FITS", lambda it, _: figures.NOTHING if it.fits is None else _at_least(it.fits, it), align="right"
    ),
]


def capacity_lines(context: ViewContext, models: Sequence[Capacity], width: int, height: int) -> list[Cell]:
    """A bar per model. FITS is the most GPUs that one job could have on one node now."""
    if not models:
        return []
    shown = models if len(models) < height else models[: max(1, height - 2)]
    any_reserved = any(model.cards["reserved"] for model in shown)
    columns = [it for it in _CAPACITY_COLUMNS if any_reserved or it.title != "RESERVED"]
    rows = [{it.title: it.cell(model, context) for it in columns} for model in shown]
    layout = arrange(columns, measure(columns, rows), width)
    bar_width = next((size for column, size in layout.columns if not column.title), 0)
    exact_up_to = min(SHORTEST_BAR, bar_width // 2)  # A rare model gets a cell for each card.
    for row, model in zip(rows, shown, strict=True):
        length = max(exact_up_to, round(bar_width * model.total / models[0].total))
        row[""] = figures.state_bar(list(model.cards.values()), min(length, model.total, bar_width))
    lines = [layout.headings(), *map(layout.line, rows)]
    if rest := models[len(shown) :]:
        total, free = sum(it.total for it in rest), sum(it.cards["free"] for it in rest)
        lines.append(cell(f"+{counted(len(rest), 'model')}: {counted(total, 'GPU')}, {free} free", "muted"))
    return lines


def _spend_totals(context: ViewContext, width: int) -> list[Cell]:
    if (cost := summary.known_cost(context)) is None:
        return [summary.unknown_cost(context)]
    periods = (("h", 1), ("day", 24), ("mo", HOURS_PER_MONTH))
    parts = [(Span(dollars(cost * hours), "strong"), Span(f"/{unit}", "muted")) for unit, hours in periods]
    return flow(parts, width, "   " if width >= 50 else " ")


def unpriced_note(context: ViewContext) -> Cell:
    unpriced = context.totals.gpus_unpriced
    return cell(f"+{counted(unpriced, 'GPU')} unpriced" if unpriced else None, "warning")


def _ranking(groups: Sequence[Group], width: int, height: int) -> list[Cell]:
    if not groups or height < 3:
        return []
    shown = groups if len(groups) < height else groups[: height - 2]
    rows = [(group_name(group), group.cost_per_hour) for group in shown]
    if rest := groups[len(shown) :]:
        costs = [group.cost_per_hour for group in rest if group.cost_per_hour is not None]
        rows.append((cell(f"+{len(rest)} more", "muted"), sum(costs) if costs else None))
    largest = max(cost or 0 for _, cost in rows)
    with_cents = width >= 24 or largest < 100
    amounts = [figures.money(cost) if with_cents else figures.measured(cost, "") for _, cost in rows]
    amount_width = max(3, *map(width_of, amounts))
    heading = cell(groups[0].key.upper(), "muted")
    longest = max(width_of(heading), *(width_of(name) for name, _ in rows))
    name_width = min(LONGEST_GROUP_NAME, width - amount_width - 1, longest)
    bar_width = width - name_width - amount_width - 2
    lines = [fit(heading, width - 3) + cell("$/H", "muted")]
    for (name, cost), amount in zip(rows, amounts, strict=True):
        bar = figures.meter(cost / largest, bar_width)[:1] if cost and bar_width >= 4 else ()
        label = joined((fit(name, name_width), bar))
        lines.append(fit(label, width - amount_width) + fit(amount, amount_width, "right"))
    return lines


def spend_lines(context: ViewContext, width: int, height: int) -> list[Cell]:
    """The totals, and under them the rankings by provider and by owner, side by side."""
    lines = _spend_totals(context, width)
    if summary.known_cost(context) is None:
        hint = "Set `rates` in the config to price the GPUs that you own." if context.totals.gpus else ""
        return lines + wrap(hint, width, "muted")
    if height - len(lines) > 6:
        lines.append(())
    each = (width - SPEND_GAP) // 2
    rankings = [_ranking(groups_of(context, key), each, height - len(lines)) for key in ("provider", "owner")]
    for parts in zip_longest(*rankings, fillvalue=()):
        lines.append(joined((fit(part, each) for part in parts), " " * SPEND_GAP))
    return lines


def printed_sections(context: ViewContext, width: int | None) -> list[list[Cell]]:
    """For `--once`. Providers' errors are left to the caller, since they go to stderr."""
    panel_width, line_width = min(width or PRINTED_WIDTH, PRINTED_WIDTH), width or 2 * PRINTED_WIDTH
    badge = cell("SIMULATED" if summary.is_simulated(context) else None)
    totals = [badge, *summary.card_totals(context), *summary.cost_totals(context)]
    providers = [summary.health(provider, context) for provider in context.snapshot.providers]
    models, rows = capacities(context), _headlines(context)
    more = len(rows) - PRINTED_PROBLEMS
    listed = table_lines(VIEW, context, rows[:PRINTED_PROBLEMS], width) if rows else []
    return [
        flow(totals, line_width) + flow(providers, line_width),
        capacity_lines(context, models, panel_width, len(models) + 1),
        spend_lines(context, panel_width, PRINTED_SPENDERS + 3) if context.nodes else [],
        listed + ([cell(f"+{more} more: --view problems")] if more > 0 else []),
    ]


def _headlines(context: ViewContext) -> list[Row]:
    """The costliest first. A waiting job and an ending lease cost nothing yet, but one of each comes next."""
    rows = [row for row in problems.VIEW.rows(context) if not row.record.snoozed_until]
    firsts = {row.record.kind: row.id for row in reversed(rows)}
    urgent = {row_id for kind, row_id in firsts.items() if KINDS[kind].headline}
    return rows[:1] + sorted(rows[1:], key=lambda row: row.id not in urgent)


*_FIGURES, _MESSAGE = problems.VIEW.columns
_COLUMNS = [*_FIGURES, replace(_MESSAGE, least=44)]
VIEW = replace(
    problems.VIEW, title="Problems", rows=_headlines, columns=_COLUMNS, export=None, needs_nodes=True
)
