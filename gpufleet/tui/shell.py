"""Hand the terminal to a shell on a node or in a job, and take it back."""

import signal
from typing import Any

from textual.app import App, SuspendNotSupported

from gpufleet.errors import explain
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Replica, Target
from gpufleet.text import plain


def open_shell(app: App[Any], fleet: Fleet, target: Target, replica: Replica | None) -> None:
    try:
        with app.suspend():
            failure = _run(fleet, target, replica)
    except SuspendNotSupported:
        failure = "This terminal cannot be handed to a shell."
    if failure:
        app.notify(failure, title=f"Shell on {target.name}", severity="warning")


def _run(fleet: Fleet, target: Target, replica: Replica | None) -> str | None:
    """It must not raise: Textual would then not take the terminal back."""
    print(f"Opening a shell on {plain((replica or target).name)}. Exit it to return to gpufleet.", flush=True)
    # Ctrl-C while connecting is for the shell. The event loop's own handler would end the dashboard.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        code = fleet.actions.shell(target, replica)
    except KeyboardInterrupt:
        return None
    except Exception as error:
        return explain(error)
    finally:
        signal.signal(signal.SIGINT, previous)
    return f"It ended with exit code {code}." if code else None
