"""Which row a journal entry is about, whatever its provider is now called and whichever key reads it."""

from collections.abc import Collection, Container, Iterable

from msgspec.structs import replace

from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.store.entries import REQUEST_LAG, Launch, Lease, Order, OrderT, Scope, Teardown, is_same
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.model import Job, Target


def could_hold(order: Order, scope: Scope) -> bool:
    """Whether the order's key means the same thing there."""
    named, own = order.provider == scope.provider, scope.account in order.accounts
    if order.namespace:
        return order.namespace == scope.namespace or (named and own)
    return (named or own) if scope.is_global else (named and own)


def has_held(order: Order, scope: Scope) -> bool:
    """Two providers may share a cluster or an SSH config, and still each list only its own part."""
    sees_the_same = scope.is_global or order.provider == scope.provider
    return sees_the_same and scope.account in order.accounts and could_hold(order, scope)


def find_target(order: Order, listing: Listing) -> Target | None:
    """The order's own target, not a later one with its id, nor one with that id in another namespace."""
    row = _row_with_key(order, listing)
    return row if row and not _is_another(row, order, listing.scope) else None


def is_succeeded(order: Order, listing: Listing) -> bool:
    """Whether a later machine or job has its target's id, which proves the target gone."""
    row = _row_with_key(order, listing)
    return row is not None and _is_later(row, order, listing.scope)


def lease_on(row: Target, listing: Listing, ledger: Ledger) -> Lease | None:
    """The latest. There are several only if an older gpufleet set them, through several providers."""
    return max(orders_on(Lease, row, listing, ledger), key=lambda lease: lease.at, default=None)


def orders_on(kind: type[OrderT], row: Target, listing: Listing, ledger: Ledger) -> list[OrderT]:
    return [it for it in ledger.at_path(kind, row.id.removeprefix(row.provider)) if find_target(it, listing)]


def doubt_about_absence(order: Teardown | Lease, listing: Listing) -> str | None:
    """Why this listing's lack of the order's target would not prove it gone."""
    scope = listing.scope
    if not has_held(order, scope):
        return f"{scope.provider} now uses another key or account"
    if not listing.is_complete(for_machines=order.rented):
        return f"the listing is incomplete: {listing.partial or 'it is still loading'}"
    if listing.inventory.omits_hidden_jobs and may_be_omitted(order):
        return "the jobs without GPUs are not listed yet"
    if order.hosts and not listing.inventory.jobs_unread_on.isdisjoint(_at(order, scope).hosts):
        return "its machine does not answer"
    return None


def may_be_omitted(order: Teardown | Lease) -> bool:
    """Whether a listing that `omits_hidden_jobs` could lack its target, though that exists."""
    return order.path.startswith("/job/") and not (isinstance(order, Lease) and order.carried)


def sources_for(order: Order, sources: Iterable[Source], *, limited: bool) -> list[Source]:
    """Those that may list its target, the likeliest first."""

    def likeness(source: Source) -> tuple[bool, bool, bool]:
        scope = source.scope
        held = scope is not None and has_held(order, scope)
        # Where providers were left out, one of them is likelier to have it than another account is.
        alike = scope is not None and not limited and could_hold(order, scope)
        return held, source.name == order.provider, alike

    return sorted((it for it in sources if any(likeness(it))), key=likeness, reverse=True)


def localised(
    ledger: Ledger, sources: Collection[Source], hidden: Container[str], *, limited: bool
) -> Ledger:
    """Each entry with the provider, account and id under which its target is shown, or else would be.

    One whose id is now another's is left out. `hidden` are the ids of rows that are shown under others.
    """
    listings = [source.listing for source in sources if source.listing]

    def place(order: OrderT) -> OrderT | None:
        for listing in listings:
            if (row := find_target(order, listing)) and row.id not in hidden:
                return _at(order, listing.scope)
        homes = sources_for(order, sources, limited=limited)
        if not homes or homes[0].scope is None:
            return order
        # A listing that proves it gone counts before a provider that cannot be read.
        home = next((it for it in homes if it.listing and has_held(order, it.listing.scope)), homes[0])
        scope = home.scope or homes[0].scope
        if not has_held(order, scope):
            return order.moved(scope.provider, order.account) if scope.is_global else order
        return None if home.listing and _row_with_key(order, home.listing) else _at(order, scope)

    def placed(orders: Iterable[OrderT]) -> list[OrderT]:
        return [found for order in orders if (found := place(order))]

    return replace(
        ledger,
        launches=placed(ledger.launches),
        awaited=placed(ledger.awaited),
        teardowns=placed(ledger.teardowns),
        leases={it.id: it for it in sorted(placed(ledger.leases.values()), key=lambda it: it.at)},
    )


def _at(order: OrderT, scope: Scope) -> OrderT:
    is_there = (order.provider, order.account) == (scope.provider, scope.account)
    return order if is_there else order.moved(scope.provider, scope.account)


def _row_with_key(order: Order, listing: Listing) -> Target | None:
    scope = listing.scope
    row = listing.find(scope.provider + order.path) if order.path else None
    if row is None or could_hold(order, scope):
        return row
    # What an older gpufleet wrote names no namespace, and a base_url may have been changed.
    same_launch = row.launch_id is not None and row.launch_id == _launch_id(order)
    same_birth = (
        not order.namespace and row.created_at is not None and row.created_at == order.target_created_at
    )
    return row if scope.is_global and (same_launch or same_birth) else None


def _is_another(row: Target, order: Order, scope: Scope) -> bool:
    if isinstance(order, Lease) and row.launch_id != order.launch_id:
        # Renaming a machine in the vendor's console can cost it its launch id.
        return row.launch_id is not None or isinstance(row, Job) or _is_later(row, order, scope)
    return _is_later(row, order, scope)


def _is_later(row: Target, order: Order, scope: Scope) -> bool:
    known = order.target_created_at
    if isinstance(row, Job):
        return not is_same(row, known)
    if row.created_at is None or row.created_at_estimated:
        return False
    if known is None:
        is_launched = _launch_id(order) not in (None, row.launch_id)
        return is_launched and row.created_at > order.at + REQUEST_LAG
    # Other plugins may work the time out anew for each listing, so there it must also be after the order.
    return row.created_at > (known if scope.is_global else max(known, order.at))


def _launch_id(order: Order) -> str | None:
    return order.launch_id if isinstance(order, Launch | Lease) else None
