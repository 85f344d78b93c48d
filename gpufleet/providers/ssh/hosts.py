"""The setting `hosts` as a list of names."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from gpufleet.sdk import ProviderError, UsageError
from gpufleet.sdk.files import read_text
from gpufleet.sdk.ssh import is_host_name

LOCALHOST = "localhost"
MAX_HOSTS = 5000
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r" *([0-9]{1,9})(?:-([0-9]{1,9}))? *")
_HOST_OR_INCLUDE = re.compile(r"^[ \t]*(host|include)[ \t=]+(.*)$", re.I | re.M)


class HostList(NamedTuple):
    names: list[str]
    unmatched: list[str]  # patterns


def expand_ranges(entries: Sequence[str]) -> list[str]:
    """`gpu-[08-10,12]` as four names. Patterns stay as they are."""
    expanded: list[str] = []
    for entry in entries:
        for name in _expand(entry.strip(), entry):
            if not is_host_name(re.sub(r"[*?]", "x", name.removeprefix("!"))):
                raise UsageError(
                    f"hosts: {entry!r} is not a host name",
                    'Write gpu-01, user@gpu-01, "gpu-[01-16]" or "gpu-*"; ports belong in the SSH config.',
                )
            expanded.append(name)
            if len(expanded) > MAX_HOSTS:
                raise UsageError(f"hosts: {entry!r} makes more than {MAX_HOSTS} hosts", "Check its range.")
    return expanded


def resolve(entries: Sequence[str], ssh_config: Path | None) -> HostList:
    """Patterns are matched against the Host lines of the SSH config, and `!` leaves hosts out."""
    if ssh_config and not os.access(ssh_config, os.R_OK):
        raise ProviderError(f"ssh_config: cannot read {ssh_config}", "Correct or remove that setting.")
    expanded = expand_ranges(entries)
    excluded = [entry[1:] for entry in expanded if entry.startswith("!")]
    wanted = [entry for entry in expanded if not entry.startswith("!")]
    config = ssh_config or Path.home() / ".ssh" / "config"
    aliases = list(_aliases(config, set())) if any(map(_is_pattern, wanted)) else []
    found = {entry: _matching(entry, aliases) if _is_pattern(entry) else [entry] for entry in wanted}
    names = [
        name
        for name in dict.fromkeys(name for matches in found.values() for name in matches)
        if not any(fnmatchcase(name, out) or fnmatchcase(name.rpartition("@")[2], out) for out in excluded)
    ]
    if not names:
        raise ProviderError(
            f"hosts: {', '.join(entries)} leaves no host", f"A pattern matches the Host lines of {config}."
        )
    return HostList(names, [entry for entry, matches in found.items() if not matches])


def _expand(text: str, entry: str) -> Iterator[str]:
    brackets = _BRACKETS.search(text)
    if not brackets:
        yield text
        return
    for span in brackets[1].split(","):
        ends = _SPAN.fullmatch(span)
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            raise UsageError(f"hosts: {entry!r} has a bad range", "Write it as [01-16] or [1-4,7].")
        for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1):
            numbered = text[: brackets.start()] + str(number).zfill(len(ends[1])) + text[brackets.end() :]
            yield from _expand(numbered, entry)


def _is_pattern(entry: str) -> bool:
    return "*" in entry or "?" in entry


def _matching(entry: str, aliases: Sequence[str]) -> list[str]:
    user, at, pattern = entry.rpartition("@")
    return [f"{user}{at}{alias}" for alias in aliases if fnmatchcase(alias, pattern)]


def _aliases(config: Path, visited: set[str]) -> Iterator[str]:
    """The plain names on Host lines, here and in included files."""
    real = os.path.realpath(config)
    if real in visited or not os.path.isfile(real):  # noqa: PTH113 - Path.is_file can raise.
        return
    visited.add(real)
    for keyword, value in _HOST_OR_INCLUDE.findall(read_text(config, "SSH config")):
        try:
            words = shlex.split(value, comments=True)
        except ValueError:
            continue  # ssh will name the line.
        if keyword.lower() == "host":
            yield from filter(is_host_name, words)
            continue
        for word in words:
            pattern = os.path.expanduser(word)  # noqa: PTH111 - Path.expanduser can raise.
            for included in sorted(glob.glob(pattern, root_dir=Path.home() / ".ssh")):  # noqa: PTH207
                yield from _aliases(Path.home() / ".ssh" / included, visited)
