"""Policy written in Python: functions that change or reject a task."""

import copy
from collections.abc import Callable
from importlib.metadata import entry_points

from gpufleet.documents import suggest
from gpufleet.errors import Rejected, UsageError, explain
from gpufleet.model import Task

ENTRY_POINT_GROUP = "gpufleet.policies"


class HookFailed(Rejected):
    """A hook could not give its verdict, so no alternative may be launched."""


def run_hook(name: str, task: Task) -> Task:
    """The task as the hook wants it. Raises Rejected if the hook refuses it."""
    hook = load_hook(name)
    changed = _call(name, hook, task)
    # The form applies policy at every key, and a recent launch passes through it again.
    if _call(name, hook, changed) != changed:
        raise HookFailed(
            f"The policy hook `{name}` changes the task again each time that it runs",
            "Have it leave alone a task that it has already changed.",
        )
    return changed


def load_hook(name: str) -> Callable[[Task], object]:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise HookFailed(
            f"The policy hook `{name}` is not installed",
            suggest(name, installed.names) if installed else "Install its package beside gpufleet.",
        )
    try:
        hook: Callable[[Task], object] = installed[name].load()
    except (Exception, SystemExit) as error:
        raise HookFailed(f"The policy hook `{name}` cannot be loaded: {explain(error)}") from error
    return hook


def _call(name: str, hook: Callable[[Task], object], task: Task) -> Task:
    given = copy.deepcopy(task)  # A task is frozen, but its mappings are not.
    try:
        result = hook(given)
    except (Rejected, UsageError) as error:
        raise Rejected(f"{error.cause} (the policy hook `{name}`)", error.fix) from error
    except (Exception, SystemExit) as error:
        raise HookFailed(f"The policy hook `{name}` failed: {explain(error)}", "Tell its author.") from error
    if result is not None and not isinstance(result, Task):
        raise HookFailed(f"The policy hook `{name}` returned {type(result).__name__}, not a Task or None")
    return result or given
