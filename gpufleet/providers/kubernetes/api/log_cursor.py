"""Keeps our place in a container's log, so that a new connection neither repeats nor loses a byte."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)) ")
_MAY_BECOME_STAMP = re.compile(rb"\d[\dTZ:.+-]{0,34}")
_PIECE = re.compile(rb"[^\n]*\n|[^\n]+")
# Standard output and standard error are stamped apart, so the order of stamps is only nearly that of lines.
OVERLAP = timedelta(seconds=1)
RECENT_STAMPS = 10_000


class LogCursor:
    """Reads replies made with `timestamps=true`. Our place is the last line's stamp, and an offset in it."""

    def __init__(self) -> None:
        self._stamp = b""
        self._recent = deque[bytes](maxlen=RECENT_STAMPS)  # Several lines can share a stamp.
        self._offset = 0
        self._newest = b""
        self._line_open = False

    @property
    def since_time(self) -> str | None:
        """Where the next reply should start: a little early, since the server counts whole seconds."""
        if not self._stamp:
            return None
        moment = datetime.fromisoformat(self._stamp.decode()) - OVERLAP
        return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"

    def unseen(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """What one reply adds, without its stamps. A line that has not ended yet is passed on as it is."""
        replaying = bool(self._stamp)
        lines_to_pass, bytes_to_pass = self._recent.count(self._stamp), self._offset
        for pieces in _pieces(chunks):
            output = bytearray()
            for stamp, text in pieces:
                if replaying and stamp and stamp > self._newest:  # Our line is gone: a restart, or rotation.
                    replaying, bytes_to_pass = False, 0
                elif replaying and stamp == self._stamp:
                    lines_to_pass -= 1
                    replaying, stamp = lines_to_pass > 0, None
                if replaying:
                    continue
                if stamp is not None:
                    output += self._begin_line(stamp)
                    bytes_to_pass = 0
                text, bytes_to_pass = text[bytes_to_pass:], max(0, bytes_to_pass - len(text))
                output += self._advance(text)
            if output:
                yield bytes(output)

    def _begin_line(self, stamp: bytes) -> bytes:
        if stamp:
            self._recent.append(stamp)
            self._stamp, self._newest, self._offset = stamp, max(stamp, self._newest), 0
        abandoned, self._line_open = self._line_open, False
        return b"\n" if abandoned else b""

    def _advance(self, text: bytes) -> bytes:
        if text:
            self._offset += len(text)
            self._line_open = not text.endswith(b"\n")
        return text


def _pieces(chunks: Iterable[bytes]) -> Iterator[list[tuple[bytes | None, bytes]]]:
    """For each chunk, its lines as stamp and text. The stamp is None for the rest of an earlier line."""
    at_start, held = True, b""
    for chunk in chunks:
        pieces: list[tuple[bytes | None, bytes]] = []
        found, held = _PIECE.findall(held + chunk), b""
        for piece in found:
            if not at_start:
                pieces.append((None, piece))
            elif stamp := _STAMP.match(piece):
                pieces.append((stamp[1], piece[stamp.end() :]))
            elif _MAY_BECOME_STAMP.fullmatch(piece):
                held = piece
                continue
            else:
                pieces.append((b"", piece))  # The kubelet's own complaint.
            at_start = piece.endswith(b"\n")
        yield pieces
