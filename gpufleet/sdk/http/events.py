"""Server-sent events."""

import re
from typing import NamedTuple

from gpufleet.errors import ProviderError

MAX_EVENT_BYTES = 16 * 2**20

_LINE_END = re.compile(rb"\r\n|\r|\n")


class ServerEvent(NamedTuple):
    id: str | None  # the last one given, by this event or an earlier one
    data: str


class EventParser:
    """Gives the same events however the stream is cut into chunks. An unfinished event is never given."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._after_carriage_return = False
        self._id: str | None = None
        self._data = bytearray()

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        if not chunk:
            return []
        rest = chunk.removeprefix(b"\n") if self._after_carriage_return else chunk
        self._after_carriage_return = chunk.endswith(b"\r")
        *endings, unfinished = _LINE_END.split(rest)
        events = []
        for ending in endings:
            line, self._line = bytes(self._line + ending), bytearray()
            if line:
                self._read_field(line)
            elif self._data:
                events.append(ServerEvent(self._id, self._data[:-1].decode(errors="replace")))
                self._data.clear()
        self._line += unfinished
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise ProviderError(f"The stream sent an event of more than {MAX_EVENT_BYTES >> 20} MiB")
        return events

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data += value + b"\n"
        elif name == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace") or None
