"""A timer in a rented machine, which obeys the lease that is written on that machine."""

import re
from pathlib import Path

from gpufleet.sdk.leases import TIMER_GRACE_SECONDS
from gpufleet.sdk.ssh.session import assignments

__all__ = ["guest_script", "timer_script"]


def guest_script(path: Path, **variables: object) -> str:
    """Without comments and indentation, since vendors take only a few KB."""
    return assignments(**variables) + re.sub(r"(?m)^ *(#.*)?\n|^ +", "", path.read_text(encoding="utf-8"))


def timer_script(functions: str) -> str:
    """A shell script for root, which never returns. `functions` defines two.

    `read_note` asks the vendor, and fails unless the answer would hold a note if there were one. It sets
    `note`, `reply` (with its HTTP headers), `machine` (the key) and `launch` (its id; empty in a copy).
    `end_machine` destroys the machine.
    """
    return functions + guest_script(Path(__file__).with_suffix(".sh"), grace=TIMER_GRACE_SECONDS)
