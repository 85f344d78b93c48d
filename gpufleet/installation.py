"""A cache of facts about the installed packages, which take longer to find out than most commands to start.

It keeps to `os`, since `--help` uses it and pathlib is slow to import.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpufleet import __version__

SETTLED_SECONDS = 10  # An installer that changed a folder more recently may still be writing in it.


def remembered(
    name: str, find: Callable[[], Sequence[Sequence[str]]], *, fields: int
) -> Sequence[Sequence[str]]:
    """What `find` gave, until a folder on `sys.path` changes. No field may hold a tab or a line break."""
    changed_at = {}
    for folder in sys.path:
        with suppress(OSError):
            # Unlike the modification time, an image or an archive cannot set this one.
            changed_at[folder] = os.stat(folder or ".").st_ctime  # noqa: PTH116
    stamp = ascii((__version__, changed_at))
    cache = os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser("~/.cache")  # noqa: PTH111
    path = f"{cache}/gpufleet/{name}"
    with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:  # noqa: PTH123
        stored, *lines, end = file.read().split("\n")
        rows = [line.split("\t") for line in lines]
        if (stored, end) == (stamp, "end") and all(len(row) == fields for row in rows):
            return rows
    from pathlib import Path

    from gpufleet.storage import write_private_file

    is_settled = time.time() - max(changed_at.values(), default=0) >= SETTLED_SECONDS
    found = find()
    if is_settled:
        with suppress(OSError):
            write_private_file(Path(path), "\n".join([stamp, *map("\t".join, found), "end"]).encode())
    return found
