"""What the user is told when a command fails."""

import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpufleet import __version__
from gpufleet.cli import exit_codes
from gpufleet.cli.console import say
from gpufleet.errors import FleetError, Uncertain, UsageError, explain

_log = logging.getLogger(__name__)


def report(error: BaseException, log_file: Path | None) -> int:
    """Say what went wrong, and return the exit code for it."""
    _log.debug("failed", exc_info=error)
    if isinstance(error, FleetError):
        say(f"gpufleet: {error}")
    elif isinstance(error, OSError):
        say(f"gpufleet: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        evidence = log_file or "the log that --debug writes"
        say(f"gpufleet {__version__} has a bug: {explain(error)} (at {place}).")
        say(f"Please report it, with {evidence}.")
    if isinstance(error, UsageError):
        return exit_codes.USAGE
    return exit_codes.UNCERTAIN if isinstance(error, Uncertain) else exit_codes.FAILED


@contextmanager
def threads_reported(log_file: Path | None) -> Iterator[None]:
    """Python's own report of a thread's crash would not mask secrets."""

    def report_crash(crash: threading.ExceptHookArgs) -> None:
        if isinstance(crash.exc_value, Exception):
            report(crash.exc_value, log_file)

    before, threading.excepthook = threading.excepthook, report_crash
    try:
        yield
    finally:
        threading.excepthook = before
