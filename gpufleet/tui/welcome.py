"""The first run with no provider: what was looked for, how to add one, and the demo."""

from collections.abc import Iterator
from typing import ClassVar

from textual.binding import BindingType

from gpufleet.config import default_config_path
from gpufleet.fleet.fleet import Fleet
from gpufleet.tui.dialogs.dialog import MessageDialog
from gpufleet.tui.themed_app import ThemedApp
from gpufleet.tui.widgets import Bullet
from gpufleet.views import glyphs


def _text(fleet: Fleet) -> Iterator[Bullet]:
    yield "", "One screen for every GPU that your team owns or rents.\n", "strong"
    if fleet.config.providers is None:
        yield "", "No provider was found. It looked for:\n", "text"
        yield from ((glyphs.DOT, f"{kind}: {place}", "muted") for kind, place in fleet.looked_for().items())
    else:
        yield "", "The config file lists no providers.", "text"
    path = fleet.config.path or default_config_path()
    yield (
        "",
        f"\nSet one of these up, or name your clusters, clouds and SSH hosts under providers in {path}",
        "text",
    )
    yield "", "`gpufleet init` writes that file, and `gpufleet doctor` checks it.", "accent"


class WelcomeDialog(MessageDialog):
    BINDINGS: ClassVar[list[BindingType]] = [
        ("enter,d", "app.demo", "Demo"),
        ("q,escape", "app.quit", "Quit"),
    ]


class WelcomeApp(ThemedApp[bool]):
    """It ends with True if the user asks for the demo."""

    def __init__(self, fleet: Fleet, *, ascii: bool) -> None:
        super().__init__(theme=fleet.config.theme, ascii=ascii)
        self._fleet = fleet

    def on_mount(self) -> None:
        keys = {"enter": "try the demo, a simulated fleet", "q": "quit"}
        self.push_screen(WelcomeDialog("Welcome to gpufleet", _text(self._fleet), keys=keys))

    def action_demo(self) -> None:
        self.exit(True)
