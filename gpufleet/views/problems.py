"""The Problems view: what wastes money or keeps work waiting, costliest first."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from gpufleet.fleet.problems import KINDS
from gpufleet.model import Problem
from gpufleet.text import plain
from gpufleet.units import brief_duration, dollars
from gpufleet.views import figures, glyphs, table
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Export, Gauge, Row, View, attribute


def _kind(problem: Problem, context: ViewContext) -> Cell:
    mark = glyphs.HOLLOW if problem.snoozed_until else glyphs.WARNING
    return cell(f"{mark} {problem.kind}", figures.problem_tone(problem))


def _amount(problem: Problem, amount: float | None, hours: int = 1) -> Cell:
    """A job that only waits loses no money; elsewhere a missing figure is unknown."""
    if amount is None and KINDS[problem.kind].wastes:
        return figures.UNKNOWN
    return cell(dollars(amount * hours)) if amount else figures.NOTHING


def _message(problem: Problem, context: ViewContext) -> Cell:
    stale = figures.alert(context, problem.provider or "")
    message = cell(f" {problem.message}" if stale else problem.message)
    if problem.snoozed_until:
        left = brief_duration((problem.snoozed_until - context.now).total_seconds())
        by = f" by {problem.snoozed_by}" if problem.snoozed_by and context.snapshot.has_team else ""
        note = f": {problem.snooze_note}" if problem.snooze_note else ""
        return cell(f"snoozed {left}{by}{note} · {problem.message}", "muted")
    return stale + message


def _age(problem: Problem, context: ViewContext) -> Cell:
    return figures.age(problem.since, context) if problem.since else ()


def _metrics(context: ViewContext) -> Iterator[Gauge]:
    counts = Counter(problem.kind for problem in context.open_problems)
    yield Gauge("problems", "Problems that are not snoozed.", [({"kind": it}, counts[it]) for it in KINDS])
    by_subject = {(it.kind, it.subject): it for it in context.open_problems}.values()
    each = [
        ({key: getattr(it, key) for key in ("kind", "subject", "name", "provider")}, it) for it in by_subject
    ]
    yield Gauge("problem", "1 for each problem that is not snoozed.", [(labels, 1) for labels, _ in each])
    costs = [(labels, it.cost_per_hour) for labels, it in each]
    yield Gauge("problem_dollars_per_hour", "What each wastes. Problems can overlap.", costs)
    wasted = context.wasted_per_hour
    yield Gauge("wasted_dollars_per_hour", "What the problems waste, each dollar once.", [({}, wasted)])


_COLUMNS: list[Column[Problem]] = [
    Column("KIND", _kind, attribute("kind")),
    table.name_column("NAME"),
    table.text_column("OWNER", "owner", 3, least=8, tone="text", missing=figures.NOTHING),
    table.text_column("PROVIDER", "provider", 5, least=10),
    table.figure_column(
        "PER DAY", lambda it, _: _amount(it, it.cost_per_hour, 24), attribute("cost_per_hour"), 1
    ),
    table.figure_column("LOST", lambda it, _: _amount(it, it.cost_so_far), attribute("cost_so_far"), 2),
    table.figure_column("FOR", _age, lambda problem, _: table.age_key(problem.since), 4),
    Column("PROBLEM", _message, least=30),
]
_KEYS = (
    "kind subject message cost_per_hour name provider owner cost_so_far since snoozed_until details "
    "snoozed_by snooze_note"
)


@lru_cache(maxsize=256)
def _plain_lines(lines: tuple[str, ...]) -> list[str]:
    """Thousands of waiting jobs share their details."""
    return [plain(line) for line in lines]


VIEW = View(
    columns=_COLUMNS,
    rows=lambda context: [Row(f"problem/{problem.key}", problem) for problem in context.problems],
    empty="No problems.",
    export=Export("problems", _KEYS, {"details": lambda it, _: _plain_lines(it.details)}),
    metrics=_metrics,
    needs_offers=True,  # A waiting job's problem names where it would fit.
    lists_problems=True,
)
