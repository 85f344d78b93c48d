"""Quitting, which asks first while something is being launched or torn down."""

from typing import Any

from textual.app import App

from gpufleet.fleet.actions import Confirmation, Item
from gpufleet.tui.active_operations import active_operations
from gpufleet.tui.dialogs.asking import ConfirmDialog

_RISK = "If a machine has been rented, it could be left billing. The next run shows what became of it."


class _QuitDialog(ConfirmDialog):
    pass


def ask_to_quit(app: App[Any]) -> None:
    """Ctrl-C at the question quits, so that it can never be trapped."""
    if not active_operations(app) or isinstance(app.screen, _QuitDialog):
        app.exit()
        return
    items = [
        Item(action.name, "is not finished, and quitting cuts it short.") for action in active_operations(app)
    ]
    app.push_screen(_QuitDialog(Confirmation("Quit now?", items, [_RISK]), "quit", app.exit, "warning"))
