"""A log row as strips of the screen."""

import re
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from rich.cells import chop_cells
from rich.color import Color
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from gpufleet.tui.logs.buffer import LogRow
from gpufleet.tui.theme import Palette
from gpufleet.views.cells import Tone
from gpufleet.views.logs.pen import Pen

# The basic colours are drawn in the theme's own, which can be read on its background.
_TONES: dict[int, Tone] = {0: "muted", 1: "bad", 2: "good", 3: "warning", 4: "busy", 6: "accent", 7: "text"}
_RANK_TONES: tuple[Tone, ...] = ("accent", "good", "warning", "busy")
_EMPHASES = {1: "bold", 2: "dim", 3: "italic", 4: "underline", 7: "reverse", 9: "strike"}
_CONSOLE = Console()


class Look(NamedTuple):
    palette: Palette
    width: int
    wrap: bool = False
    left: int = 0  # columns scrolled out of sight
    rank_digits: int = 0  # none: ranks are not shown
    sought: str = ""


def pattern_for(sought: str) -> re.Pattern[str]:
    """Plain text. Case matters only if it has a capital."""
    return re.compile(re.escape(sought), re.IGNORECASE if sought == sought.lower() else 0)


@lru_cache(maxsize=256)
def paint(row: LogRow, look: Look, is_match: bool = False) -> tuple[Strip, ...]:
    styles = look.palette.styles
    gutter = [Segment("▌" if is_match else " ", styles["warning"])]
    if look.rank_digits:
        tone = _RANK_TONES[row.rank % len(_RANK_TONES)]
        gutter += [Segment(f"{row.rank:>{look.rank_digits}}", styles[tone]), Segment(" │ ", styles["faint"])]
    room = max(2, look.width - Strip(gutter).cell_length)
    text = _styled(row, look)
    if look.wrap:
        pieces = list(text.divide(list(accumulate(map(len, chop_cells(text.plain, room))))[:-1]))
    else:
        pieces = [text]
    left = 0 if look.wrap else look.left
    strips = (Strip(piece.render(_CONSOLE)).crop(left, left + room) for piece in pieces)
    return tuple(
        Strip([*gutter, *strip]).adjust_cell_length(look.width, styles["text"]).simplify() for strip in strips
    )


def _styled(row: LogRow, look: Look) -> Text:
    text = Text.assemble(*((piece, _style(pen, look.palette)) for piece, pen in row.line.pieces()), end="")
    if look.sought:
        for match in pattern_for(look.sought).finditer(row.line.text):
            text.stylize(look.palette.inverse_styles["warning"], *match.span())
    text.expand_tabs(8)
    return text


@lru_cache(maxsize=1024)
def _style(pen: Pen, palette: Palette) -> Style:
    emphases = pen.emphases
    if len(pen.foreground) == 1 and not pen.background and (tone := _TONES.get(pen.foreground[0] % 10)):
        style = palette.styles[tone]
    elif not pen.foreground and 2 in emphases:
        style, emphases = palette.styles["muted"], emphases - {2}
    else:
        style = palette.styles["text"] + Style(color=_colour(pen.foreground), bgcolor=_colour(pen.background))
    return style + Style.parse(" ".join(_EMPHASES[code] for code in emphases))


def _colour(codes: tuple[int, ...]) -> Color | None:
    match codes:
        case (code,):
            return Color.from_ansi(code % 10 + (8 if code >= 90 else 0))
        case (_, 5, index):
            return Color.from_ansi(index)
        case (_, 2, red, green, blue):
            return Color.from_rgb(red, green, blue)
    return None
