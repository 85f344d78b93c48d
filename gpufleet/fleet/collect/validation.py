"""Checks a plugin's records against their annotations, so that its mistake cannot crash the screen later."""

import types
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from functools import cache
from numbers import Real
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from msgspec.structs import astuple

from gpufleet.errors import ProviderError
from gpufleet.model import CardState, Launched
from gpufleet.model.record import Record

RecordT = TypeVar("RecordT")

FIX = "This is a fault of its plugin."

_Test = Callable[[Any], object]


def validated(value: object, kind: type[RecordT], method: str) -> RecordT:
    """`method` is the provider's, for the message."""
    if fault := fault_in(value, kind):
        raise ProviderError(f"{method}() gave {fault}", FIX)
    assert isinstance(value, kind)
    return value


def fault_in(value: Any, kind: type) -> str | None:
    """What is wrong with it, as a noun phrase."""
    if not isinstance(value, kind):
        return f"{type(value).__name__} in place of {kind.__name__}"
    if issubclass(kind, Record) and (field := _bad_field(value, kind)):
        which = f"{kind.__name__} {getattr(value, 'key', '')}".rstrip()
        return f"a value of the wrong type, or a time without a zone, as `{field}` in {which}"
    return None


def _bad_field(record: Any, kind: type) -> str | None:
    values = astuple(record)
    for place, test in _tests(kind, record.__struct_fields__, tuple(map(type, values))):
        if not test(values[place]):
            return str(record.__struct_fields__[place])
    return None


@cache
def _tests(kind: type, names: tuple[str, ...], found: tuple[type, ...]) -> list[tuple[int, _Test]]:
    """The fields that their values' types do not settle. Thousands of rows share a few sets of types."""
    hints = _hints(kind)
    tests = (_test(hints.get(name, Any), actual) for name, actual in zip(names, found, strict=True))
    return [(place, test or (lambda _: False)) for place, test in enumerate(tests) if test is not True]


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


@cache
def _test(hint: Any, actual: Any) -> _Test | Any:
    """Whether a value of the type `actual` suits `hint`: True, False, or a test of the value itself."""
    origin, inner = get_origin(hint), get_args(hint)
    if hint in (Any, bool) or getattr(hint, "_is_protocol", False):
        return True
    if origin in (Union, types.UnionType):
        return next(filter(None, (_test(option, actual) for option in reversed(inner))), False)
    if origin is Literal:
        is_closed = hint in (CardState, _hints(Launched)["kind"])  # Other unknown words are only shown.
        return issubclass(actual, str) and (inner.__contains__ if is_closed else True)
    if origin is Mapping:
        return issubclass(actual, Mapping) and (lambda labels: _are_all(str, (*labels, *labels.values())))
    if origin:
        is_list = issubclass(actual, Collection) and not issubclass(actual, str | Mapping)
        return is_list and (lambda items: not items or _are_all(inner[0], items))
    if hint in (int, float):
        return float.is_integer if (hint, actual) == (int, float) else issubclass(actual, Real)
    if not issubclass(actual, hint):
        return False
    if issubclass(hint, Record):
        return lambda record: not _bad_field(record, hint)
    return (lambda moment: moment.tzinfo) if hint is datetime else True


def _are_all(hint: Any, items: Iterable[Any]) -> bool:
    for item in items:  # `all` takes twice as long, and this runs for every row.
        if type(item) is hint is str:
            continue
        if not ((test := _test(hint, item.__class__)) is True or (test and test(item))):
            return False
    return True
