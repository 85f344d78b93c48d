"""A task's `config.kubernetes`, with SkyPilot's keys."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from gpufleet.providers.kubernetes.conventions import KUEUE_PRIORITY_LABEL, KUEUE_QUEUE_LABEL
from gpufleet.providers.kubernetes.launch import pod_config
from gpufleet.providers.kubernetes.launch.layers import Layer
from gpufleet.sdk import Rejected, Task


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
        layers=tuple(Layer(source, pod_config.read(config, source)) for source, config in configs.items()),
        warnings=tuple(warnings),
    )
