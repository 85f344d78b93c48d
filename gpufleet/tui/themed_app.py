"""The base of the dashboard and of the welcome screen: themes, `--ascii`, and outside text kept as text."""

import os
from collections.abc import Sequence
from typing import ClassVar, TypeVar

from textual.app import App
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.notifications import SeverityLevel

from gpufleet.text import plain, plain_lines
from gpufleet.tui.theme import PALETTES, SHARED_CSS, AsciiOnly, choose_theme

ResultT = TypeVar("ResultT")


class ThemedApp(App[ResultT]):
    CSS = SHARED_CSS
    TITLE = "gpufleet"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(self, *, theme: str | None = None, ascii: bool = False) -> None:
        # With `ansi_color`, NO_COLOR removes colours. Without it they turn to greys, some nearly invisible.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.animation_level = "none"
        self._ascii_filters = [AsciiOnly()] if ascii else []
        for palette in PALETTES.values():
            self.register_theme(palette.theme)
        self.theme = choose_theme(theme, no_color=self.no_color, color_system=self.console.color_system)

    def on_mount(self) -> None:
        # After Ctrl-Z and `fg` the terminal is blank, and Textual does not always draw all of it again.
        self.app_resume_signal.subscribe(self, lambda _: self.refresh(layout=True))

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii_filters]

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: SeverityLevel = "information",
        timeout: float | None = None,
        markup: bool = False,
    ) -> None:
        """Unlike Textual's own, it takes the message as plain text."""
        super().notify(
            plain_lines(message), title=plain(title), severity=severity, timeout=timeout, markup=markup
        )
