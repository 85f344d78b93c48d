"""Picks the command, and turns whatever ends it into a message and an exit code."""

import atexit
import gc
import importlib
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpufleet.cli import exit_codes
from gpufleet.cli.arguments import parse_arguments
from gpufleet.cli.streams import finish_messages, prepare_streams, write_output, write_utf8

# Each is `module:function` in this package. These take the fleet and the arguments, as do declared actions.
_FLEET_COMMANDS = {
    None: "show:show",
    "launch": "launch:launch",
    "logs": "logs:logs",
    "ssh": "reach:ssh",
    "exec": "runs:execute",
    "ssh-config": "ssh_config:ssh_config",
    "cp": "reach:cp",
    "forward": "reach:forward",
    "describe": "describe:describe",
    "wait": "wait:wait",
    "lease": "manage:lease",
    "reap": "manage:reap",
    "history": "history:history",
    "events": "past:events",
    "usage": "past:usage",
    "snooze": "snooze:snooze",
    "watch": "watch:watch",
    "doctor": "doctor:doctor",
}
# These take only the arguments, and work whatever state the config is in.
_PLAIN_COMMANDS = {"init": "init:init", "completion": "completion:completion", "join": "join:join"}
# With Python's 700, a listing of 10,000 pods sets off one full collection after another, and a key can too.
_ALLOCATIONS_PER_COLLECTION = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    gc.disable()  # Imports make no garbage. `_load` turns it on again, or else the first frame.
    atexit.register(gc.freeze)  # Taking a large fleet apart, object by object, would only delay the exit.
    prepare_streams()
    try:
        return _flushed(_parse_and_run(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    finally:
        gc.enable()
        finish_messages()


def _parse_and_run(argv: Sequence[str]) -> int:
    try:
        arguments = parse_arguments(argv)
    except SystemExit as ending:  # --help, --version, or a mistake that argparse has explained
        return exit_codes.USAGE if ending.code else exit_codes.OK

    from gpufleet.cli.debug_log import debug_log
    from gpufleet.cli.failures import report, threads_reported

    with debug_log(arguments) as log_file, threads_reported(log_file):
        try:
            return _run(arguments)
        except BrokenPipeError:
            return exit_codes.OK  # The reader has all that it wants.
        except Exception as error:
            with suppress(OSError):  # If the output is what failed, once is enough to say so.
                write_output()
            return report(error, log_file)


def _run(arguments: Namespace) -> int:
    if arguments.format not in (None, "table"):
        write_utf8()
    if arguments.command in _PLAIN_COMMANDS:
        return _load(_PLAIN_COMMANDS[arguments.command])(arguments)

    from gpufleet.cli.session import open_session

    with open_session(arguments) as fleet:
        return _load(_FLEET_COMMANDS.get(arguments.command, "manage:act"))(fleet, arguments)


def _load(place: str) -> Callable[..., int]:
    module, _, name = place.partition(":")
    command: Callable[..., int] = getattr(importlib.import_module(f"gpufleet.cli.{module}"), name)
    if module != "show":
        gc.enable()
    return command


def _flushed(code: int) -> int:
    try:
        write_output()
    except OSError as error:
        from gpufleet.cli.failures import report

        return exit_codes.first_that_applies(code, report(error, None))
    return code
