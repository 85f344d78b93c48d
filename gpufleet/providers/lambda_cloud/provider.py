"""The Lambda provider."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from gpufleet.providers.lambda_cloud import KEYS, LambdaSettings, mapping
from gpufleet.providers.lambda_cloud.first_seen import FirstSeen
from gpufleet.sdk import (
    Deadline,
    Folders,
    Inventory,
    Node,
    Offer,
    Plan,
    Rejected,
    Task,
    Volume,
    login_name,
)
from gpufleet.sdk.cloud import ApiCloud, Periodic, VmCloud, fetch_extras, register_key, sold_out
from gpufleet.sdk.http import ErrorDetail, Fields, Priority, RateLimiter, Refused, Vendor, read_each, segment
from gpufleet.sdk.ssh.keys import Login

LONGEST_NAME = 64
LONGEST_TAG_VALUE = 128
REQUESTS_PER_LAUNCH = 12  # Lambda takes one request a second, and one launch in twelve.

_TAG_KEY = re.compile(r"(?!lambda-ai-|gpufleet-)[a-z][a-z0-9:-]{1,54}")
_SOLD_OUT = "instance-operations/launch/insufficient-capacity"
_NO_SUCH_OBJECT = "global/object-does-not-exist"


def _read_error(reply: Fields) -> ErrorDetail:
    error = reply["error"]
    return ErrorDetail(error["message"].text, error["code"].text, error["suggestion"].text)


def _tags(task: Task) -> dict[str, str]:
    """The owner, and those of the task's labels that Lambda accepts."""
    owner = {mapping.OWNER_TAG: login} if (login := login_name()) else {}
    tags = {**owner, **task.labels}.items()
    return {key: value for key, value in tags if _TAG_KEY.fullmatch(key) and len(value) <= LONGEST_TAG_VALUE}


class Lambda(ApiCloud[LambdaSettings], VmCloud[LambdaSettings]):
    vendor = Vendor(
        name="Lambda",
        base_url="https://cloud.lambda.ai/api/v1",
        keys=KEYS,
        requests_per_second=0.9,
        read_error=_read_error,
    )
    readable: ClassVar[Mapping[str, str]] = {
        "machines": "/instances",
        "prices": "/instance-types",
        "SSH keys": "/ssh-keys",
    }

    def __init__(self, name: str, settings: LambdaSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._first_seen = FirstSeen(folders.state / "first-seen.json")
        self._filesystems = Periodic[list[Volume]](120, self._list_filesystems, [])
        self._launches = RateLimiter(self.api.requests_per_second / REQUESTS_PER_LAUNCH)

    def machines(self, deadline: Deadline) -> Inventory:
        records = self.api.members(self.api.read("/instances", deadline)["data"], "machines")
        nodes, without_id = read_each(records, partial(mapping.to_node, self.name))
        fetch_extras(deadline, self._filesystems.refresh)
        return Inventory(
            nodes=self._first_seen.dated(list(filter(None, nodes))),
            volumes=self._filesystems.value,
            partial=self.without_id(without_id),
        )

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        if (reply := self.api.find(f"/instances/{segment(key)}", deadline)) is None:
            return None
        return mapping.to_node(self.name, key, self.api.record(reply["data"], "record of the machine"))

    def login(self, node: Node) -> Login | None:
        return Login(node.address, self.settings.ssh_user, self.settings.ssh_port) if node.address else None

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.LISTING if gpus is None else Priority.USER
        entries = self.api.record(
            self.api.read("/instance-types", deadline, priority=priority)["data"], "prices"
        )
        return [offer for entry in entries.members for offer in mapping.to_offers(self.name, entry)]

    def launch_request(self, task: Task, offer: Offer, launch_id: str) -> dict[str, Any]:
        tags = {**_tags(task), mapping.LAUNCH_TAG: launch_id}
        return {
            "name": task.name[:LONGEST_NAME],
            "instance_type_name": offer.key,
            "region_name": offer.region or task.region,
            "ssh_key_names": ["(your SSH key)"],
            "tags": [{"key": key, "value": value} for key, value in tags.items()],
        }

    def launch_warnings(self, task: Task, offer: Offer) -> list[str]:
        return super().launch_warnings(task, offer) + [
            f"The label {key} is not put on the machine: Lambda's tags cannot hold it"
            for key in task.labels
            if key not in _tags(task)
        ]

    def create_machines(self, plan: Plan, public_key: str, deadline: Deadline) -> list[str]:
        def add_key(name: str) -> None:
            self.api.change("POST", "/ssh-keys", deadline, {"name": name, "public_key": public_key})

        if plan.handle["region_name"] is None:
            raise sold_out(self.vendor.name, plan.offer)
        key_name = register_key(public_key, partial(self._list_keys, deadline), add_key)
        if not self._launches.acquire(Priority.USER, deadline):
            raise Rejected(f"Lambda takes one launch in {REQUESTS_PER_LAUNCH} seconds", "Try again shortly.")
        request = {**plan.handle, "ssh_key_names": [key_name]}
        try:
            return self.api.create("/instance-operations/launch", deadline, request)["data"][
                "instance_ids"
            ].texts
        except Refused as error:
            if error.code == _SOLD_OUT:
                raise sold_out(self.vendor.name, plan.offer) from None
            raise

    def machine_teardown_notes(self, node: Node) -> list[str]:
        kept = [f"The filesystem {name} stays, and keeps billing." for name in node.handle or ()]
        return [*super().machine_teardown_notes(node), *kept]

    def terminate_machine(self, node: Node, deadline: Deadline) -> None:
        if node.status == "terminating":
            return
        try:
            self.api.change("POST", "/instance-operations/terminate", deadline, {"instance_ids": [node.key]})
        except Refused as error:
            if error.code != _NO_SUCH_OBJECT:
                raise

    def _list_keys(self, deadline: Deadline) -> list[tuple[str | None, str | None]]:
        keys = self.api.members(
            self.api.read("/ssh-keys", deadline, priority=Priority.USER)["data"], "SSH keys"
        )
        return [(key["name"].text, key["public_key"].text) for key in keys]

    def _list_filesystems(self, deadline: Deadline) -> list[Volume]:
        records = self.api.members(self.api.read("/file-systems", deadline)["data"], "filesystems")
        return read_each(records, partial(mapping.to_volume, self.name))[0]
