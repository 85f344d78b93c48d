import random
from itertools import combinations

import pytest

from gpufleet.fleet.problems.preemption import jobs_to_end
from gpufleet.model import Demand, Replica, Room
from gpufleet.tasks.fit import fits_now
from tests.support.analysis import mapped_rows
from tests.support.manifests import GPU, Mapped, pod
from tests.support.manifests import node as node_manifest
from tests.support.rows import job, node, snapshot

WAITING = job("waiting", status="queued")


def fleet(sizes, holdings):
    """`holdings` has, for each job's name, its node, GPUs and CPUs of each replica."""
    nodes, seats = {}, [seat for seats in holdings.values() for seat in seats]
    for name, size in sizes.items():
        here = [seat for seat in seats if seat[0] == name]
        used, cpus = sum(seat[1] for seat in here), sum(seat[2] for seat in here)
        nodes[name] = node(name, used=used, free=size - used, room=Room(cpus=64 - cpus))
    jobs = [
        job(name, replicas=tuple(Replica(name=on, node=nodes[on].id, gpus=g, cpus=c) for on, g, c in seats))
        for name, seats in holdings.items()
    ]
    return snapshot(list(nodes.values()), jobs)


def advice(rows, demand):
    return {one.name for one in jobs_to_end(rows, rows.nodes, demand, WAITING)}


def random_holdings(dice, sizes):
    left, holdings = dict(sizes), {}
    for number in range(dice.randint(3, 9)):
        gpus = dice.choice([1, 1, 2, 3, 4])
        roomy = [name for name in sizes if left[name] >= gpus]
        if chosen := dice.sample(roomy, min(len(roomy), dice.choice([1, 1, 1, 2, 3]))):
            holdings[f"job-{number}"] = [(name, gpus, dice.randint(1, 8) * gpus) for name in chosen]
            left |= {name: left[name] - gpus for name in chosen}
    return holdings


@pytest.mark.slow
def test_the_advice_is_as_short_as_brute_force_finds():
    lengths = set()
    for seed in range(150):
        dice = random.Random(seed)
        sizes = {f"n{number}": dice.choice([4, 8, 8]) for number in range(dice.randint(1, 4))}
        holdings = random_holdings(dice, sizes)
        demand = Demand(
            replicas=dice.choice([1, 1, 2, 3]), gpus=dice.choice([2, 4, 8]), cpus=dice.choice([0, 30, 50])
        )

        def fits_without(ended, sizes=sizes, holdings=holdings, demand=demand):
            return fits_now(fleet(sizes, {k: v for k, v in holdings.items() if k not in ended}).nodes, demand)

        every_set = (one for size in range(len(holdings) + 1) for one in combinations(holdings, size))
        fewest = next(filter(fits_without, every_set), ())
        ended = advice(fleet(sizes, holdings), demand)
        assert len(ended) == len(fewest), seed
        assert not ended or fits_without(ended), seed
        lengths.add(len(ended))
    assert lengths >= {0, 1, 2, 3, 4}


def test_of_equally_few_jobs_the_smallest_are_named():
    holdings = {"wide": [("a", 4, 1), ("b", 8, 1)], "small": [("c", 4, 1)]}
    assert advice(fleet(dict.fromkeys("abc", 8), holdings), Demand(gpus=8)) == {"small"}


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_node_with_too_many_jobs_to_try_every_set_still_gets_advice(replicas):
    holdings = {f"job-{number}": [("a", 1, 0)] for number in range(40)}
    assert len(advice(fleet({"a": 40}, holdings), Demand(gpus=12, replicas=replicas))) == 12 * replicas


def test_ending_the_holder_of_a_slice_frees_no_whole_card():
    mapped = Mapped(
        node_manifest(resources={GPU: "1", "nvidia.com/mig-1g.10gb": "7"}, labels={f"{GPU}.count": "2"}),
        pod("sliced", {"nvidia.com/mig-1g.10gb": "7"}),
        pod("whole", 1),
        pod("waiting", 1, on="", phase="Pending"),
    )
    rows, waiting = snapshot(**mapped_rows(mapped)), mapped.jobs["waiting"]
    assert [one.name for one in jobs_to_end(rows, rows.nodes, waiting.demand, waiting)] == ["whole"]
