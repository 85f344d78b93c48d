"""Collects a task file's warnings and errors, so that the user sees them all at once."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from gpufleet.documents import Located, unknown_key
from gpufleet.errors import UsageError
from gpufleet.text import plain

T = TypeVar("T")

MAX_REFUSALS = 30


class Findings:
    def __init__(self) -> None:
        # Keyed by text: alternatives share their outer fields, which would be reported once for each.
        self._warnings: dict[str, None] = {}
        self._refusals: dict[str, UsageError] = {}

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._warnings)

    def warn(self, place: Located, message: str) -> None:
        self._warnings[plain(f"{place.where}: {message}")] = None

    def ignore(self, field: Located, reason: str) -> None:
        self.warn(field, f"{field.name} is ignored: {reason}")

    def refuse(self, error: UsageError) -> None:
        if len(self._refusals) < MAX_REFUSALS:
            self._refusals[str(error)] = error

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a UsageError, and continue after the block."""
        try:
            yield
        except UsageError as error:
            self.refuse(error)

    def read(self, field: Located | None, reader: Callable[[Located], T]) -> T | None:
        """The field's value; None if it is absent or refused."""
        if field is not None and field.value is not None:
            with self.collecting(), field.wrap_errors():
                return reader(field)
        return None

    def screen(
        self,
        section: Located,
        honoured: Collection[str],
        ignored: Mapping[str, str],
        refused: Mapping[str, str],
    ) -> dict[str, Located]:
        """A section's supported fields. Each other field is reported, with its reason from the tables."""
        fields = {}
        for key, field in (self.read(section, Located.entries) or {}).items():
            if len(self._refusals) == MAX_REFUSALS:
                break
            if key in honoured:
                fields[key] = field
            elif key not in ignored and key not in refused:
                self.refuse(unknown_key(field, [*honoured, *ignored, *refused]))
            elif field.value and key in ignored:
                self.ignore(field, ignored[key])
            elif field.value:
                self.refuse(field.error(f"{field.name} is not supported: {refused[key]}"))
        return fields

    def raise_refusals(self) -> None:
        errors = sorted(self._refusals.values(), key=_line_of)
        if len(errors) == 1:
            raise errors[0]
        if errors:
            count = f"{len(errors)} or more" if len(errors) == MAX_REFUSALS else len(errors)
            raise UsageError("\n  ".join([f"The task has {count} problems:", *map(str, errors)]))


def _line_of(error: UsageError) -> int:
    found = re.search(r":([0-9]{1,9}): ", error.cause)
    return int(found[1]) if found else 0
