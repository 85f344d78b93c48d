"""One action on one target: how far it has got, and what the user is told of it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NoCapacity, Rejected, TimedOut, Uncertain, UsageError, explain
from gpufleet.fleet.actions.confirmation import Outcome, price_text
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.store.entries import Lease, Teardown
from gpufleet.model import Node, Replica, Target
from gpufleet.sdk.actions import ActionCall, ActionSpec, Progress
from gpufleet.text import as_arguments, plain


class Particulars(NamedTuple):
    """What the user gave beside the targets. The fields are `ActionCall`'s."""

    replica: Replica | None = None
    reason: str = ""
    patient: bool = False

    def call(self, target: Target, deadline: Deadline, progress: Progress) -> ActionCall:
        return ActionCall(target, deadline, progress, self.replica, self.reason, self.patient)


NO_PARTICULARS = Particulars()


class Operation(msgspec.Struct, eq=False):
    """Only its queue changes it."""

    spec: ActionSpec
    target: Target
    source: Source
    deadline: Deadline
    progress: Progress = lambda step, fraction=None: None
    particulars: Particulars = NO_PARTICULARS
    is_withdrawn: Callable[[], bool] = bool  # the user has cancelled it, so it is not left for `reap`
    entry: Teardown | None = None  # of an action that removes its target
    lease: Lease | None = None  # it is sent only while this stands
    why: str = ""  # where the user did not order it just now
    before_sending: Callable[[Deadline], None] = lambda deadline: None
    on_end: Callable[[Outcome], None] = lambda outcome: None
    notes: list[str] = []
    gone: str = ""  # how to say that it is
    outcome: Future[Outcome] = msgspec.field(default_factory=Future)
    submitted_at: float = msgspec.field(default_factory=time.monotonic)
    due: bool = True  # a request is to be sent
    asked: bool = False  # one may have arrived
    accepted: bool = False  # the provider has taken one
    obstacle: str = ""
    checks: int = 0
    batch_size: int = 1

    def run(self, deadline: Deadline) -> list[str]:
        self.before_sending(deadline)
        return self.source.run(self.spec, self.particulars.call(self.target, deadline, self.progress))

    def is_gone(self) -> Outcome:
        gone = self.gone or f"{self.target.name} is gone."
        return Outcome(self.target.name, "gone", plain(" ".join([gone, *self.notes])))

    def is_done(self) -> Outcome:
        target = self.target
        accepted = f"{target.provider} has accepted the request to {self.spec.verb} {target.name}."
        return Outcome(target.name, "done", plain(" ".join(self.notes)) or accepted)

    def has_failed(self, error: FleetError) -> Outcome:
        """For an action that is not sent twice."""
        target, verb = self.target, self.spec.verb
        if isinstance(error, Uncertain | TimedOut):
            rented = isinstance(target, Node) and target.rented
            risk = "It may be running and billing: check" if rented else "Check"
            cause = f"The {verb} of {target.name} has an unknown outcome: {explain(error).rstrip('.')}"
            return Outcome(target.name, "unconfirmed", f"{cause}. {risk} its status.")
        refused = isinstance(error, Rejected | NoCapacity | UsageError)
        message = f"Cannot {verb} {(self.particulars.replica or target).name}: {explain(error)}"
        return Outcome(target.name, "refused" if refused else "failed", message)

    def is_refused(self) -> Outcome:
        return Outcome(self.target.name, "refused", f"{self.target.name} was not torn down: {self.obstacle}")

    def is_unfinished(self) -> Outcome:
        target, command = self.target, f"`gpufleet {self.spec.command} {as_arguments(self.target.id)}`"
        if not self.asked:
            why = "it was cancelled" if self.deadline.cancelled else self.obstacle or "time ran out"
            cause = f"{target.provider} was not asked to {self.spec.verb} {target.name}: {why.rstrip('.')}"
            bills = isinstance(target, Node) and target.rented and self.spec.destroys
            risk = f" It may still be billing ({price_text(target.cost_per_hour)})." if bills else ""
            return Outcome(target.name, "unasked", f"{cause}.{risk} Run {command} again.")
        if isinstance(target, Node):
            risk = f"It may still be billing ({price_text(target.cost_per_hour)})"
        else:
            risk = "It may still hold its GPUs"
        by_reap = ": `gpufleet reap` and dashboards do that too" if self.entry and not self.lease else ""
        cause = f"The teardown of {target.name} is unconfirmed: {self.obstacle.rstrip('.') or 'no answer'}"
        return Outcome(
            target.name, "unconfirmed", f"{cause}. {risk}. Check it, or run {command} again{by_reap}."
        )
