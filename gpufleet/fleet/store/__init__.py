"""What gpufleet remembers between runs."""

from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.history import HistoryEntry
from gpufleet.fleet.store.store import Store

__all__ = ["HistoryEntry", "StateError", "Store"]
