"""One provider, and the last that was heard from it."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, TypeVar

import msgspec

from gpufleet.catalogs.offers import OfferCache
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, ProviderError, RateLimited, Rejected, TimedOut, explain
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.store.entries import Scope
from gpufleet.model import Changes, Inventory, Node, Offer, Pool, ProviderState, ProviderStatus
from gpufleet.plugins import Chosen
from gpufleet.sdk.actions import BUILT_IN, ActionCall, ActionSpec
from gpufleet.sdk.protocols import Batches, Launches, OmitsHiddenJobs, Provider, Sells
from gpufleet.storage import Folders
from gpufleet.threads import GRACE_SECONDS, begin, bounded

R = TypeVar("R")
ProtocolT = TypeVar("ProtocolT")

MOST_OPEN_CALLS = 8  # of one routine
LONGEST_TURN_SECONDS = 70  # to wait for a rate limit
SIZE_WANTED_FOR = timedelta(minutes=30)  # how long a size that was quoted for a launch is kept current
MOST_SIZES_KEPT = 3
WIND_UP_SECONDS = 5  # for a cancelled action to say how far it got

_log = logging.getLogger(__name__)


class Source:
    def __init__(
        self,
        chosen: Chosen,
        folders: Folders,
        clock: Clock,
        on_change: Callable[["Source"], None],
        *,
        read_only: bool = False,
    ) -> None:
        self.name = chosen.name
        self.type = chosen.type
        self.read_only = read_only
        self.schedules = bool(chosen.plugin and chosen.plugin.schedules)
        self.listing: Listing | None = None
        self.scope: Scope | None = None  # known even while the provider cannot be listed
        self.error: str | None = None
        self.offers: Sequence[Offer] = ()
        self.offers_error: str | None = None
        self.load_error: str | None = None
        own_actions = (spec.completed() for spec in chosen.plugin.actions) if chosen.plugin else ()
        self.actions = {spec.name: spec for spec in (*BUILT_IN, *own_actions)}
        self.rows_wanted = threading.Event()  # cuts the pause between two listings short
        self.omits_hidden_jobs = False  # set before the provider is first used
        self._chosen = chosen
        self.folders = folders
        self.now = self._clock = clock
        self._on_change = on_change
        self._provider: Provider[Any] | None = None
        # What `state` needs of the provider. It is read beforehand, so that `state` runs no plugin's code.
        self.aliases = chosen.plugin.aliases if chosen.plugin else ()
        self._implied_pools: Sequence[Pool] = ()
        self._can_launch = False
        self._building = threading.Lock()
        self._recording = threading.Lock()
        self._quotes: dict[int | None, Sequence[Offer]] = {}  # by the size that was asked for, oldest first
        self.sizes_waited_for: Sequence[int] = ()  # by jobs elsewhere, whose advice needs their price here
        self._size_wanted_at: dict[int, datetime] = {}
        self._slots: dict[str, threading.Semaphore] = {}
        self._hung: dict[str, Future[Any]] = {}
        self._offer_cache = OfferCache(folders.cache)

    @property
    def provider(self) -> Provider[Any]:
        """Imported on first use, on the caller's thread, so that a slow import delays no other provider."""
        with self._building:
            if self._provider is None:
                try:
                    provider = self._chosen.build(self.folders)
                    if self.omits_hidden_jobs and isinstance(provider, OmitsHiddenJobs):
                        provider.omit_hidden_jobs(True)
                    self.aliases = (*self.aliases, *getattr(provider, "aliases", ()))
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

    def run(self, spec: ActionSpec, call: ActionCall) -> list[str]:
        """Send an action's request, and return what it has to tell the user."""

        def send(step: Deadline) -> list[str]:
            said = spec.run(self.provider, call._replace(deadline=step))
            return [said] if isinstance(said, str) else [str(note) for note in said or ()]

        return (
            self.call(send, call.deadline, math.inf, WIND_UP_SECONDS)
            if spec.waits
            else self.call(send, call.deadline)
        )

    def run_batch(self, spec: ActionSpec, nodes: Sequence[Node], deadline: Deadline) -> None:
        provider = self.able_to(Batches, f"{spec.verb} several machines in one call")
        self.call(lambda step: provider.run_batch(spec.name, nodes, step), deadline)

    def batch_size(self, spec: ActionSpec) -> int:
        if isinstance(provider := self._provider, Batches):
            with suppress(FleetError), self.wrap_errors():
                return max(1, int(self.ask("for a batch's size", lambda: provider.batch_size(spec.name))))
        return 1

    def list_now(self, deadline: Deadline, seconds: float | None = None) -> Listing:
        asked_at = self._clock()

        def fetch(step: Deadline) -> Listing:
            self.learn_scope()
            return self.record(self.provider.inventory(step), asked_at)

        try:
            return self.call(fetch, deadline, seconds)
        except FleetError as error:
            if not deadline.cancelled:
                self.fail(error)
            raise

    def list_in_turn(self, deadline: Deadline, seconds: float | None = None) -> Listing:
        """As `list_now`, but it waits for a rate limit's next window. For what must not fail for that."""
        give_up = Deadline(LONGEST_TURN_SECONDS)
        while True:
            try:
                return self.list_now(deadline, seconds)
            except RateLimited as error:
                pause = max(1, error.retry_after or 0)
                if pause > give_up.remaining(pause) or not deadline.wait(pause):
                    raise

    def list_hidden_jobs(self) -> None:
        """From the next listing on. It runs the plugin's code."""
        with self._building:
            omitted, self.omits_hidden_jobs = self.omits_hidden_jobs, False
        if omitted and isinstance(provider := self._provider, OmitsHiddenJobs):
            with suppress(FleetError), self.wrap_errors():
                provider.omit_hidden_jobs(False)
            self.rows_wanted.set()

    def learn_scope(self) -> None:
        """It runs the plugin's code, which makes no request."""
        if self.scope is None:
            with suppress(FleetError):  # The listing will report it.
                self.scope = self.read_scope()

    def read_scope(self) -> Scope:
        """Likewise."""
        account, namespace = self.provider.account(), self.provider.key_namespace()
        within = f"at {namespace}" if namespace else f"in {account}"
        return Scope(self.name, account, f"{self.type} {within}", is_global=bool(namespace))

    def record(
        self, report: Inventory | Changes, asked_at: datetime, watched: Listing | None = None
    ) -> Listing:
        """`watched` is what the same watch reported last: a listing in between is no base for its changes."""
        provider = self.provider
        listing = Listing(self.read_scope(), asked_at, self._clock())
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
            self.listing, self.scope, self.error = listing, listing.scope, None
        self._on_change(self)
        return listing

    def fail(self, error: BaseException) -> None:
        self.error = explain(error)
        self._on_change(self)

    def quote(self, deadline: Deadline, gpus: int | None = None) -> None:
        """Fetch live offers. On failure the last ones stay, marked as cached."""
        if gpus is not None:
            self._size_wanted_at[gpus] = self._clock()
        self._quote(deadline, gpus)

    def renew_quotes(self, deadline: Deadline) -> None:
        """Also those for the sizes that jobs wait for, or that a launch form may still be open on."""
        self._quote(deadline, None)
        wanted = self._sizes_wanted()
        for size in [] if self.offers_error else [it for it in self._quotes if it and it not in wanted]:
            self._keep_quote(size, None)
            self._on_change(self)
        for size in wanted:
            if not self.offers_error:
                self._quote(deadline, size)

    def quote_unquoted(self, deadline: Deadline) -> None:
        for size in self.sizes_unquoted():
            self._quote(deadline, size)

    def sizes_unquoted(self) -> list[int]:
        return (
            [] if self.offers_error else [size for size in self._sizes_wanted() if size not in self._quotes]
        )

    def _sizes_wanted(self) -> list[int]:
        """None for a vendor whose usual quote has all its sizes."""
        if {offer.gpus for offer in self._quotes.get(None, ())} != {1}:
            return []
        now, asked = self._clock(), sorted(self._size_wanted_at.items(), key=lambda it: it[1])
        recent = [size for size, at in asked[-MOST_SIZES_KEPT:] if now - at < SIZE_WANTED_FOR]
        return sorted({*recent, *self.sizes_waited_for[:MOST_SIZES_KEPT]} - {1})

    def _quote(self, deadline: Deadline, gpus: int | None) -> None:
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
            self._keep_quote(
                gpus, [it if it.as_of else msgspec.structs.replace(it, as_of=now) for it in fetched]
            )
            self.offers_error = None
            self._offer_cache.store(self.offers)
        self._on_change(self)

    def _keep_quote(self, gpus: int | None, offers: Sequence[Offer] | None) -> None:
        """For each size the newest quote counts that speaks of it, so a withdrawn offer goes."""
        with self._recording:
            older = {size: quoted for size, quoted in self._quotes.items() if size != gpus}
            self._quotes = older if offers is None else {**older, gpus: offers}
            kept: list[Offer] = []
            covered: set[int | None] = set()
            for size, quoted in reversed(self._quotes.items()):
                kept += [offer for offer in quoted if offer.gpus not in covered]
                covered |= {size, *(offer.gpus for offer in quoted)}
            self.offers = kept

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
            aliases=self.aliases,
            can_launch=self._can_launch and not self.read_only,
            pools=inventory.pools or self._implied_pools,
            nodes_hidden=inventory.nodes_hidden,
            credit=inventory.credit,
            quotas=inventory.quotas,
            queues=inventory.queues,
            read_only=self.read_only,
            offers_error=self.offers_error,
            load_error=self.load_error,
            denied=inventory.denied,
            uncounted=inventory.uncounted,
            reuses_names=inventory.reuses_names,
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
