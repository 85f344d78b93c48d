"""The keys of `--format json` and `csv`. They may be added to, and never changed."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Generic, NamedTuple, TypeVar

from gpufleet.model import Gpu, Job, Node, Offer, Problem, ProviderState, Snapshot, Totals
from gpufleet.text import plain
from gpufleet.views.grouping import Group

SCHEMA = 1
RecordT = TypeVar("RecordT")


class Layout(NamedTuple, Generic[RecordT]):
    """Each key is the record's attribute of that name, unless `derived` says how to get it."""

    list_name: str
    keys: tuple[str, ...]
    derived: Mapping[str, Callable[[RecordT, Snapshot], Any]]

    def rows(self, records: Iterable[RecordT], snapshot: Snapshot) -> list[dict[str, Any]]:
        derived = self.derived
        return [
            {
                key: tidy(derived[key](record, snapshot) if key in derived else getattr(record, key))
                for key in self.keys
            }
            for record in records
        ]


def tidy(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4) if value - value == 0 else None  # JSON has no NaN or infinity.
    if isinstance(value, datetime):
        return value.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return value


def _keys(names: str) -> tuple[str, ...]:
    return tuple(names.split())


def _count(state: str) -> Callable[[Node, Snapshot], int | None]:
    return lambda node, _: None if node.cards is None else getattr(node.counts, state)


def _of_card(key: str) -> Callable[[tuple[Node, Gpu], Snapshot], Any]:
    return lambda pair, _: getattr(pair[1], key)


def _asked_for(job: Job, snapshot: Snapshot) -> float | None:
    return int(job.gpus) if isinstance(job.gpus, float) and job.gpus.is_integer() else job.gpus


def _replicas(job: Job, snapshot: Snapshot) -> list[dict[str, Any]]:
    keys = _keys("name node hostname rank status exit_code")
    return [{key: getattr(replica, key) for key in keys} for replica in job.replicas]


def _quotas(provider: ProviderState, snapshot: Snapshot) -> list[dict[str, Any]]:
    return [
        {key: tidy(getattr(one, key)) for key in _keys("namespace name resource limit used")}
        for one in provider.quotas
    ]


def _credit(key: str) -> Callable[[ProviderState, Snapshot], Any]:
    return lambda provider, _: getattr(provider.credit, key) if provider.credit else None


PROVIDERS: Layout[ProviderState] = Layout(
    "providers",
    _keys("name type status error as_of simulated offers_error load_error balance hours_of_credit quotas"),
    {"balance": _credit("balance"), "hours_of_credit": _credit("hours_left"), "quotas": _quotas},
)
NODES: Layout[Node] = Layout(
    "nodes",
    _keys(
        "id provider name status raw_status reason gpu_model gpus gpus_used gpus_free gpus_unavailable "
        "gpus_unknown slices load cost_per_hour cost_source region address created_at lease_expires_at "
        "rented instance_type launch_id down_on_success"
    ),
    {
        "reason": lambda node, _: node.reason or node.fault,
        "gpus": _count("total"),
        **{f"gpus_{state}": _count(state) for state in ("used", "free", "unavailable", "unknown")},
        "slices": lambda node, _: [
            {"name": one.name, "total": one.total, "used": one.used} for one in node.slices
        ],
    },
)
_CARD_KEYS = _keys("state jobs load memory_gib memory_used_gib temperature_c power_w fault")
GPUS: Layout[tuple[Node, Gpu]] = Layout(
    "gpus",
    ("node", "index", "model", *_CARD_KEYS),
    {
        "node": lambda pair, _: pair[0].id,
        "model": lambda pair, _: pair[0].model_of(pair[1]),
        **{key: _of_card(key) for key in ("index", *_CARD_KEYS)},
    },
)
JOBS: Layout[Job] = Layout(
    "jobs",
    _keys(
        "id provider namespace name kind status raw_status reason owner gpus cost_per_hour created_at "
        "replicas load exit_code lease_expires_at launch_id"
    ),
    {
        "gpus": _asked_for,
        "cost_per_hour": lambda job, snapshot: snapshot.cost_of(job),
        "load": lambda job, snapshot: snapshot.load_of(job),
        "replicas": _replicas,
    },
)
OFFERS: Layout[Offer] = Layout(
    "offers",
    _keys(
        "provider gpu_model gpus region tier price_per_hour price_per_gpu_hour available source as_of "
        "gpu_memory_gib stock"
    ),
    {},
)
PROBLEMS: Layout[Problem] = Layout(
    "problems",
    _keys("kind subject message cost_per_hour name provider owner cost_so_far since snoozed_until details"),
    {"details": lambda problem, _: [plain(line) for line in problem.details]},
)
GROUPS: Layout[Group] = Layout(
    "groups", _keys("key name gpus gpus_used gpus_queued gpus_unpriced jobs load cost_per_hour"), {}
)
BY_VIEW: Mapping[str, Layout[Any]] = {
    "nodes": NODES,
    "gpus": GPUS,
    "jobs": JOBS,
    "prices": OFFERS,
    "problems": PROBLEMS,
}


def envelope(snapshot: Snapshot) -> dict[str, Any]:
    """The first four keys, with the totals of exactly the snapshot's nodes."""
    totals = Totals.of(snapshot.nodes)
    return {
        "schema": SCHEMA,
        "taken_at": tidy(snapshot.taken_at),
        "providers": PROVIDERS.rows(snapshot.providers, snapshot),
        "totals": {key: tidy(getattr(totals, key)) for key in totals.__struct_fields__},
    }
