"""From what the user typed to the nodes or job that it means."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from fnmatch import fnmatchcase

from gpufleet.documents import nearest
from gpufleet.errors import NotListed, UsageError
from gpufleet.fleet.collect.identity import could_hold, doubt_about_absence, find_target
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.store import StateError
from gpufleet.fleet.store.entries import Launch, Teardown
from gpufleet.fleet.store.journal import Journal
from gpufleet.model import Job, Node, Snapshot, Target, shown_by_default
from gpufleet.secret import MASK
from gpufleet.text import counted, id_tag, plain_name

MOST_CANDIDATES_SHOWN = 20
# A name that was torn down this recently is taken to mean the same, even while another provider is down.
REPEATED_WITHIN = timedelta(minutes=30)
_WILDCARDS = frozenset("*?[")


def resolve(
    snapshot: Snapshot,
    name: str,
    open_launches: Sequence[Launch],
    suggest: bool = False,
    hidden: Sequence[Target] = (),
) -> list[Target]:
    """An id, a name, or a name behind its provider or namespace. A launch's own name means its machines.

    There are several only for a launch that rented several, first rank first. `suggest` offers a
    similar name, which is wrong where the command destroys or spends: `train-2` is not a typo of `train-3`.
    `hidden` are the rows that are shown under others, whose names work too.
    """
    if target := snapshot.find(name):
        return [target]
    everything: list[Target] = [*snapshot.nodes, *snapshot.jobs]
    found = [target for target in everything if name in _names_of(target)]
    found += [shown for row in hidden if name in _names_of(row) and (shown := snapshot.find(row.id))]
    if MASK in name:  # An id as `plain_name` printed it, with a secret masked.
        found += [target for target in everything if name.endswith(id_tag(target.id))]
    found = list({target.id: target for target in found}.values())
    machines = {target.id for target in found if isinstance(target, Node) and target.rented}
    found = [target for target in found if isinstance(target, Node) or machines.isdisjoint(target.nodes)]
    found = _meant_among_namesakes(snapshot, name, found)
    launched = [
        launch
        for launch in sorted(open_launches, key=lambda it: (len(it.id), it.id))
        if launch.name == name and launch.machines > 1
    ]
    cluster = {one.id: one for launch in launched if (one := snapshot.find(launch.target or ""))}
    if cluster and all(target.id in cluster or cluster.keys() & _hosts(target) for target in found):
        return list(cluster.values())
    if not found:
        raise _not_found(snapshot, name, everything if suggest else ())
    lines = [f"  {plain_name(target.id)} ({target.status})" for target in found[:MOST_CANDIDATES_SHOWN]]
    lines += [
        f"  {launch.target or 'a launch'} (launched from here; {launch.provider} could not be read)"
        for launch in open_launches
        if launch.name == name and _may_be_unread(snapshot, launch)
    ]
    if len(lines) > 1:
        raise UsageError("\n".join([f"{name!r} is ambiguous. Use one of these ids:", *lines]))
    return found


def known_to_be_gone(name: str, journal: Journal, sources: Collection[Source], now: datetime) -> bool:
    """Only by the word of a provider that has just been read: another of that name may have come since."""
    if any(launch.name == name and launch.target is None for launch in journal.ledger.launches):
        return False
    all_read = all(source.listing and not source.error for source in sources)
    entries: list[Launch | Teardown] = []
    with suppress(StateError):
        ending = name.rpartition("/")[2]
        entries += [*journal.mentioning(Teardown, ending), *journal.mentioning(Launch, ending)]
    for listing in (source.listing for source in sources if source.listing and not source.error):
        provider = listing.scope.provider
        for entry in (it for it in entries if it.target and could_hold(it, listing.scope)):
            names = (entry.name, entry.key, entry.target, provider + entry.path, f"{provider}/{entry.name}")
            in_namespace = not entry.rented and (entry.key or "").endswith(f"/{entry.name}")
            is_named = name in names or (
                in_namespace and name == f"{(entry.key or '').split('/')[0]}/{entry.name}"
            )
            if not is_named or find_target(entry, listing):
                continue
            is_id = name in (entry.target, provider + entry.path)
            is_repeated = isinstance(entry, Teardown) and now - entry.at < REPEATED_WITHIN
            if not (all_read or is_id or is_repeated):
                continue
            is_closed = entry.state in ("done", "ended") and listing.is_complete(for_machines=entry.rented)
            if is_closed or (isinstance(entry, Teardown) and not doubt_about_absence(entry, listing)):
                return True
    return False


def _meant_among_namesakes(snapshot: Snapshot, name: str, found: list[Target]) -> list[Target]:
    """Where names repeat, ids are numbers. A sweep may name its jobs 1, 2 and 3, but a number means an id."""
    reusing = {provider.name for provider in snapshot.providers if provider.reuses_names}
    jobs = [it for it in found if isinstance(it, Job) and it.provider in reusing]
    if name.isdecimal():
        return [it for it in found if it.key == name or it not in jobs]
    if len(jobs) < len(found) or len({job.provider for job in jobs}) != 1:
        return found
    if not (own := [job for job in jobs if snapshot.user.owns(job)]):
        return found
    latest = max(own, key=lambda job: (job.created_at or snapshot.taken_at, len(job.key), job.key))
    return [job for job in own if not job.finished] or [latest]


def _hosts(target: Target) -> Sequence[str]:
    return target.nodes if isinstance(target, Job) else ()


def _may_be_unread(snapshot: Snapshot, launch: Launch) -> bool:
    """If so, its name must not resolve to someone else's job or machine of the same name."""
    provider = snapshot.provider(launch.provider)
    return provider is not None and provider.status != "ok" and not snapshot.find(launch.target or "")


def _names_of(target: Target) -> tuple[str, ...]:
    names = (target.name, target.key, f"{target.provider}/{target.name}")
    return (
        (*names, f"{target.namespace}/{target.name}")
        if isinstance(target, Job) and target.namespace
        else names
    )


def _not_found(snapshot: Snapshot, name: str, everything: Sequence[Target]) -> NotListed:
    cause = f"There is no node or job named {name!r}"
    if unread := [provider.name for provider in snapshot.providers if provider.status in ("error", "stale")]:
        return NotListed(f"{cause}, but {', '.join(unread)} could not be read", "Run `gpufleet doctor`.")
    meant = nearest(name, {target.name for target in everything})
    return NotListed(cause, f"Did you mean {meant!r}?" if meant else "See `gpufleet --once --view jobs`.")


def is_pattern(name: str) -> bool:
    return not _WILDCARDS.isdisjoint(name) and MASK not in name


def matching(
    snapshot: Snapshot, pattern: str, suits: Callable[[Target], bool], *, everyone: bool
) -> list[Target]:
    """The user's own rows, or everyone's. A rented machine stands for the jobs on it."""
    rows: list[Target] = [*snapshot.nodes, *snapshot.jobs]
    names = _names_of if "/" in pattern else lambda row: (row.name,)
    named = [row for row in rows if any(fnmatchcase(it, pattern) for it in names(row)) and suits(row)]
    found = [row for row in named if snapshot.user.owns(row) or (everyone and shown_by_default(row))]
    machines = {row.id for row in found if isinstance(row, Node) and row.rented}
    if found:
        return [row for row in found if machines.isdisjoint(_hosts(row))]
    if not everyone and (others := sum(map(shown_by_default, named))):
        fix = f"Add --everyone to take the {counted(others, 'row')} of others that it matches."
        raise NotListed(f"{pattern!r} matches nothing of yours", fix)
    raise NotListed(f"{pattern!r} matches nothing that this applies to", "See `gpufleet ls`.")
