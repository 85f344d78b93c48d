"""Checks a plugin's records against their annotations, so that its mistake cannot crash the screen later."""

import math
import types
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import force_setattr

from gpufleet.errors import ProviderError
from gpufleet.model import CardState, Gpu, Offer, Pool, Reading, Replica, Volume
from gpufleet.model.record import Record
from gpufleet.text import plain

RecordT = TypeVar("RecordT")

FIX = "This is a fault of its plugin."

_BATCH = 50
_HUGE = 1e300
_WHOLE_NUMBERS = {(Gpu, "index"), (Reading, "index"), (Replica, "rank"), (Offer, "gpus")}
_CLOSED_WORDS = (CardState, Literal["node", "job"])  # Other unknown words are only shown.
_STRICT_TEXT = {"provider", "key", "name", "status", "gpu_model", "owner", "node", "launch_id"}
_NEVER_NEGATIVE = {"cost_per_hour", "price_per_hour", "load", "gpus"}

_hints = cache(get_type_hints)


def validated(value: object, kind: type[RecordT], method: str) -> RecordT:
    """`method` is the provider's, for the message."""
    if fault := _fault_in(value, kind):
        raise ProviderError(f"{method}() gave {fault}", FIX)
    assert isinstance(value, kind)
    return value


def faults_in(values: Sequence[Any], kind: type) -> dict[int, str]:
    """By `id`. They are tried in batches, which is twice as quick, and nearly always pass."""
    faults: dict[int, str] = {}
    for batch in (values[start : start + _BATCH] for start in range(0, len(values), _BATCH)):
        if set(map(type, batch)) != {kind} or _problem(
            batch, _schema(types.GenericAlias(list, kind), False, 0)
        ):
            faults |= {id(value): fault for value in batch if (fault := _fault_in(value, kind))}
    return faults


def _fault_in(value: Any, kind: type) -> str | None:
    """What is wrong with it, as a noun phrase. Harmless slips are repaired in place."""
    if not isinstance(value, kind):
        return f"{type(value).__name__} in place of {kind.__name__}"
    if not _problem(value, _schema(kind, False, 0)):
        return None
    _repair(value, kind)
    problem, _, path = _problem(value, _schema(kind, True, 0)).replace("$.", "").partition(" - at ")
    if not problem:
        return None
    which = f"{kind.__name__} {getattr(value, 'key', '')}".rstrip()
    return f"a bad {path} in {which} ({'not a record' if '__struct_fields__' in problem else problem})"


def _problem(value: object, schema: Any) -> str:
    try:
        msgspec.convert(value, schema, from_attributes=True, builtin_types=(datetime,))
    except msgspec.ValidationError as error:
        return str(error)
    return ""


def _repair(value: Any, hint: Any) -> None:
    """A numeric label or a price of NaN must not hide a machine that bills, nor spoil the totals."""
    if inner := get_args(hint):
        for item in value if isinstance(value, list | tuple) else [value]:
            _repair(item, inner[0])
    elif isinstance(hint, type) and issubclass(hint, Record) and isinstance(value, hint):
        for name in hint.__struct_fields__:
            field, old = _hints(hint)[name], getattr(value, name)
            _repair(old, field)
            if field in (str, str | None) and not (isinstance(old, str | None) or name in _STRICT_TEXT):
                force_setattr(value, name, plain(str(old)))
            elif name == "labels" and isinstance(old, Mapping | None):
                force_setattr(value, name, {str(key): str(it) for key, it in (old or {}).items()})
            elif field == float | None and isinstance(old, Real) and hint is not Pool:
                if not math.isfinite(old) or (old < 0 and name in _NEVER_NEGATIVE):
                    force_setattr(value, name, None)
            elif hint is Volume and isinstance(old, datetime) and not old.tzinfo:
                force_setattr(value, name, None)


@cache
def _schema(hint: Any, lenient: bool, depth: int, least: float = -_HUGE) -> Any:
    """The type to convert to. If `lenient`, any real number passes for another, but slowly."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Literal:
        return hint if hint in _CLOSED_WORDS else str
    if origin is Mapping or hint is str:
        return hint
    if origin:  # `X | None`, or a collection of X
        item = _schema(inner[0], lenient, depth, least)
        return Any if item is Any else item | None if type(None) in inner else types.GenericAlias(list, item)
    if hint in (int, float):  # The bounds catch NaN and infinity, for `_repair`.
        bounded = Annotated[float, msgspec.Meta(ge=least, le=_HUGE)] if hint is float else hint
        return Real if lenient else bounded
    if hint is datetime:
        return Annotated[datetime, msgspec.Meta(tz=True)]
    if not issubclass(hint, Record) or depth > 2:  # `Launched` holds more of itself.
        return Any
    # A twin of the record, since msgspec does not look inside what already has the right class.
    fields: dict[str, Any] = {"marker": Any}  # A dict with the same keys lacks it.
    for name, field in _hints(hint).items():
        if name in hint.__struct_fields__ and name != "exit_code":  # That is only shown.
            whole = lenient and (hint, name) in _WHOLE_NUMBERS
            least = 0 if name in _NEVER_NEGATIVE else -_HUGE
            fields[name] = Integral if whole else _schema(field, lenient, depth + 1, least)
    return msgspec.defstruct(hint.__name__, fields.items(), rename={"marker": "__struct_fields__"})
