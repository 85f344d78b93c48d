"""What the user is told when a command fails."""

import traceback
from pathlib import Path

from gpufleet import __version__
from gpufleet.cli import exit_codes
from gpufleet.cli.console import say
from gpufleet.errors import FleetError, Uncertain, UsageError, explain


def report(error: Exception) -> int:
    if isinstance(error, FleetError):
        say(f"gpufleet: {error}")
    elif isinstance(error, OSError):
        say(f"gpufleet: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        say(f"gpufleet {__version__} has a bug: {explain(error)} (at {place}). Please report it.")
    if isinstance(error, UsageError):
        return exit_codes.USAGE
    return exit_codes.UNCERTAIN if isinstance(error, Uncertain) else exit_codes.FAILED
