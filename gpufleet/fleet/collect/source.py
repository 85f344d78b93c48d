"""One provider, and the last that was heard from it."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from gpufleet.catalogs.offers import OfferCache
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, ProviderError, Rejected, TimedOut, explain
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.validation import validated
from gpufleet.model import Changes, Inventory, Offer, Pool, ProviderState, ProviderStatus, Target
from gpufleet.plugins import Chosen
from gpufleet.sdk.actions import BUILT_IN, ActionCall, ActionSpec, Progress
from gpufleet.sdk.protocols import Launches, Provider, Sells
from gpufleet.storage import Folders
from gpufleet.threads import GRACE_SECONDS, begin, bounded

R = TypeVar("R")
ProtocolT = TypeVar("ProtocolT")

MOST_OPEN_CALLS = 8  # of one routine

_log = logging.getLogger(__name__)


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
        own_actions = (spec.completed() for spec in chosen.plugin.actions) if chosen.plugin else ()
        self.actions = {spec.name: spec for spec in (*BUILT_IN, *own_actions)}
        self.rows_wanted = threading.Event()  # cuts the pause between two listings short
        self._chosen = chosen
        self._folders = folders
        self._clock = clock
        self._on_change = on_change
        self._provider: Provider[Any] | None = None
        # What `state` needs of the provider. It is read beforehand, so that `state` runs no plugin's code.
        self._aliases = chosen.plugin.aliases if chosen.plugin else ()
        self._implied_pools: Sequence[Pool] = ()
        self._can_launch = False
        self._building = threading.Lock()
        self._recording = threading.Lock()
        self._slots: dict[str, threading.Semaphore] = {}
        self._hung: dict[str, Future[Any]] = {}
        self._offer_cache = OfferCache(folders.cache)

    @property
    def provider(self) -> Provider[Any]:
        """Imported on first use, on the caller's thread, so that a slow import delays no other provider."""
        with self._building:
            if self._provider is None:
                try:
                    provider = self._chosen.build(self._folders)
                    self._aliases = (*self._aliases, *getattr(provider, "aliases", ()))
                    self._can_launch, self._provider = isinstance(provider, Launches), provider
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
        """The provider, as one of its optional protocols."""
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
        """One call into the provider, within its own time limit. It raises only FleetError."""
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

    def ask(self, what: str, work: Callable[[], R]) -> R:
        """For the methods that take no deadline. While one hangs, asking the same again fails at once."""
        if what not in self._hung or self._hung[what].done():
            outcome = begin(work, self.name)
            if wait([outcome], (self._provider or Provider).timeout_seconds).done:
                return outcome.result()
            self._hung[what] = outcome
        raise TimedOut(f"Its plugin hangs when it is asked {what}")

    def run(self, spec: ActionSpec, target: Target, progress: Progress, deadline: Deadline) -> list[str]:
        """Send an action's request, and return what it has to tell the user."""

        def send(step: Deadline) -> list[str]:
            said = spec.run(self.provider, ActionCall(target, step, progress))
            return [said] if isinstance(said, str) else [str(note) for note in said or ()]

        return self.call(send, deadline)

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

    def record(
        self, report: Inventory | Changes, asked_at: datetime, watched: Listing | None = None
    ) -> Listing:
        """`watched` is what the same watch reported last: a listing in between is no base for its changes."""
        provider = self.provider
        listing = Listing(provider.account(), asked_at, self._clock())
        if isinstance(report, Changes):
            listing = listing.with_changes(report, self._chosen, watched)
        else:
            listing = listing.with_inventory(report, self._chosen, self.listing)
            self._implied_pools = () if report.pools else (_implied_pool(provider),)
        with self._recording:
            known = self.listing
            overtaken = known and asked_at < known.asked_at <= listing.as_of
            # While a watch starts again, the whole of the old rows beats the first few of the new.
            premature = known and listing.inventory.loading and not known.inventory.loading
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
                lambda step: [
                    validated(offer, Offer, "offers")
                    for offer in self.able_to(Sells, "list prices").offers(step, gpus)
                ],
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
        inventory, partial = (listing.inventory, listing.partial) if listing else (Inventory(), None)
        status: ProviderStatus
        if self.error:
            status = "stale" if listing else "error"
        elif listing is None or inventory.loading:
            status = "loading"
        else:
            status = "partial" if partial else "ok"
        return ProviderState(
            name=self.name,
            type=self.type,
            status=status,
            error=self.error or partial,
            as_of=listing.as_of if listing else None,
            simulated=bool(plugin and plugin.simulated),
            experimental=bool(plugin and plugin.experimental),
            aliases=self._aliases,
            can_launch=self._can_launch,
            pools=inventory.pools or self._implied_pools,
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


def _implied_pool(provider: Provider[Any]) -> Pool:
    """For a provider that lists none, such as one written against `gpufleet.providers.api`."""
    queues = bool(getattr(provider, "queues", False))
    pool = Pool(name="", queues=queues, shares=queues, max_nodes=math.inf if queues else None)
    return (
        msgspec.structs.replace(pool, payment="rented", queues=False) if isinstance(provider, Sells) else pool
    )
