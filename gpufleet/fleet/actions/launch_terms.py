"""What the user is shown before a launch: the request, the warnings, and what confirming allows."""

from typing import Any

import msgspec

from gpufleet.fleet.actions.confirmation import Confirmation, Item, price_text
from gpufleet.fleet.actions.leasing import enforcement_note
from gpufleet.fleet.actions.placing import Placement, describe_candidate, preview, refuse_a_double
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Plan
from gpufleet.secret import MASK, Secret, redact_data
from gpufleet.tasks.placement import Candidate
from gpufleet.text import counted, plain
from gpufleet.units import dollars, exact_duration


def masked_request(plan: Plan) -> Any:
    """What would be sent, as plain JSON data without secrets."""

    def mask(value: object) -> str:
        return MASK if isinstance(value, Secret) else str(value)

    return redact_data(msgspec.to_builtins(plan.request, enc_hook=mask))


def launch_warnings(fleet: Fleet, placement: Placement, plan: Plan) -> list[str]:
    warnings = [*placement.request.warnings, *plan.warnings]
    task, rented = plan.task, not plan.offer.owned
    if task.down and not rented:
        warnings.append(
            "--down has no effect here: nothing is rented, and a job frees its GPUs when it ends."
        )
    warnings += [
        f"{task.name} was also launched on {earlier.provider}, and is not known to have ended there."
        for earlier in fleet.journal.ledger.launches
        if earlier.name == task.name and not earlier.rented and earlier.provider != plan.offer.provider
    ]
    needs_enforcing = (task.lease_seconds and not plan.enforces_own_lease) or (task.down and rented)
    if needs_enforcing and (note := enforcement_note(fleet, plan.offer.provider)):
        warnings.append(note)
    return [plain(warning) for warning in dict.fromkeys(warnings)]


def confirm_launch(fleet: Fleet, placement: Placement) -> Confirmation:
    fleet.require_writable("launch")
    plan, candidate = preview(fleet, placement), placement.expected
    assert candidate is not None  # `preview` has raised otherwise
    refuse_a_double(fleet, plan.task.name, fleet.journal.ledger.launches)
    price = price_text(candidate.price_per_hour)
    if candidate.offer.owned:
        price = "your own GPUs" + ("" if candidate.price_per_hour is None else f", at your rate of {price}")
    item = Item(plan.task.name, f"{describe_candidate(candidate)}, {price}", _terms(placement, candidate))
    return Confirmation(f"Launch {plan.task.name}?", [item], launch_warnings(fleet, placement, plan))


def _terms(placement: Placement, candidate: Candidate) -> list[str]:
    task, limit = candidate.task, f"{dollars(placement.rent_limit)}/h"
    terms = [f"Policy: {change}" for change in placement.request.changes]
    if not placement.candidates:
        where = " on your own GPUs" if candidate.offer.owned else ""
        terms.append("Waits for room" + (f", at up to {limit}." if placement.rent_limit else f"{where}."))
    elif any(not one.offer.owned and one.within(placement.rent_limit) for one in placement.candidates[1:]):
        terms.append(f"If there is no room, rents the next best at up to {limit}.")
    if candidate.outlook == "queue" and not placement.wait:
        terms.append("It does not fit now, and will queue.")
    if candidate.offer.gpus > task.gpus > 0 and not candidate.offer.owned:
        terms.append(f"You asked for {counted(task.gpus, 'GPU')}, and pay for {candidate.offer.gpus}.")
    if task.lease_seconds:
        terms.append(f"Its lease tears it down after {exact_duration(task.lease_seconds)}.")
    if not candidate.offer.owned:
        if task.down:
            terms.append("The machine is torn down once the job has succeeded and its log is saved.")
        elif not task.lease_seconds:
            terms.append("The machine bills until you tear it down, also after the job has ended.")
    return terms
