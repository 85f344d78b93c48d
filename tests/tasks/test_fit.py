import pytest

from gpufleet.model import Demand, Room, Slice, cards
from gpufleet.providers.kubernetes.nodes.index import Gaps
from gpufleet.tasks.fit import fits_now, largest_fit
from tests.lab.scheduling import Trial
from tests.support import rows
from tests.support.manifests import GPU, H100, Mapped, device, node, pod, resource_slice, thing

TEAM = {"key": "team", "value": "vision", "effect": "NoSchedule"}
MIG = "nvidia.com/mig-1g.10gb"


def fits(*manifests, gpus, gaps=None, **spec):
    mapped = Mapped(*manifests, pod("waits", gpus, on="", phase="Pending", **spec), gaps=gaps)
    return fits_now(mapped.nodes.values(), mapped.jobs["waits"].demand)


def test_we_agree_with_the_real_scheduler_on_random_fleets(cluster, namespace, folders):
    verdicts = [verdict for seed in range(6) for verdict in Trial(cluster, namespace, folders, seed).run()]
    assert [verdict for verdict in verdicts if verdict.we_say != verdict.scheduled] == []
    assert {verdict.scheduled for verdict in verdicts} == {True, False}


@pytest.mark.parametrize(
    ("gpus", "expected"), [(3, True), (4, False), ({MIG: "7"}, True), ({MIG: "8"}, False)]
)
def test_an_idle_split_card_is_open_only_as_slices(gpus, expected):
    mixed = node(resources={GPU: "3", MIG: "7"}, labels=H100 | {f"{GPU}.count": "4"}, taints=[TEAM])
    assert fits(mixed, gpus=gpus, tolerations=[TEAM]) is expected


@pytest.mark.parametrize(("gpus", "expected"), [(6, None), (7, False)])
def test_cards_whose_holders_cannot_be_read_are_never_open(gpus, expected):
    fleet = node(taints=[TEAM]), pod("seen", 2)
    assert fits(*fleet, gpus=gpus, tolerations=[TEAM], gaps=Gaps(pods="unreadable")) is expected


@pytest.mark.parametrize(("gpus", "expected"), [(3, True), (4, False)])
def test_on_a_time_sliced_node_a_request_counts_shares(gpus, expected):
    shared = node(resources={GPU: "10"}, labels=H100 | {f"{GPU}.count": "2", f"{GPU}.replicas": "5"})
    assert fits(shared, pod("holder", 7), gpus=gpus) is expected


@pytest.mark.parametrize(("count", "expected"), [(2, True), (3, False)])
def test_a_claim_counts_the_devices_of_its_node(count, expected):
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": count}}]
    claim = thing("resource.k8s.io/v1", "ResourceClaim", "c", spec={"devices": {"requests": requests}})
    fleet = node(resources={}, taints=[TEAM]), resource_slice("n", [device("0"), device("1")]), claim
    claims = [{"name": "gpu", "resourceClaimName": "c"}]
    assert fits(*fleet, gpus=0, resourceClaims=claims, tolerations=[TEAM]) is expected


def test_only_a_pod_that_tolerates_a_cordon_gets_past_it_and_none_onto_a_dead_node():
    anything = [{"operator": "Exists"}]
    assert fits(node(unschedulable=True), gpus=1) is False
    assert fits(node(unschedulable=True), gpus=1, tolerations=anything) is True
    assert fits(node(ready="Unknown"), gpus=1, tolerations=anything) is False


def test_replicas_are_packed_by_the_scarcest_resource():
    nodes = [rows.node("a", room=Room(cpus=0.3)), rows.node("b", free=1)]
    assert fits_now(nodes, Demand(replicas=4, gpus=1, cpus=0.1)) is True
    assert fits_now(nodes, Demand(replicas=5, gpus=1, cpus=0.1)) is False


def test_slices_whose_use_is_unknown_may_or_may_not_be_free():
    sliced = rows.node("a", slices=(Slice(name="mig-1g.10gb", total=7, used=None),))
    assert fits_now([sliced], Demand(gpus=1, slice="mig-1g.10gb")) is None


def test_the_largest_fit_is_on_one_owned_node_that_has_room():
    nodes = [
        rows.node("a", used=3, free=5),
        rows.node("b", used=4, free=4),
        rows.node("no-cpu", room=Room(cpus=0)),
        rows.node("rented", rented=True),
        rows.node("unread", gpu_model="L4", cards=cards(unknown=4)),
    ]
    assert largest_fit(nodes) == {"H100-SXM": 5, "L4": 0}
