"""Merges the layers of a Pod, losing nothing unless two set the same thing, and lists what each changed."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from gpufleet.sdk import Rejected
from gpufleet.sdk.text import plain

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
_LONGEST_SHOWN_VALUE = 80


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
        joined = [term | {kind: _union(term.get(kind, []), other[kind]) for kind in other} for other in top]
        terms = _union(terms, [term] if term in joined else joined)
    return terms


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


class Layer(NamedTuple):
    source: str  # as the user knows it: "the task's pod_config"
    pod: Json


class Layers(NamedTuple):
    """From the lowest precedence to the highest."""

    built_in: Json
    defaults: Sequence[Layer]  # the network overlay and the provider's pod_config
    task: Sequence[Layer]
    essential: Json  # what the launch cannot work without: the task may not contradict it
    enforced: Layer  # nor may the task contradict this


def combine(layers: Layers) -> tuple[Json, list[str]]:
    """The pod, and a line for each change that the task itself did not ask for."""
    _check_conflicts(layers)
    pod = layers.built_in
    lines: list[str] = []
    for layer in layers.defaults:
        pod, changes = merge(pod, layer.pod)
        lines += _describe(layer.source, changes)
    for layer in (*layers.task, Layer("the task", layers.essential)):
        merged = merge(pod, layer.pod)
        pod = merged.pod
        lines += _describe(layer.source, merged.overrides)
    pod, changes = merge(pod, layers.enforced.pod)
    return pod, [plain(line) for line in (*lines, *_describe(layers.enforced.source, changes))]


def _check_conflicts(layers: Layers) -> None:
    for layer in (*layers.task, layers.enforced):
        if found := _conflicts(merge(layer.pod, layers.essential)):
            raise Rejected(f"The launch sets what {layer.source} also sets: {found}", "Remove it there.")
    for layer in layers.task:
        if found := _conflicts(merge(layer.pod, layers.enforced.pod)):
            raise Rejected(
                f"What {layer.source} sets is not allowed by {layers.enforced.source}: {found}",
                "Remove it from the task.",
            )


def _conflicts(merged: Merged) -> str:
    return "; ".join(
        f"{change.path} must be {_show(change.new)}, not {_show(change.old)}" for change in merged.overrides
    )


def _describe(source: str, changes: Sequence[Change]) -> Iterator[str]:
    added = defaultdict(list)
    for change in changes:
        if change.old is None:
            added[change.parent].append(change.name)
        else:
            yield f"{source} changed {change.path} from {_show(change.old)} to {_show(change.new)}"
    for parent, names in added.items():
        yield f"{source} added to {parent}: {', '.join(names)}"


def _show(value: Any) -> str:
    is_variable = isinstance(value, dict) and value.keys() == {"name", "value"}
    # Masked before it is cut, since part of a secret would not be recognised.
    text = plain(json.dumps(value["value"] if is_variable else value, ensure_ascii=False))
    return text if len(text) <= _LONGEST_SHOWN_VALUE else f"{text[:_LONGEST_SHOWN_VALUE]}..."
