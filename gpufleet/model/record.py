"""What all records share."""

from collections.abc import Callable
from itertools import count
from typing import TypeVar

import msgspec

from gpufleet.secret import redact
from gpufleet.text import plain, plain_name, without_controls

RecordT = TypeVar("RecordT", bound="Record")
ValueT = TypeVar("ValueT")

_SLOTS = count()

# How each field is cleaned, where that is not by `plain`.
_CLEANERS: dict[str, Callable[[str], str]] = {
    "key": str,  # It goes back to its source as it came, and is only shown as part of an id.
    # Actions find their target by these, so a secret in one is masked only on output.
    **dict.fromkeys(("provider", "name", "namespace", "node", "subject"), without_controls),
    **dict.fromkeys(("launch_id", "pool", "address", "hostname"), without_controls),
    # These are compared, so one that is a plain word is kept even if it is also a secret.
    **dict.fromkeys(("type", "region", "tier", "instance_type", "gpu_model", "model", "slice"), plain_name),
    **dict.fromkeys(
        ("kind", "status", "state", "source", "cost_source", "remedy", "outcome", "queue"), plain_name
    ),
}


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A frozen value made of outside data. Its text fields lose their control characters when it is built."""

    def __post_init__(self) -> None:
        values = msgspec.structs.astuple(self)
        text = "".join([value for value in values if type(value) is str])
        if text.isprintable() and redact(text) == text:
            return  # The usual case, and much quicker to check for all fields at once.
        for name, value in zip(self.__struct_fields__, values, strict=True):
            if type(value) is str:
                msgspec.structs.force_setattr(self, name, _CLEANERS.get(name, plain)(value))


def per_record(compute: Callable[[RecordT], ValueT]) -> Callable[[RecordT], ValueT]:
    """Caches the result on the node or job, which is the same object in each snapshot until it changes.

    The result must not refer to the record, or only the cycle collector could free them.
    """
    slot = f"{compute.__qualname__}.{next(_SLOTS)}"

    def cached(record: RecordT) -> ValueT:
        kept: dict[str, ValueT] = record.__dict__
        if slot not in kept:
            kept[slot] = compute(record)
        return kept[slot]

    return cached


def node_id(provider: str, key: str) -> str:
    return _identify(provider, "node", key)


def job_id(provider: str, key: str) -> str:
    return _identify(provider, "job", key)


def volume_id(provider: str, key: str) -> str:
    return _identify(provider, "volume", key)


def _identify(provider: str, kind: str, key: str) -> str:
    if (usual := f"{provider}/{kind}/{key}").isprintable():
        return usual
    if not key.isprintable():
        key = key.encode("unicode_escape").decode()  # Dropping characters could make two keys equal.
    return f"{without_controls(provider)}/{kind}/{key}"
