"""A bounded history of every card's load, which outlives the process."""

import sqlite3
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path

from gpufleet.fleet.store.database import Database, StateError
from gpufleet.model import NO_SAMPLE, CardHistory, Reading, Trace

RECENT_STEP_SECONDS, RECENT_STEPS = 30, 60
LONG_STEP_SECONDS, LONG_STEPS = 300, 576

Card = tuple[str, int]
Sample = tuple[int, int, int]  # Unix time, load, memory use

_EMPTY = CardHistory(
    recent=Trace(step_seconds=RECENT_STEP_SECONDS), long=Trace(step_seconds=LONG_STEP_SECONDS)
)
_MIGRATIONS = [
    [
        """CREATE TABLE cards (
            node TEXT NOT NULL, card INTEGER NOT NULL,
            recent_step INTEGER NOT NULL, recent_load BLOB NOT NULL, recent_memory BLOB NOT NULL,
            long_step INTEGER NOT NULL, long_load BLOB NOT NULL, long_memory BLOB NOT NULL,
            PRIMARY KEY (node, card))"""
    ]
]


class LoadHistory:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._database = Database(folder / "load.db", _MIGRATIONS, warn)
        self._warn = warn
        self._lock = threading.Lock()
        self._cards: Mapping[Card, CardHistory] | None = None
        self._unsaved: dict[Card, list[Sample]] = {}

    @property
    def cards(self) -> Mapping[Card, CardHistory]:
        """Replaced, never changed, so a snapshot can keep it."""
        with self._lock:
            return self._loaded()

    def add(self, readings: Iterable[Reading], now: datetime) -> None:
        samples: dict[Card, list[Sample]] = {}
        for reading in readings:
            if reading.load is not None:
                samples.setdefault((reading.node, reading.index), []).append(_sample(reading, now))
        if samples:
            with self._lock:
                self._cards = {**self._loaded(), **_extended(self._loaded(), samples)}
                for card, new in samples.items():
                    self._unsaved.setdefault(card, []).extend(new)

    def save(self, now: datetime) -> None:
        """Adds this process's samples to what is stored, which may hold another copy's too."""
        with self._lock:
            unsaved, self._unsaved = self._unsaved, {}
        if not unsaved:
            return

        def merge(database: sqlite3.Connection) -> dict[Card, CardHistory]:
            oldest = int(now.timestamp()) // LONG_STEP_SECONDS - LONG_STEPS
            database.execute("DELETE FROM cards WHERE long_step < ?", (oldest,))
            stored = _read(database)
            changed = _extended(stored, unsaved)
            rows = [(*card, *_columns(past.recent), *_columns(past.long)) for card, past in changed.items()]
            database.executemany("REPLACE INTO cards VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            return stored | changed

        try:
            merged = self._database.write(merge)
        except StateError as error:
            self._warn(f"Load history is not being saved. {error}")
            return
        with self._lock:
            self._cards = merged | _extended(merged, self._unsaved)

    def _loaded(self) -> Mapping[Card, CardHistory]:
        if self._cards is None:
            self._cards = {}
            try:
                self._cards = self._database.read(_read) or {}
            except StateError as error:
                self._warn(str(error))
        return self._cards


def _sample(reading: Reading, now: datetime) -> Sample:
    used, size = reading.memory_used_gib, reading.memory_gib
    memory = 100 * used / size if used is not None and size else None
    return int((reading.at or now).timestamp()), _percent(reading.load), _percent(memory)


def _percent(value: float | None) -> int:
    return min(100, round(value)) if value is not None and 0 <= value < 1000 else NO_SAMPLE


def _extended(
    cards: Mapping[Card, CardHistory], samples: Mapping[Card, list[Sample]]
) -> dict[Card, CardHistory]:
    return {
        card: CardHistory(
            recent=_with_samples(cards.get(card, _EMPTY).recent, new, RECENT_STEPS),
            long=_with_samples(cards.get(card, _EMPTY).long, new, LONG_STEPS),
        )
        for card, new in samples.items()
    }


def _with_samples(trace: Trace, samples: list[Sample], steps: int) -> Trace:
    step = trace.step_seconds
    last = max(trace.last_step, max(samples)[0] // step)
    gap = bytes([NO_SAMPLE]) * min(steps, last - trace.last_step)
    load = bytearray((trace.load + gap)[-steps:].rjust(steps, bytes([NO_SAMPLE])))
    memory = bytearray((trace.memory + gap)[-steps:].rjust(steps, bytes([NO_SAMPLE])))
    for at, *values in samples:
        place = steps - 1 - (last - at // step)
        for series, value in zip((load, memory), values, strict=True):
            if place >= 0 and value != NO_SAMPLE and (series[place] == NO_SAMPLE or value > series[place]):
                series[place] = value
    first = steps - len(load.lstrip(bytes([NO_SAMPLE])))
    return Trace(step_seconds=step, last_step=last, load=bytes(load[first:]), memory=bytes(memory[first:]))


def _columns(trace: Trace) -> tuple[int, bytes, bytes]:
    return trace.last_step, trace.load, trace.memory


def _read(database: sqlite3.Connection) -> dict[Card, CardHistory]:
    return {
        (row[0], row[1]): CardHistory(
            recent=Trace(step_seconds=RECENT_STEP_SECONDS, last_step=row[2], load=row[3], memory=row[4]),
            long=Trace(step_seconds=LONG_STEP_SECONDS, last_step=row[5], load=row[6], memory=row[7]),
        )
        for row in database.execute("SELECT * FROM cards")
    }
