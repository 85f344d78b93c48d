"""What is wrong and what it costs: pure functions over a Snapshot, with no provider's name in them."""

from gpufleet.fleet.problems.analyst import Analyst

__all__ = ["Analyst"]
