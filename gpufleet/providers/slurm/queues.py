"""Partitions as pools; and partitions, QOS and reservations as queues."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.gres import Gres
from gpufleet.providers.slurm.nodes import NodeState, clock_time
from gpufleet.sdk import Pool, Queue
from gpufleet.sdk.text import counted, exact_duration


def pools_of(cluster: Cluster) -> list[Pool]:
    grows: dict[str, set[str | None]] = {name: set() for name in cluster.partitions}
    for state in cluster.nodes.values():
        for name in state.partitions:
            grows.setdefault(name, set()).update(it.model for it in state.layout.units if state.is_off)
    return [
        Pool(name=name, queues=True, grows=tuple(sorted(filter(None, models))), max_nodes=math.inf)
        for name, models in (grows or {"default": set()}).items()
    ]


def queues_of(cluster: Cluster) -> list[Queue]:
    return [*_partitions(cluster), *_qos(cluster), *_reservations(cluster)]


def _partitions(cluster: Cluster) -> Iterator[Queue]:
    total, used = Counter[str](), Counter[str]()
    for state in cluster.nodes.values():
        cards, held = _cards(state)
        for name in state.partitions if state.layout.units else ():
            total[name] += cards
            used[name] += held
    for name, partition in cluster.partitions.items():
        if name in total or cluster.nodes_hidden:
            closed, most = cluster.site.why_closed(partition), partition.max_seconds
            notes = ["the default"] * partition.is_default + (
                [f"up to {exact_duration(most)}"] if most else []
            )
            yield Queue(
                name=name,
                kind="partition",
                label="partition",
                gpus_limit=total.get(name),
                gpus_used=used.get(name),
                reason=closed and f"it {closed}",
                note=", ".join(notes) or None,
            )


def _qos(cluster: Cluster) -> Iterator[Queue]:
    """The user's own, and those that a job names. A limit for each user is shown with this user's use."""
    site = cluster.site
    names = {name for it in site.associations or () for name in it.qos}
    names |= {job.qos for job in cluster.jobs} if site.qos else set()
    for name in sorted(names & site.qos.keys()):
        limits = site.qos[name]
        each, in_all = _untyped(limits.per_user), _untyped(limits.in_all)
        is_personal = in_all is None and each is not None
        notes = [f"{counted(it.number, it.type or 'GPU')} a user" for it in limits.per_user]
        notes += [f"up to {exact_duration(limits.seconds)}"] if limits.seconds else []
        yield Queue(
            name=name,
            kind="QOS",
            label="qos",
            gpus_limit=each if is_personal else in_all,
            gpus_used=None
            if site.hides("jobs") and not is_personal
            else cluster.running.gpus(limits, site.login if is_personal else None),
            note=", ".join(notes + ["your own use"] * is_personal) or None,
        )


def _reservations(cluster: Cluster) -> Iterator[Queue]:
    for it in cluster.reservations:
        counts = [
            _cards(state) for state in filter(None, map(cluster.nodes.get, notation.hosts(it.node_list)))
        ]
        if any(total for total, _ in counts) or cluster.nodes_hidden:
            members = "maintenance" if it.is_maintenance else ", ".join((*it.users, *it.accounts, *it.groups))
            when = "" if it.is_active else f"from {clock_time(it.starts)} "
            yield Queue(
                name=it.name,
                kind="reservation",
                label="reservation",
                gpus_limit=sum(total for total, _ in counts) if counts else None,
                gpus_used=sum(used for _, used in counts) if counts and it.is_active else None,
                reason=None if cluster.site.may_use(it) else f"it is for {members}",
                note=f"{it.node_list}, {when}until {clock_time(it.ends)}",
            )


def _cards(state: NodeState) -> tuple[int, int]:
    cards = state.layout.cards
    return len(cards), len((state.use.whole | state.use.shared).intersection(cards))


def _untyped(limits: Sequence[Gres]) -> int | None:
    return next((it.number for it in limits if it.type is None), None)
