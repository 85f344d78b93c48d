import pytest

from gpufleet.errors import ProviderError, Rejected
from gpufleet.providers.fluidstack import plugin
from tests.fakes.fluidstack import H100_PCIE, H100_SXM
from tests.fakes.server import WEB_PAGE, Reply
from tests.support.renting import launch, only_node, soon


@pytest.fixture
def provider(fluidstack, folders):
    return fluidstack.provider(folders)


def test_a_price_per_gpu_is_multiplied_by_the_count(fluidstack, provider):
    fluidstack.add_machine("four", "RTX_A6000_48GB", gpus=4)
    node = only_node(provider)
    offer = next(
        offer for offer in provider.offers(soon()) if offer.key == node.instance_type and offer.gpus == 4
    )
    assert (node.cost_per_hour, node.cost_per_gpu_hour) == (6.0, 1.5)
    assert (offer.price_per_hour, offer.price_per_gpu_hour, offer.gpu_memory_gib) == (6.0, 1.5, 48)


def test_sxm_and_pcie_cards_stay_distinct(provider):
    models = {offer.key: offer.gpu_model for offer in provider.offers(soon())}
    assert (models[H100_SXM], models[H100_PCIE]) == ("H100-SXM", "H100-PCIe")


def test_provisioning_is_starting_and_a_failed_machine_is_shown(fluidstack, provider):
    for status in ("provisioning", "failed", "terminated"):
        fluidstack.add_machine(status, status=status)
    statuses = {node.raw_status: node.status for node in provider.inventory(soon()).nodes}
    assert statuses == {"provisioning": "starting", "failed": "down"}


def test_every_page_is_read(fluidstack, provider):
    fluidstack.page_size = 2
    names = [fluidstack.add_machine(f"m{number}").name for number in range(5)]
    assert [node.name for node in provider.inventory(soon()).nodes] == names


def test_a_server_that_ignores_the_page_number_is_read_once(fluidstack, provider):
    fluidstack.fail("list_machines", Reply(200, [{"id": "only"}]), times=9)
    assert only_node(provider).key == "only"


def test_a_machine_that_slips_between_two_pages_is_not_taken_for_gone(fluidstack, provider):
    fluidstack.page_size = 2
    first, *others = [fluidstack.add_machine(f"m{number}") for number in range(3)]
    provider.inventory(soon())
    fluidstack.fail("list_machines", after=True, hook=lambda call: fluidstack.machines.pop(first.id))
    assert {machine.id for machine in others} <= {node.key for node in provider.inventory(soon()).nodes}


def test_a_machine_that_left_a_later_page_is_gone_however_its_id_is_refused(fluidstack, provider):
    fluidstack.page_size = 1
    stays, goes = fluidstack.add_machine("stays"), fluidstack.add_machine("goes")
    provider.inventory(soon())
    del fluidstack.machines[goes.id]
    fluidstack.fail("get_machine", 422)
    assert only_node(provider).key == stays.id


def test_a_stopped_machine_keeps_billing_and_starts_at_the_full_price(fluidstack, provider):
    machine = fluidstack.add_machine("napper")
    assert "keeps billing" in " ".join(provider.stop_notes(only_node(provider)))
    provider.stop(only_node(provider), soon())
    node = only_node(provider)
    assert (node.status, node.cost_per_hour, node.counts.unavailable) == ("stopped", 0.4, 8)
    assert node.actions == {"start", "terminate"}
    assert provider.start_price(node, soon()) == machine.per_hour
    provider.start(node, soon())
    assert only_node(provider).status == "ready"


def test_attached_volumes_are_listed_with_their_cost(fluidstack, provider):
    fluidstack.add_machine(
        "any", volumes=[{"id": "v1", "name": "data", "size_gb": 100, "cost_gb_hr": "0.001"}]
    )
    (volume,) = provider.inventory(soon()).volumes
    assert (volume.name, volume.attached, volume.cost_per_hour) == ("data", True, pytest.approx(0.1))


def test_a_validation_error_names_the_field(fluidstack, provider):
    fluidstack.fail("launch", Reply(422, {"detail": [{"loc": ["body", "region"], "msg": "not allowed"}]}))
    with pytest.raises(Rejected, match=r"body\.region: not allowed"):
        launch(provider)


@pytest.mark.parametrize("fault", [404, Reply(404, WEB_PAGE), Reply(200, WEB_PAGE)])
def test_signs_of_a_retired_api_are_called_so(fluidstack, provider, fault):
    fluidstack.fail("list_machines", fault)
    with pytest.raises(ProviderError, match="may be retired"):
        provider.inventory(soon())
    assert plugin.experimental


def test_no_answer_at_all_may_mean_a_retired_api(fluidstack, folders):
    provider = fluidstack.provider(folders, base_url=f"http://{fluidstack.ssh_host}:{fluidstack.ssh_port}")
    with pytest.raises(ProviderError, match=r"Cannot connect.*may be retired"):
        provider.inventory(soon())
