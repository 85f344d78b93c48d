"""The Lambda provider."""

import re
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from gpufleet.providers.lambda_cloud import KEYS, LambdaSettings, mapping
from gpufleet.providers.lambda_cloud.first_seen import FirstSeen
from gpufleet.sdk import (
    Deadline,
    Folders,
    Inventory,
    Launched,
    Node,
    Offer,
    Plan,
    Rejected,
    Task,
    Volume,
    login_name,
)
from gpufleet.sdk.cloud.extras import Periodic, fetch_extras
from gpufleet.sdk.cloud.renting import launched, preparing, size_warnings, sold_out
from gpufleet.sdk.cloud.vm_cloud import VmCloud
from gpufleet.sdk.http import ErrorDetail, Fields, Priority, RateLimiter, Refused, Vendor, read_each
from gpufleet.sdk.ssh.login import Login

LONGEST_NAME = 64
LONGEST_TAG_VALUE = 128
REQUESTS_PER_LAUNCH = 12  # Lambda takes one request a second, and one launch in twelve.

_TAG_KEY = re.compile(r"(?!lambda-ai-|gpufleet-)[a-z][a-z0-9:-]{1,54}")
_SOLD_OUT = "instance-operations/launch/insufficient-capacity"
_NO_SUCH_OBJECT = "global/object-does-not-exist"


def _read_error(reply: Fields) -> ErrorDetail:
    error = reply["error"]
    return ErrorDetail(error["message"].text, error["code"].text, error["suggestion"].text)


class Lambda(VmCloud[LambdaSettings]):
    vendor = Vendor(
        name="Lambda",
        base_url="https://cloud.lambda.ai/api/v1",
        keys=KEYS,
        requests_per_second=0.9,
        read_error=_read_error,
    )
    ssh_keys_path = "/ssh-keys"
    readable: ClassVar[Mapping[str, str]] = {
        "machines": "/instances",
        "prices": "/instance-types",
        "SSH keys": ssh_keys_path,
    }

    def __init__(self, name: str, settings: LambdaSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._first_seen = FirstSeen(folders.state / "first-seen.json")
        self._filesystems = Periodic[list[Volume]](120, self._list_filesystems, [])
        self._launches = RateLimiter(self.api.requests_per_second / REQUESTS_PER_LAUNCH)

    def content(self, reply: Fields) -> Fields:
        return reply["data"]

    def to_node(self, key: str, record: Fields) -> Node | None:
        return mapping.to_node(self.name, key, record)

    def machines(self, deadline: Deadline) -> Inventory:
        records = self.api.members(self.api.read("/instances", deadline)["data"], "machines")
        nodes, without_id = read_each(records, self.to_node)
        fetch_extras(deadline, self._filesystems.refresh)
        return Inventory(
            nodes=self._first_seen.dated(list(filter(None, nodes))),
            volumes=self._filesystems.value,
            partial=self.without_id(without_id),
        )

    def login(self, node: Node) -> Login | None:
        return Login(node.address, self.settings.ssh_user, self.settings.ssh_port) if node.address else None

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.LISTING if gpus is None else Priority.USER
        entries = self.api.read("/instance-types", deadline, priority=priority)["data"]
        if not entries.is_object:
            raise self.api.unreadable("no prices")
        return [offer for entry in entries.members for offer in mapping.to_offers(self.name, entry)]

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        owner = {mapping.OWNER_TAG: login} if (login := login_name()) else {}
        tags = {
            key: value
            for key, value in {**owner, **task.labels}.items()
            if _TAG_KEY.fullmatch(key) and len(value) <= LONGEST_TAG_VALUE
        }
        request = {
            "name": task.name[:LONGEST_NAME],
            "instance_type_name": offer.key,
            "region_name": offer.region or task.region,
            "ssh_key_names": ["(your SSH key)"],
            "tags": [{"key": k, "value": v} for k, v in {**tags, mapping.LAUNCH_TAG: launch_id}.items()],
        }
        untagged = [
            f"The label {key} is not put on the machine: Lambda's tags cannot hold it"
            for key in task.labels
            if key not in tags
        ]
        return self.plan_rental(task, offer, launch_id, request, [*size_warnings(task, offer), *untagged])

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        if plan.handle["region_name"] is None:
            raise sold_out(self.vendor, plan.offer)
        with preparing():
            request = {**plan.handle, "ssh_key_names": [self.registered_key(deadline)]}
        if not self._launches.acquire(Priority.USER, deadline):
            raise Rejected(f"Lambda takes one launch in {REQUESTS_PER_LAUNCH} seconds", "Try again shortly.")
        try:
            ids = self.api.create("/instance-operations/launch", deadline, request)["data"]["instance_ids"]
        except Refused as error:
            if error.code == _SOLD_OUT:
                raise sold_out(self.vendor, plan.offer) from None
            raise
        return launched(self.vendor, next(iter(ids.members), Fields()), plan.task)

    def machine_teardown_notes(self, node: Node) -> list[str]:
        kept = [f"The filesystem {name} stays, and keeps billing." for name in node.handle or ()]
        return ["Everything on its local disk is deleted.", *kept]

    def terminate_machine(self, node: Node, deadline: Deadline) -> list[str]:
        if node.status == "terminating":
            return []
        try:
            self.api.change("POST", "/instance-operations/terminate", deadline, {"instance_ids": [node.key]})
        except Refused as error:
            if error.code != _NO_SUCH_OBJECT:
                raise
        return []

    def _list_filesystems(self, deadline: Deadline) -> list[Volume]:
        records = self.api.members(self.api.read("/file-systems", deadline)["data"], "filesystems")
        return read_each(records, partial(mapping.to_volume, self.name))[0]
