"""Settles the journal against what a provider lists, whichever run left it open."""

from datetime import timedelta

from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.store.entries import Launch, Lease, Teardown, is_same
from gpufleet.fleet.store.journal import Journal
from gpufleet.model import Job, Target

# How long a provider may take to list what it has created, or a request to arrive that was sent in vain.
LISTING_LAG = timedelta(minutes=2)
REQUEST_LAG = timedelta(minutes=15)
# A lease outlives its target's absence, so that a spell of faulty listings cannot lift it.
FORGET_LEASES_AFTER = timedelta(days=1)


def reconcile(journal: Journal, provider: str, listing: Listing) -> None:
    ledger = journal.ledger
    for launch in (*ledger.launches, *ledger.awaited):
        if launch.provider == provider:
            _settle_launch(journal, launch, listing)
    for teardown in ledger.teardowns:
        if teardown.provider == provider:
            _settle_teardown(journal, teardown, listing)
    for lease in ledger.leases.values():
        if (lease.provider, lease.account) == (provider, listing.account):
            _settle_lease(journal, lease, listing)


def doubt_about_absence(entry: Teardown | Lease, listing: Listing) -> str | None:
    """Why this listing's lack of the entry's target would not prove it gone."""
    if listing.account != entry.account:
        return f"{entry.provider} now uses another key or account"
    if not listing.is_complete(for_machines=entry.rented):
        return f"the listing is incomplete: {listing.partial or 'it is still loading'}"
    if not listing.inventory.jobs_unread_on.isdisjoint(entry.hosts):
        return "its machine does not answer"
    return None


def target_of(lease: Lease, listing: Listing) -> Target | None:
    """The lease's own target, not a later one with its id, nor one in another account."""
    target = listing.find(lease.id) if lease.account == listing.account else None
    return target if target and lease.covers(target) else None


def _settle_launch(journal: Journal, launch: Launch, listing: Listing) -> None:
    rows = listing.find_launch(launch.launch_id)
    if launch.unseen and {row.id for row in rows} - {launch.target, *launch.siblings}:
        journal.record_created(launch.id, {row.id: row.key for row in rows})
    found = next((row for row in rows if launch.machines == 1 or launch.target in (None, row.id)), None)
    if found and launch.account != listing.account:  # A new key to the same account.
        journal.amend(Launch, launch.id, account=listing.account)
    if isinstance(found, Job) and found.finished and not launch.rented:
        journal.amend(Launch, launch.id, state="ended", ended_at=found.finished_at or listing.as_of)
    if launch.account != listing.account or not listing.is_complete(for_machines=launch.rented):
        return
    age = listing.asked_at - launch.at
    if launch.target and launch.unseen and age > REQUEST_LAG:
        journal.give_up_unseen(launch.id)
    if found or not launch.open or launch.in_progress(listing.as_of):
        return
    if launch.target is None:
        if age > REQUEST_LAG:
            journal.amend(Launch, launch.id, state="absent", process=None)
    elif age > LISTING_LAG and not (launch.rented and listing.find(launch.target)):
        journal.amend(Launch, launch.id, state="ended", ended_at=listing.as_of)


def _settle_teardown(journal: Journal, teardown: Teardown, listing: Listing) -> None:
    if teardown.in_progress(listing.as_of) or listing.asked_at < teardown.at or teardown.target is None:
        return
    found = listing.find(teardown.target)
    if found is None:
        if not doubt_about_absence(teardown, listing):
            journal.record_gone(teardown, listing.as_of)
    elif teardown.account != listing.account:
        if teardown.rented:  # A new key to the same account.
            journal.amend(Teardown, teardown.id, account=listing.account)
    elif not is_same(found, teardown.target_created_at):
        journal.amend(Teardown, teardown.id, state="done", ended_at=listing.as_of)


def _settle_lease(journal: Journal, lease: Lease, listing: Listing) -> None:
    if target_of(lease, listing):
        if lease.missing_since:
            journal.amend(Lease, lease.id, missing_since=None)
    elif listing.asked_at > lease.at and not doubt_about_absence(lease, listing):
        if lease.missing_since is None:
            journal.amend(Lease, lease.id, missing_since=listing.asked_at)
        elif listing.asked_at - lease.missing_since > FORGET_LEASES_AFTER:
            journal.remove_lease(lease.id)
