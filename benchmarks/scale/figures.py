"""What was measured, beside its target."""

import math
import os
from statistics import median
from typing import Literal, NamedTuple

TOLERANCE = 0.1  # by which a figure may be worse than another version's


class Figure(NamedTuple):
    what: str
    value: float
    unit: str = ""
    at_most: float | None = None  # None where it is only given for comparison
    better: Literal["less", "more", None] = "less"  # None where it says nothing of gpufleet

    @property
    def missed(self):
        return self.at_most is not None and self.value > self.at_most

    def __str__(self):
        verdict = (
            "" if self.at_most is None else f"at most {self.at_most:g}: {'MISSED' if self.missed else 'met'}"
        )
        amount = f"{self.value:.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return f"  {self.what:<58}{amount:>7} {self.unit:<6}{verdict}".rstrip()


class Comparison(NamedTuple):
    """One figure, from each turn of two programs."""

    theirs: list[Figure]
    ours: list[Figure]

    @property
    def medians(self):
        return [median(figure.value for figure in turns) for turns in self]

    @property
    def is_worse(self):
        before, now = self.medians
        return {"less": now > before * (1 + TOLERANCE), "more": now < before * (1 - TOLERANCE), None: False}[
            self.ours[0].better
        ]

    def __str__(self):
        (before, now), figure = self.medians, self.ours[0]
        ratio = f"{now / before:.2f}" if before else "-"
        turns = " | ".join(" ".join(f"{it.value:.3g}" for it in one) for one in self)
        verdict = "WORSE" if self.is_worse else ""
        return f"  {figure.what:<58}{before:>9.4g}{now:>9.4g}{ratio:>7} {figure.unit:<6}{verdict:<6}{turns}"


def percentile_95(values):
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def load_note():
    return f"  (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)"
