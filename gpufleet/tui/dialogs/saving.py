"""Saving text to a file that the user names."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from textual.app import App

from gpufleet.errors import UsageError, explain
from gpufleet.fleet.actions import Confirmation, Item
from gpufleet.storage import write_private_file
from gpufleet.text import plain
from gpufleet.tui.active_operations import in_background
from gpufleet.tui.dialogs.dialog import Question, alert, confirm


def typed_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def save_as(app: App[Any], what: str, suggested_name: str, content: Callable[[], str]) -> None:
    """Asks where, and asks again before it replaces a file."""

    def write(path: Path) -> None:
        in_background(
            app,
            lambda: write_private_file(path.resolve(), content().encode()),
            lambda _: app.notify(f"Saved {what} as {path}."),
            lambda error: alert(app, f"{path} was not saved", explain(error)),
        )

    def accept(answer: str) -> Callable[[], None]:
        path = typed_path(answer)
        if not _is_taken(path):
            return partial(write, path)
        replacing = Confirmation(f"Replace {path.name}?", [Item(str(path), "What it holds now is lost.")])
        return partial(confirm, app, replacing, "replace", partial(write, path), "bad")

    suggestion = re.sub(r"[^\w.-]+", "-", plain(suggested_name)).lstrip(".-")
    app.push_screen(Question(f"Save {what}", "Name the file.", accept, suggestion))


def _is_taken(path: Path) -> bool:
    try:
        if not path.parent.is_dir():
            raise UsageError(f"There is no folder {path.parent}")
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file", "Give a file's name.")
        return path.exists()
    except OSError as error:
        raise UsageError(f"Cannot save there: {error.strerror}") from error
