"""The first run with no provider: what was looked for, how to add one, and the demo."""

from collections.abc import Mapping
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Resize

from gpufleet.config import default_config_path
from gpufleet.fleet.fleet import Fleet
from gpufleet.text import plain
from gpufleet.tui import frames
from gpufleet.tui.canvas import Canvas, Line
from gpufleet.tui.themed_app import ThemedApp
from gpufleet.views.cells import Cell, Span, cell, wrap
from gpufleet.views.details import fact_lines

WIDEST = 96


def _looked_for(places: Mapping[str, str], width: int) -> list[Cell]:
    return fact_lines(((kind, cell(plain(place))) for kind, place in places.items()), width, columns=1)


def _text(fleet: Fleet, width: int) -> list[Cell]:
    path = plain(str(fleet.config.path or default_config_path()))
    if fleet.config.providers is None:
        found = [cell("No provider was found. It looked for:"), (), *_looked_for(fleet.looked_for(), width)]
    else:
        found = [cell("The config file lists no providers.")]
    advice = f"Set one of these up, or name your clusters, clouds and SSH hosts under providers in {path}"
    return [
        cell("One screen for every GPU that your team owns or rents.", "strong"),
        (),
        *found,
        (),
        *wrap(advice, width),
        (
            Span("gpufleet init", "accent"),
            Span(" writes that file, and "),
            Span("gpufleet doctor", "accent"),
            Span(" checks it."),
        ),
    ]


class WelcomeApp(ThemedApp[bool]):
    """It ends with True if the user asks for the demo."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter,d", "demo"), Binding("q,escape", "quit")]

    def __init__(self, fleet: Fleet, *, ascii: bool) -> None:
        super().__init__(theme=fleet.config.theme, ascii=ascii)
        self._fleet, self._canvas = fleet, Canvas()

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_resize(self, event: Resize) -> None:
        width = max(frames.FRAME_WIDTH + 20, min(WIDEST, event.size.width))
        text = _text(self._fleet, width - frames.FRAME_WIDTH)
        keys = (
            Span("enter", "accent"),
            Span(" try the demo, a simulated fleet   "),
            Span("q", "accent"),
            Span(" quit"),
        )
        title = (Span("Welcome to gpu", "strong"), Span("fleet", "accent"))
        body = frames.filled(text, width, min(len(text), event.size.height - frames.FRAME_HEIGHT))
        box = [frames.top(title, (), width), *body, frames.bottom(keys, (), width)]
        margin = cell(" " * ((event.size.width - width) // 2))
        above = [Line()] * ((event.size.height - len(box)) // 2)
        self._canvas.show(above + [Line(margin + line.spans) for line in box])

    def action_demo(self) -> None:
        self.exit(True)
