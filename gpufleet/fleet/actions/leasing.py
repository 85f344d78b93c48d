"""Ordering a teardown for later."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NotOffered, Rejected, explain
from gpufleet.fleet.actions.confirmation import Confirmation, Item, summarise
from gpufleet.fleet.actions.row_actions import RowActions
from gpufleet.fleet.actions.teardown import LEASE_CHANGED
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.identity import doubt_about_absence, find_target, lease_on, orders_on
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.store import StateError
from gpufleet.fleet.store.entries import Lease, Scope, Teardown
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.lease_notes import as_carried, as_note, carried_lease
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.fleet.store.shared import leases as shared_leases
from gpufleet.fleet.team.sharing import Sharing
from gpufleet.fleet.team.timeline import Timeline
from gpufleet.model import Job, Node, Snapshot, Target
from gpufleet.sdk.actions import TEARDOWN
from gpufleet.sdk.leases import TIMER_GRACE_SECONDS, CarriesLeases, LimitsLeases
from gpufleet.sdk.protocols import EnforcesLeases, StopsAfterLease
from gpufleet.tasks.policy import Policy
from gpufleet.text import plain_name
from gpufleet.units import exact_duration

LISTING_LASTS = timedelta(seconds=2)  # An older one is renewed: the question may have waited for hours.
SETTLE_SECONDS = 3  # for a teardown that was sent on the old lease to arrive
PRIVATE = "This lease is private: without `team.store`, teammates cannot see or move it."
HOW_TO_ENFORCE = "Keep a dashboard or `gpufleet watch` open, or run `gpufleet reap` from cron."
TIMER_TERMS = (
    f"With no gpufleet running, its own timer tears it down {exact_duration(TIMER_GRACE_SECONDS)} after the "
    "lease ends. No log or output is saved then."
)
NO_TIMER = "It has no working timer of its own, so its lease needs `gpufleet reap`, a watcher or a dashboard."
UNENFORCED = f"Nothing is enforcing leases now. {HOW_TO_ENFORCE}"


class Leases:
    def __init__(
        self,
        collector: Collector,
        journal: Journal,
        actions: RowActions,
        policy: Policy,
        sharing: Sharing,
        timeline: Timeline,
    ) -> None:
        self._sharing, self._timeline = sharing, timeline
        self._collector, self._journal, self._actions, self._policy = collector, journal, actions, policy

    def confirm(self, target: Target, seconds: int | None) -> Confirmation:
        """`seconds` counts from now; None takes the lease off."""
        target = self._actions.routed("lease", target)
        self._require_leasable(target, seconds)
        replaced = self._whose_it_is(target)
        if seconds is None:
            notes = self._own_notes(target, None) or ["It then runs until it is torn down by hand."]
            item = Item(target.name, summarise(target), [*replaced, *notes])
            return Confirmation(f"Take the lease off {target.name}?", [item])
        expires_at = self._collector.clock() + timedelta(seconds=seconds)
        when, note = _when(expires_at), None
        if _keeps_own_lease(target):
            notes = self._own_notes(target, expires_at) or [
                f"{target.provider} ends it at {when}. It is then listed as failed, and its logs may be lost."
            ]
        else:
            notes = [
                f"It is torn down at {when}, without asking again.",
                *self._actions.notes(TEARDOWN, target),
            ]
            notes += [PRIVATE] * self.is_private(target)
            if isinstance(target, Node) and target.lease_timer:
                notes.append(TIMER_TERMS)
            else:
                notes += [NO_TIMER] * (isinstance(target, Node) and target.carries_lease)
                note = self.enforcement_note(target.provider, rented=isinstance(target, Node))
        return Confirmation(
            f"Tear down {target.name} in {exact_duration(seconds)}?",
            [Item(target.name, summarise(target), [*replaced, *notes])],
            [note] if note else [],
        )

    def set(self, target: Target, seconds: int | None, deadline: Deadline) -> str:
        """Returns what to tell the user."""
        message = self._set(target, seconds, deadline)
        self._timeline.note("lease", target, message)
        return message

    def is_private(self, target: Target) -> bool:
        lives_on_it = target.carries_lease or _keeps_own_lease(target)
        return not (lives_on_it or self._sharing.has_team)

    def _own_notes(self, target: Target, expires_at: datetime | None) -> list[str]:
        source = self._collector.sources[target.provider]
        if not (isinstance(target, Job) and target.enforces_own_lease and source.can(LimitsLeases)):
            return []
        provider = source.able_to(LimitsLeases, "limit a lease")
        with source.wrap_errors():
            return [*map(str, source.ask("about a lease", lambda: provider.lease_notes(target, expires_at)))]

    def _whose_it_is(self, target: Target) -> list[str]:
        lease = self._collector.ledger().leases.get(target.id)
        if lease is None or lease.actor in (None, self._sharing.user):
            owner = target.owner if _keeps_own_lease(target) and target.lease_expires_at else None
            is_theirs = owner and not self._collector.latest.user.owns(target)
            return [f"This replaces the deadline of a job of {owner}."] if is_theirs else []
        if lease.is_lifted:
            return [f"{lease.actor} took its lease off. This replaces that order."]
        ends = f"to end at {_when(lease.expires_at)}" if lease.expires_at else "to end with its job"
        return [f"{lease.actor} set its lease, {ends}. This replaces it."]

    def _set(self, target: Target, seconds: int | None, deadline: Deadline) -> str:
        target = self._actions.routed("lease", target)
        self._require_leasable(target, seconds)
        source, now = self._collector.sources[target.provider], self._collector.clock()
        expires_at = None if seconds is None else now + timedelta(seconds=seconds)
        message = f"{target.name} has no lease."
        if seconds is not None:
            message = f"The lease of {target.name} ends in {exact_duration(seconds)}."
        lease = self._new_lease(target, source, now, expires_at)
        if isinstance(target, Job) and target.enforces_own_lease:
            provider = source.able_to(EnforcesLeases, "set a lease")
            job = target
            source.call(lambda step: provider.set_lease(job, expires_at, step), deadline)
            source.rows_wanted.set()
            if job.launch_id:
                with suppress(StateError):  # It only tells `reap` when to save the log.
                    self._journal.amend_launch(job.launch_id, deadline_at=expires_at)
            if any(it.open for it in self._journal.reload().about(Teardown, lease)):
                self._store(lease, target, source, keep=False)
            return message
        target = self._as_it_is_now(lease, target, source, deadline)
        if target.carries_lease:
            try:
                return message + self._carry(lease, target, source, deadline)
            except NotOffered as error:
                message += "" if self._sharing.has_team else f" It is private: {explain(error)}"
        if self._sharing.has_team:
            self._sharing.require_store()
        if isinstance(target, Node) and source.can(StopsAfterLease):
            return message + self._store_with_stop_time(lease, target, source, deadline)
        self._store(lease, target, source, keep=expires_at is not None)
        return message

    def _carry(self, lease: Lease, target: Target, source: Source, deadline: Deadline) -> str:
        """Returns what to add to the message."""
        provider, user = source.able_to(CarriesLeases, "carry a lease"), self._sharing.user
        note = source.call(lambda step: provider.read_lease(target, step), deadline)
        earlier = carried_lease(target, note, source.scope or Scope("", ""), user)
        lease = as_carried(lease.after(earlier), user)
        try:
            source.call(lambda step: provider.write_lease(target, as_note(lease, target), step), deadline)
        finally:  # A write whose answer was lost may have worked.
            source.rows_wanted.set()
        self._store(lease, target, source, keep=True)
        if not (lease.rented and earlier and earlier.expired(self._collector.clock())):
            return ""
        # Its timer or a teammate's gpufleet may have read the old lease a moment ago.
        deadline.wait(SETTLE_SECONDS)
        try:
            found = find_target(lease, source.list_in_turn(deadline))
        except FleetError as error:
            raise FleetError(_too_late(target.name, "may have").cause, explain(error)) from error
        if found is None or found.status == "terminating":
            raise _too_late(target.name)
        return " The old one had ended, so check in two minutes that it is still there."

    def _store_with_stop_time(self, lease: Lease, node: Node, source: Source, deadline: Deadline) -> str:
        """Returns what to add to the message."""
        provider, ends = source.able_to(StopsAfterLease, "stop a machine on time"), lease.expires_at
        unchanged = f"The lease of {node.name} was not changed"
        try:
            before = source.call(lambda step: provider.stop_time(node, step), deadline)
        except FleetError as error:
            raise FleetError(f"{unchanged}: its stop time cannot be read", explain(error)) from error

        def move() -> datetime | None:
            timed = replace(node, stops_at=before)
            return source.call(lambda step: provider.move_stop_time(timed, ends, step), deadline)

        # Whichever of the two steps fails, the vendor's timer must not be left before the lease.
        if before and (ends is None or ends >= before):
            try:
                after = move()
            except FleetError as error:
                cause = f"{unchanged}: {_stop_time(source.name, before)}, and that could not be moved"
                raise FleetError(cause, explain(error)) from error
            self._store(lease, node, source, keep=ends is not None)
        else:
            self._store(lease, node, source, keep=ends is not None)
            try:
                after = move()
            except FleetError as error:
                kept = (
                    f"{_stop_time(source.name, before)}, as before"
                    if before
                    else f"{source.name} may not stop it"
                )
                return f" But {kept}: {explain(error)}"
        if after:
            with suppress(StateError):
                self._journal.amend_leases(lease, stops_at=after)
        source.rows_wanted.set()
        return f" If nothing enforces that, {_stop_time(source.name, after)}." if after else ""

    def unreachable(self, snapshot: Snapshot, target_id: str) -> Lease | None:
        """A lease on something that is not listed here, such as a machine of an account that was given up."""
        target = snapshot.find(target_id)
        if target is None and (stored := self._journal.ledger.leases.get(target_id)):
            listings = (source.listing for source in self._collector.sources.values() if source.listing)
            if not any(find_target(stored, listing) for listing in listings):
                return stored
        lease = None if target and target.actions else self._collector.ledger().leases.get(target_id)
        return None if lease and (lease.is_lifted or (target and lease.is_shared)) else lease

    def confirm_forgetting(self, lease: Lease) -> Confirmation:
        note = "If it still exists, it then runs until it is torn down by hand."
        item = Item(lease.name, f"on {lease.provider}, which does not list it now", [note])
        return Confirmation(f"Take the lease off {lease.name}?", [item])

    def forget(self, lease: Lease) -> str:
        self._actions.require_writable("change a lease")
        source, now = self._collector.sources.get(lease.provider), self._collector.clock()
        timer = lease.stops_at and lease.stops_at > now and _stop_time(lease.provider, lease.stops_at)
        if timer and source and source.error:
            cause = f"The lease of {lease.name} was not changed: {timer}, and that cannot be moved now"
            raise FleetError(cause, source.error)
        is_late = False
        if self._sharing.has_team:
            self._sharing.require_store()
            is_late = self._order_in_store(
                replace(lease, at=now, expires_at=None, down=False, backers=()), now
            )

        def change(ledger: Ledger) -> bool:
            if not ledger.about(Lease, lease) and self._has_gone(lease, lease.at):
                raise _gone(lease.name)
            for stored in ledger.about(Lease, lease):
                if stored.store != ledger.team.store or not stored.store:
                    self._journal.remove_lease(stored)
            return self._call_off(ledger.about(Teardown, lease), now)

        if self._journal.atomically(change) or is_late:
            raise _too_late(lease.name)
        return f"{lease.name} has no lease." + (f" If it still exists, {timer}." if timer else "")

    def enforcement_note(self, provider: str, *, rented: bool) -> str | None:
        scope, now, user = self._collector.scopes().get(provider), self._collector.clock(), self._sharing.user
        would_be = Lease(
            id=provider,
            provider=provider,
            account=self._collector.account_of(provider),
            namespace=scope.namespace if scope else "",
            name="",
            at=now,
            rented=rented,
            store=self._journal.ledger.team.store * self._sharing.has_team,
            backers=((user, now),),
        )
        return None if self._journal.ledger.covers(would_be, now) else UNENFORCED

    def _new_lease(self, target: Target, source: Source, now: datetime, expires_at: datetime | None) -> Lease:
        is_estimated = isinstance(target, Node) and target.created_at_estimated
        return Lease(
            id=target.id,
            provider=target.provider,
            account=self._collector.account_of(target.provider),
            namespace=source.scope.namespace if source.scope else "",
            name=plain_name(target.name),
            at=now,
            rented=isinstance(target, Node),
            expires_at=expires_at,
            launch_id=target.launch_id,
            target_created_at=None if is_estimated else target.created_at,
            hosts=target.nodes if isinstance(target, Job) else (),
            actor=self._sharing.user,
            backers=((self._sharing.user, expires_at),) if expires_at else (),
        )

    def _as_it_is_now(self, lease: Lease, target: Target, source: Source, deadline: Deadline) -> Target:
        """While the provider cannot be read, the journal alone has to tell that it is gone."""
        if lease.rented and source.listing and abs(lease.at - source.listing.as_of) > LISTING_LASTS:
            with suppress(FleetError):
                source.list_now(deadline)
        if (listing := source.listing) is None:
            return target
        if (found := find_target(lease, listing)) is None and not doubt_about_absence(lease, listing):
            raise _gone(target.name)
        if found and found.status == "terminating":
            raise Rejected(f"{target.name} is already terminating")
        return found or target

    def _store(self, lease: Lease, target: Target, source: Source, *, keep: bool) -> None:
        """Under the lock with which a teardown is sent. It raises unless the change is sure to hold."""
        listing = source.listing
        assert listing is not None  # Only what is listed offers a lease.
        in_store = self._sharing.has_team and not (lease.carried or _keeps_own_lease(target))
        if in_store and self._has_gone(lease, listing.asked_at):
            raise _gone(target.name)
        known = lease_on(target, listing, self._journal.ledger)
        is_late = in_store and self._order_in_store(
            lease.after(known and replace(known, backers=())), listing.asked_at
        )

        def change(ledger: Ledger) -> bool:
            if self._has_gone(lease, listing.asked_at):
                raise _gone(target.name)
            earlier = {*ledger.about(Lease, lease), *orders_on(Lease, target, listing, ledger)}
            for row, listed in self._copies(target):
                earlier.update(orders_on(Lease, row, listed, ledger))
            for other in earlier:
                if not (in_store and other.store == ledger.team.store):
                    self._journal.remove_lease(other)
            if keep and not in_store:
                known = lease_on(target, listing, ledger)
                if known and lease.carried and lease.rented:  # Its note says whether --down still stands.
                    known = replace(known, down=lease.down)
                self._journal.put(lease.inheriting(known) if known else lease)
            teardowns = {*ledger.about(Teardown, lease), *orders_on(Teardown, target, listing, ledger)}
            return self._call_off(teardowns, listing.asked_at)

        if self._journal.atomically(change) or is_late:
            raise _too_late(target.name)

    def _order_in_store(self, lease: Lease, seen_whole_at: datetime) -> bool:
        """Returns whether someone's teardown may yet take effect."""
        return self._sharing.write(
            lambda sql: shared_leases.order(sql, replace(lease, actor=self._sharing.user), seen_whole_at)
        )

    def _copies(self, target: Target) -> list[tuple[Target, Listing]]:
        """A cluster that is reached at two addresses has a job under two accounts."""
        rows, sources = self._collector.aliases.copies(target), self._collector.sources
        return [(row, listing) for row in rows if (listing := sources[row.provider].listing)]

    def _call_off(self, teardowns: Collection[Teardown], seen_whole_at: datetime) -> bool:
        """Returns whether any may still take effect."""
        arriving = [teardown for teardown in teardowns if teardown.may_yet_arrive(seen_whole_at)]
        for teardown in teardowns:
            closing = {} if teardown in arriving else {"state": "refused", "error": LEASE_CHANGED}
            self._journal.amend(Teardown, teardown.id, called_off=True, **closing)
        return bool(arriving)

    def _has_gone(self, lease: Lease, since: datetime) -> bool:
        return any(
            it.state == "done"
            and it.has_same_key(lease)
            and (it.ended_at or it.at) >= since
            and lease.target_created_at in (None, it.target_created_at)
            for it in self._journal.mentioning(Teardown, lease.path)
        )

    def _require_leasable(self, target: Target, seconds: int | None) -> None:
        self._actions.require_writable("change a lease", target)
        if isinstance(target, Job) and target.enforces_own_lease and target.finished:
            raise Rejected(f"{target.name} has already ended")
        if "lease" not in self._actions.offered(target):
            raise self._actions.why_not_removable(target)
        if objection := self._policy.lease_objection(seconds):
            raise Rejected(objection)


def _gone(name: str) -> Rejected:
    return Rejected(f"{name} is gone, so its lease cannot be changed", "`gpufleet history` may say why.")


def _too_late(name: str, has: str = "has") -> FleetError:
    return FleetError(
        f"The lease of {name} may not hold: its teardown {has} already begun",
        "It is not sent again. If it is still there in two minutes, the change stands.",
    )


def _stop_time(provider: str, stops_at: datetime) -> str:
    return f"{provider} stops it at {_when(stops_at)}"


def _when(moment: datetime) -> str:
    return f"{moment.astimezone():%H:%M on %a %d %b (%Z)}"


def _keeps_own_lease(target: Target) -> bool:
    return isinstance(target, Job) and target.enforces_own_lease
