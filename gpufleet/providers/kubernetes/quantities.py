"""Kubernetes quantities: `500m`, `1.5Gi`, `1e3`."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache

Quantities = Mapping[str, str | float]
GIB = 2**30

_LARGEST = 2.0**63  # The scheduler counts no further, and sums of larger amounts could be infinite.
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d{1,3})|([KMGTPE]i|[numkMGTPE]))?", re.ASCII)
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}


@lru_cache(maxsize=4096)
def parse_quantity(quantity: str | float) -> float | None:
    """None for anything that the API server would refuse."""
    parts = _QUANTITY.fullmatch(str(quantity).strip())
    if parts is None:
        return None
    number, exponent, suffix = parts.groups("")
    value = float(Decimal(f"{number}e{exponent or 0}") * _FACTORS[suffix])
    return max(-_LARGEST, min(value, _LARGEST))


def amounts(quantities: Quantities) -> dict[str, float]:
    """A resource list as numbers."""
    return {name: amount for name, text in quantities.items() if (amount := parse_quantity(text)) is not None}
