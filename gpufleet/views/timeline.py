"""The Timeline view: what was done and what happened, the newest first."""

from collections.abc import Mapping

from gpufleet.model import TimelineEvent
from gpufleet.views import figures, table
from gpufleet.views.cells import Cell, Tone, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, Export, Row, View, attribute

_TONES: Mapping[str, Tone] = {
    **dict.fromkeys(("node-failed", "job-failed", "job-oom", "interrupted"), "bad"),
    **dict.fromkeys(("spend", "warning", "gap"), "warning"),
    **dict.fromkeys(("node-recovered", "job-succeeded"), "good"),
}


def kind_of(event: TimelineEvent) -> Cell:
    return cell(event.kind, _TONES.get(event.kind, "accent" if event.actor else "muted"))


def when(event: TimelineEvent) -> Cell:
    return cell(f"{event.at.astimezone():%b %d %H:%M}", "muted")


def _passes(event: TimelineEvent, context: ViewContext) -> bool:
    fields = {"name": event.name, "kind": event.kind, "provider": event.provider, "actor": event.actor}
    owners = ("owner", event.owner), ("owner", event.actor)
    also = ("name", event.subject), ("namespace", event.namespace), ("message", event.message), *owners
    return context.passes(fields, [*also, ("node" if "/node/" in event.subject else "job", event.name)])


def _rows(context: ViewContext) -> list[Row]:
    """A gap passes every filter, since what it hides might have too."""
    events = context.snapshot.events or ()
    kept = [it for it in events if it.kind == "gap" or _passes(it, context)] if context.filtered else events
    return [Row(f"{it.at.timestamp()} {it.kind} {it.subject}", it) for it in kept]


_COLUMNS: list[Column[TimelineEvent]] = [
    Column("WHEN", lambda it, _: when(it), attribute("at"), largest_first=True),
    Column("EVENT", lambda it, _: kind_of(it), attribute("kind")),
    Column("NAME", lambda it, _: cell(it.name, "strong"), attribute("name"), least=14, keeps_end=True),
    table.text_column("BY", "actor", 1, least=8, tone="text", missing=figures.NOTHING),
    table.text_column("OWNER", "owner", 3, least=11),
    table.text_column("SOURCE", "provider", 2, least=10),
    Column("WHAT", lambda it, _: cell(it.message, "warning" if it.kind == "gap" else "text"), least=30),
]
VIEW = View(
    columns=_COLUMNS,
    rows=_rows,
    empty="Nothing has happened in this period.",
    provider_of=lambda event: None,  # An event does not go stale.
    export=Export("events", "at kind subject name provider actor message owner"),
)
