"""YAML text to `Located` trees, and plain data to YAML text. PyYAML is imported late, for start-up time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpufleet.documents.files import MIB, read_text
from gpufleet.documents.located import Located, Source, unquoted_value
from gpufleet.errors import UsageError

MAX_YAML_BYTES = 4 * MIB
MAX_DEPTH = 64
# These two count each alias as the whole value that it refers to.
MAX_VALUES = 100_000
MAX_CHARACTERS = 16 * MIB

_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_QUOTE_IT = "If this is text, put it in quotes."
# Common in text pasted from a web page or a chat.
_ODD_SPACES = "\xa0\u2007\u202f\u200b\u3000\ufeff"
_ODD_SPACE_IN_SYNTAX = re.compile(f"^[ -]*[{_ODD_SPACES}]|:[{_ODD_SPACES}]")
_CURLY_QUOTED = re.compile("[“„‘].*[”“’]")


def load_yaml(path: Path, what: str) -> Located:
    """The one document in a file. `what` names the file in errors: "config file"."""
    return parse_yaml(read_text(path, what, limit=MAX_YAML_BYTES), Source.of(path))


def parse_yaml(text: str, source: Source) -> Located:
    """The one document in `text`; a null if there is none."""
    documents = parse_documents(text, source)
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here", "Remove the `---` above it.")
    return documents[0] if documents else Located(value=None, source=source)


def parse_documents(text: str, source: Source) -> list[Located]:
    """Each document that is not empty."""
    import yaml

    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    if unprintable := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, unprintable.start()) + 1
        raise UsageError(
            f"{source.name}:{line}: YAML does not allow the character U+{ord(unprintable[0]):04X}",
            "Remove it.",
        )
    try:
        return _Composer(yaml.parse(text, Loader=loader), source).documents()
    except yaml.MarkedYAMLError as error:
        # Not chained: the parser's own message shows the line, which may hold a secret.
        raise _syntax_error(error, text, source) from None
    except (ValueError, OverflowError):  # from the parser written in Python
        raise UsageError(f"{source.name}: this is not valid YAML: a `\\U` escape is out of range") from None


def dump_yaml(data: object) -> str:
    """YAML that `parse_yaml` reads back as the same data."""
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    Dumper.add_representer(
        str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, _style(text))
    )
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1_000_000)


def _style(text: str) -> str | None:
    # Only double quotes can escape the characters that YAML takes for line breaks.
    if re.search("[\x85\u2028\u2029]", text) or unquoted_value(text) != text:
        return '"'
    if "\n" in text:
        return "|"
    # Unquoted, curly quotes and odd spaces are read as mistakes.
    return None if text.isascii() else '"'


def _syntax_error(error: Any, text: str, source: Source) -> UsageError:
    lines = text.rstrip("\n").split("\n")
    number = min(error.problem_mark.line + 1, len(lines))
    problem = re.sub(r" '[^']{4,}'", "", error.problem)  # It may quote part of a value.
    cause = f"{source.name}:{number}: this is not valid YAML: {problem}"
    if error.context and error.context_mark and error.context_mark.line + 1 < number:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    return UsageError(cause, _syntax_fix(lines, number))


def _syntax_fix(lines: Sequence[str], number: int) -> str:
    if lines[number - 1].lstrip().startswith("```"):
        return "Remove the ``` lines around it."
    if re.match(r" *\t", lines[number - 1]):
        return "Indent with spaces, not tabs."
    # The parser stops some way after an odd space.
    for earlier in range(number, 0, -1):
        if _ODD_SPACE_IN_SYNTAX.search(lines[earlier - 1]):
            return f"Line {earlier} has a no-break or invisible space: replace it with a plain one."
    return "Check the indentation, and put text that has `: ` or brackets in quotes."


class _Composer:
    """Builds trees from the parser's events, so that a limit stops a huge file before it is all in memory."""

    def __init__(self, events: Iterator[Any], source: Source) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, Located] = {}
        self._values = self._characters = 0

    def documents(self) -> list[Located]:
        starts = (event for event in self._events if _kind(event) == "DocumentStart")
        documents = [self._compose(next(self._events), "", 0) for _ in starts]
        return [document for document in documents if document.value is not None]

    def _compose(self, event: Any, key: str, depth: int) -> Located:
        place = Located(value=None, source=self._source, line=event.start_mark.line + 1, key=key)
        if _kind(event) == "Alias":
            return self._follow(event.anchor, place, depth)
        if event.tag and event.tag not in _STANDARD_TAGS:
            raise place.error("a value that starts with `!` is a YAML tag, and is not supported", _QUOTE_IT)
        self._count(place, 1, len(getattr(event, "value", "")), depth)
        located = self._fill(event, place, depth)
        if event.anchor:
            self._anchors[event.anchor] = located
        return located

    def _fill(self, event: Any, place: Located, depth: int) -> Located:
        if _kind(event) == "MappingStart":
            return replace(place, value=self._mapping(depth + 1))
        if _kind(event) == "SequenceStart":
            items = (self._compose(item, place.key, depth + 1) for item in self._until("SequenceEnd"))
            return replace(place, value=tuple(items))
        quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
        if quoted:
            return replace(place, value=event.value, quoted=True)
        text = event.value.strip(f" {_ODD_SPACES}")
        if _CURLY_QUOTED.fullmatch(text):
            raise place.error("these quotes are curly, and would become part of the text", 'Type them as ".')
        return replace(place, value=None if text in _NULLS else text)

    def _mapping(self, depth: int) -> Mapping[str, Located]:
        own: dict[str, Located] = {}
        merged: dict[str, Located] = {}
        for event in self._until("MappingEnd"):
            key = self._compose(event, "", depth)
            name = event.value if _kind(event) == "Scalar" else key.value
            if not isinstance(name, str):
                raise key.error("a key must be text, not a list or a mapping", _QUOTE_IT)
            if not key.quoted and name != name.strip(_ODD_SPACES):
                raise key.error("this key has a no-break or invisible space beside it", "Use plain spaces.")
            value = replace(self._compose(next(self._events), name, depth), line=key.line)
            if name == "<<" and not key.quoted:
                for other in reversed(value.value) if isinstance(value.value, tuple) else (value,):
                    merged |= other.entries()
            elif name in own:
                raise value.error(
                    f"{value.name} is already set on line {own[name].line}", "Keep one of them."
                )
            else:
                own[name] = value
        return merged | own

    def _follow(self, name: str, place: Located, depth: int) -> Located:
        if name not in self._anchors:
            cause = "a value that starts with `*` is an alias, and this one has no anchor"
            raise place.error(cause, _QUOTE_IT)
        self._count_again(self._anchors[name], place, depth)
        return replace(self._anchors[name], line=place.line, key=place.key)

    def _count_again(self, target: Located, alias: Located, depth: int) -> None:
        value = target.value or ""
        keys = value if isinstance(value, Mapping) else {}
        self._count(
            alias, 1 + len(keys), len(value) if isinstance(value, str) else sum(map(len, keys)), depth
        )
        for inner in value if isinstance(value, tuple) else keys.values():
            self._count_again(inner, alias, depth + 1)

    def _count(self, place: Located, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if depth > MAX_DEPTH:
            raise place.error(f"this is nested deeper than the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise place.error(
                f"with its aliases expanded, the file is over the limit of {MAX_VALUES:,} keys and values"
                f" or {MAX_CHARACTERS // MIB} MiB of text"
            )

    def _until(self, end: str) -> Iterator[Any]:
        while _kind(event := next(self._events)) != end:
            yield event


def _kind(event: Any) -> str:
    """The name of its class, which cannot be imported without importing yaml."""
    return type(event).__name__.removesuffix("Event")
