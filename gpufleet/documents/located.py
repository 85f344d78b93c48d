"""YAML values with their file and line."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from gpufleet.errors import UsageError


class Source(msgspec.Struct, frozen=True):
    name: str  # as errors show it
    folder: Path  # what relative paths in it start from

    @classmethod
    def of(cls, path: Path) -> "Source":
        return cls(str(path), path.absolute().parent)


class Located(msgspec.Struct, frozen=True, kw_only=True):
    """A scalar's text as written, None for a null, a list or a mapping."""

    value: "str | tuple[Located, ...] | Mapping[str, Located] | None"
    source: Source
    line: int | None = 1  # in a mapping, the line of its key; None for a flag
    key: str = ""  # the nearest key above it
    quoted: bool = False  # text, even if it looks like a number

    @classmethod
    def flag(cls, name: str, text: str | None, key: str) -> "Located":
        """What the user typed for the flag `name`, to be read like the value of `key` in a file."""
        return cls(value=text, source=Source(name, Path()), line=None, key=key, quoted=True)

    def __repr__(self) -> str:
        return f"<{self.name} at {self.where}>"  # The value may be a secret.

    @property
    def where(self) -> str:
        return f"{self.source.name}:{self.line}" if self.line else self.source.name

    @property
    def name(self) -> str:
        return f"`{shown_key(self.key)}`" if self.key else "the file"

    def error(self, cause: str, fix: str = "") -> UsageError:
        return UsageError(f"{self.where}: {cause}", fix)

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Add this value's file and line to a UsageError that has none."""
        try:
            yield
        except UsageError as error:
            if error.cause.startswith(f"{self.source.name}:"):
                raise
            raise self.error(error.cause, error.fix) from None

    def text(self) -> str:
        if isinstance(self.value, str):
            return self.value
        if self.value is None:
            raise self.error(f"{self.name} has no value")
        raise self.error(
            f"{self.name} must be a single value, not {self._shape}",
            "If it is text that has `: ` in it or starts with a bracket, put it in quotes.",
        )

    def entries(self) -> Mapping[str, "Located"]:
        """A mapping's values by key. A null is an empty mapping."""
        if isinstance(self.value, str | tuple):
            raise self.error(
                f"{self.name} must be a mapping, not {self._shape}",
                "Write `key: value` lines, with a space after the colon.",
            )
        return self.value or {}

    def given(self) -> dict[str, "Located"]:
        """The entries that have a value."""
        return {key: entry for key, entry in self.entries().items() if entry.value is not None}

    def items(self) -> tuple["Located", ...]:
        """A list's items. A null is an empty list, and a single value a list of one."""
        if isinstance(self.value, Mapping):
            raise self.error(f"{self.name} must be a list, not a mapping", "Start each item with `- `.")
        return (self,) if isinstance(self.value, str) else self.value or ()

    def holding(self, value: "str | Mapping[str, Located] | None") -> "Located":
        """A copy with another value, and the same file and line."""
        return msgspec.structs.replace(self, value=value)

    def data(self) -> Any:
        """Plain JSON data. Text that conversion would change, such as `0123` or `no`, stays text."""
        if isinstance(self.value, Mapping):
            return {key: value.data() for key, value in self.value.items()}
        if isinstance(self.value, tuple):
            return [item.data() for item in self.value]
        if self.value is None or self.quoted:
            return self.value
        if self.key.lower().endswith("mode") and re.fullmatch(r"0[0-7]{3,4}", self.value):
            return int(self.value, 8)  # a file's permissions: `defaultMode: 0400`
        return unquoted_value(self.value)

    @property
    def _shape(self) -> str:
        if isinstance(self.value, str):
            return "a single value"
        return "a list" if isinstance(self.value, tuple) else "a mapping"


def unquoted_value(text: str) -> object:
    """The number or boolean that `text` is without quotes, or else `text`."""
    if re.fullmatch(r"-?[0-9]{1,19}(\.[0-9]{1,19})?", text):
        number = float(text) if "." in text else int(text)
        return number if str(number) == text else text
    return {"true": True, "false": False}.get(text.lower(), text)


def shown_key(key: str) -> str:
    """A key, without the value that `TOKEN=abc` or `TOKEN:abc` leaves in it by mistake."""
    return re.sub(r"(?s)(?<=[=:]).+|(?<=^.{60}).+", "...", key, count=1)
