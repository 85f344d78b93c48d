"""The half of a launch that spends money: one machine at most, and none unknown to the journal."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NoCapacity, ProviderError, Rejected, Uncertain, explain
from gpufleet.fleet.actions.confirmation import price_text
from gpufleet.fleet.actions.placing import (
    Placement,
    describe_candidate,
    fetch_quotes,
    new_launch_id,
    place,
    plan_launch,
    preview,
    refuse_a_double,
)
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validate_launched
from gpufleet.fleet.fleet import Fleet, Notice
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Launch, Process
from gpufleet.model import Launched, Node, Plan, Task, job_id, node_id
from gpufleet.sdk.protocols import HandsOver, Launches, Progress
from gpufleet.tasks.bundle import pack
from gpufleet.tasks.placement import Candidate
from gpufleet.tasks.request import LaunchRequest, dump_request
from gpufleet.threads import in_parallel
from gpufleet.units import dollars

QUOTE_LASTS = timedelta(seconds=60)
WAIT_POLL_SECONDS = 20
SUBMIT_SECONDS = 90
SEARCH_SECONDS = 60
HAND_OVER_SECONDS = 45 * 60
CLEAN_UP_SECONDS = 20  # for a provider to remove what a cancelled hand-over leaves half-made


@dataclass(frozen=True)
class Result:
    name: str
    target_id: str
    launch_id: str
    candidate: Candidate

    @property
    def message(self) -> str:
        rent = "" if self.candidate.offer.owned else f", {price_text(self.candidate.rent_per_hour)}"
        return f"Launched {self.name}: {describe_candidate(self.candidate)}{rent}."


def launch(fleet: Fleet, placement: Placement, progress: Progress, deadline: Deadline) -> Result:
    """Launch what `confirm_launch` described. `Uncertain` means that something may be billing."""
    fleet.require_writable("launch")
    task = preview(fleet, placement).task
    refuse_a_double(fleet, task.name, fleet.journal.reload().launches)
    with _bundle_of(task, progress, deadline) as bundle:
        current = placement
        if _has_old_quotes(fleet, placement):
            progress("Checking the price")
            current = _place_again(fleet, placement, deadline)
        while True:
            refusals: list[str] = []
            for candidate in filter(placement.allows, current.candidates):
                attempt = _Attempt(fleet, placement.request, candidate, progress, deadline)
                try:
                    return attempt.run(bundle)
                except NoCapacity as error:
                    refusals.append(f"  {describe_candidate(candidate)}: {explain(error)}")
                    progress(f"No room for {describe_candidate(candidate)}")
            if not placement.wait:
                raise _nothing_launched(current, placement.rent_limit, refusals)
            progress(f"Waiting for room for {task.name}")
            deadline.sleep(WAIT_POLL_SECONDS, "capacity")
            _list_all(fleet, deadline)
            current = _place_again(fleet, placement, deadline)


def recent_launches(fleet: Fleet, limit: int = 20) -> list[Launch]:
    """Newest first, one per distinct task. `parse_request` reads their `task_file`."""
    distinct: dict[str, Launch] = {}
    for entry in reversed(fleet.journal.entries(Launch)):
        distinct.setdefault(entry.task_file, entry)
    return list(distinct.values())[:limit]


@contextmanager
def _bundle_of(task: Task, progress: Progress, deadline: Deadline) -> Iterator[Path | None]:
    if not task.uploads:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="gpufleet-") as scratch:
        yield pack(task, Path(scratch), progress, deadline)


def _has_old_quotes(fleet: Fleet, placement: Placement) -> bool:
    """The user may have sat at the question for an hour."""
    now = fleet.clock()
    rentals = (one.offer for one in placement.candidates if not one.offer.owned and placement.allows(one))
    return any(now - (offer.as_of or now) > QUOTE_LASTS for offer in rentals)


def _list_all(fleet: Fleet, deadline: Deadline) -> None:
    def attempt(source: Source) -> None:
        with suppress(FleetError):  # The source keeps the error, which rules it out.
            source.list_now(deadline)

    in_parallel(attempt, fleet.sources.values())


def _place_again(fleet: Fleet, placement: Placement, deadline: Deadline) -> Placement:
    fetch_quotes(fleet, placement.request, deadline)
    return replace(placement, ranking=place(fleet, placement.request, fleet.snapshot()).ranking)


def _nothing_launched(placement: Placement, limit: float, refusals: Sequence[str]) -> NoCapacity:
    lines = ["Nothing was launched:", *(refusals or ["  the offer is no longer there at that price"])]
    dearer = [one for one in placement.candidates if one.rent_per_hour is not None and not one.within(limit)]
    if dearer:
        rent = math.ceil((dearer[0].rent_per_hour or 0) * 100 - 1e-6) / 100
        lines.append(
            f"Next is {describe_candidate(dearer[0])}, over the {dollars(limit)}/h that you confirmed. "
            f"Allow it with --max-price {rent:.2f}."
        )
    return NoCapacity("\n".join(lines))


class _Attempt:
    """One candidate, submitted once."""

    def __init__(
        self,
        fleet: Fleet,
        request: LaunchRequest,
        candidate: Candidate,
        progress: Progress,
        deadline: Deadline,
    ) -> None:
        self._fleet = fleet
        self._source = fleet.sources[candidate.offer.provider]
        self._request = request
        self._candidate = candidate
        self._progress = progress
        self._deadline = deadline
        self._id = new_launch_id()

    def run(self, bundle: Path | None) -> Result:
        plan = plan_launch(self._fleet, self._candidate.task, self._candidate.offer, self._id)
        self._deadline.check()
        self._progress(f"Launching {plan.task.name}: {describe_candidate(self._candidate)}")
        check = partial(refuse_a_double, self._fleet, plan.task.name)
        self._fleet.journal.begin_launch(self._intent(plan), check)  # If this fails, nothing is sent.
        try:
            launched = self._submit(plan)
            target_id = (node_id if launched.kind == "node" else job_id)(self._source.name, launched.key)
            with self._already_spent():
                self._fleet.journal.record_created(self._id, target_id, launched.key)
            self._fleet.pollers[self._source.name].hurry_rows()
            self._hand_over(plan, launched, target_id, bundle)
        finally:
            self._amend(process=None)
            self._fleet.pollers[self._source.name].hurry_rows()
        if launched.kind == "node" and self._request.max_price is not None:
            self._check_billed_rate(target_id, self._request.max_price)
        return Result(launched.name, target_id, self._id, self._candidate)

    def _submit(self, plan: Plan) -> Launched:
        provider = self._source.able_to(Launches, "launch")
        try:
            return self._source.call(
                lambda step: validate_launched(provider.submit(plan, step)), self._deadline, SUBMIT_SECONDS
            )
        except (NoCapacity, Rejected) as error:
            self._amend(state="refused", error=explain(error))
            raise
        except FleetError as error:
            self._amend(error=explain(error))
            if found := self._search():
                return found
            name, price = plan.task.name, self._candidate.rent_per_hour
            risk = (
                "It may exist" if plan.offer.owned else f"It may exist and be billing ({price_text(price)})"
            )
            cause = f"The launch of {name} on {self._source.name} has an unknown outcome: {explain(error)}"
            fix = f"{risk}. It was not sent again; gpufleet looks for launch {self._id} on every run."
            raise Uncertain(cause, fix) from error

    def _search(self) -> Launched | None:
        self._progress(f"No clear answer from {self._source.name}; looking for the launch")
        with self._deadline.within(SEARCH_SECONDS) as searching:
            pause = 0.5
            while not searching.ended:
                with suppress(FleetError):
                    if found := self._source.list_now(searching).find_launch(self._id):
                        is_machine = isinstance(found, Node)
                        return Launched(kind="node" if is_machine else "job", key=found.key, name=found.name)
                searching.wait(pause := min(10, pause * 2))
        return None

    def _hand_over(self, plan: Plan, launched: Launched, target_id: str, bundle: Path | None) -> None:
        try:
            if isinstance(provider := self._source.provider, HandsOver):
                self._source.call(
                    lambda step: provider.hand_over(plan, launched, bundle, self._progress, step),
                    self._deadline,
                    HAND_OVER_SECONDS,
                    grace=CLEAN_UP_SECONDS,
                )
        except FleetError as error:
            self._amend(error=explain(error))
            if launched.kind == "job":
                raise ProviderError(
                    f"{launched.name} was created, but not started: {explain(error)}"
                ) from error
            cause = f"{launched.name} is rented, but its job may not have started: {explain(error)}"
            fix = f"It bills {price_text(self._candidate.rent_per_hour)} until `gpufleet down {target_id}`."
            raise ProviderError(cause, fix) from error
        self._amend(handed_over=True, error=None)

    def _check_billed_rate(self, target_id: str, rent_limit: float) -> None:
        with suppress(FleetError):
            node = self._source.list_now(self._deadline).find(target_id)
            if node and node.cost_per_hour is not None and node.cost_per_hour > rent_limit + 0.005:
                rate, limit = dollars(node.cost_per_hour), dollars(rent_limit)
                message = f"{node.name} is billed at {rate}/h, more than was quoted and over your {limit}/h."
                self._fleet.notify(Notice(f"{message} To end it: `gpufleet down {target_id}`."))

    def _intent(self, plan: Plan) -> Launch:
        task, offer = plan.task, plan.offer
        return Launch(
            id=self._id,
            provider=offer.provider,
            account=self._source.call(lambda _: self._source.provider.account(), self._deadline),
            name=task.name,
            at=self._fleet.clock(),
            rented=not offer.owned,
            gpu_model=offer.gpu_model,
            gpus=offer.gpus * task.nodes,
            region=offer.region,
            price_per_hour=self._candidate.price_per_hour,
            process=Process.current(),
            task_file=dump_request(self._request),
            lease_seconds=None if plan.enforces_own_lease else task.lease_seconds,
            down=task.down and not offer.owned,
            secret_names=tuple(task.secrets),
        )

    def _amend(self, **changes: object) -> None:
        with self._already_spent():
            self._fleet.journal.amend(Launch, self._id, **changes)

    @contextmanager
    def _already_spent(self) -> Iterator[None]:
        """Past the paid call, a failing disk must not hide its result. The next run has the intent."""
        try:
            yield
        except StateError as error:
            self._fleet.notify(Notice(f"The journal could not be updated. {error}"))
