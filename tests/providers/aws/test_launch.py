import json
import re
import subprocess

import pytest

from gpufleet.errors import NoCapacity, NotOffered, Rejected, Uncertain
from tests.fakes.aws import H100_8, OTHER_REGION, REGION
from tests.lab.moto import IMAGES
from tests.support.command import write_config
from tests.support.renting import launch, soon
from tests.support.requirements import REPOSITORY
from tests.support.spending import LAUNCH, configure, next_run, outcomes, reap, states


@pytest.fixture
def host(account, hosts):
    account.run_on(host := hosts.start_vm("192.0.2.7", gpus=8))
    return host


def offer(provider, tier="on-demand"):
    return next(it for it in provider.offers(soon()) if (it.key, it.tier) == (H100_8, tier))


def zones(aws):
    return [call.zone[-1] for call in aws.calls_of("launch")]


def open_ports(aws):
    groups = aws.moto("DescribeSecurityGroups").iterfind("securityGroupInfo/item")
    rules = (
        it
        for group in groups
        if "gpufleet" in group.findtext("groupName")
        for it in group.find("ipPermissions")
    )
    return [(int(it.findtext("fromPort")), it.findtext("ipRanges/item/cidrIp")) for it in rules]


def test_no_capacity_is_a_definite_answer_and_the_next_zone_is_tried(aws, provider):
    aws.full_zones = {f"{REGION}a", f"{REGION}b"}
    launch(provider, offer(provider))
    (machine,) = aws.created
    assert (zones(aws), machine.request["ImageId"]) == (["a", "b", "c"], IMAGES["x86_64"])
    assert len({call.form["ClientToken"] for call in aws.calls_of("launch")}) == 3


@pytest.mark.parametrize("fault", [500, "drop"])
def test_no_zone_is_tried_after_an_unclear_answer(aws, provider, fault):
    aws.fail("launch", fault, after=True)
    with pytest.raises(Uncertain):
        launch(provider, offer(provider))
    assert zones(aws) == ["a"]


def test_a_full_region_gives_way_to_the_next(aws, home, host, run):
    aws.regions = [REGION, OTHER_REGION]
    configure(home, aws)
    aws.full_zones = {REGION + zone for zone in "abcdef"}
    assert f"Launched train: 8x H100-SXM on aws ({OTHER_REGION})" in run(*LAUNCH).err
    assert outcomes(run) == [("launch", "refused"), ("launch", "active")]


@pytest.mark.parametrize(("tier", "code"), [("on-demand", "L-417A185B"), ("spot", "L-7212CCBC")])
def test_a_quota_is_named_with_where_to_raise_it(aws, provider, tier, code):
    aws.vcpu_quota = 0
    page = f"https://{REGION}.console.aws.amazon.com/servicequotas/home/services/ec2/quotas/{code}"
    with pytest.raises(NotOffered, match=f"192 vCPUs.*{page}"):
        launch(provider, offer(provider, tier))
    assert len(zones(aws)) == 1
    assert any(
        check.outcome == "warning" and "is 0 vCPUs" in check.finding for check in provider.checks(soon())
    )


def test_the_confirmation_says_what_is_opened_and_only_that_is(account, host, home, run):
    said = run(*LAUNCH).err
    assert f"public address, and port {account.ssh_port} (SSH) is opened to the whole internet" in said
    assert ("poweroff" in said, "UserData" in account.created[0].request) == (False, False)
    write_config(home, {"aws": account.settings | {"ssh_from": ["203.0.113.0/24"]}})
    for name in ("second", "third"):
        assert "opened to 203.0.113.0/24" in run(*LAUNCH, "--name", name).err
    assert sorted(open_ports(account)) == [
        (account.ssh_port, "0.0.0.0/0"),
        (account.ssh_port, "203.0.113.0/24"),
    ]
    assert len({it.request["NetworkInterface.1.SecurityGroupId.1"] for it in account.created}) == 2


def test_a_group_that_was_left_without_its_rule_gets_it(aws, provider):
    def spoil(call):
        if call.action == "CreateSecurityGroup":
            aws.heal()
            aws.fail("other", "drop")

    chosen = offer(provider)
    aws.fail("other", times=99, after=True, hook=spoil)
    with pytest.raises(Rejected, match="Lost the connection"):
        launch(provider, chosen)
    assert (open_ports(aws), aws.created) == ([], [])
    launch(provider, chosen)
    assert len(open_ports(aws)) == 1


def test_settings_take_an_existing_subnet_group_and_key_and_nothing_else_is_made(aws, home, host, run, hosts):
    vpc = aws.moto("CreateVpc", CidrBlock="10.9.0.0/16").findtext(".//vpcId")
    subnet = aws.moto("CreateSubnet", VpcId=vpc, CidrBlock="10.9.1.0/24", AvailabilityZone=f"{REGION}b")
    group = aws.moto("CreateSecurityGroup", VpcId=vpc, GroupName="ours", GroupDescription="ours")
    aws.moto("CreateKeyPair", KeyName="team")
    host.authorize(hosts.key.with_suffix(".pub").read_text())
    own = {
        "subnet": subnet.findtext(".//subnetId"),
        "security_group": group.findtext("groupId"),
        "key_name": "team",
    }
    more = {"regions": [REGION, OTHER_REGION], "ssh_key": hosts.key, "public_ip": False}
    write_config(home, {"aws": aws.settings | own | more})
    said = run(*LAUNCH, "--follow", "--", "echo", "inside")
    assert f"no public address, and the security group {own['security_group']} decides" in said.err
    assert ("inside" in said.out, "rents the next best" in said.err) == (True, False)
    sent = aws.created[0].request
    names = ("NetworkInterface.1.SubnetId", "NetworkInterface.1.SecurityGroupId.1", "KeyName")
    assert [sent[name] for name in names] == list(own.values())
    assert [call.action for call in aws.changes()] == ["RunInstances"]


def test_the_image_is_found_by_name_where_its_parameter_cannot_be_read(aws, provider):
    aws.fail("image_parameter", 403)
    launch(provider, offer(provider))
    assert aws.created[0].request["ImageId"] == IMAGES["x86_64"]


def test_an_instance_that_ec2_loses_while_it_boots_is_not_said_to_bill(account, run):
    account.boots = False
    code = "Server.InsufficientInstanceCapacity"
    account.fail("get_machine", hook=lambda call: account.end(account.created[0], code))
    said = run(*LAUNCH, expect=1).err
    assert ("then had no capacity for it. Nothing bills" in said, "It bills" in said) == (True, False)
    assert (outcomes(run), list(next_run().nodes)) == ([("launch", "ended")], [])


def test_labels_become_tags_where_a_guest_can_still_read_them(aws, provider):
    labels = {"team": "vision", "app.kubernetes.io/name": "x", "Name": "other", "gpufleet-lease": "mine"}
    launch(provider, offer(provider), labels=labels, lease_seconds=60, disk_gib=700.5)
    tags = aws.tags_of(aws.created[0])
    assert (tags.keys(), tags["Name"]) == ({"team", "owner", "Name", "gpufleet-launch-id"}, "train")
    assert aws.created[0].request["BlockDeviceMapping.1.Ebs.VolumeSize"] == "701"


def test_spot_takes_the_cheapest_zones_within_the_price_that_was_confirmed(account, host, run):
    account.full_zones = {f"{REGION}b"}
    said = run(*LAUNCH, "--spot", expect=1).err
    assert "EC2 has no p5.48xlarge (8x H100-SXM) left in us-east-1b" in said
    assert "Other zones start at $24.77/h" in said
    account.calls.clear()
    said = run(*LAUNCH, "--spot", "--max-price", "25", "--idle", "1h").err
    sent = account.created[0].request
    assert (zones(account), "It is torn down once its GPUs have been idle" in said) == (["b", "c"], True)
    options = [sent[f"InstanceMarketOptions.SpotOptions.{name}"] for name in ("SpotInstanceType", "MaxPrice")]
    assert options == ["one-time", "25.0000"]
    (node,) = next_run().nodes
    assert (node.spot, node.cost_per_hour, "stop" in node.actions) == (
        True,
        pytest.approx(55.04 * 0.45),
        False,
    )


def test_a_spot_price_may_not_rise_past_the_policys_limit(account, host, home, run):
    write_config(home, {"aws": account.settings}, policy={"max_price": 30})
    run(*LAUNCH, "--spot")
    assert account.created[0].request["InstanceMarketOptions.SpotOptions.MaxPrice"] == "30.0000"


def test_a_spot_price_that_rose_after_the_quote_rents_nothing(aws, provider, folders):
    quoted = offer(provider, "spot")
    aws.set_price(20)
    with pytest.raises(NoCapacity, match="has risen"):
        launch(aws.provider(folders), quoted)


def test_the_documented_policy_is_enough_and_has_nothing_to_spare(account, host, run, clock):
    page = (REPOSITORY / "docs/providers/aws.md").read_text()
    statements = json.loads(re.search(r"```json\n(.*?)```", page, re.S)[1])["Statement"]
    account.allowed = {action for it in statements for action in it["Action"]}
    run("doctor")
    run(*LAUNCH, "--lease", "1h")
    for command in (["lease", "train", "2h"], ["stop", "train"], ["start", "train"]):
        run(*command, "--yes")
    clock.skip(hours=3)
    assert states(reap(clock)) == ["gone"]
    calls = [call for call in account.calls if call.action and call.action != "GetCallerIdentity"]
    assert [call.action for call in calls if call.reply.status == 403] == []
    unused = {it.partition(":")[2] for it in account.allowed} - {call.action for call in calls}
    assert unused == {"DescribeRegions"}  # It is needed without `regions`.


def test_systemd_takes_the_timers_unit(account, host, run):
    run(*LAUNCH, "--lease", "1h")
    unit = host.run("cat /etc/systemd/system/gpufleet-lease.service")
    (path := host.folder / "gpufleet-lease.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (done.returncode, "gpufleet-lease" in done.stderr) == (0, False)
