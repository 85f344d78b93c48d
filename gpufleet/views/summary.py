"""The fleet in a line or two: totals, and how each provider is doing."""

from gpufleet.model import ProviderState
from gpufleet.text import counted
from gpufleet.units import brief_duration, dollars
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Span, Tone, cell, joined
from gpufleet.views.context import ViewContext

LOW_CREDIT_HOURS = 24


def _figure(value: int, label: str, tone: Tone) -> Cell:
    return (Span(f"{value:,}", tone), Span(f" {label}", "muted"))


def _nodes_unknown(context: ViewContext) -> bool:
    providers = context.snapshot.providers
    unread = any(it.status in ("loading", "error") or it.nodes_hidden for it in providers)
    return unread and not context.snapshot.nodes


def card_totals(context: ViewContext) -> list[Cell]:
    if _nodes_unknown(context):
        return [(Span("?", "strong"), Span(" GPUs", "muted"))]
    totals = context.totals
    down = totals.gpus_unavailable - totals.gpus_reserved
    uncounted = counted(totals.nodes_uncounted, "node") + " uncounted"
    return [
        _figure(totals.gpus, "GPU" if totals.gpus == 1 else "GPUs", "strong"),
        _figure(totals.gpus_used, "used", "busy"),
        _figure(totals.gpus_free, "free", "good")
        if totals.gpus_free or not totals.gpus_unknown
        else (Span("?", "warning"), Span(" free", "muted")),
        _figure(totals.gpus_reserved, "reserved", "warning") if totals.gpus_reserved else (),
        _figure(down, "down", "bad") if down else (),
        _figure(totals.gpus_unknown, "unknown", "warning") if totals.gpus_unknown else (),
        cell(uncounted, "warning") if totals.nodes_uncounted else (),
    ]


def known_cost(context: ViewContext) -> float | None:
    """Per hour. None, not zero, where there are GPUs and none has a price."""
    totals = context.totals
    unpriced = totals.gpus_unpriced or totals.nodes_uncounted or _nodes_unknown(context)
    return None if unpriced and not totals.cost_per_hour else totals.cost_per_hour


def unknown_cost(context: ViewContext) -> Cell:
    return cell("no prices" if context.totals.gpus_unpriced else "cost unknown", "muted")


def cost_totals(context: ViewContext) -> list[Cell]:
    unpriced, wasted = context.totals.gpus_unpriced, context.wasted_per_hour
    if (known := known_cost(context)) is None:
        cost = unknown_cost(context)
    else:
        more = f" +{unpriced:,} unpriced" if unpriced else ""
        cost = (Span(dollars(known), "strong"), Span(f"/h{more}", "muted"))
    return [
        cost,
        (Span(f"{dollars(wasted)}/h", "warning"), Span(" wasted", "muted")) if wasted else (),
    ]


def _credit(provider: ProviderState) -> Cell:
    if provider.credit is None:
        return ()
    hours = provider.credit.hours_left
    if hours is not None and hours < LOW_CREDIT_HOURS:
        return cell(f"{dollars(provider.credit.balance)} ({brief_duration(hours * 3600)} left)", "warning")
    return cell(f"{dollars(provider.credit.balance)} credit", "muted")


def health(provider: ProviderState, context: ViewContext, *, credit: bool = True) -> Cell:
    name = provider.name
    match provider.status:
        case "ok":
            state = cell(glyphs.FULL, "good") + cell(
                f" {name}{' (read-only)' * (provider.read_only and credit)}", "muted"
            )
        case "loading":
            state = cell(f"{glyphs.HOLLOW} {name} loading", "muted")
        case "partial":
            state = cell(f"{glyphs.HALF} {name} partial", "warning")
        case "stale":
            seconds = context.seconds_since(provider.as_of)
            old = "stale" if seconds is None else f"{brief_duration(seconds)} old"
            state = cell(f"{glyphs.HALF} {name} {old}", "warning")
        case "error":
            state = cell(f"{glyphs.FAILED} {name} failed", "bad")
    return joined((state, _credit(provider) if credit else ()))


def is_simulated(context: ViewContext) -> bool:
    return any(provider.simulated for provider in context.snapshot.providers)


def watcher(context: ViewContext) -> Cell:
    """One that has stopped is a warning, and so is having none in a team."""
    snapshot = context.snapshot
    if snapshot.watcher and snapshot.watcher.alive:
        return cell(glyphs.FULL, "good") + cell(" watcher", "muted")
    return cell(
        f"{glyphs.HOLLOW} no watcher", "warning" if snapshot.has_team or snapshot.watcher else "faint"
    )
