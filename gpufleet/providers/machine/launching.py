"""Starting a job so that it outlives the connection.

Under the host's lock, `start_job` probes, picks cards and detaches a supervisor, whose folder claims them.
The supervisor pulls the image and waits for the files, so neither keeps the lock from anyone else.
"""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, ProviderError, TimedOut, Uncertain
from gpufleet.model import Task
from gpufleet.providers.identity import login_name
from gpufleet.providers.machine.connection import Connection
from gpufleet.providers.machine.failures import ScriptFailed, Unreachable
from gpufleet.providers.machine.planning import needs_bundle
from gpufleet.providers.machine.probe import probe_script, read_report, split_sections
from gpufleet.providers.machine.report import Card, JobRecord, Report
from gpufleet.providers.machine.scripts import script
from gpufleet.providers.machine.session import sealed
from gpufleet.providers.protocols import Progress
from gpufleet.providers.script import MASTER_PORT, job_command
from gpufleet.text import plain

LOCK_SECONDS = 60
UPLOAD_SILENCE_SECONDS = 300  # A job gives its cards back when its files have stopped coming for this long.
_ATTEMPTS = 3
_STEP_SECONDS = 30
_UPLOAD_CHUNK_BYTES = 2**18
_SUDO_DOCKER = "sudo -n -E docker"
_BUNDLE_IN_CONTAINER = "/gpufleet-bundle.tar.gz"  # where supervise.sh puts it

T = TypeVar("T")
Cards = Sequence[Card] | None  # None is the whole machine


@dataclass(frozen=True, kw_only=True)
class Order:
    task: Task
    launch_id: str
    environment: Mapping[str, str]
    runtimes: Sequence[str]  # to try in order: docker, podman, and sudo for docker through sudo
    share_log: bool = False  # with every login on the machine


def start_job(
    connection: Connection, order: Order, pick: Callable[[Report], Cards], deadline: Deadline
) -> None:
    """Start the job on the cards that `pick` returns. Only after `Uncertain` may something have started."""
    runtimes = " ".join(order.runtimes) if order.task.image else ""
    reserve = script("reserve", runtimes=runtimes, lock_seconds=LOCK_SECONDS)
    with connection.session(reserve + probe_script() + script("await_start"), deadline) as session:
        sections = split_sections(session.read_until("ready"), session.mark)
        report = read_report(sections)
        if any(job.launch_id == order.launch_id for job in report.jobs):
            return
        runtime = sections.get("runtime", "").strip().replace("sudo", _SUDO_DOCKER)
        start = _start_script(order, runtime, pick(report))
        try:
            session.send_script(start)
            session.finish()
        except ScriptFailed:
            raise
        except FleetError as error:
            raise Uncertain(f"The job may have started on {connection.host}: {error}") from error


def see_started(
    connection: Connection, order: Order, bundle: Path | None, progress: Progress, deadline: Deadline
) -> None:
    """Upload the job's files, and wait until it has started. Raises if it cannot."""
    if bundle and needs_bundle(order.task):
        persist(lambda: _upload(connection, order.launch_id, bundle, progress, deadline), deadline)
    waiting = script("await_job", id=order.launch_id, seconds=2)

    def look() -> str:
        with deadline.within(_STEP_SECONDS) as step:
            return connection.run(waiting, step).strip()

    while (phase := persist(look, deadline)) != "started":
        progress(plain(f"{order.task.name} is {phase or 'starting'}"))


def persist(attempt: Callable[[], T], deadline: Deadline) -> T:
    """Repeat a step that is safe to repeat, if the connection breaks."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(Unreachable, TimedOut, Uncertain):
            return attempt()
        deadline.sleep(1, "the job to start")
    return attempt()


def _upload(
    connection: Connection, launch_id: str, bundle: Path, progress: Progress, deadline: Deadline
) -> None:
    try:
        size = bundle.stat().st_size
        receive = script("upload", id=launch_id, size=size)
        with bundle.open("rb") as file, connection.session(receive, deadline) as session:
            session.read_until("ready")
            while chunk := file.read(_UPLOAD_CHUNK_BYTES):
                session.send(chunk)
                progress("Uploading files", file.tell() / size)
            session.finish()
    except OSError as error:
        raise ProviderError(f"Cannot read the task's files from {bundle}: {error.strerror}") from error


def _start_script(order: Order, runtime: str, cards: Cards) -> str:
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
