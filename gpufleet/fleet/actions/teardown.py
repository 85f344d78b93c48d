"""Teardowns in the journal, and what proves one done."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, Rejected, explain
from gpufleet.fleet.actions.confirmation import Outcome, price_text
from gpufleet.fleet.actions.operation import Operation
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.identity import doubt_about_absence, find_target, is_succeeded, orders_on
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Lease, Process, Scope, Teardown, TeardownCause
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.lease_notes import carried_lease, is_same_order
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.fleet.store.name_locks import free_name
from gpufleet.fleet.team.sharing import Sharing
from gpufleet.model import Job, Node, Target
from gpufleet.sdk.actions import ActionSpec
from gpufleet.sdk.leases import CarriesLeases
from gpufleet.sdk.protocols import ConfirmsTeardown
from gpufleet.text import as_arguments, plain, plain_name
from gpufleet.threads import in_parallel

CLAIM_LASTS = timedelta(minutes=15)  # on a lease, unless its process ends first; longer than saving a log
MOST_CHECKS = 8  # of single targets at once
LEASE_CHANGED = "its lease was changed"
WITHDRAWN = "it was cancelled before it was sent"


class LeaseChanged(Rejected):
    """Or it could not be read again."""


def require_standing(source: Source, target: Target, lease: Lease, deadline: Deadline) -> None:
    """For a lease that is written on its target."""
    try:
        provider = source.able_to(CarriesLeases, "carry a lease")
        note = source.call(lambda step: provider.read_lease(target, step), deadline)
    except FleetError as error:
        raise LeaseChanged(f"its lease cannot be read again. {explain(error)}") from error
    latest = carried_lease(target, note, source.scope or Scope(source.name, ""), "")
    if (
        (not is_same_order(latest, lease) and (lease.carried or latest.at > lease.at))
        if latest
        else lease.carried
    ):
        raise LeaseChanged(LEASE_CHANGED)


def rented_machines(source: Source, target: Target) -> list[Node]:
    """Those that a job is on."""
    nodes = map(source.listing.nodes.get, target.nodes) if source.listing and isinstance(target, Job) else ()
    return [node for node in nodes if node and node.rented]


def machines_still_billing(source: Source, target: Target) -> list[str]:
    return [
        f"The machine {node.name} stays, and still bills ({price_text(node.cost_per_hour)}). "
        f"To end it too, tear it down in Nodes, or run `gpufleet down {as_arguments(node.id)}`."
        for node in rented_machines(source, target)
    ]


class Teardowns:
    """Each is journalled before it is sent, unless the disk is full: that must not keep a machine billing."""

    def __init__(self, journal: Journal, sharing: Sharing, notifier: Notifier, clock: Clock) -> None:
        self._journal, self._sharing, self._notifier, self._clock = journal, sharing, notifier, clock

    def record_intents(self, operations: Sequence[Operation]) -> None:
        if entries := [it.entry for it in operations if it.entry]:
            with self._optional(entries):
                self._journal.put(*entries)

    def record_asking(self, operations: Sequence[Operation]) -> dict[Operation, str | None]:
        """Those that must not be sent, each with why, or None if its target is gone.

        A lease is changed under the same lock, so each of the two sees the other.
        """
        entries = {it: it.entry for it in operations if it.entry}
        overruled = self._overruled({it: it.lease for it in operations if it.lease and it.lease.store})

        def unwanted(ledger: Ledger) -> dict[Operation, str | None]:
            found: dict[Operation, str | None] = dict(overruled)
            for operation, entry in entries.items():
                stored = self._journal.entry(Teardown, entry.id) or entry
                if stored.state == "done":
                    found[operation] = None
                elif not stored.open and not stored.called_off:
                    found[operation] = WITHDRAWN
                elif stored.called_off or (operation.lease and not ledger.standing(operation.lease)):
                    found[operation] = LEASE_CHANGED
            return found

        def record(ledger: Ledger) -> dict[Operation, str | None]:
            found = unwanted(ledger)
            for operation in entries.keys() - found.keys():
                self._journal.amend(Teardown, entries[operation].id, asked=True, asked_at=self._clock())
            return found

        try:
            with suppress(StateError):
                return self._journal.atomically(record) if entries else {}
            return unwanted(self._journal.read_ledger())
        except StateError as error:
            return {it: f"its lease cannot be read again. {error}" for it in entries if it.lease}

    def _overruled(self, leases: Mapping[Operation, Lease]) -> dict[Operation, str]:
        try:
            standing = self._sharing.mark_asked(list(leases.values())) if leases else []
        except StateError as error:
            return dict.fromkeys(leases, f"its lease cannot be read again. {error}")
        return {operation: LEASE_CHANGED for operation, lease in leases.items() if lease not in standing}

    def record_unasked(self, operations: Sequence[Operation]) -> None:
        self._amend([it.entry for it in operations if it.entry and not it.entry.asked], asked=False)

    def renew(self, operations: Sequence[Operation]) -> None:
        """So that other copies go on leaving them to this one."""
        self._amend([it.entry for it in operations if it.entry], renewed_at=(now := self._clock()))
        self._journal.extend_claims([it.lease for it in operations if it.lease], now + CLAIM_LASTS)

    def record_outcomes(self, ended: Sequence[tuple[Operation, Outcome]]) -> None:
        entries = [(it, it.entry, outcome) for it, outcome in ended if it.entry]

        def record(ledger: Ledger) -> None:
            self._journal.record_gone(
                [entry for _, entry, it in entries if it.state == "gone"], self._clock()
            )
            for operation, entry, outcome in entries:
                if outcome.state != "gone" and (stored := self._journal.entry(Teardown, entry.id)):
                    # What a user ordered stays open for `reap` to send. A lease is its own reminder.
                    is_left = outcome.state == "unasked" and not (operation.lease or operation.is_withdrawn())
                    state = (
                        stored.state
                        if entry.asked or operation.asked or is_left or not stored.open
                        else "refused"
                    )
                    error = operation.obstacle or ("no answer" if operation.asked else "it was never sent")
                    asked = entry.asked or operation.asked
                    self._journal.put(replace(stored, state=state, error=error, asked=asked, process=None))
            self._journal.extend_claims([it.lease for it, _, _ in entries if it.lease], None)

        for entry in (entry for _, entry, outcome in entries if entry.rented and outcome.state == "gone"):
            free_name(entry.namespace, entry.name)
        if entries:
            with suppress(StateError):  # The next listing settles it.
                self._journal.atomically(record)

    def withdraw(self, operations: Sequence[Operation]) -> None:
        """Those that were never sent are not left for `reap`, even if this process ends at once."""
        ids = {operation.entry.id for operation in operations if operation.entry}

        def change(ledger: Ledger) -> None:
            unsent = (it for it in ledger.teardowns if it.id in ids and not it.asked)
            self._journal.put(*(replace(it, state="refused", error=WITHDRAWN) for it in unsent))

        if ids:
            with suppress(StateError):
                self._journal.atomically(change)

    def call_off(self, operations: Sequence[Operation]) -> None:
        """Who stops or starts a machine no longer wants an earlier teardown of it sent again."""
        ledger, now = self._journal.ledger, self._clock()
        earlier = [
            teardown
            for operation in operations
            if (listing := operation.source.listing)
            for teardown in orders_on(Teardown, operation.target, listing, ledger)
        ]
        self._amend([it for it in earlier if not it.in_progress(now)], called_off=True)

    def _amend(self, entries: Sequence[Teardown], **changes: object) -> None:
        def change(ledger: Ledger) -> None:
            for entry_id in {it.id for it in entries}.intersection(it.id for it in ledger.teardowns):
                self._journal.amend(Teardown, entry_id, **changes)

        if entries:
            with suppress(StateError):
                self._journal.atomically(change)

    @contextmanager
    def _optional(self, entries: Sequence[Teardown]) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            others = f" and {len(entries) - 1} more" if entries[1:] else ""
            self._notifier.notify(f"The teardown of {entries[0].name}{others} is not in the journal. {error}")


def new_entry(
    spec: ActionSpec, target: Target, source: Source, cause: TeardownCause, now: datetime
) -> Teardown:
    scope = source.scope or Scope(source.name, "")
    entry = Teardown(
        id=os.urandom(6).hex(),
        provider=target.provider,
        account=scope.account,
        namespace=scope.namespace,
        name=plain_name(target.name),
        at=now,
        rented=isinstance(target, Node),
        gpu_model=target.gpu_model,
        price_per_hour=target.cost_per_hour,
        target=target.id,
        key=target.key,
        target_created_at=target.created_at,
        cause=cause,
        action=spec.name,
        asked=spec.name not in target.actions,  # It is already terminating.
        process=Process.current(),
    )
    if isinstance(target, Job):
        queued = target.status == "queued" and not target.gpus_held
        return replace(
            entry, gpus=target.gpus, hosts=target.nodes, queued=queued, started_at=target.started_at
        )
    return replace(entry, gpus=None if target.cards is None else len(target.cards), region=target.region)


def is_replaced(operation: Operation) -> bool:
    """Whether the latest listing has a later machine or job under the target's id."""
    listing, target = operation.source.listing, operation.target
    entry = operation.entry or new_entry(
        operation.spec, target, operation.source, "user", operation.source.now()
    )
    return listing is not None and is_succeeded(entry, listing)


def is_terminating(operation: Operation) -> bool:
    found = operation.source.listing.find(operation.target.id) if operation.source.listing else None
    return found is not None and found.status == "terminating"


def remains(operations: Sequence[Operation], deadline: Deadline) -> dict[Operation, str | None]:
    """Why each is not known to be gone, or None if it is. It takes one listing for all of a provider."""
    found: dict[Operation, str | None] = {}
    for source in dict.fromkeys(operation.source for operation in operations):
        here = [operation for operation in operations if operation.source is source]
        if source.can(ConfirmsTeardown):
            left = in_parallel(lambda operation: _ask_what_remains(operation, deadline), here, MOST_CHECKS)
            found |= zip(here, left, strict=True)
            continue
        try:
            listing = source.list_now(deadline)
        except FleetError as error:
            found |= dict.fromkeys(here, explain(error))
        else:
            found |= {it: _remains_in(listing, it.entry) for it in here if it.entry}
    return found


def _ask_what_remains(operation: Operation, deadline: Deadline) -> str | None:
    provider = operation.source.able_to(ConfirmsTeardown, "confirm a teardown")
    try:
        left = operation.source.call(lambda step: provider.remains(operation.target, step), deadline)
    except FleetError as error:
        return explain(error)
    return None if left is None else plain(str(left))


def _remains_in(listing: Listing, entry: Teardown) -> str | None:
    if found := find_target(entry, listing):
        return f"it is still listed, as {found.raw_status or found.status}"
    return doubt_about_absence(entry, listing)
