"""`gpufleet logs`."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpufleet.cli import exit_codes
from gpufleet.cli.console import say
from gpufleet.cli.printer import LogPrinter
from gpufleet.cli.session import interruptible, look_up, recalled, resolve_replica
from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, NotListed
from gpufleet.fleet.actions import Ending
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Node, Target
from gpufleet.sdk.protocols import LogOptions
from gpufleet.views.logs import LogDecoder, LogLine

READ_BYTES = 2**16


def logs(fleet: Fleet, arguments: Namespace) -> int:
    options = LogOptions(
        follow=arguments.follow,
        tail=arguments.tail,
        previous=arguments.previous,
        container=arguments.container,
    )
    try:
        snapshot = look_up(fleet, arguments, arguments.name)
        (target, *_), replica = resolve_replica(fleet, snapshot, arguments, arguments.name, suggest=True)
    except NotListed:
        from gpufleet.cli import runs  # It would slow the log of every row.

        if run := runs.named_run(fleet, fleet.snapshot(), arguments, arguments.name):
            with interruptible(fleet) as deadline, suppress(Cancelled):
                runs.print_log(fleet, run, options, deadline)
            return exit_codes.INTERRUPTED if deadline.cancelled else exit_codes.OK
        if saved := fleet.store.saved_log(arguments.name):
            say(f"{arguments.name} is gone. This is its saved log, {saved}")
            _print_saved(saved, arguments.tail)
            for ending in (it for it in fleet.waiter.recorded(arguments.name) if it.exit_code):
                say(str(ending))
            return exit_codes.OK
        if not (found := recalled(fleet, arguments, arguments.name)):
            if fleet.store.ended_launch(arguments.name):
                cause = f"{arguments.name} is gone, and no log of it was saved"
                raise NotListed(cause, "`gpufleet history` shows how it ended.") from None
            raise
        target, replica = found
    rank = replica.rank if replica and arguments.rank is None else arguments.rank
    has_lost_log = isinstance(target, Job) and target.finished and not target.replicas and target.launch_id
    if has_lost_log and (saved := fleet.store.saved_log(target.id)):
        say(f"The pods of {target.name} are gone. This is its saved log, {saved}")
        _print_saved(saved, arguments.tail)
        _say_if_failed(fleet, target)
        return exit_codes.OK
    with interruptible(fleet) as deadline:
        code = print_log(fleet, target, options, deadline, rank)
    if not deadline.cancelled:
        _say_if_failed(fleet, target)
    return exit_codes.INTERRUPTED if deadline.cancelled else code


def print_log(
    fleet: Fleet, target: Target, options: LogOptions, deadline: Deadline, rank: int | None = None
) -> int:
    if options.follow and isinstance(target, Job) and target.status in ("queued", "starting"):
        say(f"Waiting for {target.name} to start" + (f": {target.reason}" if target.reason else ""))
    if options.follow:
        fleet.log_keeper.watch()
    printer = LogPrinter(one_rank=rank is not None)
    code = exit_codes.OK
    for chunk in fleet.logs.stream(target, options, deadline, rank):
        printer.write(chunk)
        if chunk.error:
            named = chunk.replica.name in chunk.error
            say(f"gpufleet: {chunk.error}" if named else f"gpufleet: {chunk.replica.name}: {chunk.error}")
            code = exit_codes.FAILED
    printer.finish()
    return code


def _print_saved(path: Path, tail: int | None) -> None:
    def lines() -> Iterator[LogLine]:
        decoder = LogDecoder()
        with path.open("rb") as file:
            while data := file.read(READ_BYTES):
                yield from decoder.feed(data)
        yield from decoder.finish()

    printer = LogPrinter(one_rank=True)
    for line in lines() if tail is None else deque(lines(), maxlen=tail):
        printer.print("", [line])


def _say_if_failed(fleet: Fleet, target: Target) -> None:
    """A log often ends with no word of the failure, and a command that could not start has none at all."""
    snapshot = fleet.snapshot()
    jobs = snapshot.jobs_on(target) if isinstance(target, Node) else [snapshot.find_job(target.id)]
    for job in jobs:
        if job and job.status == "failed" and job.launch_id == target.launch_id:
            say(str(Ending.of_job(job)))
