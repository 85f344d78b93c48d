"""A proxy in front of moto, for what moto lacks or gets wrong. Each has an account of its own there.

It adds signature and IAM checks, client tokens, capacity and quota errors, prices, reservations, the Deep
Learning image's parameter, delays, and the guests' metadata service. moto's public addresses are routable,
so each is replaced before it leaves here.
"""

import base64
import http.client
import json
import random
import secrets
import threading
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlencode
from xml.etree import ElementTree

from tests.fakes.aws_wire import is_signed_with, parse_xml, put, signer_of, xml_reply
from tests.fakes.cloud import FakeVmCloud, Product
from tests.fakes.guest import Guest
from tests.fakes.limits import Bucket
from tests.fakes.server import Refusal, Reply, route
from tests.lab.moto import IMAGES

REGION, OTHER_REGION = "us-east-1", "us-west-2"
H100_8, H100_1, L40S = "p5.48xlarge", "p5.4xlarge", "g6e.xlarge"
GP3_PER_MONTH = 0.08
SPOT_SHARES = {"a": 0.5, "b": 0.4, "c": 0.45}  # of the price on demand, by zone
ENDED_LISTED = 10  # as EC2 lists them for an hour
METADATA_ADDRESS = "http://169.254.169.254"

_OPERATIONS = {
    "RunInstances": "launch",
    "TerminateInstances": "terminate",
    "StopInstances": "stop",
    "StartInstances": "start",
    "CreateTags": "tag",
    "ImportKeyPair": "add_key",
    "DescribeSpotPriceHistory": "spot_prices",
    "DescribeCapacityReservations": "list_reservations",
    "DescribeRegions": "list_regions",
    "GetProducts": "offers",
    "GetParameter": "image_parameter",
    "GetServiceQuota": "quota",
    "AssumeRole": "assume_role",
}
_SYSTEMCTL = """
unit=/etc/systemd/system/gpufleet-lease.service
case $* in
  daemon-reload) ;;
  'enable gpufleet-lease.service') grep -qx WantedBy=multi-user.target $unit ;;
  'restart --no-block gpufleet-lease.service') $(sed -n s/^ExecStart=//p $unit) & ;;
  *) exit 1 ;;
esac
"""
action = route("POST", "-")  # They are found by `Action`, and not by path.


class FakeAws(FakeVmCloud):
    type = "aws"
    starting, running = "pending", "running"

    def __init__(self, folder, moto_port):
        products = {
            H100_8: Product("H100", 6.88, (8,), 80, (REGION, OTHER_REGION)),
            H100_1: Product("H100", 6.88, (1,), 80, (REGION,)),
            L40S: Product("L40S", 1.861, (1,), 48, (REGION, OTHER_REGION)),
        }
        super().__init__(folder, products)
        self.account = str(random.randrange(10**11, 10**12))
        self.regions = [REGION]  # in `settings`
        self.full_zones, self.silent_regions, self.unlisted = set(), set(), set()
        self.allowed = None  # IAM actions; None is all
        self.denied = set()  # regions with IAM actions, as under a condition on aws:RequestedRegion
        self.reservations = {}  # by region, in EC2's XML names
        self.vcpu_quota = 10_000
        self.spot_shares = dict(SPOT_SHARES)
        self.quick_timers = False
        self._moto_port, self._tokens, self._ended, self._guests = moto_port, {}, {}, {}
        self._users, self._role_secrets = [], {}
        self._wire = threading.local()  # whether the call being answered speaks JSON
        self.rotate_key()

    @property
    def settings(self):
        return {
            "type": "aws",
            "profile": "lab",
            "regions": self.regions,
            "endpoint_url": self.base_url,
            "ssh_port": self.ssh_port,
        }

    @property
    def variables(self):
        """What a process needs in its environment."""
        return {"AWS_SHARED_CREDENTIALS_FILE": str(self.key_file)}

    def published_limit(self):
        return Bucket(60, burst=100)

    def changes(self):
        return [call for call in self.calls if not call.action.startswith(("Describe", "Get"))]

    def rotate_key(self):
        self.api_key = f"AKIA{secrets.token_hex(8).upper()}"
        self._write_credentials()

    def settings_of(self, user):
        self.other_keys.add(f"AKIA{user.upper()}")
        self._users = sorted({*self._users, user})
        self._write_credentials()
        return self.settings | {"profile": user}

    def switch_account(self):
        before = self.account, self.machines

        def switch(account, machines):
            self.account, self.machines = account, machines
            self.rotate_key()

        switch(str(int(self.account) - 1), {})
        return lambda: switch(*before)

    def moto(self, name, region=REGION, service="ec2", **parameters):
        """A request as the account's administrator makes it. Underscores in a parameter's name are dots."""
        form = {"Action": name, **{key.replace("_", "."): value for key, value in parameters.items()}}
        reply = self._send_on(form, region, service)
        assert reply.status == 200, reply.body
        return parse_xml(reply.body)

    def add_machine(
        self, name, product=H100_8, status=None, region=REGION, tags=None, form=None, **overrides
    ):
        """`overrides` are laid over its record, in EC2's XML names."""
        form = {
            "ImageId": IMAGES["x86_64"],
            "InstanceType": product,
            "MinCount": 1,
            "MaxCount": 1,
            **(form or {}),
        }
        key = self.moto("RunInstances", region, **form).findtext(".//instanceId")
        self.set_tags(key, {"Name": name, **(tags or {})}, region)
        machine = self._adopt(key, name, product, region, status or self.running)
        machine.overrides = overrides
        if status == "stopped":
            self.moto("StopInstances", region, InstanceId_1=key)
        return machine

    def set_tags(self, key, tags, region=REGION):
        for name, value in tags.items():
            self.moto("CreateTags", region, ResourceId_1=key, Tag_1_Key=name, Tag_1_Value=value)

    def tags_of(self, machine):
        found = self.moto("DescribeInstances", machine.region, InstanceId_1=machine.id)
        return {
            it.findtext("key"): it.findtext("value")
            for it in found.iterfind(".//instancesSet/item/tagSet/item")
        }

    def end(self, machine, code):
        """EC2 ends it, for the reason with this code."""
        with self.lock:
            self.moto("TerminateInstances", machine.region, InstanceId_1=machine.id)
            machine.overrides["stateReason"] = {"code": code, "message": f"{code}: as the test asked"}
            self._forget(machine)

    def boot(self, machine):
        super().boot(machine)
        if self._host and "UserData" in machine.request and machine.id not in self._guests:
            self._guests[machine.id] = self.run_user_data(machine, machine.request["UserData"])

    def run_user_data(self, machine, encoded):
        script, address = base64.b64decode(encoded).decode(), f"{self.base_url}/guest/{machine.id}"
        assert script.startswith("#!/bin/sh\n")
        assert len(script) <= 16 * 1024
        script = script.replace(METADATA_ADDRESS, address)
        assert "169.254" not in script
        self._host.install("systemctl", _SYSTEMCTL)
        self._host.install("poweroff", 'curl -fsS -X POST "$POWER_SWITCH"')
        # The lab's hosts otherwise share these folders with this machine.
        own = "for it in /usr/local/lib /etc/systemd/system; do mount -t tmpfs own $it || exit; done\n"
        return Guest(self._host, own + script, {"POWER_SWITCH": f"{address}/off"}, quick=self.quick_timers)

    def close(self):
        for guest in self._guests.values():
            guest.stop()
        super().close()

    def error(self, status, message, code=None):
        usual = {400: "InvalidParameterValue", 401: "AuthFailure", 403: "UnauthorizedOperation"}
        code = code or {**usual, 429: "RequestLimitExceeded", 503: "Unavailable"}.get(status, "InternalError")
        if self._wire.service in ("pricing", "ssm", "servicequotas"):
            return Reply(status, {"__type": code, "message": message})
        detail = {"Error": {"Code": code, "Message": message}}
        if self._wire.service == "sts":
            return xml_reply(status, {"ErrorResponse": detail})
        return xml_reply(status, {"Response": {"Errors": detail, "RequestID": "1"}})

    def check_access(self, call):
        if call.path.startswith("/guest/"):
            return
        key, _, service = signer_of(call)
        secret = _secret_of(key) if key in (self.api_key, *self.other_keys) else self._role_secrets.get(key)
        if secret is None or not is_signed_with(call, secret):
            code = "AuthFailure" if service == "ec2" else "InvalidClientTokenId"
            raise Refusal(401, "AWS was not able to validate the provided access credentials", code)
        needed = [f"{service}:{call.action}", *["ec2:CreateTags"] * (call.action == "RunInstances")]
        is_denied = any((call.region, action) in self.denied for action in needed)
        if is_denied or (
            self.allowed is not None and service != "sts" and not self.allowed.issuperset(needed)
        ):
            code = "UnauthorizedOperation" if service == "ec2" else "AccessDeniedException"
            raise Refusal(403, "You are not authorized. Encoded authorization failure message: AAAA", code)
        self.finish_booting()

    def check_body(self, call):
        """moto does."""

    def answer(self, call):
        _, call.region, self._wire.service = signer_of(call)
        target = call.headers.get("X-Amz-Target", "").rpartition(".")[2]
        call.form = {} if target else dict(parse_qsl(call.raw_body.decode()))
        call.action = target or call.form.get("Action")
        if call.region in self.silent_regions:
            self.closing.wait()
            return None
        return super().answer(call)

    @action
    def other(self, call):
        return self._send_on(call.form, call.region, self._wire.service)

    @action
    def list_machines(self, call):
        """moto keeps ended instances for good."""
        known = [*self.machines, *list(self._ended)[-ENDED_LISTED:], "i-0"]
        only = {f"Filter.1.Value.{n}": key for n, key in enumerate(known, 1) if key not in self.unlisted}
        assert not any(name.startswith("Filter.") for name in call.form)
        numbered = {f"Filter.1.Value.{n}": key for n, key in enumerate(only.values(), 1)}
        form = call.form | {"Filter.1.Name": "instance-id", **numbered}
        return self._corrected(
            self._send_on(form | {"MaxResults": min(int(form["MaxResults"]), 20)}, call.region)
        )

    @action
    def get_machine(self, call):
        if (key := call.form["InstanceId.1"]) in self.unlisted:
            raise Refusal(400, f"The instance ID '{key}' does not exist", "InvalidInstanceID.NotFound")
        return self._corrected(self.other(call))

    @action
    def launch(self, call):
        form, product = call.form, self.products.get(call.form["InstanceType"])
        subnet = self.moto("DescribeSubnets", call.region, SubnetId_1=form["NetworkInterface.1.SubnetId"])
        zone = subnet.findtext(".//availabilityZone")
        call.zone, token = zone, (zone, form["ClientToken"])
        tags = {form[name]: form.get(f"{name[:-3]}Value", "") for name in form if name.endswith(".Key")}
        _check_tags(tags, form.get("MetadataOptions.InstanceMetadataTags") == "enabled")
        if len(form["ClientToken"]) > 64 or (token in self._tokens and self._tokens[token][0] != form):
            raise Refusal(400, "the token is too long, or was used otherwise", "IdempotentParameterMismatch")
        if token in self._tokens:
            return self._tokens[token][1]
        is_spot = "InstanceMarketOptions.MarketType" in form
        if self.vcpu_quota < 4:
            code = "MaxSpotInstanceCountExceeded" if is_spot else "VcpuLimitExceeded"
            raise Refusal(400, "You have requested more vCPU capacity than your current limit allows", code)
        if not (product and product.in_stock) or zone in self.full_zones:
            raise Refusal(
                500, f"We currently do not have sufficient capacity in {zone}", "InsufficientInstanceCapacity"
            )
        if (reply := self.other(call)).status != 200:
            return reply
        key = parse_xml(reply.body).findtext(".//instanceId")
        machine = self._adopt(key, tags["Name"], form["InstanceType"], call.region, self.starting)
        machine.per_hour *= self.spot_shares[zone[-1]] if is_spot else 1
        machine.request = form
        self.created.append(machine)
        if form["KeyName"] in self.ssh_keys:
            self.install_key(form["KeyName"])
        self._tokens[token] = form, self._corrected(reply)
        return self._tokens[token][1]

    @action
    def terminate(self, call):
        machine = self.machines.get(key := call.form["InstanceId.1"])
        if key in self._ended:  # EC2 takes it again, and moto may not.
            return xml_reply(200, {"TerminateInstancesResponse": {"instancesSet": [{"instanceId": key}]}})
        if key in self.unlisted:
            raise Refusal(400, f"The instance ID '{key}' does not exist", "InvalidInstanceID.NotFound")
        if (reply := self.other(call)).status == 200 and machine:
            self._forget(machine)
        return reply

    @action
    def stop(self, call):
        machine = self._live(call)
        if "InstanceMarketOptions.MarketType" in machine.request:
            raise Refusal(400, "You can't stop a one-time Spot Instance", "UnsupportedOperation")
        self._halt(machine)
        return self.other(call)

    @action
    def start(self, call):
        machine = self._live(call)
        if not self.products[machine.product].in_stock:
            raise Refusal(500, "Insufficient capacity.", "InsufficientInstanceCapacity")
        machine.status = self.starting
        return self.other(call)

    @action
    def tag(self, call):
        _check_tags({call.form["Tag.1.Key"]: call.form["Tag.1.Value"]}, True)
        return self.other(call)

    @action
    def add_key(self, call):
        self.ssh_keys[call.form["KeyName"]] = base64.b64decode(call.form["PublicKeyMaterial"]).decode()
        return self.other(call)

    @action
    def assume_role(self, call):
        found = parse_xml((reply := self.other(call)).body)
        self._role_secrets[found.findtext(".//AccessKeyId")] = found.findtext(".//SecretAccessKey")
        return reply

    @action
    def offers(self, call):
        asked = {it["Field"]: it["Value"] for it in call.body["Filters"]}
        on_demand = {
            "tenancy": "Shared",
            "operatingSystem": "Linux",
            "preInstalledSw": "NA",
            "capacitystatus": "Used",
        }
        on_demand |= {
            "marketoption": "OnDemand",
            "instanceFamily": "GPU instance",
            "productFamily": "Compute Instance",
        }
        others = ({"operatingSystem": "Windows"}, {"tenancy": "Dedicated"}, {"marketoption": "CapacityBlock"})
        products = [
            (
                {"instanceType": name, "regionCode": region, **on_demand, **other},
                self._price(name) * (2 if other else 1),
            )
            for name, product in self.products.items()
            for region in product.regions
            for other in ({}, *others)
        ]
        products += [
            (
                {"productFamily": "Storage", "volumeApiName": kind, "regionCode": asked.get("regionCode")},
                price,
            )
            for kind, price in (("gp3", GP3_PER_MONTH), ("gp2", 0.1))
        ]
        found = [
            {
                "product": {"attributes": attributes},
                "terms": {
                    "OnDemand": {
                        "A.B": {"priceDimensions": {"A.B.C": {"pricePerUnit": {"USD": f"{price:.10f}"}}}}
                    }
                },
            }
            for attributes, price in products
            if asked.items() <= attributes.items()
        ]
        start = int(call.body.get("NextToken", 0))
        more = {"NextToken": str(start + 2)} if found[start + 2 :] else {}
        return {"FormatVersion": "aws_v1", "PriceList": [*map(json.dumps, found[start : start + 2])], **more}

    @action
    def spot_prices(self, call):
        asked = [value for name, value in call.form.items() if name.startswith("InstanceType.")]
        prices = [
            {
                "instanceType": name,
                "availabilityZone": call.region + zone,
                "productDescription": "Linux/UNIX",
                "spotPrice": f"{self._price(name) * share:.6f}",
                "timestamp": "2026-12-01T00:00:00.000Z",
            }
            for name, product in self.products.items()
            if name in asked and call.region in product.regions
            for zone, share in self.spot_shares.items()
        ]
        return xml_reply(
            200, {"DescribeSpotPriceHistoryResponse": {"spotPriceHistorySet": prices, "nextToken": ""}}
        )

    @action
    def list_regions(self, call):
        names = (REGION, OTHER_REGION, "eu-west-1")
        enabled = [{"regionName": it, "optInStatus": "opt-in-not-required"} for it in names]
        return xml_reply(200, {"DescribeRegionsResponse": {"regionInfo": enabled}})

    @action
    def list_reservations(self, call):
        found = [
            it
            for it in self.reservations.get(call.region, [])
            if it["state"] == call.form["Filter.1.Value.1"]
        ]
        return xml_reply(200, {"DescribeCapacityReservationsResponse": {"capacityReservationSet": found}})

    @action
    def image_parameter(self, call):
        for cpu, key in IMAGES.items():
            image = "base-oss-nvidia-driver-gpu-ubuntu-24.04"
            if call.body["Name"] == f"/aws/service/deeplearning/ami/{cpu}/{image}/latest/ami-id":
                return {"Parameter": {"Name": call.body["Name"], "Value": key}}
        raise Refusal(400, "no such parameter", "ParameterNotFound")

    @action
    def quota(self, call):
        return {"Quota": {"QuotaCode": call.body["QuotaCode"], "Value": self.vcpu_quota}}

    @route("PUT", "/guest/*/latest/api/token")
    def guest_token(self, call, key):
        if not call.headers["X-aws-ec2-metadata-token-ttl-seconds"]:
            raise Refusal(400, "no time to live")
        return Reply(200, f"token-of-{key}".encode())

    @route("GET", "/guest/*/latest/meta-data/(.+)")
    def guest_reads(self, call, key, path):
        if call.headers["X-aws-ec2-metadata-token"] != f"token-of-{key}":
            raise Refusal(401, "no token")
        machine, data = self.find(key), {"instance-id": key}
        if machine.request.get("MetadataOptions.InstanceMetadataTags") == "enabled":
            tags = self.tags_of(machine)
            data |= {
                "tags/instance": "\n".join(tags),
                **{f"tags/instance/{name}": it for name, it in tags.items()},
            }
        if path not in data:
            raise Refusal(404, "no such path")
        return Reply(200, data[path].encode(), {"Content-Type": "text/plain"})

    @route("POST", "/guest/*/off")
    def guest_ends(self, call, key):
        machine = self.find(key)
        if machine.request.get("InstanceInitiatedShutdownBehavior") == "terminate":
            self.end(machine, "Client.InstanceInitiatedShutdown")
        else:
            self._halt(machine)
            self.moto("StopInstances", machine.region, InstanceId_1=key)
        return Reply(200, b"")

    def _find(self, call):
        if call.path.startswith("/guest/"):
            return super()._find(call)
        if call.action == "DescribeInstances":
            return FakeAws.get_machine if "InstanceId.1" in call.form else FakeAws.list_machines, []
        name = "other" if call.form.get("DryRun") == "true" else _OPERATIONS.get(call.action, "other")
        return getattr(FakeAws, name), []

    def _send_on(self, form, region, service="ec2"):
        headers = {
            "Authorization": f"AWS4-HMAC-SHA256 Credential=proxy/20261201/{region}/{service}/aws4_request, "
            "SignedHeaders=host, Signature=0",
            "Content-Type": "application/x-www-form-urlencoded",
            "x-moto-account-id": self.account,
        }
        connection = http.client.HTTPConnection("127.0.0.1", self._moto_port, timeout=120)
        try:
            connection.request("POST", "/", urlencode({"Version": "2016-11-15", **form}), headers)
            response = connection.getresponse()
            return Reply(response.status, response.read(), {"Content-Type": "text/xml"})
        finally:
            connection.close()

    def _corrected(self, reply):
        if reply.status != 200:
            return reply
        root = parse_xml(reply.body)
        for item in root.findall(".//instancesSet/item"):
            machine = self.machines.get(key := item.findtext("instanceId")) or self._ended[key]
            for interface in item.findall("networkInterfaceSet/item"):
                put(interface, association=None, privateIpAddressesSet=None, privateIpAddress=self.ssh_host)
                put(interface.find("attachment"), attachTime=f"{machine.created_at:%FT%T}.000Z")
            is_public = machine.request.get("NetworkInterface.1.AssociatePublicIpAddress") != "false"
            is_up = machine.status == self.running and key in self.machines
            put(
                item,
                dnsName=None,
                privateIpAddress=self.ssh_host,
                ipAddress=self.ssh_host if is_up and is_public else None,
            )
            if key in self.machines:
                put(item, instanceState={"code": 0, "name": machine.status})
            put(item, **machine.overrides)
        return Reply(200, ElementTree.tostring(root), reply.headers)

    def _adopt(self, key, name, product, region, status):
        self.products.setdefault(product, Product("", 0.1, (0,), 0, ()))
        machine = self._new_machine(name, product, self.products[product].sizes[0], region, status, key)
        machine.created_at = datetime.now(UTC).replace(microsecond=0)
        return machine

    def _price(self, name):
        return self.products[name].per_gpu_hour * max(1, self.products[name].sizes[0])

    def _live(self, call):
        if (machine := self.machines.get(call.form["InstanceId.1"])) is None:
            raise Refusal(400, "The instance is not in a state that allows this", "IncorrectInstanceState")
        return machine

    def _halt(self, machine):
        machine.status = "stopped"
        if guest := self._guests.pop(machine.id, None):
            guest.stop()

    def _forget(self, machine):
        self._halt(machine)
        self._ended[machine.id] = self.machines.pop(machine.id)

    def _write_credentials(self):
        keys = {"lab": self.api_key, **{user: f"AKIA{user.upper()}" for user in self._users}}
        self.key_file.write_text(
            "".join(
                f"[{name}]\naws_access_key_id = {key}\naws_secret_access_key = {_secret_of(key)}\n"
                for name, key in keys.items()
            )
        )


def _secret_of(key):
    return f"secret/{key[::-1]}"


def _check_tags(tags, are_read_by_the_guest):
    for key, value in tags.items():
        is_unreadable = are_read_by_the_guest and ("/" in key or " " in key)
        if len(tags) > 50 or len(key) > 128 or len(value) > 256 or key.startswith("aws:") or is_unreadable:
            raise Refusal(400, f"the tag {key} is not allowed", "InvalidParameterValue")
