"""A job's raw output as lines that are safe to show. How the bytes were chunked never changes the lines."""

import codecs
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from gpufleet.secret import redact, redact_unfinished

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
def _pen_after(pen: Pen, parameters: str) -> Pen:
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
def _sgr_sequence(pen: Pen) -> str:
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


LONGEST_LINE = 65_536  # characters
CUT_MARK = " [line cut]"
_LONGEST_SEQUENCE = 4096

# The one group holds the parameters of a colour change. All else that matches is dropped.
_CONTROL = re.compile(
    r"\x1b\[([0-9;:]{0,128})m"
    r"|\x1b\[[0-?]{0,128}[ -/]{0,8}[@-~]"  # cursor movement, erasing, modes
    rf"|\x1b[\]PX^_][^\x07\x1b\r\n]{{0,{_LONGEST_SEQUENCE}}}(?:\x07|\x1b\\)"  # titles, links, clipboard
    r"|\x1b[ -/]{0,8}[0-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]"
)
_UNFINISHED_CONTROL = re.compile(
    r"\x1b(?:\[[0-?]{0,128}[ -/]{0,8}"
    rf"|[\]PX^_][^\x07\x1b\r\n]{{0,{_LONGEST_SEQUENCE}}}\x1b?"
    r"|[ -/]{0,8})\Z"
)


class LogLine(NamedTuple):
    text: str  # no secrets, and no control characters but tabs
    pens: tuple[tuple[int, Pen], ...] = ()  # each change of pen, with its offset in `text`

    def pieces(self) -> Iterator[tuple[str, Pen]]:
        start, pen = 0, PLAIN
        for end, next_pen in (*self.pens, (len(self.text), PLAIN)):
            if piece := self.text[start:end]:
                yield piece, pen
            start, pen = end, next_pen

    def ansi(self) -> str:
        """The text with its colours and nothing else. They end with the line."""
        return "".join(
            piece if pen == PLAIN else f"{_sgr_sequence(pen)}{piece}\x1b[0m" for piece, pen in self.pieces()
        )


class LogDecoder:
    """Decodes one stream. Text after a carriage return replaces the line, as a progress bar intends."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished_control = ""
        self._pen = PLAIN
        self._clear_line()

    def feed(self, data: bytes) -> list[LogLine]:
        """The lines that this chunk finishes."""
        text = self._unfinished_control + self._utf8.decode(data)
        unfinished = _UNFINISHED_CONTROL.search(text, max(0, len(text) - _LONGEST_SEQUENCE - 3))
        self._unfinished_control = unfinished[0] if unfinished else ""
        *finished, rest = text[: len(text) - len(self._unfinished_control)].split("\n")
        lines = [self._end_line(raw) for raw in finished]
        self._write(rest)
        return lines

    @property
    def pending(self) -> LogLine | None:
        """The line that is still being written or redrawn."""
        return self._line(finished=False) if self._text else None

    def finish(self) -> list[LogLine]:
        """The last line, if the stream ended without a line break."""
        self._unfinished_control = ""
        last = self._end_line(self._utf8.decode(b"", final=True))
        return [last] if last.text else []

    def _clear_line(self) -> None:
        self._text = ""
        self._pens: list[tuple[int, Pen]] = []
        self._line_pen = PLAIN
        self._returned = False

    def _end_line(self, raw: str) -> LogLine:
        if not self._text and self._pen is PLAIN and len(raw) <= LONGEST_LINE and raw.isprintable():
            return LogLine(redact(raw))
        self._write(raw)
        line = self._line(finished=True)
        self._clear_line()
        return line

    def _write(self, raw: str) -> None:
        for redraw, drawing in enumerate(raw.split("\r")):
            self._returned = self._returned or redraw > 0
            parts = _CONTROL.split(drawing)
            self._append(parts[0])
            for parameters, text in zip(parts[1::2], parts[2::2], strict=True):
                if parameters is not None:
                    self._pen = _pen_after(self._pen, parameters)
                self._append(text)

    def _append(self, text: str) -> None:
        if not text:
            return
        if self._returned:
            self._clear_line()
        length = len(self._text)
        if length > LONGEST_LINE:
            return
        if self._pen != self._line_pen:
            self._pens.append((length, self._pen))
            self._line_pen = self._pen
        self._text += text[: LONGEST_LINE + 1 - length]  # One too many shows that it was cut.

    def _line(self, *, finished: bool) -> LogLine:
        text, cut = self._text[:LONGEST_LINE], len(self._text) > LONGEST_LINE
        safe = redact(text) if finished and not cut else redact_unfinished(text)
        # Masking moves the offsets, so a line with a secret in it loses its colours.
        pens = tuple(self._pens) if text.startswith(safe) else ()
        return LogLine(safe + CUT_MARK if cut else safe, pens)
