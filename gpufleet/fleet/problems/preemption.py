"""The fewest jobs whose ending would let a waiting one start."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, combinations
from typing import NamedTuple

from gpufleet.model import Demand, Job, Node, Room, Snapshot
from gpufleet.tasks.fit import ROUNDING, shortfall, supply

# The problem is NP-hard. Where there are more sets of one size than this, a good answer stands for the best.
MOST_SETS_TRIED = 500
_CAN_BE_CLEARED = ("gpus", "cpus", "memory", "replicas")

_Amount = tuple[float, ...]  # GPUs, CPUs, memory and replicas


class _Holder(NamedTuple):
    amount: _Amount  # on one node
    gpus_in_all: float


class _Site(NamedTuple):
    """A node that the demand may use."""

    left: _Amount
    holders: dict[str, _Holder]  # by job id

    def left_without(self, ended: Iterable[str]) -> _Amount:
        return _sum([self.left, *(self.holders[job].amount for job in ended if job in self.holders)])


def jobs_to_end(snapshot: Snapshot, nodes: Sequence[Node], demand: Demand, waiting: Job) -> list[Job]:
    """Of equally few, those that hold the fewest GPUs. Empty if it fits already, or nothing would do."""
    lacks = ((node, shortfall(node, demand)) for node in nodes)
    usable = [node for node, lack in lacks if lack is None or lack.obstacle in _CAN_BE_CLEARED]
    search = _Search([_site(snapshot, node, demand, waiting) for node in usable], demand)
    return list(filter(None, map(snapshot.find_job, sorted(search.fewest()))))


def _site(snapshot: Snapshot, node: Node, demand: Demand, waiting: Job) -> _Site:
    room = node.room or Room()
    left = (supply(node, demand).free, room.cpus, room.memory_gib, room.replicas)
    # Jobs without GPUs are mostly the node's own agents, and no advice to end them is any good.
    jobs = [job for job in snapshot.jobs_on(node) if job.gpus_held and job.id != waiting.id]
    return _Site(
        tuple(math.inf if amount is None else amount for amount in left),
        {job.id: _Holder(_held(job, node, demand), job.gpus_held) for job in jobs},
    )


def _held(job: Job, node: Node, demand: Demand) -> _Amount:
    units = cpus = memory_gib = replicas = 0.0
    for replica in job.replicas:
        if replica.node == node.id and replica.status not in ("succeeded", "failed"):
            if demand.constraints:
                units += demand.constraints.units_held(replica)
            elif not demand.slice:
                units += int(replica.gpus)
            cpus, memory_gib, replicas = cpus + replica.cpus, memory_gib + replica.memory_gib, replicas + 1
    return units, cpus, memory_gib, replicas


class _Search:
    def __init__(self, sites: Sequence[_Site], demand: Demand) -> None:
        self._sites = sites
        self._each: _Amount = (demand.gpus, demand.cpus, demand.memory_gib, 1)
        self._most_on_a_node = 1 if demand.spread else demand.replicas
        self._fitting = [self._fit(site.left) for site in sites]
        self._missing = demand.replicas - sum(self._fitting)
        self._gpus = {job: holder.gpus_in_all for site in sites for job, holder in site.holders.items()}
        self._sites_of: dict[str, list[int]] = {}
        for at, site in enumerate(sites):
            for job in site.holders:
                self._sites_of.setdefault(job, []).append(at)

    def fewest(self) -> set[str]:
        good = self._node_by_node()
        if self._missing == 1:
            return good  # One node is all it takes, and each has been searched.
        for job in sorted(good, key=lambda job: (-self._gpus[job], job)):
            if self._is_enough(good - {job}):
                good.remove(job)
        for size in range(1, len(good) + 1):
            if size > 1 and math.comb(len(self._gpus), size) > MOST_SETS_TRIED:
                break
            if enough := list(filter(self._is_enough, combinations(self._gpus, size))):
                return set(min(enough, key=self._harm))
        return good

    def _node_by_node(self) -> set[str]:
        """Makes room for one replica after another, each time where it does the least harm."""
        ended: set[str] = set()
        steps = {at: self._next_step(at, ended) for at in range(len(self._sites))}
        while not self._is_enough(ended):
            step = min(filter(None, steps.values()), default=None)
            if step is None:
                return set()
            ended.update(step[1])
            steps |= {at: self._next_step(at, ended) for at in self._touched(step[1])}
        return ended

    def _next_step(self, at: int, ended: set[str]) -> tuple[tuple[int, float], list[str]] | None:
        """The harm of fitting one more replica on a site, and the jobs to end for it."""
        site = self._sites[at]
        left = site.left_without(ended.intersection(site.holders))
        wanted = self._fit(left) + 1
        need = tuple(wanted * each - has if each else 0 for each, has in zip(self._each, left, strict=True))
        jobs = sorted(site.holders.keys() - ended, key=lambda job: (site.holders[job], job), reverse=True)
        chosen = [jobs[index] for index in _cover(tuple(site.holders[job] for job in jobs), need)]
        return (self._harm(chosen), chosen) if chosen else None

    def _is_enough(self, ended: Iterable[str]) -> bool:
        jobs = list(ended)
        gains = (
            self._fit(self._sites[at].left_without(jobs)) - self._fitting[at] for at in self._touched(jobs)
        )
        return sum(gains) >= self._missing

    def _touched(self, jobs: Iterable[str]) -> set[int]:
        return {at for job in jobs for at in self._sites_of[job]}

    def _fit(self, left: _Amount) -> int:
        limits = ((has + ROUNDING) / each for has, each in zip(left, self._each, strict=True) if each)
        return max(0, int(min(self._most_on_a_node, *limits)))

    def _harm(self, jobs: Sequence[str]) -> tuple[int, float]:
        return len(jobs), sum(self._gpus[job] for job in jobs)


@lru_cache(maxsize=4096)
def _cover(holders: tuple[_Holder, ...], need: _Amount) -> tuple[int, ...]:
    """Positions of the fewest holders, given biggest first, that have what is needed between them."""

    def covers(chosen: Iterable[int]) -> bool:
        freed = _sum([holders[at].amount for at in chosen])
        return all(has + ROUNDING >= needs for has, needs in zip(freed, need, strict=True))

    everyone = range(len(holders))
    if not holders or not covers(everyone):
        return ()
    for size in range(_lower_bound(holders, need), len(holders)):
        if math.comb(len(holders), size) > MOST_SETS_TRIED:
            if covers(range(size)):
                return tuple(range(size))
        elif enough := list(filter(covers, combinations(everyone, size))):
            return min(enough, key=lambda chosen: sum(holders[at].gpus_in_all for at in chosen))
    return tuple(everyone)


def _lower_bound(holders: Sequence[_Holder], need: _Amount) -> int:
    """How many it takes at the least, going by each resource alone."""
    columns = zip(*(holder.amount for holder in holders), strict=True)
    return 1 + max(
        sum(total + ROUNDING < needs for total in accumulate(sorted(column, reverse=True)))
        for column, needs in zip(columns, need, strict=True)
    )


def _sum(amounts: Sequence[_Amount]) -> _Amount:
    return tuple(map(sum, zip(*amounts, strict=True)))
