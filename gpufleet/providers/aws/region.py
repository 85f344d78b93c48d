"""Listing one region: its instances, and the disks and reservations that bill beside them."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from gpufleet.providers.aws.api import Api, Operation, where
from gpufleet.providers.aws.catalog import Catalog, family_of, is_accelerated
from gpufleet.providers.aws.instances import GONE, LAUNCH_TAG, is_wanted, tags_of, to_node, to_termination
from gpufleet.sdk import Deadline, Inventory, Node, ProviderError, Reservation, Volume
from gpufleet.sdk.cloud import Periodic, fetch_extras, time_for_extras
from gpufleet.sdk.http import Fields, Refused
from gpufleet.sdk.text import counted
from gpufleet.sdk.threads import begin, in_parallel

EXTRAS_EVERY_SECONDS = 300
# Reads are eventually consistent, and an instance that has ended stays listed for an hour.
MAY_BE_MISSING_FOR = timedelta(minutes=10)
MOST_FILTER_VALUES = 200

T = TypeVar("T")
R = TypeVar("R")  # a region, or its name


class Region:
    def __init__(self, provider: str, name: str, account: str, api: Api, catalog: Catalog) -> None:
        self.name = name
        self.latest = Inventory()
        self._provider, self._account, self._api, self._catalog = provider, account, api, catalog
        self._own_volumes = Periodic[list[Fields]](EXTRAS_EVERY_SECONDS, self._list_own_volumes, [])
        self._reservations = Periodic[list[Fields]](EXTRAS_EVERY_SECONDS, self._list_reservations, [])
        self.billing = {
            f"capacity reservations in {name}": self._reservations,
            f"volumes in {name}": self._own_volumes,
        }
        self._disks: dict[tuple[str, str | None], list[Fields]] = {}  # of stopped instances, by id and stop

    def listing(self, deadline: Deadline) -> Inventory:
        records = self._instances(deadline, MaxResults=1000, IncludeManagedResources=True)
        lost = sum(not record["InstanceId"].text for record in records)
        wanted = [*{key: it for it in records if (key := it["InstanceId"].text) and is_wanted(it)}.values()]
        refreshes = (self._own_volumes.refresh, self._reservations.refresh, partial(self._list_disks, wanted))
        fetch_extras(deadline, *refreshes, partial(self._look_up_prices, wanted))
        with time_for_extras(deadline) as step:
            rows = [(self._node(record, step), record) for record in wanted]
            volumes = [self._volume(record, step) for record in self._own_volumes.value]
            reservations = [self._reservation(record, step) for record in self._reservations.value]
        listed = {node.key for node, _ in rows}
        lagging = [node for node in self.latest.nodes if node.key not in listed and may_be_missing(node)]
        self.latest = Inventory(
            nodes=[*(node for node, _ in rows if node.raw_status not in GONE), *lagging],
            terminations=[to_termination(node, record) for node, record in rows if node.raw_status in GONE],
            volumes=volumes,
            reservations=reservations,
            partial=f"{counted(lost, 'instance')} in {self.name} had no id, and may be billing."
            if lost
            else None,
        )
        return self.latest

    def unread(self) -> Inventory:
        """What it had when it last answered, since that may still bill."""
        reason = f"{self.name} cannot be read now"
        nodes = [replace(it, status="unknown", reason=reason, lease_timer=False) for it in self.latest.nodes]
        return replace(self.latest, nodes=nodes)

    def record(self, key: str, deadline: Deadline) -> Fields | None:
        try:
            found = self._instances(deadline, InstanceIds=[key], IncludeManagedResources=True)
        except Refused as error:
            if error.code != "InvalidInstanceID.NotFound":
                raise
            return None
        return next((it for it in found if it["InstanceId"].text == key), None)

    def node(self, record: Fields) -> Node:
        """Without its price. It makes no request."""
        kind = self._catalog.known_type(self.name, record["InstanceType"].text or "")
        return to_node(self._provider, self.name, record, kind, None)

    def on_demand_price(self, instance_type: str | None, deadline: Deadline) -> float | None:
        if not (instance_type and is_accelerated(instance_type)):
            return None
        return _known(lambda: self._catalog.prices(self.name, deadline, family_of(instance_type))).get(
            instance_type
        )

    def zones_with_reservations(self, instance_type: str) -> list[str | None]:
        """Those where a launch would use an open one that is paid for anyway."""
        return [
            it["AvailabilityZone"].text
            for it in self._reservations.value
            if (it["InstanceType"].text, it["InstanceMatchCriteria"].text) == (instance_type, "open")
            and it["AvailableInstanceCount"].count
        ]

    def _instances(self, deadline: Deadline, **parameters: object) -> list[Fields]:
        groups = self._api.records(
            Operation("DescribeInstances", self.name), "Reservations", deadline, **parameters
        )
        return [record for group in groups for record in group["Instances"].members]

    def _look_up_prices(self, records: Sequence[Fields], deadline: Deadline) -> None:
        """Side by side, so that `_node` finds them at hand."""
        kinds = {
            (it["InstanceType"].text, it["InstanceLifecycle"].text, it["State"]["Name"].text): it
            for it in records
        }
        if kinds:
            types = begin(partial(_known, partial(self._catalog.types, self.name, deadline)))
            in_parallel(lambda record: self._price(record, deadline), kinds.values(), 8)
            types.result()

    def _node(self, record: Fields, deadline: Deadline) -> Node:
        kind = self._catalog.known_type(self.name, record["InstanceType"].text or "")
        return to_node(self._provider, self.name, record, kind, self._price(record, deadline))

    def _price(self, record: Fields, deadline: Deadline) -> float | None:
        kind, state, lifecycle = (
            record["InstanceType"].text,
            record["State"]["Name"].text,
            record["InstanceLifecycle"].text,
        )
        if state in GONE or lifecycle == "capacity-block":
            return None
        if state in ("stopping", "stopped"):
            disks = self._disks.get(_stop_of(record))
            prices = [self._disk_price(it, deadline) for it in disks or ()]
            return None if disks is None or None in prices else round(sum(filter(None, prices), 0.0), 6)
        if lifecycle == "spot":
            zones = _known(lambda: self._catalog.spot_prices(self.name, deadline)).get(kind or "", {})
            return zones.get(record["Placement"]["AvailabilityZone"].text or "")
        return self.on_demand_price(kind, deadline)

    def _list_disks(self, records: Sequence[Fields], deadline: Deadline) -> None:
        stops = [_stop_of(it) for it in records if it["State"]["Name"].text in ("stopping", "stopped")]
        disks = {stop: self._disks[stop] for stop in stops if stop in self._disks}
        new = [stop for stop in stops if stop not in disks]
        try:
            for some in (new[at : at + MOST_FILTER_VALUES] for at in range(0, len(new), MOST_FILTER_VALUES)):
                found = self._volumes(deadline, **{"attachment.instance-id": [key for key, _ in some]})
                for stop in some:
                    disks[stop] = [
                        it
                        for it in found
                        if stop[0] in (to["InstanceId"].text for to in it["Attachments"].members)
                    ]
        except ProviderError:
            pass  # Their price is unknown, and `doctor` says why.
        self._disks = disks

    def _list_own_volumes(self, deadline: Deadline) -> list[Fields]:
        return self._volumes(deadline, tag_key=LAUNCH_TAG, status="available")

    def _volumes(self, deadline: Deadline, **filters: str | list[str]) -> list[Fields]:
        found = self._api.records(
            Operation("DescribeVolumes", self.name), "Volumes", deadline, Filters=where(**filters)
        )
        return [it for it in found if it["VolumeId"].text]

    def _disk_price(self, record: Fields, deadline: Deadline) -> float | None:
        rate = _known(lambda: self._catalog.disk_prices(self.name, deadline)).get(
            record["VolumeType"].text or ""
        )
        return round(rate * size, 6) if rate and (size := record["Size"].amount) else None

    def _volume(self, record: Fields, deadline: Deadline) -> Volume:
        key = record["VolumeId"].text or ""
        return Volume(
            provider=self._provider,
            key=key,
            name=f"{name} ({key})" if (name := tags_of(record).get("Name")) else key,
            attached=False,
            size_gb=record["Size"].amount,
            region=self.name,
            cost_per_hour=self._disk_price(record, deadline),
            created_at=record["CreateTime"].time,
        )

    def _list_reservations(self, deadline: Deadline) -> list[Fields]:
        """One that is shared with this account is billed to another."""
        operation = Operation("DescribeCapacityReservations", self.name)
        return [
            it
            for it in self._api.records(
                operation, "CapacityReservations", deadline, Filters=where(state="active")
            )
            if it["CapacityReservationId"].text and is_accelerated(it["InstanceType"].text)
            if (it["UnusedReservationBillingOwnerId"].text or it["OwnerId"].text) in (None, self._account)
        ]

    def _reservation(self, record: Fields, deadline: Deadline) -> Reservation:
        key, kind = record["CapacityReservationId"].text or "", record["InstanceType"].text
        unused = record["AvailableInstanceCount"].count or 0
        is_prepaid = record["ReservationType"].text == "capacity-block"
        price = None if is_prepaid else self.on_demand_price(kind, deadline)
        return Reservation(
            provider=self._provider,
            key=key,
            name=tags_of(record).get("Name") or key,
            machines=record["TotalInstanceCount"].count or unused,
            unused=unused,
            instance_type=kind,
            region=record["AvailabilityZone"].text or self.name,
            cost_per_hour=price and round(price * unused, 6),
        )


def try_each(regions: Sequence[R], work: Callable[[R], T]) -> tuple[list[T], dict[R, ProviderError]]:
    """Side by side. The results and the failures are each in the order of `regions`."""
    failures: dict[R, ProviderError] = {}

    def attempt(region: R) -> list[T]:
        try:
            return [work(region)]
        except ProviderError as error:
            failures[region] = error
            return []

    results = [result for found in in_parallel(attempt, regions) for result in found]
    return results, {region: failures[region] for region in regions if region in failures}


def may_be_missing(node: Node) -> bool:
    """Whether it is so new that EC2 may not list it, though it exists."""
    return node.created_at is not None and datetime.now(UTC) - node.created_at < MAY_BE_MISSING_FOR


def _stop_of(record: Fields) -> tuple[str, str | None]:
    return record["InstanceId"].text or "", record["StateTransitionReason"].text


def _known(fetch: Callable[[], Mapping[str, T]]) -> Mapping[str, T]:
    """A price that cannot be read must not hide a machine."""
    try:
        return fetch()
    except ProviderError:
        return {}
