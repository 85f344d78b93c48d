"""Renting an instance: its image, key and network in the region, and then zone after zone."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any

from gpufleet.providers.aws import AwsSettings
from gpufleet.providers.aws.api import DENIED, NO_CAPACITY, Api, Operation, where
from gpufleet.providers.aws.catalog import InstanceType
from gpufleet.providers.aws.request import add_lease
from gpufleet.sdk import Deadline, NoCapacity, NotOffered, Plan, RateLimited, Rejected
from gpufleet.sdk.cloud import preparing
from gpufleet.sdk.http import Fields, NotSent, Refused

ANSWER_SECONDS = 15  # With less time left, a launch could be cut off with its outcome unknown.
IMAGE_PARAMETER = "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
IMAGE_OWNER, IMAGE_NAMES = "898082745236", "Deep Learning *Base OSS Nvidia Driver GPU AMI (Ubuntu 2?.04) *"

# By whether it is spot, and the first letter of the instance type. Each counts vCPUs in one region.
QUOTAS = {
    (False, "p"): ("Running On-Demand P instances", "L-417A185B"),
    (False, "g"): ("Running On-Demand G and VT instances", "L-DB2E81BA"),
    (True, "p"): ("All P Spot Instance Requests", "L-7212CCBC"),
    (True, "g"): ("All G and VT Spot Instance Requests", "L-3819A6DF"),
}
_OVER_QUOTA = ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded")


def quota_page(region: str, code: str = "") -> str:
    return f"https://{region}.console.aws.amazon.com/servicequotas/home/services/ec2/quotas/{code}".rstrip(
        "/"
    )


class Launch:
    def __init__(
        self, api: Api, settings: AwsSettings, plan: Plan, kind: InstanceType, deadline: Deadline
    ) -> None:
        self._api, self._settings, self._plan, self._kind, self._deadline = (
            api,
            settings,
            plan,
            kind,
            deadline,
        )
        self._region = plan.offer.region or ""

    def run(self, zones: Sequence[str], public_key: str) -> str | None:
        """Returns the instance's id. It goes on to the next zone only after a definite no."""
        with preparing():
            subnets, image = self._subnets(zones), self._image()
        if not subnets:
            lacks = "No configured subnet is" if self._settings.subnet else "There is no default subnet"
            cause = f"{lacks} in {', '.join(zones) or self._region}, where {self._kind.name} can be had"
            raise NotOffered(cause, "Name another in `subnet`.")
        if image is None:
            raise NotOffered(f"{self._region} has no such image", "Name one that it has in `image`.")
        with preparing():
            request = self._request(image, self._settings.key_name or self._key_pair(public_key))
            groups = list(self._settings.security_group) or [
                self._security_group(subnets[0]["VpcId"].text or "")
            ]
        full = []
        for subnet in subnets:
            if self._deadline.remaining(ANSWER_SECONDS) < ANSWER_SECONDS:
                break
            try:
                return self._rent(request, subnet["SubnetId"].text or "", groups)
            except Refused as error:
                if error.code not in NO_CAPACITY:
                    raise self._explained(error) from None
                full.append(subnet["AvailabilityZone"].text or "")
        what = f"{self._kind.name} ({self._kind.gpus}x {self._kind.gpu_model})"
        raise NoCapacity(
            f"EC2 has no {what} left in {', '.join(full)}" if full else "There was no time left to ask EC2"
        )

    def _rent(self, request: dict[str, Any], subnet: str, groups: list[str]) -> str | None:
        interface = {"DeviceIndex": 0, "SubnetId": subnet, "Groups": groups, "DeleteOnTermination": True}
        try:
            reply = self._api.change(
                Operation("RunInstances", self._region),
                self._deadline,
                ClientToken=f"{self._plan.launch_id}-{subnet}",
                NetworkInterfaces=[interface | {"AssociatePublicIpAddress": self._settings.public_ip}],
                **request,
            )
        except RateLimited as error:
            raise NoCapacity(error.cause, error.fix) from None
        except NotSent as error:
            raise Rejected(error.cause, error.fix) from None
        return next((it["InstanceId"].text for it in reply["Instances"].members), None)

    def _explained(self, error: Refused) -> Rejected | NotOffered:
        if error.code in _OVER_QUOTA:
            name, code = QUOTAS.get((self._plan.offer.tier == "spot", self._kind.name[0]), ("", ""))
            quota = f'quota "{name}" ({code})' if name else "quota"
            needs = f"{self._kind.cpus:g} vCPUs" if self._kind.cpus else "vCPUs"
            cause = (
                f"The account's {quota} in {self._region} has no room for the {needs} of {self._kind.name}"
            )
            return NotOffered(cause, f"Ask for more at {quota_page(self._region, code)}")
        if error.code == "AuthFailure.ServiceLinkedRoleCreationNotPermitted":
            command = "aws iam create-service-linked-role --aws-service-name spot.amazonaws.com"
            fix = f"An administrator runs `{command}` once."
            return Rejected("This AWS account has not used spot instances yet", fix)
        return error

    def _request(self, image: Fields, key_name: str) -> dict[str, Any]:
        request: dict[str, Any] = copy.deepcopy(dict(self._plan.handle))
        request |= {"ImageId": image["ImageId"].text, "KeyName": key_name}
        (root,) = request["BlockDeviceMappings"]
        root["DeviceName"] = image["RootDeviceName"].text or "/dev/sda1"
        own = (
            it for it in image["BlockDeviceMappings"].members if it["DeviceName"].text == root["DeviceName"]
        )
        least = next((it["Ebs"]["VolumeSize"].count for it in own), None) or 0
        root["Ebs"]["VolumeSize"] = max(root["Ebs"]["VolumeSize"], least)
        if self._plan.price_ceiling and (market := request.get("InstanceMarketOptions")):
            market["SpotOptions"]["MaxPrice"] = f"{self._plan.price_ceiling:.4f}"
        add_lease(request, self._plan.lease_note, self._plan.launch_id)
        return request

    def _subnets(self, zones: Sequence[str]) -> list[Fields]:
        """In the order of the zones, and all in one VPC, since a security group belongs to one."""
        ids = list(self._settings.subnet)
        query = {"SubnetIds": ids} if ids else {"Filters": where(default_for_az="true")}
        found = self._api.records(
            Operation("DescribeSubnets", self._region), "Subnets", self._deadline, **query
        )
        if len({it["VpcId"].text for it in found}) > 1:
            raise Rejected("The configured subnets are in several VPCs", "Keep those of one in `subnet`.")
        return [it for zone in zones for it in found if it["AvailabilityZone"].text == zone]

    def _image(self) -> Fields | None:
        architecture, key = "arm64" if self._kind.is_arm else "x86_64", self._settings.image
        try:
            operation, name = (
                Operation("GetParameter", self._region, "ssm"),
                IMAGE_PARAMETER.format(architecture),
            )
            key = key or self._api.read(operation, self._deadline, Name=name)["Parameter"]["Value"].text
        except Refused as error:
            if error.code not in ("ParameterNotFound", *DENIED):
                raise
        by_name = {"Owners": [IMAGE_OWNER], "Filters": where(name=IMAGE_NAMES, architecture=architecture)}
        query = {"ImageIds": [key]} if key else by_name
        found = self._api.records(
            Operation("DescribeImages", self._region), "Images", self._deadline, **query
        )
        return max(found, key=lambda it: it["CreationDate"].text or "", default=None)

    def _key_pair(self, public_key: str) -> str:
        algorithm, material, *_ = public_key.split()
        if algorithm not in ("ssh-ed25519", "ssh-rsa"):
            raise Rejected(f"EC2 takes no {algorithm} key", "Set ssh_key to an Ed25519 or RSA key.")
        name = f"gpufleet-{_digest(material)}"
        if not self._api.records(
            Operation("DescribeKeyPairs", self._region),
            "KeyPairs",
            self._deadline,
            Filters=where(key_name=name),
        ):
            self._create("ImportKeyPair", KeyName=name, PublicKeyMaterial=f"{algorithm} {material}".encode())
        return name

    def _security_group(self, vpc: str) -> str:
        """It is named after its rules, so that a launch never gets wider ones than it announced."""
        port, sources = self._settings.ssh_port, sorted(set(self._settings.ssh_from))
        name = f"gpufleet-ssh-{_digest(f'{port} {sources}')}"

        def find() -> Fields:
            operation, filters = (
                Operation("DescribeSecurityGroups", self._region),
                where(group_name=name, vpc_id=vpc),
            )
            return next(
                iter(self._api.records(operation, "SecurityGroups", self._deadline, Filters=filters)),
                Fields(),
            )

        if not (group := find()).present:
            group = self._create(
                "CreateSecurityGroup", GroupName=name, VpcId=vpc, Description="SSH for gpufleet"
            )
        if not (key := group["GroupId"].text or find()["GroupId"].text):
            raise Rejected(f"EC2 does not list the new security group {name} yet", "Try again.")
        if not group["IpPermissions"].members:  # An earlier launch may have been cut off before this.
            rule = {
                "IpProtocol": "tcp",
                "FromPort": port,
                "ToPort": port,
                "IpRanges": [{"CidrIp": it} for it in sources],
            }
            self._create("AuthorizeSecurityGroupIngress", GroupId=key, IpPermissions=[rule])
        return key

    def _create(self, name: str, **parameters: object) -> Fields:
        """A teammate's launch may just have done it."""
        try:
            return self._api.change(Operation(name, self._region), self._deadline, **parameters)
        except Refused as error:
            if not error.code.endswith(".Duplicate"):
                raise
            return Fields()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
