"""From what the user typed to exactly one node or job."""

from collections.abc import Sequence

from gpufleet.documents import nearest
from gpufleet.errors import FleetError, UsageError
from gpufleet.model import Job, Node, Snapshot, Target

MOST_CANDIDATES_SHOWN = 20


def resolve(snapshot: Snapshot, name: str) -> Target:
    """An id, a name, or a name behind its provider or namespace. A launch's own name means its machine."""
    if target := snapshot.find(name):
        return target
    everything: list[Target] = [*snapshot.nodes, *snapshot.jobs]
    found = [target for target in everything if name in _names_of(target)]
    machines = {target.id for target in found if isinstance(target, Node) and target.rented}
    found = [target for target in found if isinstance(target, Node) or machines.isdisjoint(target.nodes)]
    if not found:
        raise _not_found(snapshot, name, everything)
    if len(found) > 1:
        lines = [f"  {target.id} ({target.status})" for target in found[:MOST_CANDIDATES_SHOWN]]
        raise UsageError("\n".join([f"{name!r} is ambiguous. Use one of these ids:", *lines]))
    return found[0]


def resolve_machine(snapshot: Snapshot, name: str) -> Node:
    target = resolve(snapshot, name)
    if isinstance(target, Job):
        raise UsageError(f"{name!r} is a job", "Only rented machines stop and start.")
    return target


def _names_of(target: Target) -> tuple[str, ...]:
    names = (target.name, target.key, f"{target.provider}/{target.name}")
    return (
        (*names, f"{target.namespace}/{target.name}")
        if isinstance(target, Job) and target.namespace
        else names
    )


def _not_found(snapshot: Snapshot, name: str, everything: Sequence[Target]) -> FleetError:
    cause = f"There is no node or job named {name!r}"
    if unread := [provider.name for provider in snapshot.providers if provider.status in ("error", "stale")]:
        return FleetError(f"{cause}, but {', '.join(unread)} could not be read", "Run `gpufleet doctor`.")
    meant = nearest(name, {target.name for target in everything})
    return FleetError(cause, f"Did you mean {meant!r}?" if meant else "See `gpufleet --once --view jobs`.")
