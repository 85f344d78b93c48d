"""Blocking work that outlives the screen that asked for it, and never holds up the exit."""

from collections.abc import Callable
from typing import Any, TypeVar

from textual.app import App

from gpufleet.fleet.threads import spawn

T = TypeVar("T")


def in_background(
    app: App[Any], work: Callable[[], T], done: Callable[[T], object], failed: Callable[[Exception], object]
) -> None:
    """One of `done` and `failed` is called, on the app's own thread."""

    def deliver(handler: Callable[[Any], object], outcome: object) -> None:
        handler(outcome)  # Textual would await what it returns.

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            app.call_later(deliver, failed, error)
        else:
            app.call_later(deliver, done, result)

    spawn(run, "action")
