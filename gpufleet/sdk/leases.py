"""The protocols of a source that keeps a lease on the job itself, where teammates see it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol, runtime_checkable

from gpufleet.deadline import Deadline
from gpufleet.model import Job

__all__ = ["CarriesLeases", "LimitsLeases"]


@runtime_checkable
class CarriesLeases(Protocol):
    """For jobs with `carries_lease`. A note is one line of ASCII, which listings give as `lease_note`."""

    def write_lease(self, job: Job, note: str, deadline: Deadline) -> None:
        """Raise `Rejected` if this login may not destroy the job, or the job is gone or going.

        Raise `NotOffered` if it may destroy the job but not write there: the lease is then kept elsewhere.
        """

    def read_lease(self, job: Job, deadline: Deadline) -> str | None:
        """From the source itself, and not from a cache."""


@runtime_checkable
class LimitsLeases(Protocol):
    def lease_notes(self, job: Job, expires_at: datetime | None) -> Sequence[str]:
        """For the confirmation of `set_lease`, in place of the usual words. It makes no request.

        Raise `Rejected` for a lease that the source is sure to refuse.
        """
