"""The commands that act on what already exists: ssh, down, stop, start, lease and reap."""

import sys
from argparse import Namespace

from gpufleet.cli import exit_codes
from gpufleet.cli.console import ProgressLine, confirm, require_a_way_to_confirm, say
from gpufleet.cli.session import interruptible, look_up, look_up_one
from gpufleet.errors import UsageError
from gpufleet.fleet.actions import leasing, power, reaping, teardown
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.names import resolve
from gpufleet.model import Job, Node
from gpufleet.units import parse_lease

_CODES = {"unconfirmed": exit_codes.UNCERTAIN, "refused": exit_codes.FAILED, "failed": exit_codes.FAILED}


def ssh(fleet: Fleet, arguments: Namespace) -> int:
    fleet.require_writable("open a shell")
    target = look_up_one(fleet, arguments)
    replica = None
    if arguments.rank is not None:
        replicas = target.replicas if isinstance(target, Job) else ()
        if (replica := next((one for one in replicas if one.rank == arguments.rank), None)) is None:
            raise UsageError(f"{target.name} has no rank {arguments.rank}")
    return fleet.shell(target, replica)


def down(fleet: Fleet, arguments: Namespace) -> int:
    _require_consent(fleet, arguments, "tear down")
    snapshot = look_up(fleet, arguments, *arguments.names)
    named = [resolve(snapshot, name, fleet.journal.ledger.launches) for name in arguments.names]
    targets = list({target.id: target for target in named}.values())
    confirm(teardown.confirm_teardown(fleet, targets), arguments)
    with interruptible(fleet) as deadline, ProgressLine() as progress:
        outcomes = teardown.tear_down(fleet, targets, progress, deadline)
    for outcome in outcomes:
        say(outcome.message)
    return exit_codes.first_that_applies(*(_CODES.get(outcome.state, exit_codes.OK) for outcome in outcomes))


def stop(fleet: Fleet, arguments: Namespace) -> int:
    _require_consent(fleet, arguments, "stop a machine")
    node = _named_machine(fleet, arguments)
    confirm(power.confirm_stop(fleet, node), arguments)
    say(power.stop(fleet, node, fleet.running))
    return exit_codes.OK


def start(fleet: Fleet, arguments: Namespace) -> int:
    _require_consent(fleet, arguments, "start a machine")
    node = _named_machine(fleet, arguments)
    confirm(power.confirm_start(fleet, node, fleet.running), arguments)
    say(power.start(fleet, node, fleet.running))
    return exit_codes.OK


def lease(fleet: Fleet, arguments: Namespace) -> int:
    seconds = parse_lease(arguments.duration)
    _require_consent(fleet, arguments, "change a lease")
    snapshot = look_up(fleet, arguments, arguments.name)
    if seconds is None and (stray := leasing.unreachable_lease(fleet, snapshot, arguments.name)):
        confirm(leasing.confirm_forgetting(stray), arguments)
        say(leasing.forget_lease(fleet, stray))
        return exit_codes.OK
    target = resolve(snapshot, arguments.name, fleet.journal.ledger.launches)
    confirm(leasing.confirm_lease(fleet, target, seconds), arguments)
    say(leasing.set_lease(fleet, target, seconds, fleet.running))
    return exit_codes.OK


def reap(fleet: Fleet, arguments: Namespace) -> int:
    """Silent when nothing is due, so that cron sends mail only when there is news."""
    by_hand = bool(sys.stdin and sys.stdin.isatty())
    with interruptible(fleet) as deadline:
        results = reaping.reap(fleet, deadline, dry_run=arguments.dry_run, recurs=not by_hand)
    for result in results:
        if result.state in _CODES:
            say(result.message)
        else:
            print(result.message)
    return exit_codes.first_that_applies(*(_CODES.get(result.state, exit_codes.OK) for result in results))


def _require_consent(fleet: Fleet, arguments: Namespace, action: str) -> None:
    """Before any provider is asked, so that a command that cannot go ahead fails at once."""
    fleet.require_writable(action)
    require_a_way_to_confirm(arguments)


def _named_machine(fleet: Fleet, arguments: Namespace) -> Node:
    target = look_up_one(fleet, arguments)
    if isinstance(target, Job):
        raise UsageError(f"{arguments.name!r} is a job", "Only rented machines stop and start.")
    return target
