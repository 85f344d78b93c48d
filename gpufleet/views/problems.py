"""The Problems view: what wastes money or keeps work waiting, costliest first."""

from dataclasses import replace

from gpufleet.fleet.problems import KINDS
from gpufleet.model import Problem
from gpufleet.units import brief_duration, dollars
from gpufleet.views import figures, glyphs
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Row, View, name_column, natural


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
        return cell(f"snoozed {left} · {problem.message}", "muted")
    return stale + message


_COLUMNS: list[Column[Problem]] = [
    Column("KIND", _kind, lambda problem, _: problem.kind),
    name_column("NAME", lambda it: it.name, lambda it: natural(it.name)),
    Column(
        "OWNER", lambda problem, _: cell(problem.owner) or figures.NOTHING, lambda it, _: it.owner, 3, least=8
    ),
    Column("PROVIDER", lambda it, _: cell(it.provider, "muted"), lambda it, _: it.provider, 5, least=10),
    Column(
        "PER DAY",
        lambda problem, _: _amount(problem, problem.cost_per_hour, hours=24),
        lambda problem, _: problem.cost_per_hour,
        priority=1,
        align="right",
        largest_first=True,
    ),
    Column(
        "LOST",
        lambda problem, _: _amount(problem, problem.cost_so_far),
        lambda problem, _: problem.cost_so_far,
        priority=2,
        align="right",
        largest_first=True,
    ),
    Column(
        "FOR",
        lambda problem, context: figures.age(problem.since, context) if problem.since else (),
        lambda problem, context: context.seconds_since(problem.since),
        priority=4,
        align="right",
        largest_first=True,
    ),
    Column("PROBLEM", _message, least=30),
]

PROBLEMS = View(
    name="problems",
    title="Problems",
    columns=_COLUMNS,
    rows=lambda context: [Row(f"problem/{problem.key}", problem) for problem in context.problems],
    empty="No problems.",
    provider_of=lambda problem: problem.provider,
)


def _headlines(context: ViewContext) -> list[Row]:
    """The costliest first. A waiting job and an ending lease cost nothing yet, but one of each comes next."""
    rows = [row for row in PROBLEMS.rows(context) if not row.record.snoozed_until]
    firsts = {row.record.kind: row.id for row in reversed(rows)}
    urgent = {row_id for kind, row_id in firsts.items() if KINDS[kind].headline}
    return rows[:1] + sorted(rows[1:], key=lambda row: row.id not in urgent)


HEADLINE_PROBLEMS = replace(
    PROBLEMS, name="overview", rows=_headlines, columns=[*_COLUMNS[:-1], replace(_COLUMNS[-1], least=44)]
)
