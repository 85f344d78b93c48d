"""What was measured, beside its target."""

import math
import os
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str = ""
    at_most: float | None = None  # None where it is only given for comparison

    @property
    def missed(self):
        return self.at_most is not None and self.value > self.at_most

    def __str__(self):
        verdict = (
            "" if self.at_most is None else f"at most {self.at_most:g}: {'MISSED' if self.missed else 'met'}"
        )
        amount = f"{self.value:.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return f"  {self.what:<58}{amount:>7} {self.unit:<6}{verdict}".rstrip()


def percentile_95(values):
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def load_note():
    return f"  (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)"
