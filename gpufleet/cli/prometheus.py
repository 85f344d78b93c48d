"""The fleet's figures in Prometheus's text format, for a textfile collector. Unknown figures are left out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from gpufleet.model import CardState, Node, ProblemKind, Snapshot, Totals
from gpufleet.tasks.fit import largest_fit
from gpufleet.views.grouping import Group

_Samples = Iterable[tuple[Mapping[str, str | None], float | None]]


def as_prometheus(snapshot: Snapshot, groups: Sequence[Group]) -> str:
    lines = []
    for name, summary, samples in (*_fleet(snapshot), *_problems(snapshot), *_groups(groups)):
        if known := [
            f"gpufleet_{name}{_labels(by)} {value:.12g}" for by, value in samples if value is not None
        ]:
            lines += [f"# HELP gpufleet_{name} {summary}", f"# TYPE gpufleet_{name} gauge", *known]
    return "\n".join(lines)


def _fleet(snapshot: Snapshot) -> Iterator[tuple[str, str, _Samples]]:
    by_model: dict[tuple[str, str | None], list[Node]] = {}
    for node in snapshot.nodes:
        by_model.setdefault((node.provider, node.gpu_model), []).append(node)
    kinds = [({"provider": provider, "model": model}, nodes) for (provider, model), nodes in by_model.items()]
    totals = [(by, Totals.of(nodes)) for by, nodes in kinds]
    yield "taken_at_seconds", "When these figures were taken.", [({}, int(snapshot.taken_at.timestamp()))]
    yield (
        "provider_up",
        "1 if the provider was read in full.",
        [({"provider": one.name, "type": one.type}, int(one.status == "ok")) for one in snapshot.providers],
    )
    yield (
        "gpus",
        "Physical cards by state.",
        [
            ({**by, "state": state}, getattr(sums, f"gpus_{state}"))
            for by, sums in totals
            for state in get_args(CardState)
        ],
    )
    yield "gpus_unpriced", "Cards with no known price.", [(by, sums.gpus_unpriced) for by, sums in totals]
    yield (
        "nodes_uncounted",
        "Nodes whose cards cannot be counted.",
        [(by, sums.nodes_uncounted) for by, sums in totals],
    )
    yield (
        "cost_dollars_per_hour",
        "The known cost of the nodes.",
        [
            (by, Totals.of(nodes).cost_per_hour)
            for by, nodes in kinds
            if any(n.cost_per_hour is not None for n in nodes)
        ],
    )
    yield (
        "largest_fit_gpus",
        "The most cards that one job could have on one owned node now.",
        [({"model": model}, gpus) for model, gpus in largest_fit(snapshot.nodes).items()],
    )


def _problems(snapshot: Snapshot) -> Iterator[tuple[str, str, _Samples]]:
    kinds = [problem.kind for problem in snapshot.problems if problem.snoozed_until is None]
    yield (
        "problems",
        "Problems that are not snoozed.",
        [({"kind": kind}, kinds.count(kind)) for kind in get_args(ProblemKind)],
    )
    yield (
        "wasted_dollars_per_hour",
        "What the problems waste, each dollar once.",
        [({}, snapshot.wasted_per_hour)],
    )


def _groups(groups: Sequence[Group]) -> Iterator[tuple[str, str, _Samples]]:
    for name, field in (
        ("gpus", "gpus"),
        ("load_percent", "load"),
        ("cost_dollars_per_hour", "cost_per_hour"),
    ):
        yield (
            f"group_{name}",
            "From --group-by.",
            [({one.key: one.name}, getattr(one, field)) for one in groups],
        )


def _labels(labels: Mapping[str, str | None]) -> str:
    escaped = {key: (value or "").replace("\\", "\\\\").replace('"', '\\"') for key, value in labels.items()}
    return "{" + ",".join(f'{key}="{value}"' for key, value in escaped.items()) + "}" if labels else ""
