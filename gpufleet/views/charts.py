"""Load and memory over time, as area charts."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import pairwise

from gpufleet.model import CardHistory
from gpufleet.units import brief_duration
from gpufleet.views import figures, glyphs
from gpufleet.views.cells import Cell, Span, Tone, cell, fit, joined, merged, spread
from gpufleet.views.context import ViewContext

CHART_CARDS, RECENT_CHART_CARDS = 64, 256  # more than this are sampled
LONG_FROM_SECONDS = 3 * 3600  # a shorter past is drawn from the fine steps
AXIS_WIDTH = len("100┤")
GAP = 3

Series = Sequence[float | None]


def _resampled(series: Series, width: int) -> Series:
    """Means where there are more samples than columns, repeats where there are fewer."""
    edges = [len(series) * column // width for column in range(width + 1)]
    buckets = (series[start : max(end, start + 1)] for start, end in pairwise(edges))
    readings = ([sample for sample in bucket if sample is not None] for bucket in buckets)
    return [sum(samples) / len(samples) if samples else None for samples in readings]


def _slice(percent: float | None, level: int, height: int, tone: Callable[[float], Tone]) -> Span:
    """A column's character at one level. A reading of zero is a line, and no reading is a gap."""
    if percent is None:
        return Span(" ")
    eighths = max(1, round(percent * height * 8 / 100)) - 8 * level
    return Span(glyphs.LEVELS[min(8, eighths) - 1] if eighths > 0 else " ", tone(percent))


def _chart(
    title: str, series: Series, seconds: int, width: int, height: int, tone: Callable[[float], Tone]
) -> list[Cell]:
    readings = [sample for sample in series if sample is not None]
    figure = f"mean {sum(readings) / len(readings):.0f}%  peak {max(readings):.0f}%" if readings else "?"
    columns = _resampled(series, max(1, width - AXIS_WIDTH))
    lines = [spread(cell(title, "accent"), cell(figure, "muted"), width)]
    for level in reversed(range(height)):
        axis = "100┤" if level == height - 1 else "  0┤" if level == 0 else "   │"
        lines.append(cell(axis, "faint") + merged(_slice(it, level, height, tone) for it in columns))
    ago = cell(f"{' ' * AXIS_WIDTH}{brief_duration(seconds)} ago", "muted")
    return [*lines, spread(ago, cell("now", "muted"), width)]


def history_charts(
    histories: Sequence[CardHistory],
    context: ViewContext,
    width: int,
    height: int,
    *,
    recent: bool = False,
    since: datetime | None = None,
) -> list[Cell]:
    """The mean over these cards, back to `since` or the first reading. `height` is that of the plot alone."""
    if not histories:
        return []
    sample = figures.sampled(histories, RECENT_CHART_CARDS if recent else CHART_CARDS)
    scope = f" of {len(sample)} sampled GPUs" if len(sample) < len(histories) else ""
    traces = [history.long for history in sample]
    measured = max(len(trace.load) * trace.step_seconds for trace in traces)
    age = context.seconds_since(since)
    if recent or measured < LONG_FROM_SECONDS or (age is not None and age < LONG_FROM_SECONDS):
        traces = [history.recent for history in sample]
    steps = max(figures.SPARKLINE_STEPS, *(len(trace.load) for trace in traces))
    if age is not None:
        steps = min(steps, max(1, math.ceil(age / traces[0].step_seconds)))
    seconds, each = steps * traces[0].step_seconds, (width - GAP) // 2
    load = figures.mean_series([trace.loads(steps, context.now) for trace in traces])
    memory = figures.mean_series([trace.memory_use(steps, context.now) for trace in traces])
    left = _chart(f"Load{scope}", load, seconds, each, height, lambda it: figures.load_tone(it, context))
    right = _chart("Memory", memory, seconds, each, height, lambda _: "working")
    return [joined((fit(one, each), other), " " * GAP) for one, other in zip(left, right, strict=True)]
