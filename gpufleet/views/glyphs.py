"""The symbols that the screen draws with, and their stand-ins under `--ascii`.

Everything is drawn in Unicode. `to_ascii` is applied last, and keeps every width, so no layout changes.
"""

import unicodedata
from functools import lru_cache

from gpufleet.views.cells import character_width

USED, LIGHT, IDLE, UNMEASURED, FREE, UNAVAILABLE, UNKNOWN = "■", "▪", "▲", "▣", "□", "×", "?"
FULL, HALF, HOLLOW = "●", "◐", "○"
WARNING, FAILED, BEST = "▲", "✗", "★"
CURSOR, MARK = "▌", "◆"
ASCENDING, DESCENDING, INSIDE = "↑", "↓", "›"
DOT, RULE, BAR, TRACK = "·", "─", "━", "╌"
LINE_BREAK = "↵"
LEVELS = "▁▂▃▄▅▆▇█"

_STAND_INS = {
    **dict(zip(LEVELS, "_.:-=+*#", strict=True)),
    **dict(zip("■▪▲▣□×●◐○✗✓★▌◆", "#+!o.x*~ox+*>*", strict=True)),
    **dict(zip("↑↓←→↵›‹·━╌…⚠•░▒▓▼▶▸❯", "^v<>|><.=-~!*.:#v>>>", strict=True)),
    **dict(zip("–—‘’“”≥≤≈°\N{NO-BREAK SPACE}", "--''\"\"><~  ", strict=True)),
    **dict(zip("▔▀▊▎▉▋▍▏▐▕", "--||||||||", strict=True)),
}


@lru_cache(maxsize=4096)
def _stand_in(character: str) -> str:
    if character.isascii():
        return character
    if character in _STAND_INS:
        return _STAND_INS[character]
    name = unicodedata.name(character, "")
    if name.startswith("BOX DRAWINGS"):
        return "+" if " AND " in name else "|" if "VERTICAL" in name else "-"
    width = character_width(character)
    letter = unicodedata.normalize("NFD", character)[0]
    return letter if width == 1 and letter.isascii() else "?" * width


def to_ascii(text: str) -> str:
    return text if text.isascii() else "".join(map(_stand_in, text))
