"""Picks the command, and turns whatever ends it into a message and an exit code."""

import importlib
import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from gpufleet.cli import exit_codes
from gpufleet.cli.arguments import parse_arguments

# Each is `module:function` in this package, and takes the fleet and the arguments.
_COMMANDS = {
    None: "show:show",
    "launch": "launch:launch",
    "logs": "logs:logs",
    "ssh": "manage:ssh",
    "down": "manage:down",
    "stop": "manage:stop",
    "start": "manage:start",
    "lease": "manage:lease",
    "reap": "manage:reap",
    "history": "history:history",
    "doctor": "doctor:doctor",
}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        code = _run(parse_arguments(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    except BrokenPipeError:
        # The reader has all that it wants, as with `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exit_codes.OK
    except Exception as error:
        from gpufleet.cli.failures import report

        return report(error)
    return code


def _run(arguments: Namespace) -> int:
    from gpufleet.cli.session import open_session

    module, _, function = _COMMANDS[arguments.command].partition(":")
    command = getattr(importlib.import_module(f"gpufleet.cli.{module}"), function)
    with open_session(arguments) as fleet:
        code: int = command(fleet, arguments)
    return code
