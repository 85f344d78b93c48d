"""A node of several models, whoever lists it."""

import pytest
from msgspec.structs import replace

from gpufleet.catalogs.gpus import with_rates
from gpufleet.fleet.team.metering import shares_of
from gpufleet.model import Demand, Gpu, Task, job_id
from gpufleet.tasks.fit import fits_now, largest_fit
from gpufleet.tasks.matching import suitable_parts
from tests.support.plugins import inventory
from tests.support.rows import job, node, snapshot

RATES = {"H100": 3, "L4": 0.5}


def mixed(rates=RATES):
    held = Gpu(index=0, state="used", model="L4", jobs=(job_id("prod", "small"),))
    cards = (held, Gpu(index=1, state="free", model="L4"), *(Gpu(index=at, state="free") for at in (2, 3)))
    return with_rates(node("a", cards=cards), rates)


@pytest.mark.parametrize(
    ("gpus", "model", "fits"),
    [(1, "L4", True), (2, "L4", False), (2, "H100", True), (3, None, False), (1, "T4", False)],
)
def test_a_replica_fits_on_cards_of_one_model(gpus, model, fits):
    assert fits_now([mixed()], Demand(gpus=gpus, gpu_model=model)) is fits


def test_the_largest_job_is_by_model():
    assert largest_fit([mixed()]) == {"L4": 1, "H100-SXM": 2}


def test_where_a_job_cannot_choose_its_cards_every_one_must_suit():
    host = replace(mixed(), any_card=True)
    assert list(suitable_parts(host, Task(name="a", gpus=1, gpu_model="H100"), in_slices=False)) == []
    assert list(suitable_parts(host, Task(name="a", gpus=3), in_slices=False)) == [host]


@pytest.mark.parametrize(
    ("rates", "by_model", "by_owner", "unpriced"),
    [
        (RATES, {"H100-SXM": 6, "L4": 1}, [0.5, 6.5], 0),
        ({"L4": 0.5}, {"H100-SXM": None, "L4": 1}, [0.5, 0.5], 2),
    ],
)
def test_totals_groups_and_jobs_add_up_at_each_cards_own_rate(
    run, canned, rates, by_model, by_owner, unpriced
):
    host = mixed(rates)
    canned(prod=inventory(host, jobs=[job("small", [host], owner="ana")]))
    listing = run("--once", "--format", "json").json
    assert (listing["totals"]["cost_per_hour"], listing["totals"]["gpus_unpriced"]) == (
        sum(by_owner),
        unpriced,
    )
    assert listing["jobs"][0]["cost_per_hour"] == 0.5
    models, owners = (run("--group-by", key, "--format", "json").json["groups"] for key in ("model", "owner"))
    assert {group["name"]: group["cost_per_hour"] for group in models} == by_model
    assert sorted(group["cost_per_hour"] for group in owners) == by_owner


def test_a_bill_is_split_as_the_rates_are():
    billed = replace(mixed(), cost_per_hour=14)
    assert [billed.cost_of(card) for card in billed.cards] == [1, 1, 6, 6]


def test_usage_is_metered_by_model():
    host = mixed()
    shares = shares_of(host, snapshot([host], [job("small", [host])]), "source")
    found = [(it.job and it.job.name, it.holder.model, it.rate.cost) for it in shares]
    assert found == [("small", "L4", 0.5), (None, "L4", 0.5), (None, "H100-SXM", 6)]


def test_used_cards_of_a_job_that_cannot_be_seen_are_metered_as_held():
    host = node("a", used=3, free=5, cost_per_hour=8.0)
    found = [(it.holder.state, it.rate.cost) for it in shares_of(host, snapshot([host]), "source")]
    assert found == [("held", 3), ("free", 5)]
