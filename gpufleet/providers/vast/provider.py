"""The Vast provider. Its machines are containers, which are reached over SSH as VMs are."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpufleet.providers.vast import VastSettings, request
from gpufleet.providers.vast.api import INSTANCES, INSTANCES_QUERY, VAST, change, instance_path, refusal
from gpufleet.providers.vast.instances import SECRET_FIELDS, Instance, to_node, to_volume
from gpufleet.providers.vast.label import Label
from gpufleet.providers.vast.market import Market
from gpufleet.sdk import (
    Check,
    Credit,
    Deadline,
    FleetError,
    Folders,
    Inventory,
    Launched,
    NeverStarted,
    NoCapacity,
    Node,
    Offer,
    Plan,
    Pool,
    Progress,
    ProviderError,
    RateLimited,
    Rejected,
    Target,
    Task,
    Uncertain,
    Volume,
)
from gpufleet.sdk.cloud import ApiCloud, Periodic, VmCloud, fetch_extras, uncounted
from gpufleet.sdk.http import Fields, Priority, Refused, read_each, segment
from gpufleet.sdk.ssh.keys import Login
from gpufleet.sdk.text import MASK, explain

ATTEMPTS = 5
RELABEL_TRIES = 4
PAUSE_SECONDS = 2


class Vast(ApiCloud[VastSettings], VmCloud[VastSettings]):
    vendor = VAST
    boots_image = True
    pools = (Pool(name="on-demand", payment="rented"), Pool(name="spot", payment="spot"))

    def __init__(self, name: str, settings: VastSettings, folders: Folders) -> None:
        if not settings.base_url and (url := os.environ.get("VAST_URL")):
            settings = replace(settings, base_url=url)
        super().__init__(name, settings, folders)
        self._market = Market(name, settings)
        self._balance = Periodic[float | None](120, self._read_balance, None)
        self._volumes = Periodic[list[Volume]](300, self._list_volumes, [])

    def machines(self, deadline: Deadline) -> Inventory:
        records = self.api.records(INSTANCES, deadline, "instances", INSTANCES_QUERY)
        nodes, lost = self.read_machines(records, partial(to_node, self.name))
        fetch_extras(deadline, self._balance.refresh, self._volumes.refresh)
        volumes, balance = self._volumes.value, self._balance.value
        spend = sum(row.cost_per_hour or 0 for rows in (nodes, volumes) for row in rows)
        credit = None if balance is None else Credit(balance=balance, spend_per_hour=spend or None)
        unread = uncounted({"volumes": self._volumes})
        return Inventory(nodes=nodes, volumes=volumes, credit=credit, partial=lost, uncounted=unread)

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        record = self._record(key, deadline)
        return None if record is None else to_node(self.name, key, record)

    def machine_record(self, key: str, deadline: Deadline) -> Fields | None:
        record = self._record(key, deadline)
        if record is None or not isinstance(data := record.data, dict):
            return None
        return Fields(data | {name: MASK for name in SECRET_FIELDS if data.get(name)})

    def login(self, node: Node) -> Login | None:
        instance: Instance = node.handle
        return instance.login

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        return self._market.offers(gpus, deadline)

    def launch_request(self, task: Task, offer: Offer, launch_id: str) -> dict[str, Any]:
        return request.instance_request(task, offer, launch_id, self.settings)

    def launch_warnings(self, task: Task, offer: Offer) -> list[str]:
        return list(request.warnings(task))

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        plan = super().plan(task, offer, launch_id)
        terms = tuple(request.terms(offer, plan.handle, self.settings))
        return replace(plan, terms=terms, carries_lease=True, lease_timer=True)

    def create_machines(self, plan: Plan, public_key: str, deadline: Deadline) -> list[str | None]:
        label = Label.parse(plan.handle["label"])._replace(lease=plan.lease_note)
        body = {
            **plan.handle,
            "label": str(label),
            "onstart": request.onstart(self.api.base_url, plan.launch_id),
        }
        try:
            reply = self.api.create(f"/api/v0/asks/{segment(plan.offer.key)}/", deadline, body, "PUT")
        except Refused as error:
            reply = Fields.parse(error.body.decode(errors="replace")) or Fields()
            raise self._failed_launch(error, reply, plan.offer, deadline) from None
        if reply["success"].flag is False:
            raise self._failed_launch(refusal(reply), reply, plan.offer, deadline)
        self._market.forget(plan.offer.key)
        return [reply["new_contract"].text]

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        node = None
        with suppress(ProviderError):
            node = self.machine(launched.key, deadline)
        if node and node.status == "stopped" and not node.interruption:  # The refusal was lost on its way.
            self._remove_contract(node.key, deadline)
            cause = (
                f"Vast could not start {launched.name}, and the stopped instance that it left is destroyed"
            )
            raise NeverStarted(cause, "Nothing bills: launch it again.")
        self._add_key(launched.key, deadline)
        super().hand_over(plan, launched, bundle, progress, deadline)

    def prepare_machine(self, node: Node, deadline: Deadline) -> None:
        self.run_command(node, ["sh", "-c", request.AWAIT_ONSTART], deadline)

    def note_working_timer(self, node: Node, deadline: Deadline) -> None:
        self._relabel(node, deadline, timer=node.key)

    def read_lease(self, target: Target, deadline: Deadline) -> str | None:
        return self._label(target, deadline).lease

    def write_lease(self, target: Target, note: str, deadline: Deadline) -> None:
        """One right, `instance_write`, allows both this and destroying it."""
        self._relabel(target, deadline, lease=note)

    def terminate_machine(self, node: Node, deadline: Deadline) -> None:
        self._destroy(node.key, deadline)

    def stop_notes(self, node: Node) -> list[str]:
        return [
            "Its disk is kept, and keeps billing.",
            "Others may then rent its GPUs, and a start waits until they are free again.",
            *["While it is stopped, its timer cannot enforce its lease."]
            * bool(node.lease_timer and node.lease_note),
        ]

    def start_price(self, node: Node, deadline: Deadline) -> float | None:
        instance: Instance = node.handle
        return instance.running_price

    def stop(self, node: Node, deadline: Deadline) -> None:
        change(self.api, "PUT", instance_path(node.key), deadline, {"state": "stopped"})

    def start(self, node: Node, deadline: Deadline) -> None:
        try:
            change(self.api, "PUT", instance_path(node.key), deadline, {"state": "running"})
        except Refused as error:
            if "queued" not in error.message:
                raise
            fix = "Vast starts it, and bills, once they are free. To call that off, stop it."
            raise NoCapacity("Its GPUs are rented to someone else", fix) from None

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        yield from super().further_checks(deadline)
        try:
            self._market.offers(None, deadline)
        except ProviderError as error:
            raise ProviderError(f"Cannot read prices: {error.cause}", error.fix) from None
        yield Check(outcome="ok", finding="Can read prices")

    def close(self) -> None:
        self._market.close()
        super().close()

    def _record(self, key: str, deadline: Deadline) -> Fields | None:
        """One that is gone is null. A 404 proves nothing."""
        reply = self.api.read(instance_path(key), deadline, {"owner": "me"}, Priority.USER)
        if reply["instances"].is_object:
            return reply["instances"]
        if isinstance(reply.data, dict) and reply.data.get("instances", ...) is None:
            return None
        raise self.api.unreadable(f"no record of the instance {key}")

    def _label(self, target: Target, deadline: Deadline) -> Label:
        if (record := self._record(target.key, deadline)) is None:
            raise Rejected(f"{target.name} is gone")
        return Label.parse(record["label"].text)

    def _relabel(self, target: Target, deadline: Deadline, **parts: str) -> None:
        """A label is written whole, so it is read again after a wait: the lease may have been moved."""
        for tries_left in reversed(range(RELABEL_TRIES)):
            label = self._label(target, deadline)._replace(**parts)
            try:
                change(self.api, "PUT", instance_path(target.key), deadline, {"label": str(label)}, ages=True)
                return
            except RateLimited as error:
                if not tries_left:
                    raise
                deadline.sleep(error.retry_after or PAUSE_SECONDS)

    def _destroy(self, key: str, deadline: Deadline) -> None:
        try:
            change(self.api, "DELETE", instance_path(key), deadline, {})
        except Refused as error:
            if "no_such_instance" not in f"{error.code} {error.message}":
                raise

    def _failed_launch(
        self, error: Rejected, reply: Fields, offer: Offer, deadline: Deadline
    ) -> ProviderError:
        """It may have left a contract: a stopped instance that bills for its disk."""
        if key := reply["new_contract"].text:
            try:
                self._remove_contract(key, deadline)
            except FleetError as failure:
                return Uncertain(
                    f"{error.cause}. It left the instance {key}, which bills: {explain(failure)}"
                )
        if key or "no_such_ask" in f"{reply['error'].text} {reply['msg'].text}":
            self._market.forget(offer.key)
            left = f". The stopped instance {key} that it left is destroyed" if key else ""
            return NoCapacity(f"Vast's offer {offer.key} ({offer.gpus}x {offer.gpu_model}) is taken{left}")
        if reply["error"].text == "invalid_price":
            self._market.forget(offer.key)
            return NoCapacity(f"The bid for Vast's offer {offer.key} is no longer enough")
        return error

    def _remove_contract(self, key: str, deadline: Deadline) -> None:
        with suppress(Uncertain):
            self._destroy(key, deadline)
        for _ in range(ATTEMPTS):
            if self._record(key, deadline) is None:
                return
            deadline.sleep(PAUSE_SECONDS, "the instance to go")
            self._destroy(key, deadline)
        raise ProviderError(f"Vast still lists the instance {key}")

    def _add_key(self, key: str, deadline: Deadline) -> None:
        """To this instance alone, so that a team's account gains no key."""
        body = {"ssh_key": self.keys.public_key(deadline)}
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                return change(self.api, "POST", instance_path(key, "ssh/"), deadline, body)
            except ProviderError as error:
                if isinstance(error, Refused) and "already" in error.message:
                    break
                if not attempts_left:
                    raise
            deadline.sleep(PAUSE_SECONDS, "Vast to take the SSH key")
        return None

    def _read_balance(self, deadline: Deadline) -> float | None:
        return self.api.read("/api/v0/users/current", deadline)["credit"].number

    def _list_volumes(self, deadline: Deadline) -> list[Volume]:
        records = self.api.records(
            "/api/v0/volumes", deadline, "volumes", {"owner": "me", "type": "all_volume"}
        )
        return read_each(records, partial(to_volume, self.name))
