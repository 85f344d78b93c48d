"""Where a launch may go, and how that is put to the user."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from gpufleet.model import Plan
from gpufleet.secret import MASK, Secret, redact_data
from gpufleet.tasks.ranking import Candidate, Ranking
from gpufleet.tasks.request import LaunchRequest
from gpufleet.text import counted, describe_gpus
from gpufleet.units import dollars, exact_duration, hourly


@dataclass(frozen=True)
class Placement:
    request: LaunchRequest  # with the policy applied
    ranking: Ranking
    wait: bool = False
    chosen: Candidate | None = None  # the user's pick, where it is not simply the best

    @property
    def candidates(self) -> Sequence[Candidate]:
        """In the order that they are tried. With --wait, no queue is joined."""
        usable = [one for one in self.ranking.candidates if not (self.wait and one.outlook == "queue")]
        if self.chosen is None:
            return usable
        # A pick rules out the other providers, but not the same provider's other regions.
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

    @property
    def fallbacks(self) -> list[Candidate]:
        """For each other provider that confirming may rent from, its best offer."""
        allowed = filter(self.allows, [*self.candidates, *(self.ranking.sold_out if self.wait else ())])
        best = {one.offer.provider: one for one in reversed(list(allowed)) if not one.offer.owned}
        first = self.expected and self.expected.offer.provider
        return [one for provider, one in reversed(best.items()) if provider != first]

    def terms(self, candidate: Candidate) -> list[str]:
        """What confirming allows, a sentence each."""
        task, limit = candidate.task, f"{dollars(self.rent_limit)}/h"
        terms = [f"Policy: {change}" for change in self.request.changes]
        if not self.candidates:
            where = " on your own GPUs" if candidate.offer.owned else ""
            terms.append("Waits for room" + (f", at up to {limit}." if self.rent_limit else f"{where}."))
        elif any(not one.offer.owned and one.within(self.rent_limit) for one in self.candidates[1:]):
            terms.append(f"If there is no room, rents the next best at up to {limit}.")
        if candidate.outlook == "queue" and not self.wait:
            terms.append("It does not fit now, and will queue.")
        if candidate.offer.owned and candidate.outlook == "maybe" and not candidate.adds_nodes:
            terms.append(
                f"You may not see what is free on {candidate.offer.provider}, so it may queue there."
            )
            if other := next((one for one in self.candidates if not one.offer.owned), None):
                place = f"{describe_candidate(other)}, {hourly(other.price_per_hour)}"
                terms.append(f"Or rent {place}: add --provider {other.offer.provider}.")
        if candidate.adds_nodes:
            terms.append("No node has room now. It waits for the cluster's autoscaler to add one.")
        if candidate.offer.gpus > task.gpus > 0 and not candidate.offer.owned:
            terms.append(f"You asked for {counted(task.gpus, 'GPU')}, and pay for {candidate.offer.gpus}.")
        if candidate.offer.tier == "spot":
            terms.append(
                "It is a spot machine, which can be taken back at any time. gpufleet rents no other then."
            )
        if task.lease_seconds:
            terms.append(f"Its lease tears it down after {exact_duration(task.lease_seconds)}.")
        if not candidate.offer.owned:
            if task.down:
                terms.append("The machine is torn down once the job has succeeded and its log is saved.")
            elif not (task.lease_seconds or task.idle_seconds or task.autostop_down):
                terms.append("The machine bills until you tear it down, also after the job has ended.")
        return terms


def masked_request(plan: Plan) -> Any:
    """What would be sent, as plain JSON data without secrets."""

    def mask(value: object) -> str:
        return MASK if isinstance(value, Secret) else str(value)

    return redact_data(msgspec.to_builtins(plan.request, enc_hook=mask))


def describe_candidate(candidate: Candidate) -> str:
    """`8x H100-SXM on lambda (us-east-1)`."""
    offer, nodes = candidate.offer, candidate.task.nodes
    gpus = describe_gpus(offer.gpus, offer.gpu_model)
    where = ", ".join(
        part for part in (offer.place, offer.tier) if part and part not in ("on-demand", "owned")
    )
    size = f"{counted(nodes, 'node')} of {gpus}" if nodes > 1 else gpus
    return f"{size} on {offer.provider}" + (f" ({where})" if where else "")
