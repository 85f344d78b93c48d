"""Formatting for messages, and masking secrets in them."""

from gpufleet.errors import explain
from gpufleet.secret import MASK, redact
from gpufleet.text import counted, plain
from gpufleet.units import HOURS_PER_MONTH, brief_duration, dollars

__all__ = ["HOURS_PER_MONTH", "MASK", "brief_duration", "counted", "dollars", "explain", "plain", "redact"]
