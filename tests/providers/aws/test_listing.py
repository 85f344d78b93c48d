import math

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError, Rejected
from tests.fakes.aws import GP3_PER_MONTH, H100_8, L40S, OTHER_REGION, REGION
from tests.support.command import write_config
from tests.support.renting import only_node, soon
from tests.support.spending import LAUNCH, configure, id_of, next_run, reap, said_of, states


def disk_of(size):
    return {
        "BlockDeviceMapping.1.DeviceName": "/dev/sda1",
        "BlockDeviceMapping.1.Ebs.VolumeSize": size,
        "BlockDeviceMapping.1.Ebs.VolumeType": "gp3",
        "BlockDeviceMapping.1.Ebs.DeleteOnTermination": "false",
    }


def reservation(aws, key, unused, **fields):
    record = {
        "capacityReservationId": key,
        "ownerId": aws.account,
        "instanceType": H100_8,
        "availabilityZone": f"{REGION}c",
        "totalInstanceCount": 4,
        "availableInstanceCount": unused,
        "instanceMatchCriteria": "open",
        "state": "active",
    }
    aws.reservations.setdefault(REGION, []).append(record | fields)


def test_cards_are_counted_for_each_kind_of_instance_and_other_servers_are_left_out(aws, provider):
    expected = {
        "p4d.24xlarge": ("A100-40GB-SXM", 8),
        "p4de.24xlarge": ("A100-80GB-SXM", 8),
        "p5en.48xlarge": ("H200", 8),
        "g5.12xlarge": ("A10G", 4),
        "g7e.2xlarge": ("RTX-PRO-6000", 1),
        "g6f.large": ("L4", 0),
        "trn1.32xlarge": ("Trainium", 16),
    }
    for kind in (*expected, "m5.large", "i3.large"):
        aws.add_machine(kind, kind)
    nodes = provider.inventory(soon()).nodes
    assert {node.name: (node.gpu_model, node.counts.total) for node in nodes} == expected
    assert all(node.has_gpus and node.cost_per_hour is None for node in nodes)


def test_a_machine_is_listed_though_no_price_or_type_can_be_read(aws, provider):
    aws.add_machine("costly")
    aws.allowed = {"ec2:DescribeInstances"}
    node = only_node(provider)
    assert (node.cards, node.cost_per_hour, "terminate" in node.actions) == (None, None, True)
    said = {
        check.finding.split(":")[0]: check.fix for check in provider.checks(soon()) if check.outcome != "ok"
    }
    assert "pricing:GetProducts" in said["Cannot read prices"]


def test_doctor_names_the_region_whose_reservations_cannot_be_read(aws, folders):
    aws.denied = {(OTHER_REGION, "ec2:DescribeCapacityReservations")}
    checks = aws.provider(folders, regions=[REGION, OTHER_REGION]).checks(soon())
    (warning,) = (it for it in checks if it.finding.startswith("Cannot read"))
    assert warning.finding.startswith(f"Cannot read capacity reservations: in {OTHER_REGION}: ")
    assert "ec2:DescribeCapacityReservations" in warning.fix


def test_prices_are_on_demand_and_spot_and_only_spot_ones_are_asked_again(aws, provider, folders):
    offers = {(it.key, it.tier): it.price_per_hour for it in provider.offers(soon())}
    assert offers[H100_8, "on-demand"] == 55.04
    assert offers[H100_8, "spot"] == pytest.approx(55.04 * 0.4)
    assert {key for key, _ in offers} == set(aws.products)
    aws.calls.clear()
    assert len(aws.provider(folders).offers(soon())) == len(offers)
    assert [call.action for call in aws.calls] == ["GetCallerIdentity", "DescribeSpotPriceHistory"]
    for path in folders.cache.rglob("*.json"):
        path.write_bytes(b'[1, 0, {"p5')
    assert len(aws.provider(folders).offers(soon())) == len(offers)


def test_without_regions_all_that_are_enabled_are_read(aws, folders):
    aws.add_machine("far", L40S, region=OTHER_REGION)
    node = only_node(aws.provider(folders, regions=[]))
    assert (node.region, node.cost_per_hour) == (OTHER_REGION, 1.861)
    asked = {call.region for call in aws.calls_of("list_machines")}
    assert asked == {REGION, OTHER_REGION, "eu-west-1"}


def test_a_silent_region_makes_the_listing_partial_and_its_machines_stay(aws, folders):
    provider = aws.provider(folders, regions=[REGION, OTHER_REGION])
    aws.add_machine("near"), aws.add_machine("far", region=OTHER_REGION)
    assert provider.inventory(soon()).partial is None
    aws.silent_regions = {OTHER_REGION}
    listing = provider.inventory(Deadline(8))
    assert f"{OTHER_REGION} cannot be read" in listing.partial
    assert [(it.name, it.status, it.cost_per_hour) for it in listing.nodes] == [
        ("near", "ready", 55.04),
        ("far", "unknown", 55.04),
    ]


def test_the_first_region_may_be_the_silent_one(aws, folders):
    aws.add_machine("far", region=OTHER_REGION)
    aws.silent_regions = {REGION}
    listing = aws.provider(folders, regions=[REGION, OTHER_REGION]).inventory(Deadline(10))
    assert ([it.name for it in listing.nodes], f"{REGION} cannot be read" in listing.partial) == (
        ["far"],
        True,
    )


def test_a_machine_keeps_the_price_of_its_launch_while_the_price_list_cannot_be_read(
    account, home, hosts, run
):
    account.run_on(hosts.start_vm("192.0.2.7", gpus=8))
    run(*LAUNCH)
    for path in home.glob(".cache/gpufleet/**/*-gpu.json"):
        path.unlink()
    account.allowed = {"ec2:DescribeInstances"}
    assert [node.cost_per_hour for node in next_run().nodes] == [55.04]


def test_a_teardown_is_confirmed_while_another_region_fails(aws, home, run, brisk):
    aws.regions = [OTHER_REGION, REGION]
    configure(home, aws)
    machine, refuse = aws.add_machine("near"), aws.check_access

    def check_access(call):
        aws.allowed = set() if call.region == OTHER_REGION else None
        refuse(call)

    aws.check_access = check_access
    assert "near is gone" in run("down", id_of(aws, machine), "--yes", expect=None).err
    assert not aws.machines


def test_a_region_that_is_no_longer_read_does_not_end_its_leases(aws, home, run, clock):
    aws.regions = [REGION, OTHER_REGION]
    configure(home, aws)
    aws.add_machine("far", region=OTHER_REGION)
    run("lease", "far", "1h", "--yes")
    write_config(home, {"aws": aws.settings | {"regions": [REGION]}})
    clock.skip(days=3)
    next_run(clock)
    assert states(reap(clock)) == ["failed"]
    configure(home, aws)
    assert states(reap(clock)) == ["gone"]


def test_a_new_instance_that_drops_out_of_sight_is_not_called_gone(aws, provider):
    machine = aws.add_machine("new")
    node = only_node(provider)
    aws.unlisted.add(machine.id)
    provider.terminate(node, soon())
    assert (only_node(provider).key, provider.remains(node, soon())) == (
        machine.id,
        "EC2 does not list it yet",
    )


def test_what_bills_and_does_nothing_is_waste(account):
    account.add_machine("parked", status="stopped", form=disk_of(1000))
    for name, tags in (("ours", {"gpufleet-launch-id": "0" * 12}), ("theirs", {})):
        made = account.moto("CreateVolume", AvailabilityZone=f"{REGION}a", Size=500, VolumeType="gp3")
        account.set_tags(made.findtext("volumeId"), {"Name": name, **tags})
    reservation(account, "cr-unused", 3)
    reservation(account, "cr-full", 0)
    reservation(account, "cr-block", 1, reservationType="capacity-block")
    reservation(account, "cr-shared", 2, ownerId="1" * 12)
    reservation(account, "cr-over", 2, state="expired")
    reservation(account, "cr-web", 2, instanceType="m5.large")
    snapshot, per_gb = next_run(), GP3_PER_MONTH / 730
    found = {(it.kind, it.name.split()[0]): it.cost_per_hour for it in snapshot.problems}
    assert found == pytest.approx(
        {
            ("reservation", "cr-unused"): 3 * 55.04,
            ("reservation", "cr-block"): None,
            ("stopped", "parked"): 1000 * per_gb,
            ("stopped", "ours"): 500 * per_gb,
        },
        abs=1e-5,
    )
    assert snapshot.wasted_per_hour == pytest.approx(3 * 55.04 + 1500 * per_gb, abs=1e-3)
    assert "3 of 4 reserved machines (p5.48xlarge in us-east-1c) are unused" in said_of(
        snapshot, "reservation"
    )


def test_two_profiles_of_one_account_count_each_thing_once(aws, home):
    write_config(home, {"a": aws.settings, "b": aws.settings_of("other")})
    aws.add_machine("one")
    reservation(aws, "cr-1", 1)
    snapshot = next_run()
    assert (snapshot.totals.cost_per_hour, len(snapshot.reservations)) == (55.04, 1)


def test_a_launch_goes_first_to_the_zone_of_an_unused_reservation(account, run, hosts):
    account.run_on(hosts.start_vm("192.0.2.7"))
    reservation(account, "cr-1", 1)
    run(*LAUNCH)
    assert [call.zone for call in account.calls_of("launch")] == [f"{REGION}c"]


@pytest.mark.parametrize(
    ("tags", "fields", "owner"),
    [
        ({"aws:eks:cluster-name": "prod", "aws:autoscaling:groupName": "g"}, {}, "the EKS cluster prod"),
        ({"karpenter.sh/nodepool": "gpus"}, {}, "the Karpenter node pool gpus"),
        ({"kubernetes.io/cluster/kops": "owned"}, {}, "the Kubernetes cluster kops"),
        ({"aws:autoscaling:groupName": "serving"}, {}, "the Auto Scaling group serving"),
        ({"parallelcluster:cluster-name": "hpc"}, {}, "the ParallelCluster hpc"),
        ({}, {"operator": {"managed": "true", "principal": "ecs.amazonaws.com"}}, "ecs.amazonaws.com"),
    ],
)
def test_a_member_of_something_else_is_not_ended_and_the_refusal_names_its_owner(
    account, provider, run, tags, fields, owner
):
    account.add_machine("member", tags=tags, **fields)
    for command in (["down", "member"], ["stop", "member"], ["lease", "member", "1h"]):
        assert f"it belongs to {owner}" in run(*command, "--yes", expect=1).err
    node = only_node(provider)
    with pytest.raises(Rejected, match=owner):
        provider.terminate(node, soon())
    assert (account.changes(), node.ssh, node.cost_per_hour) == ([], None, 55.04)


def test_a_protected_machine_and_a_volume_that_stays_are_named(account, run):
    machine = account.add_machine("precious", form=disk_of(100))
    account.moto("ModifyInstanceAttribute", InstanceId=machine.id, DisableApiTermination_Value="true")
    said = run("down", "precious", "--yes", expect=1).err
    assert ("termination protection" in said, "stays, and keeps billing" in said) == (True, True)


def test_it_is_stopped_and_started_unless_there_is_no_capacity(account, run):
    machine = account.add_machine("box")
    assert "instance store is wiped" in run("stop", "box", "--yes").err
    account.set_stock(False)
    assert "EC2 has no p5.48xlarge left in us-east-1a" in run("start", "box", "--yes", expect=1).err
    account.set_stock(True)
    assert "$55.04/h" in run("start", "box", "--yes").err
    assert machine.status != "stopped"


def test_a_private_address_is_logged_in_to_only_when_the_config_says_so(aws, folders):
    aws.add_machine("inside", ipAddress=None)
    assert only_node(aws.provider(folders)).ssh is None
    assert only_node(aws.provider(folders, public_ip=False)).ssh.host == "127.0.0.1"


def test_a_throttled_read_is_repeated_and_a_lasting_failure_is_an_error(aws, provider, monkeypatch):
    monkeypatch.setattr("gpufleet.providers.aws.api.BACKOFF_SECONDS", 0)
    aws.add_machine("there")
    aws.fail("list_machines", 429, times=2)
    assert only_node(provider).name == "there"
    aws.fail("list_machines", 503, times=math.inf)
    with pytest.raises(ProviderError, match="AWS failed at DescribeInstances in us-east-1"):
        provider.inventory(soon())


def test_its_record_is_shown_as_ec2_has_it(account, run):
    machine = account.add_machine("box")
    assert f"InstanceId: {machine.id}" in run("describe", "box", "--format", "yaml").out
