"""Carrying out the leases that are due."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, explain
from gpufleet.fleet.actions.saving_logs import save_log
from gpufleet.fleet.actions.teardown import CONFIRM_SECONDS, tear_down
from gpufleet.fleet.collect.reconciling import doubt_about_absence, target_of
from gpufleet.fleet.collect.source import Listing, Source
from gpufleet.fleet.fleet import Fleet, Notice
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Lease, TeardownCause
from gpufleet.model import Job
from gpufleet.threads import in_parallel

REAP_PROMISE = timedelta(minutes=16)  # how long leases count as enforced after a run from cron
ACCOUNT_SECONDS = 10
LISTING_SECONDS = 30
SAVE_LOG_SECONDS = 600
SAVE_LOG_AT_EXPIRY_SECONDS = 60
CLAIM_LASTS = timedelta(seconds=SAVE_LOG_SECONDS + CONFIRM_SECONDS + 60)  # unless its process ends first


@dataclass(frozen=True)
class Reaped:
    name: str
    state: Literal["gone", "unconfirmed", "failed", "due", "kept"]
    message: str


def reap(fleet: Fleet, deadline: Deadline, *, dry_run: bool = False, recurs: bool = True) -> list[Reaped]:
    """Tear down what is due. Under --read-only, as on a dry run, only say what is.

    A run that `recurs` lets other copies count on the next one.
    """
    _look_for_lost_launches(fleet)
    dry_run, now = dry_run or fleet.read_only, fleet.clock()
    leases = [lease for lease in fleet.journal.entries(Lease) if lease.expired(now) or lease.down]
    if fleet.limited:
        leases = [lease for lease in leases if lease.provider in fleet.sources]
    if recurs and not dry_run:
        promise_enforcement(fleet, "reap", REAP_PROMISE)
    return reap_leases(fleet, leases, deadline, dry_run=dry_run)


def promise_enforcement(fleet: Fleet, enforcer: str, lasting: timedelta) -> None:
    """Only for the accounts at hand: cron may lack the key that a lease was set with."""
    accounts: dict[str, str] = {}

    def learn_account(source: Source) -> None:
        if source.listing:
            accounts[source.name] = source.listing.account
            return
        with suppress(FleetError), fleet.running.within(ACCOUNT_SECONDS) as deadline:
            accounts[source.name] = source.call(lambda _: source.provider.account(), deadline)

    in_parallel(learn_account, fleet.sources.values())
    now = fleet.clock()
    with suppress(StateError):  # Leases that can still be read are still enforced.
        fleet.journal.promise_enforcement(enforcer, accounts, now + lasting, now)


def reap_leases(
    fleet: Fleet, leases: Sequence[Lease], deadline: Deadline, *, dry_run: bool = False
) -> list[Reaped]:
    def on_provider(name: str) -> list[Reaped | None]:
        here = [lease for lease in leases if lease.provider == name]
        if name not in fleet.sources:
            return [_out_of_reach(lease, f"there is no provider named {name} now") for lease in here]
        try:
            listing = fleet.sources[name].list_now(deadline)
        except FleetError as error:
            return [_failed(lease, explain(error)) for lease in here]
        return in_parallel(lambda lease: _reap_one(fleet, lease, listing, deadline, dry_run), here)

    results = in_parallel(on_provider, sorted({lease.provider for lease in leases}))
    return [reaped for result in results for reaped in result if reaped]


def why_due(fleet: Fleet, lease: Lease, listing: Listing) -> TeardownCause | None:
    target = target_of(lease, listing)
    if target is None or target.status == "terminating":
        return None
    if lease.expired(fleet.clock()):
        return "lease"
    launched = _launched_jobs(lease, listing)
    succeeded = bool(launched) and all(job.status == "succeeded" for job in launched)
    in_use = lease.id in listing.inventory.jobs_unread_on or any(
        lease.id in job.nodes and not job.finished for job in listing.inventory.jobs
    )
    return "down" if succeeded and not in_use else None


def _look_for_lost_launches(fleet: Fleet) -> None:
    """A launch that was cut off gets its lease only when a listing shows it, and nothing else may run."""
    lost = (launch for launch in fleet.journal.ledger.launches if launch.target is None)
    names = {launch.provider for launch in lost if launch.lease_seconds or launch.down}
    if here := [name for name in fleet.sources if name in names]:
        fleet.collect(LISTING_SECONDS, only=here)


def _launched_jobs(lease: Lease, listing: Listing) -> list[Job]:
    """Those that --down waits for."""
    jobs = listing.inventory.jobs if lease.down else ()
    return [job for job in jobs if lease.id in job.nodes and job.launch_id == lease.launch_id]


def _reap_one(
    fleet: Fleet, lease: Lease, listing: Listing, deadline: Deadline, dry_run: bool
) -> Reaped | None:
    if target_of(lease, listing) is None:
        doubt = doubt_about_absence(lease, listing)
        return _out_of_reach(lease, doubt) if doubt else None
    if (cause := why_due(fleet, lease, listing)) is None:
        return None
    why = f"The lease of {lease.name} has ended"
    if cause == "down":
        why = f"The job on {lease.name} has succeeded"
    if dry_run:
        return Reaped(lease.name, "due", f"{why}; it would be torn down.")
    if not _claim(fleet, lease):
        return Reaped(lease.name, "kept", f"The lease of {lease.name} was changed, or another run is on it.")
    try:
        return _carry_out(fleet, lease, listing, cause, why, deadline)
    except FleetError as error:
        return _failed(lease, explain(error))
    finally:
        with suppress(StateError):
            fleet.journal.amend(Lease, lease.id, claimed_by=None, claimed_until=None)


def _claim(fleet: Fleet, lease: Lease) -> bool:
    now = fleet.clock()
    try:
        return fleet.journal.claim(lease, now, now + CLAIM_LASTS)
    except StateError as error:
        # A full disk must not keep a machine billing, and a teardown is safe to send twice.
        fleet.notify(Notice(f"The journal could not be updated. {error}"))
        return True


def _carry_out(
    fleet: Fleet, lease: Lease, listing: Listing, cause: TeardownCause, why: str, deadline: Deadline
) -> Reaped:
    if jobs := _launched_jobs(lease, listing):
        why += _keep_logs(fleet, lease, jobs, cause, deadline)
        listing = fleet.sources[lease.provider].list_now(deadline)  # That may have taken minutes.
    target = target_of(lease, listing)
    if target is None or not why_due(fleet, lease, listing):
        return Reaped(lease.name, "kept", f"{why}, but it is no longer due.")

    def still_wanted() -> bool:
        with suppress(StateError):
            return any(
                lease.is_unchanged_in(one) for one in fleet.journal.entries(Lease) if one.id == lease.id
            )
        return False

    (outcome,) = tear_down(
        fleet, [target], lambda step, fraction=None: None, deadline, cause=cause, still_wanted=still_wanted
    )
    if outcome.state == "refused":
        return Reaped(lease.name, "failed" if still_wanted() else "kept", f"{why}. {outcome.message}")
    return Reaped(lease.name, outcome.state, f"{why}. {outcome.message}")


def _keep_logs(
    fleet: Fleet, lease: Lease, jobs: Sequence[Job], cause: TeardownCause, deadline: Deadline
) -> str:
    """--down waits for the whole log. A lease that has ended tries for it, and goes ahead either way."""
    seconds = SAVE_LOG_SECONDS if cause == "down" else SAVE_LOG_AT_EXPIRY_SECONDS
    try:
        paths = [save_log(fleet, job, lease.secret_names, deadline, seconds) for job in jobs]
    except FleetError as error:
        if cause == "down":
            raise FleetError(f"its log could not be saved, so the machine is kept. {error}") from error
        return f", and its log could not be saved ({explain(error)})"
    return f", and its log is in {', '.join(map(str, paths))}"


def _failed(lease: Lease, reason: str) -> Reaped:
    return Reaped(lease.name, "failed", f"The lease of {lease.name} could not be enforced: {reason}")


def _out_of_reach(lease: Lease, reason: str) -> Reaped:
    return _failed(lease, f"{reason.rstrip('.')}. To give it up: `gpufleet lease {lease.id} off`.")
