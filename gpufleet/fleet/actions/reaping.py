"""Tearing down what has outlived its lease, from cron or from an open dashboard."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, explain
from gpufleet.fleet.actions.confirmation import Outcome
from gpufleet.fleet.actions.logs import Logs
from gpufleet.fleet.actions.row_actions import RowActions
from gpufleet.fleet.actions.teardown import CONFIRM_SECONDS
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.reconciling import doubt_about_absence, target_of
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Lease, TeardownCause
from gpufleet.fleet.store.journal import Journal
from gpufleet.model import Job
from gpufleet.sdk.actions import TEARDOWN
from gpufleet.threads import in_parallel, spawn
from gpufleet.units import brief_duration

REAP_HEARTBEAT = timedelta(minutes=16)  # how long leases count as enforced after a run from cron
DASHBOARD_HEARTBEAT = timedelta(minutes=2)  # likewise, after a dashboard's
WARN_BEFORE = timedelta(minutes=10)
CHECK_EVERY_SECONDS = 1
RETRY_AFTER = timedelta(minutes=1)
ACCOUNT_SECONDS = 10
LISTING_SECONDS = 30
SAVE_LOG_SECONDS = 600
SAVE_LOG_AT_EXPIRY_SECONDS = 60
CLAIM_LASTS = timedelta(seconds=SAVE_LOG_SECONDS + CONFIRM_SECONDS + 60)  # unless its process ends first


class Reaper:
    def __init__(
        self, collector: Collector, journal: Journal, actions: RowActions, logs: Logs, notifier: Notifier
    ) -> None:
        self._collector, self._journal, self._actions = collector, journal, actions
        self._logs, self._notifier = logs, notifier
        # By a lease's target, and when it was set.
        self._tried_at: dict[tuple[str, datetime], datetime] = {}
        self._warned: set[tuple[str, datetime]] = set()

    def reap(self, deadline: Deadline, *, dry_run: bool = False, recurs: bool = True) -> list[Outcome]:
        """Tear down what is due. Under --read-only, as on a dry run, only say what is.

        A run that `recurs` lets other copies count on the next one.
        """
        self._look_for_lost_launches()
        dry_run, now = dry_run or self._actions.read_only, self._collector.clock()
        leases = [lease for lease in self._journal.entries(Lease) if lease.expired(now) or lease.down]
        if self._collector.limited:
            leases = [lease for lease in leases if lease.provider in self._collector.sources]
        if recurs and not dry_run:
            self.heartbeat("reap", REAP_HEARTBEAT)
        return self._reap_all(leases, deadline, dry_run=dry_run)

    def enforce(self) -> None:
        """For as long as a dashboard is open."""
        name, running = f"dashboard {socket.gethostname()} {os.getpid()}", self._collector.running
        beat_at: datetime | None = None
        while not running.cancelled:
            now = self._collector.clock()
            if beat_at is None or abs(now - beat_at) > DASHBOARD_HEARTBEAT / 2:
                beat_at = now
                self.heartbeat(name, DASHBOARD_HEARTBEAT)
            for lease in self._journal.ledger.leases.values():
                self._warn_or_reap(lease, now)
            running.wait(CHECK_EVERY_SECONDS)
        self._journal.clear_heartbeats(name)

    def heartbeat(self, enforcer: str, lasting: timedelta) -> None:
        """Only for the accounts that can be reached: cron may lack the key that a lease was set with."""
        accounts: dict[str, str] = {}

        def learn_account(source: Source) -> None:
            if source.listing:
                accounts[source.name] = source.listing.account
                return
            with suppress(FleetError), self._collector.running.within(ACCOUNT_SECONDS) as deadline:
                accounts[source.name] = source.call(lambda _: source.provider.account(), deadline)

        in_parallel(learn_account, self._collector.sources.values())
        now = self._collector.clock()
        with suppress(StateError):  # Leases that can still be read are still enforced.
            self._journal.record_heartbeat(enforcer, accounts, now + lasting, now)

    def _warn_or_reap(self, lease: Lease, now: datetime) -> None:
        source, order = self._collector.sources.get(lease.provider), (lease.id, lease.at)

        def warn(message: str) -> None:
            if order not in self._warned:
                self._warned.add(order)
                self._notifier.notify(message)

        if source is None and not self._collector.limited:
            warn(f"{lease.name} has a lease on {lease.provider}, which this dashboard does not use.")
        if not (source and (listing := source.listing) and target_of(lease, listing)):
            return
        if self._why_due(lease, listing):
            if order not in self._tried_at or abs(now - self._tried_at[order]) > RETRY_AFTER:
                self._tried_at[order] = now
                spawn(lambda: self._reap_and_notify(lease), "reap")
        elif lease.expires_at and now < lease.expires_at < now + WARN_BEFORE:
            left = brief_duration((lease.expires_at - now).total_seconds())
            warn(f"The lease of {lease.name} ends in {left}, and it will be torn down.")

    def _reap_and_notify(self, lease: Lease) -> None:
        try:
            outcomes = self._reap_all([lease], self._collector.running)
        except Exception as error:  # It is tried again, and the user must know meanwhile.
            outcomes = [_failed(lease, explain(error))]
        for outcome in outcomes:
            if outcome.state != "kept":
                self._notifier.notify(outcome.message, "error" if outcome.went_wrong else "information")

    def _reap_all(
        self, leases: Sequence[Lease], deadline: Deadline, *, dry_run: bool = False
    ) -> list[Outcome]:
        def on_provider(name: str) -> list[Outcome | None]:
            here = [lease for lease in leases if lease.provider == name]
            if name not in self._collector.sources:
                return [_out_of_reach(lease, f"there is no provider named {name} now") for lease in here]
            try:
                listing = self._collector.sources[name].list_now(deadline)
            except FleetError as error:
                return [_failed(lease, explain(error)) for lease in here]
            return in_parallel(lambda lease: self._reap_one(lease, listing, deadline, dry_run), here)

        results = in_parallel(on_provider, sorted({lease.provider for lease in leases}))
        return [reaped for result in results for reaped in result if reaped]

    def _why_due(self, lease: Lease, listing: Listing) -> TeardownCause | None:
        target = target_of(lease, listing)
        if target is None or target.status == "terminating":
            return None
        if lease.expired(self._collector.clock()):
            return "lease"
        launched = _launched_jobs(lease, listing)
        succeeded = bool(launched) and all(job.status == "succeeded" for job in launched)
        in_use = lease.id in listing.inventory.jobs_unread_on or any(
            not job.finished for job in listing.jobs_on(lease.id)
        )
        return "down" if succeeded and not in_use else None

    def _look_for_lost_launches(self) -> None:
        """A launch that was cut off gets its lease only when a listing shows it, and nothing else may run."""
        ledger = self._journal.ledger
        lost = (launch for launch in (*ledger.launches, *ledger.awaited) if launch.unseen)
        names = {launch.provider for launch in lost if launch.lease_seconds or launch.down}
        if here := [name for name in self._collector.sources if name in names]:
            self._collector.collect(LISTING_SECONDS, only=here)

    def _reap_one(self, lease: Lease, listing: Listing, deadline: Deadline, dry_run: bool) -> Outcome | None:
        if target_of(lease, listing) is None:
            doubt = doubt_about_absence(lease, listing)
            return _out_of_reach(lease, doubt) if doubt else None
        if (cause := self._why_due(lease, listing)) is None:
            return None
        why = f"The lease of {lease.name} has ended"
        if cause == "down":
            why = f"The job on {lease.name} has succeeded"
        if dry_run:
            return Outcome(lease.name, "due", f"{why}; it would be torn down.")
        if not self._claim(lease):
            return Outcome(
                lease.name, "kept", f"The lease of {lease.name} was changed, or another run is on it."
            )
        try:
            return self._carry_out(lease, listing, cause, why, deadline)
        except FleetError as error:
            return _failed(lease, explain(error))
        finally:
            with suppress(StateError):
                self._journal.amend(Lease, lease.id, claimed_by=None, claimed_until=None)

    def _claim(self, lease: Lease) -> bool:
        now = self._collector.clock()
        try:
            return self._journal.claim(lease, now, now + CLAIM_LASTS)
        except StateError as error:
            # A full disk must not keep a machine billing, and a teardown is safe to send twice.
            self._notifier.notify(f"The journal could not be updated. {error}")
            return True

    def _carry_out(
        self, lease: Lease, listing: Listing, cause: TeardownCause, why: str, deadline: Deadline
    ) -> Outcome:
        if jobs := _launched_jobs(lease, listing):
            why += self._keep_logs(lease, jobs, cause, deadline)
            listing = self._collector.sources[lease.provider].list_now(deadline)  # Saving can take minutes.
        target = target_of(lease, listing)
        if target is None or not self._why_due(lease, listing):
            return Outcome(lease.name, "kept", f"{why}, but it is no longer due.")

        def still_wanted() -> bool:
            with suppress(StateError):
                return any(
                    lease.is_unchanged_in(one) for one in self._journal.entries(Lease) if one.id == lease.id
                )
            return False

        (outcome,) = self._actions.perform(
            TEARDOWN.name,
            [target],
            lambda step, fraction=None: None,
            deadline,
            cause=cause,
            still_wanted=still_wanted,
        )
        if outcome.state == "refused":
            return Outcome(lease.name, "failed" if still_wanted() else "kept", f"{why}. {outcome.message}")
        return Outcome(lease.name, outcome.state, f"{why}. {outcome.message}")

    def _keep_logs(self, lease: Lease, jobs: Sequence[Job], cause: TeardownCause, deadline: Deadline) -> str:
        """--down waits for the whole log. A lease that has ended tries for it, and goes ahead either way."""
        seconds = SAVE_LOG_SECONDS if cause == "down" else SAVE_LOG_AT_EXPIRY_SECONDS
        try:
            paths = [self._logs.save(job, lease.secret_names, deadline, seconds) for job in jobs]
        except FleetError as error:
            if cause == "down":
                raise FleetError(f"its log could not be saved, so the machine is kept. {error}") from error
            return f", and its log could not be saved ({explain(error)})"
        return f", and its log is in {', '.join(map(str, paths))}"


def _launched_jobs(lease: Lease, listing: Listing) -> list[Job]:
    """Those that --down waits for."""
    jobs = listing.jobs_on(lease.id) if lease.down else ()
    return [job for job in jobs if job.launch_id == lease.launch_id]


def _failed(lease: Lease, reason: str) -> Outcome:
    return Outcome(lease.name, "failed", f"The lease of {lease.name} could not be enforced: {reason}")


def _out_of_reach(lease: Lease, reason: str) -> Outcome:
    return _failed(lease, f"{reason.rstrip('.')}. To give it up: `gpufleet lease {lease.id} off`.")
