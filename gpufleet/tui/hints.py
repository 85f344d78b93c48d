"""Key hints, and the names of keys."""

from collections.abc import Mapping

from textual import events

from gpufleet.tui.canvas import Line
from gpufleet.views.cells import Cell, Span, cell, cut, width_of

GAP = "  "


def hint(key: str, label: str) -> Cell:
    return Span(key, "accent"), Span(f" {label}", "muted")


def hint_lines(keys: Mapping[str, str], width: int) -> list[Line]:
    """As many on each line as fit."""
    lines: list[Line] = []
    for key, label in keys.items():
        shown = cut(hint(key, label), width)
        fits = lines and width_of(lines[-1].spans) + len(GAP) + width_of(shown) <= width
        start = lines.pop().then(cell(GAP)) if fits else Line()
        lines.append(start.then(shown, command=key_name(key)))
    return lines


def key_name(shown: str) -> str:
    """The key that a click on a hint presses."""
    first = shown.split()[0]
    return "escape" if first == "esc" else first.replace("^", "ctrl+")


def key_of(event: events.Key) -> str:
    """The character that was typed, or else the key's name."""
    return event.character if event.character and event.is_printable and "+" not in event.key else event.key
