"""Decides when providers may leave the jobs without GPUs out of their listings."""

from collections.abc import Collection, Iterable

from gpufleet.fleet.collect.duplicates import Duplicates
from gpufleet.fleet.collect.identity import could_hold, may_be_omitted
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.store import Store
from gpufleet.fleet.store.entries import Lease, Teardown
from gpufleet.threads import spawn


class HiddenJobs:
    def __init__(self, sources: Collection[Source], store: Store) -> None:
        self._sources, self._store = sources, store

    def omit(self) -> None:
        """Before anything is listed. They then need no record until `include`."""
        for source in self._sources:
            source.omits_hidden_jobs = not self._has_orders_on_jobs(source)

    def include(self) -> None:
        """For the rest of the run. It returns at once."""
        for source in self._sources:
            if source.omits_hidden_jobs:
                spawn(source.list_hidden_jobs, f"{source.name} hidden jobs")

    def include_if_needed(self, duplicates: Duplicates) -> None:
        # The teardown of a rented node names every job on it.
        has_rented_nodes = any(it.rented for rows in duplicates.joined.values() for it in rows)
        if has_rented_nodes or self.wrongly_omitted_by(self._sources):
            self.include()

    def wrongly_omitted_by(self, sources: Iterable[Source]) -> list[Source]:
        """Those whose listing may lack the target of a lease or a teardown."""
        omitting = (it for it in sources if it.listing and it.listing.inventory.omits_hidden_jobs)
        return list(filter(self._has_orders_on_jobs, omitting))

    def _has_orders_on_jobs(self, source: Source) -> bool:
        ledger = self._store.journal.ledger
        orders: list[Teardown | Lease] = [*ledger.teardowns, *ledger.leases.values()]
        # Until its scope is known, a provider may be any order's under a new name.
        return any(
            source.scope is None or could_hold(it, source.scope) for it in orders if may_be_omitted(it)
        )
