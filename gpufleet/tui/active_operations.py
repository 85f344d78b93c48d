"""The actions that go on behind the screen, and that quitting would cut short."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from textual.app import App
from textual.message import Message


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
