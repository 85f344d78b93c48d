"""List prices for nodes that have no rate, by instance type, from files in SkyPilot's catalog format."""

import re
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpufleet.catalogs import gpus
from gpufleet.catalogs.price_csv import Row, parse_rows, read_price_text
from gpufleet.errors import UsageError
from gpufleet.model import Node
from gpufleet.text import counted, plain

# GCP prices a VM and its GPUs on separate rows. These series always have GPUs, and tell which row is
# theirs where the card does not: an H100 has two prices. The first prefix that fits counts.
_ACCELERATOR_OF_SERIES = {
    "a2-ultragpu-": "a100-80gb",
    "a2-": "a100",
    "a3-megagpu-": "h100-mega",
    "a3-ultragpu-": "h200",
    "a3-": "h100",
    "a4-": "b200",
    "g2-": "l4",
}


class _Query(NamedTuple):
    """The fields of a node that its price depends on."""

    instance_type: str
    region: str
    spot: bool
    model: str | None
    cards: int | None  # None: it has GPUs, but their number is unknown


def _price(rows: Sequence[Row], query: _Query) -> float | None:
    machines = [row for row in rows if row.instance_type == query.instance_type]
    if with_gpus := [row for row in machines if row.accelerator]:
        return _hourly(with_gpus, query)
    machine, cards = _hourly(machines, query), _price_of_cards(rows, query)
    return None if machine is None or cards is None else machine + cards


def _price_of_cards(rows: Sequence[Row], query: _Query) -> float | None:
    series = [
        name for prefix, name in _ACCELERATOR_OF_SERIES.items() if query.instance_type.startswith(prefix)
    ]
    if not query.cards:
        return 0.0 if query.cards == 0 and not series else None
    rows = [row for row in rows if not row.instance_type and row.accelerator_count]
    names = {*series[:1]} or {row.accelerator for row in rows if gpus.matches(row.accelerator, query.model)}
    fitting = [row for row in rows if {row.accelerator} == names and row.accelerator_count == query.cards]
    return _hourly(fitting, query)


def _hourly(rows: Sequence[Row], query: _Query) -> float | None:
    """The mean of the region's prices, which differ by zone for spot. With no region, all must agree."""
    if query.region:
        rows = [row for row in rows if row.region == query.region] or [row for row in rows if not row.region]
    prices = {price for row in rows if (price := row.spot_price if query.spot else row.price)}
    return sum(prices) / len(prices) if len(prices) == 1 or (prices and query.region) else None


class ListPrices:
    """Files are read on first use. The first file that has a node's price decides."""

    def __init__(self, files: Sequence[Path], *, search_skypilot: bool) -> None:
        self._files = files
        self._search_skypilot = search_skypilot
        self._tables: dict[tuple[Path, str], list[Row]] = {}
        self._prices: dict[_Query, float | None] = {}
        self._errors: dict[Path, str] = {}
        self._lock = threading.Lock()

    @property
    def errors(self) -> Sequence[str]:
        """What is wrong with the configured files, and with those of SkyPilot's that were needed."""
        with self._lock:
            read = {path for path, _ in self._tables}
            for path in self._files:
                if path not in read:
                    self._table(path)
            return tuple(self._errors.values())

    def price(self, node: Node) -> float | None:
        """US dollars per hour for the whole node, GPUs included."""
        if not node.instance_type:
            return None
        query = _Query(
            instance_type=node.instance_type.lower(),
            region=(node.region or "").lower(),
            spot=node.spot,
            model=node.gpu_model,
            cards=(node.counts.total or None) if node.has_gpus else 0,
        )
        with self._lock:
            if query not in self._prices:
                prices = (_price(table, query) for table in self._tables_for(query.instance_type))
                self._prices[query] = next((round(price, 6) for price in prices if price), None)
            return self._prices[query]

    def _tables_for(self, instance_type: str) -> Iterator[list[Row]]:
        for path in (*self._files, *self._skypilot_files):
            loaded = (table for (source, _), table in self._tables.items() if source == path)
            listing = (table for table in loaded if any(row.instance_type == instance_type for row in table))
            if table := next(listing, None):
                yield table
            elif _mentions(path, instance_type):
                yield self._table(path, instance_type)

    @cached_property
    def _skypilot_files(self) -> Sequence[Path]:
        """Each cloud's file of the newest catalog version."""
        if not self._search_skypilot:
            return ()
        try:
            found = list(Path.home().glob(".sky/catalogs/v*/*/vms.csv"))
        except (OSError, RuntimeError):
            return ()
        found.sort(key=lambda path: int(re.sub(r"[^0-9]", "", path.parts[-3]) or 0))
        return sorted({path.parent.name: path for path in found}.values())

    def _table(self, path: Path, instance_type: str = "") -> list[Row]:
        """The file's rows with GPUs, and those of one instance type."""
        if (path, instance_type) not in self._tables:
            try:
                rows, errors = parse_rows(read_price_text(path), str(path), instance_type)
            except UsageError as error:
                rows, errors = [], []
                self._errors[path] = str(error)
            if errors:
                self._errors[path] = plain(f"{errors[0]}. Left out: {counted(len(errors), 'row')}.")
            self._tables[path, instance_type] = list(dict.fromkeys(rows))
        return self._tables[path, instance_type]


def _mentions(path: Path, instance_type: str) -> bool:
    """Searching a file takes a fraction of the time and memory that parsing it does."""
    try:
        return instance_type in read_price_text(path).lower()
    except UsageError:
        return False
