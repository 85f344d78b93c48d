"""The colours and emphasis that SGR escape sequences select."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

# Bold, dim, italic, underline, reverse, strike. Blinking and concealed text are shown plainly.
_EMPHASES = frozenset({1, 2, 3, 4, 7, 9})
_ENDS_EMPHASES = {22: {1, 2}, 23: {3}, 24: {4}, 27: {7}, 29: {9}}
_FOREGROUNDS = frozenset({*range(30, 39), *range(90, 98)})
_BACKGROUNDS = frozenset({*range(40, 49), *range(100, 108)})
_EXTENDED = (38, 48, 58)
_EXTENDED_VALUES = {5: 1, 2: 3}  # a palette index, or red, green and blue


class Pen(NamedTuple):
    """A colour is held as its SGR codes: `(31,)`, `(38, 5, 208)`, or nothing for the default."""

    foreground: tuple[int, ...] = ()
    background: tuple[int, ...] = ()
    emphases: frozenset[int] = frozenset()


PLAIN = Pen()


@lru_cache(maxsize=1024)
def changed(pen: Pen, parameters: str) -> Pen:
    """The pen after `ESC [ parameters m`."""
    for codes in _commands(parameters):
        code = codes[0]
        if code == 0:
            pen = PLAIN
        elif code in _FOREGROUNDS or code == 39:
            pen = pen._replace(foreground=() if code == 39 else codes)
        elif code in _BACKGROUNDS or code == 49:
            pen = pen._replace(background=() if code == 49 else codes)
        elif code in _EMPHASES:
            pen = pen._replace(emphases=pen.emphases | {code})
        elif code in _ENDS_EMPHASES:
            pen = pen._replace(emphases=pen.emphases - _ENDS_EMPHASES[code])
    return PLAIN if pen == PLAIN else pen


@lru_cache(maxsize=1024)
def painted_with(pen: Pen) -> str:
    """The sequence that selects this pen after a reset."""
    return f"\x1b[{';'.join(map(str, (*sorted(pen.emphases), *pen.foreground, *pen.background)))}m"


def _commands(parameters: str) -> Iterator[tuple[int, ...]]:
    fields = ([int(number or 0) for number in field.split(":")] for field in parameters.split(";"))
    for code, *details in fields:
        if code not in _EXTENDED:
            yield (24,) if code == 4 and details == [0] else (code,)
            continue
        mode, *values = details or next(fields, [0])
        count = _EXTENDED_VALUES.get(mode, 0)
        # With colons, a colour space may come before the values.
        values = values[-count:] if details else [field[0] for field in islice(fields, count)]
        if count and len(values) == count and max(values) <= 255:
            yield (code, mode, *values)
