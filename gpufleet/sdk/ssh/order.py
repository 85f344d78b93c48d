"""A job to start on a machine, and the script that starts it there as a container or a process."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from gpufleet.model import Task
from gpufleet.sdk.identity import login_name
from gpufleet.sdk.script import MASTER_PORT, job_command
from gpufleet.sdk.ssh.planning import needs_bundle
from gpufleet.sdk.ssh.report import Card, JobRecord
from gpufleet.sdk.ssh.scripts import script
from gpufleet.sdk.ssh.session import sealed
from gpufleet.text import plain

UPLOAD_SILENCE_SECONDS = 300  # A job gives its cards back when its files have stopped coming for this long.
_BUNDLE_IN_CONTAINER = "/gpufleet-bundle.tar.gz"  # where supervise.sh puts it

Cards = Sequence[Card] | None  # None is the whole machine


@dataclass(frozen=True, kw_only=True)
class Order:
    task: Task
    launch_id: str
    environment: Mapping[str, str]
    runtimes: Sequence[str]  # to try in order: docker, podman, and sudo for docker through sudo
    share_log: bool = False  # with every login on the machine


def start_script(order: Order, runtime: str, cards: Cards) -> str:
    task = order.task
    record = JobRecord(
        name=plain(task.name),
        owner=login_name(),
        image=task.image,
        labels=dict(task.labels),
        cards=None if cards is None else tuple(card.uuid for card in cards if card.uuid),
    )
    stored = json.dumps(msgspec.to_builtins(record), ensure_ascii=False)
    return script(
        "start",
        id=order.launch_id,
        runtime=runtime,
        record=stored.encode(errors="replace").decode(),  # A lone surrogate would make it unreadable.
        log_umask="022" if order.share_log else "077",
        supervisor=sealed(_supervisor_script(order, runtime, record, cards)),
    )


def _supervisor_script(order: Order, runtime: str, record: JobRecord, cards: Cards) -> str:
    task, login = order.task, order.task.registry
    if task.image:
        arguments = _container_arguments(order, runtime, record, cards)
    else:
        arguments = _process_arguments(order, cards)
    exports = "".join(
        f"export {name}={shlex.quote(value.reveal())}\n" for name, value in task.secrets.items()
    )
    return f'set -- {shlex.join(arguments)}\nwith_secrets() {{\n{exports}exec "$@"\n}}\n' + script(
        "supervise",
        id=order.launch_id,
        runtime=runtime,
        image=task.image or "",
        pull_as=_with_registry(task.image or ""),
        cards=" ".join(record.cards or ()),
        uploads="yes" if needs_bundle(task) else "",
        upload_seconds=UPLOAD_SILENCE_SECONDS,
        registry=(login.server or "docker.io") if login else "",
        registry_user=login.username if login else "",
        registry_password=login.password.reveal() if login else "",
    )


def _variables(order: Order, cards: Cards) -> dict[str, str]:
    variables = dict(order.environment)
    if cards and "MASTER_PORT" not in order.task.env:
        # Jobs share the host's ports, and no two share a first card.
        for name in {"MASTER_PORT", "PET_MASTER_PORT"}.intersection(variables).difference(order.task.env):
            variables[name] = str(MASTER_PORT + cards[0].index)
    return variables


def _process_arguments(order: Order, cards: Cards) -> list[str]:
    variables = _variables(order, cards)
    if cards is not None:
        # UUIDs, since CUDA may number the cards differently.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid or "" for card in cards)
    assignments = (f"{name}={value}" for name, value in variables.items())
    # Through sh, because env would take a command with "=" in it for one more variable.
    return ["env", *assignments, "/bin/sh", "-c", 'exec "$@"', "gpufleet", *job_command(order.task)]


def _container_arguments(order: Order, runtime: str, record: JobRecord, cards: Cards) -> list[str]:
    task = order.task
    variables = {**_variables(order, cards), "GPUFLEET_BUNDLE": _BUNDLE_IN_CONTAINER}
    if cards is not None:
        variables.pop("NVIDIA_VISIBLE_DEVICES", None)
        if not cards:  # CUDA images ask for every card.
            variables |= {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}
    labels = {
        **task.labels,
        "gpufleet.launch-id": order.launch_id,
        "gpufleet.name": record.name,
        "gpufleet.owner": record.owner or "",
        "gpufleet.gpus": "all" if cards is None else ",".join(str(card.index) for card in cards),
    }
    command = job_command(task)
    # podman reads an entrypoint that looks like JSON as JSON, so it always gets that.
    entrypoint = [json.dumps([word]) if runtime == "podman" else word for word in command[:1]]
    return [
        "create",
        f"--name=gpufleet-{order.launch_id}",
        "--network=host",
        "--ipc=host",
        *_runtime_flags(runtime, cards),
        *(f"--label={name}={value}" for name, value in labels.items()),
        *(f"--env={name}={value}" for name, value in variables.items()),
        *(f"--env={name}" for name in task.secrets),
        *(f"--entrypoint={word}" for word in entrypoint),
        str(task.image),
        *command[1:],
    ]


def _runtime_flags(runtime: str, cards: Cards) -> list[str]:
    devices = ["all"] if cards is None else [str(card.index) for card in cards]
    if runtime == "podman":
        return ["--security-opt=label=disable", *(f"--device=nvidia.com/gpu={device}" for device in devices)]
    # Without the inner quotes docker would split the list at its commas.
    gpus = "all" if cards is None else f'"device={",".join(devices)}"'
    return ["--init", *(["--gpus", gpus] if devices else [])]


def _with_registry(image: str) -> str:
    """podman assumes no registry, and cannot ask for one here."""
    first, slash, _ = image.partition("/")
    return image if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{image}"
