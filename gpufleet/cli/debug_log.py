"""`--debug`: what gpufleet's own loggers say, in a private file of bounded size, with secrets masked.

Libraries' loggers are left out, since they print headers and bodies.
"""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpufleet import __version__
from gpufleet.cli.console import say
from gpufleet.storage import Folders, make_private_folder
from gpufleet.text import plain_lines

FILE_NAME = "debug.log"
MAX_FILE_BYTES = 5 * 2**20  # Past this it becomes debug.log.1, in place of the one before.
MAX_ENTRY_CHARACTERS = 20_000


@contextmanager
def debug_log(arguments: Namespace) -> Iterator[Path | None]:
    """Yields the log's path, or None if there is none. The command runs either way."""
    path = _writable_path(arguments) if arguments.debug else None
    if path is None:
        yield None
        return
    logger, handler = logging.getLogger("gpufleet"), _PrivateFile(path)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # A plugin's own handler would not mask anything.
    # Not the arguments: `--env` or a command may hold a password that was never declared as a secret.
    python, command = sys.version.split()[0], arguments.command or "show"
    logger.debug("gpufleet %s, Python %s on %s: %s", __version__, python, sys.platform, command)
    try:
        yield path
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


def _writable_path(arguments: Namespace) -> Path | None:
    path = Folders.of_user(demo=arguments.demo).state / FILE_NAME
    try:
        make_private_folder(path.parent)
        _append(path, "")
    except OSError as error:
        say(f"warning: cannot write the debug log {path}: {error.strerror}")
        return None
    say(f"Debug log: {path}")
    return path


class _PrivateFile(logging.Handler):
    """Opens the file for each entry, so that two copies of gpufleet can share it and its rotation."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(name)s: %(message)s"))
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        # Masked before it is cut, or half of a secret could remain.
        entry = plain_lines(self.format(record))[:MAX_ENTRY_CHARACTERS]
        with suppress(OSError):  # A full disk must not fail the work that is being logged.
            # Indented, so that outside text cannot pass for an entry of its own.
            if _append(self._path, entry.replace("\n", "\n  ") + "\n") > MAX_FILE_BYTES:
                self._path.replace(f"{self._path}.1")


def _append(path: Path, text: str) -> int:
    """Returns the file's new size."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
        file.write(text.encode())
        return file.tell()
