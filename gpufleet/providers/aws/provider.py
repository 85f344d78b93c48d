"""The AWS provider."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from gpufleet.providers.aws import AwsSettings, request
from gpufleet.providers.aws.account import Account
from gpufleet.providers.aws.api import DENIED, NO_CAPACITY, Api, Operation
from gpufleet.providers.aws.checks import account_checks
from gpufleet.providers.aws.instances import GONE, LEASE_TAG, TIMER_TAG, Instance, to_termination
from gpufleet.providers.aws.launch import Launch
from gpufleet.providers.aws.offers import list_offers
from gpufleet.providers.aws.region import Region, may_be_missing, try_each
from gpufleet.sdk import (
    Check,
    Deadline,
    Folders,
    Inventory,
    Launched,
    NeverStarted,
    NoCapacity,
    Node,
    NotOffered,
    Offer,
    Plan,
    Pool,
    Progress,
    ProviderError,
    Rejected,
    Replica,
    Target,
    Task,
)
from gpufleet.sdk.cloud import VmCloud, preparing, uncounted
from gpufleet.sdk.http import Fields, Refused
from gpufleet.sdk.ssh.keys import Login

REGION_SHARE = 0.7  # of a call's time, so that a silent region leaves some for the rest of the work
_HALF_A_CENT = 0.005

T = TypeVar("T")


class Aws(VmCloud[AwsSettings]):
    refresh_seconds = 30
    pools = (Pool(name="on-demand", payment="rented"), Pool(name="spot", payment="spot"))

    def __init__(self, name: str, settings: AwsSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._api = Api(settings)
        self._account = Account(name, settings, folders, self._api)
        self._launched_in: dict[str, str] = {}  # regions by instance id, until a listing has them

    def account(self) -> str:
        return self._account.fingerprint()

    def key_namespace(self) -> str:
        return (self.settings.endpoint_url or "amazonaws.com").rstrip("/")

    def machines(self, deadline: Deadline) -> Inventory:
        regions = list(self._account.regions(deadline, anew_if_doubted=True).values())
        listings, failed = _in_each(regions, Region.listing, deadline)
        billing = {
            what: it for region in regions if region not in failed for what, it in region.billing.items()
        }
        notes = [it.partial for it in listings if it.partial]
        if failed:
            names, error = ", ".join(it.name for it in failed), next(iter(failed.values()))
            hint = "" if self.settings.regions else " To leave a region out, list the others in `regions`."
            notes.append(f"{names} cannot be read: {str(error).rstrip('.')}.{hint}")
            listings += [region.unread() for region in failed]
        return Inventory(
            nodes=[node for it in listings for node in it.nodes],
            volumes=[volume for it in listings for volume in it.volumes],
            reservations=[reservation for it in listings for reservation in it.reservations],
            terminations=[termination for it in listings for termination in it.terminations],
            partial=" ".join(notes) or None,
            uncounted=uncounted(billing),
        )

    def machine(self, key: str, deadline: Deadline) -> Node | None:
        if key not in self._launched_in:
            return super().machine(key, deadline)
        region = self._account.regions(deadline)[self._launched_in[key]]
        return None if (record := region.record(key, deadline)) is None else region.node(record)

    def manifest(self, target: Target, replica: Replica | None, deadline: Deadline) -> object:
        if not isinstance(target, Node):
            raise Rejected(f"{self.name} has no record of the job {target.name}", "Ask for its machine's.")
        if (record := self._record(target, deadline)) is None:
            raise Rejected(f"{target.name} is gone")
        return record.data

    def login(self, node: Node) -> Login | None:
        """A private address may be some other machine on the user's own network."""
        instance: Instance = node.handle
        if self.settings.public_ip:
            address = node.address if instance.has_public_address else None
        else:
            address = instance.private_address
        if node.managed_by or not address:
            return None
        return Login(address, self.settings.ssh_user, self.settings.ssh_port)

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        regions = list(self._account.regions(deadline).values())[
            : 1 if self.settings.has_regional_ids else None
        ]
        found, _ = _in_each(
            regions,
            lambda it, step: list_offers(self.name, it.name, self._account.catalog, self.settings, step),
            deadline,
        )
        return [offer for some in found for offer in some]

    def launch_request(self, task: Task, offer: Offer, launch_id: str) -> dict[str, Any]:
        return request.instance_request(task, offer, launch_id, self.settings)

    def launch_warnings(self, task: Task, offer: Offer) -> list[str]:
        return list(request.warnings(task, offer))

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        return replace(
            super().plan(task, offer, launch_id),
            terms=tuple(request.terms(task, offer, self.settings)),
            can_stop=offer.tier != "spot",
            carries_lease=True,
            lease_timer=bool(task.lease_seconds),
        )

    def create_machines(self, plan: Plan, public_key: str, deadline: Deadline) -> list[str | None]:
        offer, name = plan.offer, plan.offer.region or ""
        with preparing():
            region, catalog = self._region(name, deadline), self._account.catalog
            kind = catalog.types(name, deadline).get(offer.key)
            prices = catalog.spot_prices(name, deadline).get(offer.key, {}) if offer.tier == "spot" else None
        if kind is None:
            raise NotOffered(f"EC2 does not sell {offer.key} in {name}")
        if prices is None:
            reserved = region.zones_with_reservations(offer.key)
            zones = sorted(kind.zones, key=lambda zone: zone not in reserved)
        else:
            limit = (plan.max_price or offer.price_per_hour or 0) + _HALF_A_CENT
            zones = sorted(
                (it for it in kind.zones if it in prices and prices[it] <= limit), key=prices.__getitem__
            )
            if not zones:
                raise NoCapacity(
                    f"The spot price of {offer.key} in {name} has risen", "Allow more with --max-price."
                )
        try:
            key = Launch(self._api, self.settings, plan, kind, deadline).run(zones, public_key)
        except NoCapacity as error:
            dearer = [price for zone, price in (prices or {}).items() if zone not in zones]
            if dearer and not error.fix:
                fix = f"Other zones start at ${min(dearer):.2f}/h: allow that with --max-price."
                raise type(error)(error.cause, fix) from None
            raise
        if key:
            self._launched_in[key] = name
        return [key]

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        self._launched_in[launched.key] = plan.offer.region or ""
        try:
            super().hand_over(plan, launched, bundle, progress, deadline)
        except ProviderError:
            record = None
            with suppress(ProviderError):
                region = self._region(plan.offer.region, deadline)
                record = region.record(launched.key, deadline)
            if record and record["State"]["Name"].text in GONE:
                cause = to_termination(region.node(record), record).cause
                raise NeverStarted(
                    f"{launched.name} is gone again. {cause}", "Nothing bills: launch it again."
                ) from None
            raise
        finally:
            del self._launched_in[launched.key]

    def note_working_timer(self, node: Node, deadline: Deadline) -> None:
        self._change(
            "CreateTags", node, deadline, Resources=[node.key], Tags=[{"Key": TIMER_TAG, "Value": node.key}]
        )

    def read_lease(self, target: Target, deadline: Deadline) -> str | None:
        assert isinstance(target, Node)
        if (record := self._record(target, deadline)) is None:
            raise ProviderError(f"EC2 does not list {target.name} now", "If it is new, try again.")
        return self._region(target.region, deadline).node(record).lease_note

    def write_lease(self, target: Target, note: str, deadline: Deadline) -> None:
        assert isinstance(target, Node)
        record = self._record(target, deadline)
        if record is None or (node := self._region(target.region, deadline).node(record)).raw_status in GONE:
            raise Rejected(f"{target.name} is gone, so its lease cannot be changed")
        try:
            self._change("TerminateInstances", node, deadline, InstanceIds=[node.key], DryRun=True)
        except Refused as error:
            if error.code != "DryRunOperation":
                raise Rejected(
                    f"A lease takes the right to tear {node.name} down. {error.cause}", error.fix
                ) from None
        try:
            self._change(
                "CreateTags", node, deadline, Resources=[node.key], Tags=[{"Key": LEASE_TAG, "Value": note}]
            )
        except Refused as error:
            # A lease that is kept elsewhere would not hold back what obeys the tag.
            if error.code in DENIED and node.lease_note is None:
                raise NotOffered(f"you may not tag {node.name}") from None
            raise

    def machine_teardown_notes(self, node: Node) -> list[str]:
        instance: Instance = node.handle
        return [
            "Its local disks are deleted, and so are the volumes that were set to end with it.",
            *(f"The volume {key} stays, and keeps billing." for key in instance.kept_volumes),
            *["If its spot request is persistent, EC2 rents another: cancel that."]
            * instance.has_open_request,
        ]

    def terminate_machine(self, node: Node, deadline: Deadline) -> None:
        try:
            self._change("TerminateInstances", node, deadline, InstanceIds=[node.key])
        except Refused as error:
            if error.code == "OperationNotPermitted":
                fix = "Turn its termination protection off in the EC2 console."
                raise Rejected(f"{node.name} is protected from termination", fix) from None
            if error.code != "InvalidInstanceID.NotFound":
                raise

    def remains(self, target: Target, deadline: Deadline) -> str | None:
        """It asks only the target's own region, so that another which fails does not leave this in doubt."""
        if not isinstance(target, Node):
            listing = self.inventory(deadline)
            if any(job.id == target.id for job in listing.jobs):
                return "it is still listed"
            return None if listing.jobs_unread_on.isdisjoint(target.nodes) else "its machine does not answer"
        if (record := self._record(target, deadline)) is None:
            return "EC2 does not list it yet" if may_be_missing(target) else None
        return None if (state := record["State"]["Name"].text) in GONE else f"it is still {state}"

    def stop_notes(self, node: Node) -> list[str]:
        return [
            "Its instance store is wiped. Its volumes are kept, and keep billing.",
            "EC2 may have no capacity to start it again, and its public address then changes.",
            *["While it is stopped, its timer cannot enforce its lease."] * node.lease_timer,
        ]

    def start_price(self, node: Node, deadline: Deadline) -> float | None:
        return self._region(node.region, deadline).on_demand_price(node.instance_type, deadline)

    def stop(self, node: Node, deadline: Deadline) -> None:
        self._change("StopInstances", node, deadline, InstanceIds=[node.key])

    def start(self, node: Node, deadline: Deadline) -> None:
        try:
            self._change("StartInstances", node, deadline, InstanceIds=[node.key])
        except Refused as error:
            if error.code in NO_CAPACITY:
                raise NoCapacity(
                    f"EC2 has no {node.instance_type} left in {node.handle.zone}", "Try again later."
                ) from None
            raise

    def checks(self, deadline: Deadline) -> Iterator[Check]:
        yield from account_checks(self._account, self._api, deadline)
        yield from super().checks(deadline)

    def close(self) -> None:
        self._api.close()
        super().close()

    def _region(self, name: str | None, deadline: Deadline) -> Region:
        if (region := self._account.regions(deadline).get(name or "")) is None:
            raise Rejected(f"{name} is not among the regions of {self.name}", "Add it to `regions`.")
        return region

    def _record(self, node: Node, deadline: Deadline) -> Fields | None:
        return self._region(node.region, deadline).record(node.key, deadline)

    def _change(self, name: str, node: Node, deadline: Deadline, **parameters: object) -> None:
        if node.managed_by:
            raise Rejected(f"{node.name} belongs to {node.managed_by}", "Change it there.")
        self._api.change(Operation(name, node.region or ""), deadline, **parameters)


def _in_each(
    regions: Sequence[Region], work: Callable[[Region, Deadline], T], deadline: Deadline
) -> tuple[list[T], dict[Region, ProviderError]]:
    """Side by side. It raises only if all fail."""
    with deadline.within(deadline.remaining(60) * REGION_SHARE) as step:
        results, failures = try_each(regions, lambda region: work(region, step))
    if not results:
        raise failures[regions[0]]
    return results, failures
