"""What the journal is still waiting on: leases, and launches and teardowns with no known outcome."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from gpufleet.fleet.problems.finding import Evidence, about, sentence, teardown_or_describe, wholly_wasted
from gpufleet.fleet.store.entries import Entry, Launch, Lease, Teardown
from gpufleet.fleet.store.lease_notes import is_garbled
from gpufleet.fleet.store.ledger import Ledger
from gpufleet.model import Job, Node, Problem, Snapshot, Target
from gpufleet.units import brief_duration

ENDING_SOON = timedelta(minutes=30)


def find_journal_problems(evidence: Evidence) -> Iterator[Problem]:
    snapshot, ledger, accounts = evidence.snapshot, evidence.ledger, evidence.accounts
    now, in_use = snapshot.taken_at, {provider.name for provider in snapshot.providers}
    entries: list[Launch | Teardown] = [*ledger.launches, *ledger.awaited, *ledger.teardowns]
    torn_down = {teardown.target for teardown in ledger.teardowns}
    for entry in entries:
        if entry.provider not in in_use or entry.in_progress(now):
            continue
        if accounts.get(entry.provider, entry.account) != entry.account:
            if entry.rented and (entry.target is None or snapshot.find(entry.target) is None):
                yield _unconfirmed(
                    entry, f"{entry.provider} now uses a key that does not show it. It may still bill"
                )
        elif isinstance(entry, Teardown):
            yield _unconfirmed_teardown(snapshot, entry)
        elif entry.state == "sending":
            yield _unconfirmed(
                entry, f"Its launch has an unknown outcome: {entry.error or 'gpufleet was cut off'}"
            )
        elif entry.unseen:
            message = f"Its launch asked for {entry.machines} machines, and {entry.unseen} may yet appear"
            yield _unconfirmed(entry, message)
        elif not entry.handed_over and entry.target not in torn_down:
            yield from _never_started(snapshot, entry)
    for node in snapshot.nodes.where(is_garbled):
        message = "The lease that is written on it cannot be read, so nothing enforces it. Set it again."
        yield about(node, "lease", aspect="note", message=message, summary="lease unreadable", remedy="lease")
    leased: list[Target] = [*snapshot.nodes.where(_has_an_end), *snapshot.jobs.where(_has_an_end)]
    leased += [it for it in map(snapshot.find, ledger.leases) if it and not it.lease_expires_at]
    for target in leased:
        lease = next(filter(None, map(ledger.leases.get, (target.id, *target.aliases))), None)
        is_void = (
            lease is not None
            and not lease.is_shared
            and accounts.get(lease.provider, lease.account) != lease.account
        )
        if is_void and isinstance(target, Node):
            message = "Its lease was set under another API key, and no longer holds. Set it again."
            yield about(target, "lease", message=message, summary="lease void", remedy="lease")
        else:
            yield from _lease(snapshot, target, None if is_void else lease, ledger)
        if isinstance(target, Node) and target.stops_at and target.lease_expires_at:
            yield from _early_stop(target, target.stops_at, target.lease_expires_at)


def _has_an_end(target: Target) -> bool:
    return target.lease_expires_at is not None


def _early_stop(node: Node, stops_at: datetime, lease_ends: datetime) -> Iterator[Problem]:
    """An older gpufleet moves the lease alone."""
    if stops_at < lease_ends and node.status in ("starting", "ready"):
        early = brief_duration((lease_ends - stops_at).total_seconds())
        message = f"{node.provider} stops it {early} before its lease ends."
        message += " Set the lease again, or move that in its console."
        yield about(
            node, "lease", aspect="stop", message=message, summary="stops before its lease", remedy="lease"
        )


def _unconfirmed(entry: Entry, message: str) -> Problem:
    return Problem(
        kind="unconfirmed",
        key=f"unconfirmed:{entry.target or entry.id}",
        subject=entry.target or entry.provider,
        name=entry.name,
        provider=entry.provider,
        message=sentence(message),
        summary="unconfirmed",
        details=(f"Journal entry {entry.id}. Check the provider's own console.",),
        cost_per_hour=entry.price_per_hour if entry.rented else None,
        since=entry.at,
    )


def _unconfirmed_teardown(snapshot: Snapshot, teardown: Teardown) -> Problem:
    message = f"Its teardown is unconfirmed: {teardown.error or 'gpufleet was cut off'}"
    if teardown.is_to_be_repeated(snapshot.taken_at):
        message = (
            f"{sentence(message)} `gpufleet reap` or a dashboard sends it again, unless you change its lease"
        )
    target = snapshot.find(teardown.target or "")
    if target is None:
        return _unconfirmed(teardown, message)
    return wholly_wasted(
        snapshot,
        target,
        "unconfirmed",
        teardown.at,
        message=sentence(message),
        summary="teardown unconfirmed",
    )


def _never_started(snapshot: Snapshot, launch: Launch) -> Iterator[Problem]:
    target, why = snapshot.find(launch.target or ""), launch.error or "gpufleet was cut off"
    if target is None or target.status in ("terminating", "stopped"):
        return
    if isinstance(target, Node) and not snapshot.jobs_on(target):
        message = sentence(f"It is rented, but its job was never started: {why}")
        yield wholly_wasted(
            snapshot, target, "stuck", launch.at, message=message, summary="job never started"
        )
    elif isinstance(target, Node) and launch.uploads and _never_ran(snapshot, target, launch):
        message = sentence(f"It is rented, but its job may never get its files: {why}")
        details = ("Nothing will send them now. Tear it down, and launch it again.",)
        yield wholly_wasted(
            snapshot, target, "stuck", launch.at, message=message, summary="upload cut off", details=details
        )
    elif isinstance(target, Job) and target.launch_id == launch.id and target.status != "succeeded":
        yield about(
            target,
            "unconfirmed",
            message=sentence(f"Its launch was not completed, so it may lack its files or secrets: {why}"),
            summary="launch not completed",
            details=("Nothing will send them now. Tear it down, and launch it again.",),
            since=launch.at,
            remedy=teardown_or_describe(target),
        )


def _never_ran(snapshot: Snapshot, node: Node, launch: Launch) -> bool:
    jobs = [job for job in snapshot.jobs_on(node) if job.launch_id == launch.launch_id]
    # A source may not be able to tell a job that waits for its files from one that runs.
    waiting = (
        ("starting", "unknown", "running") if launch.error and not node.load else ("starting", "unknown")
    )
    return bool(jobs) and all(job.status in waiting for job in jobs)


def _lease(snapshot: Snapshot, target: Target, lease: Lease | None, ledger: Ledger) -> Iterator[Problem]:
    now, ends = snapshot.taken_at, target.lease_expires_at
    if target.status == "terminating" or (isinstance(target, Job) and target.finished):
        return
    if not lease and snapshot.user.login_at(target.provider) not in (None, target.owner):
        return  # On a shared cluster, every stranger's job has a time limit.
    unenforced, fix = bool(lease and not ledger.covers(lease, now)), ""
    has_timer = isinstance(target, Node) and target.lease_timer and lease and lease.carried
    if has_timer and ends:
        unenforced, fix = False, " Its own timer then tears it down." * (now < ends)
    elif lease and not lease.concerns(ledger.user):
        fix = f" It is {lease.actor}'s, so only their gpufleet or a watcher enforces it."
        fix += " Neither is running." * unenforced
    elif lease and ends and ends <= now and not lease.has_ended_for(ledger.user, now):
        fix = f" {lease.actor} shortened it, so only their gpufleet or a watcher enforces it yet."
    elif unenforced:
        fix = " Nothing is enforcing it: keep a dashboard or `gpufleet watch` open, or run `gpufleet reap`."
    if unenforced and ends and isinstance(target, Node) and target.carries_lease:
        fix = f" It has no working timer of its own.{fix}"
    if lease and snapshot.is_read_only(target) and not has_timer:
        unenforced, fix = True, " It is not enforced, since its provider is read_only in the config."
    if ends and ends <= now:
        ago = brief_duration((now - ends).total_seconds())
        message, summary = f"Its lease ended {ago} ago.{fix}", f"lease ended {ago} ago"
        yield wholly_wasted(
            snapshot, target, "lease", ends, aspect="expired", message=message, summary=summary
        )
    elif ends and (unenforced or ends - now < ENDING_SOON):
        left = brief_duration((ends - now).total_seconds())
        summary = "lease not enforced" if unenforced else f"lease ends in {left}"
        yield about(
            target, "lease", message=f"Its lease ends in {left}.{fix}", summary=summary, remedy="lease"
        )
    elif unenforced and lease and lease.down:
        message = f"It is to be torn down once its job has succeeded.{fix}"
        yield about(target, "lease", message=message, summary="--down not enforced", remedy="lease")
