import math
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError, RateLimited, Rejected
from gpufleet.providers.runpod import serverless
from gpufleet.providers.runpod.api import RUNPOD
from tests.fakes.runpod import H100, RTX_4090
from tests.fakes.server import Reply
from tests.support.renting import only_node, soon
from tests.support.waiting import wait_for


def facts(provider, node):
    return {fact.label: fact.value for fact in provider.describe(node, soon()).facts}


def test_a_pod_is_a_node_with_one_job_that_cannot_end_without_it(runpod, provider):
    runpod.add_machine("theirs", env={"HF_TOKEN": "hf_never_kept"})
    inventory = provider.inventory(soon())
    (node,), (job,) = inventory.nodes, inventory.jobs
    assert (job.status, job.nodes, job.gpus_held, job.actions) == (
        "running",
        (node.id,),
        8,
        {"logs", "shell"},
    )
    assert {card.jobs for card in node.cards} == {(job.id,)}
    assert "hf_never_kept" not in repr((inventory, facts(provider, node)))
    with pytest.raises(Rejected, match="Tear its machine down"):
        provider.terminate(job, soon())
    assert runpod.machines


def test_every_page_is_read(runpod, provider):
    runpod.page_size = 2
    names = [runpod.add_machine(f"m{number}").name for number in range(5)]
    assert [node.name for node in provider.inventory(soon()).nodes] == names


@pytest.mark.parametrize("cursor", ["same", None])
def test_pages_that_never_end_are_an_error(runpod, provider, cursor):
    page = {"pods": [], "pagination": {"hasNextPage": True, "nextCursor": cursor}}
    runpod.fail("list_machines", Reply(200, page), times=math.inf)
    with pytest.raises(ProviderError, match="never end"):
        provider.inventory(soon())


def test_410_is_a_retired_api(runpod, provider):
    runpod.fail("list_machines", 410)
    with pytest.raises(ProviderError, match="retired"):
        provider.inventory(soon())


def test_a_cluster_member_is_listed_and_a_stopped_pod_costs_only_its_storage(runpod, provider):
    runpod.add_machine("member", cluster={"id": "c1", "rank": 1})
    runpod.add_machine("stopped", status="EXITED", mounts={"persistent": {"size": 365, "path": "/workspace"}})
    member, stopped = provider.inventory(soon()).nodes
    assert (member.cost_per_hour, member.actions, "c1" in member.reason) == (35.12, {"shell"}, True)
    assert (stopped.cost_per_hour, stopped.counts.unavailable) == (pytest.approx(0.10), 8)


@pytest.mark.parametrize(("mounts", "cost"), [({}, 0), (None, None), ({"persistent": {"size": "?"}}, None)])
def test_a_stopped_pod_is_free_only_if_it_is_known_to_have_no_volume(runpod, provider, mounts, cost):
    runpod.add_machine("stopped", status="EXITED", mounts=mounts)
    node = only_node(provider)
    assert (node.cost_per_hour, node.cost_source) == (cost, None if cost is None else "list")
    assert ("volume" in provider.teardown_notes(node)[0]) == (cost is None)


def test_a_cpu_pod_has_no_cards(runpod, provider):
    runpod.add_machine("small", gpu=None, cpu={"id": "cpu3c", "vcpuCount": 2})
    assert only_node(provider).cards == ()


def test_a_pod_still_starting_tells_since_when_and_what_it_bills(runpod, provider):
    since = datetime.now(UTC) - timedelta(minutes=30)
    runpod.add_machine("slow", status="STARTING", cost=16, createdAt=since.isoformat(), startedAt=None)
    node = only_node(provider)
    assert (node.status, node.status_since, node.cost_per_hour) == ("starting", since, 16)
    assert "terminate" in node.actions


def test_pods_without_a_runtime_or_ports_are_listed_with_ssh_not_ready(runpod, provider):
    no_ssh = {"proxy": None, "direct": None}
    runpod.add_machine("a", runtime=None)
    runpod.add_machine("b", runtime={"ports": None}, ssh=no_ssh)
    nodes = provider.inventory(soon()).nodes
    assert [facts(provider, node)["SSH"] for node in nodes] == ["not ready", "not ready"]
    assert list(provider.readings(nodes, soon())) == []
    assert [node.fault for node in provider.inventory(soon()).nodes] == [None, None]


def test_load_and_address_come_from_each_pods_own_record(runpod, provider):
    runpod.add_machine("busy", gpus=2)
    readings = provider.readings([only_node(provider)], soon())
    assert [(each.index, each.load, each.memory_used_gib) for each in readings] == [(0, 90, 40), (1, 90, 40)]
    assert only_node(provider).address == runpod.ssh_host


def test_a_pod_that_lost_its_runtime_is_flagged_as_billed_with_unknown_load(runpod, provider):
    machine = runpod.add_machine("halted", gpus=1)
    list(provider.readings([only_node(provider)], soon()))
    machine.overrides["runtime"] = None
    (reading,) = provider.readings([only_node(provider)], soon())
    node = only_node(provider)
    assert (reading.load, node.cost_per_hour) == (None, 4.39)
    assert "billed" in node.fault
    machine.overrides.clear()
    list(provider.readings([node], soon()))
    assert only_node(provider).fault is None


def test_readings_keep_to_the_rate_budget_and_leave_room_for_a_teardown(runpod, folders):
    for number in range(100):
        runpod.add_machine(f"m{number}", gpus=1)
    provider = runpod.provider(folders, requests_per_second=0.001)
    nodes = provider.inventory(soon()).nodes
    assert next(provider.readings(nodes, soon())).node == nodes[0].id
    with pytest.raises(RateLimited):
        list(provider.readings(nodes, soon()))
    assert len(runpod.calls) == RUNPOD.burst // 2
    provider.terminate(nodes[0], soon())
    assert len(runpod.machines) == 99


def test_readings_say_why_none_could_be_made(runpod, provider):
    runpod.add_machine("any")
    runpod.fail("get_machine", 403)
    with pytest.raises(ProviderError, match="forbids"):
        list(provider.readings([only_node(provider)], soon()))


def test_credit_gives_the_hours_left(runpod, provider):
    runpod.add_machine("burning", cost=50)
    runpod.fail("get_limits", 403)
    assert provider.inventory(soon()).credit.hours_left == 10


def test_an_account_that_pays_afterwards_has_no_credit(runpod, provider):
    runpod.balance["billingMode"] = "POSTPAID"
    assert provider.inventory(soon()).credit is None


def test_network_volumes_have_a_price_and_say_whether_a_pod_has_them(runpod, provider):
    runpod.add_volume("used", 730)
    runpod.add_volume("forgotten", 2000)
    runpod.add_machine("any", mounts={"network": [{"volumeId": "used", "path": "/data"}]})
    used, forgotten = provider.inventory(soon()).volumes
    assert (used.attached, used.cost_per_hour) == (True, pytest.approx(0.07))
    assert (forgotten.attached, forgotten.cost_per_hour) == (False, pytest.approx(120 / 730))
    assert "used stays" in provider.teardown_notes(only_node(provider))[1]


def test_a_key_for_pods_alone_gives_a_whole_listing(runpod, provider):
    runpod.add_machine("any")
    for operation in ("get_balance", "list_volumes", "list_endpoints"):
        runpod.fail(operation, 403, times=math.inf)
    inventory = provider.inventory(soon())
    assert (len(inventory.nodes), inventory.credit, inventory.partial) == (1, None, None)


@pytest.mark.slow
def test_extras_that_hang_cost_neither_the_listing_nor_each_other(runpod, provider):
    runpod.add_machine("any")
    runpod.add_endpoint("chat")
    runpod.fail("get_balance", "hang", times=math.inf)
    wait_for(lambda: len(provider.inventory(Deadline(5)).jobs) == 2)


def test_endpoints_that_cannot_be_read_make_the_listing_partial(runpod, provider):
    runpod.fail("list_endpoints", 500, times=math.inf)
    assert "Serverless" in provider.inventory(soon()).partial
    runpod.heal()
    assert provider.inventory(soon()).partial is None


def test_a_refusal_that_is_not_about_access_does_not_mean_no_endpoints(runpod, provider):
    runpod.fail("list_endpoints", 422)
    assert "Serverless" in provider.inventory(soon()).partial


def test_a_volume_is_not_called_unused_while_endpoints_may_not_be_seen(runpod, provider):
    runpod.add_volume("models", 100)
    runpod.fail("list_endpoints", 403)
    assert [volume.attached for volume in provider.inventory(soon()).volumes] == [None]


def test_doctor_tells_how_to_add_the_sdk(provider, monkeypatch):
    monkeypatch.setattr(serverless, "has_sdk", lambda: False)
    (check,) = [check for check in provider.checks(soon()) if "queue depth" in check.finding]
    assert (check.outcome, "pipx inject gpufleet runpod" in check.fix) == ("ok", True)


@pytest.mark.slow
def test_an_endpoint_is_a_job_with_its_queue_depth_from_the_sdk(runpod, folders, monkeypatch):
    monkeypatch.setenv(serverless.QUEUE_URL_VARIABLE, f"{runpod.base_url}/queues")
    runpod.add_endpoint("chat", running=2, in_queue=17)

    def with_depth():
        return [job for job in runpod.provider(folders).inventory(soon()).jobs if "?" not in job.reason]

    (job,) = wait_for(with_depth)
    assert (job.kind, job.status, job.gpus, job.cost_per_hour) == ("Serverless", "running", 2, None)
    assert job.reason == "2 workers running, 17 in queue"


def test_the_key_of_another_base_url_is_never_given_to_the_sdk(runpod, provider, monkeypatch):
    asked = []
    monkeypatch.setattr(serverless, "_ask_sdk", lambda *arguments: asked.append(arguments))
    runpod.add_endpoint("chat")
    (job,) = provider.inventory(soon()).jobs
    assert (job.raw_status, job.reason, asked) == ("scaled to zero", "0 workers running, queue ?", [])


def test_both_tiers_are_offered_at_the_size_asked_for(provider):
    offers = {(offer.key, offer.tier): offer for offer in provider.offers(soon(), 4)}
    assert {key: offer.price_per_hour for key, offer in offers.items()} == {
        (H100, "secure"): 17.56,
        (RTX_4090, "secure"): 2.80,
        (RTX_4090, "community"): 1.60,
    }
    assert (offers[H100, "secure"].region, offers[H100, "secure"].stock) == ("US-KS-2", "low")
    assert [offer.key for offer in provider.offers(soon(), 8)] == [H100]


def test_stop_says_what_is_wiped_and_start_what_it_will_cost(runpod, provider):
    runpod.add_machine("napper")
    notes = " ".join(provider.stop_notes(only_node(provider)))
    assert "container disk is wiped" in notes
    assert "$0.13 a day" in notes
    provider.stop(only_node(provider), soon())
    node = only_node(provider)
    runpod.set_price(5)
    assert (node.status, node.actions, provider.start_price(node, soon())) == (
        "stopped",
        {"start", "terminate"},
        40,
    )
    with pytest.raises(Rejected, match="cannot stop"):
        provider.stop(node, soon())
    provider.start(node, soon())
    assert only_node(provider).status == "ready"
