"""Ending jobs and rented machines, and waiting until their provider says that they are gone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, Rejected, explain
from gpufleet.fleet.actions.confirmation import Outcome, price_text
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.reconciling import doubt_about_absence
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Process, Teardown, TeardownCause, is_same
from gpufleet.fleet.store.journal import Journal
from gpufleet.model import Job, Node, Target
from gpufleet.sdk.actions import ActionSpec
from gpufleet.sdk.protocols import ConfirmsTeardown, Progress
from gpufleet.text import as_arguments, plain, plain_name

# With the listing before it, a command that cannot confirm still ends within two minutes.
CONFIRM_SECONDS = 85
LONGEST_PAUSE_SECONDS = 5
RESEND_AFTER_CHECKS = 8


def rented_machines(source: Source, target: Target) -> list[Node]:
    """Those that a job is on."""
    nodes = map(source.listing.nodes.get, target.nodes) if source.listing and isinstance(target, Job) else ()
    return [node for node in nodes if node and node.rented]


def machines_still_billing(source: Source, target: Target) -> list[str]:
    return [
        f"The machine {node.name} stays, and still bills ({price_text(node.cost_per_hour)}). "
        f"To end it too, tear it down in Nodes, or run `gpufleet down {as_arguments(node.id)}`."
        for node in rented_machines(source, target)
    ]


class Removal:
    """One action that `removes` its target: journalled first, and sent until the target is gone."""

    def __init__(
        self,
        spec: ActionSpec,
        target: Target,
        source: Source,
        journal: Journal,
        notifier: Notifier,
        progress: Progress,
    ) -> None:
        self._spec, self._target, self._source = spec, target, source
        self._journal, self._notifier = journal, notifier
        self._progress = progress
        self._notes = machines_still_billing(source, target)
        # A job on a rented machine has that machine's name.
        self._gone = f"The job {target.name} is gone." if self._notes else f"{target.name} is gone."
        self._accepted = spec.name not in target.actions  # the provider has taken a request
        self._may_have_arrived = self._accepted
        self._obstacle = "no answer"

    def run(
        self, cause: TeardownCause, clock: Clock, still_wanted: Callable[[], bool], deadline: Deadline
    ) -> Outcome:
        self._entry = entry = self._new_entry(cause, clock())
        with self._journal_optional():
            self._journal.put(entry)
        with deadline.within(CONFIRM_SECONDS) as self._deadline:
            outcome = self._pursue(still_wanted)
        with self._journal_optional():
            if outcome.state == "gone":
                self._journal.record_gone(entry, clock())
            else:
                self._journal.amend(
                    Teardown, entry.id, state=outcome.state, error=self._obstacle, process=None
                )
        return outcome

    def _pursue(self, still_wanted: Callable[[], bool]) -> Outcome:
        name, checks = self._target.name, 0
        while True:
            if not self._accepted:
                if not still_wanted():
                    self._obstacle = "its lease was changed"
                    return self._unconfirmed() if self._may_have_arrived else self._refused()
                if not self._request():
                    return self._refused()
            if self._is_gone():
                return Outcome(name, "gone", plain(" ".join([self._gone, *self._notes])))
            self._progress(f"Waiting for {name} to go: {self._obstacle}")
            checks += 1
            if checks % RESEND_AFTER_CHECKS == 0 and not self._is_terminating():
                self._accepted = self._spec.name not in self._target.actions
            if not self._deadline.wait(min(LONGEST_PAUSE_SECONDS, 0.25 * 1.5**checks)):
                return self._unconfirmed()

    def _request(self) -> bool:
        """False if the provider refused, and no earlier request can have arrived either."""
        self._progress(f"Tearing down {self._target.name}")
        try:
            notes = self._source.run(self._spec, self._target, self._progress, self._deadline)
        except Rejected as error:
            self._obstacle = explain(error)
            return self._may_have_arrived
        except FleetError as error:
            self._obstacle = explain(error)
        else:
            self._accepted = True
            self._notes += [note for note in notes if note not in self._notes]
        self._may_have_arrived = True
        return True

    def _is_gone(self) -> bool:
        source, target = self._source, self._target
        try:
            if isinstance(provider := source.provider, ConfirmsTeardown):
                left = source.call(lambda step: provider.remains(target, step), self._deadline)
            else:
                left = self._remains_in(source.list_now(self._deadline))
        except FleetError as error:
            if not self._deadline.ended:
                self._obstacle = explain(error)
            return False
        if left and self._accepted:
            self._obstacle = plain(left)
        self._accepted |= self._is_terminating()  # An answer was lost, but the request took effect.
        return left is None

    def _remains_in(self, listing: Listing) -> str | None:
        found = listing.find(self._target.id) if listing.account == self._entry.account else None
        if found and is_same(found, self._target.created_at):
            return f"it is still listed, as {found.raw_status or found.status}"
        return doubt_about_absence(self._entry, listing)

    def _is_terminating(self) -> bool:
        found = self._source.listing.find(self._target.id) if self._source.listing else None
        return found is not None and found.status == "terminating"

    def _refused(self) -> Outcome:
        return Outcome(
            self._target.name, "refused", f"{self._target.name} was not torn down: {self._obstacle}"
        )

    def _unconfirmed(self) -> Outcome:
        target = self._target
        if isinstance(target, Node):
            risk = f"It may still be billing ({price_text(target.cost_per_hour)})"
        else:
            risk = "It may still hold its GPUs"
        message = f"The teardown of {target.name} is unconfirmed: {self._obstacle.rstrip('.')}. {risk}."
        return Outcome(
            target.name,
            "unconfirmed",
            f"{message} Check it, or run `gpufleet {self._spec.command} {as_arguments(target.id)}` again.",
        )

    def _new_entry(self, cause: TeardownCause, now: datetime) -> Teardown:
        target, listing = self._target, self._source.listing
        if isinstance(target, Job):
            gpus, region, hosts = target.gpus, None, target.nodes
        else:
            gpus, region, hosts = None if target.cards is None else len(target.cards), target.region, ()
        return Teardown(
            id=os.urandom(6).hex(),
            provider=target.provider,
            account=listing.account if listing else "",
            name=plain_name(target.name),
            at=now,
            rented=isinstance(target, Node),
            gpu_model=target.gpu_model,
            gpus=gpus,
            region=region,
            hosts=hosts,
            price_per_hour=target.cost_per_hour,
            target=target.id,
            key=target.key,
            target_created_at=target.created_at,
            cause=cause,
            process=Process.current(),
        )

    @contextmanager
    def _journal_optional(self) -> Iterator[None]:
        """A full disk must not keep anyone from stopping a machine that bills."""
        try:
            yield
        except StateError as error:
            self._notifier.notify(f"The teardown of {self._target.name} is not in the journal. {error}")
