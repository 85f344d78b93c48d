"""Ending jobs and rented machines, and not calling them gone until their provider does."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, Rejected, explain
from gpufleet.fleet.actions.confirmation import Confirmation, Item, price_text, summarise
from gpufleet.fleet.collect.reconciling import doubt_about_absence
from gpufleet.fleet.collect.source import Listing
from gpufleet.fleet.fleet import Fleet, Notice
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Process, Teardown, TeardownCause, is_same
from gpufleet.model import Job, Node, Target
from gpufleet.sdk.protocols import ConfirmsTeardown, Progress, Terminates
from gpufleet.text import counted, plain
from gpufleet.threads import in_parallel

# With the listing before it, a command that cannot confirm still ends within two minutes.
CONFIRM_SECONDS = 85
LONGEST_PAUSE_SECONDS = 5
RESEND_AFTER_CHECKS = 8


@dataclass(frozen=True)
class Outcome:
    target: Target
    state: Literal["gone", "unconfirmed", "refused"]
    message: str


def confirm_teardown(fleet: Fleet, targets: Sequence[Target]) -> Confirmation:
    """Raises if any one target cannot be torn down, so that none is."""
    _require_removable(fleet, targets)
    items = [Item(target.name, summarise(target), teardown_notes(fleet, target)) for target in targets]
    if len(targets) == 1:
        return Confirmation(f"Tear down {targets[0].name}?", items)
    machines = sum(isinstance(target, Node) for target in targets)
    kinds = (("machine", machines), ("job", len(targets) - machines))
    return Confirmation(f"Tear down {' and '.join(counted(n, kind) for kind, n in kinds if n)}?", items)


def tear_down(
    fleet: Fleet,
    targets: Sequence[Target],
    progress: Progress,
    deadline: Deadline,
    *,
    cause: TeardownCause = "user",
    still_wanted: Callable[[], bool] = lambda: True,
) -> list[Outcome]:
    """All at once, each until it is confirmed gone, refused, or out of time."""
    _require_removable(fleet, targets)
    with deadline.within(CONFIRM_SECONDS) as limit:
        return in_parallel(
            lambda target: _Removal(fleet, target, cause, progress, limit).run(still_wanted), targets
        )


def teardown_notes(fleet: Fleet, target: Target) -> list[str]:
    source = fleet.sources[target.provider]
    with source.wrap_errors():
        notes = list(source.able_to(Terminates, "tear down").teardown_notes(target))
    if isinstance(target, Node):
        running = [job.name for job in fleet.jobs_on(target) if not job.finished]
        return [f"Ends what runs on it: {', '.join(running)}.", *notes] if running else notes
    return [*notes, *_machines_still_billing(fleet, target)]


def _require_removable(fleet: Fleet, targets: Sequence[Target]) -> None:
    fleet.require_writable("tear down")
    for target in targets:
        if "terminate" not in fleet.actions(target) and not _is_on_its_way_out(target):
            raise refusal(fleet, target)


def _is_on_its_way_out(target: Target) -> bool:
    """Then a teardown sends nothing, and only waits for it to be gone."""
    return target.status == "terminating" and (isinstance(target, Job) or target.rented)


def refusal(fleet: Fleet, target: Target) -> Rejected:
    """Why a target that lacks the action cannot be torn down, now or by a lease."""
    if isinstance(target, Node) and not target.rented:
        return Rejected(
            f"{target.name} is an owned node, which gpufleet never tears down", "Name a job on it."
        )
    if target.status == "terminating":
        return Rejected(f"{target.name} is already terminating")
    cause = f"{target.name} cannot be torn down from here" + (f" ({target.reason})" if target.reason else "")
    listing = fleet.sources[target.provider].listing
    if listing is None or listing.find(target.id) is None:
        return Rejected(cause, f"Try again once {target.provider} lists it, or use its own console.")
    machines = _rented_machines(fleet, target) if isinstance(target, Job) else []
    if machines:
        return Rejected(cause, f"Tear down its machine, {machines[0].id}.")
    return Rejected(cause, f"Ask its owner, {target.owner}." if target.owner else "")


def _rented_machines(fleet: Fleet, job: Job) -> list[Node]:
    listing = fleet.sources[job.provider].listing
    return (
        [node for node in listing.inventory.nodes if node.rented and node.id in job.nodes] if listing else []
    )


def _machines_still_billing(fleet: Fleet, job: Job) -> list[str]:
    return [
        f"The machine {node.name} stays, and still bills ({price_text(node.cost_per_hour)}). "
        f"To end it too, tear it down in Nodes, or run `gpufleet down {node.id}`."
        for node in _rented_machines(fleet, job)
    ]


class _Removal:
    def __init__(
        self, fleet: Fleet, target: Target, cause: TeardownCause, progress: Progress, deadline: Deadline
    ) -> None:
        self._fleet = fleet
        self._source = fleet.sources[target.provider]
        self._target = target
        self._progress = progress
        self._deadline = deadline
        self._notes = _machines_still_billing(fleet, target) if isinstance(target, Job) else []
        # A job on a rented machine has that machine's name.
        self._gone = f"The job {target.name} is gone." if self._notes else f"{target.name} is gone."
        self._entry = self._new_entry(cause)
        self._accepted = "terminate" not in target.actions  # the provider has taken a request
        self._may_have_arrived = self._accepted
        self._obstacle = "no answer"

    def run(self, still_wanted: Callable[[], bool]) -> Outcome:
        entry, journal = self._entry, self._fleet.journal
        with self._journal_optional():
            journal.put(entry)
        outcome = self._pursue(still_wanted)
        with self._journal_optional():
            if outcome.state == "gone":
                journal.record_gone(entry, self._fleet.clock())
            else:
                journal.amend(Teardown, entry.id, state=outcome.state, error=self._obstacle, process=None)
        self._fleet.pollers[self._source.name].hurry_rows()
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
                return Outcome(self._target, "gone", plain(" ".join([self._gone, *self._notes])))
            self._progress(f"Waiting for {name} to go: {self._obstacle}")
            checks += 1
            if checks % RESEND_AFTER_CHECKS == 0 and not self._is_terminating():
                self._accepted = "terminate" not in self._target.actions
            if not self._deadline.wait(min(LONGEST_PAUSE_SECONDS, 0.25 * 1.5**checks)):
                return self._unconfirmed()

    def _request(self) -> bool:
        """False if the provider refused, and no earlier request can have arrived either."""
        self._progress(f"Tearing down {self._target.name}")
        provider = self._source.able_to(Terminates, "tear down")
        try:
            notes = self._source.call(
                lambda step: [str(note) for note in provider.terminate(self._target, step) or ()],
                self._deadline,
            )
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
        return Outcome(self._target, "refused", f"{self._target.name} was not torn down: {self._obstacle}")

    def _unconfirmed(self) -> Outcome:
        target = self._target
        if isinstance(target, Node):
            risk = f"It may still be billing ({price_text(target.cost_per_hour)})"
        else:
            risk = "It may still hold its GPUs"
        message = f"The teardown of {target.name} is unconfirmed: {self._obstacle.rstrip('.')}. {risk}."
        return Outcome(
            target, "unconfirmed", f"{message} Check it, or run `gpufleet down {target.id}` again."
        )

    def _new_entry(self, cause: TeardownCause) -> Teardown:
        target, listing = self._target, self._source.listing
        if isinstance(target, Job):
            gpus, region, hosts = target.gpus, None, target.nodes
        else:
            gpus, region, hosts = None if target.cards is None else len(target.cards), target.region, ()
        return Teardown(
            id=secrets.token_hex(6),
            provider=target.provider,
            account=listing.account if listing else "",
            name=target.name,
            at=self._fleet.clock(),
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
            self._fleet.notify(Notice(f"The teardown of {self._target.name} is not in the journal. {error}"))
