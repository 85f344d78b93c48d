"""`Located` trees to typed values."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, overload

import msgspec

from gpufleet.documents.files import path_from
from gpufleet.documents.located import Located, shown_key
from gpufleet.errors import UsageError
from gpufleet.secret import Secret
from gpufleet.units import parse_dollars, parse_duration

T = TypeVar("T")

# In `Annotated`, a function reads the value from its text, and `msgspec.Meta` bounds it.
Seconds = Annotated[int, parse_duration]

_COLLECTIONS: Mapping[Any, Callable[[Any], Any]] = {
    tuple: tuple,
    Sequence: tuple,
    list: list,
    frozenset: frozenset,
    set: set,
    Set: frozenset,
}
_MAPPINGS = (dict, Mapping)
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_PLAIN_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@overload
def convert(located: Located, kind: type[T]) -> T: ...
@overload
def convert(located: Located, kind: object) -> Any: ...
def convert(located: Located, kind: Any) -> Any:
    """The value as a Struct, scalar, Path, Secret, Literal, union, collection, mapping or Any.

    Every failure is a UsageError with file and line. A key with no value counts as absent.
    """
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        return located.data()
    if kind is Located:
        return located
    if origin is Annotated:
        return _annotated(located, arguments[0], arguments[1])
    if origin in (Union, UnionType):
        return _union(located, arguments)
    if origin is Literal:
        return _literal(located, arguments)
    if origin in _COLLECTIONS:
        return _COLLECTIONS[origin](_items(located, arguments[0] if arguments else Any))
    if origin in _MAPPINGS:
        value_kind = arguments[1] if arguments else Any
        return {key: convert(value, value_kind) for key, value in located.entries().items()}
    return _struct(located, kind) if _is_struct(kind) else _SCALARS[kind](located)


def unknown_key(entry: Located, known: Collection[str]) -> UsageError:
    return entry.error(f"unknown key {entry.name}", suggest(shown_key(entry.key), known))


def nearest(word: str, known: Collection[str]) -> str | None:
    """The one of `known` that `word` could be a typo for."""
    by_lower_case = {name.lower(): name for name in known}
    from difflib import get_close_matches

    matches = get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, known: Collection[str]) -> str:
    """The fix for a word that is not one of `known`."""
    if meant := nearest(word, known):
        return f"Did you mean `{meant}`?"
    return f"Use one of: {', '.join(sorted(known))}." if known else "Remove it."


def _items(located: Located, kind: Any) -> list[Any]:
    # Commas in brackets belong to the item, as in `gpu-[01,03]`.
    if isinstance(located.value, str) and not located.quoted and re.match(r"[^\[{]*,", located.value):
        raise located.error(f"{located.name} must be a list", "Put brackets around it: [one, two].")
    return [convert(item, kind) for item in located.items()]


def _is_struct(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _struct(located: Located, kind: type[msgspec.Struct]) -> msgspec.Struct:
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    entries = located.entries()
    for key, entry in entries.items():
        if key not in fields:
            raise unknown_key(entry, fields)
    values = {}
    for key, field in fields.items():
        if key in entries and (entries[key].value is not None or field.required):
            values[field.name] = convert(entries[key], field.type)
        elif field.required:
            raise located.error(f"{located.name} needs the key `{key}`")
    try:
        return kind(**values)
    except (UsageError, ValueError) as error:
        cause, fix = (error.cause, error.fix) if isinstance(error, UsageError) else (str(error), "")
        named = (entries[word] for word in re.findall(r"\w+", cause) if word in entries)
        raise next(named, located).error(cause, fix) from None


def _annotated(located: Located, kind: Any, note: Any) -> Any:
    if callable(note):
        with located.wrap_errors():
            return note(located.text())
    value = convert(located, kind)
    try:
        return msgspec.convert(value, Annotated[kind, note])
    except msgspec.ValidationError as error:
        rule = re.sub(r"^Expected `\w+` |\.0$", "", str(error))
        raise located.error(f"{located.name} must be {rule}") from None


def _union(located: Located, kinds: Sequence[Any]) -> Any:
    if located.value is None and NoneType in kinds:
        return None
    kinds = [kind for kind in kinds if kind is not NoneType]
    *others, last = [kind for kind in kinds if isinstance(located.value, _shape_of(kind))] or kinds
    for kind in others:
        try:
            return convert(located, kind)
        except UsageError:
            continue
    return convert(located, last)


def _shape_of(kind: Any) -> type:
    origin = get_origin(kind) or kind
    if origin in _MAPPINGS or _is_struct(kind):
        return Mapping
    return tuple if origin in _COLLECTIONS else str


def _literal(located: Located, choices: Sequence[Any]) -> Any:
    text = located.text().strip()
    for choice in choices:
        if str(choice).lower() == text.lower():
            return choice
    raise located.error(f"{located.name} cannot be {text[:60]!r}", suggest(text, [str(c) for c in choices]))


def _not_a(located: Located, expected: str) -> UsageError:
    return located.error(f"{located.name} must be {expected}, not {located.text()[:60]!r}")


def _boolean(located: Located) -> bool:
    truth = _TRUTH.get(located.text().strip().lower())
    if truth is None:
        raise _not_a(located, "true or false")
    return truth


def _integer(located: Located) -> int:
    whole = re.fullmatch(r"([-+]?[0-9]{1,18})(\.0{1,2})?", located.text().strip())
    if not whole:
        raise _not_a(located, "a whole number")
    return int(whole[1])


def _number(located: Located) -> float:
    text = located.text().strip()
    try:
        number = float(text) if _PLAIN_NUMBER.fullmatch(text) else parse_dollars(text)
    except UsageError:
        number = math.nan
    if not math.isfinite(number):
        raise _not_a(located, "a number such as 2.10")
    return number


def _path(located: Located) -> Path:
    with located.wrap_errors():
        return path_from(located.text(), located.source.folder)


_SCALARS: Mapping[type, Callable[[Located], Any]] = {
    str: Located.text,
    bool: _boolean,
    int: _integer,
    float: _number,
    Path: _path,
    Secret: lambda located: Secret(located.text()),
}
