"""The user's own prices."""

from collections.abc import Mapping

from gpufleet.catalogs.gpus import matches


def rate_for(model: str | None, rates: Mapping[str, float]) -> float | None:
    """Per GPU-hour. `A100-80GB` wins over `A100`, because each name that is wider also matches it."""
    fitting = [name for name in rates if matches(name, model)]
    narrowest = max(fitting, key=lambda name: sum(matches(wider, name) for wider in fitting), default=None)
    return None if narrowest is None else rates[narrowest]
