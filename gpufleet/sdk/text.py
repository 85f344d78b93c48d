"""Formatting for messages, and masking secrets in them."""

from gpufleet.errors import explain
from gpufleet.secret import MASK, redact
from gpufleet.text import counted, plain
from gpufleet.units import HOURS_PER_MONTH, brief_duration, dollars, exact_duration

__all__ = [
    "HOURS_PER_MONTH",
    "MASK",
    "brief_duration",
    "counted",
    "dollars",
    "exact_duration",
    "explain",
    "plain",
    "redact",
]
