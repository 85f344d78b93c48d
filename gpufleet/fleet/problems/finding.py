"""What the finders share: building a problem, itemising the money that it wastes, and wording."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from gpufleet.config import Config
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.keys import Scopes
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.model import (
    Gpu,
    Job,
    Node,
    Offer,
    Problem,
    Remedy,
    Replica,
    Reservation,
    Snapshot,
    Target,
    Volume,
    Waste,
)
from gpufleet.units import dollars


class Explanation(NamedTuple):
    """Why a job waits."""

    why: str | None = None  # None where the nodes show no reason
    details: tuple[str, ...] = ()
    offer: Offer | None = None
    fits: bool = False


class Evidence(NamedTuple):
    """What a finder is given. It runs on every change, so it takes its rows from `Rows.where`."""

    snapshot: Snapshot
    config: Config
    ledger: Ledger
    accounts: Mapping[str, str]  # by provider
    explanations: Mapping[str, Mapping[str, Explanation]]  # by provider and job id
    listings: Mapping[str, Listing]  # by provider

    @property
    def scopes(self) -> Scopes:
        return {name: listing.scope for name, listing in self.listings.items()}


def about(subject: Target | Volume | Reservation, kind: str, *, aspect: str = "", **fields: Any) -> Problem:
    """`aspect` gives it a key of its own, so that snoozing another of its kind does not hide it."""
    return Problem(
        kind=kind,
        key=f"{kind}{aspect and '-' + aspect}:{subject.id}",
        subject=subject.id,
        name=subject.name,
        provider=subject.provider,
        owner=subject.owner if isinstance(subject, Node | Job) else None,
        **fields,
    )


def wholly_wasted(
    snapshot: Snapshot, target: Target, kind: str, since: datetime | None, **fields: Any
) -> Problem:
    """A problem that wastes all that its subject costs."""
    if isinstance(target, Node):
        cost, waste = target.cost_per_hour, waste_of_whole(target)
    else:
        cost, waste = snapshot.cost_of(target), waste_of_replicas(snapshot, target, target.replicas)
    return about(
        target,
        kind,
        cost_per_hour=cost,
        waste=waste,
        cost_so_far=cost_since(cost, since, snapshot.taken_at),
        since=since,
        remedy=teardown_or_describe(target),
        **fields,
    )


def teardown_or_describe(target: Target) -> Remedy:
    owned_node = isinstance(target, Node) and not target.rented
    return "terminate" if "terminate" in target.actions and not owned_node else "describe"


def waste_of_whole(subject: Target | Volume | Reservation) -> Waste:
    return {(subject.id,): subject.cost_per_hour} if subject.cost_per_hour else {}


def waste_of_cards(node: Node, cards: Iterable[Gpu]) -> Waste:
    return {(node.id, card.index): rate for card in cards if (rate := node.cost_of(card))}


def waste_of_replicas(snapshot: Snapshot, job: Job, replicas: Iterable[Replica]) -> Waste:
    """No source tells which of a job's cards a replica has, so it counts as a part of each on its node."""
    if job.cost_per_hour is not None:
        return waste_of_whole(job)
    held: dict[str | None, float] = {}
    for replica in replicas:
        held[replica.node] = held.get(replica.node, 0) + replica.gpus
    waste: dict[tuple[str | int, ...], float] = {}
    for node in snapshot.nodes_of(job):
        if held.get(node.id) and (rate := node.held_by(job.id).cost_per_gpu_hour):
            part = held[node.id] / _held_on(node, job)
            for card in _cards_on(node, job):
                waste[node.id, card.index, job.id] = rate * part * share_of_card(snapshot, job, node, card)
    return waste


def share_of_card(snapshot: Snapshot, job: Job, node: Node, card: Gpu) -> float:
    """A slice is a fraction of its card. Processes that each claim all of one card split it evenly."""

    def claim(holder: Job | None) -> float:
        return _held_on(node, holder) / len(_cards_on(node, holder)) if holder else 0

    return claim(job) / max(1, sum(claim(snapshot.find_job(holder)) for holder in card.jobs))


def _held_on(node: Node, job: Job) -> float:
    return sum(replica.gpus for replica in job.replicas if replica.node == node.id)


def _cards_on(node: Node, job: Job) -> list[Gpu]:
    return [card for card in node.cards or () if job.id in card.jobs]


def cost_since(per_hour: float | None, since: datetime | None, now: datetime) -> float | None:
    if per_hour is None or since is None:
        return None
    return per_hour * max(0.0, (now - since).total_seconds()) / 3600


def lost(amount: float | None) -> str:
    """`, $330 lost`, or nothing where it is not known or under a cent."""
    if amount is None or amount < 0.01:
        return ""
    return f", ${amount:,.0f} lost" if amount >= 10 else f", {dollars(amount)} lost"


def sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."
