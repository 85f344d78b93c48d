"""Background work, and the list of the operations that quitting would cut short."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from textual.app import App
from textual.message import Message

from gpufleet.threads import spawn

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Operation(NamedTuple):
    name: str  # "The launch of train"
    show: Callable[[], object] | None = None  # opens its progress


class OperationsChanged(Message):
    """One has begun or ended."""


_active_operations: WeakKeyDictionary[App[Any], list[Operation]] = WeakKeyDictionary()


def active_operations(app: App[Any]) -> list[Operation]:
    return _active_operations.setdefault(app, [])


def next_to_show(app: App[Any]) -> Operation | None:
    return next((action for action in active_operations(app) if action.show), None)


def show_next(app: App[Any]) -> None:
    """It then goes to the back, so that the same key shows each in turn."""
    if (action := next_to_show(app)) and action.show:
        active_operations(app).remove(action)
        active_operations(app).append(action)
        action.show()


def in_background(
    app: App[Any],
    work: Callable[[], T],
    done: Callable[[T], object],
    failed: Callable[[Exception], object],
    operation: Operation | None = None,
) -> None:
    """`done` or `failed` runs on the app's thread. Give an `operation` if the work spends or destroys.

    It is not a Textual worker, whose thread would hold up the exit.
    """
    if operation:
        active_operations(app).append(operation)
        app.post_message(OperationsChanged())

    def deliver(handler: Callable[[Any], object], outcome: object) -> None:
        if operation:
            active_operations(app).remove(operation)
            app.post_message(OperationsChanged())
        handler(outcome)  # Not returned, since Textual would await it.

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            _log.debug("an action failed", exc_info=error)
            app.call_later(deliver, failed, error)
        else:
            app.call_later(deliver, done, result)

    spawn(run, "action")
