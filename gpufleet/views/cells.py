"""Text with a tone, which the theme turns into a colour, and how it is fitted to a width."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

from gpufleet.secret import redact_name

Tone = Literal[
    "text", "strong", "muted", "faint", "accent", "good", "warning", "bad", "busy", "working", "border"
]
Align = Literal["left", "right"]

ELLIPSIS = "…"
# It follows a symbol to ask for its emoji form, which some terminals draw one column wide and others two.
EMOJI_SELECTOR = "\ufe0f"


class Span(NamedTuple):
    text: str
    tone: Tone = "text"


Cell = tuple[Span, ...]  # a table cell, or a whole line
_new = tuple.__new__  # three times as quick as calling Span


def cell(text: str | None, tone: Tone = "text") -> Cell:
    """Secrets are masked here, before the text can be cut in the middle of one."""
    return (_new(Span, (redact_name(text).replace(EMOJI_SELECTOR, ""), tone)),) if text else ()


def joined(cells: Iterable[Cell], separator: str = " ") -> Cell:
    """The cells that are not empty, one after another."""
    spans: list[Span] = []
    between = cell(separator, "faint")
    for part in filter(None, cells):
        spans += between + part if spans else part
    return tuple(spans)


def merged(spans: Iterable[Span]) -> Cell:
    """Neighbours of one tone as one span, which costs fewer escape codes."""
    runs = groupby(spans, key=lambda span: span.tone)
    return tuple(Span("".join(span.text for span in run), tone) for tone, run in runs)


def text_of(spans: Cell) -> str:
    return "".join(span.text for span in spans)


def text_width(text: str) -> int:
    return len(text) if text.isascii() else _measured_width(text)


@lru_cache(maxsize=1024)
def _measured_width(text: str) -> int:
    from rich.cells import cell_len  # Imported late: ASCII needs no width tables.

    return cell_len(text)


def graphemes(text: str) -> list[tuple[str, int]]:
    """Each character as a reader sees it, with its width. An emoji may be several code points."""
    from rich.cells import split_graphemes

    return [(text[start:end], width) for start, end, width in split_graphemes(text)[0]]


def width_of(spans: Cell) -> int:
    width = 0
    for text, _ in spans:  # Inlined: this is the hottest loop in drawing a table.
        width += len(text) if text.isascii() else _measured_width(text)
    return width


def _leading(characters: Iterable[tuple[str, int]], width: int) -> list[str]:
    return [character for character, size in characters if (width := width - size) >= 0]


def _head(text: str, width: int) -> str:
    return text[:width] if text.isascii() else "".join(_leading(graphemes(text), width))


def _tail(text: str, width: int) -> str:
    """As much of its end as fits."""
    if text.isascii():
        return text[max(0, len(text) - width) :]
    return "".join(reversed(_leading(reversed(graphemes(text)), width)))


def cut(spans: Cell, width: int) -> Cell:
    """At most `width` columns, with a mark where something is left out."""
    if width_of(spans) <= width:
        return spans
    kept: list[Span] = []
    left = width - 1
    for text, tone in spans if width > 0 else ():
        head = _head(text, left)
        if head != text:
            return (*kept, Span(head + ELLIPSIS, tone))
        kept.append(Span(text, tone))
        left -= text_width(text)
    return ()


def cut_middle(spans: Cell, width: int) -> Cell:
    """For a generated name, which differs from its neighbours at the end."""
    if len(spans) != 1 or width_of(spans) <= width or width < 2:
        return cut(spans, width)
    text, tone = spans[0]
    end = _tail(text, (width - 1) // 2)
    return cell(_head(text, width - 1 - text_width(end)) + ELLIPSIS + end, tone)


def fit(spans: Cell, width: int, align: Align = "left") -> Cell:
    """Exactly `width` columns."""
    spare = width - width_of(spans)
    if spare < 0:
        spans = cut(spans, width)
        spare = width - width_of(spans)
    return spans + _blank(spare) if align == "left" else _blank(spare) + spans


@lru_cache(maxsize=512)
def _blank(width: int) -> Cell:
    return cell(" " * width)


def spread(left: Cell, right: Cell, width: int) -> Cell:
    """One part at each end of a line. The left one gives way."""
    right = cut(right, width)
    return fit(left, width - width_of(right)) + right


def flow(parts: Iterable[Cell], width: int, separator: str = "  ") -> list[Cell]:
    """As many parts on each line as fit."""
    lines: list[Cell] = []
    taken = 0
    for part in filter(None, parts):
        taken += len(separator) + width_of(part)
        if lines and taken <= width:
            lines[-1] = joined((lines[-1], part), separator)
        else:
            taken = width_of(part)
            lines.append(cut(part, width))
    return lines


def wrap(text: str, width: int, tone: Tone = "text") -> list[Cell]:
    """All of the text, broken between words where it can be."""
    width = max(2, width)
    pieces = (cell(piece, tone) for word in redact_name(text).split() for piece in _pieces(word, width))
    return [cell(text_of(line), tone) for line in flow(pieces, width, " ")]


def _pieces(word: str, width: int) -> Iterator[str]:
    while word:
        head = _head(word, width) or word
        yield head
        word = word[len(head) :]
