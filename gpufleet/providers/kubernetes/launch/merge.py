"""Merging one partial Pod over another, so that nothing is lost unless both set the same thing."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

Json = dict[str, Any]

# The field that tells the entries of a list apart. Other lists are merged as unions.
LIST_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "claims": "name",
    "sysctls": "name",
}
# Other entries are replaced whole: mixed fields would give a volume two sources.
_MERGED_BY_FIELD = frozenset({"containers", "initContainers"})
_ARGUMENT_LISTS = frozenset({"command", "args"})
_ENV_REFERENCE = re.compile(r"\$\$|\$\(([^)]+)\)")


class Change(NamedTuple):
    parent: str  # `spec.containers[main].env`
    name: str
    old: Any  # None where it was added
    new: Any

    @property
    def path(self) -> str:
        return f"{self.parent}.{self.name}".lstrip(".")


class Merged(NamedTuple):
    pod: Json
    changes: list[Change]

    @property
    def overrides(self) -> list[Change]:
        return [change for change in self.changes if change.old is not None]


def merge(base: Json, top: Json) -> Merged:
    """`top` wins where both set a value. Both must have passed `pod_config.read`; neither is changed."""
    merged = Merged(deepcopy(base), [])
    _merge_fields(merged.pod, deepcopy(top), "", merged.changes)
    return merged


def _merge_fields(base: Json, top: Json, path: str, changes: list[Change]) -> None:
    for field, new in top.items():
        below = f"{path}.{field}".lstrip(".")
        if isinstance(new, dict) and isinstance(base.setdefault(field, {}), dict):
            _merge_fields(base[field], new, below, changes)
        elif isinstance(new, list) and field not in _ARGUMENT_LISTS and isinstance(base.get(field, []), list):
            base[field] = _merge_lists(field, base.get(field, []), new, below, changes)
        elif base.get(field) != new:
            changes.append(Change(path, field, base.get(field), new))
            base[field] = new


def _merge_lists(field: str, base: list[Any], top: list[Any], path: str, changes: list[Change]) -> list[Any]:
    if field in LIST_KEYS:
        entries = _merge_entries(field, base, top, path, changes)
        return _with_references_first(entries) if field == "env" else entries
    merged = _require_both(base, top) if field == "nodeSelectorTerms" else _union(base, top)
    changes.extend(Change(path, _summary(entry), None, entry) for entry in merged if entry not in base)
    return merged


def _merge_entries(
    field: str, base: list[Json], top: list[Json], path: str, changes: list[Change]
) -> list[Json]:
    entries = {_identity(field, entry): entry for entry in base}
    # Where one list repeats an entry, the last counts, as it does in Kubernetes.
    for name, new in {_identity(field, entry): entry for entry in top}.items():
        old = entries.get(name)
        if field in _MERGED_BY_FIELD:
            _merge_fields(entries.setdefault(name, {"name": name}), new, f"{path}[{name}]", changes)
        elif old != new:
            changes.append(Change(path, name, old, new))
            entries[name] = new
    return list(entries.values())


def _identity(field: str, entry: Json) -> str:
    key = str(entry[LIST_KEYS[field]])
    if field == "ports":
        return f"{key}/{entry.get('protocol', 'TCP')}"
    return key.rstrip("/") or key


def _union(base: Sequence[Any], top: Sequence[Any]) -> list[Any]:
    merged = list(base)
    for entry in top:
        if entry not in merged:
            merged.append(entry)
    return merged


def _require_both(base: list[Json], top: list[Json]) -> list[Json]:
    """A node may meet any one term, so a union would let the pod onto nodes that one side ruled out."""
    if not base or not top:
        return _union(base, top)
    terms: list[Json] = []
    for term in base:
        joined = [_join_terms(term, other) for other in top]
        terms = _union(terms, [term] if term in joined else joined)
    return terms


def _join_terms(term: Json, other: Json) -> Json:
    return term | {kind: _union(term.get(kind, []), requirements) for kind, requirements in other.items()}


def _with_references_first(env: list[Json]) -> list[Json]:
    """`$(NAME)` sees only earlier entries, so an entry moves behind those that it refers to."""
    waiting = {entry["name"]: entry for entry in env}
    ordered = []
    while ready := next((name for name in waiting if not _references(waiting[name]) & waiting.keys()), None):
        ordered.append(waiting.pop(ready))
    return [*ordered, *waiting.values()]


def _references(entry: Json) -> set[str]:
    return set(_ENV_REFERENCE.findall(entry.get("value", ""))) - {entry["name"]}


def _summary(entry: Any) -> str:
    if isinstance(entry, Mapping):
        return _summary(entry.get("key") or entry.get("name") or list(entry.values()))
    return " ".join(map(_summary, entry)) if isinstance(entry, list) else str(entry)
