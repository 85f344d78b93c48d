"""Fixed keys and what they do, as lines. A click on a hint stands for its key."""

from collections.abc import Mapping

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
        lines.append(start.then(shown, command=_key_name(key)))
    return lines


def _key_name(shown: str) -> str:
    first = shown.split()[0]
    return "escape" if first == "esc" else first.replace("^", "ctrl+")
