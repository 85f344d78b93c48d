"""Ordering a teardown for later."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import Rejected
from gpufleet.fleet.actions.confirmation import Confirmation, Item, summarise
from gpufleet.fleet.actions.row_actions import RowActions
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.store.entries import Lease
from gpufleet.fleet.store.journal import Journal
from gpufleet.model import Job, Node, Snapshot, Target
from gpufleet.sdk.actions import TEARDOWN
from gpufleet.sdk.protocols import EnforcesLeases
from gpufleet.tasks.policy import Policy
from gpufleet.text import plain_name
from gpufleet.units import exact_duration

UNENFORCED = "Nothing is enforcing leases now. Keep a dashboard open, or run `gpufleet reap` from cron."


class Leases:
    def __init__(self, collector: Collector, journal: Journal, actions: RowActions, policy: Policy) -> None:
        self._collector, self._journal, self._actions, self._policy = collector, journal, actions, policy

    def confirm(self, target: Target, seconds: int | None) -> Confirmation:
        """`seconds` counts from now; None takes the lease off."""
        self._require_leasable(target, seconds)
        if seconds is None:
            item = Item(target.name, summarise(target), ["It then runs until it is torn down by hand."])
            return Confirmation(f"Take the lease off {target.name}?", [item])
        ends = (self._collector.clock() + timedelta(seconds=seconds)).astimezone()
        when, note = f"{ends:%H:%M on %a %d %b (%Z)}", None
        if _keeps_own_lease(target):
            notes = [
                f"{target.provider} ends it at {when}. It is then listed as failed, and its logs may be lost."
            ]
        else:
            notes = [
                f"It is torn down at {when}, without asking again.",
                *self._actions.notes(TEARDOWN, target),
            ]
            note = self.enforcement_note(target.provider)
        return Confirmation(
            f"Tear down {target.name} in {exact_duration(seconds)}?",
            [Item(target.name, summarise(target), notes)],
            [note] if note else [],
        )

    def set(self, target: Target, seconds: int | None, deadline: Deadline) -> str:
        """Returns what to tell the user."""
        self._require_leasable(target, seconds)
        source, now = self._collector.sources[target.provider], self._collector.clock()
        expires_at = None if seconds is None else now + timedelta(seconds=seconds)
        if isinstance(target, Job) and target.enforces_own_lease:
            provider = source.able_to(EnforcesLeases, "set a lease")
            source.call(lambda step: provider.set_lease(target, expires_at, step), deadline)
            source.rows_wanted.set()
        elif expires_at is None:
            self._journal.remove_lease(target.id)
        else:
            self._journal.put(self._new_lease(target, now, expires_at))
        message = f"{target.name} has no lease."
        if seconds is not None:
            message = f"The lease of {target.name} ends in {exact_duration(seconds)}."
        # A reaper journals its teardown and then rereads the lease, so one of us always sees the other.
        if any(teardown.target == target.id for teardown in self._journal.ledger.teardowns):
            message += " But its teardown has already begun, and may not be undone."
        return message

    def unreachable(self, snapshot: Snapshot, target_id: str) -> Lease | None:
        """A lease on something that is not listed here, such as a machine of an account that was given up."""
        target = snapshot.find(target_id)
        return None if target and target.actions else self._journal.ledger.leases.get(target_id)

    def confirm_forgetting(self, lease: Lease) -> Confirmation:
        note = "If it still exists, it then runs until it is torn down by hand."
        item = Item(lease.name, f"on {lease.provider}, which does not list it now", [note])
        return Confirmation(f"Take the lease off {lease.name}?", [item])

    def forget(self, lease: Lease) -> str:
        self._actions.require_writable("change a lease")
        self._journal.remove_lease(lease.id)
        return f"{lease.name} has no lease."

    def enforcement_note(self, provider: str) -> str | None:
        enforced = self._journal.ledger.is_enforced(
            provider, self._collector.account_of(provider), self._collector.clock()
        )
        return None if enforced else UNENFORCED

    def _new_lease(self, target: Target, now: datetime, expires_at: datetime) -> Lease:
        lease = Lease(
            id=target.id,
            provider=target.provider,
            account=self._collector.account_of(target.provider),
            name=plain_name(target.name),
            at=now,
            rented=isinstance(target, Node),
            expires_at=expires_at,
            launch_id=target.launch_id,
            target_created_at=target.created_at,
            hosts=target.nodes if isinstance(target, Job) else (),
        )
        earlier = self._journal.reload().leases.get(target.id)
        if earlier and earlier.down and earlier.covers(target):
            return replace(lease, down=True, launch_id=earlier.launch_id, secret_names=earlier.secret_names)
        return lease

    def _require_leasable(self, target: Target, seconds: int | None) -> None:
        self._actions.require_writable("change a lease")
        if isinstance(target, Job) and target.enforces_own_lease and target.finished:
            raise Rejected(f"{target.name} has already ended")
        if "lease" not in self._actions.offered(target):
            raise self._actions.why_not_removable(target)
        if objection := self._policy.lease_objection(seconds):
            raise Rejected(objection)


def _keeps_own_lease(target: Target) -> bool:
    return isinstance(target, Job) and target.enforces_own_lease
