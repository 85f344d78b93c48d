"""What the journal is still waiting on: leases, and launches and teardowns with no known outcome."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from gpufleet.fleet.problems.finding import Finding, about, cost_since, sentence, waste_of_node
from gpufleet.fleet.state.entries import Entry, Launch, Lease, Ledger, Teardown
from gpufleet.model import Job, Node, Problem, Snapshot, Target
from gpufleet.units import brief_duration

ENDING_SOON = timedelta(minutes=30)


def find_open_promises(snapshot: Snapshot, ledger: Ledger, accounts: Mapping[str, str]) -> Iterator[Finding]:
    now, in_use = snapshot.taken_at, {provider.name for provider in snapshot.providers}
    entries: list[Launch | Teardown] = [*ledger.launches, *ledger.teardowns]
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
        elif not entry.handed_over and entry.target not in torn_down:
            yield from _never_started(snapshot, entry)
    targets: list[Target] = [*snapshot.nodes, *snapshot.jobs]
    for target in targets:
        if target.lease_expires_at or target.id in ledger.leases:
            yield from _lease(snapshot, target, ledger.leases.get(target.id), ledger)


def _unconfirmed(entry: Entry, message: str) -> Finding:
    problem = Problem(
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
    return Finding(problem)


def _unconfirmed_teardown(snapshot: Snapshot, teardown: Teardown) -> Finding:
    message = f"Its teardown is unconfirmed: {teardown.error or 'gpufleet was cut off'}"
    target = snapshot.find(teardown.target or "")
    if target is None:
        return _unconfirmed(teardown, message)
    cost = target.cost_per_hour if isinstance(target, Node) else snapshot.cost_of(target)
    problem = about(
        target,
        "unconfirmed",
        message=sentence(message),
        summary="teardown unconfirmed",
        cost_per_hour=cost,
        cost_so_far=cost_since(cost, teardown.at, snapshot.taken_at),
        since=teardown.at,
        remedy="terminate" if "terminate" in target.actions else "describe",
    )
    return Finding(problem, waste_of_node(target) if isinstance(target, Node) else {})


def _never_started(snapshot: Snapshot, launch: Launch) -> Iterator[Finding]:
    node = snapshot.nodes_by_id.get(launch.target or "")
    if node and node.status not in ("terminating", "stopped") and not snapshot.jobs_on(node):
        problem = about(
            node,
            "stuck",
            message=sentence(
                f"It is rented, but its job was never started: {launch.error or 'gpufleet was cut off'}"
            ),
            summary="job never started",
            cost_per_hour=node.cost_per_hour,
            cost_so_far=cost_since(node.cost_per_hour, launch.at, snapshot.taken_at),
            since=launch.at,
            remedy="terminate" if "terminate" in node.actions else "describe",
        )
        yield Finding(problem, waste_of_node(node))


def _lease(snapshot: Snapshot, target: Target, lease: Lease | None, ledger: Ledger) -> Iterator[Finding]:
    now, ends = snapshot.taken_at, target.lease_expires_at
    if target.status == "terminating" or (isinstance(target, Job) and target.finished):
        return
    unenforced = lease is not None and lease.covers(target) and not ledger.is_enforced(target.provider, now)
    fix = (
        " Nothing is enforcing it: keep a dashboard open, or run `gpufleet reap` from cron."
        if unenforced
        else ""
    )
    if ends and ends <= now:
        ago = brief_duration((now - ends).total_seconds())
        cost = target.cost_per_hour if isinstance(target, Node) else snapshot.cost_of(target)
        problem = about(
            target,
            "lease",
            aspect="expired",
            message=f"Its lease ended {ago} ago.{fix}",
            summary=f"lease ended {ago} ago",
            cost_per_hour=cost,
            cost_so_far=cost_since(cost, ends, now),
            since=ends,
            remedy="terminate",
        )
        yield Finding(problem, waste_of_node(target) if isinstance(target, Node) else {})
    elif ends and (unenforced or ends - now < ENDING_SOON):
        left = brief_duration((ends - now).total_seconds())
        summary = "lease not enforced" if unenforced else f"lease ends in {left}"
        yield Finding(
            about(target, "lease", message=f"Its lease ends in {left}.{fix}", summary=summary, remedy="lease")
        )
    elif unenforced and lease and lease.down:
        message = f"It is to be torn down once its job has succeeded.{fix}"
        yield Finding(about(target, "lease", message=message, summary="--down not enforced", remedy="lease"))
