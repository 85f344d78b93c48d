"""Whether the terminal can show more than ASCII."""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

# In the C locale, Python turns on its UTF-8 mode and overwrites LC_CTYPE with one of these.
_PYTHONS_OWN = ("C.UTF-8", "C.utf8", "UTF-8")


def wants_ascii(arguments: Namespace) -> bool:
    """The locale's name decides, since ssh passes on names that this machine may not have installed."""
    name = os.environ.get("LC_ALL") or _users_ctype() or os.environ.get("LANG") or ""
    _, _, charset = name.partition(".")
    charsets = filter(None, (charset, sys.stdout.encoding))
    return (
        bool(arguments.ascii) or name in ("C", "POSIX") or any("utf" not in one.lower() for one in charsets)
    )


def _users_ctype() -> str | None:
    ctype = os.environ.get("LC_CTYPE")
    if not (sys.flags.utf8_mode and ctype in _PYTHONS_OWN):
        return ctype
    with suppress(OSError):  # Linux keeps the environment as it was at the start.
        for variable in Path("/proc/self/environ").read_bytes().split(b"\0"):
            if variable.startswith(b"LC_CTYPE="):
                return os.fsdecode(variable.removeprefix(b"LC_CTYPE="))
    return None
