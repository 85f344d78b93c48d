"""One provider, and the last that was heard from it."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from gpufleet.catalogs.offer_cache import OfferCache
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, ProviderError, Rejected, TimedOut, explain
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.validation import validate_inventory, validate_offers
from gpufleet.model import Inventory, Offer, ProviderState, ProviderStatus, Target
from gpufleet.plugins import Chosen
from gpufleet.sdk.protocols import Launches, Provider, Sells
from gpufleet.storage import Folders
from gpufleet.threads import GRACE_SECONDS, bounded

R = TypeVar("R")
ProtocolT = TypeVar("ProtocolT")

MOST_OPEN_CALLS = 8  # of one routine

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    inventory: Inventory
    account: str
    asked_at: datetime  # it says nothing about what happened after this
    as_of: datetime

    def find(self, target_id: str) -> Target | None:
        rows: tuple[Target, ...] = (*self.inventory.nodes, *self.inventory.jobs)
        return next((row for row in rows if row.id == target_id), None)

    def find_launch(self, launch_id: str) -> Target | None:
        """The machine that a launch rented, or else its job."""
        rows: tuple[Target, ...] = (*self.inventory.nodes, *self.inventory.jobs)
        return next((row for row in rows if row.launch_id == launch_id), None)

    def is_complete(self, *, for_machines: bool) -> bool:
        """Whether absence from this listing means that something is gone."""
        inventory = self.inventory
        # A user who may not list nodes still sees all of their own jobs.
        unaffected = inventory.nodes_complete if for_machines else inventory.nodes_hidden
        return not inventory.loading and (not inventory.partial or unaffected)


class Source:
    def __init__(
        self, chosen: Chosen, folders: Folders, clock: Clock, on_change: Callable[["Source"], None]
    ) -> None:
        self.name = chosen.name
        self.type = chosen.type
        self.listing: Listing | None = None
        self.error: str | None = None
        self.offers: Sequence[Offer] = ()
        self.offers_error: str | None = None
        self.load_error: str | None = None
        self._chosen = chosen
        self._folders = folders
        self._clock = clock
        self._on_change = on_change
        self._provider: Provider[Any] | None = None
        self._building = threading.Lock()
        self._recording = threading.Lock()
        self._slots: dict[str, threading.Semaphore] = {}
        self._offer_cache = OfferCache(folders.cache)

    @property
    def provider(self) -> Provider[Any]:
        """Imported on first use, on the caller's thread, so that a slow import delays no other provider."""
        with self._building:
            if self._provider is None:
                try:
                    self._provider = self._chosen.build(self._folders)
                except FleetError:
                    raise
                except (Exception, SystemExit) as error:
                    cause = f"The {self.type} plugin failed to start: {explain(error)}"
                    raise ProviderError(cause, "Update or uninstall it.") from error
            return self._provider

    def can(self, protocol: type[Any]) -> bool:
        """False until the provider has been started, so this never blocks."""
        return isinstance(self._provider, protocol)

    def able_to(self, protocol: Callable[..., ProtocolT], what: str) -> ProtocolT:
        """The provider as one of its optional protocols."""
        provider: Any = self.provider
        if not self.can(protocol):  # type: ignore[arg-type]
            raise Rejected(f"{self.name} cannot {what}")
        return provider  # type: ignore[no-any-return]

    def call(
        self,
        work: Callable[[Deadline], R],
        deadline: Deadline,
        seconds: float | None = None,
        grace: float = GRACE_SECONDS,
    ) -> R:
        """One call into the provider, within its own time limit. Whatever goes wrong is a FleetError."""
        with self.wrap_errors():
            bounded(lambda _: self.provider, deadline, self.name)
            with deadline.within(seconds or self.provider.timeout_seconds) as step:
                return bounded(work, step, self.name, grace)

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Around the provider's code: whatever it raises comes out as a FleetError."""
        try:
            yield
        except (Exception, SystemExit) as error:
            _log.debug("%s failed", self.name, exc_info=error)
            if isinstance(error, FleetError):
                raise
            raise ProviderError(f"The {self.type} provider failed: {explain(error)}") from error

    def call_routinely(self, routine: str, work: Callable[[Deadline], R], deadline: Deadline) -> R:
        """For what is asked again and again, where a plugin that never returns would pile up threads."""
        slots = self._slots.setdefault(routine, threading.Semaphore(MOST_OPEN_CALLS))

        def in_a_slot(step: Deadline) -> R:
            if not slots.acquire(timeout=step.remaining(self.provider.timeout_seconds)):
                raise TimedOut(f"Earlier requests for {routine} have never returned", "Restart gpufleet.")
            try:
                return work(step)
            finally:
                slots.release()

        return self.call(in_a_slot, deadline)

    def list_now(self, deadline: Deadline, seconds: float | None = None) -> Listing:
        asked_at = self._clock()
        try:
            return self.call(
                lambda step: self.record(self.provider.inventory(step), asked_at), deadline, seconds
            )
        except FleetError as error:
            if not deadline.cancelled:
                self.fail(error)
            raise

    def record(self, inventory: Inventory, asked_at: datetime) -> Listing:
        validate_inventory(inventory, self.name, self.listing.inventory if self.listing else None)
        listing = Listing(inventory, self.provider.account(), asked_at, self._clock())
        with self._recording:
            known = self.listing
            overtaken = known and asked_at < known.asked_at <= listing.as_of
            # While a watch starts again, the whole of the old rows beats the first few of the new.
            premature = known and inventory.loading and not known.inventory.loading
            if overtaken or premature:
                return listing
            self.listing, self.error = listing, None
        self._on_change(self)
        return listing

    def fail(self, error: BaseException) -> None:
        self.error = explain(error)
        self._on_change(self)

    def quote(self, deadline: Deadline, gpus: int | None = None) -> None:
        """Fetch live offers. On failure the last ones stay, marked as cached."""
        try:
            fetched = self.call_routinely(
                "prices",
                lambda step: validate_offers(self.able_to(Sells, "list prices").offers(step, gpus)),
                deadline,
            )
        except FleetError as error:
            if deadline.cancelled:
                raise
            last = self.offers or self._offer_cache.load()
            self.offers = [msgspec.structs.replace(offer, source="cache") for offer in last]
            self.offers_error = explain(error)
        else:
            now = self._clock()
            live = [offer if offer.as_of else msgspec.structs.replace(offer, as_of=now) for offer in fetched]
            sizes = {offer.gpus for offer in live}
            other_sizes = [offer for offer in self.offers if gpus is not None and offer.gpus not in sizes]
            self.offers, self.offers_error = [*live, *other_sizes], None
            self._offer_cache.store(self.offers)
        self._on_change(self)

    def show_cached_offers(self) -> None:
        if not self.offers:
            self.offers = self._offer_cache.load()

    def state(self) -> ProviderState:
        listing, plugin = self.listing, self._chosen.plugin
        inventory = listing.inventory if listing else Inventory()
        status: ProviderStatus
        if self.error:
            status = "stale" if listing else "error"
        elif listing is None or inventory.loading:
            status = "loading"
        else:
            status = "partial" if inventory.partial else "ok"
        return ProviderState(
            name=self.name,
            type=self.type,
            status=status,
            error=self.error or inventory.partial,
            as_of=listing.as_of if listing else None,
            simulated=bool(plugin and plugin.simulated),
            experimental=bool(plugin and plugin.experimental),
            aliases=(*(plugin.aliases if plugin else ()), *getattr(self._provider, "aliases", ())),
            can_launch=self.can(Launches),
            sells=self.can(Sells),
            queues=any(pool.queues for pool in inventory.pools)
            or bool(getattr(self._provider, "queues", False)),
            nodes_hidden=inventory.nodes_hidden,
            credit=inventory.credit,
            quotas=inventory.quotas,
            offers_error=self.offers_error,
            load_error=self.load_error,
        )

    def close(self) -> None:
        if self._provider is not None:
            with suppress(Exception):  # Nothing is left to do about it, and the others must close too.
                self._provider.close()
