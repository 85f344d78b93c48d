"""Teardown, stop, start and leases: each is confirmed, then runs while the dashboard goes on."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from textual.app import App

from gpufleet.errors import FleetError, NoCapacity, Rejected, UsageError, explain
from gpufleet.fleet.actions import leasing, power, teardown
from gpufleet.fleet.actions.confirmation import Confirmation
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Node, Target
from gpufleet.tui.active_operations import Operation
from gpufleet.tui.dialogs.asking import Question, alert, confirm
from gpufleet.tui.dialogs.background import in_background
from gpufleet.tui.dialogs.dialog import Dialog
from gpufleet.units import exact_duration, parse_duration, parse_lease

PROGRESS_EVERY_SECONDS = 10
PROGRESS_SECONDS = 2  # so that it seldom stands beside the outcome
OUTCOME_SECONDS = 10
SUGGESTED_LEASE = "4h"


def tear_down(
    app: App[Any], fleet: Fleet, targets: Sequence[Target], on_confirmed: Callable[[], object]
) -> None:
    def begin() -> None:
        on_confirmed()
        work = partial(teardown.tear_down, fleet, targets, _ProgressNotices(app), fleet.running)
        in_background(
            app,
            work,
            partial(_report_teardown, app),
            partial(_report_failure, app, "teardown"),
            action=Operation(f"The teardown of {', '.join(target.name for target in targets)}"),
        )

    try:
        confirm(app, teardown.confirm_teardown(fleet, targets), "tear down", begin)
    except FleetError as error:
        _refuse(app, error)


def stop_or_start(app: App[Any], fleet: Fleet, node: Node) -> None:
    if "start" in node.actions:
        _start(app, fleet, node)
        return
    try:
        stop = partial(_perform, app, f"stop of {node.name}", partial(power.stop, fleet, node, fleet.running))
        confirm(app, power.confirm_stop(fleet, node), "stop", stop)
    except FleetError as error:
        _refuse(app, error)


def _start(app: App[Any], fleet: Fleet, node: Node) -> None:
    """A dialog is up while the price is fetched, so the confirmation never lands on other typing."""
    waiting = Dialog(f"Asking {node.provider} what {node.name} would cost")

    def ask(confirmation: Confirmation) -> None:
        if waiting.is_active:
            waiting.dismiss()
            start = partial(
                _perform, app, f"start of {node.name}", partial(power.start, fleet, node, fleet.running)
            )
            confirm(app, confirmation, "start", start, "warning")

    def give_up(error: Exception) -> None:
        if waiting.is_active:
            waiting.dismiss()
        _refuse(app, error)

    app.push_screen(waiting)
    in_background(app, partial(power.confirm_start, fleet, node, fleet.running), ask, give_up)


def edit_lease(app: App[Any], fleet: Fleet, target: Target) -> None:
    def accept(answer: str) -> Callable[[], None]:
        seconds = _lease_seconds(answer, _seconds_left(fleet, target))
        change = partial(leasing.set_lease, fleet, target, seconds, fleet.running)
        confirmation = leasing.confirm_lease(fleet, target, seconds)
        verb = "take it off" if seconds is None else "set the lease"
        perform = partial(_perform, app, f"lease of {target.name}", change)
        return partial(confirm, app, confirmation, verb, perform, "warning")

    if (left := _seconds_left(fleet, target)) is None:
        explanation = "It has no time limit. Tear it down after how long? Write 30m, 4h or 2d."
    else:
        explanation = f"It ends in {exact_duration(left)}. Write 4h to end it then, +1h to extend it, or off."
    if isinstance(target, Node) and target.down_on_success:
        explanation += "\nUnless you write off, it is also torn down once its job has succeeded."
    app.push_screen(Question(f"Lease of {target.name}", explanation, accept, SUGGESTED_LEASE))


def _seconds_left(fleet: Fleet, target: Target) -> int | None:
    ends = target.lease_expires_at
    return None if ends is None else max(0, round((ends - fleet.clock()).total_seconds()))


def _lease_seconds(answer: str, left: int | None) -> int | None:
    return parse_duration(answer[1:]) + (left or 0) if answer.startswith("+") else parse_lease(answer)


class _ProgressNotices:
    """The first step at once, and then a reminder now and then."""

    def __init__(self, app: App[Any]) -> None:
        self._app = app
        self._next_at = 0.0

    def __call__(self, step: str, fraction: float | None = None) -> None:
        if time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + PROGRESS_EVERY_SECONDS
            self._app.notify(step, timeout=PROGRESS_SECONDS)


def _report_teardown(app: App[Any], outcomes: Sequence[teardown.Outcome]) -> None:
    if gone := [outcome.message for outcome in outcomes if outcome.state == "gone"]:
        app.notify("\n".join(gone), timeout=OUTCOME_SECONDS)
    if left := [outcome for outcome in outcomes if outcome.state != "gone"]:
        unconfirmed = any(outcome.state == "unconfirmed" for outcome in left)
        heading = "Teardown unconfirmed" if unconfirmed else "Teardown refused"
        alert(app, heading, *(outcome.message for outcome in left))


def _perform(app: App[Any], what: str, work: Callable[[], str]) -> None:
    in_background(
        app,
        work,
        partial(app.notify, timeout=OUTCOME_SECONDS),
        partial(_report_failure, app, what),
        action=Operation(f"The {what}"),
    )


def _report_failure(app: App[Any], what: str, error: Exception) -> None:
    outcome = "was refused" if isinstance(error, NoCapacity | Rejected | UsageError) else "is unconfirmed"
    alert(app, f"The {what} {outcome}", explain(error))


def _refuse(app: App[Any], error: Exception) -> None:
    app.notify(explain(error), severity="error", timeout=OUTCOME_SECONDS)
