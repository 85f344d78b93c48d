"""The part of a launch that spends money: it is sent once, and is in the journal before that."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import msgspec

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NeverStarted, NoCapacity, ProviderError, Rejected, Uncertain, explain
from gpufleet.fleet.actions.confirmation import price_text
from gpufleet.fleet.actions.launch.announcing import Announcer
from gpufleet.fleet.actions.launch.placement import describe_candidate
from gpufleet.fleet.actions.leasing import HOW_TO_ENFORCE
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.entries import Launch, Process
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.lease_notes import machine_note
from gpufleet.model import Launched, Node, Plan, job_id, node_id
from gpufleet.sdk.protocols import HandsOver, Launches, Progress
from gpufleet.tasks.ranking import Candidate
from gpufleet.tasks.request import LaunchRequest
from gpufleet.tasks.saving import dump_request
from gpufleet.text import as_arguments
from gpufleet.units import dollars

SUBMIT_SECONDS = 90
SEARCH_SECONDS = 60
HAND_OVER_SECONDS = 45 * 60
CLEAN_UP_SECONDS = 20  # for a provider to remove what a cancelled hand-over leaves half-made


@dataclass(frozen=True)
class Result:
    name: str
    target_ids: Sequence[str]  # its job, or its machines in order of rank
    launch_id: str
    candidate: Candidate

    @property
    def message(self) -> str:
        rent = "" if self.candidate.offer.owned else f", {price_text(self.candidate.rent_per_hour)}"
        return f"Launched {self.name}: {describe_candidate(self.candidate)}{rent}."


class Attempt:
    """One candidate, submitted once."""

    def __init__(
        self,
        source: Source,
        journal: Journal,
        notifier: Notifier,
        announcer: Announcer,
        clock: Clock,
        progress: Progress,
        deadline: Deadline,
    ) -> None:
        self._source, self._journal, self._notifier, self._clock = source, journal, notifier, clock
        self._announcer, self._progress, self._deadline = announcer, progress, deadline
        self.id = secrets.token_hex(6)

    def run(
        self,
        request: LaunchRequest,
        candidate: Candidate,
        plan: Plan,
        bundle: Path | None,
        check: Callable[[Sequence[Launch]], None],
    ) -> Result:
        """`check` sees the open launches just before this one joins them, and may raise."""
        self._deadline.check()
        self._candidate = candidate
        intent = self._intent(request, plan)
        if intent.carries_lease:
            plan = msgspec.structs.replace(plan, lease_note=machine_note(intent.lease_on(""), self.id))
        self._journal.begin_launch(intent, check)  # If this fails, nothing is sent.
        try:
            self._announce(plan)
            launched = self._submit(plan)
            identify = node_id if launched.kind == "node" else job_id
            keys = {identify(self._source.name, one.key): one.key for one in (launched, *launched.siblings)}
            if len(keys) < _machines(plan) and not (candidate.offer.pool and launched.kind == "node"):
                self._amend(machines=len(keys))  # A job, or a plugin without pools: one row may be all of it.
            with self._already_spent():
                self._journal.record_created(self.id, launched.kind, list(keys.values()))
            self._source.rows_wanted.set()
            name = plan.task.name if launched.siblings else launched.name
            result = Result(name, list(keys), self.id, candidate)
            self._announcer.created(plan, launched.kind, list(keys.values()), result.message)
            for warning in launched.warnings:
                self._notifier.notify(warning)
            self._hand_over(plan, launched, list(keys), bundle)
            self._announcer.handed_over(plan, self._source)
        finally:
            self._amend(process=None)
            self._source.rows_wanted.set()
        if launched.kind == "node" and (
            request.max_price is not None or plan.task.lease_seconds or plan.task.down
        ):
            # The listing also tells a lease when its machine was created.
            self._check_billed_rate(list(keys), math.inf if request.max_price is None else request.max_price)
            self._check_timer(plan, list(keys))
        return result

    def _announce(self, plan: Plan) -> None:
        try:
            self._announcer.before(plan, self._source)
        except Rejected as error:
            self._amend(state="refused", error=explain(error))
            raise

    def _submit(self, plan: Plan) -> Launched:
        provider = self._source.able_to(Launches, "launch")
        try:
            return self._source.call(
                lambda step: validated(provider.submit(plan, step), Launched, "submit"),
                self._deadline,
                SUBMIT_SECONDS,
            )
        except (NoCapacity, Rejected) as error:
            self._amend(state="refused", error=explain(error))
            raise
        except FleetError as error:
            self._amend(error=explain(error))
            if found := self._search(_machines(plan)):
                return found
            name, price = plan.task.name, self._candidate.rent_per_hour
            risk = (
                "It may exist" if plan.offer.owned else f"It may exist and be billing ({price_text(price)})"
            )
            cause = f"The launch of {name} on {self._source.name} has an unknown outcome: {explain(error)}"
            fix = f"{risk}. It was not sent again; gpufleet looks for launch {self.id} on every run."
            raise Uncertain(cause, fix) from error

    def _search(self, machines: int) -> Launched | None:
        """For all that the launch should have created. Any part of that is left to the journal."""
        self._progress(f"No clear answer from {self._source.name}; looking for the launch")
        with self._deadline.within(SEARCH_SECONDS) as searching:
            pause = 0.5
            while not searching.ended:
                with suppress(FleetError):
                    if len(rows := self._source.list_now(searching).find_launch(self.id)) >= machines:
                        first, *others = (
                            Launched(
                                kind="node" if isinstance(row, Node) else "job", key=row.key, name=row.name
                            )
                            for row in sorted(rows, key=lambda row: (len(row.name), row.name))
                        )
                        return msgspec.structs.replace(first, siblings=tuple(others))
                searching.wait(pause := min(10, pause * 2))
        return None

    def _hand_over(
        self, plan: Plan, launched: Launched, target_ids: Sequence[str], bundle: Path | None
    ) -> None:
        try:
            if isinstance(provider := self._source.provider, HandsOver):
                self._source.call(
                    lambda step: provider.hand_over(plan, launched, bundle, self._progress, step),
                    self._deadline,
                    HAND_OVER_SECONDS,
                    grace=CLEAN_UP_SECONDS,
                )
        except NeverStarted as error:
            self._amend(state="ended", ended_at=self._clock(), error=explain(error))
            raise
        except FleetError as error:
            self._amend(error=explain(error))
            if launched.kind == "job":
                raise ProviderError(
                    f"{launched.name} was created, but not started: {explain(error)}"
                ) from error
            cause = f"{launched.name} is rented, but its job may not have started: {explain(error)}"
            down = f"gpufleet down {as_arguments(*target_ids)}"
            fix = f"It bills {price_text(self._candidate.rent_per_hour)} until `{down}`."
            raise ProviderError(cause, fix) from error
        self._amend(handed_over=True, error=None)

    def _check_billed_rate(self, target_ids: Sequence[str], rent_limit: float) -> None:
        with suppress(FleetError):
            nodes = list(filter(None, map(self._source.list_now(self._deadline).nodes.get, target_ids)))
            if (billed := sum(node.cost_per_hour or 0 for node in nodes)) > rent_limit + 0.005:
                rate, limit = dollars(billed), dollars(rent_limit)
                message = (
                    f"{nodes[0].name} is billed at {rate}/h, more than was quoted and over your {limit}/h."
                )
                self._notifier.notify(f"{message} To end it: `gpufleet down {as_arguments(*target_ids)}`.")

    def _check_timer(self, plan: Plan, target_ids: Sequence[str]) -> None:
        listing = self._source.listing if plan.lease_timer and plan.task.lease_seconds else None
        for node in filter(None, map(listing.nodes.get, target_ids) if listing else ()):
            if not node.lease_timer:
                self._notifier.notify(f"The lease timer in {node.name} does not work yet. {HOW_TO_ENFORCE}")

    def _intent(self, request: LaunchRequest, plan: Plan) -> Launch:
        task, offer = plan.task, plan.offer
        scope = self._source.call(lambda _: self._source.read_scope(), self._deadline)
        return Launch(
            id=self.id,
            provider=offer.provider,
            account=scope.account,
            namespace=scope.namespace,
            name=task.name,
            at=self._clock(),
            rented=not offer.owned,
            gpu_model=offer.gpu_model,
            gpus=offer.gpus * task.nodes,
            region=offer.region,
            price_per_hour=self._candidate.price_per_hour,
            process=Process.current(),
            task_file=dump_request(request),
            lease_seconds=None if plan.enforces_own_lease else task.lease_seconds,
            deadline_at=self._clock() + timedelta(seconds=task.lease_seconds)
            if plan.enforces_own_lease and task.lease_seconds
            else None,
            down=task.down and not offer.owned,
            carries_lease=plan.carries_lease and bool(task.lease_seconds or task.down),
            lease_timer=plan.lease_timer,
            secret_names=tuple(task.secrets),
            uploads=task.uploads,
            actor=self._journal.user,
            has_outputs=bool(task.outputs),
            machines=_machines(plan),
        )

    def _amend(self, **changes: object) -> None:
        with self._already_spent():
            self._journal.amend_launch(self.id, **changes)

    @contextmanager
    def _already_spent(self) -> Iterator[None]:
        """Past the paid call, a failing disk must not hide its result. The next run has the intent."""
        try:
            yield
        except StateError as error:
            self._notifier.notify(f"The journal could not be updated. {error}")


def _machines(plan: Plan) -> int:
    return 1 if plan.offer.owned else plan.task.nodes
