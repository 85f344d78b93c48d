"""Outside text made safe to show."""

import re

from gpufleet.secret import redact, redact_name

_ESCAPE_SEQUENCE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|\x1b[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)"  # titles, links, clipboard
    r"|\x1b[ -/]*[0-~]"
)
_LINE_BREAKS = re.compile(r"[\t\n\r\x0b\x0c\x85\u2028\u2029]+")
# Controls, direction overrides (they reorder what follows) and lone surrogates (they cannot be encoded).
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line, with no control characters and no secrets."""
    return redact(text if text.isprintable() else _without_controls(text))


def plain_name(text: str) -> str:
    """As `plain`, for a name that is compared, stored or sent back to its source."""
    return redact_name(text if text.isprintable() else _without_controls(text))


def plain_lines(text: str) -> str:
    """As `plain`, keeping the line breaks."""
    return "\n".join(plain(line) for line in redact(text).splitlines())


def counted(count: float, noun: str) -> str:
    """`1 node`, `2 nodes`, `0.5 GPUs`."""
    return f"{count:g} {noun}" if count == 1 else f"{count:g} {noun}s"


def describe_gpus(gpus: float, model: str | None) -> str:
    """`8x H100`, `2 GPUs` or `no GPUs`."""
    if not gpus:
        return "no GPUs"
    return f"{gpus:g}x {model}" if model else counted(gpus, "GPU")


def _without_controls(text: str) -> str:
    return _CONTROLS.sub("", _LINE_BREAKS.sub(" ", _ESCAPE_SEQUENCE.sub("", text))).strip()
