"""The actions that go on behind the screen, and that quitting would cut short."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from textual.app import App
from textual.message import Message


class Action(NamedTuple):
    name: str  # "The launch of train"
    show: Callable[[], object] | None = None  # opens its progress


class ActionsChanged(Message):
    """One has begun or ended."""


_underway: WeakKeyDictionary[App[Any], list[Action]] = WeakKeyDictionary()


def underway(app: App[Any]) -> list[Action]:
    return _underway.setdefault(app, [])


def next_to_show(app: App[Any]) -> Action | None:
    return next((action for action in underway(app) if action.show), None)


def show_next(app: App[Any]) -> None:
    """It then goes to the back, so that the same key shows each in turn."""
    if (action := next_to_show(app)) and action.show:
        underway(app).remove(action)
        underway(app).append(action)
        action.show()
