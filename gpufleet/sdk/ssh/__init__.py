"""Linux machines reached through the system's `ssh`, with nothing installed on them.

This module only validates names, so that a plugin's settings can import it at start-up. The public modules:

connection  run scripts and shells on a host
keys        log in to a rented machine
probe       read a host's GPUs, processes and jobs
jobs        start, tail and end a job on a host
"""

import re

__all__ = ["is_host_name", "is_user_name"]

_HOST_NAME = re.compile(r"[\w.:][\w.:%@+=-]*")
_USER_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def is_host_name(name: str) -> bool:
    """False for a name that ssh would read as an option, or a ProxyCommand as shell syntax."""
    return _HOST_NAME.fullmatch(name) is not None


def is_user_name(name: str) -> bool:
    return _USER_NAME.fullmatch(name) is not None
