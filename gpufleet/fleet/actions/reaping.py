"""Tearing down what has outlived its lease, and sending unconfirmed teardowns again."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, explain
from gpufleet.fleet.actions.authority import Authority
from gpufleet.fleet.actions.confirmation import Outcome
from gpufleet.fleet.actions.due import Due, DueOrders, not_enforced
from gpufleet.fleet.actions.idling import Idler
from gpufleet.fleet.actions.log_keeper import DEADLINE_IS_NEAR
from gpufleet.fleet.actions.logs import Logs
from gpufleet.fleet.actions.operation import Operation
from gpufleet.fleet.actions.outputs import Outputs
from gpufleet.fleet.actions.row_actions import RowActions
from gpufleet.fleet.actions.teardown import CLAIM_LASTS, LEASE_CHANGED
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Lease, Process, Teardown
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.fleet.team.sharing import Sharing
from gpufleet.sdk.actions import TEARDOWN, Progress
from gpufleet.threads import in_parallel

REAP_HEARTBEAT = timedelta(minutes=16)  # how long leases count as enforced after a run from cron
SAVE_LOG_SECONDS = 600
SAVE_LOG_AT_EXPIRY_SECONDS = 60
SAVE_LOG_SECONDS_PER_MACHINE = 3  # more, for all whose leases end together
MOST_LOGS_AT_ONCE = 8
LOGS_PER_LISTING = 32
IDLE_LOOK_SECONDS = 30


class Reaping(NamedTuple):
    """A teardown under way."""

    operation: Operation
    why: str

    def outcome(self) -> Outcome:
        outcome = self.operation.outcome.result()
        state = outcome.state
        if state == "refused":
            state = "kept" if self.operation.obstacle == LEASE_CHANGED else "failed"
        return Outcome(outcome.name, state, f"{self.why}. {outcome.message}")


class Reaper:
    def __init__(
        self,
        collector: Collector,
        journal: Journal,
        actions: RowActions,
        logs: Logs,
        outputs: Outputs,
        notifier: Notifier,
        sharing: Sharing,
        idler: Idler,
    ) -> None:
        self._sharing, self.idler = sharing, idler
        self.authority = Authority(collector, journal)
        self.due = DueOrders(collector, journal, self.authority, outputs)
        self._collector, self._journal, self._actions = collector, journal, actions
        self._logs, self._outputs, self._notifier = logs, outputs, notifier

    def reap(
        self,
        deadline: Deadline,
        *,
        dry_run: bool = False,
        recurs: bool = True,
        progress: Progress = lambda step, fraction=None: None,
    ) -> list[Outcome]:
        """Tear down what is due. Under --read-only, as on a dry run, only say what is.

        A run that `recurs` lets other copies count on the next one.
        """
        self._sharing.sync(patient=True)
        dry_run, ledger = dry_run or self._actions.read_only, self._journal.read_ledger()
        self._collector.learn_scopes()
        store_error = self._sharing.has_team and self._sharing.error
        if recurs and not dry_run and not store_error:
            self.heartbeat("reap", REAP_HEARTBEAT)
        results: list[Outcome | Reaping] = []
        taken: dict[tuple[str, str], Source] = {}  # Two providers may list one machine.
        failures: dict[Source, str] = {}

        def on_provider(source: Source) -> None:
            try:
                listing = source.list_in_turn(deadline)
            except FleetError as error:
                failures[source] = explain(error)
                return
            if any(not it.is_shared for it in self._journal.ledger.leases.values()) and not dry_run:
                self._sharing.sync(patient=not store_error, carries=True)
            # The listing may have given a lost launch its lease. One that is gone since is still reported.
            due = self.due.find(source, listing, self._journal.ledger, ledger)
            due = [
                it
                for it in due
                if taken.setdefault((listing.scope.namespace, it.order.path), source) is source
            ]
            for one in [it for it in due if self._collector.aliases.read_only_provider_of(it.target)]:
                due.remove(one)
                results.append(Outcome(one.order.name, "kept", f"{one.why}, but its provider is read_only."))
            if dry_run:
                results.extend(
                    Outcome(it.order.name, "due", f"{it.why}; it would be torn down.") for it in due
                )
            else:
                self.start(due, deadline, results.append)

        sources = self.due.sources_to_list(ledger)
        if any(not source.read_only for source in sources):  # A read-only provider covers what it lists too.
            self._collector.list_all(
                deadline, [it for it in self._collector.sources.values() if it.read_only]
            )
        in_parallel(on_provider, sources)
        if not dry_run:
            self._keep_logs_near_deadline(ledger, sources, deadline)
        under_way = [it.operation for it in results if isinstance(it, Reaping)]
        self._actions.operations.outcomes(under_way, progress)
        outcomes = [it.outcome() if isinstance(it, Reaping) else it for it in results]
        outcomes += self.due.out_of_reach(ledger, failures) + self._end_idle(deadline, dry_run=dry_run)
        if store_error and not any(it.went_wrong for it in outcomes):
            outcomes.append(
                Outcome("store", "failed", "The team's leases cannot be enforced without its store.")
            )
        return outcomes

    def _end_idle(self, deadline: Deadline, *, dry_run: bool) -> list[Outcome]:
        if not self.idler.has_orders():
            return []
        self._collector.collect(IDLE_LOOK_SECONDS, load=True)
        return self.idler.would_do() if dry_run else self.idler.act(deadline)

    def _keep_logs_near_deadline(self, ledger: Ledger, listed: Sequence[Source], deadline: Deadline) -> None:
        """Their providers enforce these leases, so one that cannot be read is no failure of this run."""
        soon = self._collector.clock() + DEADLINE_IS_NEAR
        names = {launch.provider for launch in ledger.launches if (launch.deadline_at or soon) < soon}
        sources = self._collector.sources.values()
        self._collector.list_all(deadline, [it for it in sources if it.name in names and it not in listed])
        self._actions.log_keeper.keep_near_deadline(deadline)

    def saves_logs_of(self, due: Due) -> bool:
        return bool(due.logs or self._actions.log_keeper.job_to_keep(due.target))

    def heartbeat(self, enforcer: str, lasting: timedelta) -> None:
        """Only for the accounts that can be reached: cron may lack the key that a lease was set with."""
        self._collector.learn_scopes()
        sources = self._collector.sources.values()
        accounts = {it.name: it.scope.account for it in sources if it.scope and not it.read_only}
        now = self._collector.clock()
        with suppress(StateError):  # Leases that can still be read are still enforced.
            self._journal.record_heartbeat(enforcer, accounts, now + lasting, now)
        self._sharing.announce(self._shared_name(enforcer), self.authority.presence(now + lasting))

    def withdraw(self, enforcer: str) -> None:
        self._journal.clear_heartbeats(enforcer)
        self._sharing.withdraw(self._shared_name(enforcer), everyone=self.authority.is_watcher)

    def _shared_name(self, enforcer: str) -> str:
        return f"{self._sharing.user} {socket.gethostname()} {enforcer}"

    def start(
        self, due: Sequence[Due], deadline: Deadline, report: Callable[[Outcome | Reaping], None]
    ) -> None:
        """Submits one provider's teardowns, first those with no log to save. It blocks only to save logs."""
        obstacles = {it: why for it in _leases_of(due) if (why := self._sharing.obstacle_to(it))}
        for lease, why in obstacles.items():
            report(not_enforced(lease, why))
        due = [it for it in due if it.order not in obstacles]
        claimed = self._claim(due)
        for order in (it.order for it in due if it.order not in claimed):
            report(
                Outcome(
                    order.name, "kept", f"The lease of {order.name} was changed, or another run is on it."
                )
            )
        due = sorted(
            (it for it in due if it.order in claimed), key=lambda it: -(it.target.cost_per_hour or 0)
        )
        self._submit([(it, self._why(it)) for it in due if not it.logs], deadline, report)
        for cause in ("lease", "down"):
            waiting = [it for it in due if it.logs and it.cause == cause]
            at_expiry = SAVE_LOG_AT_EXPIRY_SECONDS + SAVE_LOG_SECONDS_PER_MACHINE * (len(waiting) - 1)
            with deadline.within(at_expiry if cause == "lease" else None) as saving:
                while group := waiting[:LOGS_PER_LISTING]:
                    self._journal.extend_claims(_leases_of(waiting), self._collector.clock() + CLAIM_LASTS)
                    del waiting[:LOGS_PER_LISTING]
                    self._submit(self._after_saving_logs(group, saving, report), deadline, report)

    def _why(self, due: Due) -> str:
        order, why = due.order, due.why
        if (
            isinstance(order, Lease)
            and order.actor not in (None, self._sharing.user)
            and due.cause == "lease"
        ):
            why += f", as {order.actor} set it"
        if isinstance(order, Lease) and order.launch_id and not self.authority.launched_here(order):
            why += ", and nothing of its job is saved, since it was launched from elsewhere"
        return why

    def _submit(
        self, due: Sequence[tuple[Due, str]], deadline: Deadline, report: Callable[[Outcome | Reaping], None]
    ) -> None:
        started = []
        for (order, source, target, cause, _), why in due:
            new = self._actions.operations.new
            if isinstance(order, Teardown):
                started.append(
                    Reaping(new(source.actions[order.action], target, deadline, resumes=order, why=why), why)
                )
                continue
            try:
                spec = self._actions.spec_for(TEARDOWN.name, target)
            except FleetError as error:
                self._journal.extend_claims([order], None)
                report(not_enforced(order, explain(error)))
            else:
                started.append(Reaping(new(spec, target, deadline, cause, order, why=why), why))
        unsaved = {it.target.id for it, _ in due if not it.logs and isinstance(it.order, Lease)}
        self._actions.keep_logs(
            [it.operation for it in started if it.operation.target.id in unsaved], deadline
        )
        self._actions.operations.submit([it.operation for it in started])
        for reaping in started:
            report(reaping)

    def _after_saving_logs(
        self, group: Sequence[Due], deadline: Deadline, report: Callable[[Outcome], None]
    ) -> list[tuple[Due, str]]:
        """--down waits for the log and outputs. A lease that has ended tries for them, and goes ahead."""
        saved = in_parallel(lambda due: self._save_logs(due, deadline), group, MOST_LOGS_AT_ONCE)
        source, listing, failure = group[0].source, None, ""
        if group[0].cause == "down" and any(not it.exception() for it in saved):
            try:
                listing = source.list_in_turn(deadline)  # Saving can take minutes, and work may have begun.
            except FleetError as error:
                failure = explain(error)
        ready, kept = [], []
        for due, paths in zip(group, saved, strict=True):
            (lease,), problem = _leases_of([due]), paths.exception()
            what = "its log or outputs" if problem and self._outputs.awaited(due.target) else "its log"
            if due.cause == "lease" and problem:
                ready.append((due, f"{due.why}, and {what} could not be saved ({explain(problem)})"))
            elif problem:
                kept.append(lease)
                report(
                    not_enforced(
                        lease, f"{what} could not be saved, so the machine is kept. {explain(problem)}"
                    )
                )
            elif due.cause == "lease" or (listing and self.due.if_due(lease, source, listing)):
                ready.append((due, f"{due.why}, and its log is in {paths.result()}"))
            else:
                kept.append(lease)
                no_longer = Outcome(lease.name, "kept", f"{due.why}, but it is no longer due.")
                report(not_enforced(lease, failure) if failure else no_longer)
        self._journal.extend_claims(kept, None)
        return ready

    def _save_logs(self, due: Due, deadline: Deadline) -> Future[str]:
        seconds = SAVE_LOG_SECONDS if due.cause == "down" else SAVE_LOG_AT_EXPIRY_SECONDS
        secrets = due.order.secret_names if isinstance(due.order, Lease) else ()
        paths: Future[str] = Future()
        try:
            deadline.check("its turn")
            with deadline.within(seconds) as saving:
                try:
                    logs = [str(self._logs.save(job, secrets, deadline, seconds)) for job in due.logs]
                finally:  # Outputs are worth having without the log.
                    fetched = [str(it) for it in self._outputs.fetch(due.target, lambda *_: None, saving)]
            paths.set_result(", ".join(logs) + (f", and its outputs in {', '.join(fetched)}" * bool(fetched)))
        except FleetError as error:
            paths.set_exception(error)
        return paths

    def _claim(self, due: Sequence[Due]) -> set[Lease | Teardown]:
        """Of two reapers at once, only one gets each."""
        now, orders = self._collector.clock(), {it.order for it in due}

        def claim(ledger: Ledger) -> set[Lease | Teardown]:
            claimed: set[Lease | Teardown] = {*self._journal.claim(_leases_of(due), now, now + CLAIM_LASTS)}
            unclaimed = {teardown.id: teardown for teardown in self.due.unconfirmed(ledger)}
            for order in orders:
                if isinstance(order, Teardown) and order.id in unclaimed:
                    self._journal.put(replace(unclaimed[order.id], process=Process.current(), renewed_at=now))
                    claimed.add(order)
            return claimed

        try:
            return self._journal.atomically(claim) if due else set()
        except StateError as error:
            # A full disk must not keep a machine billing, and a teardown is safe to send twice.
            self._notifier.notify(f"The journal could not be updated. {error}")
            return orders


def _leases_of(due: Sequence[Due]) -> list[Lease]:
    return [it.order for it in due if isinstance(it.order, Lease)]
