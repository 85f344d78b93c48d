"""Settles the journal against what a provider lists, whichever run left it open."""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal

from msgspec.structs import replace

from gpufleet.fleet.collect.identity import (
    could_hold,
    doubt_about_absence,
    find_target,
    has_held,
    is_succeeded,
    lease_on,
    orders_on,
)
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.store.entries import LISTING_LAG, REQUEST_LAG, Launch, Lease, Scope, Teardown
from gpufleet.fleet.store.journal import EntryT, Journal
from gpufleet.fleet.store.lease_notes import ENDED_BY_TIMER, as_carried, carried_lease, is_same_order
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.model import Job, Node, Target, Termination
from gpufleet.sdk.leases import TIMER_GRACE_SECONDS

# A lease outlives its target's absence, so that a spell of faulty listings cannot lift it.
FORGET_LEASES_AFTER = timedelta(days=1)

_NEVER = datetime.min.replace(tzinfo=UTC)
_Change = Callable[[], object]


def reconcile(
    journal: Journal, listing: Listing, scopes: Mapping[str, Scope | None], *, limited: bool
) -> None:
    """`scopes` are those of all providers in use. If `limited`, the config has more."""

    def changes(ledger: Ledger) -> Iterator[_Change]:
        return _Settlement(journal, ledger, listing, scopes, limited).changes()

    # Nearly always there is nothing to write. A launch that gains a target needs a second pass for it.
    for _ in range(2):
        if any(changes(journal.ledger)):
            journal.atomically(lambda ledger: [change() for change in changes(ledger)])


class _Settlement:
    def __init__(
        self,
        journal: Journal,
        ledger: Ledger,
        listing: Listing,
        scopes: Mapping[str, Scope | None],
        limited: bool,
    ) -> None:
        self._journal, self._ledger, self._listing = journal, ledger, listing
        self._scope, self._scopes, self._limited = listing.scope, scopes, limited

    def changes(self) -> Iterator[_Change]:
        ledger = self._ledger
        for launch in (*ledger.launches, *ledger.awaited):
            yield from self._settle_launch(launch)
        for lease in ledger.leases.values():
            yield from self._settle_lease(lease)
        noted: list[Target] = [
            *self._listing.nodes.where(_has_a_note),
            *self._listing.jobs.where(_has_a_note),
        ]
        for row in noted:
            yield from self._take_note(row)
        gone = [teardown for teardown in ledger.teardowns if self._is_done(teardown)]
        for teardown in ledger.teardowns:
            yield from self._settle_teardown(teardown)
        if gone:
            yield partial(self._journal.record_gone, gone, self._listing.as_of)

    def _settle_launch(self, launch: Launch) -> Iterator[_Change]:
        listing, amend = self._listing, partial(partial, self._journal.amend, Launch, launch.id)
        if not (
            self._scope.is_global
            or launch.provider == self._scope.provider
            or could_hold(launch, self._scope)
        ):
            return
        rows = listing.find_launch(launch.launch_id)
        known = {launch.path, *(it.removeprefix(launch.provider) for it in launch.siblings)}
        if launch.unseen and any(row.id.removeprefix(row.provider) not in known for row in rows):
            kind: Literal["node", "job"] = "node" if isinstance(rows[0], Node) else "job"
            yield partial(self._journal.record_created, launch.id, kind, [row.key for row in rows])
            return
        found = next((row for row in rows if launch.machines == 1 or row.key == launch.key), None)
        if launch.rented and is_succeeded(launch, listing):
            if launch.open:
                yield amend(state="ended", ended_at=listing.as_of)
            return
        found = found or (find_target(launch, listing) if launch.rented else None)
        if found and (seen := _with_progress(self._as_seen(launch, found), found, listing)) != launch:
            yield partial(self._journal.put, seen)
        termination = next((it for it in listing.inventory.terminations if _is_its_end(it, launch)), None)
        if termination and launch.open and not found and not launch.in_progress(listing.as_of):
            yield amend(**self._as_ended(launch, termination))
            return
        if not has_held(launch, self._scope) or not listing.is_complete(for_machines=launch.rented):
            return
        age = listing.asked_at - launch.at
        if launch.target and launch.unseen and age > REQUEST_LAG:
            yield partial(self._journal.give_up_unseen, launch.id)
        if found or not launch.open or launch.in_progress(listing.as_of):
            return
        if launch.target is None:
            if age > REQUEST_LAG:
                yield amend(state="absent", process=None)
        elif age > LISTING_LAG:
            yield amend(**self._as_ended(launch, None))

    def _as_ended(self, launch: Launch, termination: Termination | None) -> dict[str, object]:
        """A timer may have ended it days ago, and the bill with it."""
        now, ended = self._listing.as_of, {"state": "ended", "ended_at": self._listing.as_of}
        at = termination and termination.node.status_since
        if termination and termination.interrupted:
            return ended | {"end_cause": "interrupted", "error": termination.cause, "ended_at": at or now}
        ends = max((it.expires_at or now for it in self._ledger.about(Lease, launch)), default=now)
        fires = ends + timedelta(seconds=TIMER_GRACE_SECONDS)
        if self._ledger.about(Teardown, launch):
            return ended
        if launch.lease_timer and fires <= (at or now):
            return ended | {"end_cause": "lease", "error": ENDED_BY_TIMER, "ended_at": at or fires}
        return ended | ({"error": termination.cause, "ended_at": at or now} if termination else {})

    def _is_done(self, teardown: Teardown) -> bool:
        listing = self._listing
        if teardown.in_progress(listing.as_of) or listing.asked_at < teardown.at or teardown.target is None:
            return False
        return is_succeeded(teardown, listing) or not (
            find_target(teardown, listing) or doubt_about_absence(teardown, listing)
        )

    def _settle_teardown(self, teardown: Teardown) -> Iterator[_Change]:
        if found := find_target(teardown, self._listing):
            seen = self._as_seen(teardown, found)
            outlived = found.status != "terminating" and not teardown.may_yet_arrive(self._listing.asked_at)
            if any(lease.at > teardown.at for lease in self._ledger.about(Lease, teardown)):
                seen = replace(seen, called_off=True)  # An older gpufleet set it, and may lift it again.
            if seen.called_off and outlived:
                seen = replace(seen, state="refused", error="it was called off", process=None)
            if seen != teardown:
                yield partial(self._journal.put, seen)

    def _settle_lease(self, lease: Lease) -> Iterator[_Change]:
        listing, remove = self._listing, partial(self._journal.remove_lease, lease)
        if found := find_target(lease, listing):
            stops_at = found.stops_at if isinstance(found, Node) else None
            if lease.carried and self._has_lost_its_note(found, lease):
                yield remove
            elif lease is not (latest := lease_on(found, listing, self._ledger)):
                if not lease.store or (latest and latest.is_shared):  # The store weighs a private one itself.
                    yield remove
            elif (
                seen := replace(self._as_seen(lease, found), missing_since=None, stops_at=stops_at)
            ) != lease:
                if seen.slot != lease.slot:
                    yield remove
                yield partial(self._journal.put, seen)
        elif listing.asked_at > lease.at and not doubt_about_absence(lease, listing):
            missing_for = listing.asked_at - (lease.missing_since or listing.asked_at)
            # An older gpufleet would take a later machine with its id for its target.
            if missing_for > FORGET_LEASES_AFTER or (lease.rented and is_succeeded(lease, listing)):
                yield remove
            elif lease.missing_since is None:
                yield partial(self._journal.put, replace(lease, missing_since=listing.asked_at))

    def _take_note(self, row: Target) -> Iterator[_Change]:
        """The row itself has the latest order, unless an older gpufleet has since set a private one."""
        ledger, noted = self._ledger, self._noted_on(row)
        known = orders_on(Lease, row, self._listing, ledger)
        if noted is None or any(
            is_same_order(it, noted) or (it.at > noted.at and self._is_ahead(it)) for it in known
        ):
            return
        if launch := next((it for it in ledger.launches if it.launch_id == row.launch_id), None):
            noted = replace(noted, secret_names=launch.secret_names)
        private = [(ledger.user, it.expires_at) for it in known if it.expires_at and not it.is_shared]
        if private and noted.expires_at:
            noted = as_carried(replace(noted, backers=(*private[:1], *noted.backers)), ledger.user)
        yield from (partial(self._journal.remove_lease, it) for it in known)
        yield partial(self._journal.put, noted)

    def _is_ahead(self, lease: Lease) -> bool:
        """Whether the listing may not show it yet, or never will."""
        return not lease.carried or abs(self._listing.asked_at - lease.at) < LISTING_LAG

    def _has_lost_its_note(self, row: Target, lease: Lease) -> bool:
        return row.carries_lease and not self._is_ahead(lease) and self._noted_on(row) is None

    def _noted_on(self, row: Target) -> Lease | None:
        return carried_lease(row, row.lease_note, self._scope, self._ledger.user)

    def _as_seen(self, order: EntryT, row: Target) -> EntryT:
        """With what this listing tells of its target: who holds it, and when it was created."""
        scope = self._scope
        if scope.account not in order.accounts:
            order = replace(order, held_by=(*order.held_by, scope.account))
        if self._should_move(order):
            order = order.moved(scope.provider, scope.account)
        if order.namespace != scope.namespace and (order.provider == scope.provider or not order.namespace):
            order = replace(order, namespace=scope.namespace)
        if order.target_created_at is None and isinstance(row, Node) and not row.created_at_estimated:
            order = replace(order, target_created_at=row.created_at)
        return order

    def _should_move(self, order: Launch | Teardown | Lease) -> bool:
        """An older gpufleet finds an entry only by its provider's name and its account."""
        here, home = self._scope[:2], (order.provider, order.account)
        if here == home:
            return False
        if order.provider != self._scope.provider:
            other = self._scopes.get(order.provider)
            in_use = order.provider in self._scopes and (other is None or could_hold(order, other))
            if in_use or (self._limited and other is None):
                return False
            if isinstance(order, Lease) and self._scope.provider + order.path in self._ledger.leases:
                return False
        enforced = self._ledger.enforced_until
        return not isinstance(order, Lease) or enforced.get(here, _NEVER) >= enforced.get(home, _NEVER)


def _has_a_note(row: Target) -> bool:
    return row.lease_note is not None


def _is_its_end(termination: Termination, launch: Launch) -> bool:
    return termination.node.launch_id == launch.launch_id and launch.key in (None, termination.node.key)


def _with_progress(launch: Launch, row: Target, listing: Listing) -> Launch:
    """With its job's outcome. A job on own nodes costs from when it stops waiting until it ends."""
    job = listing.launched_job(row)
    if job and job.finished and launch.open:
        launch = replace(launch, job_status=job.status, exit_code=job.exit_code, job_reason=job.reason)
    elif job and job.enforces_own_lease and job.lease_expires_at:
        launch = replace(launch, deadline_at=job.lease_expires_at)
    if launch.rented or not isinstance(row, Job) or not launch.open:
        return launch
    if launch.started_at is None and row.status == "queued" and not row.gpus_held:
        return replace(launch, queued=True)
    if launch.started_at is None and row.status not in ("terminating", "unknown"):
        never_ran = row.finished and launch.queued and row.started_at is None
        started = row.started_at or (listing.as_of if launch.queued else launch.at)
        launch = replace(
            launch, queued=False, started_at=(row.finished_at or started) if never_ran else started
        )
    return (
        replace(launch, state="ended", ended_at=row.finished_at or listing.as_of) if row.finished else launch
    )
