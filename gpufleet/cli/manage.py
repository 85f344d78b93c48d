"""The commands that act on what already exists: ssh, lease, reap and the declared actions."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from gpufleet.cli import exit_codes
from gpufleet.cli.console import ProgressLine, confirm, require_a_way_to_confirm, say
from gpufleet.cli.session import interruptible, look_up, look_up_one
from gpufleet.errors import UsageError
from gpufleet.fleet.actions import Confirmation, Outcome
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job
from gpufleet.units import parse_lease


def ssh(fleet: Fleet, arguments: Namespace) -> int:
    fleet.actions.require_writable("open a shell")
    target = look_up_one(fleet, arguments)
    replica = None
    if arguments.rank is not None:
        replicas = target.replicas if isinstance(target, Job) else ()
        if (replica := next((one for one in replicas if one.rank == arguments.rank), None)) is None:
            raise UsageError(f"{target.name} has no rank {arguments.rank}")
    return fleet.actions.shell(target, replica)


def act(fleet: Fleet, arguments: Namespace) -> int:
    """Any declared action: `down`, `stop`, `start`, or a plugin's."""
    spec = fleet.actions.specs.get(arguments.action)
    if spec is None:
        cause = f"`{arguments.command}` comes from a plugin that no provider here uses"
        raise UsageError(cause, "Run `gpufleet doctor` to see the providers.")
    _require_consent(fleet, arguments, spec.verb)
    snapshot = look_up(fleet, arguments, *arguments.names)
    targets = list({it.id: it for name in arguments.names for it in fleet.resolve(snapshot, name)}.values())
    confirm(fleet.actions.confirm(spec.name, targets, fleet.running), arguments)
    with interruptible(fleet) as deadline, ProgressLine() as progress:
        outcomes = fleet.actions.perform(spec.name, targets, progress, deadline)
    for outcome in outcomes:
        say(outcome.message)
    return _exit_code(outcomes)


def lease(fleet: Fleet, arguments: Namespace) -> int:
    seconds, leases = parse_lease(arguments.duration), fleet.leases
    _require_consent(fleet, arguments, "change a lease")
    snapshot = look_up(fleet, arguments, arguments.name)
    if seconds is None and (stray := leases.unreachable(snapshot, arguments.name)):
        confirm(leases.confirm_forgetting(stray), arguments)
        say(leases.forget(stray))
        return exit_codes.OK
    targets = fleet.resolve(snapshot, arguments.name)
    first, *others = (leases.confirm(target, seconds) for target in targets)
    question = first.question.replace(targets[0].name, arguments.name, 1) if others else first.question
    confirm(Confirmation(question, [one.items[0] for one in (first, *others)], first.warnings), arguments)
    for target in targets:
        say(leases.set(target, seconds, fleet.running))
    return exit_codes.OK


def reap(fleet: Fleet, arguments: Namespace) -> int:
    """Silent when nothing is due, so that cron sends mail only when there is news."""
    by_hand = bool(sys.stdin and sys.stdin.isatty())
    with interruptible(fleet) as deadline:
        outcomes = fleet.reaper.reap(deadline, dry_run=arguments.dry_run, recurs=not by_hand)
    for outcome in outcomes:
        if outcome.went_wrong:
            say(outcome.message)
        else:
            print(outcome.message)
    return _exit_code(outcomes)


def _exit_code(outcomes: Sequence[Outcome]) -> int:
    if any(outcome.state == "unconfirmed" for outcome in outcomes):
        return exit_codes.UNCERTAIN
    return exit_codes.FAILED if any(outcome.went_wrong for outcome in outcomes) else exit_codes.OK


def _require_consent(fleet: Fleet, arguments: Namespace, action: str) -> None:
    """Before any provider is asked, so that a command that cannot go ahead fails at once."""
    fleet.actions.require_writable(action)
    require_a_way_to_confirm(arguments)
