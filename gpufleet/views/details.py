"""Everything about one node, job, offer, problem or provider. Unlike in a table, no text is cut."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from gpufleet.model import (
    Condition,
    Details,
    Event,
    Job,
    Node,
    Offer,
    Problem,
    ProviderState,
    Target,
    TimelineEvent,
)
from gpufleet.text import counted, plain, plain_name
from gpufleet.units import brief_duration, dollars, hourly
from gpufleet.views import figures, glyphs, gpus, jobs, nodes, summary, timeline
from gpufleet.views.cells import Cell, cell, cut, fit, flow, joined, text_of, text_width, width_of, wrap
from gpufleet.views.charts import history_charts
from gpufleet.views.context import ViewContext
from gpufleet.views.layout import table_lines
from gpufleet.views.replicas import replicas_view
from gpufleet.views.table import Row, View

Facts = Iterator[tuple[str, Cell]]  # A fact with an empty value is left out.

_CAUSES = frozenset({"Reason", "Fault", "Held up by"})
_COST_SOURCES = {"billed": "as billed", "rate": "at your rate", "list": "list price", None: None}
FACT_COLUMN_WIDTH = 48
LONGEST_LABEL = 20
LONGEST_ANNOTATION = 600
SHORT_DETAIL_WIDTH = 21  # such reasons, one for each node, go side by side
MOST_ROWS = 64  # of a table within the details; the rest are one `enter` away in the full view

_CARDS = replace(gpus.VIEW, columns=[it for it in gpus.VIEW.columns if it.title not in ("NODE", "PROVIDER")])


def _clock(moment: datetime) -> Cell:
    return cell(f"  {moment.astimezone():%Y-%m-%d %H:%M}", "muted")


def _ago(moment: datetime | None, context: ViewContext) -> Cell:
    if moment is None:
        return ()
    return cell(f"{brief_duration((context.now - moment).total_seconds())} ago") + _clock(moment)


def _cost(per_hour: float | None, source: str | None = None) -> Cell:
    if per_hour is None:
        return figures.UNKNOWN
    rest = (cell(f"{dollars(per_hour * 24)}/day", "muted"), cell(source, "muted"))
    return joined((cell(f"{dollars(per_hour)}/h"), *rest), "  ")


def _status(word: str, raw: str | None) -> Cell:
    # Labelled, since the two can seem to disagree: kubectl calls a Job `Running` while its pods are queued.
    other = f"(reported as {raw})" if raw and raw.casefold() != word else None
    return joined((figures.status(word), cell(other, "muted")))


def _resources(cpus: float | None, memory_gib: float | None) -> Cell:
    memory = None if memory_gib is None else f"{memory_gib:,.0f} GiB"
    return joined((cell(None if cpus is None else counted(round(cpus, 1), "CPU")), cell(memory)), ", ")


def _card_counts(node: Node) -> Cell:
    if not node.cards:
        return figures.UNKNOWN if node.cards is None else cell("none")
    states = zip(figures.CARD_STATES.items(), figures.shown_counts(node), strict=True)
    counts = joined((cell(f"{count} {state}", mark.tone) for (state, mark), count in states if count), ", ")
    kinds = ", ".join(f"{part.counts.total} × {part.gpu_model or '?'}" for part in node.by_model)
    return cell(f"{kinds}  ") + counts


def _set_by(target: Target, context: ViewContext) -> Cell:
    if not target.lease_set_by:
        return ()
    is_shared = context.snapshot.has_team or target.carries_lease
    return cell(f"  set by {target.lease_set_by}" if is_shared else "  private", "muted")


def _timer(node: Node) -> Cell:
    if not (node.carries_lease and node.lease_expires_at):
        return ()
    return (
        cell(", on its own timer", "muted") if node.lease_timer else cell(", needs reap or watch", "warning")
    )


def _node_facts(node: Node, context: ViewContext) -> Facts:
    yield "Status", _status(node.status, node.raw_status)
    yield "Since", _ago(node.status_since, context)
    yield "GPUs", _card_counts(node)
    for kind in node.slices:
        yield "Slices", cell(f"{'?' if kind.used is None else kind.used} of {kind.total} {kind.name} used")
    yield "Load", figures.load(node.load, context, node.counts.used > 0)
    yield "Cost", _cost(node.cost_per_hour, _COST_SOURCES[node.cost_source])
    yield "Lease", nodes.lease_of(node, context) + _set_by(node, context) + _timer(node)
    yield "Owner", cell(node.owner)
    yield "Part of", cell(node.managed_by)
    tenure = "spot" if node.spot else "rented" if node.rented else "owned"
    yield "Provider", cell(node.provider) + cell(f"  {tenure}", "muted")
    yield "Region", cell(node.region)
    yield "Type", cell(node.instance_type)
    yield "Address", cell(node.address)
    yield "Room left", _resources(node.room.cpus, node.room.memory_gib) if node.room else ()
    yield "Created", _ago(node.created_at, context)
    yield "Id", cell(plain_name(node.id), "muted")
    yield "Also", cell(", ".join(map(plain_name, node.aliases)), "muted")
    yield "Reason", cell(node.reason)
    yield "Fault", cell(node.fault, "bad")


def _job_facts(job: Job, context: ViewContext) -> Facts:
    yield "Status", _status(job.status, job.raw_status)
    yield "Exit code", cell(None if job.exit_code is None else str(job.exit_code))
    model = jobs.model_of(job, context)
    yield "GPUs", figures.number(job.gpus) + cell(f" × {model}" if model else None)
    yield "Load", figures.load(context.snapshot.load_of(job), context) if job.gpus_held else ()
    cost = context.snapshot.cost_of(job)
    yield "Cost", () if cost == 0 else _cost(cost)
    yield "Lease", (lease := jobs.lease_of(job, context)) and lease + _set_by(job, context)
    yield "Owner", cell(job.owner)
    yield "Provider", cell(job.provider)
    yield "Namespace", cell(job.namespace)
    yield "Queue", cell(job.queue)
    yield "Kind", cell(job.kind)
    yield "Created", _ago(job.created_at, context)
    if job.starts_at and (start := jobs.starts_in(job, context)):
        yield "Starts", start + cell(" (estimate)", "muted") + _clock(job.starts_at)
    yield "Started", _ago(job.started_at, context)
    yield "Finished", _ago(job.finished_at, context)
    yield "Id", cell(plain_name(job.id), "muted")
    yield "Also", cell(", ".join(map(plain_name, job.aliases)), "muted")
    yield "Image", cell(job.image)
    yield "Reason", cell(job.reason)
    if job.hindrance and job.hindrance.message != job.reason:
        yield "Held up by", cell(job.hindrance.message, "warning")


def _offer_facts(offer: Offer, context: ViewContext) -> Facts:
    yield "GPUs", cell(f"{offer.gpus} × {offer.gpu_model or '?'}")
    yield "Price", _cost(offer.price_per_hour)
    yield "Per GPU", cell(hourly(offer.price_per_gpu_hour))
    yield "Stock", cell(offer.stock or {True: "in stock", False: "sold out", None: "?"}[offer.available])
    yield "Provider", cell(offer.provider)
    yield "Region", cell(offer.region)
    yield "Tier", cell(offer.tier)
    yield "Machine", _resources(offer.cpus, offer.memory_gib)
    yield "Source", cell(offer.source)
    yield "As of", _ago(offer.as_of, context)


def _provider_facts(provider: ProviderState, context: ViewContext) -> Facts:
    traits = (
        provider.type,
        provider.experimental and "experimental",
        provider.simulated and "simulated",
        provider.read_only and "read-only",
    )
    yield "Type", cell(", ".join(trait for trait in traits if trait))
    yield "Shown under", cell(provider.same_as)
    yield (
        "Adds nodes",
        cell(", ".join(dict.fromkeys(model for pool in provider.pools for model in pool.grows))),
    )
    own = [node for node in context.nodes if node.provider in (provider.name, provider.same_as)]
    held = f"{counted(len(own), 'node')}, {counted(sum(node.counts.total for node in own), 'GPU')}"
    yield "Has", cell(held) if provider.as_of and not provider.nodes_hidden else figures.UNKNOWN
    yield "Last read", _ago(provider.as_of, context) if provider.name in context.stale else ()
    if credit := provider.credit:
        lasts = None if credit.hours_left is None else f"  lasts {brief_duration(credit.hours_left * 3600)}"
        yield "Credit", cell(dollars(credit.balance)) + cell(lasts, "muted")
    for quota in provider.quotas:
        amount = figures.number(quota.used) + cell(" of ") + figures.number(quota.limit)
        yield "Quota", amount + cell(f" {quota.resource}  {quota.namespace}/{quota.name}", "muted")
    yield "Error", cell(provider.error, "bad" if provider.status == "error" else "warning")
    yield "Prices", cell(provider.offers_error, "warning")
    yield "Load", cell(provider.load_error, "warning")


def _indented(lead: Cell, lines: Sequence[Cell]) -> list[Cell]:
    blank = cell(" " * width_of(lead))
    return [(blank if position else lead) + line for position, line in enumerate(lines)]


def _section(title: str, lines: Sequence[Cell]) -> list[Cell]:
    return [cell(title, "accent"), *lines] if lines else []


def _spaced(sections: Iterable[Sequence[Cell]]) -> list[Cell]:
    return [line for section in sections if section for line in ((), *section)][1:]


def _fact_lines(labelled: Iterable[tuple[str, Cell]], width: int, columns: int | None = None) -> list[Cell]:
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


def _condition_lines(conditions: Sequence[Condition], context: ViewContext, width: int) -> list[Cell]:
    """The bad ones first."""
    type_width = min(width // 3, max((text_width(it.type) for it in conditions), default=0))
    lines: list[Cell] = []
    for it in sorted(conditions, key=lambda it: not it.warning):
        mark = cell(f" {glyphs.WARNING} ", "bad") if it.warning else cell("   ")
        state = fit(cell(it.type, "bad" if it.warning else "text"), type_width + 1) + fit(cell(it.status), 8)
        lead = fit(figures.age(it.since, context) if it.since else (), 4, "right") + mark + state
        said = wrap(it.message or it.reason, width - width_of(lead), "text" if it.warning else "muted")
        lines += _indented(lead, said or [()])
    return lines


def _label_lines(labels: Mapping[str, str], width: int) -> list[Cell]:
    pairs = (_shortened(plain(f"{name}={value}")) for name, value in sorted(labels.items()))
    return flow((line for pair in pairs for line in wrap(pair, width, "muted")), width, "   ")


def _shortened(text: str) -> str:
    """An annotation can hold a whole document, which the YAML shows."""
    return text if len(text) <= LONGEST_ANNOTATION else f"{text[:LONGEST_ANNOTATION]}…"


def _without_repeats(labelled: Facts, problems: Sequence[Problem]) -> Facts:
    """Without the causes that the problems above already give word for word."""
    said = " ".join(text for it in problems for text in (it.message, *it.details)).casefold()
    for label, value in labelled:
        if label not in _CAUSES or text_of(value).casefold() not in said:
            yield label, value


def target_details(
    target: Target, fetched: Details | str, context: ViewContext, width: int, height: int
) -> list[Cell]:
    """`fetched` is what the provider added, or why that is not here."""
    snapshot = context.snapshot
    if isinstance(target, Node):
        own = _node_facts(target, context)
        cards = [(target, card) for card in target.cards or ()]
        tables = [
            _table("Jobs", jobs.VIEW, [Row(job.id, job) for job in context.tenants(target)], context, width),
            _table("Cards", _CARDS, gpus.card_rows([target], ViewContext(snapshot)), context, width),
        ]
    else:
        own = _job_facts(target, context)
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
            _fact_lines(_without_repeats(own, problems), width),
            history_charts(context.histories(cards), context, width, 6 if height >= 32 else 3, since=since),
            *tables,
            _section("Conditions", _condition_lines(extra.conditions, context, width)),
            _section("Events", events + _event_lines(extra.events, context, width)),
            _section("More", _fact_lines(((fact.label, cell(fact.value)) for fact in extra.facts), width)),
            _section("Labels", _label_lines(target.labels, width)),
            _section("Annotations", _label_lines(extra.annotations, width)),
        ]
    )


def offer_details(offer: Offer, context: ViewContext, width: int) -> list[Cell]:
    return _fact_lines(_offer_facts(offer, context), width)


def problem_details(problem: Problem, width: int) -> list[Cell]:
    """For a problem whose subject is neither a node nor a job."""
    labelled = [("Provider", cell(problem.provider)), ("Owner", cell(problem.owner))]
    return _spaced([problem_lines(problem, width), _fact_lines(labelled, width)])


def provider_details(context: ViewContext, width: int) -> list[Cell]:
    def section(provider: ProviderState) -> list[Cell]:
        lines = _fact_lines(_provider_facts(provider, context), width - 2)
        return [summary.health(provider, context, credit=False), *_indented(cell("  "), lines)]

    snapshot, watcher = context.snapshot, context.snapshot.watcher
    team = [
        ("Run by", cell(f"{watcher.actor} on {watcher.host}" if watcher else None)),
        ("Last seen", _ago(watcher.last_seen, context) if watcher and not watcher.alive else ()),
        (
            "Store",
            cell(snapshot.store_error, "bad") or cell("the team's" if snapshot.has_team else "private"),
        ),
    ]
    watching = [summary.watcher(context), *_indented(cell("  "), _fact_lines(team, width - 2))]
    return _spaced([*map(section, snapshot.providers), watching])


def event_details(event: TimelineEvent, context: ViewContext, width: int) -> list[Cell]:
    """For a subject that is gone: how it was last seen, and all that happened to it."""
    own = [it for it in reversed(context.snapshot.events or ()) if it.subject == event.subject] or [event]
    facts = {label: value for it in own for label, value in it.facts.items()}
    place = {
        "Owner": event.owner,
        "Provider": event.provider,
        "Namespace": event.namespace,
        "Id": event.subject,
    }
    lines: list[Cell] = []
    for it in own[-MOST_ROWS:]:
        lead = joined((timeline.when(it), fit(timeline.kind_of(it), 15)), "  ")
        lines += _indented(
            lead, wrap(f"{it.actor}: {it.message}" if it.actor else it.message, width - width_of(lead))
        )
    known = [(label, cell(value and plain(value))) for label, value in (facts | place).items()]
    gone = wrap("It is not listed now. This is how it was last seen.", width, "muted")
    return _spaced([gone * bool(facts), _fact_lines(known, width), _section("Events", lines)])
