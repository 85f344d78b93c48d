"""List prices for nodes that have no rate, by instance type, from files in SkyPilot's catalog format."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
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


class _Question(NamedTuple):
    """All of a node that its price depends on."""

    instance_type: str
    region: str
    spot: bool
    model: str | None
    cards: int | None  # None: some, but not how many


class _PriceTable:
    def __init__(self, rows: Iterable[Row]) -> None:
        self._machines: dict[str, list[Row]] = {}
        self._accelerators: dict[str, list[Row]] = {}
        for row in dict.fromkeys(rows):
            if row.instance_type:
                self._machines.setdefault(row.instance_type, []).append(row)
            elif row.accelerator and row.accelerator_count:
                self._accelerators.setdefault(row.accelerator, []).append(row)

    def lists(self, instance_type: str) -> bool:
        return instance_type in self._machines

    def price(self, asked: _Question) -> float | None:
        rows = self._machines.get(asked.instance_type, [])
        if whole := [row for row in rows if row.accelerator]:
            return _hourly(whole, asked)
        machine, accelerators = _hourly(rows, asked), self._price_of_cards(asked)
        return None if machine is None or accelerators is None else machine + accelerators

    def _price_of_cards(self, asked: _Question) -> float | None:
        series = next(
            (prefix for prefix in _ACCELERATOR_OF_SERIES if asked.instance_type.startswith(prefix)), None
        )
        if not asked.cards:
            return 0.0 if asked.cards == 0 and not series else None
        fitting = [name for name in self._accelerators if gpus.matches(name, asked.model)]
        names = [_ACCELERATOR_OF_SERIES[series]] if series else fitting
        rows = self._accelerators.get(names[0], []) if len(names) == 1 else []
        return _hourly([row for row in rows if row.accelerator_count == asked.cards], asked)


def _hourly(rows: Sequence[Row], asked: _Question) -> float | None:
    """The mean of the region's prices, which differ by zone for spot. With no region, all must agree."""
    if asked.region:
        rows = [row for row in rows if row.region == asked.region] or [row for row in rows if not row.region]
    prices = {price for row in rows if (price := row.spot_price if asked.spot else row.price)}
    return sum(prices) / len(prices) if len(prices) == 1 or (prices and asked.region) else None


class ListPrices:
    """Reads no file until it is asked something. The first file that has a node's price decides."""

    def __init__(self, files: Sequence[Path], *, search_skypilot: bool) -> None:
        self._files = files
        self._search_skypilot = search_skypilot
        self._tables: dict[tuple[Path, str], _PriceTable] = {}
        self._answers: dict[_Question, float | None] = {}
        self._errors: dict[Path, str] = {}
        self._reading = threading.Lock()

    @property
    def errors(self) -> Sequence[str]:
        """What is wrong with the configured files, and with those of SkyPilot's that were needed."""
        with self._reading:
            read = {path for path, _ in self._tables}
            for path in self._files:
                if path not in read:
                    self._table(path)
            return tuple(self._errors.values())

    def price(self, node: Node) -> float | None:
        """US dollars per hour for the whole node, GPUs included."""
        if not node.instance_type:
            return None
        asked = _Question(
            instance_type=node.instance_type.lower(),
            region=(node.region or "").lower(),
            spot=node.spot,
            model=node.gpu_model,
            cards=(node.counts.total or None) if node.has_gpus else 0,
        )
        with self._reading:
            if asked not in self._answers:
                prices = (table.price(asked) for table in self._tables_for(asked.instance_type))
                self._answers[asked] = next((round(price, 6) for price in prices if price), None)
            return self._answers[asked]

    def _tables_for(self, instance_type: str) -> Iterator[_PriceTable]:
        for path in (*self._files, *self._skypilot_files):
            earlier = (table for (source, _), table in self._tables.items() if source == path)
            if table := next((table for table in earlier if table.lists(instance_type)), None):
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

    def _table(self, path: Path, instance_type: str = "") -> _PriceTable:
        """The file's rows with GPUs, and those of one instance type."""
        if (path, instance_type) not in self._tables:
            try:
                rows, faults = parse_rows(read_price_text(path), str(path), instance_type)
            except UsageError as error:
                rows, faults = [], []
                self._errors[path] = str(error)
            if faults:
                self._errors[path] = plain(f"{faults[0]}. Left out: {counted(len(faults), 'row')}.")
            self._tables[path, instance_type] = _PriceTable(rows)
        return self._tables[path, instance_type]


def _mentions(path: Path, instance_type: str) -> bool:
    """Searching a file takes a fraction of the time and memory that parsing it does."""
    try:
        return instance_type in read_price_text(path).lower()
    except UsageError:
        return False
