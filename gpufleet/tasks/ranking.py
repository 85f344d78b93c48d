"""Where a task could run, best first, and why not on the other providers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from gpufleet.catalogs.gpus import matches
from gpufleet.errors import FleetError, TimedOut, explain
from gpufleet.model import OWNED_TIER, Demand, Node, Offer, Plan, Pool, ProviderState, Snapshot, Task
from gpufleet.tasks.fit import fits_now, free_units
from gpufleet.tasks.matching import card_memory, is_big_enough, is_right_card, is_where_asked, suitable_parts
from gpufleet.tasks.policy import Policy
from gpufleet.tasks.request import LaunchRequest
from gpufleet.text import counted, describe_gpus, plain
from gpufleet.units import dollars

# "maybe": own nodes that the user may not see, or that are yet to be added. "queue": a full pool that queues.
Outlook = Literal["now", "maybe", "queue", "sold out"]
Planner = Callable[[Task, Offer], Plan]

CANDIDATES_PER_POOL = 12
ADDS_NODES = "adds nodes"  # the stock of a pool that must grow first
NO_NODE_HAS = "no node has"  # how a reason starts when owned nodes do not match the task
_HALF_A_CENT = 0.005


class Candidate(msgspec.Struct, frozen=True, kw_only=True):
    task: Task
    offer: Offer
    outlook: Outlook

    @property
    def price_per_hour(self) -> float | None:
        """For the whole launch. On the user's own nodes it is their rate, and nobody is paid."""
        return None if self.offer.price_per_hour is None else self.offer.price_per_hour * self.task.nodes

    @property
    def rent_per_hour(self) -> float | None:
        return 0.0 if self.offer.owned else self.price_per_hour

    @property
    def adds_nodes(self) -> bool:
        return self.offer.owned and self.offer.stock == ADDS_NODES

    def within(self, rent_limit: float) -> bool:
        return self.rent_per_hour is not None and self.rent_per_hour <= rent_limit + _HALF_A_CENT


class RuledOut(msgspec.Struct, frozen=True):
    provider: str
    reason: str


class Ranking(msgspec.Struct, frozen=True, kw_only=True):
    candidates: Sequence[Candidate]  # what could be submitted now, best first
    sold_out: Sequence[Candidate]  # what would do, once there is room; cheapest first
    ruled_out: Sequence[RuledOut]  # every provider that has no candidate


def rank(
    request: LaunchRequest,
    snapshot: Snapshot,
    policy: Policy,
    planner: Planner | None = None,
    limit: Callable[[str, Callable[[], list[Candidate]]], list[Candidate]] = lambda provider, work: work(),
) -> Ranking:
    """Own free capacity first, then own pools that grow, then live stock by price, then own queues.

    `planner` asks the provider, which raises its reason against an offer, or returns what it would send.
    `limit` runs the search of one provider, and raises `TimedOut` if its plugin hangs.
    """
    found: list[Candidate] = []
    ruled_out = []
    for provider in snapshot.providers:
        search = _Search(provider, snapshot, request, policy, planner)
        try:
            here = [
                it for task in request.tasks for it in limit(provider.name, partial(search.candidates, task))
            ]
        except TimedOut as error:
            ruled_out.append(RuledOut(provider.name, explain(error)))
            continue
        found += here
        if all(candidate.outlook == "sold out" for candidate in here):
            ruled_out.append(RuledOut(provider.name, plain(_no_room(here) if here else search.reasons())))

    def order(candidate: Candidate) -> tuple[object, ...]:
        preference = request.tasks.index(candidate.task) if request.ordered else 0
        owned = candidate.offer.owned
        return (
            candidate.outlook == "sold out",
            candidate.outlook == "queue",
            preference,
            not owned,
            candidate.outlook != "now",
            _price(candidate),
        )

    best: dict[str, Candidate] = {}  # Several alternatives of a task can match one offer.
    for candidate in sorted(found, key=order):
        best.setdefault(candidate.offer.id, candidate)
    return Ranking(
        candidates=[one for one in best.values() if one.outlook != "sold out"],
        sold_out=sorted((one for one in best.values() if one.outlook == "sold out"), key=_price),
        ruled_out=ruled_out,
    )


class _Search:
    """One provider's candidates, and along the way the reasons against the rest."""

    def __init__(
        self,
        provider: ProviderState,
        snapshot: Snapshot,
        request: LaunchRequest,
        policy: Policy,
        planner: Planner | None,
    ) -> None:
        self._provider = provider
        self._snapshot = snapshot
        self._max_price, self._may_rent = request.max_price, request.may_rent
        self._policy = policy
        self._planner = planner
        self._reasons: list[str] = []

    def reasons(self) -> str:
        distinct = list(dict.fromkeys(self._reasons))
        return "; ".join(distinct[:2]) + ("; and more" if len(distinct) > 2 else "")

    def candidates(self, task: Task) -> list[Candidate]:
        if reason := self._provider_objection(task):
            self._reasons.append(reason)
            return []
        pools = self._provider.pools
        if {"rented", "spot"} <= {pool.payment for pool in pools} and not task.tier:
            pools = [pool for pool in pools if pool.payment != ("rented" if task.spot else "spot")]
        named = [pool for pool in pools if _names(task, pool)]
        return [candidate for pool in named or pools for candidate in self._in_pool(task, pool)]

    def _in_pool(self, task: Task, pool: Pool) -> list[Candidate]:
        if reason := self._pool_objection(task, pool):
            self._reasons.append(reason)
            return []
        matching = list(self._for_rent(task, pool) if pool.rents else self._on_own_nodes(task, pool))
        if not matching:
            self._reasons.append(_nothing_matches(task, pool))
            return []
        matching.sort(key=lambda one: (one.outlook == "sold out", _price(one)))
        accepted: list[Candidate] = []
        objections = []
        for candidate in matching:
            try:
                accepted.append(_within_quota(self._examined(candidate, pool), pool))
            except FleetError as error:
                objections.append(explain(error))
            if len(accepted) == CANDIDATES_PER_POOL:
                break
        self._reasons += objections[:1]
        return accepted

    def _provider_objection(self, task: Task) -> str | None:
        provider = self._provider
        if task.infra and not self._is_named(task.infra, provider):
            return f"the task asks for {task.infra}"
        if provider.read_only:
            return "it is read_only in the config"
        if provider.status in ("error", "stale"):
            return provider.error
        if provider.status == "loading":
            return "has not answered yet"
        twin = self._snapshot.provider(provider.same_as or "")
        if twin and twin.can_launch and (not task.infra or self._is_named(task.infra, twin)):
            return f"it is the same cluster as {twin.name}"
        return None if provider.can_launch else "cannot launch"

    def _pool_objection(self, task: Task, pool: Pool) -> str | None:
        # With its provider, or a machine could be called as another provider's queue or region is.
        if pool.by_name and not (task.infra and _names(task, pool)):
            if task.infra and (asked := task.queue or task.region):
                return f"it has no machine named {asked}"
            return (
                f"it takes only launches that name a machine, as in --machine {self._provider.pools[0].name}"
            )
        if pool.rents and not self._may_rent:
            return "it would be rented, which --no-rent rules out"
        if pool.rents and self._provider.offers_error:
            return f"no live prices: {self._provider.offers_error}"
        most = pool.max_nodes or (math.inf if self._planner else 1)
        if task.nodes > most:
            return f"runs a job on {'one node' if most == 1 else f'at most {most:g} nodes'}, not {task.nodes}"
        if pool.gpus_limit is not None and task.gpus * task.nodes > pool.gpus_limit:
            return f"the quota of {pool.name} is {counted(pool.gpus_limit, 'GPU')}"
        return None

    def _is_named(self, infra: str, provider: ProviderState) -> bool:
        if any(other.name == infra for other in self._snapshot.providers):
            return provider.name == infra
        names = (provider.name, provider.type, *provider.aliases)
        return infra.lower() in (name.lower() for name in names)

    def _examined(self, candidate: Candidate, pool: Pool) -> Candidate:
        """Raises the reason against it."""
        if reason := self._policy.objection(candidate.task, candidate.offer, self._provider):
            raise FleetError(reason)
        plan = self._planner(candidate.task, candidate.offer) if self._planner else None
        if reason := self._price_objection(candidate):
            raise FleetError(reason)
        if plan and plan.demand and not (pool.rents or self._provider.nodes_hidden):
            try:
                nodes = self._nodes_of(pool)
                return _fitted(candidate.task, candidate.offer, pool, nodes, plan.demand, plan.adds_nodes)
            except (Exception, SystemExit) as error:  # A demand's constraints are a plugin's code.
                raise FleetError(f"its plugin failed to say where it may run: {explain(error)}") from error
        return candidate

    def _price_objection(self, candidate: Candidate) -> str | None:
        if self._max_price is None or candidate.within(self._max_price):
            return None
        if candidate.rent_per_hour is None:
            return "its price is unknown, and a highest price is set"
        return f"{dollars(candidate.rent_per_hour)}/h is over the limit of {dollars(self._max_price)}/h"

    def _for_rent(self, task: Task, pool: Pool) -> Iterator[Candidate]:
        for offer in self._snapshot.offers:
            live_here = offer.provider == self._provider.name and offer.source == "live" and not offer.owned
            fits = live_here and is_big_enough(offer, task) and is_where_asked(offer, task)
            if fits and self._pool_of(offer) is pool:
                outlook: Outlook = _full(pool) if offer.available is False else "now"
                placed = replace(offer.with_disk(task.disk_gib), pool=pool.name or None)
                yield Candidate(task=task, offer=placed, outlook=outlook)

    def _pool_of(self, offer: Offer) -> Pool | None:
        pools = [pool for pool in self._provider.pools if pool.rents and offer.pool in (None, pool.name)]
        return min(pools, key=lambda pool: (pool.payment == "spot") != (offer.tier == "spot"), default=None)

    def _on_own_nodes(self, task: Task, pool: Pool) -> Iterator[Candidate]:
        gpus = math.ceil(task.gpus)
        if self._provider.nodes_hidden:
            yield Candidate(task=task, offer=self._own_offer(task, pool, task.gpu_model, []), outlook="maybe")
            return
        groups: dict[str | None, list[Node]] = {}
        for node in self._nodes_of(pool):
            for part in suitable_parts(node, task, in_slices=pool.shares):
                groups.setdefault(part.gpu_model if gpus else None, []).append(part)
        for addable in pool.grows if gpus else ():
            # A pool that is said to add `H100` is taken to add the variant that is asked for.
            model = task.gpu_model if _is_narrower(task.gpu_model, addable) else addable
            if is_right_card(task, model, None) and not any(matches(model, known) for known in groups):
                groups[model] = []
        demand = Demand(replicas=task.nodes, gpus=gpus, cpus=task.cpus or 0, memory_gib=task.memory_gib or 0)
        for model, nodes in groups.items():
            yield _fitted(task, self._own_offer(task, pool, model, nodes), pool, nodes, demand)

    def _nodes_of(self, pool: Pool) -> list[Node]:
        return [node for node in self._own_nodes if not node.pools or pool.name in node.pools]

    @cached_property
    def _own_nodes(self) -> list[Node]:
        return [node for node in self._snapshot.nodes_scheduled_by(self._provider.name) if node.takes_jobs]

    def _own_offer(self, task: Task, pool: Pool, model: str | None, nodes: Sequence[Node]) -> Offer:
        gpus = math.ceil(task.gpus)
        rate = next((node.cost_per_gpu_hour for node in nodes if node.cost_per_gpu_hour is not None), None)
        return Offer(
            provider=self._provider.name,
            key=model or "",
            gpu_model=model,
            gpus=gpus,
            tier=OWNED_TIER,
            pool=pool.name or None,
            price_per_hour=None if rate is None else rate * gpus,
            gpu_memory_gib=card_memory(nodes[0]) if nodes and gpus else None,
            as_of=self._provider.as_of,
        )


def _fitted(
    task: Task,
    offer: Offer,
    pool: Pool,
    nodes: Sequence[Node],
    demand: Demand,
    adds_nodes: bool | None = None,
) -> Candidate:
    fits = fits_now(nodes, demand)
    stock = f"{sum(free_units(nodes, demand))} free" if demand.gpus and fits is not None else None
    if adds_nodes is None:
        adds_nodes = any(matches(model, offer.gpu_model) for model in pool.grows)
    if fits is False and adds_nodes:
        fits, stock = None, ADDS_NODES
    outlooks: dict[bool | None, Outlook] = {True: "now", None: "maybe", False: _full(pool)}
    return Candidate(task=task, offer=replace(offer, available=fits, stock=stock), outlook=outlooks[fits])


def _names(task: Task, pool: Pool) -> bool:
    return pool.name == (task.queue or (task.region if pool.by_name else None))


def _is_narrower(asked: str | None, model: str) -> bool:
    return matches(model, asked) and not matches(asked, model)


def _within_quota(candidate: Candidate, pool: Pool) -> Candidate:
    left = math.inf if pool.gpus_limit is None else pool.gpus_limit - (pool.gpus_used or 0)
    if candidate.offer.gpus * candidate.task.nodes <= max(0, left):
        return candidate
    offer = replace(candidate.offer, available=False, stock=f"{max(0, left):g} left of its quota")
    return Candidate(task=candidate.task, offer=offer, outlook=_full(pool))


def _full(pool: Pool) -> Outlook:
    return "queue" if pool.queues else "sold out"


def _nothing_matches(task: Task, pool: Pool) -> str:
    wishes = [
        describe_gpus(task.gpus, task.gpu_model),
        f"{task.gpu_memory_gib:g} GB or more a card" if task.gpu_memory_gib else None,
        task.gpu_vendor,
        task.instance_type,
    ]
    if pool.rents:
        wishes += [
            f"{task.cpus:g} CPUs" if task.cpus else None,
            f"{task.memory_gib:g} GiB of memory" if task.memory_gib else None,
            task.tier or ("spot" if pool.payment == "spot" else None),
            f"in {task.region}" if task.region else None,
        ]
    return f"{'sells no machine with' if pool.rents else NO_NODE_HAS} {', '.join(filter(None, wishes))}"


def _no_room(candidates: Sequence[Candidate]) -> str:
    cheapest = min(candidates, key=_price)
    gpus = describe_gpus(cheapest.offer.gpus, cheapest.offer.gpu_model)
    if cheapest.offer.owned or "quota" in (cheapest.offer.stock or ""):
        return f"no room for {gpus} now" + (f" ({cheapest.offer.stock})" if cheapest.offer.stock else "")
    return f"{gpus} is sold out"


def _price(candidate: Candidate) -> float:
    return math.inf if candidate.price_per_hour is None else candidate.price_per_hour
