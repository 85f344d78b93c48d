"""Values that must never be shown or stored."""

import re
import threading
from collections.abc import Callable
from typing import Any

MASK = "********"
# Masking "1" or "true" wherever it occurs would garble the output and hide nothing.
SHORTEST_MASKED = 6
# Such as `us-east-1` or `llama3-70b`, and unlike any generated key.
_PLAIN_WORD = re.compile(r"[a-z]{0,12}[0-9]{0,4}[a-z]?|[A-Z]{0,12}[0-9]{0,4}[A-Z]?")
_SHORTEST_BEGINNING = 3

_lock = threading.Lock()
_known: frozenset[str] = frozenset()
_longest_first: tuple[str, ...] = ()


class Secret:
    """A key, token or password. It prints as a mask, and `redact` removes it from any other text."""

    __slots__ = ("_value",)

    def __init__(self, value: str) -> None:
        self._value = value
        _remember(value)

    def reveal(self) -> str:
        """The value, to put straight into a request. Do not keep it in a variable."""
        return self._value

    def __repr__(self) -> str:
        return MASK

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other._value == self._value

    def __hash__(self) -> int:
        return hash(self._value)


def redact(text: str) -> str:
    """Mask every secret that this process has seen."""
    for value in _longest_first:
        if value in text:
            text = text.replace(value, MASK)
    return text


def redact_name(name: str) -> str:
    """Masks all secrets but plain words: after `--secret AWS_REGION`, a region must keep its name."""
    for value in _longest_first:
        if value in name and not all(map(_PLAIN_WORD.fullmatch, re.split(r"[-_./]", value))):
            name = name.replace(value, MASK)
    return name


def redact_data(data: Any, mask: Callable[[str], str] = redact) -> Any:
    """Applies `mask` to all the text in JSON data."""
    if isinstance(data, dict):
        return {mask(key) if isinstance(key, str) else key: redact_data(it, mask) for key, it in data.items()}
    if isinstance(data, list | tuple):
        return [redact_data(item, mask) for item in data]
    return mask(data) if isinstance(data, str) else data


def in_json(text: str) -> bool:
    """Whether a secret occurs in this JSON, where it may be escaped."""
    from json import dumps

    return any(dumps(value, ensure_ascii=False)[1:-1] in text for value in _longest_first)


def redact_unfinished(text: str) -> str:
    """As `redact`, for text whose rest is yet to come: it also loses a secret's beginning at its end."""
    text = redact(text)
    end = len(text)
    for value in _longest_first:
        start = text.find(value[:_SHORTEST_BEGINNING], max(0, len(text) - len(value)))
        while start != -1 and not value.startswith(text[start:]):
            start = text.find(value[:_SHORTEST_BEGINNING], start + 1)
        if start != -1:
            end = min(end, start)
    return text[:end]


def _remember(value: str) -> None:
    global _known, _longest_first
    # Logs are masked line by line, so each line of a secret counts too.
    parts = {part.strip() for part in (value, *value.splitlines())}
    with _lock:
        _known |= {part for part in parts if len(part) >= SHORTEST_MASKED}
        _longest_first = tuple(sorted(_known, key=len, reverse=True))
