"""JSON, CSV and plain columns, from rows of plain data."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

# JSON may hold these as they are, but a terminal would obey them.
_RAW_CONTROLS = re.compile(r"[\x80-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069]")
# Some spreadsheets take the full-width forms too.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def as_json(data: Any) -> str:
    text = msgspec.json.format(msgspec.json.encode(data), indent=2).decode()
    return text if text.isascii() else _RAW_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def as_csv(keys: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows([_csv_cell(row[key]) for key in keys] for row in rows)
    return text.getvalue().removesuffix("\n")


def as_columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _csv_cell(value: Any) -> Any:
    """Unknown is an empty cell, a list is JSON, and text can never be taken for a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return msgspec.json.encode(value).decode()
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
