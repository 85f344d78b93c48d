"""The first page: what is free, what it costs, the map, and the costliest problems to act on."""

from typing import Any

from gpufleet.text import counted
from gpufleet.tui import frames
from gpufleet.tui.canvas import Line
from gpufleet.tui.pages.table import TablePage
from gpufleet.views.cells import Cell, cell, joined, wrap
from gpufleet.views.charts import history_charts
from gpufleet.views.context import ViewContext
from gpufleet.views.fleet_map import fleet_map
from gpufleet.views.overview import capacities, capacity_lines, spend_lines, unpriced_note
from gpufleet.views.table import View

SETTLING_SECONDS = 5  # Problems are found as the first readings come in, and the worst is the one to select.
SPEND_FROM_WIDTH = 72
MAP_FROM_HEIGHT = 15
TABLE_FRAME_HEIGHT = 3
EXPLANATION_HEIGHT = 5
CHART_FRAME_HEIGHT, SHORTEST_PLOT, TALLEST_PLOT = 4, 3, 8


class OverviewPage(TablePage):
    def __init__(self, problems: View[Any], context: ViewContext) -> None:
        super().__init__(problems, context)
        self._opened_at = context.now
        self._panels: list[Line] = []
        self._panels_for: tuple[ViewContext, int, int] | None = None

    def update(self, context: ViewContext) -> None:
        super().update(context)
        if not self.cursor.moved and (context.now - self._opened_at).total_seconds() < SETTLING_SECONDS:
            self.cursor.select(0)

    def click(self, x: int, y: int) -> bool:
        return super().click(x, y - len(self._panels))

    def lines(self, trail: Cell, width: int, height: int) -> list[Line]:
        if self._panels_for != (self.context, width, height):
            self._panels_for, self._panels = (self.context, width, height), self._draw_panels(width, height)
        left = height - len(self._panels)
        return self._panels + (super().lines(trail, width, left) if left else [])

    def _status(self) -> Cell:
        order = cell("the costliest, the urgent, then the rest", "muted")
        return super()._status() or (order if not self.sort and len(self.cursor.rows) > 2 else ())

    def _draw_panels(self, width: int, height: int) -> list[Line]:
        for_problems = TABLE_FRAME_HEIGHT + max(1, min(len(self.cursor.rows), height // 6))
        if height < MAP_FROM_HEIGHT:
            return self._figures(width, height - for_problems) if height - for_problems > 3 else []
        figures = self._figures(width, height * 3 // 7 if height < 30 else height // 3)
        panels = figures + self._map(width, height - len(figures) - for_problems)
        return panels + self._history(width, height - len(panels) - for_problems - EXPLANATION_HEIGHT)

    def _figures(self, width: int, most: int) -> list[Line]:
        left = width // 2 + (width < 120) * 3 if width >= SPEND_FROM_WIDTH else width
        room = most - frames.FRAME_HEIGHT
        capacity = capacity_lines(self.context, capacities(self.context), left - frames.FRAME_WIDTH, room)
        capacity = capacity or wrap(self._why_no_capacity(), left - frames.FRAME_WIDTH, "muted")[:room]
        spend = []
        if left < width:
            spend = spend_lines(self.context, width - left - frames.FRAME_WIDTH, room)
        height = max(len(capacity), len(spend), 1) + frames.FRAME_HEIGHT
        fits = cell(f"fits: largest job{' on one node' if left >= 60 else ''} now", "muted")
        panel = frames.pane(cell("Capacity", "accent"), fits, capacity, left, height)
        if spend:
            beside = frames.pane(
                cell("Spend", "accent"), unpriced_note(self.context), spend, width - left, height
            )
            return [Line(one.spans + other.spans) for one, other in zip(panel, beside, strict=True)]
        return panel

    def _why_no_capacity(self) -> str:
        if self._still_loading():
            return "Loading…"
        if any(provider.nodes_hidden for provider in self.context.snapshot.providers):
            return "Unknown: you may not list nodes. Your own work is under Jobs."
        return self._why_empty("") if self.context.filtered else "No GPUs to show."

    def _history(self, width: int, most: int) -> list[Line]:
        """Only on a screen with room to spare."""
        plot = min(TALLEST_PLOT, most - CHART_FRAME_HEIGHT)
        if plot < SHORTEST_PLOT or not self.context.snapshot.history:
            return []
        cards = ((node, card) for node in self.context.visible_nodes for card in self.context.cards_in(node))
        histories = self.context.histories(cards)
        charts = history_charts(histories, self.context, width - frames.FRAME_WIDTH, plot, recent=True)
        return frames.pane((), (), charts, width, plot + CHART_FRAME_HEIGHT) if charts else []

    def _map(self, width: int, most: int) -> list[Line]:
        room = width - frames.FRAME_WIDTH, most - frames.FRAME_HEIGHT
        lines, legend, per_cell = fleet_map(self.context, *room)
        scale = counted(per_cell, "GPU") + " a cell" if per_cell > 1 else None
        title = joined((cell("Fleet", "accent"), cell(scale, "muted")))
        return frames.pane(title, legend, lines, width, len(lines) + frames.FRAME_HEIGHT) if lines else []
