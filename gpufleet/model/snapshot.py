"""The whole fleet at one moment: the only thing that views read."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Literal

import msgspec

from gpufleet.model.hardware import CardCounts, Gpu, Node, Reservation, Volume
from gpufleet.model.inventory import Credit, Pool, Queue, Quota
from gpufleet.model.launching import Offer
from gpufleet.model.past import TimelineEvent, UsageReport, Watcher
from gpufleet.model.readings import CardHistory, LoadTurns
from gpufleet.model.record import Record
from gpufleet.model.rows import Rows
from gpufleet.model.work import Job, Target

ProviderStatus = Literal["loading", "ok", "partial", "stale", "error"]
Remedy = Literal["terminate", "launch", "lease", "logs", "describe", "snooze"]
# Dollars an hour by what is paid for. A longer key is part of a shorter one: node, card, a job's share of it.
Waste = Mapping[tuple[str | int, ...], float]


class ProviderState(Record, frozen=True, kw_only=True):
    name: str
    type: str
    status: ProviderStatus  # "loading" lasts until its first answer or deadline, so scripts never see it
    error: str | None = None
    as_of: datetime | None = None  # when its rows were last known to be right
    simulated: bool = False
    experimental: bool = False
    aliases: tuple[str, ...] = ()  # other names of its type
    can_launch: bool = False
    pools: Sequence[Pool] = ()
    nodes_hidden: bool = False
    credit: Credit | None = None
    quotas: Sequence[Quota] = ()
    queues: Sequence[Queue] = ()
    read_only: bool = False
    same_as: str | None = None  # the provider that reads the same cluster, and under which its rows are shown
    offers_error: str | None = None
    load_error: str | None = None
    denied: str | None = None
    uncounted: str | None = None
    reuses_names: bool = False


class Problem(Record, frozen=True, kw_only=True):
    kind: str  # one of `fleet.problems.KINDS`
    key: str  # stable while the problem lasts
    subject: str  # the id of a node, job, volume or reservation; otherwise a provider's name, or "fleet"
    name: str  # the subject, as people call it
    provider: str | None = None
    message: str  # a plain sentence
    summary: str  # a few words for the subject's own row: "idle 9h, $330 lost"
    details: tuple[str, ...] = ()  # reasons per node and ways out, a line each
    owner: str | None = None
    cost_per_hour: float | None = None  # what it wastes
    waste: Waste = msgspec.field(default_factory=dict)  # its known part, itemised, since problems overlap
    cost_so_far: float | None = None
    since: datetime | None = None
    remedy: Remedy = "describe"
    action: str | None = None  # the name of a declared action that fixes it; it goes before `remedy`
    offer: Offer | None = None  # for a waiting job, the cheapest place where it fits now
    snoozed_until: datetime | None = None
    snoozed_by: str | None = None
    snooze_note: str | None = None


class Totals(msgspec.Struct, frozen=True, kw_only=True):
    """Sums of what is known, with how much is not."""

    gpus: int
    gpus_used: int
    gpus_free: int
    gpus_unavailable: int
    gpus_unknown: int
    gpus_unpriced: int
    nodes_uncounted: int
    cost_per_hour: float
    gpus_reserved: int = 0  # of those that are unavailable

    @classmethod
    def of(cls, nodes: Iterable[Node]) -> "Totals":
        kinds = (nodes.tally(_summary) if isinstance(nodes, Rows) else Counter(map(_summary, nodes))).items()
        cards = CardCounts(*(sum(counts[at] * n for (counts, *_), n in kinds) for at in range(5)))
        return cls(
            gpus=cards.total,
            gpus_used=cards.used,
            gpus_free=cards.free,
            gpus_unavailable=cards.unavailable,
            gpus_unknown=cards.unknown,
            gpus_unpriced=sum(unpriced * n for (_, _, _, unpriced, _), n in kinds),
            nodes_uncounted=sum(n for (_, _, uncounted, *_), n in kinds if uncounted),
            cost_per_hour=round(sum(((cost or 0.0) * n for (_, cost, *_), n in kinds), 0.0), 4),
            gpus_reserved=sum(reserved * n for (*_, reserved), n in kinds),
        )


def _summary(node: Node) -> tuple[CardCounts, float | None, bool, int, int]:
    cost, unpriced = node.cost_per_hour, 0
    if cost is None:  # Some of its models may have a price.
        cost = sum(part.cost_per_hour or 0 for part in node.by_model)
        unpriced = sum(part.counts.total for part in node.by_model if part.cost_per_hour is None)
    return node.counts, cost, node.cards is None, unpriced, node.gpus_reserved


class User(msgspec.Struct, frozen=True):
    """Who runs this gpufleet."""

    logins: frozenset[str] = frozenset()  # as owners spell it
    launch_ids: frozenset[str] = frozenset()  # of the open launches, since a vendor may name no owner
    logins_at: tuple[tuple[str, str], ...] = ()  # the providers that tell who the user is there, with that

    def login_at(self, provider: str | None) -> str | None:
        return next((login for name, login in self.logins_at if name == provider), None)

    def owns(self, target: Target) -> bool:
        if self.logins_at and (login := self.login_at(target.provider)):
            return target.owner == login
        return target.owner in self.logins or target.launch_id in self.launch_ids


class Snapshot(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """A record that has not changed is the same object in the next snapshot, so caches can test identity."""

    taken_at: datetime
    providers: Sequence[ProviderState] = ()
    nodes: Rows[Node] = msgspec.field(default_factory=Rows)  # with and without GPUs
    jobs: Rows[Job] = msgspec.field(default_factory=Rows)  # likewise
    volumes: Sequence[Volume] = ()
    reservations: Sequence[Reservation] = ()
    offers: Sequence[Offer] = ()
    problems: Sequence[Problem] = ()  # costliest first, snoozed ones last
    wasted_per_hour: float = 0  # no dollar is counted twice
    idle_below: float = 5  # percent of load
    history: Mapping[tuple[str, int], CardHistory] = {}  # by node id and card index
    load_turns: Mapping[str, LoadTurns] = {}  # by provider, once its load has been asked for
    shown_as: Mapping[str, str] = {}  # for each id of a row that is shown under another, that other
    user: User = User()
    watcher: Watcher | None = None
    has_team: bool = False
    store_error: str | None = None
    # The past is read only for the view that shows it.
    events: Sequence[TimelineEvent] | None = None  # the newest first
    usage: UsageReport | None = None
    past_error: str | None = None

    def __post_init__(self) -> None:
        for name in ("nodes", "jobs"):
            if not isinstance(rows := getattr(self, name), Rows):
                msgspec.structs.force_setattr(self, name, Rows(rows))

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.nodes.where(shown_by_default))

    @property
    def shown_jobs(self) -> Rows[Job]:
        """On most clusters, a small part."""
        return self.jobs.where(shown_by_default)

    def find(self, target_id: str) -> Target | None:
        return self.find_node(target_id) or self.find_job(target_id)

    def find_node(self, node_id: str) -> Node | None:
        return self.nodes.get(self.shown_as.get(node_id, node_id))

    def find_job(self, job_id: str) -> Job | None:
        return self.jobs.get(self.shown_as.get(job_id, job_id))

    def nodes_scheduled_by(self, provider: str) -> list[Node]:
        """Those of its cluster that are shown under another provider included."""
        state = self.provider(provider)
        names = (provider, state.same_as if state else None)
        return [node for node in self.nodes if node.provider in names]

    def is_read_only(self, target: Target) -> bool:
        """Whether any provider that lists it is."""
        guarded = (provider.name for provider in self.providers if provider.read_only)
        return any(
            name == target.provider or any(alias.startswith(f"{name}/") for alias in target.aliases)
            for name in guarded
        )

    def provider(self, name: str) -> ProviderState | None:
        return next((provider for provider in self.providers if provider.name == name), None)

    def jobs_on(self, node: Node) -> Sequence[Job]:
        """Finished jobs included."""
        return self.jobs.grouped(node_ids_of).get(node.id, ())

    def nodes_of(self, job: Job) -> list[Node]:
        return list(filter(None, map(self.find_node, job.nodes)))

    def cards_of(self, job: Job) -> list[tuple[Node, Gpu]]:
        return [
            (node, card) for node in self.nodes_of(job) for card in node.cards or () if job.id in card.jobs
        ]

    def load_of(self, job: Job) -> float | None:
        loads = [card.load for _, card in self.cards_of(job) if card.load is not None]
        return sum(loads) / len(loads) if loads else None

    def cost_of(self, job: Job) -> float | None:
        """A job's share of its nodes per hour, by the cards it holds. Unknown if any share is."""
        if job.cost_per_hour is not None:
            return job.cost_per_hour
        if not job.replicas and job.status not in ("queued", "succeeded", "failed"):
            return None
        cost = 0.0
        for replica in job.replicas:
            if replica.gpus:
                node = self.find_node(replica.node or "")
                if (rate := node.held_by(job.id).cost_per_gpu_hour if node else None) is None:
                    return None
                cost += replica.gpus * rate
        return None if job.gpus is None and not job.gpus_held and not job.finished else cost


def node_ids_of(job: Job) -> Sequence[str]:
    return job.nodes


def total_waste(problems: Iterable[Problem]) -> float:
    """Dollars an hour, each counted once however many problems name it."""
    items: dict[tuple[str | int, ...], float] = {}
    for problem in problems:
        for item, cost in problem.waste.items():
            items[item] = max(cost, items.get(item, 0))
    outermost = (item for item in items if not any(item[:end] in items for end in range(1, len(item))))
    return round(sum((items[item] for item in outermost), 0.0), 4)


def shown_by_default(target: Target) -> bool:
    """Nodes and jobs without GPUs are hidden, unless gpufleet launched them."""
    has_gpus = target.has_gpus if isinstance(target, Node) else target.gpus != 0
    return has_gpus or target.launch_id is not None
