"""The base of the dashboard and of the welcome screen: themes, `--ascii`, notices and key order."""

import gc
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from rich.console import RenderableType
from textual import events
from textual.actions import SkipAction
from textual.app import App
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.notifications import SeverityLevel
from textual.screen import Screen
from textual.widget import Widget

from gpufleet.text import plain, plain_lines
from gpufleet.tui.theme import PALETTES, AsciiOnly, choose_theme
from gpufleet.views.cells import EMOJI_SELECTOR

ResultT = TypeVar("ResultT")


class DropsTypeAhead:
    """For a screen that must be seen first: keys typed before it was displayed do not reach it."""

    displayed_at = math.inf

    def on_screen_suspend(self) -> None:
        self.displayed_at = math.inf


class ThemedApp(App[ResultT]):
    CSS_PATH = Path(__file__).with_name("app.tcss")
    TITLE = "gpufleet"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "interrupt", show=False, priority=True)]

    def __init__(self, *, theme: str | None = None, ascii: bool = False) -> None:
        # With `ansi_color`, NO_COLOR removes colours. Without it they turn to greys, some nearly invisible.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.animation_level = "none"
        self._ascii_filters = [AsciiOnly()] if ascii else []
        for palette in PALETTES.values():
            self.register_theme(palette.theme)
        self.theme = choose_theme(theme, no_color=self.no_color, color_system=self.console.color_system)

    def on_ready(self) -> None:
        gc.enable()  # The command line leaves it off until now.

    def on_mount(self) -> None:
        # After Ctrl-Z and `fg` the terminal is blank, and Textual does not always draw all of it again.
        self.app_resume_signal.subscribe(self, lambda _: self.refresh(layout=True))

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste):
            await self._deliver(event)
        else:
            await super().on_event(event)

    async def _deliver(self, event: events.Key | events.Paste) -> None:
        """Handle a key to its end before the next one is read.

        Textual queues a key for the focused widget, and runs its binding only once it has bubbled back. In a
        burst, the keys after a Tab, a Backspace or a `/` would overtake it and reach the wrong widget.
        """
        screen, self.app_focus = self.screen, True
        for widget in screen.walk_children(Widget, with_self=True):  # A dialog or prompt may be opening.
            await widget._mounted_event.wait()
        key = event.key if isinstance(event, events.Key) else ""
        too_early = isinstance(screen, DropsTypeAhead) and event.time < screen.displayed_at
        if not await self._check_bindings(key, priority=True) and not too_early:
            event.bubble = False  # type: ignore[misc]
            await (screen.focused or screen)._dispatch_message(event)
            if not event._stop_propagation:
                await self._check_bindings(key)

    def _display(self, screen: Screen[Any], renderable: RenderableType | None) -> None:
        """`call_after_refresh` comes a few frames later, and would drop a prompt answer."""
        if isinstance(screen, DropsTypeAhead) and screen.is_active and renderable and not self._batch_count:
            screen.displayed_at = min(screen.displayed_at, events.Event().time)  # the clock that stamps keys
        super()._display(screen, renderable)

    async def action_interrupt(self) -> None:
        if getattr(self.focused, "selected_text", ""):
            raise SkipAction  # The field copies it.
        await self.action_quit()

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
        message, title = (it.replace(EMOJI_SELECTOR, "") for it in (plain_lines(message), plain(title)))
        super().notify(
            f"{title}: {message}" if title else message, severity=severity, timeout=timeout, markup=markup
        )
