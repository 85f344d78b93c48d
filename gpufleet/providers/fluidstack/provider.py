"""The Fluidstack provider."""

import re
from collections.abc import Mapping
from typing import ClassVar

from gpufleet.providers.fluidstack import KEYS, FluidstackSettings, mapping
from gpufleet.sdk import Deadline, Folders, Inventory, Launched, Node, Offer, Plan, ProviderError, Task
from gpufleet.sdk.cloud.extras import time_for_extras
from gpufleet.sdk.cloud.renting import launched, marked_name, preparing, size_warnings, sold_out
from gpufleet.sdk.cloud.vm_cloud import VmCloud
from gpufleet.sdk.http import ErrorDetail, Fields, Priority, Refused, Vendor, read_each, segment
from gpufleet.sdk.ssh.login import Login

MOST_PAGES = 200
OPERATING_SYSTEM = "ubuntu_22_04_lts_nvidia"

_PRICES = "/list_available_configurations"
_SOLD_OUT = re.compile(r"capacity|out of stock|sold out", re.IGNORECASE)


def _read_error(reply: Fields) -> ErrorDetail:
    faults = [f"{'.'.join(fault['loc'].texts)}: {fault['msg'].text}" for fault in reply["detail"].members]
    return ErrorDetail(
        reply["message"].text or reply["error"].text or reply["detail"].text or "; ".join(faults)
    )


class Fluidstack(VmCloud[FluidstackSettings]):
    vendor = Vendor(
        name="Fluidstack",
        base_url="https://platform.fluidstack.io",
        keys=KEYS,
        key_header="api-key",
        key_prefix="",
        requests_per_second=2,  # It publishes no limit.
        burst=4,
        read_error=_read_error,
        may_be_retired=True,
    )
    ssh_keys_path = "/ssh_keys"
    readable: ClassVar[Mapping[str, str]] = {
        "machines": "/instances",
        "prices": _PRICES,
        "SSH keys": ssh_keys_path,
    }

    def __init__(self, name: str, settings: FluidstackSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._beyond_first_page: set[str] = set()  # ids, in the last listing

    def to_node(self, key: str, record: Fields) -> Node | None:
        return mapping.to_node(self.name, key, record)

    def machines(self, deadline: Deadline) -> Inventory:
        pages = self._pages(deadline)
        found, without_id = read_each((record for page in pages for record in page), self.to_node)
        listed = {node.key for node in found if node}
        # Pages go by number, so a machine that ends between two of them moves another out of sight.
        slipped = [self._if_still_there(key, deadline) for key in self._beyond_first_page - listed]
        nodes = list(filter(None, found + slipped))
        first_page = {record["id"].text for page in pages[:1] for record in page}
        self._beyond_first_page = {node.key for node in nodes if node.key not in first_page}
        volumes = {volume.key: volume for node in nodes for volume in node.handle.volumes}
        return Inventory(nodes=nodes, volumes=list(volumes.values()), partial=self.without_id(without_id))

    def login(self, node: Node) -> Login | None:
        instance: mapping.Instance = node.handle
        return instance.login

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.LISTING if gpus is None else Priority.USER
        records = self.api.members(self.api.read(_PRICES, deadline, priority=priority), "prices")
        return [offer for record in records for offer in mapping.to_offers(self.name, record)]

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        region = offer.region or task.region
        request = {
            "name": marked_name(task.name, launch_id),
            "gpu_type": offer.key,
            "gpu_count": offer.gpus,
            **({"region": region.upper()} if region else {}),
            "operating_system_label": OPERATING_SYSTEM,
            "ssh_key": "(your SSH key)",
        }
        return self.plan_rental(task, offer, launch_id, request, size_warnings(task, offer))

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        with preparing():
            request = {**plan.handle, "ssh_key": self.registered_key(deadline)}
        try:
            return launched(self.vendor, self.api.create("/instances", deadline, request)["id"], plan.task)
        except Refused as error:
            if self._is_sold_out(error, plan.offer, deadline):
                raise sold_out(self.vendor, plan.offer) from None
            raise

    def machine_teardown_notes(self, node: Node) -> list[str]:
        kept = [f"The volume {volume.name} may stay, and keep billing." for volume in node.handle.volumes]
        return ["Everything on its local disk is deleted.", *kept]

    def terminate_machine(self, node: Node, deadline: Deadline) -> list[str]:
        try:
            self.api.change("DELETE", f"/instances/{segment(node.key)}", deadline)
        except Refused as error:
            if not error.not_found:
                raise
        return []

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
        for number in range(1, MOST_PAGES):
            query = {"page": str(number), "include_failed_instances": "true"}
            page = self.api.members(self.api.read("/instances", deadline, query), "machines")
            ids = {record["id"].text for record in page}
            if ids <= seen:
                return pages
            pages.append(page)
            seen |= ids
        raise self.api.unreadable("pages of machines that never end")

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
