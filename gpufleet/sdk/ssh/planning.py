"""What a task means on one machine: each field is honoured, warned about or refused."""

import math
import re
from typing import Any

from gpufleet.errors import Rejected
from gpufleet.model import Task
from gpufleet.sdk.script import job_command

MOST_LABEL_CHARACTERS = 16_000  # Every probe reads them back.
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@\[\]-]*", re.ASCII)
# Secrets reach a container through the environment of the runtime's own command, which these would steer.
_STEERS_RUNTIME = re.compile(
    r"PATH|HOME|LD_\w+|XDG_\w+|DOCKER_(HOST|CONFIG|CONTEXT)|CONTAINER_HOST|CONTAINERS_\w+"
)


def check_task(task: Task) -> list[str]:
    """Raise `Rejected` for what one machine cannot do, and return a warning for each field it ignores."""
    if task.nodes != 1:
        raise Rejected(
            f"The task needs {task.nodes} nodes, and a job over SSH runs on one",
            "Launch it on Kubernetes, or set num_nodes to 1.",
        )
    _check_text(task)
    runs = bool(job_command(task))
    ignored = {
        "queue is ignored: a machine has no queue": task.queue,
        "priority_class is ignored: a machine has no scheduler": task.priority_class,
        "network_tier is ignored: the job runs on one machine": task.fast_network,
        "The registry login is ignored: the task names no image": task.registry and not task.image,
        "workdir and file_mounts are ignored: the task has no command to use them": not runs
        and (task.workdir or task.file_mounts),
        "envs, secrets and labels are ignored: the task has no command and no image": not has_job(task)
        and (task.env or task.secrets or task.labels),
        f"The job gets whole cards: {math.ceil(task.gpus)} for {task.gpus:g}": task.gpus % 1,
        **{f"config.{section} is ignored here": True for section in task.config},
    }
    return [warning for warning, applies in ignored.items() if applies]


def has_job(task: Task) -> bool:
    return bool(task.image or job_command(task))


def needs_bundle(task: Task) -> bool:
    return task.uploads and bool(job_command(task))


def job_preview(task: Task, environment: dict[str, str]) -> dict[str, Any]:
    """For a plan's request: what will be started over SSH."""
    preview: dict[str, Any] = {
        "name": task.name,
        "image": task.image,
        "command": job_command(task),
        "env": {**environment, **task.secrets},
        "labels": dict(task.labels),
    }
    if task.image and (login := task.registry):
        preview["registry"] = {"server": login.server, "username": login.username, "password": login.password}
    return preview


def _check_text(task: Task) -> None:
    if task.image and not _IMAGE_NAME.fullmatch(task.image):
        raise Rejected(f"{task.image!r} is not the name of a container image")
    if task.registry and task.registry.server.startswith("-"):
        raise Rejected(f"{task.registry.server!r} is not the name of a registry")
    for name in (*task.env, *task.secrets):
        if not _VARIABLE_NAME.fullmatch(name):
            raise Rejected(f"{name!r} is not a variable's name", "Use letters, digits and underscores.")
    for name in task.secrets:
        if task.image and _STEERS_RUNTIME.fullmatch(name):
            raise Rejected(f"A secret named {name} would steer the container runtime", "Rename it.")
    if sum(map(len, (*task.labels, *task.labels.values()))) > MOST_LABEL_CHARACTERS:
        raise Rejected(f"The task's labels are longer than {MOST_LABEL_CHARACTERS} characters together")
    texts = (task.name, *task.command, *task.env.values(), *task.labels, *task.labels.values())
    if any("\0" in text for text in texts) or any("\0" in value.reveal() for value in task.secrets.values()):
        raise Rejected("The task holds a NUL character, which no program can be given", "Remove it.")
