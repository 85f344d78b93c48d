"""Rows of a price file in SkyPilot's catalog format, also after a spreadsheet has saved it."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from gpufleet.documents import read_text
from gpufleet.errors import UsageError

MAX_PRICE_FILE_BYTES = 32 * 1024 * 1024  # AWS's, the largest, has under 4 MiB
MAX_ROWS = 100_000  # with GPUs
MAX_TITLE_LINES = 50

_COLUMNS = ("InstanceType", "AcceleratorName", "Region", "AcceleratorCount", "Price", "SpotPrice")
_REQUIRED = ("InstanceType", "AcceleratorName", "Price")
_DELIMITERS = ",;\t|"
_NO_VALUE = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null"})
_AROUND_A_NUMBER = re.compile(r"usd|us\$|[$\s'\"=]")
_NUMBER_BY_DECIMAL_MARK = {
    ".": re.compile(r"[1-9]\d{0,2}(,\d{3}){1,2}(\.\d+)?|(\d{1,9}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?", re.ASCII),
    ",": re.compile(r"[1-9]\d{0,2}(\.\d{3}){1,2}(,\d+)?|(\d{1,9}(,\d*)?|,\d+)(e[-+]?\d{1,2})?", re.ASCII),
}


class Row(NamedTuple):
    instance_type: str  # in lower case; empty where the row prices GPUs alone
    accelerator: str
    region: str  # in lower case; empty for every region
    accelerator_count: float | None
    price: float | None
    spot_price: float | None


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: Sequence[str]


def read_price_text(path: Path) -> str:
    # Spreadsheets save legacy encodings, and only the ASCII in a price file matters.
    return read_text(path, "price file", limit=MAX_PRICE_FILE_BYTES, errors="replace")


def parse_rows(text: str, name: str, instance_type: str = "") -> tuple[list[Row], list[str]]:
    """The rows that have GPUs or are of `instance_type`, and an error for each that cannot be read.

    The rest, which are nearly all of a cloud's file, would only cost time and memory.
    """
    lines = (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))
    header = _find_header(lines, name)
    errors: list[str] = []
    records = list(islice(_records(lines, header, instance_type, name, errors), MAX_ROWS + 1))
    if len(records) > MAX_ROWS:
        raise UsageError(f"{name}: the price file has more than the limit of {MAX_ROWS:,} rows with GPUs")
    mark = _decimal_mark({cell for _, cells in records for cell in cells[3:]}, header.delimiter)
    # Most cells repeat, zone after zone.
    number: Callable[[str], float | None] = cache(partial(_number, decimal_mark=mark))
    word = cache(lambda cell: cell.strip().lower())
    rows = []
    for line, (kind, accelerator, region, count, price, spot) in records:
        try:
            rows.append(
                Row(word(kind), word(accelerator), word(region), number(count), number(price), number(spot))
            )
        except ValueError as error:
            if _column_name(price) != "price":  # the header again, where files were joined
                errors.append(f"{name}:{line}: {error}")
    if not rows and not errors:
        raise UsageError(f"{name}: the price file has no rows with an AcceleratorName")
    return rows, errors


def _find_header(lines: Iterator[str], name: str) -> _Header:
    lacking = list(_REQUIRED)
    for number, line in enumerate(islice(lines, MAX_TITLE_LINES + 1), 1):
        for delimiter in _DELIMITERS:
            reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            names = [_column_name(cell) for cell in next(reader)]
            absent = [column for column in _REQUIRED if column.lower() not in names]
            if not absent:
                if twice := [column for column in _COLUMNS if names.count(column.lower()) > 1]:
                    raise UsageError(
                        f"{name}:{number}: there are two {twice[0]} columns", "Keep one of them."
                    )
                return _Header(number, delimiter, names)
            lacking = min(lacking, absent, key=len)
    raise UsageError(
        f"{name}: the price file has no column named {' or '.join(lacking)}",
        f"It must be a CSV file with the columns {', '.join(_COLUMNS)}.",
    )


def _column_name(cell: str) -> str:
    """`spotprice` for `Spot Price ($/h)`. Any other unit stays, so that euros or months are not misread."""
    return re.sub(r"[(\[]\s*(?:usd|\$)(?:\s*/\s*h(?:ou)?r?)?\s*[)\]]|[\W_]", "", cell.lower())


def _records(
    lines: Iterator[str], header: _Header, instance_type: str, name: str, errors: list[str]
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each wanted row's line and its cells, in the order of `_COLUMNS`."""
    width = len(header.names)
    # A column that the file lacks reads the empty cell that is added to each row.
    pick = itemgetter(
        *(header.names.index(key) if key in header.names else width for key in map(str.lower, _COLUMNS))
    )
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    next_line = header.line + 1
    try:
        for cells in reader:
            line, next_line = next_line, header.line + reader.line_num + 1
            if next_line - line > 1 and any(
                cell.count(header.delimiter) >= width for cell in cells if "\n" in cell
            ):
                errors.append(f"{name}:{line}: a quote is not closed, and takes in the rows after it")
            elif len(cells) > width:
                errors.append(f"{name}:{line}: the row has {len(cells)} cells, and the header {width}")
            else:
                kind, accelerator, *_ = row = pick(cells + [""] * (width + 1 - len(cells)))
                if accelerator or (instance_type and kind.strip().lower() == instance_type):
                    yield line, row
    except csv.Error as error:
        raise UsageError(f"{name}:{next_line}: this is not valid CSV: {error}", "Check its quotes.") from None


def _decimal_mark(cells: Collection[str], delimiter: str) -> str | None:
    """For numbers like `1,234`, which could have either. None if the file's other numbers leave it open."""
    readings = (_readings(cell) for cell in cells)
    used = {mark for reading in readings if len(reading) == 1 for mark in reading}
    if "," in used:
        return None if "." in used else ","
    return "," if delimiter == ";" and not any("." in cell for cell in cells) else "."


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that it could have."""
    text = _AROUND_A_NUMBER.sub("", cell.lower())
    return {
        mark: float(text.replace(thousands, "").replace(",", "."))
        for mark, thousands in (".,", ",.")
        if _NUMBER_BY_DECIMAL_MARK[mark].fullmatch(text)
    }


def _number(cell: str, decimal_mark: str | None) -> float | None:
    """None for zero too, which these files write for a price that is not known."""
    if _AROUND_A_NUMBER.sub("", cell.lower()) in _NO_VALUE:
        return None
    readings = _readings(cell)
    if not readings:
        raise ValueError(f"{cell[:40]!r} is not a count or US dollars written like 12.50")
    if len(set(readings.values())) == 1:
        return readings.popitem()[1] or None
    # No machine costs thousands an hour, so a mark that looks like a thousands separator is not trusted.
    if decimal_mark is None or decimal_mark not in cell:
        raise ValueError(f"{cell[:40]!r} could have decimals or thousands: write it like 12.50")
    return readings[decimal_mark]
