"""Ordering a teardown for later."""

from datetime import timedelta

from gpufleet.deadline import Deadline
from gpufleet.errors import Rejected
from gpufleet.fleet.actions.confirmation import Confirmation, Item, summarise
from gpufleet.fleet.actions.teardown import teardown_notes
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.state.entries import Lease
from gpufleet.model import Job, Node, Target
from gpufleet.providers.protocols import EnforcesLeases
from gpufleet.units import exact_duration

UNENFORCED = "Nothing is enforcing leases now. Keep a dashboard open, or run `gpufleet reap` from cron."


def confirm_lease(fleet: Fleet, target: Target, seconds: int | None) -> Confirmation:
    """`seconds` counts from now; None takes the lease off."""
    _require_leasable(fleet, target, seconds)
    if seconds is None:
        item = Item(target.name, summarise(target), ["It then runs until it is torn down by hand."])
        return Confirmation(f"Take the lease off {target.name}?", [item])
    ends = (fleet.clock() + timedelta(seconds=seconds)).astimezone()
    notes = [
        f"It is torn down at {ends:%H:%M on %a %d %b (%Z)}, without asking again.",
        *teardown_notes(fleet, target),
    ]
    note = None if _keeps_own_lease(target) else enforcement_note(fleet, target.provider)
    return Confirmation(
        f"Tear down {target.name} in {exact_duration(seconds)}?",
        [Item(target.name, summarise(target), notes)],
        [note] if note else [],
    )


def set_lease(fleet: Fleet, target: Target, seconds: int | None, deadline: Deadline) -> str:
    """Returns what to tell the user."""
    _require_leasable(fleet, target, seconds)
    source, now = fleet.sources[target.provider], fleet.clock()
    expires_at = None if seconds is None else now + timedelta(seconds=seconds)
    if isinstance(target, Job) and target.enforces_own_lease:
        provider = source.able_to(EnforcesLeases, "set a lease")
        source.call(lambda step: provider.set_lease(target, expires_at, step), deadline)
        fleet.pollers[source.name].hurry_rows()
    elif expires_at is None:
        fleet.journal.remove_lease(target.id)
    else:
        earlier = fleet.journal.reload().leases.get(target.id)
        lease = Lease(
            id=target.id,
            provider=target.provider,
            account=source.listing.account if source.listing else "",
            name=target.name,
            at=now,
            expires_at=expires_at,
            down=bool(earlier and earlier.down and earlier.covers(target)),
            launch_id=target.launch_id,
            target_created_at=target.created_at,
        )
        fleet.journal.set_lease(lease)
    if seconds is None:
        return f"{target.name} has no lease."
    return f"The lease of {target.name} ends in {exact_duration(seconds)}."


def enforcement_note(fleet: Fleet, provider: str) -> str | None:
    return None if fleet.journal.ledger.is_enforced(provider, fleet.clock()) else UNENFORCED


def _keeps_own_lease(target: Target) -> bool:
    return isinstance(target, Job) and target.enforces_own_lease


def _require_leasable(fleet: Fleet, target: Target, seconds: int | None) -> None:
    fleet.require_writable("change a lease")
    if isinstance(target, Node) and not target.rented:
        raise Rejected(
            f"{target.name} is an owned node, which gpufleet never tears down", "Name a job on it."
        )
    if "lease" not in fleet.actions(target):
        raise Rejected(f"{target.name} cannot be torn down from here, so it cannot have a lease")
    if objection := fleet.policy.lease_objection(seconds):
        raise Rejected(objection)
