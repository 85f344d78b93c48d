"""The fleet's figures in Prometheus's text format, for a textfile collector. Unknown figures are left out."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from gpufleet.cli.records import tidy
from gpufleet.fleet.problems import KINDS
from gpufleet.model import CardState, JobStatus, Node, Snapshot, Totals
from gpufleet.tasks.fit import largest_fit
from gpufleet.views.grouping import Group

_Labels = Mapping[str, str | None]


class _Gauge(NamedTuple):
    name: str
    summary: str
    samples: Iterable[tuple[_Labels, float | None]]

    def lines(self) -> list[str]:
        name = f"gpufleet_{self.name}"
        values = ((labels, tidy(value)) for labels, value in self.samples)
        known = [f"{name}{_braces(labels)} {value:.12g}" for labels, value in values if value is not None]
        return [f"# HELP {name} {self.summary}", f"# TYPE {name} gauge", *known] if known else []


def as_prometheus(snapshot: Snapshot, views: Collection[str], groups: Sequence[Group]) -> str:
    """As in JSON, the providers and the totals are always there, and each view adds its own."""
    of_views = {"jobs": _jobs, "prices": _prices, "problems": _problems}
    parts = [_providers, _hardware, *(part for view, part in of_views.items() if view in views)]
    gauges = [*(gauge for part in parts for gauge in part(snapshot)), *_groups(groups)]
    return "\n".join(line for gauge in gauges for line in gauge.lines())


def _providers(snapshot: Snapshot) -> Iterator[_Gauge]:
    taken_at = int(snapshot.taken_at.timestamp())
    yield _Gauge("taken_at_timestamp_seconds", "When these figures were taken.", [({}, taken_at)])
    up = [({"provider": one.name, "type": one.type}, int(one.status == "ok")) for one in snapshot.providers]
    yield _Gauge("provider_up", "1 if the provider was read in full.", up)


def _hardware(snapshot: Snapshot) -> Iterator[_Gauge]:
    kinds: dict[tuple[str, str | None], list[Node]] = {}
    for node in snapshot.nodes:
        kinds.setdefault((node.provider, node.gpu_model), []).append(node)
    cards: list[tuple[_Labels, float]] = []
    unpriced, uncounted, costs = [], [], []
    for (provider, model), nodes in kinds.items():
        labels, totals = {"provider": provider, "model": model}, Totals.of(nodes)
        uncounted.append((labels, totals.nodes_uncounted))
        if totals.nodes_uncounted < len(nodes):
            cards += [(labels | {"state": it}, getattr(totals, f"gpus_{it}")) for it in get_args(CardState)]
            unpriced.append((labels, totals.gpus_unpriced))
        if any(node.cost_per_hour is not None for node in nodes):
            costs.append((labels, totals.cost_per_hour))
    yield _Gauge("gpus", "Physical cards by state.", cards)
    yield _Gauge("gpus_unpriced", "Cards with no known price.", unpriced)
    yield _Gauge("nodes_uncounted", "Nodes whose cards cannot be counted.", uncounted)
    yield _Gauge("cost_dollars_per_hour", "The known cost of the nodes.", costs)
    fits = [({"model": model}, gpus) for model, gpus in _known_fits(snapshot.nodes).items()]
    yield _Gauge("largest_fit_gpus", "The most cards that one job could have on one owned node now.", fits)


def _known_fits(nodes: Sequence[Node]) -> dict[str | None, int]:
    """Without the models of which more might fit, on cards whose holders cannot be read."""
    fits = largest_fit(nodes)
    unread = (node for node in nodes if node.counts.unknown and not node.rented)
    in_doubt = {it.gpu_model for it in unread if it.counts.free + it.counts.unknown > fits[it.gpu_model]}
    return {model: gpus for model, gpus in fits.items() if model not in in_doubt}


def _jobs(snapshot: Snapshot) -> Iterator[_Gauge]:
    counts = Counter((job.provider, job.status) for job in snapshot.jobs)
    listed = [provider.name for provider in snapshot.providers if provider.as_of]
    jobs = [
        ({"provider": name, "status": it}, counts[name, it]) for name in listed for it in get_args(JobStatus)
    ]
    yield _Gauge("jobs", "Jobs by status.", jobs)


def _prices(snapshot: Snapshot) -> Iterator[_Gauge]:
    prices: dict[tuple[str, str | None, str], list[float]] = {}
    for offer in snapshot.offers:
        if offer.source == "live" and offer.available is not False and offer.price_per_gpu_hour is not None:
            prices.setdefault((offer.provider, offer.gpu_model, offer.tier), []).append(
                offer.price_per_gpu_hour
            )
    keys = ("provider", "model", "tier")
    cheapest = [(dict(zip(keys, kind, strict=True)), min(asked)) for kind, asked in prices.items()]
    yield _Gauge("offer_dollars_per_gpu_hour", "The lowest live price that is not sold out.", cheapest)


def _problems(snapshot: Snapshot) -> Iterator[_Gauge]:
    counts = Counter(problem.kind for problem in snapshot.problems if problem.snoozed_until is None)
    problems = [({"kind": kind}, counts[kind]) for kind in KINDS]
    yield _Gauge("problems", "Problems that are not snoozed.", problems)
    wasted = snapshot.wasted_per_hour
    yield _Gauge("wasted_dollars_per_hour", "What the problems waste, each dollar once.", [({}, wasted)])


def _groups(groups: Sequence[Group]) -> Iterator[_Gauge]:
    for name, summary, field in (
        ("group_gpus", "Cards by group.", "gpus"),
        ("group_load_percent", "Mean measured load by group.", "load"),
        ("group_cost_dollars_per_hour", "Known cost by group.", "cost_per_hour"),
    ):
        yield _Gauge(name, summary, [({one.key: one.name}, getattr(one, field)) for one in groups])


def _braces(labels: _Labels) -> str:
    """The values come from records, so they have no line breaks."""
    escaped = {key: (value or "").replace("\\", "\\\\").replace('"', '\\"') for key, value in labels.items()}
    return "{" + ",".join(f'{key}="{value}"' for key, value in escaped.items()) + "}" if labels else ""
