"""The views as plain text, for `--once`. Without a width, nothing is dropped or cut."""

from collections.abc import Iterable, Sequence
from typing import Any

from gpufleet.model import Snapshot
from gpufleet.views import summary
from gpufleet.views.cells import Cell, cell, flow, text_of
from gpufleet.views.context import ViewContext
from gpufleet.views.glyphs import to_ascii
from gpufleet.views.layout import table_lines
from gpufleet.views.overview import capacities, capacity_lines, spend_lines, spenders
from gpufleet.views.problems import HEADLINE_PROBLEMS
from gpufleet.views.table import Row, View

OVERVIEW_WIDTH = 80
OVERVIEW_SPENDERS = 10
OVERVIEW_PROBLEMS = 10


def _text(lines: Iterable[Cell], ascii: bool) -> str:
    text = "\n".join(text_of(line).rstrip() for line in lines)
    return to_ascii(text) if ascii else text


def render_table(
    view: View[Any], snapshot: Snapshot, rows: Sequence[Row], *, width: int | None, ascii: bool
) -> str:
    """With no final line break."""
    context = ViewContext(snapshot)
    return _text(table_lines(view, context, rows, width) if rows else [cell(view.why_empty(context))], ascii)


def render_overview(snapshot: Snapshot, *, width: int | None, ascii: bool) -> str:
    """With no final line break. Providers' errors are left to the caller, since they go to stderr."""
    context = ViewContext(snapshot)
    panel_width = min(width or OVERVIEW_WIDTH, OVERVIEW_WIDTH)
    badge = cell("SIMULATED" if summary.is_simulated(context) else None)
    totals = [badge, *summary.card_totals(context), *summary.cost_totals(context)]
    providers = [summary.health(provider, context) for provider in snapshot.providers]
    models = capacities(context)
    sections = [
        flow(totals, width or 2 * OVERVIEW_WIDTH) + flow(providers, width or 2 * OVERVIEW_WIDTH),
        capacity_lines(context, models, panel_width, len(models) + 1),
        spend_lines(context, spenders(context), panel_width, OVERVIEW_SPENDERS + 3),
        _problems(context, width),
    ]
    return "\n\n".join(_text(section, ascii) for section in sections if section)


def _problems(context: ViewContext, width: int | None) -> list[Cell]:
    rows = HEADLINE_PROBLEMS.rows(context)
    lines = table_lines(HEADLINE_PROBLEMS, context, rows[:OVERVIEW_PROBLEMS], width) if rows else []
    if len(rows) > OVERVIEW_PROBLEMS:
        lines.append(cell(f"+{len(rows) - OVERVIEW_PROBLEMS} more: --view problems"))
    return lines
