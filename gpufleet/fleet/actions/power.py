"""Stopping a rented machine, and starting it again."""

from collections.abc import Callable
from functools import partial

from gpufleet.deadline import Deadline
from gpufleet.errors import Rejected, TimedOut, Uncertain, explain
from gpufleet.fleet.actions.confirmation import Confirmation, Item, price_text, summarise
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Action, Node
from gpufleet.sdk.protocols import StopsAndStarts


def confirm_stop(fleet: Fleet, node: Node) -> Confirmation:
    provider = _provider(fleet, node, "stop")
    with fleet.sources[node.provider].wrap_errors():
        notes = list(provider.stop_notes(node))
    if running := [job.name for job in fleet.jobs_on(node) if not job.finished]:
        notes.insert(0, f"Ends what runs on it: {', '.join(running)}.")
    return Confirmation(f"Stop {node.name}?", [Item(node.name, summarise(node), notes)])


def stop(fleet: Fleet, node: Node, deadline: Deadline) -> str:
    _send(fleet, node, "stop", partial(_provider(fleet, node, "stop").stop, node), deadline)
    return f"{node.provider} is stopping {node.name}."


def confirm_start(fleet: Fleet, node: Node, deadline: Deadline) -> Confirmation:
    """Blocks, to ask for the price."""
    provider = _provider(fleet, node, "start")
    price = fleet.sources[node.provider].call(lambda step: provider.start_price(node, step), deadline)
    item = Item(node.name, summarise(node), [f"Once it runs: {price_text(price)}."])
    return Confirmation(f"Start {node.name}?", [item])


def start(fleet: Fleet, node: Node, deadline: Deadline) -> str:
    _send(fleet, node, "start", partial(_provider(fleet, node, "start").start, node), deadline)
    return f"{node.provider} is starting {node.name}."


def _send(
    fleet: Fleet, node: Node, action: Action, request: Callable[[Deadline], None], deadline: Deadline
) -> None:
    try:
        fleet.sources[node.provider].call(request, deadline)
    except (Uncertain, TimedOut) as error:
        cause = f"The {action} of {node.name} has an unknown outcome: {explain(error)}"
        raise Uncertain(cause, "It may be running and billing: check its status.") from error
    finally:
        fleet.pollers[node.provider].hurry_rows()


def _provider(fleet: Fleet, node: Node, action: Action) -> StopsAndStarts:
    fleet.require_writable(f"{action} a machine")
    provider = fleet.sources[node.provider].able_to(StopsAndStarts, "stop and start machines")
    if action not in node.actions:
        raise Rejected(f"Cannot {action} {node.name}: it is {node.raw_status or node.status}")
    return provider
