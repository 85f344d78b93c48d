"""The commands that act on what already exists: lease, reap and the declared actions."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

from gpufleet.cli import exit_codes
from gpufleet.cli.console import ProgressLine, confirm, require_a_way_to_confirm, say
from gpufleet.cli.session import (
    interruptible,
    judge_patterns,
    look_up,
    refuse_replica,
    resolve,
    resolve_replica,
)
from gpufleet.errors import FleetError, NotListed, UsageError
from gpufleet.fleet.actions import Confirmation, Outcome, Particulars, summary
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import FINISHED, Node, Replica, Snapshot, Target
from gpufleet.sdk.actions import ActionSpec
from gpufleet.text import counted
from gpufleet.units import parse_lease


def act(fleet: Fleet, arguments: Namespace) -> int:
    """Any declared action: `down`, `stop`, `start`, or a plugin's."""
    spec = fleet.actions.specs.get(arguments.action)
    if spec is None:
        cause = f"`{arguments.command}` comes from a plugin that no provider here uses"
        raise UsageError(cause, "Run `gpufleet doctor` to see the providers.")
    _require_consent(fleet, arguments, spec.verb)
    snapshot = look_up(fleet, arguments, *arguments.names, in_turn=True, destroys=spec.destroys)
    if arguments.command == "down" and any("+" in name for name in arguments.names):
        from gpufleet.cli import runs  # It would slow every other action, and `reap`.

        if named := runs.named_runs(fleet, snapshot, arguments):
            return runs.end(fleet, named, arguments)
    particulars = Particulars(reason=arguments.reason or "", patient=arguments.wait)
    if spec.rows == "replica":
        job, replica = _chosen_replica(fleet, snapshot, arguments)
        targets, outcomes, particulars = [job], list[Outcome](), particulars._replace(replica=replica)
    else:
        targets, outcomes = _still_to_do(fleet, snapshot, spec, arguments)
    withdrawn = False
    if targets:
        confirm(fleet.actions.confirm(spec.name, targets, fleet.running, particulars), arguments)
        routed = (fleet.actions.routed(spec.name, target) for target in targets)
        rented = list({it.provider for it in routed if isinstance(it, Node) and it.rented})
        # While the question waited, an id may have passed to another machine.
        if rented and not arguments.yes:
            fleet.collect(arguments.timeout, only=rented)
        with interruptible(fleet) as deadline, ProgressLine() as progress:
            outcomes += fleet.actions.perform(
                spec.name,
                targets,
                progress,
                deadline,
                particulars=particulars,
                withdraw_if=lambda: deadline.by_ctrl_c,
            )
        withdrawn = deadline.by_ctrl_c
    for outcome in sorted(outcomes, key=lambda outcome: outcome.went_wrong):
        say(outcome.message)
    if len(outcomes) > 1:
        say(summary(outcomes))
        if _exit_code(outcomes) == exit_codes.UNCERTAIN:
            by_reap = ", or let `gpufleet reap` do so" if spec.removes and not withdrawn else ""
            say(f"Repeat the command to finish the job{by_reap}.")
    if withdrawn and spec.waits and _exit_code(outcomes):
        return exit_codes.INTERRUPTED
    return _exit_code(outcomes) or judge_patterns(fleet, snapshot, *arguments.names)


def _chosen_replica(fleet: Fleet, snapshot: Snapshot, arguments: Namespace) -> tuple[Target, Replica | None]:
    (target, *_), replica = resolve_replica(fleet, snapshot, arguments, arguments.names[0])
    if isinstance(target, Node) or (replica and arguments.rank in (None, replica.rank)):
        return target, replica
    if replica:
        raise UsageError(
            f"{replica.name} has the rank {replica.rank}, not {arguments.rank}", "Leave --rank out."
        )
    live = [it for it in target.replicas if it.status not in FINISHED]
    found = live if arguments.rank is None else [it for it in target.replicas if it.rank == arguments.rank]
    if len(found) == 1:
        return target, found[0]
    ranks = ", ".join(str(it.rank) for it in target.replicas)
    cause = (
        f"has {counted(len(live), 'running replica')}"
        if arguments.rank is None
        else f"has no rank {arguments.rank}"
    )
    raise UsageError(f"{target.name} {cause}", f"Choose one with --rank: {ranks}." if ranks else "")


def _still_to_do(
    fleet: Fleet, snapshot: Snapshot, spec: ActionSpec, arguments: Namespace
) -> tuple[list[Target], list[Outcome]]:
    """The targets, and the outcomes of those that an earlier run has dealt with."""
    targets: dict[str, Target] = {}
    outcomes = []
    for name in dict.fromkeys(arguments.names):
        try:
            found = resolve(fleet, snapshot, arguments, name, suits=_offering(fleet, spec.name))
            targets |= {target.id: target for target in found}
        except NotListed:
            if not (spec.removes and fleet.known_to_be_gone(name)):
                refuse_replica(snapshot, name, spec.command)
                raise
            outcomes.append(Outcome(name, "gone", f"{name} is already gone."))
    alone = len(targets) == 1
    for target in list(targets.values()):
        if outcome := fleet.actions.already_done(spec.name, target, alone=alone):
            outcomes.append(outcome)
            del targets[target.id]
    return list(targets.values()), outcomes


def lease(fleet: Fleet, arguments: Namespace) -> int:
    seconds, leases = parse_lease(arguments.duration), fleet.leases
    _require_consent(fleet, arguments, "change a lease")
    snapshot = look_up(fleet, arguments, arguments.name, in_turn=True, destroys=seconds is not None)
    if seconds is None and (stray := leases.unreachable(snapshot, arguments.name)):
        confirm(leases.confirm_forgetting(stray), arguments)
        say(leases.forget(stray))
        return exit_codes.OK
    targets = resolve(fleet, snapshot, arguments, arguments.name, suits=_offering(fleet, "lease"))
    first, *others = (leases.confirm(target, seconds) for target in targets)
    question = first.question.replace(targets[0].name, arguments.name, 1) if others else first.question
    confirm(Confirmation(question, [one.items[0] for one in (first, *others)], first.warnings), arguments)
    code = exit_codes.OK
    for target in targets:
        try:
            say(leases.set(target, seconds, fleet.running))
        except FleetError as error:
            if not others:
                raise
            say(f"gpufleet: {error}")
            code = exit_codes.FAILED
    return code or judge_patterns(fleet, snapshot, arguments.name)


def _offering(fleet: Fleet, action: str) -> Callable[[Target], bool]:
    return lambda row: action in fleet.actions.allowed(row)


def reap(fleet: Fleet, arguments: Namespace) -> int:
    """Silent when nothing is due, so that cron sends mail only when there is news."""
    by_hand = bool(sys.stdin and sys.stdin.isatty())
    with interruptible(fleet) as deadline, ProgressLine(only_live=True) as progress:
        outcomes = fleet.reaper.reap(
            deadline, dry_run=arguments.dry_run, recurs=not by_hand, progress=progress
        )
    # While a long run is at work, cron starts others that find every lease taken.
    kept = [outcome for outcome in outcomes if outcome.state == "kept"]
    outcomes = [outcome for outcome in outcomes if outcome.state != "kept" or len(kept) == 1]
    for outcome in outcomes:
        if outcome.went_wrong:
            say(outcome.message)
        else:
            print(outcome.message)
    if len(outcomes) > 1:
        print(summary(outcomes))
    return _exit_code(outcomes)


def _exit_code(outcomes: Sequence[Outcome]) -> int:
    if any(outcome.state in ("unconfirmed", "unasked") for outcome in outcomes):
        return exit_codes.UNCERTAIN
    return exit_codes.FAILED if any(outcome.went_wrong for outcome in outcomes) else exit_codes.OK


def _require_consent(fleet: Fleet, arguments: Namespace, action: str) -> None:
    """Before any provider is asked, so that a command that cannot go ahead fails at once."""
    fleet.actions.require_writable(action)
    require_a_way_to_confirm(arguments)
