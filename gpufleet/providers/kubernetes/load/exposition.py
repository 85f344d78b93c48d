"""Prometheus's text format."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

MAX_LINE_CHARACTERS = 1 << 16

_NAME = re.compile(r"[ \t]*([a-zA-Z_:][a-zA-Z0-9_:]*)[ \t]*")
_LABEL = re.compile(r'[ \t]*([a-zA-Z_][a-zA-Z0-9_]*)[ \t]*=[ \t]*"((?:[^"\\]++|\\.)*+)"[ \t]*,?')
_ESCAPE = re.compile(r"\\(.)")


class Sample(NamedTuple):
    metric: str
    labels: Mapping[str, str]
    value: float


def parse_samples(text: str, wanted: Container[str]) -> Iterator[Sample]:
    """The samples of the wanted metrics. Lines that make no sense are passed over."""
    for line in text.split("\n"):
        name = _NAME.match(line)
        if name and name[1] in wanted and len(line) <= MAX_LINE_CHARACTERS:
            try:
                yield Sample(name[1], *_labels_and_value(line, name.end()))
            except (ValueError, IndexError):
                continue


def _labels_and_value(line: str, position: int) -> tuple[dict[str, str], float]:
    labels = {}
    rest = line[position:]
    if rest.startswith("{"):
        position += 1
        while label := _LABEL.match(line, position):
            labels[label[1]] = _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], label[2])
            position = label.end()
        unparsed, _, rest = line[position:].partition("}")
        if unparsed.strip():
            raise ValueError("malformed labels")
    return labels, float(rest.split()[0])
