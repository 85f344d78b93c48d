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
# Also a joiner with nothing to join: Rich and terminals disagree on the width of what follows it.
_CONTROLS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\u200d(?![^\x00-\x9f\u200d])"
)
_ID = re.compile(r"[^/]+/(?:node|job|volume)/")
TAG_DIGITS = 12


def without_controls(text: str) -> str:
    """One line, with no control characters."""
    if text.isprintable():
        return text
    return _CONTROLS.sub("", _LINE_BREAKS.sub(" ", _ESCAPE_SEQUENCE.sub("", text))).strip()


def plain(text: str) -> str:
    """One line, with no control characters and no secrets."""
    return redact(without_controls(text))


def plain_name(text: str) -> str:
    """As `plain`, for a name or an id. A masked id gains a tag, by which it still works as a NAME."""
    name = without_controls(text)
    masked = redact_name(name)
    return masked + id_tag(name) if masked != name and _ID.match(name) else masked


def as_arguments(*row_ids: str) -> str:
    """Ids for a command in a message, where every secret is masked: one that holds any gains its tag."""
    return " ".join(it if redact(it) == it else redact(it) + id_tag(it) for it in row_ids)


def id_tag(row_id: str) -> str:
    """The same in every process, whether or not it knows the secret."""
    from hashlib import sha256

    return f"~{sha256(row_id.encode()).hexdigest()[:TAG_DIGITS]}"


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
