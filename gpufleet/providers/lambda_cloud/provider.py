"""The Lambda provider."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from gpufleet.providers.lambda_cloud import KEYS, LambdaSettings, mapping
from gpufleet.providers.lambda_cloud.first_seen import FirstSeen
from gpufleet.sdk import Deadline, Folders, Inventory, NoCapacity, Node, Offer, Plan, Task, Volume, login_name
from gpufleet.sdk.cloud import ApiCloud, Periodic, VmCloud, fetch_extras, uncounted
from gpufleet.sdk.cloud.volumes import volumes_of
from gpufleet.sdk.http import Fields, Priority, RateLimiter, Refused, Vendor, read_each, segment
from gpufleet.sdk.ssh.keys import Login

FILESYSTEMS_FOLDER = "/lambda/nfs"
LONGEST_NAME = 64
LONGEST_TAG_VALUE = 128
LARGEST_BATCH = 100  # Lambda states no limit. This is the size of its largest page.
REQUESTS_PER_LAUNCH = 12  # Lambda takes one request a second, and one launch in twelve.

_TAG_KEY = re.compile(r"(?!lambda-ai-|gpufleet-)[a-z][a-z0-9:-]{1,54}")
_NO_SUCH_OBJECT = "global/object-does-not-exist"


def _tags(task: Task) -> dict[str, str]:
    """The owner, and those of the task's labels that Lambda accepts."""
    owner = {mapping.OWNER_TAG: login} if (login := login_name()) else {}
    tags = {**owner, **task.labels}.items()
    return {key: value for key, value in tags if _TAG_KEY.fullmatch(key) and len(value) <= LONGEST_TAG_VALUE}


class Lambda(ApiCloud[LambdaSettings], VmCloud[LambdaSettings]):
    vendor = Vendor(
        name="Lambda",
        base_url="https://cloud.lambda.ai/api/v1",
        other_urls=("https://cloud.lambda.com/api/v1", "https://cloud.lambdalabs.com/api/v1"),
        keys=KEYS,
        global_ids=True,
        requests_per_second=0.9,
        sold_out="instance-operations/launch/insufficient-capacity",
        readable={"machines": "/instances", "prices": "/instance-types", "SSH keys": "/ssh-keys"},
    )

    def __init__(self, name: str, settings: LambdaSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._first_seen = FirstSeen(folders.state / "first-seen.json")
        self._filesystems = Periodic[list[Volume]](120, self._list_filesystems, [])
        self._launches = RateLimiter(
            self.api.requests_per_second / REQUESTS_PER_LAUNCH, shared_as=lambda: f"{self.account()}-launches"
        )

    def machines(self, deadline: Deadline) -> Inventory:
        records = self.api.records("/instances", deadline, "data")
        nodes, lost = self.read_machines(records, partial(mapping.to_node, self.name))
        fetch_extras(deadline, self._filesystems.refresh)
        return Inventory(
            nodes=self._first_seen.dated(nodes),
            volumes=self._filesystems.value,
            partial=lost,
            uncounted=uncounted({"filesystems": self._filesystems}),
        )

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        record = self.machine_record(key, deadline)
        return None if record is None else mapping.to_node(self.name, key, record)

    def machine_record(self, key: str, deadline: Deadline) -> Fields | None:
        return self.api.record(f"/instances/{segment(key)}", deadline, "data")

    def login(self, node: Node) -> Login | None:
        return Login(node.address, self.settings.ssh_user, self.settings.ssh_port) if node.address else None

    def may_recover(self, node: Node) -> bool:
        return node.raw_status == "unhealthy"

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.USER if gpus else Priority.LISTING
        if not (entries := self.api.read("/instance-types", deadline, priority=priority)["data"]).is_object:
            raise self.api.unreadable("no prices")
        return [offer for entry in entries.members for offer in mapping.to_offers(self.name, entry)]

    def launch_request(self, task: Task, offer: Offer, launch_id: str) -> dict[str, Any]:
        tags = {**_tags(task), mapping.LAUNCH_TAG: launch_id}
        names = sorted({it.name for it in volumes_of(task, offer, self._filesystems.value).values()})
        return {
            **({"file_system_names": names} if names else {}),
            "name": task.name[:LONGEST_NAME],
            "instance_type_name": offer.key,
            "region_name": offer.region or task.region,
            "ssh_key_names": ["(your SSH key)"],
            "tags": [{"key": key, "value": value} for key, value in tags.items()],
        }

    def look_for_volumes(self, names: Sequence[str], deadline: Deadline) -> None:
        self._filesystems.value = self._list_filesystems(deadline)

    def host_paths(self, task: Task, offer: Offer) -> dict[str, str]:
        found = volumes_of(task, offer, self._filesystems.value)
        return {path: f"{FILESYSTEMS_FOLDER}/{volume.name}" for path, volume in found.items()}

    def launch_warnings(self, task: Task, offer: Offer) -> list[str]:
        return super().launch_warnings(task, offer) + [
            f"The label {key} is not put on the machine: Lambda's tags cannot hold it"
            for key in task.labels
            if key not in _tags(task)
        ]

    def create_machines(self, plan: Plan, public_key: str, deadline: Deadline) -> list[str]:
        if plan.handle["region_name"] is None:
            raise self.sold_out(plan.offer)
        key_name = self.register_key("/ssh-keys", public_key, deadline, "data")
        if not self._launches.acquire(Priority.USER, deadline):
            raise NoCapacity(f"Lambda takes one launch in {REQUESTS_PER_LAUNCH} seconds")
        request = {**plan.handle, "ssh_key_names": [key_name]}
        reply = self.rent("/instance-operations/launch", request, plan.offer, deadline)
        return reply["data"]["instance_ids"].texts

    def machine_teardown_notes(self, node: Node) -> list[str]:
        kept = [f"The filesystem {name} stays, and keeps billing." for name in node.handle or ()]
        return [*super().machine_teardown_notes(node), *kept]

    def terminate_machine(self, node: Node, deadline: Deadline) -> None:
        if node.status != "terminating":
            self.run_batch("terminate", [node], deadline)

    def batch_size(self, action: str) -> int:
        return LARGEST_BATCH if action == "terminate" else 1

    def run_batch(self, action: str, nodes: Sequence[Node], deadline: Deadline) -> None:
        keys = [node.key for node in nodes]
        while keys:
            try:
                self.api.change("POST", "/instance-operations/terminate", deadline, {"instance_ids": keys})
                return
            except Refused as error:  # One machine that is gone fails the call for all.
                if error.code != _NO_SUCH_OBJECT:
                    raise
                if len(keys) == 1:
                    return
                records = self.api.records("/instances", deadline, "data", priority=Priority.USER)
                listed = {record["id"].text for record in records if record["status"].text != "terminated"}
                if listed.issuperset(keys):
                    raise
                keys = [key for key in keys if key in listed]

    def _list_filesystems(self, deadline: Deadline) -> list[Volume]:
        records = self.api.records("/file-systems", deadline, "data")
        return read_each(records, partial(mapping.to_volume, self.name))
