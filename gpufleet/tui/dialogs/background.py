"""Blocking work that outlives the screen that asked for it, and never holds up the exit."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from textual.app import App

from gpufleet.threads import spawn
from gpufleet.tui.active_operations import Operation, OperationsChanged, active_operations

T = TypeVar("T")

_log = logging.getLogger(__name__)


def in_background(
    app: App[Any],
    work: Callable[[], T],
    done: Callable[[T], object],
    failed: Callable[[Exception], object],
    *,
    action: Operation | None = None,
) -> None:
    """`done` or `failed` is called on the app's own thread. Name the `action` if it spends or destroys."""
    if action:
        active_operations(app).append(action)
        app.post_message(OperationsChanged())

    def deliver(handler: Callable[[Any], object], outcome: object) -> None:
        if action:
            active_operations(app).remove(action)
            app.post_message(OperationsChanged())
        handler(outcome)  # Textual would await what it returns.

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            _log.debug("an action failed", exc_info=error)
            app.call_later(deliver, failed, error)
        else:
            app.call_later(deliver, done, result)

    spawn(run, "action")
