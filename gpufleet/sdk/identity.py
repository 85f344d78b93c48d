"""Who is launching, for providers to record as the owner."""

import getpass

from gpufleet.text import plain


def login_name() -> str | None:
    try:
        return plain(getpass.getuser())
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return None
