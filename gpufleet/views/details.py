"""Everything about one row, laid out for a width. Unlike in a table, no text is cut."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from gpufleet.model import Details, Event, Node, Offer, Problem, ProviderState, Target
from gpufleet.text import plain
from gpufleet.units import dollars
from gpufleet.views import facts, figures, glyphs, gpus, jobs, summary
from gpufleet.views.cells import Cell, cell, cut, fit, flow, text_of, text_width, width_of, wrap
from gpufleet.views.charts import history_charts
from gpufleet.views.context import ViewContext
from gpufleet.views.layout import table_lines
from gpufleet.views.replicas import replicas_view
from gpufleet.views.table import Row, View

FACT_COLUMN_WIDTH = 48
LONGEST_LABEL = 20
SHORT_DETAIL_WIDTH = 21  # such reasons, one for each node, go side by side
MOST_ROWS = 64  # of a table within the details; the rest are one `enter` away in the full view

_CARDS = replace(gpus.VIEW, columns=[it for it in gpus.VIEW.columns if it.title not in ("NODE", "PROVIDER")])


def _indented(lead: Cell, lines: Sequence[Cell]) -> list[Cell]:
    blank = cell(" " * width_of(lead))
    return [(blank if position else lead) + line for position, line in enumerate(lines)]


def _section(title: str, lines: Sequence[Cell]) -> list[Cell]:
    return [cell(title, "accent"), *lines] if lines else []


def _spaced(sections: Iterable[Sequence[Cell]]) -> list[Cell]:
    return [line for section in sections if section for line in ((), *section)][1:]


def fact_lines(labelled: Iterable[tuple[str, Cell]], width: int, columns: int | None = None) -> list[Cell]:
    """Short facts in columns, then each long one wrapped over the whole width."""
    known = [(label, value) for label, value in labelled if value]
    label_width = min(LONGEST_LABEL, max((text_width(label) for label, _ in known), default=0)) + 2
    count = columns or max(1, width // FACT_COLUMN_WIDTH, 2 if width >= 72 else 1)
    column = width // count
    short: list[Cell] = []
    long: list[Cell] = []
    for label, value in known:
        lead = fit(cut(cell(label, "muted"), label_width - 1), label_width)
        if label_width + width_of(value) < column:
            short.append(fit(lead + value, column))
        elif label_width + width_of(value) <= width:
            long.append(lead + value)
        else:
            long += _indented(lead, wrap(text_of(value), width - label_width, value[0].tone))
    depth = -(-len(short) // count)
    return [sum(short[row::depth], ()) for row in range(depth)] + long


def _waste(problem: Problem) -> list[str]:
    rate, lost = problem.cost_per_hour, problem.cost_so_far
    so_far = f"; {dollars(lost)} lost so far" if lost else ""
    return [f"{dollars(rate)} an hour, {dollars(rate * 24)} a day{so_far}."] if rate else []


def problem_lines(problem: Problem, width: int) -> list[Cell]:
    """Its sentence, then the reasons and ways out."""
    tone = figures.problem_tone(problem)
    lines = _indented(cell(f"{glyphs.WARNING} ", tone), wrap(problem.message, width - 2, tone))
    bullet = cell(f"  {glyphs.DOT} ", "muted")
    details = map(plain, (*problem.details, *_waste(problem)))
    for short, run in groupby(details, key=lambda detail: text_width(detail) <= SHORT_DETAIL_WIDTH):
        if short:
            lines += flow((bullet + fit(cell(detail), SHORT_DETAIL_WIDTH) for detail in run), width, "")
        else:
            lines += [line for detail in run for line in _indented(bullet, wrap(detail, width - 4))]
    return lines


def _table(title: str, view: View[Any], rows: Sequence[Row], context: ViewContext, width: int) -> list[Cell]:
    more = [cell(f"+{len(rows) - MOST_ROWS} more", "muted")] if len(rows) > MOST_ROWS else []
    return _section(title, table_lines(view, context, rows[:MOST_ROWS], width) + more) if rows else []


def _event_lines(events: Sequence[Event], context: ViewContext, width: int) -> list[Cell]:
    reason_width = min(LONGEST_LABEL, max((text_width(event.reason) for event in events), default=0))
    lines: list[Cell] = []
    for event in events:
        mark = cell(f" {glyphs.WARNING} ", "warning") if event.warning else cell("   ")
        reason = fit(cell(event.reason, "warning" if event.warning else "text"), reason_width)
        lead = fit(figures.age(event.at, context), 4, "right") + mark + reason + cell("  ")
        about = f"{event.subject}: " if event.subject else ""
        times = f" (×{event.count})" if event.count > 1 else ""
        lines += _indented(lead, wrap(about + event.message + times, width - width_of(lead)) or [()])
    return lines


def _label_lines(labels: Mapping[str, str], width: int) -> list[Cell]:
    pairs = (plain(f"{name}={value}") for name, value in sorted(labels.items()))
    return flow((line for pair in pairs for line in wrap(pair, width, "muted")), width, "   ")


def _without_repeats(labelled: facts.Facts, problems: Sequence[Problem]) -> facts.Facts:
    """Without the causes that the problems above already give word for word."""
    said = " ".join(text for it in problems for text in (it.message, *it.details)).casefold()
    for label, value in labelled:
        if label not in facts.CAUSES or text_of(value).casefold() not in said:
            yield label, value


def target_details(
    target: Target, fetched: Details | str, context: ViewContext, width: int, height: int
) -> list[Cell]:
    """`fetched` is what the provider added, or why that is not here."""
    snapshot = context.snapshot
    if isinstance(target, Node):
        own = facts.node_facts(target, context)
        cards = [(target, card) for card in target.cards or ()]
        tables = [
            _table("Jobs", jobs.VIEW, [Row(job.id, job) for job in context.tenants(target)], context, width),
            _table("Cards", _CARDS, gpus.card_rows([target], ViewContext(snapshot)), context, width),
        ]
    else:
        own = facts.job_facts(target, context)
        cards, ranks = snapshot.cards_of(target), replicas_view(target)
        tables = [_table("Replicas", ranks, ranks.rows(context), context, width)]
    subjects, stale = context.concerns(target), figures.alert(context, target.provider)
    problems = [problem for problem in snapshot.problems if problem.subject in subjects]
    since = None if isinstance(target, Node) else target.started_at  # Before that, its cards were others'.
    extra = fetched if isinstance(fetched, Details) else Details()
    events = wrap(fetched, width, "muted") if isinstance(fetched, str) else []
    return _spaced(
        [
            [stale] if stale else [],
            *(problem_lines(problem, width) for problem in problems),
            fact_lines(_without_repeats(own, problems), width),
            history_charts(context.histories(cards), context, width, 6 if height >= 32 else 3, since=since),
            *tables,
            _section("Events", events + _event_lines(extra.events, context, width)),
            _section("More", fact_lines(((fact.label, cell(fact.value)) for fact in extra.facts), width)),
            _section("Labels", _label_lines(target.labels, width)),
        ]
    )


def offer_details(offer: Offer, context: ViewContext, width: int) -> list[Cell]:
    return fact_lines(facts.offer_facts(offer, context), width)


def problem_details(problem: Problem, width: int) -> list[Cell]:
    """For a problem whose subject is neither a node nor a job."""
    labelled = [("Provider", cell(problem.provider)), ("Owner", cell(problem.owner))]
    return _spaced([problem_lines(problem, width), fact_lines(labelled, width)])


def provider_details(context: ViewContext, width: int) -> list[Cell]:
    def section(provider: ProviderState) -> list[Cell]:
        lines = fact_lines(facts.provider_facts(provider, context), width - 2)
        return [summary.health(provider, context, credit=False), *_indented(cell("  "), lines)]

    return _spaced(map(section, context.snapshot.providers))
