"""Who wins when several parties have a say in a pod, and an account of what each changed."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpufleet.providers.kubernetes.launch.merge import Change, Json, Merged, merge
from gpufleet.sdk import Rejected
from gpufleet.sdk.text import plain

_LONGEST_SHOWN_VALUE = 80


class Layer(NamedTuple):
    source: str  # as the user knows it: "the task's pod_config"
    pod: Json


class Layers(NamedTuple):
    """From the weakest to the strongest."""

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
