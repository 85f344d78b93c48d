"""What all records share."""

from collections.abc import Callable, Iterable
from itertools import count
from operator import attrgetter
from types import UnionType
from typing import Any, Generic, Literal, TypeVar, Union, get_args, get_origin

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
        try:
            text = "".join(filter(None, _TEXTS[type(self)](self)))
            if text.isprintable() and redact(text) == text:
                return  # The usual case, and much quicker to check for all fields at once.
        except TypeError:  # A plugin has put something else in a field for text.
            pass
        for name, value in zip(self.__struct_fields__, msgspec.structs.astuple(self), strict=True):
            if type(value) is str:
                msgspec.structs.force_setattr(self, name, _CLEANERS.get(name, plain)(value))


class _TextGetters(dict[type[Record], Callable[[Record], Iterable[str | None]]]):
    """For each kind of record, a function that gives those of its fields that are meant for text."""

    def __missing__(self, kind: type[Record]) -> Callable[[Record], Iterable[str | None]]:
        hints = {
            name: it
            for base in reversed(kind.__mro__)
            for name, it in getattr(base, "__annotations__", {}).items()
        }
        names = [name for name in kind.__struct_fields__ if _is_text(hints[name])]
        self[kind] = getter = (
            attrgetter(*names) if names[1:] else lambda it: [getattr(it, one) for one in names]
        )
        return getter


def _is_text(hint: object) -> bool:
    """A hint that is itself text has not been evaluated, and may be anything."""
    parts = get_args(hint) if get_origin(hint) in (Union, UnionType, Literal) else ()
    return hint is str or isinstance(hint, str) or any(map(_is_text, parts))


_TEXTS = _TextGetters()


class cached(Generic[ValueT]):
    """As `functools.cached_property`, without the lock that makes it slow before Python 3.12."""

    def __init__(self, compute: Callable[[Any], ValueT]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, record: object, kind: type | None = None) -> ValueT:
        if record is None:
            return self  # type: ignore[return-value]
        value = record.__dict__[self._name] = self._compute(record)
        return value


def per_record(compute: Callable[[RecordT], ValueT]) -> Callable[[RecordT], ValueT]:
    """Caches the result on the node or job, which is the same object in each snapshot until it changes.

    The result must not refer to the record, or only the cycle collector could free them.
    """
    slot = f"{compute.__qualname__}.{next(_SLOTS)}"

    def remembered(record: RecordT) -> ValueT:
        value: ValueT
        try:  # Quicker than a test, and a filter asks for thousands at each key.
            value = record.__dict__[slot]
        except KeyError:
            value = record.__dict__[slot] = compute(record)
        return value

    return remembered


def node_id(provider: str, key: str) -> str:
    return _identify(provider, "node", key)


def job_id(provider: str, key: str) -> str:
    return _identify(provider, "job", key)


def volume_id(provider: str, key: str) -> str:
    return _identify(provider, "volume", key)


def reservation_id(provider: str, key: str) -> str:
    return _identify(provider, "reservation", key)


def _identify(provider: str, kind: str, key: str) -> str:
    if (usual := f"{provider}/{kind}/{key}").isprintable():
        return usual
    if not key.isprintable():
        key = key.encode("unicode_escape").decode()  # Dropping characters could make two keys equal.
    return f"{without_controls(provider)}/{kind}/{key}"
