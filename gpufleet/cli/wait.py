"""`gpufleet wait`, and the end of `launch --follow`."""

from argparse import Namespace
from collections.abc import Sequence

from gpufleet.cli import exit_codes
from gpufleet.cli.console import ProgressLine, say
from gpufleet.cli.runs import named_run
from gpufleet.cli.session import interruptible, judge_patterns, look_up, recalled, refuse_replica, resolve
from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, FleetError, NotListed
from gpufleet.fleet.actions import Ending
from gpufleet.fleet.actions.reach import RunId
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Target


def wait(fleet: Fleet, arguments: Namespace) -> int:
    snapshot = look_up(fleet, arguments, *arguments.names)
    named: list[Target | RunId | Ending] = []
    for name in arguments.names:
        try:
            named += resolve(fleet, snapshot, arguments, name, suits=_can_end)
        except NotListed:
            recorded = fleet.waiter.recorded(name)
            is_known = any(it.succeeded or it.exit_code for it in recorded)
            if not is_known and (found := recalled(fleet, arguments, name)):
                refuse_replica(fleet.snapshot(), name, "wait")
                named.append(found[0])
            elif recorded:
                named += recorded
            elif run := named_run(fleet, snapshot, arguments, name):
                named.append(run)
            else:
                raise
    try:
        with interruptible(fleet) as deadline:
            ended = [fleet.runs.ending(it, deadline) if isinstance(it, RunId) else it for it in named]
            code = wait_for(fleet, ended, deadline)
    except Cancelled:
        return exit_codes.INTERRUPTED
    return code or judge_patterns(fleet, snapshot, *arguments.names)


def wait_for(fleet: Fleet, named: Sequence[Target | Ending], deadline: Deadline) -> int:
    """Says how each has ended, and returns the exit code of the first that failed, in the order given."""
    endings = {}
    for ending in (it for it in named if isinstance(it, Ending)):
        say(str(ending))
    targets = {it.id: it for it in named if not isinstance(it, Ending)}
    for target, ending in fleet.waiter.endings(list(targets.values()), deadline):
        say(str(ending))
        is_whole = _fetch_outputs(fleet, target, deadline)
        endings[target.id] = ending._replace(succeeded=ending.succeeded and is_whole)
    in_order = (it if isinstance(it, Ending) else endings[it.id] for it in named)
    return next(
        filter(None, (exit_codes.of_job(it.succeeded, it.exit_code) for it in in_order)), exit_codes.OK
    )


def _fetch_outputs(fleet: Fleet, target: Target, deadline: Deadline) -> bool:
    """A script must not go on to use files that have not come."""
    try:
        with ProgressLine(only_live=True) as progress:
            fetched = fleet.outputs.fetch(target, progress, deadline)
    except Cancelled:
        raise
    except FleetError as error:
        say(f"gpufleet: {error}")
        return False
    for path in fetched:
        say(f"Fetched {path}")
    return True


def _can_end(row: Target) -> bool:
    return isinstance(row, Job) or row.rented
