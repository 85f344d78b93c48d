"""Settles the journal against what a provider lists, whichever run left it open."""

from datetime import timedelta

from gpufleet.fleet.source import Listing
from gpufleet.fleet.state.entries import Launch, Lease, Teardown, is_same
from gpufleet.fleet.state.journal import Journal

# How long a provider may take to list what it has created, or a request to arrive that was sent in vain.
LISTING_LAG = timedelta(minutes=2)
REQUEST_LAG = timedelta(minutes=15)
# A lease outlives its target's absence, so that one faulty listing cannot lift it.
FORGET_LEASES_AFTER = timedelta(days=7)


def reconcile(journal: Journal, provider: str, listing: Listing) -> None:
    ledger, here = journal.ledger, (provider, listing.account)
    for launch in ledger.launches:
        if (launch.provider, launch.account) == here:
            _settle_launch(journal, launch, listing)
    for teardown in ledger.teardowns:
        if (teardown.provider, teardown.account) == here:
            _settle_teardown(journal, teardown, listing)
    for lease in ledger.leases.values():
        if (lease.provider, lease.account) == here and _is_outlived(lease, listing):
            journal.remove_lease(lease.id)


def _settle_launch(journal: Journal, launch: Launch, listing: Listing) -> None:
    age = listing.asked_at - launch.at
    complete = listing.is_complete(for_machines=launch.rented)
    found = listing.find_launch(launch.id)
    if launch.target is None:
        if found:
            journal.record_created(launch.id, found.id, found.key)
        elif complete and age > REQUEST_LAG:
            journal.amend(Launch, launch.id, state="absent", process=None)
    elif complete and age > LISTING_LAG and not found and not (launch.rented and listing.find(launch.target)):
        journal.amend(Launch, launch.id, state="ended", ended_at=listing.as_of)


def _settle_teardown(journal: Journal, teardown: Teardown, listing: Listing) -> None:
    if teardown.in_progress(listing.as_of) or listing.asked_at < teardown.at or teardown.target is None:
        return
    found = listing.find(teardown.target)
    if found is None and listing.is_complete(for_machines=teardown.rented):
        journal.record_gone(teardown.target, teardown.account, listing.as_of)
    elif found and not is_same(found, teardown.target_created_at):
        journal.amend(Teardown, teardown.id, state="done", ended_at=listing.as_of)


def _is_outlived(lease: Lease, listing: Listing) -> bool:
    if listing.asked_at - (lease.expires_at or lease.at) < FORGET_LEASES_AFTER:
        return False
    found = listing.find(lease.id)
    return not (found and lease.covers(found)) and listing.is_complete(for_machines=False)
