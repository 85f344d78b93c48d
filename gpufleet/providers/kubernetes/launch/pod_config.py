"""A partial Pod as a user wrote it, made ready to merge, and a task's `config.kubernetes`.

Only what merging relies on is checked here. The API server refuses unknown and mistyped fields.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from gpufleet.providers.kubernetes.conventions import KUEUE_PRIORITY_LABEL, KUEUE_QUEUE_LABEL
from gpufleet.providers.kubernetes.launch.merge import LIST_KEYS, Json, Layer
from gpufleet.sdk import Rejected, Task

MAIN_CONTAINER = "main"
DEEPEST_NESTING = 30

_MAIN_CONTAINER_ALIASES = (None, "ray-node")  # The latter is SkyPilot's name for it.
_TEXT_MAPPINGS = frozenset({"labels", "annotations", "nodeSelector", "matchLabels", "limits", "requests"})
_MAPPINGS = _TEXT_MAPPINGS | {"metadata", "spec", "resources", "securityContext", "affinity", "nodeAffinity"}
_LISTS_OF_MAPPINGS = frozenset(
    {*LIST_KEYS, "tolerations", "envFrom", "nodeSelectorTerms", "matchExpressions", "matchFields"}
)
_LISTS_OF_TEXT = frozenset({"command", "args", "values"})


class _Malformed(Exception):
    def __init__(self, path: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(path).replace('.[', '[') or 'it'} {problem}")


def read(config: object, source: str) -> Json:
    """A copy without nulls, with text where Kubernetes wants text, and with the main container named."""
    try:
        pod = _mapping({} if config is None else config, ())
        for field in pod.keys() - {"apiVersion", "kind", "metadata", "spec"}:
            raise _Malformed((field,), "is not a field of a Pod")
        for field in pod.get("metadata", {}).keys() - {"labels", "annotations"}:
            raise _Malformed(("metadata", field), "cannot be set: only labels and annotations can")
    except _Malformed as error:
        raise Rejected(
            f"In {source}, {error}", "Write it as part of a Pod, with `metadata` and `spec` at the top."
        ) from None
    return {part: pod[part] for part in ("metadata", "spec") if part in pod}


def for_main_container(**fields: Any) -> Json:
    return {"containers": [{"name": MAIN_CONTAINER, **fields}]}


def _mapping(value: object, path: tuple[str, ...]) -> Json:
    if not isinstance(value, Mapping):
        raise _Malformed(path, "must be a mapping")
    return {str(key): _field(item, (*path, str(key))) for key, item in value.items() if item is not None}


def _field(value: object, path: tuple[str, ...]) -> Any:
    field = path[-1]
    if len(path) > DEEPEST_NESTING:
        raise _Malformed(path[:3], "is nested too deeply, or contains itself")
    if field == "value" or (len(path) > 1 and path[-2] in _TEXT_MAPPINGS):
        return _text(value, path)
    if field in _LISTS_OF_MAPPINGS:
        return [_entry(item, field, where) for item, where in _items(value, path)]
    if field in _LISTS_OF_TEXT:
        return [_text(item, where) for item, where in _items(value, path)]
    if field in _MAPPINGS or isinstance(value, Mapping):
        return _mapping(value, path)
    if isinstance(value, list | tuple):
        return [_field(item, where) for item, where in _items(value, path)]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number else str(value)


def _items(value: object, path: tuple[str, ...]) -> list[tuple[object, tuple[str, ...]]]:
    if not isinstance(value, list | tuple):
        raise _Malformed(path, "must be a list")
    return [(item, (*path, f"[{index}]")) for index, item in enumerate(value) if item is not None]


def _entry(value: object, list_name: str, path: tuple[str, ...]) -> Json:
    entry = _mapping(value, path)
    if list_name == "containers" and entry.get("name") in _MAIN_CONTAINER_ALIASES:
        entry["name"] = MAIN_CONTAINER
    if key := LIST_KEYS.get(list_name):
        if not entry.get(key):
            raise _Malformed(path, f"needs a {key}")
        if key != "containerPort":
            entry[key] = _text(entry[key], (*path, key))
    return entry


def _text(value: object, path: tuple[str, ...]) -> str:
    """YAML reads `1` and `true` as a number and a truth value, which the API server would refuse."""
    if isinstance(value, Mapping | list | tuple):
        raise _Malformed(path, "must be a single value")
    return str(value).lower() if isinstance(value, bool) else str(value)


class _Kueue(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    local_queue_name: str | None = None


class _Section(msgspec.Struct, frozen=True):
    pod_config: Any = None
    custom_metadata: Any = None
    kueue: _Kueue | None = None


class TaskOptions(NamedTuple):
    labels: Mapping[str, str]  # the task's, with its queue and priority
    layers: tuple[Layer, ...]
    warnings: tuple[str, ...]


def read_options(task: Task) -> TaskOptions:
    written = task.config.get("kubernetes") or {}
    try:
        section = msgspec.convert(written, _Section)
    except msgspec.ValidationError as error:
        raise Rejected(f"The task's config.kubernetes is malformed: {error}") from error
    queue = (section.kueue and section.kueue.local_queue_name) or task.queue
    kueue = {KUEUE_QUEUE_LABEL: queue, KUEUE_PRIORITY_LABEL: task.priority_class}
    warnings = [
        f"config.kubernetes.{key} is ignored: only {', '.join(_Section.__struct_fields__)} are read."
        for key in written
        if key not in _Section.__struct_fields__
    ]
    if task.queue not in (None, queue):
        warnings.append(f"The queue {task.queue} is ignored: config.kubernetes.kueue names {queue}.")
    configs = {
        "the task's custom_metadata": {"metadata": section.custom_metadata},
        "the task's pod_config": section.pod_config,
    }
    return TaskOptions(
        labels={**task.labels, **{key: value for key, value in kueue.items() if value}},
        layers=tuple(Layer(source, read(config, source)) for source, config in configs.items()),
        warnings=tuple(warnings),
    )
