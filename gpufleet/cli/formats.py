"""JSON, CSV and plain columns, from rows of plain data."""

import csv
import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

# Some spreadsheets take the full-width forms too.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def as_json(data: Any) -> str:
    if "utf" not in (sys.stdout.encoding or "utf").lower():
        return json.dumps(data, indent=2)  # Escapes what the output could not carry.
    return msgspec.json.format(msgspec.json.encode(data), indent=2).decode()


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
