"""Server-sent events."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpufleet.errors import ProviderError

MAX_EVENT_CHARACTERS = 16 * 2**20


class ServerEvent(NamedTuple):
    id: str | None  # the last one given, by this event or an earlier one
    data: str


def parse_events(chunks: Iterable[bytes]) -> Iterator[ServerEvent]:
    """Gives the same events however the stream is cut into chunks. An unfinished event is never given."""
    rest, last_id, split_crlf = "", None, ""
    for text in codecs.iterdecode(chunks, "utf-8-sig", errors="replace"):
        *blocks, rest = (rest + re.sub(r"\r\n?", "\n", text.removeprefix(split_crlf))).split("\n\n")
        split_crlf = "\n" if text.endswith("\r") else ""
        for block in blocks:
            for given in re.findall(r"(?m)^id(?:: ?([^\0\n]*))?$", block):
                last_id = given or None
            if data := re.findall(r"(?m)^data(?:: ?(.*))?$", block):
                yield ServerEvent(last_id, "\n".join(data))
        if len(rest) > MAX_EVENT_CHARACTERS:
            raise ProviderError(f"The stream sent an event of more than {MAX_EVENT_CHARACTERS >> 20} MiB")
