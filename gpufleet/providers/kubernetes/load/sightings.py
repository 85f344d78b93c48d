"""Carries what the exporters show of card placement over to the inventories."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpufleet.providers.kubernetes.nodes.cards import Sighting


class Sightings:
    """The latest for each node, by its name. Safe across threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, Sighting] = {}
        self._subscribers: dict[Callable[[], None], dict[str, Sighting]] = {}

    @property
    def followed(self) -> bool:
        """Whether a new sighting reaches an inventory at once."""
        return bool(self._subscribers)

    def all(self) -> dict[str, Sighting]:
        with self._lock:
            return dict(self._latest)

    def record(self, node: str, sighting: Sighting) -> None:
        with self._lock:
            if self._latest.get(node) != sighting:
                self._latest[node] = sighting
                for wake, unread in self._subscribers.items():
                    unread[node] = sighting
                    wake()

    @contextmanager
    def subscribe(self, wake: Callable[[], None]) -> Iterator[Callable[[], dict[str, Sighting]]]:
        """Gives a function that returns what is new since it was last called."""

        def news() -> dict[str, Sighting]:
            with self._lock:
                unread, self._subscribers[wake] = self._subscribers[wake], {}
            return unread

        with self._lock:
            self._subscribers[wake] = dict(self._latest)
        try:
            yield news
        finally:
            with self._lock:
                del self._subscribers[wake]
