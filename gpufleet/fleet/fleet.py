"""All providers as one fleet: it builds the parts, hands each what it needs, and starts and stops them."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from gpufleet.config import Config
from gpufleet.deadline import Deadline
from gpufleet.fleet.actions.leasing import Leases
from gpufleet.fleet.actions.log_keeper import LogKeeper
from gpufleet.fleet.actions.logs import Logs
from gpufleet.fleet.actions.operations import Operations
from gpufleet.fleet.actions.outputs import Outputs
from gpufleet.fleet.actions.row_actions import RowActions
from gpufleet.fleet.actions.waiting import Waiter
from gpufleet.fleet.clock import Clock, system_clock
from gpufleet.fleet.collect import names
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.notices import Notice, Notifier
from gpufleet.fleet.store import Store
from gpufleet.fleet.team.sharing import Sharing
from gpufleet.fleet.team.timeline import Timeline
from gpufleet.model import ProviderState, Snapshot
from gpufleet.plugins import Chosen
from gpufleet.sdk.identity import SIMULATED_USER, go_by, login_name
from gpufleet.storage import Folders
from gpufleet.tasks.policy import load_policy
from gpufleet.threads import spawn, supervise

if TYPE_CHECKING:
    from gpufleet.fleet.actions.launch import Launcher
    from gpufleet.fleet.actions.launch.trial import Trial
    from gpufleet.fleet.actions.reach import Reach, Runs
    from gpufleet.fleet.actions.reaping import Reaper
    from gpufleet.fleet.doctor import Doctor
    from gpufleet.fleet.team.alerts import Describe
    from gpufleet.fleet.team.lookback import Lookback
    from gpufleet.fleet.team.recorder import Recorder
    from gpufleet.fleet.team.watch import Select, Watch

TICK_SECONDS = 5
SAVE_NAMES_EVERY_TICKS = 12
SAVE_HISTORY_EVERY_TICKS = 60
TRADE_LOAD_EVERY_TICKS = 4
CLOSE_SECONDS = 3


class Fleet:
    """Every method, also of its parts, may be called from any thread. Those that take a Deadline block."""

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
        self.config, self.folders, self.clock = config, folders, clock
        self.read_only, self.simulated = read_only, simulated
        self.limited = limited  # the command line left some providers out
        self.looked_for = looked_for  # where discovery looks, by provider type
        self.provider_names = [one.name for one in providers]
        self.policy = load_policy(config)
        self.on_notice: Callable[[Notice], None] = lambda notice: None
        self._on_change: Callable[[], None] = lambda: None
        self._enforcer: threading.Thread | None = None
        self._notifier = notifier = Notifier(lambda notice: self.on_notice(notice))

        def changed() -> None:
            self._on_change()

        only = self.provider_names if limited else None
        go_by(config.team.user)
        self.user = user = SIMULATED_USER if simulated else login_name() or "unknown"
        if config.team.enforce or config.alerts or config.idle.rules:
            from gpufleet.fleet.actions.idling import check_filters

            check_filters(config, providers)
        self.store = store = Store(
            folders.state, clock, notifier.warn_once, changed, only, user, config.store
        )
        self._collector = collector = Collector(
            providers,
            config,
            self.policy,
            folders,
            store,
            simulated=simulated,
            limited=limited,
            clock=clock,
            warn=notifier.warn_once,
            on_change=changed,
        )
        self._timeline = timeline = Timeline(collector, store)
        self._sharing = sharing = Sharing(
            collector, store, timeline, read_only=read_only, has_idle_rules=bool(config.idle.rules)
        )
        collector.after_listing, self.snooze = self._after_listing, sharing.snooze
        self._changed = changed
        self.logs = Logs(collector, store)
        self.log_keeper = keeper = LogKeeper(collector, store, self.logs, notifier.warn_once)
        operations = Operations(collector, store.journal, sharing, timeline, notifier)
        self.actions = RowActions(collector, operations, sharing, keeper, read_only=read_only)
        self.waiter = Waiter(collector, store, keeper, notifier)
        self.leases = Leases(collector, store.journal, self.actions, self.policy, sharing, timeline)
        self.outputs = Outputs(collector, store.journal, lambda: self.reach)
        # The collector's reading side.
        self.running = collector.running  # cancelled by `close`
        self.collect, self.snapshot, self.resolve = collector.collect, collector.snapshot, collector.resolve
        self.list_in_turn, self.known_to_be_gone = collector.list_in_turn, collector.known_to_be_gone
        self.is_pattern, self.matching = names.is_pattern, names.matching
        self.refresh, self.focus, self.recall = collector.refresh, collector.focus, collector.recall
        self.omit_hidden_jobs = collector.hidden_jobs.omit
        self.list_hidden_jobs = collector.hidden_jobs.include

    # What the first frame does not need is built on first use.
    @cached_property
    def reaper(self) -> "Reaper":
        from gpufleet.fleet.actions.idling import Idler
        from gpufleet.fleet.actions.reaping import Reaper

        collector, store, sharing = self._collector, self.store, self._sharing
        idler = Idler(collector, store, self.config, self.actions, self.outputs, sharing, self._timeline)
        return Reaper(
            collector, store.journal, self.actions, self.logs, self.outputs, self._notifier, sharing, idler
        )

    @cached_property
    def doctor(self) -> "Doctor":
        from gpufleet.fleet.doctor import Doctor

        return Doctor(self._collector, self.store, self.config, self.policy)

    @cached_property
    def launcher(self) -> "Launcher":
        from gpufleet.fleet.actions.launch import Launcher
        from gpufleet.fleet.actions.launch.announcing import Announcer

        journal = self.store.journal
        return Launcher(
            self._collector,
            journal,
            self.actions,
            self.leases,
            self.policy,
            self._notifier,
            self.store.workdirs,
            self.config.buckets,
            Announcer(self._collector, self._sharing, self._timeline, self._notifier),
        )

    @cached_property
    def recorder(self) -> "Recorder":
        from gpufleet.fleet.team.recorder import Recorder

        return Recorder(self._collector, self.store, self._notifier.warn_once)

    @cached_property
    def past(self) -> "Lookback":
        from gpufleet.fleet.team.lookback import Lookback

        idle_below = self.config.idle.load_percent
        return Lookback(
            self._collector,
            self.store,
            self._timeline,
            self.recorder,
            idle_below,
            self._changed,
            self._notifier.warn_once,
        )

    def look_back(self, part: str, group_by: str, period: timedelta | None) -> None:
        """Has `with_past` give that part of the past, or none. It returns at once."""
        if part or "past" in vars(self):
            self.past.focus(part, group_by, period)

    def with_past(self, snapshot: Snapshot) -> Snapshot:
        return self.past.added_to(snapshot) if "past" in vars(self) else snapshot

    def watcher(self, select: "Select", describe: "Describe") -> "Watch":
        """From now on, this fleet enforces everyone's orders. Pass its `is_acting` to `start`."""
        from gpufleet.fleet.team.watch import Watch

        self.reaper.authority.extend_to_everyone(self.config.team.enforce)
        self.reaper.idler.for_everyone = True
        return Watch(self._collector, self.store, self.config, self._notifier, select, describe)

    @cached_property
    def trial(self) -> "Trial":
        from gpufleet.fleet.actions.launch.trial import Trial

        return Trial(self._collector, self.launcher, self.actions, self.logs)

    @cached_property
    def reach(self) -> "Reach":
        from gpufleet.fleet.actions.reach import Reach

        return Reach(self._collector, self.actions)

    @cached_property
    def runs(self) -> "Runs":
        from gpufleet.fleet.actions.reach import Runs

        return Runs(self._collector, self.reach, self.store.workdirs, self._notifier)

    def provider_states(self) -> list[ProviderState]:
        """Unlike `snapshot`, it reads no file."""
        return [source.state() for source in self._collector.sources.values()]

    def providers_to_list(self, named: Collection[str], *, destroys: bool) -> list[str]:
        """Beside the `named`, those that may cover a row with `read_only`, or run jobs on a machine."""
        sources = self._collector.sources.values()
        return [
            it.name
            for it in sources
            if it.name not in named and (it.read_only or (destroys and it.schedules))
        ]

    def start(self, on_change: Callable[[], None], is_active: Callable[[], bool] = lambda: True) -> None:
        """Keep everything current until `close`. `on_change` comes from any thread.

        While it `is_active`, it also records, and enforces leases and idle rules.
        """
        self._on_change = on_change
        self._collector.start()
        reaper = self.reaper  # Here, so that two threads cannot each build one.
        supervise(self._keep_state_current, "its state files", self.running, self._notifier.warn_once)
        supervise(
            partial(self._keep_recording, is_active), "recording", self.running, self._notifier.warn_once
        )
        self.log_keeper.watch()
        if not self.read_only:
            from gpufleet.fleet.actions.enforcing import Enforcer

            enforcer = Enforcer(self._collector, self.store.journal, reaper, self._notifier)
            self._enforcer = supervise(
                partial(enforcer.run, is_active), "leases", self.running, self._notifier.warn_once
            )

    def close(self) -> None:
        if self.running.cancelled:
            return
        self._on_change = lambda: None
        self.running.cancel()
        closing = [spawn(source.close, f"{name} close") for name, source in self._collector.sources.items()]
        timeout = Deadline(CLOSE_SECONDS)
        self._sharing.sync_if_behind()
        self.store.load_history.save(self.clock())
        self._store_names()
        self._timeline.finish(2 * CLOSE_SECONDS)
        for thread in closing:
            thread.join(timeout.remaining(CLOSE_SECONDS))
        if self._enforcer:
            self._enforcer.join(0.5)  # It clears its heartbeat.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _after_listing(self, with_load: bool) -> None:
        self._sharing.sync()
        if with_load:
            self._sharing.trade_load()

    def _keep_recording(self, is_active: Callable[[], bool]) -> None:
        if self.running.wait(TICK_SECONDS / 2):  # The first rows go first.
            self.recorder.keep_recording(is_active, is_watcher=self.reaper.authority.is_watcher)

    def _store_names(self) -> None:
        sources = self._collector.sources.values()
        if any(source.listing for source in sources):
            from gpufleet.fleet.completion_names import store_names

            launches = self._collector.ledger().launches
            store_names(self.folders.cache, sources, launches, self.actions.offered, limited=self.limited)

    def _keep_state_current(self) -> None:
        ticks, trade_at = 0, 0
        self._sharing.sync()
        while self.running.wait(TICK_SECONDS):
            ticks += 1
            self._sharing.sync(carries=True)
            if ticks >= trade_at or ticks % SAVE_HISTORY_EVERY_TICKS == 0:
                self._sharing.trade_load(patient=True)
                # A large fleet's history is megabytes.
                trade_at = ticks + max(TRADE_LOAD_EVERY_TICKS, len(self.store.load_history.cards) // 100)
            if ticks % SAVE_NAMES_EVERY_TICKS == 0:
                self._store_names()
            if ticks % SAVE_HISTORY_EVERY_TICKS == 0:
                self.store.load_history.save(self.clock())
                self._collector.forget_departed_nodes()
