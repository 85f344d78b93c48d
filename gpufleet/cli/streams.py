"""Standard streams that may be closed, full, or read by something that stops reading."""

import io
import os
import sys
from contextlib import AbstractContextManager, redirect_stdout


def prepare_streams() -> None:
    """Fill the place of each closed stream, or the next file to be opened would take it."""
    # Writing to a closed stdout must still fail, so its stand-in is open only for reading.
    stand_ins = (("stdin", os.O_RDONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w"))
    for name, access, mode in stand_ins:
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, access)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def write_utf8() -> None:
    """For a format that programs read, whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def only_data_on_stdout() -> AbstractContextManager[object]:
    """Around plugins' code, whose stray `print` would spoil the JSON."""
    return redirect_stdout(sys.stderr)


def write_output(text: str = "") -> None:
    """Write and flush. A reader that has all it wants, as with `| head`, is no failure."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard(sys.stdout.fileno())
    except OSError as error:
        _discard(sys.stdout.fileno())
        raise OSError(error.errno, f"Cannot write the output: {error.strerror}") from None


def finish_messages() -> None:
    """Messages that nobody can read do not change the exit code."""
    try:
        sys.stderr.flush()
    except OSError:
        _discard(sys.stderr.fileno())


def _discard(descriptor: int) -> None:
    """Python flushes again as it exits, and would turn a second failure into exit code 120."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123 - pathlib is slow to import, for `--help`.
        os.dup2(nowhere.fileno(), descriptor)
