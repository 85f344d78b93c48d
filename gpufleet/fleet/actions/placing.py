"""The half of a launch that has no side effects: where it could go, and the plan for it."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NoCapacity, Rejected, Uncertain, explain
from gpufleet.fleet.collect.reconciling import REQUEST_LAG
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validate_plan
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.store.entries import Launch
from gpufleet.model import Offer, Plan, Snapshot, Task
from gpufleet.sdk.protocols import Launches, Sells
from gpufleet.tasks.placement import Candidate, Ranking, describe_gpus, rank
from gpufleet.tasks.policy import apply_policy
from gpufleet.tasks.request import LaunchRequest
from gpufleet.text import counted
from gpufleet.threads import in_parallel
from gpufleet.units import exact_duration


@dataclass(frozen=True)
class Placement:
    request: LaunchRequest  # with the policy applied
    ranking: Ranking
    wait: bool = False
    chosen: Candidate | None = None  # the user's pick, where it is not simply the best

    @property
    def candidates(self) -> Sequence[Candidate]:
        """In the order that they are tried. One who waits for capacity does not join a queue."""
        usable = [one for one in self.ranking.candidates if not (self.wait and one.outlook == "queue")]
        if self.chosen is None:
            return usable
        # A pick is a decision against the other providers; the same provider's other regions stay.
        pick = self.chosen.offer
        alike = [
            one
            for one in usable
            if (one.offer.provider, one.offer.gpu_model) == (pick.provider, pick.gpu_model)
        ]
        return sorted(
            (one for one in alike if one.offer.tier == pick.tier), key=lambda one: one.offer.id != pick.id
        )

    @property
    def expected(self) -> Candidate | None:
        """Where it goes now, or the cheapest place that it waits for."""
        if self.candidates or not self.wait:
            return next(iter(self.candidates), None)
        queues = [one for one in self.ranking.candidates if one.outlook == "queue"]
        return self.chosen or next(iter([*self.ranking.sold_out, *queues]), None)

    @property
    def rent_limit(self) -> float:
        """The price that the user confirms: their cap, or else that of the place they are shown."""
        if self.request.max_price is not None:
            return self.request.max_price
        return (self.expected.rent_per_hour or 0.0) if self.expected else 0.0

    def allows(self, candidate: Candidate) -> bool:
        """Whether confirming this placement covers it. An unknown price: only the offer that was shown."""
        if candidate.rent_per_hour is None:
            return self.expected is not None and candidate.offer.id == self.expected.offer.id
        return candidate.within(self.rent_limit)


def new_launch_id() -> str:
    return secrets.token_hex(6)


def fetch_quotes(fleet: Fleet, request: LaunchRequest, deadline: Deadline) -> None:
    """Live prices and stock for the sizes in this request, from every provider that sells."""
    sizes = sorted({math.ceil(task.gpus) for task in request.tasks})
    sellers = [source for source in fleet.sources.values() if source.can(Sells) and not source.error]

    def quote(source: Source) -> None:
        for size in sizes:
            source.quote(deadline, size or None)

    in_parallel(quote, sellers)


def place(fleet: Fleet, request: LaunchRequest, snapshot: Snapshot, *, wait: bool = False) -> Placement:
    """Makes no request, so a form can call it on every key. Raises `Rejected` if the policy does."""

    def plan(task: Task, offer: Offer) -> Plan:
        return plan_launch(fleet, task, offer, new_launch_id())

    allowed = apply_policy(request, fleet.policy)
    return Placement(allowed, rank(allowed, snapshot, fleet.policy, plan), wait)


def plan_launch(fleet: Fleet, task: Task, offer: Offer, launch_id: str) -> Plan:
    provider = fleet.sources[offer.provider].able_to(Launches, "launch")
    try:
        return validate_plan(provider.plan(task, offer, launch_id))
    except FleetError:
        raise
    except (Exception, SystemExit) as error:
        raise Rejected(f"{offer.provider} failed to plan the launch: {explain(error)}") from error


def preview(fleet: Fleet, placement: Placement) -> Plan:
    """The plan for the expected candidate, or `NoCapacity` with every provider's reason."""
    if (candidate := placement.expected) is None:
        reasons = [f"  {ruled.provider}: {ruled.reason}" for ruled in placement.ranking.ruled_out]
        if not fleet.sources:
            raise NoCapacity(
                "There is no provider to launch on", "Run `gpufleet doctor` to see how to add one."
            )
        hint = ["Add --wait to launch as soon as there is room."] if placement.ranking.sold_out else []
        hint += [f"warning: {warning}" for warning in placement.request.warnings]  # One may be the cause.
        raise NoCapacity("\n".join([f"Nowhere to run {placement.request.tasks[0].name}:", *reasons, *hint]))
    return plan_launch(fleet, candidate.task, candidate.offer, new_launch_id())


def describe_candidate(candidate: Candidate) -> str:
    """`8x H100-SXM on lambda (us-east-1)`."""
    offer, nodes = candidate.offer, candidate.task.nodes
    gpus = describe_gpus(offer.gpus, offer.gpu_model)
    where = ", ".join(
        part for part in (offer.region, offer.tier) if part and part not in ("on-demand", "owned")
    )
    size = f"{counted(nodes, 'node')} of {gpus}" if nodes > 1 else gpus
    return f"{size} on {offer.provider}" + (f" ({where})" if where else "")


def refuse_a_double(fleet: Fleet, name: str, open_launches: Sequence[Launch]) -> None:
    """Running the same command again, after a failure or by habit, must not rent a second machine."""
    for earlier in open_launches:
        if earlier.name != name or not earlier.rented or _is_out_of_reach(fleet, earlier):
            continue
        if earlier.target:
            cause = f"A machine named {name} is already rented on {earlier.provider}"
            raise Rejected(cause, f"Choose another name, or run `gpufleet down {earlier.target}` first.")
        if earlier.in_progress(fleet.clock()):
            raise Rejected(f"{name} is already being launched on {earlier.provider}", "Choose another name.")
        cause = f"An earlier launch of {name} on {earlier.provider} has an unknown outcome"
        wait = exact_duration(REQUEST_LAG.total_seconds())
        fix = f"Choose another name, or wait: it is given up if still unlisted {wait} after it was sent."
        raise Uncertain(cause, fix)


def _is_out_of_reach(fleet: Fleet, launch: Launch) -> bool:
    """No listing here can settle it, so it would hold its name for ever."""
    source = fleet.sources.get(launch.provider)
    if source is None:
        return not fleet.limited
    return source.listing is not None and source.listing.account != launch.account
