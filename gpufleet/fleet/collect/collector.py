"""Asks the providers, once or continuously, and merges their answers into a Snapshot."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from gpufleet.catalogs.list_prices import ListPrices
from gpufleet.config import Config
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.aliases import Aliases
from gpufleet.fleet.collect.duplicates import DuplicateFinder, Duplicates
from gpufleet.fleet.collect.hidden_jobs import HiddenJobs
from gpufleet.fleet.collect.identity import localised
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.load import LoadMonitor
from gpufleet.fleet.collect.merging import RowMerger
from gpufleet.fleet.collect.names import known_to_be_gone, resolve
from gpufleet.fleet.collect.offers import all_offers
from gpufleet.fleet.collect.polling import Poller
from gpufleet.fleet.collect.reconciling import reconcile
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.problems import Analyst
from gpufleet.fleet.problems.finding import Evidence
from gpufleet.fleet.problems.waiting import providers_with_waits
from gpufleet.fleet.store import StateError, Store
from gpufleet.fleet.store.entries import Scope
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.fleet.store.team_entries import WATCHER_LASTS
from gpufleet.model import Node, Rows, Snapshot, Target, Watcher
from gpufleet.model.snapshot import User
from gpufleet.plugins import Chosen
from gpufleet.sdk.accounting import Recalls
from gpufleet.sdk.identity import SIMULATED_USER, own_logins
from gpufleet.sdk.protocols import ReadsLoad, Sells
from gpufleet.storage import Folders
from gpufleet.tasks.policy import Policy
from gpufleet.threads import in_parallel, supervise

SILENCE_TICK_SECONDS = 1
ONCE_LOAD_SECONDS = 10
ONCE_EXPLAIN_SECONDS = 5
TWIN_SECONDS = 2
SCOPE_SECONDS = 10


class Collector:
    def __init__(
        self,
        providers: Sequence[Chosen],
        config: Config,
        policy: Policy,
        folders: Folders,
        store: Store,
        *,
        simulated: bool,
        limited: bool,
        clock: Clock,
        warn: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self.limited = limited  # the command line left some providers out
        self.clock = clock
        self.running = Deadline()  # cancelled when gpufleet closes
        guarded = {name for name, entry in (config.providers or {}).items() if entry.read_only}
        self.sources = {
            one.name: Source(
                one,
                folders.below("providers").below(one.name),
                clock,
                self._heard_from,
                read_only=one.name in guarded,
            )
            for one in providers
        }
        self._store, self._warn, self._on_change = store, warn, on_change
        self.hidden_jobs = HiddenJobs(self.sources.values(), store)
        self._idle_below = config.idle.load_percent
        self._shows_bundled_prices = not (simulated or limited)
        self._logins = frozenset([SIMULATED_USER]) if simulated else own_logins()
        self._focus: Sequence[str] = ()
        self._duplicates = DuplicateFinder(self.sources, config.same_machine)
        self.aliases = Aliases(self.sources, self._duplicates)
        self._load = LoadMonitor(store.load_history, clock, on_change, config.idle, self._duplicates.find)
        self._prices = ListPrices(config.price_files, search_skypilot=not simulated)
        self._localised: tuple[Sequence[object], Ledger] = (), Ledger()
        self._merger = RowMerger(self._prices, self._load)
        self._config, self._analyst = config, Analyst(config, policy)
        self.after_listing: Callable[[bool], None] = lambda with_load: None  # before a command's snapshot
        self._merging = threading.Lock()  # No plugin's code runs under it.
        self.latest = Snapshot(taken_at=clock())
        self._merged = {name: threading.Event() for name in self.sources}
        self._pollers = {
            name: Poller(source, self._load, clock, self.running, warn)
            for name, source in self.sources.items()
        }

    def collect(
        self, seconds: float, *, offers: bool = False, load: bool = False, only: Sequence[str] | None = None
    ) -> Snapshot:
        """Ask every provider once. Those that fail, or outlast `seconds`, are marked in the result."""

        def rows(source: Source) -> None:
            try:
                listing = source.list_now(deadline, seconds)
            finally:
                asked[source.name].set()
            if load and source.can(ReadsLoad):
                # Another provider on the same account would spend the same rate limit on the same machines.
                may_repeat = listing.scope.is_global or source.schedules
                for earlier in sources[: sources.index(source)] if may_repeat else ():
                    if earlier.type == source.type:
                        asked[earlier.name].wait(deadline.remaining(TWIN_SECONDS))
                with deadline.within(ONCE_LOAD_SECONDS) as probing:
                    self._load.probe(source, probing)

        def prices(source: Source) -> None:
            if source.call(lambda _: isinstance(source.provider, Sells), deadline):
                source.quote(deadline)

        def explain(source: Source) -> None:
            work = partial(self._analyst.explain_waits, snapshot, source.name)
            source.call_routinely("why jobs wait", lambda _: work(), deadline)

        sources = [self.sources[name] for name in only or self.sources]
        asked = {source.name: threading.Event() for source in sources}
        with self.running.within(seconds) as deadline:
            _attempt_all((rows, prices) if offers else (rows,), sources)
        self.after_listing(load)
        if omitting := self.hidden_jobs.wrongly_omitted_by(sources):  # The team's store has named a job.
            with self.running.within(seconds) as deadline:
                _attempt_all([Source.list_hidden_jobs], omitting)
                self.list_all(deadline, omitting)
        snapshot = self._rows_alone()  # Problems are worded once, when it is known why jobs wait.
        with_waits = providers_with_waits(snapshot)
        if waiting := [source for source in sources if source.name in with_waits]:
            if offers and (unquoted := self._unquoted_for_waits(snapshot)):
                with self.running.within(ONCE_EXPLAIN_SECONDS) as deadline:
                    _attempt_all([lambda source: source.quote_unquoted(deadline)], unquoted)
                snapshot = self._rows_alone()
            with self.running.within(ONCE_EXPLAIN_SECONDS) as deadline:
                _attempt_all([explain], waiting)
        return self.snapshot()

    def list_in_turn(self, seconds: float, only: Sequence[str] | None = None) -> Snapshot:
        """As `collect`, before an action: a rate limit that an earlier command used up is waited for."""
        sources = [self.sources[name] for name in only or self.sources]
        _attempt_all([lambda source: source.list_in_turn(self.running, seconds)], sources)
        self.after_listing(False)
        return self.snapshot()

    def list_all(self, deadline: Deadline, sources: Sequence[Source] | None = None) -> None:
        chosen = list(self.sources.values()) if sources is None else sources
        _attempt_all([lambda source: source.list_now(deadline)], chosen)

    def learn_scopes(self) -> None:
        """Of the providers that have not been asked anything yet."""
        with self.running.within(SCOPE_SECONDS) as deadline:
            unknown = [source for source in self.sources.values() if source.scope is None]
            _attempt_all([lambda source: source.call(lambda _: source.learn_scope(), deadline)], unknown)

    def scopes(self) -> dict[str, Scope]:
        return {name: source.scope for name, source in self.sources.items() if source.scope}

    def evidence(self) -> Evidence:
        snapshot = self.snapshot()
        listings = {name: source.listing for name, source in self.sources.items() if source.listing}
        return Evidence(snapshot, self._config, self.ledger(), {}, {}, listings)

    def look_again(self, nodes: Sequence[Node], deadline: Deadline) -> set[str]:
        """Lists and measures them now. Returns the ids of those whose every card gave a reading."""
        copies = {node.id: self.aliases.copies(node) for node in nodes}
        sources = [self.sources[it] for it in {row.provider for rows in copies.values() for row in rows}]
        ids = {row.id for rows in copies.values() for row in rows}
        measured: set[str] = set()

        def look(source: Source) -> None:
            listed = [node for node in source.list_in_turn(deadline).nodes if node.id in ids and node.cards]
            read = self._load.measure(source, listed, deadline) if source.can(ReadsLoad) else ()
            for node in listed:
                if all((node.id, it.index) in read or it.load is not None for it in node.cards or ()):
                    measured.add(node.id)

        _attempt_all([look], sources)
        return {shown for shown, rows in copies.items() if any(row.id in measured for row in rows)}

    def ledger(self) -> Ledger:
        """The journal's open entries, under the ids that their targets have in this run's snapshot."""
        ledger, sources = self._store.journal.ledger, self.sources.values()
        hidden = self._duplicates.find().same_account
        basis = [ledger, hidden, *(part for source in sources for part in (source.listing, source.scope))]
        known_basis, known = self._localised  # `resolve` asks for each of thousands of names.
        if list(map(id, basis)) != list(map(id, known_basis)):
            self._localised = basis, (known := localised(ledger, sources, hidden, limited=self.limited))
        return known

    def start(self) -> None:
        """Keep everything current until `running` is cancelled."""
        for name, poller in self._pollers.items():
            poller.keep_all_current(lambda: self._focus)
            supervise(
                partial(self._keep_explaining, name), f"the waiting jobs of {name}", self.running, self._warn
            )
        supervise(self._listen_for_silence, "silent providers", self.running, self._warn)

    def keep_rows_current(self, provider: str) -> None:
        self._pollers[provider].keep_rows_current()

    def refresh(self) -> None:
        for poller in self._pollers.values():
            poller.hurry()

    def refresh_rows(self) -> None:
        for source in self.sources.values():
            source.rows_wanted.set()

    def focus(self, node_ids: Sequence[str]) -> None:
        """The nodes on screen, whose load is read first and most often."""
        self._focus = tuple(node_ids)

    def snapshot(self) -> Snapshot:
        with self._merging:
            rows, ledger, listed = self._merge()
            accounts = {name: listing.scope.account for name, listing in listed.items()}
            self.latest = snapshot = self._analyst.analyse(rows, ledger, accounts, listed)
        for name, merged in self._merged.items():
            if self._analyst.has_waits(name):
                merged.set()
        return snapshot

    def resolve(self, snapshot: Snapshot, name: str, *, suggest: bool = False) -> list[Target]:
        """What a name on the command line means: one row, or the machines of one launch."""
        listings = [source.listing for source in self.sources.values() if source.listing]
        aliases = () if snapshot.find(name) else snapshot.shown_as
        hidden = [row for listing in listings for alias in aliases if (row := listing.find(alias))]
        return resolve(snapshot, name, self.ledger().launches, suggest, hidden)

    def recall(self, name: str, seconds: float) -> bool:
        """Has the providers that can do so list an ended job of this name. Returns whether any had one."""
        found: list[Source] = []

        def ask(source: Source) -> None:
            provider = source.able_to(Recalls, "recall jobs")
            key = name.removeprefix(f"{source.name}/").removeprefix("job/")
            if source.call(lambda step: provider.recall(key, step), self.running, seconds):
                found.append(source)
                source.list_now(self.running, seconds)

        _attempt_all([ask], [it for it in self.sources.values() if it.can(Recalls) and not it.error])
        return bool(found)

    def known_to_be_gone(self, name: str) -> bool:
        """Whether a name that is not listed is that of something which the journal knows to have ended."""
        return known_to_be_gone(name, self._store.journal, self.sources.values(), self.clock())

    def read_load(self, seconds: float, only: Sequence[str]) -> None:
        sources = [self.sources[name] for name in only if self.sources[name].can(ReadsLoad)]
        with self.running.within(seconds) as deadline:
            _attempt_all([lambda source: self._load.probe(source, deadline)], sources)

    def account_of(self, provider: str) -> str:
        listing = self.sources[provider].listing
        return listing.scope.account if listing else ""

    def forget_departed_nodes(self) -> None:
        self._load.forget_all_but(self.latest.nodes)

    def _rows_alone(self) -> Snapshot:
        with self._merging:
            return self._merge()[0]

    def _merge(self) -> tuple[Snapshot, Ledger, dict[str, Listing]]:
        """A snapshot without its problems, and what it was made from."""
        now, sources = self.clock(), list(self.sources.values())
        # States first: a row that is newer than its state is harmless, the reverse is not.
        states = [source.state() for source in sources]
        listings = {source.name: source.listing for source in sources}
        duplicates, ledger = self._duplicates.find(), self.ledger()
        nodes, jobs = self._merger.merge(listings, duplicates, ledger, now)
        states = [replace(it, same_as=duplicates.same_as.get(it.name)) for it in states]
        self._sample_borrowed_load(nodes, duplicates)
        listed = {name: duplicates.without.get(name, it) for name, it in listings.items() if it}
        logins_at = tuple((name, it.inventory.login) for name, it in listed.items() if it.inventory.login)
        rows = Snapshot(
            taken_at=now,
            providers=states,
            nodes=nodes,
            jobs=jobs,
            volumes=[volume for listing in listed.values() for volume in listing.inventory.volumes],
            reservations=[it for listing in listed.values() for it in listing.inventory.reservations],
            offers=all_offers(sources, states, nodes, bundled=self._shows_bundled_prices),
            idle_below=self._idle_below,
            history=self._store.load_history.cards,
            load_turns=self._load.turns,
            shown_as=duplicates.shown_as,
            user=User(self._logins, _own_launches(ledger), logins_at),
            watcher=_watcher(ledger, now),
            has_team=ledger.has_team,
            store_error=self._store.shared_error if ledger.has_team else None,
        )
        for error in self._prices.errors:
            self._warn(error)
        return rows, ledger, listed

    def _unquoted_for_waits(self, snapshot: Snapshot) -> list[Source]:
        """The sellers that have yet to price a size that some job waits for."""
        sellers = [source for source in self.sources.values() if source.offers]
        sizes = self._analyst.sizes_waited_for(snapshot) if sellers else ()
        for source in sellers:
            source.sizes_waited_for = sizes
        return [source for source in sellers if source.sizes_unquoted()]

    def _sample_borrowed_load(self, nodes: Rows[Node], duplicates: Duplicates) -> None:
        """The history is by the id that is shown."""
        current = [
            node
            for shown, others in duplicates.joined.items()
            if (node := nodes.get(shown))
            and not self._load.readings(shown)
            and not any(self.sources[other.provider].error for other in others)
        ]
        if current:
            self._load.sample_cards(Rows(current), borrowed=True)

    def _heard_from(self, source: Source) -> None:
        if source.listing and not source.error:
            self._load.sample_cards(source.listing.nodes)
            try:
                scopes = {name: other.scope for name, other in self.sources.items()}
                reconcile(self._store.journal, source.listing, scopes, limited=self.limited)
            except StateError as error:
                self._warn(str(error))
        self._on_change()

    def _keep_explaining(self, provider: str) -> None:
        """On a thread of the provider's own, since a job's constraints are its plugin's code."""
        merged = self._merged[provider]
        with self.running.on_cancel(merged.set):
            while not self.running.cancelled and merged.wait():
                merged.clear()
                for source in self._unquoted_for_waits(self.latest):
                    self._pollers[source.name].hurry_prices()
                if self._analyst.explain_waits(self.latest, provider, sparingly=True):
                    self._on_change()

    def _listen_for_silence(self) -> None:
        while self.running.wait(SILENCE_TICK_SECONDS):
            for poller in self._pollers.values():
                poller.notice_silence()
            self.hidden_jobs.include_if_needed(self._duplicates.find())


def _own_launches(ledger: Ledger) -> frozenset[str]:
    elsewhere = (key for key, it in ledger.team.launches.items() if it.actor == ledger.user)
    return frozenset((*(it.launch_id for it in ledger.launches), *elsewhere))


def _watcher(ledger: Ledger, now: datetime) -> Watcher | None:
    if (role := ledger.team.watcher) is None:
        return None
    alive = not role.resigned and now - role.at < WATCHER_LASTS
    return Watcher(actor=role.actor, host=role.process.host, last_seen=role.at, alive=alive)


def _attempt_all(steps: Sequence[Callable[[Source], object]], sources: Sequence[Source]) -> None:
    def attempt(work: Callable[[], object]) -> None:
        with suppress(FleetError):  # The source keeps the error.
            work()

    in_parallel(attempt, [partial(step, source) for source in sources for step in steps])
