"""A task as a job on one host: which fields apply, and the script that starts it."""

import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import msgspec

from gpufleet.errors import Rejected
from gpufleet.model import Task
from gpufleet.sdk.identity import login_name
from gpufleet.sdk.script import MASTER_PORT, job_command
from gpufleet.sdk.ssh.host import BUSY_MIB, Card, HostInfo, JobRecord
from gpufleet.sdk.ssh.pinning import Pinning, pinning
from gpufleet.sdk.ssh.session import as_block, script
from gpufleet.text import plain

UPLOAD_SILENCE_SECONDS = 300  # A job releases its cards when its upload has stalled for this long.
_BUNDLE_IN_CONTAINER = "/gpufleet-bundle.tar.gz"  # where supervise.sh puts it
FOLDERS_IN_CONTAINER = "/tmp/.gpufleet-folders"
MAX_LABEL_CHARACTERS = 16_000  # Every probe reads them back.
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@\[\]-]*", re.ASCII)
# Secrets reach a container through the environment of the runtime's command, which reads these itself.
_RUNTIME_VARIABLE = re.compile(
    r"PATH|HOME|LD_\w+|XDG_\w+|DOCKER_(HOST|CONFIG|CONTEXT)|CONTAINER_HOST|CONTAINERS_\w+"
)

Cards = Sequence[Card] | None  # None is the whole machine


@dataclass(frozen=True)
class Queued:
    """The job waits until it is first in line, and so many of these cards are free."""

    cards: Sequence[Card]
    count: int


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """One job to start on one host. For a task on several hosts, each gets its own `environment`."""

    task: Task
    launch_id: str
    environment: Mapping[str, str]  # from `job_environment`
    runtimes: Sequence[str]  # to try in order: docker, podman, and sudo for docker through sudo
    share_log: bool = False  # with every login on the machine
    mounts: Mapping[str, str] = field(default_factory=dict)  # a path in the job, to a folder of the host

    def preview(self) -> dict[str, Any]:
        """What will be started, for a plan's request."""
        task = self.task
        shown: dict[str, Any] = {
            "name": task.name,
            "image": task.image,
            "command": job_command(task),
            "env": {**self.environment, **task.secrets},
            "labels": dict(task.labels),
        }
        if self.mounts:
            shown["mounts"] = dict(self.mounts)
        if task.image and task.registry:
            shown["registry"] = msgspec.structs.asdict(task.registry)
        return shown


def check_task(task: Task, *, multi_node: bool = False) -> list[str]:
    """Raise `Rejected` for what cannot be run over SSH, and return a warning for each ignored field."""
    if task.nodes != 1 and not multi_node:
        raise Rejected(
            f"The task needs {task.nodes} nodes, and a job over SSH runs on one",
            "Launch it on Kubernetes, or set num_nodes to 1.",
        )
    check_text(task)
    network = "the job runs on one machine" if task.nodes == 1 else "the network comes with the machines"
    runs = bool(job_command(task))
    ignored = {
        "queue is ignored: a machine has no named queues": task.queue,
        "priority_class is ignored: a machine has no scheduler": task.priority_class,
        f"network_tier is ignored: {network}": task.fast_network,
        "The registry login is ignored: the task names no image": task.registry and not task.image,
        "workdir and file_mounts are ignored: the task has no command to use them": not runs
        and task.has_files,
        "volumes stay where the machine mounts them: the task has no command and no image": not has_job(task)
        and task.volumes,
        "envs, secrets and labels are ignored: the task has no command and no image": not has_job(task)
        and (task.env or task.secrets or task.labels),
        f"The job gets whole cards: {math.ceil(task.gpus)} for {task.gpus:g}": task.gpus % 1,
        **{f"config.{section} is ignored here": True for section in task.config},
    }
    return [warning for warning, applies in ignored.items() if applies]


def check_folder_volumes(task: Task) -> None:
    """Where a volume is a folder that the machine already has."""
    for path, name in task.volumes.items():
        if not name.startswith("/"):
            raise Rejected(
                f"it has no volume named {name}: here a volume is a host's folder, such as /scratch"
            )
        if not task.image and PurePosixPath(name) != PurePosixPath(path):
            raise Rejected(
                f"only a container can see {name} at {path}", "Name an image, or use the same path."
            )


def has_job(task: Task) -> bool:
    return bool(task.image or job_command(task))


def needs_bundle(task: Task) -> bool:
    return task.uploads and bool(job_command(task))


def check_text(task: Task) -> None:
    if task.image and not _IMAGE_NAME.fullmatch(task.image):
        raise Rejected(f"{task.image!r} is not the name of a container image")
    if task.registry and task.registry.server.startswith("-"):
        raise Rejected(f"{task.registry.server!r} is not the name of a registry")
    for name in (*task.env, *task.secrets):
        if not _VARIABLE_NAME.fullmatch(name):
            raise Rejected(f"{name!r} is not a variable's name", "Use letters, digits and underscores.")
    for name in task.secrets:
        if task.image and _RUNTIME_VARIABLE.fullmatch(name):
            raise Rejected(f"A secret named {name} would change how the container runtime runs", "Rename it.")
    if sum(map(len, (*task.labels, *task.labels.values()))) > MAX_LABEL_CHARACTERS:
        raise Rejected(f"The task's labels are longer than {MAX_LABEL_CHARACTERS} characters together")
    texts = (task.name, *task.command, *task.env.values(), *task.labels, *task.labels.values())
    if any("\0" in text for text in texts) or any("\0" in value.reveal() for value in task.secrets.values()):
        raise Rejected("The task holds a NUL character, which no program can be given", "Remove it.")


def start_script(spec: JobSpec, runtime: str, choice: Cards | Queued, info: HostInfo) -> str:
    """`runtime` is empty for a task with no image."""
    task = spec.task
    cards, queued = (choice.cards, choice) if isinstance(choice, Queued) else (choice, None)
    keys = None if cards is None else tuple(card.key for card in cards if card.key)
    record = JobRecord(
        name=plain(task.name),
        owner=login_name(),
        image=task.image,
        labels=dict(task.labels),
        cards=() if queued else keys,
    )
    # A lone surrogate would make it unreadable.
    stored = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace").decode()
    pins = pinning(runtime, cards, info)
    template, arguments = _arguments(spec, runtime, record, cards, pins)
    choosing = script(
        "cards",
        id=spec.launch_id,
        table=pins.table,
        template=" ".join(template),
        cards=" ".join(record.cards or ()),
        busy_mib=BUSY_MIB,
        first_port=MASTER_PORT,
        count=queued.count if queued else "",
        ahead=" ".join(job.launch_id for job in info.waiting_for(queued.cards)) if queued else "",
        memory_kib=round((task.memory_gib or 0) * 2**20),
        record_head=stored.removesuffix("[]}"),  # The cards are its last field.
    )
    number = 1 + max((job.ticket.number for job in info.jobs if job.ticket), default=0)
    return script(
        "start",
        id=spec.launch_id,
        runtime=runtime,
        record=stored,
        log_umask="022" if spec.share_log else "077",
        ticket=f"ticket {number} {queued.count} {' '.join(keys or ())}\n" if queued else "",
        supervisor=as_block(f"set -- {shlex.join(arguments)}\n{choosing}{_supervisor_script(spec)}"),
    )


def _supervisor_script(spec: JobSpec) -> str:
    task, login = spec.task, spec.task.registry
    exports = (f"export {name}={shlex.quote(value.reveal())}\n" for name, value in task.secrets.items())
    mounts = "".join(f"mount_one {shlex.join(pair)}\n" for pair in spec.mounts.items())
    return f"mount_all() {{\n{mounts}:\n}}\n" + script(
        "supervise",
        image=task.image or "",
        pull_as=_with_registry(task.image or ""),
        uploads="yes" if needs_bundle(task) else "",
        upload_seconds=UPLOAD_SILENCE_SECONDS,
        registry=(login.server or "docker.io") if login else "",
        registry_user=login.username if login else "",
        registry_password=login.password.reveal() if login else "",
        secret_exports="".join(exports),
    )


def _arguments(
    spec: JobSpec, runtime: str, record: JobRecord, cards: Cards, pins: Pinning
) -> tuple[list[str], list[str]]:
    """Those that depend on which cards the job gets, and the rest."""
    pinned = dict(pins.variables)
    if cards and "MASTER_PORT" not in spec.task.env:
        ports = {"MASTER_PORT", "PET_MASTER_PORT"}.intersection(spec.environment).difference(spec.task.env)
        pinned |= dict.fromkeys(sorted(ports), "@port@")
    template = [f"{name}={value}" for name, value in pinned.items() if value is not None]
    assignments = [f"{name}={value}" for name, value in spec.environment.items() if name not in pinned]
    if not runtime:
        # Through sh, because env would take a command with "=" in it for one more variable.
        command = ["/bin/sh", "-c", 'exec "$@"', "gpufleet", *job_command(spec.task)]
        return [*pins.flags, *template], [*assignments, *command]
    label = f"--label=gpufleet.gpus={'all' if cards is None else '@indices@'}"
    flags = [*pins.flags, label, *(f"--env={it}" for it in template)]
    return flags, _container_arguments(spec, runtime, record, assignments)


def _container_arguments(
    spec: JobSpec, runtime: str, record: JobRecord, variables: Sequence[str]
) -> list[str]:
    task = spec.task
    own = (f"GPUFLEET_BUNDLE={_BUNDLE_IN_CONTAINER}", f"GPUFLEET_FOLDERS={FOLDERS_IN_CONTAINER}")
    labels = {
        **task.labels,
        "gpufleet.launch-id": spec.launch_id,
        "gpufleet.name": record.name,
        "gpufleet.owner": record.owner or "",
    }
    command = job_command(task)
    # podman reads an entrypoint that looks like JSON as JSON, so it always gets that.
    entrypoint = [json.dumps([word]) if runtime == "podman" else word for word in command[:1]]
    return [
        f"--name=gpufleet-{spec.launch_id}",
        "--network=host",
        "--ipc=host",
        "--security-opt=label=disable" if runtime == "podman" else "--init",
        *(f"--volume={folder}:{path}" for path, folder in spec.mounts.items()),
        *(f"--label={name}={value}" for name, value in labels.items()),
        *(f"--env={assignment}" for assignment in (*variables, *own, *task.secrets)),
        *(f"--entrypoint={word}" for word in entrypoint),
        str(task.image),
        *command[1:],
    ]


def _with_registry(image: str) -> str:
    """podman assumes no registry, and cannot ask for one here."""
    first, slash, _ = image.partition("/")
    return image if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{image}"
