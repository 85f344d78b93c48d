"""What every command starts from: an open fleet, and a way to be interrupted without losing anything."""

import signal
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpufleet.cli import exit_codes
from gpufleet.cli.console import say
from gpufleet.cli.streams import only_data_on_stdout
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NotListed, UsageError
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.model import Replica, Snapshot, Target
from gpufleet.threads import begin, spawn

TWINS_SECONDS = 10  # for the providers that may list the same row as the one that is named

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def open_session(arguments: Namespace) -> Fleet:
    options = Options(
        demo=arguments.demo,
        config=Path(arguments.config) if arguments.config else None,
        contexts=arguments.context,
        all_contexts=arguments.all_contexts,
        providers=arguments.provider,
        read_only=arguments.read_only,
    )
    with only_data_on_stdout():
        fleet = open_fleet(options)
    fleet.on_notice = lambda notice: say(f"warning: {notice.message}")
    return fleet


def require_providers(fleet: Fleet) -> None:
    if not fleet.provider_names:
        raise no_providers(fleet)


def no_providers(fleet: Fleet) -> FleetError:
    if fleet.config.providers is not None:
        return FleetError(
            f"{fleet.config.path} lists no providers", "Add one, or remove its `providers` key."
        )
    places = [f"  {name}: {place}" for name, place in fleet.looked_for().items()]
    advice = "Set one of these up, or start a config with `gpufleet init`. To look around: gpufleet --demo"
    return FleetError("\n".join(["No provider was found. Looked for:", *places, advice]))


def report_providers(snapshot: Snapshot, *, partial_too: bool = True) -> None:
    for provider in snapshot.providers:
        if provider.error and (partial_too or provider.status != "partial"):
            say(f"{provider.name} ({provider.status}): {provider.error}")


def look_up(
    fleet: Fleet,
    arguments: Namespace,
    *names: str,
    in_turn: bool = False,
    destroys: bool = False,
    with_load: bool = False,
) -> Snapshot:
    """A listing in which to resolve names. An id names its provider, so the others need not be waited for.

    `in_turn`, it waits for a rate limit that an earlier command has used up.
    """
    require_providers(fleet)
    named = {next((one for one in fleet.provider_names if _is_id_of(one, name)), None) for name in names}
    only = None if None in named or not named else [name for name in named if name]
    of_machines = destroys and any("/node/" in name for name in names)
    others = fleet.providers_to_list(only, destroys=of_machines) if only and not with_load else []
    twins = (
        begin(partial(fleet.collect, min(arguments.timeout, TWINS_SECONDS), only=others)) if others else None
    )
    if in_turn:
        snapshot = fleet.list_in_turn(arguments.timeout, only=only)
    else:
        snapshot = fleet.collect(arguments.timeout, only=only, load=with_load)
    if twins:
        twins.result()
        snapshot = fleet.snapshot()
    report_providers(snapshot, partial_too=False)
    return snapshot


def resolve(
    fleet: Fleet,
    snapshot: Snapshot,
    arguments: Namespace,
    name: str,
    *,
    suggest: bool = False,
    suits: Callable[[Target], bool] | None = None,
) -> list[Target]:
    """Under --namespace, a job of any other namespace is not found.

    With `suits`, a name that no row has may be a pattern, which takes the rows that suit.
    """
    if arguments.namespace:
        elsewhere = {job.id: None for job in snapshot.jobs if job.namespace != arguments.namespace}
        snapshot = replace(snapshot, jobs=snapshot.jobs.updated(elsewhere))
    try:
        return fleet.resolve(snapshot, name, suggest=suggest)
    except NotListed:
        if not (suits and fleet.is_pattern(name)):
            raise
        return fleet.matching(snapshot, name, suits, everyone=arguments.everyone)


def judge_patterns(fleet: Fleet, snapshot: Snapshot, *names: str) -> int:
    """A script must not take a pattern to be done with while a provider may have more that match."""
    unread = [provider.name for provider in snapshot.providers if provider.status in ("error", "stale")]
    if not (unread and any(map(fleet.is_pattern, names))):
        return exit_codes.OK
    say(f"More may match on {', '.join(unread)}, which could not be read.")
    return exit_codes.PARTIAL


def resolve_replica(
    fleet: Fleet, snapshot: Snapshot, arguments: Namespace, name: str, *, suggest: bool = False
) -> tuple[list[Target], Replica | None]:
    """A row, or else a replica by its own name, which is what kubectl shows."""
    try:
        return resolve(fleet, snapshot, arguments, name, suggest=suggest), None
    except NotListed:
        found = [
            (job, replica)
            for job in snapshot.jobs
            for replica in job.replicas
            if name in (replica.name, f"{job.namespace}/{replica.name}")
            and arguments.namespace in (None, job.namespace)
        ]
        if not found:
            raise
    if found[1:]:
        raise UsageError(
            f"{name!r} names a replica of several jobs", "Add -n with its namespace, or --provider."
        )
    return [found[0][0]], found[0][1]


def refuse_replica(snapshot: Snapshot, name: str, command: str) -> None:
    """For a name that no row has, given to a command that would take the whole of its job."""
    for job in (
        it for it in snapshot.jobs if it.key != name and any(one.name == name for one in it.replicas)
    ):
        can_end = command == "down" and "delete-replica" in job.actions
        fix = f"Use `gpufleet delete-replica {name}`, or name" if can_end else "Name"
        raise NotListed(
            f"{name} is a part of {job.name}, and `{command}` takes whole jobs", f"{fix} {job.id}."
        )


def recalled(fleet: Fleet, arguments: Namespace, name: str) -> tuple[Target, Replica | None] | None:
    """An ended job that is no longer listed, but that its provider remembers."""
    if not fleet.recall(name, arguments.timeout):
        return None
    targets, replica = resolve_replica(fleet, fleet.snapshot(), arguments, name)
    return targets[0], replica


def _is_id_of(provider: str, name: str) -> bool:
    return name.startswith((f"{provider}/node/", f"{provider}/job/"))


class Interruptible(Deadline):
    by_ctrl_c = False  # The user wants it stopped, which a hang-up does not mean.


@contextmanager
def interruptible(fleet: Fleet) -> Iterator[Interruptible]:
    """Ctrl-C, a hang-up or SIGTERM cancel the work, which records how far it got. Ctrl-C twice ends it."""
    deadline = Interruptible()
    with fleet.running.on_cancel(deadline.cancel):

        def cancel(number: int, frame: object) -> None:
            if deadline.cancelled and number == signal.SIGINT:
                raise KeyboardInterrupt
            deadline.by_ctrl_c |= number == signal.SIGINT
            # A handler can interrupt the very thread that holds the deadline's lock.
            spawn(deadline.cancel, "cancel")

        # What `nohup` has set to be ignored stays so.
        heeded = [number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, cancel) for number in heeded}
        try:
            yield deadline
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
