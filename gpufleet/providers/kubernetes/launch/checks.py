"""The parts of a task that Kubernetes could not take, or takes differently than the user may expect."""

import math
import re
from collections.abc import Iterator, Mapping

import msgspec

from gpufleet.providers.kubernetes.conventions import KUEUE_PRIORITY_LABEL, KUEUE_QUEUE_LABEL
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.names import Names, is_label_key, is_label_value
from gpufleet.sdk import OWNED_TIER, Rejected, Secret, Task
from gpufleet.sdk.text import counted

_SECRET_KEY = re.compile(r"[-\w.]{1,253}", re.ASCII)


def check_task(task: Task) -> None:
    if not (task.command or task.run or task.setup):
        if task.workdir or task.file_mounts:
            raise Rejected(
                "The task has files but no command, and an image's own entrypoint would not unpack them",
                "Add `run`, or a command after `--`.",
            )
        if not task.image:
            raise Rejected("The task has nothing to run", "Give it a command, such as `sleep infinity`.")
    for name in task.secrets:
        if not _SECRET_KEY.fullmatch(name):
            raise Rejected(f"{name!r} cannot name a secret", "Use letters, digits and underscores.")


def check_labels(labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        if not (is_label_key(key) and is_label_value(value)):
            raise Rejected(
                f"Kubernetes does not allow the label {key}={value}",
                "Use at most 63 letters and digits, with only `-`, `_` or `.` between them.",
            )


def check_images(pod: Json) -> None:
    for container in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())):
        if "image" not in container:
            raise Rejected(
                f"A pod_config adds the container {container['name']}, which has no image",
                "Give it one, or leave its name out to mean the task's own container.",
            )


def check_encoding(request: list[Json]) -> None:
    try:
        msgspec.json.encode(request, enc_hook=Secret.reveal)
    except UnicodeEncodeError:
        raise Rejected(
            "An argument, variable or secret is not UTF-8 text, which Kubernetes needs", "Pass it as base64."
        ) from None


def task_warnings(task: Task, names: Names, labels: Mapping[str, str]) -> Iterator[str]:
    if names.job != task.name:
        yield f"The Job is named {names.job}, since Kubernetes does not allow {task.name!r}."
    if task.gpus % 1:
        yield f"{counted(task.gpus, 'GPU')} is rounded up to {math.ceil(task.gpus)}: a pod gets whole ones."
    if task.ports:
        forward = f"kubectl port-forward job/{names.job} {task.ports[0]}"
        yield f"Ports are open inside the cluster only. From here, use `{forward}`."
    if task.tier not in (None, OWNED_TIER):
        yield f"The tier {task.tier} is ignored: a cluster has no tiers."
    if KUEUE_PRIORITY_LABEL in labels and KUEUE_QUEUE_LABEL not in labels:
        yield "The priority class is Kueue's: it has no effect unless the namespace has a default queue."
