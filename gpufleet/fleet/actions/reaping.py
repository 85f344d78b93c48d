"""Carrying leases out: once for `gpufleet reap`, and for as long as a dashboard is open."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, explain
from gpufleet.fleet.actions.teardown import CONFIRM_SECONDS, tear_down
from gpufleet.fleet.fleet import Fleet, Notice
from gpufleet.fleet.source import Listing
from gpufleet.fleet.state.entries import Lease, TeardownCause
from gpufleet.fleet.threads import in_parallel, spawn
from gpufleet.model import Job, Node, Target
from gpufleet.providers.protocols import LogOptions, TailsLogs
from gpufleet.secret import redact
from gpufleet.storage import make_private_folder
from gpufleet.units import brief_duration

WARN_BEFORE = timedelta(minutes=10)
CHECK_EVERY_SECONDS = 1
CLAIM_LASTS = timedelta(seconds=CONFIRM_SECONDS + 30)
RETRY_AFTER = timedelta(minutes=1)
# How long leases count as enforced after a sign of life.
REAP_PROMISE = timedelta(minutes=16)
DASHBOARD_PROMISE = timedelta(minutes=2)
SAVE_LOG_SECONDS = 600


@dataclass(frozen=True)
class Reaped:
    name: str
    state: Literal["gone", "unconfirmed", "failed", "due", "kept"]
    message: str


def reap(fleet: Fleet, deadline: Deadline, *, dry_run: bool = False) -> list[Reaped]:
    """Tear down what is due. Under --read-only, as on a dry run, only say what is."""
    dry_run, now = dry_run or fleet.read_only, fleet.clock()
    if not dry_run:
        fleet.journal.promise_enforcement("reap", fleet.sources, now + REAP_PROMISE, now)
    leases = [lease for lease in fleet.journal.entries(Lease) if lease.expired(now) or lease.down]
    if fleet.limited:
        leases = [lease for lease in leases if lease.provider in fleet.sources]
    return _reap_all(fleet, leases, deadline, dry_run)


def enforce_leases(fleet: Fleet) -> None:
    """Runs until the fleet is closed."""
    enforcer = f"dashboard {socket.gethostname()} {os.getpid()}"
    warned: set[tuple[str, datetime | None]] = set()
    tried_at: dict[tuple[str, datetime | None], datetime] = {}
    promised_at: datetime | None = None
    while not fleet.read_only and not fleet.running.cancelled:
        now = fleet.clock()
        if promised_at is None or now - promised_at > DASHBOARD_PROMISE / 2:
            promised_at = now
            with suppress(FleetError):  # Leases that can still be read are still enforced.
                fleet.journal.promise_enforcement(enforcer, fleet.sources, now + DASHBOARD_PROMISE, now)
        for lease, target in _leases_in_sight(fleet):
            version = lease.id, lease.expires_at
            if _why_due(lease, target, fleet, now):
                if version not in tried_at or now - tried_at[version] > RETRY_AFTER:
                    tried_at[version] = now
                    spawn(partial(_reap_and_tell, fleet, lease), "reap")
            elif lease.expires_at and lease.expires_at - now < WARN_BEFORE and version not in warned:
                warned.add(version)
                left = brief_duration((lease.expires_at - now).total_seconds())
                fleet.notify(Notice(f"The lease of {lease.name} ends in {left}, and it will be torn down."))
        fleet.running.wait(CHECK_EVERY_SECONDS)
    if promised_at:
        with suppress(FleetError):
            fleet.journal.promise_enforcement(enforcer, fleet.sources, fleet.clock(), fleet.clock())


def _leases_in_sight(fleet: Fleet) -> list[tuple[Lease, Target]]:
    found = []
    for lease in fleet.journal.ledger.leases.values():
        source = fleet.sources.get(lease.provider)
        if source and source.listing and (target := _target_of(lease, source.listing)):
            found.append((lease, target))
    return found


def _reap_and_tell(fleet: Fleet, lease: Lease) -> None:
    for reaped in _reap_all(fleet, [lease], fleet.running, dry_run=False):
        if reaped.state != "kept":
            fleet.notify(Notice(reaped.message, "information" if reaped.state == "gone" else "error"))


def _reap_all(fleet: Fleet, leases: Sequence[Lease], deadline: Deadline, dry_run: bool) -> list[Reaped]:
    def on_provider(name: str) -> list[Reaped | None]:
        here = [lease for lease in leases if lease.provider == name]
        try:
            if name not in fleet.sources:
                raise FleetError(f"The provider {name} is no longer configured")
            listing = fleet.sources[name].list_now(deadline)
        except FleetError as error:
            return [_failed(lease, explain(error)) for lease in here]
        return in_parallel(lambda lease: _reap_one(fleet, lease, listing, deadline, dry_run), here)

    results = in_parallel(on_provider, sorted({lease.provider for lease in leases}))
    return [reaped for result in results for reaped in result if reaped]


def _reap_one(
    fleet: Fleet, lease: Lease, listing: Listing, deadline: Deadline, dry_run: bool
) -> Reaped | None:
    if lease.account != listing.account:
        return _failed(lease, f"{lease.provider} now uses another account than when the lease was set")
    target = _target_of(lease, listing)
    if target is None:
        complete = listing.is_complete(for_machines=False)
        return None if complete else _failed(lease, f"the listing is incomplete: {listing.inventory.partial}")
    cause = _why_due(lease, target, fleet, fleet.clock())
    if cause is None or target.status == "terminating":
        return None
    why = (
        f"The lease of {lease.name} has ended"
        if cause == "lease"
        else f"The job on {lease.name} has succeeded"
    )
    if dry_run:
        return Reaped(lease.name, "due", f"{why}; it would be torn down.")
    try:
        return _carry_out(fleet, lease, target, cause, why, deadline)
    except (FleetError, OSError) as error:
        return _failed(lease, explain(error))


def _carry_out(
    fleet: Fleet, lease: Lease, target: Target, cause: TeardownCause, why: str, deadline: Deadline
) -> Reaped:
    if cause == "down" and isinstance(target, Node):
        paths = [_save_log(fleet, job, deadline) for job in _launched_jobs(fleet, lease, target)]
        why += f", and its log is in {', '.join(map(str, paths))}"
    now = fleet.clock()
    if not fleet.journal.claim(lease, now, now + CLAIM_LASTS):
        return Reaped(lease.name, "kept", f"The lease of {lease.name} was changed, or another run is on it.")

    def still_wanted() -> bool:
        stored = fleet.journal.reload().leases.get(lease.id)
        return stored is not None and (stored.expires_at, stored.down) == (lease.expires_at, lease.down)

    (outcome,) = tear_down(
        fleet, [target], lambda step, fraction=None: None, deadline, cause=cause, still_wanted=still_wanted
    )
    return Reaped(
        lease.name, "failed" if outcome.state == "refused" else outcome.state, f"{why}. {outcome.message}"
    )


def _failed(lease: Lease, reason: str) -> Reaped:
    return Reaped(lease.name, "failed", f"The lease of {lease.name} could not be enforced: {reason}")


def _target_of(lease: Lease, listing: Listing) -> Target | None:
    target = listing.find(lease.id) if lease.account == listing.account else None
    return target if target and lease.covers(target) else None


def _why_due(lease: Lease, target: Target, fleet: Fleet, now: datetime) -> TeardownCause | None:
    if lease.expired(now):
        return "lease"
    if lease.down and isinstance(target, Node):
        jobs = _launched_jobs(fleet, lease, target)
        others_run = any(not job.finished for job in fleet.jobs_on(target))
        if jobs and all(job.status == "succeeded" for job in jobs) and not others_run:
            return "down"
    return None


def _launched_jobs(fleet: Fleet, lease: Lease, node: Node) -> list[Job]:
    return [job for job in fleet.jobs_on(node) if job.launch_id == lease.launch_id]


def _save_log(fleet: Fleet, job: Job, deadline: Deadline) -> Path:
    source = fleet.sources[job.provider]
    provider = source.able_to(TailsLogs, "read logs")
    name = "".join(c if c.isalnum() or c in "-_" else "_" for c in f"{job.name[:80]}-{job.launch_id}")
    path = make_private_folder(fleet.folders.state / "logs") / f"{name}.log"
    unfinished = path.with_suffix(f".{os.getpid()}.part")

    def download(step: Deadline) -> None:
        with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            for replica in job.replicas:
                for chunk in provider.logs(job, replica, LogOptions(), step):
                    file.write(redact(chunk.decode("latin-1")).encode("latin-1"))
            file.flush()
            os.fsync(file.fileno())

    try:
        source.call(download, deadline, SAVE_LOG_SECONDS)
        return unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
