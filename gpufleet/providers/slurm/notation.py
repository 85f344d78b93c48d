"""How Slurm writes lists of hosts and tasks, durations, sizes, times, exit codes and the names of logs."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

BLANKS = frozenset({"", "N/A", "(null)", "None", "none", "NONE", "Unknown", "None assigned"})
MOST_IN_A_LIST = 100_000  # hosts or cards

_ITEM = re.compile(r"(?:[^,\[(]|\[[^\]]*\]|\([^)]*\))+")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")
_DURATION = re.compile(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)")
_AMOUNT = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)([KMGTP]?)")
_PATTERN = re.compile(r"%([0-9]{0,2})(.)")


class Tasks(NamedTuple):
    number: int
    first: int
    at_a_time: int | None


def given(text: str) -> str | None:
    return None if text in BLANKS else text


def items(text: str) -> list[str]:
    """Commas inside brackets separate nothing."""
    return [] if text in BLANKS else _ITEM.findall(text)


def pairs(text: str) -> dict[str, str]:
    """Of `cpu=8,gres/gpu=6`."""
    return {key: value for key, _, value in (item.partition("=") for item in items(text))}


def count(text: str) -> int:
    """Of `4`, `2K`, or the least of `2-4`; 0 for anything else."""
    found = _AMOUNT.match(text)
    return int(float(found[1]) * 1024 ** " KMGTP".index(found[2] or " ")) if found else 0


def mebibytes(text: str) -> int:
    return count(text) // 2**20 if text[-1:].isalpha() else count(text)


def indices(text: str) -> tuple[int, ...]:
    """Of `0-2,5`."""
    return tuple(islice((index for numbers in _ranges(text) for index in numbers), MOST_IN_A_LIST))


def tasks(text: str) -> Tasks:
    """Of `3-21:3%2`."""
    listed, _, limit = text.partition("%")
    ranges = list(_ranges(listed))
    return Tasks(sum(map(len, ranges)), ranges[0].start if ranges else 0, count(limit) or None)


def task_ids(text: str) -> Iterator[int]:
    return (index for numbers in _ranges(text.partition("%")[0]) for index in numbers)


def _ranges(text: str) -> Iterator[range]:
    for first, last, step in _RANGE.findall(text):
        yield range(int(first), int(last or first) + 1, int(step or 1))


@lru_cache(maxsize=8192)
def hosts(text: str) -> tuple[str, ...]:
    """Of `r[1-2]n[09-10],x7`."""
    return tuple(islice((host for item in items(text) for host in _expanded(item)), MOST_IN_A_LIST))


def _expanded(item: str) -> Iterator[str]:
    parts = re.split(r"\[([^\]]*)\]", item)
    choices = [list(_padded(part)) if place % 2 else [part] for place, part in enumerate(parts)]
    return map("".join, product(*choices))


def _padded(ranges: str) -> Iterator[str]:
    for part in ranges.split(","):
        yield from (str(index).zfill(len(part.partition("-")[0])) for index in indices(part))


@lru_cache(maxsize=1024)
def seconds(text: str) -> int | None:
    """Of `5:00` or `1-02:00:00`. None is no limit."""
    if not (found := _DURATION.fullmatch(text)):
        return None
    days, hours, minutes, rest = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def epoch(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 12 else None


@lru_cache(maxsize=8192)
def moment(text: str) -> datetime | None:
    return datetime.fromtimestamp(at, UTC) if (at := epoch(text)) else None


def exit_code(text: str) -> int:
    """Of `3:0`, or of the wait status that squeue gives until 22.05. A signal counts as in a shell."""
    code, colon, signal = text.partition(":")
    status, number = (count(code), count(signal)) if colon else divmod(count(text), 256)
    return status or (128 + number % 128 if number else 0)


def file_name(pattern: str, values: Mapping[str, str]) -> str:
    """`values` are by letter, as in `%j`. A backslash anywhere turns the patterns off."""
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def fill(found: re.Match[str]) -> str:
        value = {**values, "%": "%"}.get(found[2], found[0])
        return value.zfill(min(10, int(found[1] or 0))) if value.isdecimal() and found[2] != "x" else value

    return _PATTERN.sub(fill, pattern)
