"""The base of the dashboard and of the welcome screen: themes, `--ascii`, and no animation."""

import os
from collections.abc import Sequence
from typing import TypeVar

from textual.app import App
from textual.filter import LineFilter

from gpufleet.tui.theme import PALETTES, SHARED_CSS, AsciiOnly, choose_theme

ResultT = TypeVar("ResultT")


class ThemedApp(App[ResultT]):
    CSS = SHARED_CSS
    TITLE = "gpufleet"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, *, theme: str | None = None, ascii: bool = False) -> None:
        # With `ansi_color`, NO_COLOR removes colours. Without it they turn to greys, some nearly invisible.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.animation_level = "none"
        self._ascii_filters = [AsciiOnly()] if ascii else []
        for palette in PALETTES.values():
            self.register_theme(palette.theme)
        self.theme = choose_theme(theme, no_color=self.no_color, color_system=self.console.color_system)

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii_filters]
