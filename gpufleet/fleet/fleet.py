"""All providers as one fleet: what the dashboard, `--once` and the subcommands read."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Literal, Self

from gpufleet.catalogs.list_prices import ListPrices
from gpufleet.config import Config
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, UsageError
from gpufleet.fleet.clock import Clock, system_clock
from gpufleet.fleet.collect.load import LoadMonitor
from gpufleet.fleet.collect.merging import RowMerger
from gpufleet.fleet.collect.offers import all_offers
from gpufleet.fleet.collect.polling import Poller
from gpufleet.fleet.collect.reconciling import reconcile
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.name_cache import store_names
from gpufleet.fleet.problems import Analyst
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.load_history import LoadHistory
from gpufleet.model import Details, Job, Node, Problem, Replica, Snapshot, Target
from gpufleet.plugins import Chosen
from gpufleet.sdk.protocols import Describes, OpensShell, ReadsLoad, Sells
from gpufleet.storage import Folders
from gpufleet.tasks.policy import Policy, load_policy
from gpufleet.text import plain
from gpufleet.threads import in_parallel, spawn

TICK_SECONDS = 5
SILENCE_TICK_SECONDS = 1
SAVE_NAMES_EVERY_TICKS = 12
SAVE_HISTORY_EVERY_TICKS = 60
ONCE_LOAD_SECONDS = 10
CLOSE_SECONDS = 3
READ_ONLY_ACTIONS = frozenset({"logs"})


@dataclass(frozen=True)
class Notice:
    """Something that happened without being asked for, and that the user should hear of."""

    message: str
    severity: Literal["information", "warning", "error"] = "warning"


class Fleet:
    """Every method may be called from any thread; those that take a Deadline block."""

    def __init__(
        self,
        providers: Sequence[Chosen],
        config: Config,
        folders: Folders,
        *,
        read_only: bool = False,
        simulated: bool = False,
        limited: bool = False,
        looked_for: Callable[[], Mapping[str, str]] = dict,
        clock: Clock = system_clock,
    ) -> None:
        self.config = config
        self.folders = folders
        self.read_only = read_only
        self.simulated = simulated
        self.limited = limited  # the command line left some providers out
        self.clock = clock
        self.policy: Policy = load_policy(config)
        self.running = Deadline()  # cancelled by `close`
        self.on_notice: Callable[[Notice], None] = lambda notice: None
        self.journal = Journal(folders.state, self._warn_once, self._changed)
        self.sources = {
            one.name: Source(one, folders.below("providers").below(one.name), clock, self._heard_from)
            for one in providers
        }
        self._looked_for = looked_for
        self._on_change: Callable[[], None] = lambda: None
        self._warned: set[str] = set()
        self._focus: Sequence[str] = ()
        self._history = LoadHistory(folders.state, self._warn_once)
        self._load = LoadMonitor(self._history, clock, self._changed)
        self._prices = ListPrices(config.price_files, search_skypilot=not simulated)
        self._merger = RowMerger(self._prices, self._load)
        self._analyst = Analyst(config, self.policy)
        self._merging = threading.Lock()
        self._enforcer: threading.Thread | None = None
        self.pollers = {
            name: Poller(source, self._load, clock, self.running) for name, source in self.sources.items()
        }

    @cached_property
    def looked_for(self) -> Mapping[str, str]:
        """Where discovery looks, by provider type."""
        return self._looked_for()

    def collect(
        self, seconds: float, *, offers: bool = False, load: bool = False, only: Sequence[str] | None = None
    ) -> Snapshot:
        """Ask every provider once. Those that fail, or outlast `seconds`, are marked in the result."""

        def rows(source: Source) -> None:
            source.list_now(deadline, seconds)
            if load and source.can(ReadsLoad):
                with deadline.within(ONCE_LOAD_SECONDS) as probing:
                    self._load.probe(source, probing)

        def prices(source: Source) -> None:
            if source.call(lambda _: isinstance(source.provider, Sells), deadline):
                source.quote(deadline)

        def attempt(work: tuple[Callable[[Source], None], Source]) -> None:
            with suppress(FleetError):  # The source keeps the error.
                work[0](work[1])

        steps = (rows, prices) if offers else (rows,)
        with self.running.within(seconds) as deadline:
            in_parallel(
                attempt, [(step, self.sources[name]) for name in only or self.sources for step in steps]
            )
        return self.snapshot()

    def start(self, on_change: Callable[[], None]) -> None:
        """Keep everything current until `close`, and enforce leases. `on_change` comes from any thread."""
        from gpufleet.fleet.actions.enforcing import enforce_leases  # Actions are built on the fleet.

        self._on_change = on_change
        for poller in self.pollers.values():
            poller.keep_all_current(lambda: self._focus)
        spawn(self._keep_house, "housekeeping")
        spawn(self._listen_for_silence, "silence")
        self._enforcer = spawn(lambda: enforce_leases(self), "leases")

    def refresh(self) -> None:
        for poller in self.pollers.values():
            poller.hurry()

    def focus(self, node_ids: Sequence[str]) -> None:
        """The nodes on screen, whose load is read first and most often."""
        self._focus = tuple(node_ids)

    def snapshot(self) -> Snapshot:
        with self._merging:
            now, ledger, sources = self.clock(), self.journal.ledger, list(self.sources.values())
            # States first: a row that is newer than its state is harmless, the reverse is not.
            states = [source.state() for source in sources]
            nodes, jobs = self._merger.merge(sources, ledger, now)
            listings = {source.name: source.listing for source in sources if source.listing}
            rows = Snapshot(
                taken_at=now,
                providers=states,
                nodes=nodes,
                jobs=jobs,
                volumes=[volume for listing in listings.values() for volume in listing.inventory.volumes],
                offers=all_offers(sources, states, nodes, bundled=not (self.simulated or self.limited)),
                idle_below=self.config.idle.load_percent,
                history=self._history.cards,
            )
            for error in self._prices.errors:
                self._warn_once(error)
            accounts = {name: listing.account for name, listing in listings.items()}
            return self._analyst.analyse(rows, ledger, accounts)

    def actions(self, target: Target) -> frozenset[str]:
        """What can be done to a row now: its own actions, `lease`, and a machine's `logs`."""
        actions = self._all_actions(target)
        return frozenset(actions & READ_ONLY_ACTIONS if self.read_only else actions)

    def jobs_on(self, node: Node) -> list[Job]:
        listing = self.sources[node.provider].listing
        return [job for job in listing.inventory.jobs if node.id in job.nodes] if listing else []

    def describe(self, target: Target, deadline: Deadline) -> Details:
        source = self.sources[target.provider]
        if not source.can(Describes):
            return Details()
        return source.call(
            lambda step: source.able_to(Describes, "describe").describe(target, step), deadline
        )

    def shell(self, target: Target, replica: Replica | None = None) -> int:
        """Takes over the terminal until the shell ends."""
        self.require_writable("open a shell")
        if "shell" not in target.actions:
            raise FleetError(f"{target.name} offers no shell now: it is {target.status}")
        source = self.sources[target.provider]
        with source.wrap_errors():
            return source.able_to(OpensShell, "open a shell").shell(target, replica)

    def snooze(self, problem: Problem, seconds: float) -> None:
        """Zero seconds wakes it."""
        now = self.clock()
        self.journal.snooze(problem.key, now + timedelta(seconds=seconds), now)

    def require_writable(self, what: str) -> None:
        if self.read_only:
            raise UsageError(f"Cannot {what} under --read-only", "Run gpufleet without it.")

    def notify(self, notice: Notice) -> None:
        self.on_notice(Notice(plain(notice.message), notice.severity))

    def close(self) -> None:
        if self.running.cancelled:
            return
        self._on_change = lambda: None
        self.running.cancel()
        closing = [spawn(source.close, f"{name} close") for name, source in self.sources.items()]
        timeout = Deadline(CLOSE_SECONDS)
        self._history.save(self.clock())
        self._store_names()
        for thread in closing:
            thread.join(timeout.remaining(CLOSE_SECONDS))
        if self._enforcer:
            self._enforcer.join(0.5)  # It withdraws its promise to enforce leases.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _all_actions(self, target: Target) -> set[str]:
        actions: set[str] = set(target.actions)
        if "terminate" in actions:
            actions.add("lease")
        if isinstance(target, Node):
            if not target.rented:
                actions -= {"terminate", "lease"}
            elif any("logs" in job.actions for job in self.jobs_on(target)):
                actions.add("logs")
        elif target.enforces_own_lease and target.finished:
            actions.discard("lease")
        return actions

    def _store_names(self) -> None:
        sources = self.sources.values()
        if any(source.listing for source in sources):
            launches = self.journal.ledger.launches
            store_names(self.folders.cache, sources, launches, self._all_actions, limited=self.limited)

    def _heard_from(self, source: Source) -> None:
        if source.listing and not source.error:
            self._load.sample_cards(source.listing.inventory.nodes)
            try:
                reconcile(self.journal, source.name, source.listing)
            except StateError as error:
                self._warn_once(str(error))
        self._changed()

    def _changed(self) -> None:
        self._on_change()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.notify(Notice(message))

    def _keep_house(self) -> None:
        ticks = 0
        while self.running.wait(TICK_SECONDS):
            ticks += 1
            self.journal.reload()
            if ticks % SAVE_NAMES_EVERY_TICKS == 0:
                self._store_names()
            if ticks % SAVE_HISTORY_EVERY_TICKS == 0:
                self._history.save(self.clock())
                self._load.forget_all_but(self.snapshot().nodes_by_id)

    def _listen_for_silence(self) -> None:
        """Apart from the housekeeping, which a hung disk can stop."""
        while self.running.wait(SILENCE_TICK_SECONDS):
            for poller in self.pollers.values():
                poller.notice_silence()
