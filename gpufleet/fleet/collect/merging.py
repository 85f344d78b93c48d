"""Lays what the fleet knows over the providers' rows: readings, list prices, leases, open entries."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from gpufleet.catalogs.list_prices import ListPrices
from gpufleet.fleet.collect.load import LoadMonitor
from gpufleet.fleet.collect.reconciling import LISTING_LAG
from gpufleet.fleet.collect.source import Listing, Source
from gpufleet.fleet.store.entries import Entry, Launch, Ledger, Teardown
from gpufleet.model import Gpu, Job, Node, Reading, Target, cards

RowT = TypeVar("RowT", Node, Job)


class RowMerger:
    """Remembers its results, so that a row whose inputs did not change stays the same object."""

    def __init__(self, prices: ListPrices, load: LoadMonitor) -> None:
        self._prices = prices
        self._load = load
        self._merged: dict[str, tuple[Target, object, dict[str, Any], Any]] = {}

    def merge(self, sources: Sequence[Source], ledger: Ledger, now: datetime) -> tuple[list[Node], list[Job]]:
        earlier, self._merged = self._merged, {}
        noted = {*ledger.leases, *(teardown.target for teardown in ledger.teardowns)}
        nodes: list[Node] = []
        jobs: list[Job] = []
        for source in sources:
            if listing := source.listing:
                for node in listing.inventory.nodes:
                    changes = _journal_notes(node, listing, ledger, now) if node.id in noted else {}
                    nodes.append(self._remembered(earlier, node, self._load.readings(node.id, now), changes))
                listed = listing.inventory.jobs
                if noted:
                    listed = [
                        self._remembered(earlier, job, None, _journal_notes(job, listing, ledger, now))
                        if job.id in noted
                        else job
                        for job in listed
                    ]
                jobs += listed
            nodes += _unlisted_machines(source.name, listing, ledger)
        return nodes, jobs

    def _remembered(
        self,
        earlier: Mapping[str, tuple[Target, object, dict[str, Any], Any]],
        row: RowT,
        readings: Mapping[int, Reading] | None,
        changes: dict[str, Any],
    ) -> RowT:
        known = earlier.get(row.id)
        if not (known and known[0] is row and known[1] is readings and known[2] == changes):
            everything = changes | (self._node_changes(row, readings) if isinstance(row, Node) else {})
            known = row, readings, changes, replace(row, **everything) if everything else row
        self._merged[row.id] = known
        merged: RowT = known[3]
        return merged

    def _node_changes(self, node: Node, readings: Mapping[int, Reading] | None) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if readings and node.cards and node.status not in ("down", "stopped"):
            changes["cards"] = tuple(_measured(card, readings.get(card.index)) for card in node.cards)
        unpriced = node.cost_per_hour is None and node.instance_type and node.has_gpus and not node.rented
        if unpriced and (price := self._prices.price(node)) is not None:
            changes |= {"cost_per_hour": price, "cost_source": "list"}
        return changes


def _measured(card: Gpu, reading: Reading | None) -> Gpu:
    if reading is None:
        return card
    return replace(
        card,
        load=reading.load,
        memory_gib=reading.memory_gib or card.memory_gib,
        memory_used_gib=reading.memory_used_gib,
        temperature_c=reading.temperature_c,
        power_w=reading.power_w,
        fault=card.fault or reading.fault,
        state="unavailable" if reading.fault else card.state,
    )


def _journal_notes(row: Target, listing: Listing, ledger: Ledger, now: datetime) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    lease = ledger.leases.get(row.id)
    if lease and lease.account == listing.account and lease.covers(row):
        if lease.expires_at:
            changes["lease_expires_at"] = lease.expires_at
        if lease.down and isinstance(row, Node):
            changes["down_on_success"] = True
    for teardown in ledger.teardowns:
        if (teardown.target, teardown.account) == (row.id, listing.account):
            changes["reason"] = "tearing down" if teardown.in_progress(now) else "teardown unconfirmed"
    return changes


def _unlisted_machines(provider: str, listing: Listing | None, ledger: Ledger) -> Iterator[Node]:
    """A rented machine stays on screen and in the totals until its provider says that it is gone."""
    entries = {
        entry.target: entry
        for entry in (*ledger.launches, *ledger.teardowns)
        if entry.provider == provider and entry.rented and entry.target
    }
    for target, entry in entries.items():
        if listing and (listing.find(target) or _shows_gone(listing, entry)):
            continue
        tearing_down = isinstance(entry, Teardown)
        yield Node(
            provider=provider,
            key=entry.key or "",
            name=entry.name,
            status="unknown",
            reason="teardown unconfirmed"
            if tearing_down
            else f"launched from here; {provider} has not listed it",
            gpu_model=entry.gpu_model,
            cards=None if entry.gpus is None else cards(used=int(entry.gpus)),
            rented=True,
            cost_per_hour=entry.price_per_hour,
            cost_source=None if entry.price_per_hour is None else "list",
            region=entry.region,
            created_at=entry.target_created_at if isinstance(entry, Teardown) else entry.at,
            launch_id=None if tearing_down else entry.id,
            lease_expires_at=ledger.leases[target].expires_at if target in ledger.leases else None,
        )


def _shows_gone(listing: Listing, entry: Entry) -> bool:
    if listing.account != entry.account:
        # Not this key's machine to vouch for: the problems say so, and the totals keep to this account.
        return True
    lag = LISTING_LAG if isinstance(entry, Launch) else -LISTING_LAG
    return listing.is_complete(for_machines=True) and listing.asked_at - entry.at > lag
