import math
import time
from datetime import UTC, datetime

import pytest

from gpufleet.errors import Rejected
from gpufleet.providers.lambda_cloud.provider import REQUESTS_PER_LAUNCH
from tests.fakes.lambda_cloud import A10, CPU_ONLY, H100_8
from tests.fakes.server import Reply
from tests.support.renting import LAUNCH_ID, launch, only_node, plan, soon


@pytest.fixture
def provider(lambda_cloud, folders):
    return lambda_cloud.provider(folders)


def test_offers_are_in_dollars_for_the_whole_machine_per_region(provider):
    offers = {(offer.key, offer.region): offer for offer in provider.offers(soon())}
    big, small = offers[H100_8, "us-east-1"], offers[A10, "us-west-1"]
    assert (big.gpu_model, big.gpus, big.price_per_hour, big.price_per_gpu_hour) == (
        "H100-SXM",
        8,
        36.72,
        4.59,
    )
    assert (small.gpu_model, small.gpu_memory_gib, small.cpus, small.available) == ("A10", 24, 26, True)
    assert offers["gpu_1x_h100_pcie", "us-west-3"].gpu_model == "H100-PCIe"
    assert (offers[CPU_ONLY, "us-east-1"].gpus, offers[CPU_ONLY, "us-east-1"].gpu_model) == (0, None)


def test_a_terminating_machine_still_counts_and_gets_no_second_terminate(lambda_cloud, provider):
    lambda_cloud.lingers = True
    lambda_cloud.add_machine("going")
    provider.terminate(only_node(provider), soon())
    node = only_node(provider)
    assert (node.status, node.cost_per_hour, node.actions) == ("terminating", 36.72, frozenset())
    provider.terminate(node, soon())
    assert len(lambda_cloud.calls_of("terminate")) == 1


def test_a_terminated_machine_is_gone_and_an_unhealthy_one_bills(lambda_cloud, provider):
    lambda_cloud.add_machine("gone", status="terminated")
    lambda_cloud.add_machine("ill", status="unhealthy")
    node = only_node(provider)
    assert (node.name, node.status, node.counts.unavailable, node.cost_per_hour) == ("ill", "down", 8, 36.72)


def test_a_404_of_the_route_is_not_taken_for_a_machine_that_is_gone(lambda_cloud, provider):
    lambda_cloud.add_machine("stays")
    lambda_cloud.fail("terminate", 404)
    with pytest.raises(Rejected):
        provider.terminate(only_node(provider), soon())


def test_the_id_is_returned_before_any_listing_and_a_429_on_the_next_is_waited_out(lambda_cloud, provider):
    lambda_cloud.fail("list_machines", 429, times=2)
    launched = launch(provider)
    assert lambda_cloud.calls[-1].operation == "launch"
    assert only_node(provider).key == launched.key


@pytest.mark.slow
def test_launches_are_spaced_further_apart_than_other_requests(lambda_cloud, folders):
    provider = lambda_cloud.provider(folders, requests_per_second=REQUESTS_PER_LAUNCH * 2)
    planned, began = plan(provider), time.monotonic()
    for _ in range(3):
        provider.submit(planned, soon())
    assert time.monotonic() - began >= 1


def test_a_quota_is_reported_with_lambdas_suggestion(lambda_cloud, provider):
    error = {"code": "global/quota-exceeded", "message": "Over quota.", "suggestion": "Ask support."}
    lambda_cloud.fail("launch", Reply(400, {"error": error}))
    with pytest.raises(Rejected, match=r"Over quota.*Ask support"):
        launch(provider)


def test_labels_become_tags_where_lambda_allows(provider):
    labels = {"owner": "vision", "Not_A_Tag": "x", "gpufleet-launch-id": "mine"}
    planned = plan(provider, labels=labels, command=("true",))
    provider.submit(planned, soon())
    node = only_node(provider)
    assert (node.owner, node.labels, node.launch_id) == ("vision", {"owner": "vision"}, LAUNCH_ID)
    assert "Not_A_Tag" in planned.warnings[0]


def test_age_counts_from_first_health_or_first_sight_across_runs(lambda_cloud, folders):
    lambda_cloud.add_machine("old", first_healthy="2026-01-01T00:00:00Z")
    lambda_cloud.add_machine("undated")
    first, later = (
        [node.created_at for node in lambda_cloud.provider(folders).inventory(soon()).nodes] for _ in "12"
    )
    assert first == later
    assert first[0] == datetime(2026, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("damage", [b"{", b'{"version": 1, "times": {"a": "2026-01-01T00:00:00"}}', b"\xff"])
def test_a_damaged_file_of_ages_does_not_cost_the_listing(lambda_cloud, provider, folders, damage):
    lambda_cloud.add_machine("any")
    folders.state.mkdir()
    (folders.state / "first-seen.json").write_bytes(damage)
    assert only_node(provider).created_at


def test_filesystems_are_volumes_of_unknown_price_that_outlive_a_teardown(lambda_cloud, provider):
    lambda_cloud.add_filesystem("datasets", in_use=True)
    lambda_cloud.add_machine("any", file_system_names=["datasets"])
    inventory = provider.inventory(soon())
    (volume,) = inventory.volumes
    assert (volume.name, volume.attached, volume.size_gb, volume.cost_per_hour) == (
        "datasets",
        True,
        250,
        None,
    )
    assert "datasets stays" in provider.teardown_notes(inventory.nodes[0])[1]
    assert "jupyter-token" not in repr(inventory)


def test_unreadable_filesystems_do_not_cost_the_listing(lambda_cloud, provider):
    lambda_cloud.add_machine("any")
    lambda_cloud.fail("list_filesystems", 500, times=math.inf)
    inventory = provider.inventory(soon())
    assert (len(inventory.nodes), inventory.partial) == (1, None)
