import pytest
from msgspec.structs import replace

from gpufleet.errors import Rejected
from gpufleet.model import Demand, Plan, Pool, ProviderState, Task
from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.launch.plan import Destination, make_plan
from gpufleet.tasks.policy import Policy
from gpufleet.tasks.ranking import rank
from gpufleet.tasks.request import LaunchRequest
from tests.support import manifests
from tests.support.analysis import CLUSTER, RENTED, mapped_rows
from tests.support.manifests import GPU, H100, PRODUCT, Mapped
from tests.support.rows import node, offer, snapshot

OWN = ProviderState(name="prod", type="cluster", status="ok", can_launch=True, pools=[CLUSTER])
CLOUD = ProviderState(name="cloud", type="shop", status="ok", can_launch=True, pools=[RENTED])
OFFERS = [
    offer("H100-SXM", 30.0, 8),
    offer("H100-PCIe", 24.0, 8),
    offer("H100-NVL", 20.0, 8, available=False),
    offer("H100-SXM", 9.0, 8, tier="spot"),
    offer("H100-SXM", 1.0, 8, source="cache", region="old"),
    offer("A100-80GB-SXM", 12.0, 8),
]
TEAM = {"key": "team", "value": "vision", "effect": "NoSchedule"}


def task(gpus=8, model="H100", **more):
    return Task(name="train", image="app", gpus=gpus, gpu_model=model, **more)


def ranked(*tasks, free=8, providers=(OWN, CLOUD), policy=None, planner=None, **request):
    fleet = snapshot(
        [node("n", used=8 - free, free=free, cost_per_hour=80.0)], providers=providers, offers=OFFERS
    )
    return rank(LaunchRequest(tasks=tasks, **request), fleet, policy or Policy(), planner)


def prices(candidates):
    return [(one.price_per_hour, one.outlook) for one in candidates]


def reasons(ranking):
    return {one.provider: one.reason for one in ranking.ruled_out}


def test_own_free_cards_come_first_then_live_stock_by_price_then_a_queue():
    assert prices(ranked(task()).candidates) == [(80, "now"), (24, "now"), (30, "now")]
    full = ranked(task(), free=5)
    assert prices(full.candidates) == [(24, "now"), (30, "now"), (80, "queue")]
    assert prices(full.sold_out) == [(20, "sold out")]


def test_spot_is_a_candidate_only_when_asked_for():
    assert ranked(task(spot=True), free=0).candidates[0].price_per_hour == 9


def test_an_instance_type_does_not_waive_the_gpu_that_was_asked_for():
    assert prices(ranked(task(model="A100", instance_type="8xA100-80GB-SXM")).candidates) == [(12, "now")]
    assert not ranked(task(model="H100", instance_type="8xA100-80GB-SXM")).candidates


def test_alternatives_go_by_price_unless_they_are_ordered():
    either = task(), task(model="A100")
    assert ranked(*either, free=0).candidates[0].price_per_hour == 12
    assert ranked(*either, free=0, ordered=True).candidates[0].price_per_hour == 24


def test_a_price_limit_caps_rent_and_lets_own_cards_pass():
    ranking = ranked(task(), max_price=10)
    assert prices(ranking.candidates) == [(80, "now")]
    assert reasons(ranking) == {"cloud": "$24.00/h is over the limit of $10.00/h"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"status": "stale", "error": "timed out"}, "timed out"),
        ({"status": "loading"}, "has not answered yet"),
        ({"can_launch": False}, "cannot launch"),
        ({"offers_error": "HTTP 500"}, "no live prices: HTTP 500"),
    ],
)
def test_a_provider_that_cannot_be_counted_on_is_ruled_out(changes, reason):
    assert reasons(ranked(task(), providers=[replace(CLOUD, **changes)])) == {"cloud": reason}


def test_every_provider_without_a_candidate_says_why():
    def refuse(task, offer):
        raise Rejected("It runs one node only")

    assert reasons(ranked(task(model="B200"))) == {
        "prod": "no node has 8x B200",
        "cloud": "sells no machine with 8x B200",
    }
    assert reasons(ranked(task(infra="shop"))) == {"prod": "the task asks for shop"}
    assert "one node only" in reasons(ranked(task(), planner=refuse))["cloud"]
    assert "allowed_providers" in reasons(ranked(task(), policy=Policy(allowed_providers=("prod",))))["cloud"]
    no_queue = [replace(OWN, pools=[Pool()])]
    assert reasons(ranked(task(), free=5, providers=no_queue)) == {
        "prod": "no room for 8x H100-SXM now (5 free)"
    }


def test_faulty_constraints_rule_out_only_their_own_provider():
    def plan(task, offer):
        demand = Demand(gpus=8, constraints=object()) if offer.owned else None
        return Plan(task=task, offer=offer, launch_id="0" * 12, request={}, demand=demand)

    ranking = ranked(task(), planner=plan)
    assert prices(ranking.candidates) == [(24, "now"), (30, "now")]
    assert "no attribute 'supply'" in reasons(ranking)["prod"]


def test_hidden_nodes_are_a_maybe():
    assert prices(ranked(task(), providers=[replace(OWN, nodes_hidden=True)]).candidates) == [(None, "maybe")]


def outlooks_on(wanted, *objects, **settings):
    fleet = snapshot(**mapped_rows(Mapped(*objects)))
    settings = KubernetesSettings(**settings)
    to = Destination(provider="k8s", settings=settings, context="lab", namespace="ml", nodes=fleet.nodes)
    ranking = rank(LaunchRequest(tasks=(wanted,)), fleet, Policy(), lambda *on: make_plan(*on, "0" * 12, to))
    return [candidate.outlook for candidate in ranking.candidates]


def test_the_outlook_is_that_of_the_pod_that_would_be_sent():
    reserved = manifests.node(taints=[TEAM])
    assert outlooks_on(task(), reserved) == ["queue"]
    assert outlooks_on(task(), reserved, pod_config={"spec": {"tolerations": [TEAM]}}) == ["now"]
    assert outlooks_on(task(), manifests.node(), pod_config={"spec": {"nodeSelector": {"a": "b"}}}) == [
        "queue"
    ]


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(H100 | {f"{GPU}.count": "2", f"{GPU}.replicas": "7"}, id="time-sliced"),
        pytest.param(
            {PRODUCT: f"{H100[PRODUCT]}-MIG-1g.10gb", "nvidia.com/mig.strategy": "single"}, id="MIG"
        ),
    ],
)
def test_a_launch_fits_where_the_scheduler_hands_out_parts_of_cards(labels):
    fleet = manifests.node(resources={GPU: "14"}, labels=labels), manifests.pod("holder", 11)
    assert [outlooks_on(task(gpus), *fleet) for gpus in (3, 4, 15)] == [["now"], ["queue"], []]


def own(*pools):
    return [replace(OWN, pools=pools)]


def test_a_full_pool_takes_a_job_only_if_it_queues_or_grows():
    assert prices(ranked(task(), free=0, providers=own(Pool(queues=True))).candidates) == [(80, "queue")]
    assert "no room" in reasons(ranked(task(), free=0, providers=own(Pool())))["prod"]
    growing = own(Pool(grows=("H100-SXM", "L4")))
    assert prices(ranked(task(), free=0, providers=growing).candidates) == [(80, "maybe")]
    (from_zero,) = ranked(task(1, "L4"), providers=growing).candidates
    assert (from_zero.offer.gpu_model, from_zero.offer.stock) == ("L4", "adds nodes")


def test_a_pool_limits_the_nodes_and_gpus_of_a_job():
    assert (
        "at most 2 nodes, not 3"
        in reasons(ranked(task(1, nodes=3), providers=own(Pool(max_nodes=2))))["prod"]
    )
    assert "quota of default is 4 GPUs" in reasons(ranked(task(), providers=own(Pool(gpus_limit=4))))["prod"]
    used = Pool(gpus_limit=16, gpus_used=12)
    assert "4 left of its quota" in reasons(ranked(task(), providers=own(used)))["prod"]
    assert prices(ranked(task(), providers=own(replace(used, queues=True))).candidates) == [(80, "queue")]
    assert prices(ranked(task(4), providers=own(used)).candidates) == [(40, "now")]


def test_one_provider_can_own_some_nodes_and_rent_others():
    pools = [Pool(name="held", payment="reserved"), RENTED, Pool(name="spare", payment="spot")]
    fleet = snapshot([node("n", provider="cloud")], providers=[replace(CLOUD, pools=pools)], offers=OFFERS)
    found = rank(LaunchRequest(tasks=[task(spot=True)]), fleet, Policy()).candidates
    assert [(one.offer.pool, one.rent_per_hour) for one in found[:2]] == [("held", 0), ("spare", 9)]
    found = rank(LaunchRequest(tasks=[task()]), fleet, Policy()).candidates
    assert [(one.offer.pool, one.rent_per_hour) for one in found[:2]] == [("held", 0), ("default", 24)]


def test_a_task_that_names_a_pool_goes_to_its_nodes():
    nodes = [node("a", pools=("short",)), node("b", used=8, free=0, pools=("long",))]
    fleet = snapshot(nodes, providers=own(Pool(name="short"), Pool(name="long", queues=True)))

    def places(**wishes):
        found = rank(LaunchRequest(tasks=[task(**wishes)]), fleet, Policy()).candidates
        return [(one.offer.pool, one.outlook) for one in found]

    assert places() == [("short", "now"), ("long", "queue")]
    assert places(queue="long") == [("long", "queue")]
