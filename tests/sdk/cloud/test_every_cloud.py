"""What holds for every cloud."""

import hashlib
import math

import pytest

from gpufleet.errors import NoCapacity, ProviderError, Rejected, Uncertain
from gpufleet.sdk import protocols
from tests.fakes.server import WEB_PAGE, Reply
from tests.support.renting import LAUNCH_ID, launch, only_node, plan, soon

with_a_key = pytest.mark.parametrize("cloud", ["runpod", "lambda_cloud", "fluidstack", "vast"], indirect=True)


@pytest.fixture
def provider(cloud, folders):
    return cloud.provider(folders)


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def with_value(data, path, value):
    if not path:
        return value
    copy = data.copy()
    copy[path[0]] = with_value(data[path[0]], path[1:], value)
    return copy


def test_it_has_the_protocols_that_the_fleet_looks_for(provider):
    names = (
        "Sells",
        "Launches",
        "HandsOver",
        "Terminates",
        "TailsLogs",
        "OpensShell",
        "ReadsLoad",
        "Diagnoses",
    )
    assert [name for name in names if not isinstance(provider, getattr(protocols, name))] == []


def test_it_lists_one_pool_of_rented_machines_and_one_of_any_spot_ones(cloud, provider):
    assert not hasattr(provider, "queues")
    assert [(pool.payment, pool.queues, pool.max_nodes) for pool in provider.inventory(soon()).pools] == [
        ("rented", False, 1),
        *[("spot", False, 1)] * (cloud.type in ("aws", "vast")),
    ]


@with_a_key
def test_its_account_is_the_fingerprint_that_stored_leases_hold(cloud, provider):
    assert (
        provider.account() == hashlib.sha256(f"{cloud.base_url}\n{cloud.api_key}".encode()).hexdigest()[:16]
    )


def test_someone_elses_machine_is_listed_with_what_it_bills(cloud, provider):
    machine = cloud.add_machine("theirs")
    node = only_node(provider)
    assert (node.key, node.name, node.status, node.region) == (machine.id, "theirs", "ready", machine.region)
    assert (node.gpu_model, node.counts.used, node.cards[0].memory_gib) == ("H100-SXM", 8, 80)
    source = "list" if cloud.type == "aws" else "billed"
    assert (node.cost_per_hour, node.cost_source, node.rented) == (machine.per_hour, source, True)
    assert node.created_at.tzinfo
    assert node.launch_id is None


def test_a_launch_comes_back_with_its_id_and_the_users_name_until_torn_down(cloud, provider):
    planned = plan(provider)
    assert not cloud.calls_of("launch")
    launched = provider.submit(planned, soon())
    node = only_node(provider)
    assert (launched.kind, launched.key, launched.name) == ("node", node.key, "train")
    assert (node.name, node.launch_id) == ("train", LAUNCH_ID)
    assert node.cost_per_hour == pytest.approx(planned.offer.price_per_hour)
    assert "deleted" in provider.teardown_notes(node)[0]
    provider.terminate(node, soon())
    assert not cloud.machines
    assert provider.terminate(node, soon()) == []
    assert not provider.inventory(soon()).nodes


def test_a_long_name_does_not_cost_the_launch_id(provider):
    launch(provider, name="long-" * 40)
    assert only_node(provider).launch_id == LAUNCH_ID


@pytest.mark.parametrize("fault", [503, "drop", Reply(200, {}), Reply(200, WEB_PAGE)])
def test_a_launch_whose_answer_is_lost_is_made_once_and_can_be_found(cloud, provider, fault):
    cloud.fail("launch", fault, after=True)
    with pytest.raises(Uncertain):
        launch(provider)
    assert len(cloud.calls_of("launch")) == 1
    assert only_node(provider).launch_id == LAUNCH_ID


def test_selling_out_after_the_offer_is_no_capacity(cloud, provider):
    planned = plan(provider)
    cloud.set_stock(False)
    with pytest.raises(NoCapacity, match=planned.offer.gpu_model):
        provider.submit(planned, soon())
    assert not cloud.created
    # EC2 tells no stock, and Vast lists only what it has.
    stock = {"aws": {None}, "vast": set()}.get(cloud.type, {False})
    assert {offer.available for offer in provider.offers(soon(), 1)} == stock


@pytest.mark.parametrize("fault", [400, 401, "html"])
def test_any_other_refusal_of_a_launch_is_not_taken_for_no_capacity(cloud, provider, fault):
    cloud.fail("launch", fault)
    with pytest.raises(Rejected):
        launch(provider)
    assert len(cloud.calls_of("launch")) == 1


@pytest.mark.parametrize(("task", "reason"), [({"spot": True}, "spot"), ({"nodes": 2}, "one")])
def test_what_no_cloud_can_do_is_refused(provider, task, reason):
    with pytest.raises(Rejected, match=reason):
        plan(provider, next(it for it in provider.offers(soon()) if it.tier != "spot"), **task)


def test_ignored_fields_are_warned_about(provider):
    task = {
        "queue": "q",
        "priority_class": "p",
        "fast_network": True,
        "config": {"kubernetes": {}},
        "gpus": 0.5,
    }
    warnings = " ".join(plan(provider, command=("true",), **task).warnings)
    for word in ("queue", "priority_class", "network_tier", "config.kubernetes", "0.5 GPUs"):
        assert word in warnings
    assert plan(provider, command=("true",)).warnings == ()


@pytest.mark.parametrize("fault", [500, 429, "drop", "html", Reply(404, WEB_PAGE), Reply(200, WEB_PAGE)])
def test_a_teardown_that_did_not_get_through_is_neither_done_nor_final(cloud, provider, fault):
    cloud.add_machine("stays")
    node = only_node(provider)
    cloud.fail("terminate", fault, times=math.inf)
    with pytest.raises(ProviderError) as caught:
        provider.terminate(node, soon())
    assert not isinstance(caught.value, Rejected)
    assert only_node(provider).cost_per_hour == node.cost_per_hour
    cloud.heal()
    provider.terminate(node, soon())
    assert not cloud.machines


def test_a_teardown_ends_only_its_target(cloud, provider):
    first, second = cloud.add_machine("twin"), cloud.add_machine("twin")
    provider.terminate(
        next(node for node in provider.inventory(soon()).nodes if node.key == second.id), soon()
    )
    assert list(cloud.machines) == [first.id]


@pytest.mark.parametrize(
    "fault", [401, 404, 410, 500, "html", Reply(200, {}), Reply(200, b"null"), Reply(200, b""), Reply(204)]
)
def test_an_error_is_never_an_empty_fleet(cloud, provider, fault):
    cloud.fail("list_machines", fault, times=math.inf)
    with pytest.raises(ProviderError):
        provider.inventory(soon())


def test_a_cdn_block_is_not_called_a_bad_key(cloud, provider):
    cloud.fail("list_machines", "html")
    with pytest.raises(ProviderError, match="blocked before reaching the API") as caught:
        provider.inventory(soon())
    assert "key" not in str(caught.value)


def test_an_unknown_status_is_shown_as_given_and_assumed_to_bill(cloud, provider):
    machine = cloud.add_machine("odd", status="frobnicating")
    node = only_node(provider)
    assert (node.status, node.raw_status, node.cost_per_hour) == ("unknown", "frobnicating", machine.per_hour)
    assert "terminate" in node.actions


@with_a_key
def test_a_record_with_only_an_id_is_listed_with_all_else_unknown(cloud, provider):
    cloud.odd_records.append({"id": "bare"})
    node = only_node(provider)
    assert (node.name, node.status, node.cards, node.cost_per_hour) == ("bare", "unknown", None, None)


@with_a_key
def test_a_record_with_no_id_makes_the_listing_partial(cloud, provider):
    cloud.add_machine("fine")
    cloud.odd_records += [None, {"name": "who"}]
    inventory = provider.inventory(soon())
    assert [node.name for node in inventory.nodes] == ["fine"]
    assert "2 machines" in inventory.partial


@with_a_key
def test_no_odd_value_in_any_field_hides_a_machine(cloud, provider):
    machine = cloud.add_machine("sample", status=cloud.starting)
    record = cloud.get_machine(None, machine.id)
    record = getattr(record, "body", None) or record.get("data", record)
    odd_values = (
        None,
        "\x1b[2J\ud800",
        -1,
        10**400,
        math.nan,
        True,
        [[]],
        {"a": {}},
        "0001-01-01T00:00:00+23:00",
    )
    changes = [(path, value) for path in paths_in(record) for value in odd_values if path != ("id",)]
    cloud.odd_records += [with_value(record, *change) | {"id": f"odd{n}"} for n, change in enumerate(changes)]
    inventory = provider.inventory(soon())
    assert len(inventory.nodes) == len(changes) + 1
    assert all(node.name.isprintable() and 0 < (node.cost_per_hour or 1) < 100 for node in inventory.nodes)


@with_a_key
def test_no_odd_value_in_any_field_breaks_the_prices(cloud, provider):
    provider.offers(soon())
    reply = cloud.calls_of("offers")[0].reply.body
    for path in [path for path in paths_in(reply) if len(path) > 1][:30]:
        for value in (None, -1, [{}]):
            cloud.fail("offers", Reply(200, with_value(reply, path, value)))
            assert all(offer.price_per_hour != 0 for offer in provider.offers(soon()))


@with_a_key
def test_the_account_follows_the_key_and_the_address_and_shows_neither(cloud, folders, tmp_path):
    (tmp_path / "other").write_text("api_key_of_another_account")
    same = {cloud.provider(folders, name).account() for name in ("one", "two")}
    others = [{"api_key_file": str(tmp_path / "other")}, {"base_url": f"{cloud.base_url}/other"}]
    assert len(same | {cloud.provider(folders, **other).account() for other in others}) == 3
    assert cloud.api_key not in same.pop()
    assert not cloud.calls


@pytest.mark.parametrize("form", ["NAME=KEY", 'export NAME="KEY"', "'KEY'", "# Ada's\nKEY  # until May"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@with_a_key
def test_a_key_file_in_a_shells_form_opens_the_account(cloud, provider, form, encoding):
    text = form.replace("KEY", cloud.api_key).replace("NAME", provider.vendor.keys.variables[0])
    cloud.key_file.write_text(f"{text}\n", encoding)
    cloud.add_machine("theirs")
    assert only_node(provider).name == "theirs"


def test_listings_share_one_connection(cloud, provider):
    provider.inventory(soon())  # Extras are fetched side by side, once.
    opened = len(cloud.connections)
    for _ in range(5):
        provider.inventory(soon())
    assert len(cloud.connections) == opened


@with_a_key
def test_an_unchanged_machine_gives_equal_rows(cloud, provider):
    machine = cloud.add_machine("steady")
    before = only_node(provider)
    assert only_node(provider) == before
    machine.name = "renamed"
    assert only_node(provider) != before


@with_a_key
def test_a_missing_key_is_an_error_of_the_listing(cloud, provider):
    cloud.key_file.write_text("\n")
    with pytest.raises(ProviderError, match="no API key"):
        provider.inventory(soon())


@with_a_key
def test_doctor_tells_what_the_key_may_read_and_changes_nothing(cloud, provider, folders):
    assert {check.outcome for check in cloud.provider(folders).checks(soon())} == {"ok"}
    cloud.fail("offers", 403)
    (warning,) = [check for check in provider.checks(soon()) if check.outcome != "ok"]
    assert (warning.outcome, "prices" in warning.finding) == ("warning", True)
    cloud.api_key = "rotated"
    last = list(provider.checks(soon()))[-1]
    assert (last.outcome, str(cloud.key_file) in last.fix) == ("failed", True)
    assert [call for call in cloud.changes() if "/gpufleet-probe/" not in call.path] == []


def test_random_faults_never_double_or_hide_a_machine(cloud, provider):
    offer = next(offer for offer in provider.offers(soon()) if offer.gpus)
    cloud.fail_at_random(seed=7, share=0.4)
    may_exist, must_exist = set(), set()
    for launch_id in (f"{number:012x}" for number in range(25)):
        try:
            provider.submit(plan(provider, offer, launch_id), soon())
            must_exist.add(launch_id)
        except Uncertain:
            may_exist.add(launch_id)
        except Rejected:
            pass
    cloud.heal()
    listed = [node.launch_id for node in provider.inventory(soon()).nodes]
    assert len(set(listed)) == len(listed) == len(cloud.created)
    assert must_exist <= set(listed) <= must_exist | may_exist
    assert must_exist
    assert may_exist
