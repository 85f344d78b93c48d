"""The themes, and the style of each tone.

Draw in Unicode, with the symbols of `views.glyphs`: under `--ascii` the app translates all that it shows.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.color import Color
from textual.filter import LineFilter
from textual.theme import Theme

from gpufleet.errors import UsageError
from gpufleet.views.cells import Tone
from gpufleet.views.glyphs import to_ascii


@dataclass(frozen=True, eq=False)
class Palette:
    """Colours are `#rrggbb`, or one of the terminal's own sixteen by name."""

    name: str
    dark: bool
    background: str
    selection: str
    field: str  # the background of a text field
    tones: Mapping[Tone, str]

    @property
    def ansi(self) -> bool:
        return self.background == "default"

    def _css(self, colour: str) -> str:
        return f"ansi_{colour}" if self.ansi else colour

    @cached_property
    def styles(self) -> Mapping[Tone, Style]:
        """Each has a background, which a widget that draws its own lines does not inherit."""
        return {
            tone: Style(
                color=colour,
                bgcolor=self.background,
                bold=tone == "strong" or None,
                dim=(self.ansi and tone in ("muted", "faint", "border")) or None,
            )
            for tone, colour in self.tones.items()
        }

    @cached_property
    def selected_styles(self) -> Mapping[Tone, Style]:
        """The terminal's own colours are unknown, so only reverse video is sure to be readable there."""
        if self.ansi:
            return dict.fromkeys(self.tones, self.styles["text"] + Style(reverse=True))
        return {tone: style + Style(bgcolor=self.selection) for tone, style in self.styles.items()}

    @cached_property
    def inverse_styles(self) -> Mapping[Tone, Style]:
        """For a badge or the open tab."""
        return {tone: style + Style(reverse=True, bold=True) for tone, style in self.styles.items()}

    @cached_property
    def theme(self) -> Theme:
        tones = {tone: self._css(colour) for tone, colour in self.tones.items()}
        background = self._css(self.background)
        return Theme(
            name=self.name,
            dark=self.dark,
            ansi=self.ansi,
            primary=tones["accent"],
            secondary=tones["busy"],
            accent=tones["accent"],
            success=tones["good"],
            warning=tones["warning"],
            error=tones["bad"],
            foreground=tones["text"],
            background=background,
            variables={
                **{name: tones[name] for name in ("strong", "muted")},
                "muted-style": "dim" if self.ansi else "none",
                "rule": tones["border"],
                "field": self._css(self.field),
                "selection": self._css(self.selection),
                **({"ansi-background": background, "ansi-foreground": tones["text"]} if self.ansi else {}),
            },
        )


def _tones(colours: str) -> Mapping[Tone, str]:
    return dict(zip(get_args(Tone), colours.split(), strict=True))


# In the order of `Tone`: text, strong, muted, faint, accent, good, warning, bad, busy, working, border.
_DARK = _tones("#c5ccd8 #f2f5fa #8590a3 #4a5365 #5fd0e8 #6fdc8c #f5bd4f #ff7079 #6ca4ff #5a7fc0 #333c4d")
_LIGHT = _tones("#2c3340 #0b0f17 #5f6b7c #aab2bf #00728c #17803b #a35d00 #c8232f #1f5fd6 #5c84cc #bcc4d0")
_ANSI = _tones("default default default default cyan green yellow red bright_blue bright_blue default")

PALETTES: Mapping[str, Palette] = {
    "dark": Palette("dark", True, "#0e1117", "#222d42", "#181e29", _DARK),
    "light": Palette("light", False, "#fcfcfd", "#dce7f9", "#eef1f6", _LIGHT),
    "ansi": Palette("ansi", True, "default", "default", "default", _ANSI),
}


def choose_theme(configured: str | None, *, no_color: bool, color_system: str | None) -> str:
    """What the user asked for, or else what suits the terminal."""
    wanted = (configured or "auto").strip().lower()
    if wanted != "auto" and wanted not in PALETTES:
        raise UsageError(f"Unknown theme {configured!r}", f"Use auto, {', '.join(PALETTES)}.")
    if no_color:
        return "ansi"
    if wanted != "auto":
        return wanted
    if color_system not in ("truecolor", "256"):
        return "ansi"
    return "light" if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else "dark"


def palette_of(app: App[Any]) -> Palette:
    return PALETTES.get(app.theme, PALETTES["dark"])


class AsciiOnly(LineFilter):
    """Applied to every line of every widget, borders and scroll bars included."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(to_ascii(text), style, control) for text, style, control in segments]
