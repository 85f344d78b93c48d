"""The latest load readings, and their way into the history."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import takewhile

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, explain
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.store.load_history import LoadHistory
from gpufleet.model import Node, Reading, Rows
from gpufleet.sdk.protocols import ReadsLoad

READING_LASTS = timedelta(minutes=5)
# A big fleet is probed in turns, so that every node is read once within a step of the long history.
SMALLEST_TURN = 64
TURNS = 8


class LoadMonitor:
    def __init__(self, history: LoadHistory, clock: Clock, on_change: Callable[[], None]) -> None:
        self._history = history
        self._clock = clock
        self._on_change = on_change
        self._latest: dict[str, tuple[datetime, Mapping[int, Reading]]] = {}  # oldest first
        self._changed: set[str] = set()
        self._lock = threading.Lock()
        self._probed_at: dict[str, float] = {}
        self._sampled: dict[str, tuple[Node, datetime]] = {}

    def readings(self, node_id: str) -> Mapping[int, Reading]:
        """By card index."""
        return self._latest.get(node_id, (None, {}))[1]

    def take_changed(self, now: datetime) -> set[str]:
        """The ids of the nodes whose readings were renewed, or have expired, since the last call."""
        with self._lock:
            changed, self._changed = self._changed, set()
            expired = [*takewhile(lambda it: abs(now - self._latest[it][0]) >= READING_LASTS, self._latest)]
            for node_id in expired:
                del self._latest[node_id]
        return changed.union(expired)

    def probe(self, source: Source, deadline: Deadline, focus: Sequence[str] | None = None) -> None:
        """Read the nodes in `focus` and those whose turn it is, or without `focus` all of them."""
        nodes = self._due(source, focus)
        read: list[Reading] = []

        def gather(step: Deadline) -> None:
            for reading in source.able_to(ReadsLoad, "measure load").readings(nodes, step):
                read.append(validated(reading, Reading, "readings"))  # Those before a failure still count.

        earlier_error = source.load_error
        try:
            if nodes:
                source.call_routinely("load", gather, deadline)
            source.load_error = None
        except FleetError as error:
            if deadline.cancelled:
                raise
            source.load_error = explain(error)
        self._keep(nodes, list(read))
        if read or source.load_error != earlier_error:
            self._on_change()

    def sample_cards(self, nodes: Rows[Node]) -> None:
        """Records the load that some providers list on their cards."""
        now, readings = self._clock(), []
        for node in nodes.where(_has_load):
            last = self._sampled.get(node.id)
            if last and (last[0] is node or timedelta(0) < now - last[1] < timedelta(seconds=5)):
                continue
            self._sampled[node.id] = node, now
            readings += [
                Reading(
                    node=node.id,
                    index=card.index,
                    load=card.load,
                    memory_gib=card.memory_gib,
                    memory_used_gib=card.memory_used_gib,
                )
                for card in node.cards or ()
            ]
        self._history.add(readings, now)

    def forget_all_but(self, nodes: Rows[Node]) -> None:
        """Nodes come and go for as long as a dashboard is open."""
        for memory in (self._probed_at, self._sampled):
            for node_id in [*memory]:
                if not nodes.get(node_id):
                    memory.pop(node_id, None)

    def _due(self, source: Source, focus: Sequence[str] | None) -> list[Node]:
        listed = source.listing.nodes if source.listing else ()
        nodes = [node for node in listed if node.has_gpus and node.status in ("ready", "cordoned", "unknown")]
        nodes.sort(key=lambda node: self._probed_at.get(node.id, 0))
        if focus is None:
            return nodes
        on_screen = set(focus)
        others = [node for node in nodes if node.id not in on_screen]
        turn = max(SMALLEST_TURN, len(others) // TURNS + 1)
        return [node for node in nodes if node.id in on_screen] + others[:turn]

    def _keep(self, nodes: Sequence[Node], readings: Sequence[Reading]) -> None:
        now = self._clock()
        by_node: dict[str, dict[int, Reading]] = {}
        for reading in readings:
            if reading.at is None:
                by_node.setdefault(reading.node, {})[reading.index] = reading
        # Those that the deadline cut off keep their place at the front of the queue.
        answered = [place for place, node in enumerate(nodes) if node.id in by_node]
        for node in nodes[: answered[-1] + 1] if answered else nodes:
            self._probed_at[node.id] = time.monotonic()
        with self._lock:
            for node_id, cards in by_node.items():
                self._latest.pop(node_id, None)
                self._latest[node_id] = now, cards
            self._changed.update(by_node)
        self._history.add(readings, now)


def _has_load(node: Node) -> bool:
    return node.load is not None
