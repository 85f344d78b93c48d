"""The names last listed, in a file that a shell's completion reads without running gpufleet.

Each line is `ACTION NAME PROVIDER`. Scripts that `gpufleet completion` has printed depend on that.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.store.entries import LISTING_LAG, Launch
from gpufleet.model import Job, Target, shown_by_default
from gpufleet.secret import redact_name
from gpufleet.storage import write_private_file

FILE_NAME = "names"

# Names are outside text, and these need no quotes in any shell. The others are not offered.
_SAFE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_OF_A_NEW_LAUNCH = ("logs", "shell", "terminate", "lease")

_Actions = Callable[[Target], Iterable[str]]


def store_names(
    folder: Path, sources: Collection[Source], launches: Sequence[Launch], actions: _Actions, *, limited: bool
) -> None:
    """A provider that was not listed keeps its names, as does one that a `limited` run left out."""
    listings = {source.name: source.listing for source in sources if source.listing}
    lines = {
        f"{action} {name} {provider}"
        for provider, listing in listings.items()
        for name, offered in _names(listing, [it for it in launches if it.provider == provider], actions)
        if _SAFE_NAME.fullmatch(redact_name(name))
        for action in offered
    }
    path, in_use, before = folder / FILE_NAME, {source.name for source in sources}, []
    with suppress(OSError):
        before = path.read_text(encoding="utf-8", errors="replace").splitlines()
    for line in before:
        provider = line.split(" ", 2)[-1]
        if provider not in listings and (limited or provider in in_use):
            lines.add(line)
    if (ordered := sorted(lines)) != before:
        with suppress(OSError):  # Completion is a convenience.
            write_private_file(path, "".join(f"{line}\n" for line in ordered).encode())


def _names(
    listing: Listing, launches: Sequence[Launch], actions: _Actions
) -> Iterator[tuple[str, Iterable[str]]]:
    rows: tuple[Target, ...] = (*listing.nodes, *listing.jobs.where(shown_by_default))
    offered: dict[object, tuple[str, ...]] = {}  # Thousands of jobs offer the same.
    for row in filter(shown_by_default, rows):
        kind = (row.actions, row.status, row.enforces_own_lease) if isinstance(row, Job) else row.id
        if kind not in offered:
            offered[kind] = ("describe", *actions(row))
        yield row.name, offered[kind]
    for launch in launches:
        if launch.target and listing.asked_at - launch.at < LISTING_LAG:  # Its row may be missing, or bare.
            yield launch.name, _OF_A_NEW_LAUNCH
