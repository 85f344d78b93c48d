"""Blocking work that outlives the screen that asked for it, and never holds up the exit."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from textual.app import App

from gpufleet.threads import spawn
from gpufleet.tui.underway import Action, ActionsChanged, underway

T = TypeVar("T")

_log = logging.getLogger(__name__)


def in_background(
    app: App[Any],
    work: Callable[[], T],
    done: Callable[[T], object],
    failed: Callable[[Exception], object],
    *,
    action: Action | None = None,
) -> None:
    """`done` or `failed` is called on the app's own thread. Name the `action` if it spends or destroys."""
    if action:
        underway(app).append(action)
        app.post_message(ActionsChanged())

    def deliver(handler: Callable[[Any], object], outcome: object) -> None:
        if action:
            underway(app).remove(action)
            app.post_message(ActionsChanged())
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
