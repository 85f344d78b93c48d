"""The latest load readings, and their way into the history."""

from collections.abc import Callable, Container, Mapping, Sequence
from datetime import datetime, timedelta

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, explain
from gpufleet.fleet.clock import Clock
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validate_reading
from gpufleet.fleet.store.load_history import LoadHistory
from gpufleet.model import Node, Reading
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
        self._latest: dict[str, tuple[datetime, Mapping[int, Reading]]] = {}
        self._probed_at: dict[str, float] = {}
        self._sampled: dict[str, tuple[Node, datetime]] = {}

    def readings(self, node_id: str, now: datetime) -> Mapping[int, Reading] | None:
        """By card index; the same object until the node is probed again."""
        latest = self._latest.get(node_id)
        return latest[1] if latest and now - latest[0] < READING_LASTS else None

    def probe(self, source: Source, deadline: Deadline, focus: Sequence[str] | None = None) -> None:
        """Read the nodes in `focus` and those whose turn it is, or without `focus` all of them."""
        nodes = self._due(source, focus)
        read: list[Reading] = []

        def gather(step: Deadline) -> None:
            for reading in source.able_to(ReadsLoad, "measure load").readings(nodes, step):
                read.append(validate_reading(reading))  # One by one: what came before a failure still counts.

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

    def sample_cards(self, nodes: Sequence[Node]) -> None:
        """Some providers' cards come with their load on them."""
        now, readings = self._clock(), []
        for node in nodes:
            if node.load is None:
                continue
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

    def forget_all_but(self, node_ids: Container[str]) -> None:
        """Nodes come and go for as long as a dashboard is open."""
        for memory in (self._latest, self._probed_at, self._sampled):
            for node_id in [*memory]:
                if node_id not in node_ids:
                    memory.pop(node_id, None)

    def _due(self, source: Source, focus: Sequence[str] | None) -> list[Node]:
        listed = source.listing.inventory.nodes if source.listing else ()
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
            self._probed_at[node.id] = now.timestamp()
        self._latest.update({node: (now, cards) for node, cards in by_node.items()})
        self._history.add(readings, now)
