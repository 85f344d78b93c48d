"""What providers of rented machines share, whether they rent VMs or containers."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ClassVar, TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from gpufleet.catalogs.gpus import canonical_name
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NoCapacity, ProviderError, Rejected, Uncertain
from gpufleet.model import CardState, Check, Gpu, Launched, Node, Offer, Pool, Replica, Target, Task
from gpufleet.sdk.credentials import CloudSettingsT
from gpufleet.sdk.http import Api, Fields, Priority, Refused, Vendor, is_loopback, read_each
from gpufleet.sdk.plugin import SettingsT
from gpufleet.sdk.protocols import Provider
from gpufleet.sdk.ssh.keys import same_key
from gpufleet.storage import Folders
from gpufleet.text import counted

LONGEST_NAME = 60  # that all vendors are known to take

_MARKED_NAME = re.compile(r"(.*)-gf([0-9a-f]{12})", re.DOTALL)

T = TypeVar("T")


class Cloud(Provider[SettingsT]):
    pools: Sequence[Pool] = (Pool(payment="rented"),)

    def check_offer(self, task: Task, offer: Offer) -> list[str]:
        """For `plan`: raise `Rejected` if the offer's pool cannot take the task, and return any warnings."""
        named = (pool for pool in self.pools if pool.name == offer.pool)
        paid_alike = (pool for pool in self.pools if (pool.payment == "spot") == (offer.tier == "spot"))
        if (most := (*named, *paid_alike, *self.pools)[0].max_nodes) is not None and task.nodes > most:
            limit = "one node" if most == 1 else f"at most {most:g} nodes"
            raise Rejected(
                f"{self.name} runs a job on {limit}", "Launch it on Kubernetes, or lower num_nodes."
            )
        if task.spot and offer.tier != "spot":
            raise Rejected(f"{self.name} has no spot machines", "Remove use_spot or --spot.")
        surplus = (
            f"The task asks for {counted(task.gpus, 'GPU')}, but this machine has and bills {offer.gpus}"
        )
        return [surplus] if task.gpus < offer.gpus else []

    def checks(self, deadline: Deadline) -> Iterator[Check]:
        try:
            yield from self.further_checks(deadline)
        except ProviderError as error:
            yield Check(outcome="warning", finding=error.cause, fix=error.fix or None)

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        """More lines for `doctor`. A `ProviderError` from here becomes a warning."""
        return iter(())


class ApiCloud(Cloud[CloudSettingsT]):
    """For a vendor with a JSON API and a key. Supplies `self.api`, `account` and `doctor`'s checks."""

    vendor: ClassVar[Vendor]

    def __init__(self, name: str, settings: CloudSettingsT, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self.api = Api(self.vendor, settings)

    def account(self) -> str:
        return self.api.fingerprint()

    def key_namespace(self) -> str | None:
        return self.api.canonical_url if self.vendor.global_ids else None

    def close(self) -> None:
        self.api.close()
        super().close()

    def checks(self, deadline: Deadline) -> Iterator[Check]:
        try:
            yield Check(outcome="ok", finding=f"Found an API key in {self.api.key().source}")
        except ProviderError as error:
            yield Check(outcome="failed", finding=error.cause, fix=error.fix)
            return
        url = urlsplit(self.api.base_url)
        if url.scheme == "http" and not is_loopback(url.hostname or ""):
            yield Check(
                outcome="warning", finding="The key is sent unencrypted", fix="Use https in base_url."
            )
        for position, (what, path) in enumerate(self.vendor.readable.items()):
            try:
                self.api.read(path, deadline, priority=Priority.USER)
            except ProviderError as error:
                finding, fix = f"Cannot read {what}: {error.cause}", error.fix or None
                yield Check(outcome="warning" if position else "failed", finding=finding, fix=fix)
                if not position:
                    return
            else:
                yield Check(outcome="ok", finding=f"Can read {what}")
        yield from super().checks(deadline)

    def machine_record(self, key: str, deadline: Deadline) -> Fields | None:
        """The vendor's own record of a machine, for `y` and `describe`. None if it is gone."""
        raise Rejected(f"{self.name} does not show its records", "A row's details have all that is known.")

    def manifest(self, target: Target, replica: Replica | None, deadline: Deadline) -> object:
        if not isinstance(target, Node):
            raise Rejected(f"{self.name} has no record of the job {target.name}", "Ask for its machine's.")
        if (record := self.machine_record(target.key, deadline)) is None:
            raise Rejected(f"{target.name} is gone")
        return record.data

    def read_machines(
        self, records: Sequence[Fields], read: Callable[[str, Fields], T | None], key: str = "id"
    ) -> tuple[list[T], str | None]:
        """As `read_each`, and the inventory's `partial` if any record had no id."""
        lost = sum(not record[key].text for record in records)
        partial = (
            f"{counted(lost, 'machine')} had no id and may be billing. See {self.vendor.name}'s console."
        )
        return read_each(records, read, key), partial if lost else None

    def rent(self, path: str, body: object, offer: Offer, deadline: Deadline, method: str = "POST") -> Fields:
        """Send the request that starts the bill, once. It fails as `submit` must."""
        try:
            return self.api.create(path, deadline, body, method)
        except Refused as refusal:
            if self.is_sold_out(refusal, offer, deadline):
                raise self.sold_out(offer) from None
            raise

    def is_sold_out(self, refusal: Refused, offer: Offer, deadline: Deadline) -> bool:
        pattern = self.vendor.sold_out
        return bool(pattern and re.search(pattern, f"{refusal.code} {refusal.message}", re.IGNORECASE))

    def sold_out(self, offer: Offer) -> NoCapacity:
        place = f" in {offer.region}" if offer.region else ""
        return NoCapacity(
            f"{self.vendor.name} has no {offer.gpus}x {offer.gpu_model or offer.key} left{place}"
        )

    def register_key(
        self, path: str, public_key: str, deadline: Deadline, field: str = "", key_field: str = "public_key"
    ) -> str:
        """The name of this SSH key in the list at `path`, to which it is posted if it is missing.

        For a vendor whose keys have a `name`. It fails as `Rejected`.
        """

        def find() -> str | None:
            keys = self.api.records(path, deadline, field, priority=Priority.USER)
            return next((key["name"].text for key in keys if same_key(key[key_field].text, public_key)), None)

        with preparing():
            if name := find():
                return name
            name = f"gpufleet-{hashlib.sha256(public_key.split()[1].encode()).hexdigest()[:12]}"
            try:
                self.api.change("POST", path, deadline, {"name": name, key_field: public_key})
            except ProviderError:
                if not find():  # The request may have worked all the same, or another launch added the key.
                    raise
            return name


def as_rented(
    node: Node,
    gpu_type: str | None,
    gpus: int | None,
    memory_gib: float | None = None,
    job: str | None = None,
) -> Node:
    """The node as one that bills, with its model and cards. `gpu_type` is the vendor's name for them."""
    state: CardState = "unavailable" if node.status in ("stopped", "down") else "used"
    card = partial(Gpu, state=state, memory_gib=memory_gib, jobs=(job,) if job else ())
    return replace(
        node,
        rented=True,
        gpu_model=canonical_name(gpu_type, memory_gib) if gpu_type else None,
        cards=None if gpus is None else tuple(card(index=index) for index in range(gpus)),
        cost_source=None if node.cost_per_hour is None else node.cost_source or "billed",
    )


def marked_name(name: str, launch_id: str) -> str:
    """A machine's name that carries its launch id, for a vendor without tags."""
    mark = f"-gf{launch_id}"
    return name[: LONGEST_NAME - len(mark)] + mark


def split_name(name: str) -> tuple[str, str | None]:
    """The user's own name, and the launch id if the name carries one."""
    match = _MARKED_NAME.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


@contextmanager
def preparing() -> Iterator[None]:
    """Wraps the calls before the paid one. Any failure becomes `Rejected`, since nothing was rented."""
    try:
        yield
    except FleetError as error:
        raise Rejected(error.cause, error.fix) from None


def launched(vendor: str, ids: Iterable[str | None], task: Task) -> Launched:
    """The result of a launch that created the machines with these ids, in order of rank."""
    keys = [key for key in ids if key]
    if not keys:
        raise Uncertain(f"{vendor} accepted the launch but gave no id")
    siblings = (Launched(kind="node", key=key, name=f"{task.name}-{n}") for n, key in enumerate(keys[1:], 1))
    return Launched(kind="node", key=keys[0], name=task.name, siblings=tuple(siblings))
