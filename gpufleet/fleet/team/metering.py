"""Who holds a node's cards at one moment, and at what cost. The parts add up to the node."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufleet.fleet.store.shared.usage import Holder, Rate
from gpufleet.model import Gpu, Job, Node, Snapshot, Stint, node_ids_of
from gpufleet.model.record import per_record
from gpufleet.text import plain, plain_name

MOST_LABELS = 24
MOST_VALUES = 300  # of one label, at one time
# They differ for each job, so they would group nothing and fill the store.
_OF_ONE_JOB = re.compile(r"(.*[/-])?(uid|hash|job-name|pod-name|launch-id|index|generation|jobset-name)")


class Share(NamedTuple):
    job: Job | None
    holder: Holder
    rate: Rate


def shares_of(node: Node, snapshot: Snapshot, source: str, launcher: str | None = None) -> Iterator[Share]:
    """`launcher` stands in for the owner of a rented machine whose vendor names none."""
    if not node.cards or node.status == "stopped":
        yield from _shares(node, [], snapshot, source, launcher)
        return
    jobs = snapshot.shown_jobs.grouped(node_ids_of).get(node.id, ())
    claims = [(job, sum(it.gpus for it in job.replicas if it.node == node.id)) for job in jobs]
    for part in node.by_model:
        here = [(job, gpus * _fraction_on(part, node, job)) for job, gpus in claims]
        yield from _shares(part, here, snapshot, source, launcher)


def _fraction_on(part: Node, node: Node, job: Job) -> float:
    """Of the job's cards on the node. Where those are not known, all cards count alike."""
    if part is node:
        return 1
    here, held = (sum(job.id in card.jobs for card in it.cards or ()) for it in (part, node))
    return here / held if held else part.counts.total / node.counts.total


def _shares(
    node: Node, claims: list[tuple[Job, float]], snapshot: Snapshot, source: str, launcher: str | None
) -> Iterator[Share]:
    cards = () if node.status == "stopped" else node.cards or ()
    claimed = sum(gpus for _, gpus in claims)
    scale = min(1, len(cards) / claimed) if claimed else 0  # Processes on one card each claim all of it.
    whole, price, idle_below = not node.takes_jobs, node.cost_per_gpu_hour, snapshot.idle_below
    renter = (node.owner or launcher) if whole else None
    for job, gpus in (it for it in claims if it[1]):
        holder = Holder(source, node.provider, node.gpu_model, "held", job.owner or renter, *_place(job))
        own = [card for card in cards if job.id in card.jobs]
        yield Share(job, holder, _rate(gpus * scale, price, own, idle_below))
    state = "held" if whole else "unknown" if node.counts.unknown or node.cards is None else "free"
    holder = Holder(
        source, node.provider, node.gpu_model, state, renter, None, _labels_of(node) if whole else ()
    )
    if not cards and node.cost_per_hour:
        yield Share(None, holder, Rate(cost=node.cost_per_hour))
        return
    left = len(cards) - claimed * scale
    unnamed = [] if whole else [card for card in cards if card.state == "used" and not card.jobs]
    if (hidden := min(len(unnamed), node.counts.used - claimed)) > 1e-6:  # by jobs that this user cannot see
        yield Share(None, holder._replace(state="held"), _rate(hidden, price, unnamed, idle_below))
        left -= hidden
    if left > 1e-6:
        unheld = [card for card in cards if not (claimed and card.jobs)] if whole else []
        yield Share(None, holder, _rate(left, price, unheld, idle_below))


def share_apart(job: Job, snapshot: Snapshot, source: str) -> Share | None:
    """Of a job that bills by itself, or whose nodes this user may not list."""
    gpus = sum(it.gpus for it in job.replicas if not snapshot.find_node(it.node or ""))
    if not (gpus or job.cost_per_hour):
        return None
    rate = Rate(gpus, job.cost_per_hour or 0, unpriced=gpus * (job.cost_per_hour is None))
    return Share(job, Holder(source, job.provider, job.gpu_model, "held", job.owner, *_place(job)), rate)


def share_of_stint(stint: Stint, source: str, provider: str, idle_below: float) -> Share:
    state, labels = "held" if stint.held else "free", _kept_labels(stint.labels)
    holder = Holder(source, provider, stint.gpu_model, state, stint.owner, stint.namespace, labels)
    price = stint.cost_per_hour / stint.gpus if stint.gpus and stint.cost_per_hour is not None else None
    return Share(
        None, holder, _rate(stint.gpus, price, [Gpu(index=0, state="used", load=stint.load)], idle_below)
    )


def too_varied(rows: Iterable[Job | Node]) -> set[str]:
    """The labels that tell single rows apart. Each of their values would be a row of the store."""
    values = Counter(key for key, _ in {label for row in rows for label in _labels_of(row)})
    return {key for key, count in values.items() if count > MOST_VALUES}


def _rate(gpus: float, price: float | None, cards: Sequence[Gpu], idle_below: float) -> Rate:
    loads = [card.load for card in cards if card.load is not None]
    each = gpus / len(cards) if cards else 0
    idle = each * sum(load < idle_below for load in loads)
    cost, unpriced = price or 0, gpus * (price is None)
    return Rate(gpus, gpus * cost, idle * cost, unpriced, each * sum(loads), each * len(loads))


def _place(job: Job) -> tuple[str | None, tuple[tuple[str, str], ...]]:
    return job.namespace and plain_name(job.namespace), _labels_of(job)


@per_record
def _labels_of(row: Job | Node) -> tuple[tuple[str, str], ...]:
    return _kept_labels(row.labels)


def _kept_labels(labels: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    kept = sorted(it for it in labels.items() if not _OF_ONE_JOB.fullmatch(it[0]))[:MOST_LABELS]
    return tuple((plain(key)[:200], plain(value)[:200]) for key, value in kept)
