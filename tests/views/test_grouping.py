import pytest

from gpufleet.views import GROUP_KEYS
from gpufleet.views.context import ViewContext
from gpufleet.views.groups import groups_of
from tests.support.rows import job, node, snapshot

SHARED = node("shared", used=2, free=6, holder="llama", load=80, cost_per_hour=16.0)
UNPRICED = node("desk", used=4, free=0, holder="asr", load=20, gpu_model="L4")
RENTED = node("rented", used=1, free=0, provider="cloud", rented=True, owner="vision", cost_per_hour=3.0)
FLEET = snapshot(
    [SHARED, UNPRICED, RENTED],
    [
        job("llama", [SHARED], owner="speech", namespace="ml"),
        job("asr", [UNPRICED], owner="speech", namespace="ml"),
        job("sweep", status="queued", gpus=8, owner="evals"),
    ],
)


def group_by(fleet, key, filter_text=""):
    return groups_of(ViewContext(fleet, filter_text), key)


def by_name(*how):
    return {group.name: group for group in group_by(*how)}


def test_an_owner_has_their_share_of_each_node_with_unpriced_gpus_beside_it():
    speech = by_name(FLEET, "owner")["speech"]
    assert (speech.gpus, speech.cost_per_hour, speech.gpus_unpriced, speech.jobs) == (6, 4.0, 4, 2)
    assert speech.load == pytest.approx(40)


def test_a_rented_machine_is_its_owners_even_with_no_job():
    assert by_name(FLEET, "owner")["vision"].cost_per_hour == 3.0


def test_queued_gpus_are_not_held():
    evals = by_name(FLEET, "owner")["evals"]
    assert (evals.gpus, evals.gpus_queued) == (0, 8)


def test_a_group_with_no_price_and_no_reading_is_unknown():
    assert by_name(FLEET, "model")["L4"].cost_per_hour is None
    assert by_name(FLEET, "provider")["cloud"].load is None


@pytest.mark.parametrize("key", GROUP_KEYS)
def test_groups_add_up_to_the_totals(key):
    groups, totals = group_by(FLEET, key), FLEET.totals
    assert sum(it.gpus for it in groups) == totals.gpus
    assert sum(it.gpus_unpriced for it in groups) == totals.gpus_unpriced
    assert sum(it.cost_per_hour or 0 for it in groups) == pytest.approx(totals.cost_per_hour)


def test_a_card_that_two_processes_share_is_paid_for_once():
    host = node("box", used=1, free=0, cost_per_hour=2.0)
    groups = group_by(snapshot([host], [job("a", [host], owner="a"), job("b", [host], owner="b")]), "owner")
    assert [it.cost_per_hour for it in groups] == [1.0, 1.0]


def test_cards_of_a_job_that_is_filtered_out_are_not_called_unheld():
    assert by_name(FLEET, "owner", "status:ready")["(not held)"].gpus == 6
