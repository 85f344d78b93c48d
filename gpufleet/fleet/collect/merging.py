"""Lays what the fleet knows over the providers' rows: readings, list prices, leases, open entries."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from gpufleet.catalogs.list_prices import ListPrices
from gpufleet.fleet.collect.duplicates import Duplicates
from gpufleet.fleet.collect.joining import joined_fields
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.load import LoadMonitor
from gpufleet.fleet.store.entries import LISTING_LAG, Entry, Launch, Teardown
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.model import Gpu, Job, Node, Overlay, Reading, Rows, Target, cards


class RowMerger:
    """Visits only the rows that changed, and those that the journal names."""

    def __init__(self, prices: ListPrices, load: LoadMonitor) -> None:
        self._prices = prices
        self._load = load
        self._nodes: Overlay[Node] = Overlay()
        self._jobs: Overlay[Job] = Overlay(sparse=True)
        self._unlisted: Rows[Node] = Rows()

    def merge(
        self, listings: Mapping[str, Listing | None], duplicates: Duplicates, ledger: Ledger, now: datetime
    ) -> tuple[Rows[Node], Rows[Job]]:
        """`ledger` is `localised`."""
        listed = {name: listing for name, listing in listings.items() if listing}
        in_journal = {*ledger.leases, *filter(None, (teardown.target for teardown in ledger.teardowns))}
        noted = in_journal | duplicates.aliases.keys()

        def notes(row: Target) -> dict[str, Any]:
            if row.id not in noted or self._unlisted.get(row.id):
                return {}
            aliases = duplicates.aliases.get(row.id, ())
            changes: dict[str, Any] = {"aliases": aliases} if aliases else {}
            for alias in (it for it in aliases if it in in_journal):
                for listing in listed.values():
                    changes |= (
                        _journal_notes(copy, listing, ledger, now) if (copy := listing.find(alias)) else {}
                    )
            return changes | _journal_notes(row, listed[row.provider], ledger, now)

        # A vendor's price list may be unreadable while its machines are listed.
        launch_prices = {
            it.target: {"cost_per_hour": it.price_per_hour, "cost_source": "list"}
            for it in ledger.launches
            if it.rented and it.target and it.price_per_hour is not None
        }

        def of_node(node: Node) -> dict[str, Any]:
            changes = self._load_and_price(node)
            if others := duplicates.joined.get(node.id):
                measured = [replace(other, **self._load_and_price(other)) for other in others]
                changes |= joined_fields(replace(node, **changes), measured)
            if (
                node.any_card
                and not node.unfit
                and (fault := _unheeded_fault(node, changes.get("cards", ())))
            ):
                changes["unfit"] = f"a faulty GPU is still on offer ({fault})"
            if node.rented and node.cost_per_hour is None and node.status != "stopped":
                changes |= launch_prices.get(node.id, {})
            return changes | notes(node)

        unlisted = _unlisted_machines(listings, ledger)
        known = self._unlisted.get
        self._unlisted = Rows(old if (old := known(new.id)) and old == new else new for new in unlisted)
        shown = {name: duplicates.without.get(name, listing) for name, listing in listed.items()}
        nodes = {name: listing.nodes for name, listing in shown.items()} | {"": self._unlisted}
        renewed = noted | launch_prices.keys() | self._load.take_changed(now)
        return (
            self._nodes.apply(nodes, of_node, renewed),
            self._jobs.apply({name: listing.jobs for name, listing in shown.items()}, notes, noted),
        )

    def _load_and_price(self, node: Node) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if (
            (readings := self._load.readings(node.id))
            and node.cards
            and node.status not in ("down", "stopped")
        ):
            changes["cards"] = tuple(_measured(card, readings.get(card.index)) for card in node.cards)
        if node.status == "cordoned" and not node.fault and node.gpus_reserved < node.counts.unavailable:
            # A plugin need not mark them itself.
            own: Sequence[Gpu] = changes.get("cards") or node.cards or ()
            changes["cards"] = tuple(
                replace(it, reserved=it.state == "unavailable" and not it.fault) for it in own
            )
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
        fault=reading.fault or card.fault,
        state="unavailable" if reading.fault else card.state,
        reserved=card.reserved and not reading.fault,
    )


def _unheeded_fault(listed: Node, measured: Sequence[Gpu]) -> str | None:
    """Of a card that the node's scheduler has not withdrawn."""
    withdrawn = {card.index for card in listed.cards or () if card.fault} if measured else ()
    return next((card.fault for card in measured if card.fault and card.index not in withdrawn), None)


def _journal_notes(row: Target, listing: Listing, ledger: Ledger, now: datetime) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    lease = ledger.leases.get(row.id)
    if lease and lease.account == listing.scope.account:
        if lease.expires_at:
            changes["lease_expires_at"] = lease.expires_at
        if lease.actor and not lease.is_lifted:
            changes["lease_set_by"] = lease.actor
        if lease.down and isinstance(row, Node):
            changes["down_on_success"] = True
    for teardown in ledger.at_path(Teardown, row.id.removeprefix(row.provider)):
        if (teardown.target, teardown.account) == (row.id, listing.scope.account):
            changes["reason"] = "tearing down" if teardown.in_progress(now) else "teardown unconfirmed"
    return changes


def _unlisted_machines(listings: Mapping[str, Listing | None], ledger: Ledger) -> Iterator[Node]:
    """A rented machine stays on screen and in the totals until its provider says that it is gone."""
    # A machine's launch and its teardown may be placed under two providers of one account.
    entries = {
        (entry.namespace or entry.provider, entry.path): entry
        for entry in (*ledger.launches, *ledger.teardowns)
        if entry.provider in listings and entry.rented and entry.target
    }
    for entry in entries.values():
        provider, listing, target = entry.provider, listings[entry.provider], entry.target or ""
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
    if listing.scope.account != entry.account:
        # Not this key's machine to vouch for: the problems say so, and the totals keep to this account.
        return True
    lag = LISTING_LAG if isinstance(entry, Launch) else -LISTING_LAG
    return listing.is_complete(for_machines=True) and listing.asked_at - entry.at > lag
