"""A screen as an SVG that needs nothing from outside.

Every word is placed on the grid, and lines and blocks are drawn as shapes, so any monospace font will do.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from rich.cells import cell_len
from rich.color import Color
from rich.style import Style
from textual.strip import Strip

WIDTH, HEIGHT, MARGIN, BASELINE = 9, 20, 16, 15
_FONT = 'font-family="\'DejaVu Sans Mono\',Menlo,Consolas,monospace" font-size="15"'
# Relative to the top left corner of a cell.
_STROKES = {
    "─": "m0 10h9",
    "│": "m4.5 0v20",
    "╭": "m9 10q-4.5 0-4.5 4.5v5.5",
    "╮": "m0 10q4.5 0 4.5 4.5v5.5",
    "╰": "m9 10q-4.5 0-4.5-4.5v-5.5",
    "╯": "m0 10q4.5 0 4.5-4.5v-5.5",
    "├": "m4.5 0v20m0-10h4.5",
    "┤": "m4.5 0v20m0-10h-4.5",
}
_FILLS = {
    **{level: f"m0 20h9v-{2.5 * eighths:g}h-9z" for eighths, level in enumerate("▁▂▃▄▅▆▇█", 1)},
    "▌": "m0 0h4v20h-4z",
    "▏": "m0 2h1.5v16h-1.5z",
    "┃": "m3 0h3v20h-3z",
    "━": "m0 8.5h9v3h-9z",
}
_PIECE = re.compile(r"─+|[!-~]+|\S")


def as_svg(screen: Sequence[Strip], background: str) -> str:
    grounds: list[str] = []
    words: list[str] = []
    strokes: dict[str, list[str]] = defaultdict(list)
    fills: dict[str, list[str]] = defaultdict(list)
    for row, strip in enumerate(screen):
        left, y = 0, row * HEIGHT
        for text, style, _ in strip.simplify():
            ink, ground = _colours(style or Style(), background)
            if ground != background:
                size = f'width="{cell_len(text) * WIDTH}" height="{HEIGHT}"'
                grounds.append(f'<rect x="{left}" y="{y}" {size} fill="{ground}"/>')
            for match in _PIECE.finditer(text):
                piece, x = match[0], left + cell_len(text[: match.start()]) * WIDTH
                if piece[0] in _STROKES:
                    strokes[ink].append(f"M{x} {y}" + _STROKES.get(piece, f"m0 10h{len(piece) * WIDTH}"))
                elif piece in _FILLS:
                    fills[ink].append(f"M{x} {y}{_FILLS[piece]}")
                else:
                    bold = ' font-weight="bold"' if style and style.bold else ""
                    words.append(
                        f'<text x="{x}" y="{y + BASELINE}" fill="{ink}"{bold}>{escape(piece)}</text>'
                    )
            left += cell_len(text) * WIDTH
    width, height = screen[0].cell_length * WIDTH + 2 * MARGIN, len(screen) * HEIGHT + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {_FONT}>',
        f'<rect width="{width}" height="{height}" rx="10" fill="{background}"/>',
        f'<g transform="translate({MARGIN} {MARGIN})">',
        f'<g shape-rendering="crispEdges">{"".join(grounds)}</g>',
        *(f'<path fill="none" stroke="{ink}" d="{"".join(path)}"/>' for ink, path in strokes.items()),
        *(
            f'<path fill="{ink}" shape-rendering="crispEdges" d="{"".join(path)}"/>'
            for ink, path in fills.items()
        ),
        "".join(words),
        "</g></svg>\n",
    ]
    return "\n".join(parts)


def _colours(style: Style, background: str) -> tuple[str, str]:
    ink, ground = _hex(style.color, background), _hex(style.bgcolor, background)
    return (ground, ink) if style.reverse else (ink, ground)


def _hex(colour: Color | None, default: str) -> str:
    return default if colour is None or colour.is_default else colour.get_truecolor().hex
