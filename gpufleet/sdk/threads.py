"""Daemon threads, which cannot hold up gpufleet's exit."""

from gpufleet.threads import abandonable, begin, in_parallel, spawn

__all__ = ["abandonable", "begin", "in_parallel", "spawn"]
