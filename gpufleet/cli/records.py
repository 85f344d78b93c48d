"""What scripts get: the data of JSON and CSV, and Prometheus's metrics. Each view adds its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any, get_args

from gpufleet.model import CardState, Node, ProviderState, Snapshot, Totals, UsageReport
from gpufleet.tasks.fit import largest_fit
from gpufleet.text import plain_name
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Export, Gauge, View

SCHEMA = 1
_UNTIDY = (float, datetime)

_QUOTAS: Export[Any] = Export("quotas", "namespace name resource limit used")
PROVIDERS: Export[ProviderState] = Export(
    "providers",
    "name type status error as_of simulated offers_error load_error balance hours_of_credit quotas read_only",
    {
        "balance": lambda it, _: it.credit.balance if it.credit else None,
        "hours_of_credit": lambda it, _: it.credit.hours_left if it.credit else None,
        "quotas": lambda it, context: exported(_QUOTAS, it.quotas, context),
    },
)


def exported(export: Export[Any], records: Iterable[Any], context: ViewContext) -> list[dict[str, Any]]:
    keys, derived, records = export.keys.split(), export.derived, list(records)
    # By column, since the loops then run in C.
    columns = (
        map(derived[key], records, repeat(context)) if key in derived else map(attrgetter(key), records)
        for key in keys
    )
    tidied = ([tidy(it) if isinstance(it, _UNTIDY) else it for it in column] for column in columns)
    return [dict(zip(keys, values, strict=True)) for values in zip(*tidied, strict=True)]


def tidy(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4) if value - value == 0 else None  # JSON has no NaN or infinity.
    if isinstance(value, datetime):
        return _timestamp(value)
    return value


@lru_cache(maxsize=4096)
def _timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def envelope(context: ViewContext) -> dict[str, Any]:
    """The first four keys, with the totals of the nodes that pass the filter."""
    totals = context.totals
    return {
        "schema": SCHEMA,
        "taken_at": tidy(context.now),
        "providers": exported(PROVIDERS, context.snapshot.providers, context),
        "totals": {key: tidy(getattr(totals, key)) for key in totals.__struct_fields__},
    }


def period(report: UsageReport) -> dict[str, Any]:
    return {key: tidy(getattr(report, key)) for key in ("since", "until", "coverage")}


_Labels = Mapping[str, str | None]


def as_prometheus(context: ViewContext, views: Iterable[View[Any]]) -> str:
    """As in JSON, the providers and the totals are always there, and each view adds its own."""
    gauges = [*_providers(context.snapshot), *_hardware(context.nodes)]
    gauges += [gauge for view in views for gauge in view.metrics(context)]
    return "\n".join(line for gauge in gauges for line in _lines(gauge))


def _lines(gauge: Gauge) -> list[str]:
    name = f"gpufleet_{gauge.name}"
    values = ((labels, tidy(value)) for labels, value in gauge.samples)
    known = [f"{name}{_braces(labels)} {value:.12g}" for labels, value in values if value is not None]
    return [f"# HELP {name} {gauge.summary}", f"# TYPE {name} gauge", *known] if known else []


def _providers(snapshot: Snapshot) -> Iterator[Gauge]:
    taken_at = int(snapshot.taken_at.timestamp())
    yield Gauge("taken_at_timestamp_seconds", "When these figures were taken.", [({}, taken_at)])
    up = [({"provider": one.name, "type": one.type}, int(one.status == "ok")) for one in snapshot.providers]
    yield Gauge("provider_up", "1 if the provider was read in full.", up)
    alive = int(snapshot.watcher is not None and snapshot.watcher.alive)
    yield Gauge("watcher_up", "1 if a `gpufleet watch` is at work.", [({}, alive)])


def _hardware(fleet: Sequence[Node]) -> Iterator[Gauge]:
    kinds: dict[tuple[str, str | None], list[Node]] = {}
    for node in (part for whole in fleet for part in whole.by_model):
        kinds.setdefault((node.provider, node.gpu_model), []).append(node)
    cards: list[tuple[_Labels, float]] = []
    reserved, unpriced, uncounted, costs = [], [], [], []
    for (provider, model), nodes in kinds.items():
        labels, totals = {"provider": provider, "model": model}, Totals.of(nodes)
        uncounted.append((labels, totals.nodes_uncounted))
        if totals.nodes_uncounted < len(nodes):
            cards += [(labels | {"state": it}, getattr(totals, f"gpus_{it}")) for it in get_args(CardState)]
            reserved.append((labels, totals.gpus_reserved))
            unpriced.append((labels, totals.gpus_unpriced))
        if any(node.cost_per_hour is not None for node in nodes):
            costs.append((labels, totals.cost_per_hour))
    yield Gauge("gpus", "Physical cards by state.", cards)
    yield Gauge("gpus_reserved", "The unavailable cards that are healthy.", reserved)
    yield Gauge("gpus_unpriced", "Cards with no known price.", unpriced)
    yield Gauge("nodes_uncounted", "Nodes whose cards cannot be counted.", uncounted)
    yield Gauge("cost_dollars_per_hour", "The known cost of the nodes.", costs)
    fits = [({"model": model}, gpus) for model, gpus in _known_fits(fleet).items()]
    yield Gauge("largest_fit_gpus", "The most cards that one job could have on one owned node now.", fits)


def _known_fits(nodes: Sequence[Node]) -> dict[str | None, int]:
    """Without the models of which more might fit, on cards whose holders cannot be read."""
    fits = largest_fit(nodes)
    unread = (it for node in nodes for it in node.by_model if it.counts.unknown and it.takes_jobs)
    in_doubt = {it.gpu_model for it in unread if it.counts.free + it.counts.unknown > fits[it.gpu_model]}
    return {model: gpus for model, gpus in fits.items() if model not in in_doubt}


def _braces(labels: _Labels) -> str:
    values = {key: plain_name(value or "") for key, value in labels.items()}
    escaped = {key: value.replace("\\", "\\\\").replace('"', '\\"') for key, value in values.items()}
    return "{" + ",".join(f'{key}="{value}"' for key, value in escaped.items()) + "}" if labels else ""
