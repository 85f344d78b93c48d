"""The protocols of a source that keeps a lease on the job or machine itself, where teammates see it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol, runtime_checkable

from gpufleet.deadline import Deadline
from gpufleet.model import Job, Target

__all__ = ["CarriesLeases", "LimitsLeases"]

# A timer in a machine waits this long after the lease has ended, so that an open gpufleet can save the log.
TIMER_GRACE_SECONDS = 120


@runtime_checkable
class CarriesLeases(Protocol):
    """For rows with `carries_lease`. A note is one line of ASCII, which listings give as `lease_note`.

    A machine's note has at most 256 characters, and no quotes or brackets.
    """

    def write_lease(self, target: Target, note: str, deadline: Deadline) -> None:
        """Raise `Rejected` if this login may not destroy the target, or that is gone or going.

        Raise `NotOffered` if it may destroy it but not write there: the lease is then kept elsewhere.
        """

    def read_lease(self, target: Target, deadline: Deadline) -> str | None:
        """From the source itself, and not from a cache."""


@runtime_checkable
class LimitsLeases(Protocol):
    def lease_notes(self, job: Job, expires_at: datetime | None) -> Sequence[str]:
        """For the confirmation of `set_lease`, in place of the usual words. It makes no request.

        Raise `Rejected` for a lease that the source is sure to refuse.
        """
