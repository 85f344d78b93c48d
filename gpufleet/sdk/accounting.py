"""The protocols of a source that keeps its own accounts."""

from datetime import datetime
from typing import Protocol, runtime_checkable

from gpufleet.deadline import Deadline
from gpufleet.model import Past, Stint, TimelineEvent

__all__ = ["Bills", "KeepsAccounts", "Past", "Recalls", "Stint", "TimelineEvent"]


@runtime_checkable
class Bills(Protocol):
    def billed(self, since: datetime, until: datetime, deadline: Deadline) -> float:
        """What the vendor charged for its machines in that time. `usage` shows it beside the estimate."""


@runtime_checkable
class KeepsAccounts(Protocol):
    def past(self, since: datetime, until: datetime, deadline: Deadline) -> Past:
        """All that was used and that happened in a time which gpufleet did not watch, of up to a month.

        Raise `NotOffered` if this source turns out to keep none: that time then stays unobserved.
        """


@runtime_checkable
class Recalls(Protocol):
    def recall(self, name: str, deadline: Deadline) -> bool:
        """Look for an ended job with this name or key that is no longer listed, and list it from now on."""
