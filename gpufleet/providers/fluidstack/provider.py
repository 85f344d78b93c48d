"""The Fluidstack provider."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from gpufleet.providers.fluidstack import KEYS, mapping
from gpufleet.sdk import Deadline, Folders, Inventory, Node, Offer, Plan, ProviderError, Task
from gpufleet.sdk.cloud import ApiCloud, VmCloud, marked_name, register_key, sold_out, time_for_extras
from gpufleet.sdk.credentials import CloudSettings
from gpufleet.sdk.http import Fields, Params, Priority, Refused, Vendor, read_each, segment
from gpufleet.sdk.ssh.keys import Login

OPERATING_SYSTEM = "ubuntu_22_04_lts_nvidia"

_PRICES = "/list_available_configurations"
_SOLD_OUT = re.compile(r"capacity|out of stock|sold out", re.IGNORECASE)


class Fluidstack(ApiCloud[CloudSettings], VmCloud[CloudSettings]):
    vendor = Vendor(
        name="Fluidstack",
        base_url="https://platform.fluidstack.io",
        keys=KEYS,
        key_header="api-key",
        key_prefix="",
        requests_per_second=2,  # It publishes no limit.
        burst=4,
        may_be_retired=True,
    )
    readable: ClassVar[Mapping[str, str]] = {
        "machines": "/instances",
        "prices": _PRICES,
        "SSH keys": "/ssh_keys",
    }

    def __init__(self, name: str, settings: CloudSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._beyond_first_page: set[str] = set()  # ids, in the last listing

    def machines(self, deadline: Deadline) -> Inventory:
        pages = self._pages(deadline)
        records = (record for page in pages for record in page)
        found, without_id = read_each(records, partial(mapping.to_node, self.name))
        listed = {node.key for node in found if node}
        # Pages go by number, so a machine that ends between two of them moves another out of sight.
        slipped = [self._if_still_there(key, deadline) for key in self._beyond_first_page - listed]
        nodes = list(filter(None, found + slipped))
        first_page = {record["id"].text for page in pages[:1] for record in page}
        self._beyond_first_page = {node.key for node in nodes if node.key not in first_page}
        volumes = {volume.key: volume for node in nodes for volume in node.handle.volumes}
        return Inventory(nodes=nodes, volumes=list(volumes.values()), partial=self.without_id(without_id))

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        if (reply := self.api.find(f"/instances/{segment(key)}", deadline)) is None:
            return None
        return mapping.to_node(self.name, key, self.api.record(reply, "record of the machine"))

    def login(self, node: Node) -> Login | None:
        instance: mapping.Instance = node.handle
        return instance.login

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.LISTING if gpus is None else Priority.USER
        records = self.api.members(self.api.read(_PRICES, deadline, priority=priority), "prices")
        return [offer for record in records for offer in mapping.to_offers(self.name, record)]

    def launch_request(self, task: Task, offer: Offer, launch_id: str) -> dict[str, Any]:
        region = offer.region or task.region
        return {
            "name": marked_name(task.name, launch_id),
            "gpu_type": offer.key,
            "gpu_count": offer.gpus,
            **({"region": region.upper()} if region else {}),
            "operating_system_label": OPERATING_SYSTEM,
            "ssh_key": "(your SSH key)",
        }

    def create_machines(self, plan: Plan, public_key: str, deadline: Deadline) -> list[str | None]:
        def add_key(name: str) -> None:
            self.api.change("POST", "/ssh_keys", deadline, {"name": name, "public_key": public_key})

        key_name = register_key(public_key, partial(self._list_keys, deadline), add_key)
        try:
            return [self.api.create("/instances", deadline, {**plan.handle, "ssh_key": key_name})["id"].text]
        except Refused as error:
            if self._is_sold_out(error, plan.offer, deadline):
                raise sold_out(self.vendor.name, plan.offer) from None
            raise

    def machine_teardown_notes(self, node: Node) -> list[str]:
        kept = [f"The volume {volume.name} may stay, and keep billing." for volume in node.handle.volumes]
        return [*super().machine_teardown_notes(node), *kept]

    def terminate_machine(self, node: Node, deadline: Deadline) -> None:
        self.api.delete(f"/instances/{segment(node.key)}", deadline)

    def stop_notes(self, node: Node) -> list[str]:
        return [
            "Fluidstack does not say that its disk is kept: save what you need.",
            "It keeps billing, at Fluidstack's price for stopped machines.",
        ]

    def start_price(self, node: Node, deadline: Deadline) -> float | None:
        gpus = node.counts.total
        offers = (offer for offer in self.offers(deadline, gpus) if offer.key == node.instance_type)
        per_gpu = next((offer.price_per_gpu_hour for offer in offers), None)
        return round(per_gpu * gpus, 6) if per_gpu and gpus else None

    def stop(self, node: Node, deadline: Deadline) -> None:
        self.api.change("PUT", f"/instances/{segment(node.key)}/stop", deadline)

    def start(self, node: Node, deadline: Deadline) -> None:
        self.api.change("PUT", f"/instances/{segment(node.key)}/start", deadline)

    def _pages(self, deadline: Deadline) -> list[list[Fields]]:
        """Nothing marks the last page, so this reads on until one brings no new id."""
        pages: list[list[Fields]] = []
        seen: set[str | None] = set()

        def next_page(reply: Fields) -> Params | None:
            page = self.api.members(reply, "machines")
            ids = {record["id"].text for record in page}
            if ids <= seen:
                return None
            pages.append(page)
            seen.update(ids)
            return {"page": len(pages) + 1}

        self.api.pages("/instances", deadline, {"page": 1, "include_failed_instances": True}, next_page)
        return pages

    def _list_keys(self, deadline: Deadline) -> list[tuple[str | None, str | None]]:
        keys = self.api.members(self.api.read("/ssh_keys", deadline, priority=Priority.USER), "SSH keys")
        return [(key["name"].text, key["public_key"].text) for key in keys]

    def _if_still_there(self, key: str, deadline: Deadline) -> Node | None:
        try:
            return self.machine(key, deadline)
        except Refused:  # The answer for a deleted machine is not documented.
            return None

    def _is_sold_out(self, refusal: Refused, offer: Offer, deadline: Deadline) -> bool:
        """No error is documented for it, so the price list is asked too."""
        if refusal.status in (401, 402, 403):
            return False
        if _SOLD_OUT.search(refusal.message):
            return True
        try:
            with time_for_extras(deadline) as extras:
                return not any(
                    now.id == offer.id and now.available for now in self.offers(extras, offer.gpus)
                )
        except ProviderError:
            return False
