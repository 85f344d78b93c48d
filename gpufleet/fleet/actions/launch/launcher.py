"""Placing a task, confirming it, and trying its candidates in turn until one takes it."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from gpufleet.config import Buckets
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NoCapacity, NotOffered, Rejected, explain
from gpufleet.fleet.actions.confirmation import Confirmation, Item, price_text
from gpufleet.fleet.actions.launch.announcing import Announcer
from gpufleet.fleet.actions.launch.attempt import Attempt, Result
from gpufleet.fleet.actions.launch.names import LaunchNames
from gpufleet.fleet.actions.launch.placement import Placement, describe_candidate, masked_request
from gpufleet.fleet.actions.leasing import Leases
from gpufleet.fleet.actions.row_actions import RowActions
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.workdirs import Sent, Workdirs
from gpufleet.model import Offer, Plan, Snapshot, Task
from gpufleet.scratch import scratch_folder
from gpufleet.sdk.protocols import Launches, MountsVolumes, Progress, Sells
from gpufleet.sdk.reach import Attaches, KeepsFiles
from gpufleet.tasks.bundle import pack, stamps
from gpufleet.tasks.file_mounts import bucket_warnings, with_stores
from gpufleet.tasks.policy import Policy, apply_policy
from gpufleet.tasks.ranking import NO_NODE_HAS, Candidate, rank
from gpufleet.tasks.request import LaunchRequest
from gpufleet.text import plain
from gpufleet.threads import in_parallel
from gpufleet.units import dollars

QUOTE_LASTS = timedelta(seconds=60)
WAIT_POLL_SECONDS = 20
FAULT_SECONDS = 3
MOST_ROUNDS_REFUSED = 3  # in which every place is forbidden, before --wait gives up

R = TypeVar("R")


class Launcher:
    def __init__(
        self,
        collector: Collector,
        journal: Journal,
        actions: RowActions,
        leases: Leases,
        policy: Policy,
        notifier: Notifier,
        workdirs: Workdirs,
        buckets: Buckets,
        announcer: Announcer,
    ) -> None:
        self._workdirs, self._buckets, self._announcer = workdirs, buckets, announcer
        self._collector, self._journal, self._actions = collector, journal, actions
        self._leases, self._policy, self._notifier = leases, policy, notifier
        self._names = LaunchNames(collector, journal)

    def fetch_quotes(self, request: LaunchRequest, deadline: Deadline) -> None:
        """Live prices and stock for the sizes in this request, and where its volumes are."""
        if names := sorted(set(request.tasks[0].volumes.values())):
            mounting = [
                it for it in self._collector.sources.values() if it.can(MountsVolumes) and not it.error
            ]
            in_parallel(partial(self._look_for_volumes, names, deadline), mounting)
        sizes = sorted({math.ceil(task.gpus) for task in request.tasks})
        sellers = [
            source for source in self._collector.sources.values() if source.can(Sells) and not source.error
        ]

        def quote(source: Source) -> None:
            for size in sizes:
                source.quote(deadline, size or None)

        in_parallel(quote, sellers)

    def look_for_faults(self) -> None:
        """A scheduler may go on handing out a card that only its readings show to be dead."""
        sources = self._collector.sources.values()
        self._collector.read_load(FAULT_SECONDS, [it.name for it in sources if it.schedules and not it.error])

    def place(self, request: LaunchRequest, snapshot: Snapshot, *, wait: bool = False) -> Placement:
        """Makes no request, so a form can call it on every key. Raises `Rejected` if the policy does."""
        tasks = tuple(with_stores(task, self._buckets) for task in request.tasks)
        allowed = apply_policy(msgspec.structs.replace(request, tasks=tasks), self._policy)
        return Placement(allowed, rank(allowed, snapshot, self._policy, self._plan, self._ask), wait)

    def preview(self, placement: Placement) -> Plan:
        """The plan for the expected candidate, or `NoCapacity` with every provider's reason."""
        if (candidate := placement.expected) is None:
            reasons = [f"  {ruled.provider}: {ruled.reason}" for ruled in placement.ranking.ruled_out]
            if not self._collector.sources:
                raise NoCapacity(
                    "There is no provider to launch on", "Run `gpufleet doctor` to see how to add one."
                )
            hint = ["Add --wait to launch as soon as there is room."] if placement.ranking.sold_out else []
            if any(ruled.reason.startswith(NO_NODE_HAS) for ruled in placement.ranking.ruled_out):
                hint.append("`gpufleet --once` shows the models that you have, and how many fit on a node.")
            hint += [f"warning: {warning}" for warning in placement.request.warnings]  # One may be the cause.
            raise NoCapacity(
                "\n".join([f"Nowhere to run {placement.request.tasks[0].name}:", *reasons, *hint])
            )
        return self._ask(candidate.offer.provider, partial(self._plan, candidate.task, candidate.offer))

    def warnings(self, placement: Placement, plan: Plan) -> list[str]:
        warnings = [*placement.request.warnings, *plan.warnings, *bucket_warnings(plan.task)]
        warnings += self._announcer.warnings(plan)
        task, rented = plan.task, not plan.offer.owned
        if (task.buckets or task.downloads) and not _mentions_a_source(plan):
            warnings.append(f"{plan.offer.provider} may not fetch buckets and URLs: its request has none.")
        if task.down and not rented:
            warnings.append(
                "--down has no effect here: nothing is rented, and a job frees its GPUs when it ends."
            )
        if task.dev and not self._collector.sources[plan.offer.provider].can(Attaches):
            warnings.append(f"{plan.offer.provider} cannot run commands in a job, so `exec` will not work.")
        warnings += [
            f"{task.name} was also launched on {earlier.provider}, and is not known to have ended there."
            for earlier in self._collector.ledger().launches
            if earlier.name == task.name and not earlier.rented and earlier.provider != plan.offer.provider
        ]
        needs_enforcing = (task.lease_seconds and not (plan.enforces_own_lease or plan.lease_timer)) or (
            task.down and rented
        )
        may_idle = task.idle_seconds or (task.autostop_seconds is not None and rented)
        if (needs_enforcing or may_idle) and (
            note := self._leases.enforcement_note(plan.offer.provider, rented=rented)
        ):
            warnings.append(note)
        return [plain(warning) for warning in dict.fromkeys(warnings)]

    def confirm(self, placement: Placement) -> Confirmation:
        self._actions.require_writable("launch")
        plan, candidate = self.preview(placement), placement.expected
        assert candidate is not None  # `preview` has raised otherwise
        if not candidate.offer.owned:
            self._announcer.require_name_free(plan.task)
        self._names.require_free(plan.task)
        price = price_text(candidate.price_per_hour)
        if candidate.offer.owned:
            price = "your own GPUs" + (
                "" if candidate.price_per_hour is None else f", at your rate of {price}"
            )
        notes = [
            *placement.terms(candidate),
            *self._announcer.terms(plan),
            *plan.terms,
            *["It is a dev box, and holds its GPUs until it is torn down."] * plan.task.dev,
            *(f"{path} will be fetched to {local}." for path, local in plan.task.outputs.items()),
        ]
        warnings = self.warnings(placement, plan)
        for other in placement.fallbacks:
            name = other.offer.provider
            with suppress(FleetError):  # The launch will not get past its plan either.
                if (its_plan := self._ask(name, partial(self._plan, other.task, other.offer))).terms:
                    notes.append(f"If it goes to {name}: {' '.join(its_plan.terms)}")
                    warnings += [plain(f"If it goes to {name}: {it}") for it in its_plan.warnings]
        item = Item(plan.task.name, f"{describe_candidate(candidate)}, {price}", notes)
        return Confirmation(f"Launch {plan.task.name}?", [item], warnings)

    def launch(self, placement: Placement, progress: Progress, deadline: Deadline) -> Result:
        """Launch what `confirm` described. `Uncertain` means that something may be billing."""
        self._actions.require_writable("launch")
        task = self.preview(placement).task
        self._names.require_free(task)
        workdir = task.workdir
        sent = Sent(str(workdir.resolve()), stamps(workdir, deadline)) if isinstance(workdir, Path) else None
        with _bundle_of(task, progress, deadline) as bundle:
            current = placement
            if self._has_old_quotes(placement):
                progress("Checking the price")
                current = self._place_again(placement, deadline)
            rounds_refused = 0
            while True:
                refusals: list[tuple[Candidate, NoCapacity]] = []
                for candidate in filter(placement.allows, current.candidates):
                    try:
                        result = self._attempt(placement, candidate, bundle, progress, deadline)
                        if sent:
                            self._workdirs.record(result.launch_id, sent)
                        return result
                    except NoCapacity as error:
                        refusals.append((candidate, error))
                        why = f": {explain(error)}" if isinstance(error, NotOffered) else ""
                        progress(f"No room for {describe_candidate(candidate)}{why}")
                may_come = any(map(placement.allows, current.ranking.sold_out))
                is_hopeless = (
                    refusals and all(isinstance(it, NotOffered) for _, it in refusals) and not may_come
                )
                rounds_refused = rounds_refused + 1 if is_hopeless else 0
                if not placement.wait or rounds_refused == MOST_ROUNDS_REFUSED:
                    lines = [f"  {describe_candidate(one)}: {explain(error)}" for one, error in refusals]
                    raise _nothing_launched(current, placement.rent_limit, lines)
                progress(f"Waiting for room for {task.name}")
                deadline.sleep(WAIT_POLL_SECONDS, "capacity")
                self._collector.list_all(deadline)
                self.look_for_faults()
                current = self._place_again(placement, deadline)

    def _attempt(
        self,
        placement: Placement,
        candidate: Candidate,
        bundle: Path | None,
        progress: Progress,
        deadline: Deadline,
    ) -> Result:
        request, source = placement.request, self._collector.sources[candidate.offer.provider]
        attempt = Attempt(
            source, self._journal, self._notifier, self._announcer, self._collector.clock, progress, deadline
        )
        plan = self._ask(source.name, partial(self._plan, candidate.task, candidate.offer, attempt.id))
        confirmed = {one.offer.provider for one in (placement.expected, *placement.fallbacks) if one}
        if plan.terms and not candidate.offer.owned and source.name not in confirmed:
            raise NotOffered("it has terms of its own, which you were not shown", "Launch again to see them.")
        ceiling = self._policy.max_price if request.max_price is None else request.max_price
        plan = msgspec.structs.replace(
            plan,
            excluded_nodes=self._collector.aliases.excluded_nodes(source.name),
            max_price=request.max_price and request.max_price / plan.task.nodes,
            price_ceiling=ceiling and ceiling / plan.task.nodes,
        )
        progress(f"Launching {plan.task.name}: {describe_candidate(candidate)}")
        check = partial(self._names.require_free_in, plan.task.name)
        with (
            nullcontext()
            if candidate.offer.owned
            else self._names.claim(plan.task, source, attempt.id, deadline)
        ):
            return attempt.run(request, candidate, plan, bundle, check)

    def _has_old_quotes(self, placement: Placement) -> bool:
        """The user may have taken an hour to confirm."""
        now = self._collector.clock()
        rentals = (one.offer for one in placement.candidates if not one.offer.owned and placement.allows(one))
        return any(now - (offer.as_of or now) > QUOTE_LASTS for offer in rentals)

    def _place_again(self, placement: Placement, deadline: Deadline) -> Placement:
        self.fetch_quotes(placement.request, deadline)
        return replace(placement, ranking=self.place(placement.request, self._collector.snapshot()).ranking)

    def _look_for_volumes(self, names: Sequence[str], deadline: Deadline, source: Source) -> None:
        try:
            with source.wrap_errors():
                source.able_to(MountsVolumes, "mount volumes").look_for_volumes(names, deadline)
        except FleetError as error:
            self._notifier.warn_once(f"The volumes of {source.name} cannot be read: {explain(error)}")

    def _ask(self, provider: str, work: Callable[[], R]) -> R:
        return self._collector.sources[provider].ask("to plan a launch", work)

    def _plan(self, task: Task, offer: Offer, launch_id: str = "") -> Plan:
        provider = self._collector.sources[offer.provider].able_to(Launches, "launch")
        if task.volumes and not self._collector.sources[offer.provider].can(MountsVolumes):
            raise Rejected("it mounts no volumes")
        if task.outputs and not self._collector.sources[offer.provider].can(KeepsFiles):
            fix = "Write them to a --volume, or use --dev and `gpufleet cp`."
            raise Rejected("a job's files end with it there, so --output could fetch nothing", fix)
        try:
            return validated(provider.plan(task, offer, launch_id or secrets.token_hex(6)), Plan, "plan")
        except FleetError:
            raise
        except (Exception, SystemExit) as error:
            raise Rejected(f"{offer.provider} failed to plan the launch: {explain(error)}") from error


@contextmanager
def _bundle_of(task: Task, progress: Progress, deadline: Deadline) -> Iterator[Path | None]:
    if not task.uploads:
        yield None
        return
    with scratch_folder() as scratch:
        yield pack(task, scratch, progress, deadline)


def _mentions_a_source(plan: Plan) -> bool:
    """A plugin that runs a task without `job_command` would leave them out unawares."""
    task, request = plan.task, str(masked_request(plan))
    urls = (*task.downloads.values(), *(bucket.url for bucket in task.buckets.values()))
    return any("/".join(url.split("/")[:3]) in request for url in urls)


def _nothing_launched(placement: Placement, limit: float, refusals: Sequence[str]) -> NoCapacity:
    lines = ["Nothing was launched:", *(refusals or ["  the offer is no longer there at that price"])]
    pricier = [one for one in placement.candidates if one.rent_per_hour is not None and not one.within(limit)]
    if pricier:
        rent = math.ceil((pricier[0].rent_per_hour or 0) * 100 - 1e-6) / 100
        lines.append(
            f"Next is {describe_candidate(pricier[0])}, over the {dollars(limit)}/h that you confirmed. "
            f"Allow it with --max-price {rent:.2f}."
        )
    return NoCapacity("\n".join(lines))
