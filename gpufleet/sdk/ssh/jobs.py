"""Starting a job on a host so that it outlives the connection, and its log, shell and teardown.

Under the host's lock, `start_job` probes, chooses cards and detaches a supervisor, whose folder claims them.
The supervisor pulls the image and waits for the files after the lock is released.
"""

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, ProviderError, Rejected, TimedOut, Uncertain
from gpufleet.model import Job, Node, Target
from gpufleet.sdk import archive
from gpufleet.sdk.protocols import LogOptions, Progress
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.script import BEST_SHELL, IN_WORKDIR, WITH_JOB_VARIABLES
from gpufleet.sdk.ssh.connection import Connection, for_any_shell
from gpufleet.sdk.ssh.failures import ScriptFailed, Unreachable
from gpufleet.sdk.ssh.host import HostedJob, HostInfo
from gpufleet.sdk.ssh.job_spec import (
    FOLDERS_IN_CONTAINER,
    Cards,
    JobSpec,
    Queued,
    check_folder_volumes,
    check_task,
    check_text,
    has_job,
    needs_bundle,
    start_script,
)
from gpufleet.sdk.ssh.nvidia_smi import number
from gpufleet.sdk.ssh.probe import parse_probe, probe_script
from gpufleet.sdk.ssh.session import script, split_sections
from gpufleet.text import plain

__all__ = [
    "JobSpec",
    "Queued",
    "attach",
    "check_folder_volumes",
    "check_task",
    "check_text",
    "end_job",
    "exchange_lease",
    "has_job",
    "open_shell",
    "read_log",
    "retry",
    "send_files",
    "start_job",
    "teardown_notes",
    "upload",
    "upload_and_wait",
]

GRACE_SECONDS = 10  # between SIGTERM and SIGKILL
FOLLOW_SECONDS = 30  # for one remote reader
RECONNECT_SECONDS = 2
RECONNECT_ATTEMPTS = 150
_MORE_TO_COME = 75  # exit codes of log.sh and end.sh
_NOT_YOURS = 77
LOCK_SECONDS = 60
_ATTEMPTS = 3
_STEP_SECONDS = 30
_UPLOAD_CHUNK_BYTES = 2**18
_SUDO_DOCKER = "sudo -n -E docker"  # as every release knows it in a job's state; it is run without -E

T = TypeVar("T")


def start_job(
    connection: Connection,
    spec: JobSpec,
    choose_cards: Callable[[HostInfo], Cards | Queued],
    deadline: Deadline,
) -> None:
    """Start the job on the chosen cards, or on the whole machine if `choose_cards` returns None.

    If it returns `Queued`, the job waits on the host for its turn.

    Safe to repeat. After any error but `Uncertain`, nothing has started.
    """
    runtimes = " ".join(spec.runtimes) if spec.task.image else ""
    reserve = script("reserve", runtimes=runtimes, lock_seconds=LOCK_SECONDS)
    with connection.session(reserve + probe_script() + script("await_start"), deadline) as session:
        sections = split_sections(session.read_until("ready"), session.mark)
        info = parse_probe(sections)
        if any(job.launch_id == spec.launch_id for job in info.jobs):
            return
        runtime = sections.get("runtime", "").strip().replace("sudo", _SUDO_DOCKER)
        start = start_script(spec, runtime, choose_cards(info), info)
        try:
            session.send_script(start)
            session.finish()
        except ScriptFailed:
            raise
        except FleetError as error:
            raise Uncertain(f"The job may have started on {connection.host}: {error}") from error


def upload_and_wait(
    connection: Connection, spec: JobSpec, bundle: Path | None, progress: Progress, deadline: Deadline
) -> None:
    """Upload the job's files, and wait until it has started or only lacks its turn. Raises if it cannot."""
    if bundle and needs_bundle(spec.task):
        receive = script("upload", id=spec.launch_id)
        retry(lambda: upload(connection, receive, bundle, progress, deadline), deadline)
    waiting = script("await_job", id=spec.launch_id, seconds=2)

    def read_phase() -> str:
        with deadline.within(_STEP_SECONDS) as step:
            return connection.run(waiting, step).strip()

    while (phase := retry(read_phase, deadline)) != "started":
        progress(plain(f"{spec.task.name} is {phase or 'starting'}"))


def retry(attempt: Callable[[], T], deadline: Deadline) -> T:
    """Repeat a step that is safe to repeat, if the connection breaks."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(Unreachable, TimedOut, Uncertain):
            return attempt()
        deadline.sleep(1, "the job to start")
    return attempt()


def upload(
    connection: Connection, receive: str, bundle: Path, progress: Progress, deadline: Deadline
) -> None:
    """`receive` is a script that takes `size`, prints the section `ready`, and reads descriptor 3."""
    try:
        size = bundle.stat().st_size
        with bundle.open("rb") as file, connection.session(f"size={size}\n{receive}", deadline) as session:
            session.read_until("ready")
            while chunk := file.read(_UPLOAD_CHUNK_BYTES):
                session.send(chunk)
                progress("Uploading files", file.tell() / size)
            session.finish()
    except OSError as error:
        raise ProviderError(f"Cannot read the task's files from {bundle}: {error.strerror}") from error


def read_log(connection: Connection, job: Job, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
    """As `TailsLogs.logs`. After a broken connection it resumes at the same byte."""
    launch_id = _hosted(job, "it keeps no log that gpufleet can read").launch_id
    if options.previous:
        raise Rejected(f"{job.name} has no previous run: a job on a machine is never restarted")
    offset: int | None = None
    failures = 0
    while True:
        reader = script(
            "log",
            id=launch_id,
            offset="" if offset is None else offset,
            lines="" if options.tail is None else max(0, options.tail),
            seconds=FOLLOW_SECONDS if options.follow else 0,
        )
        try:
            with connection.session(reader, deadline) as session:
                start = number(session.read_until("log"))
                if start is None:
                    return  # It was torn down.
                offset, failures = int(start), 0
                for chunk in session.stream():
                    offset += len(chunk)
                    yield chunk
            return
        except ScriptFailed as error:
            if error.status != _MORE_TO_COME:
                raise
        except (Unreachable, TimedOut):
            failures += 1
            if offset is None or not options.follow or failures > RECONNECT_ATTEMPTS:
                raise
            deadline.sleep(RECONNECT_SECONDS, connection.host)


def open_shell(connection: Connection, target: Target) -> int:
    """A login shell on a node, or a shell in a job's container or working folder."""
    if isinstance(target, Node):
        return connection.interact()
    shell = BEST_SHELL if _hosted(target, "no shell can be opened in it").runtime else 'exec "${SHELL:-sh}"'
    return connection.interact(for_any_shell(_inside(target, shell)))


def attach(connection: Connection, target: Target, text: str, streams: Streams, deadline: Deadline) -> int:
    """As `Attaches.attach`."""
    return connection.attach(text if isinstance(target, Node) else _inside(target, text), streams, deadline)


def send_files(connection: Connection, job: Job, path: str, streams: Streams, deadline: Deadline) -> int:
    """As `KeepsFiles.send_files`."""
    hosted = _own(job)
    if not (hosted.runtime and job.finished):
        return attach(connection, job, archive.send_script(path), streams, deadline)
    runtime, name = _container_of(hosted)
    text = script(
        "container_files",
        runtime=runtime,
        name=name,
        path=path,
        folders=FOLDERS_IN_CONTAINER,
        mark=archive.MARK,
    )
    return connection.attach(text, streams, deadline)


def _container_of(hosted: HostedJob) -> tuple[str, str]:
    """The runtime's command, and the container's name."""
    return f"{'sudo -n ' * hosted.sudo}{hosted.runtime}", f"gpufleet-{hosted.launch_id}"


def _own(job: Job) -> HostedJob:
    hosted = _hosted(job, "nothing can be run in it")
    if not hosted.endable:
        raise Rejected(f"{job.name} belongs to the login {hosted.login}", "Ask them.")
    return hosted


def _inside(job: Job, text: str) -> str:
    hosted = _own(job)
    if not hosted.runtime:
        return f"{script('enter', id=hosted.launch_id)}{WITH_JOB_VARIABLES}{text}"
    runtime, container = _container_of(hosted)
    if job.finished:
        raise Rejected(f"The container of {job.name} has ended", "`gpufleet cp` still gets its files.")
    command = f"exec {runtime} exec -i $terminal {container} sh -c {shlex.quote(IN_WORKDIR + text)}"
    return f"terminal=; test -t 0 && terminal=-t; {command}"


def teardown_notes(job: Job) -> list[str]:
    hosted = _hosted(job, "it is never ended from here")
    if hosted.runtime:
        return ["Its container is removed, with its log and every file written in it."]
    return [f"Its log is deleted. Its files stay in ~/gpufleet-jobs/{hosted.launch_id}."]


def end_job(connection: Connection, job: Job, deadline: Deadline) -> list[str]:
    """Safe to repeat. Returns notes for the user."""
    launch_id = _hosted(job, "it is never ended from here").launch_id
    try:
        kept = connection.run(script("end", id=launch_id, grace_seconds=GRACE_SECONDS), deadline).strip()
    except ScriptFailed as error:
        raise (Rejected if error.status == _NOT_YOURS else ProviderError)(error.cause) from error
    return [f"Its files stay in {kept} on {connection.host}."] if kept else []


def exchange_lease(connection: Connection, job: Job, note: str, deadline: Deadline) -> str | None:
    """The note in the job's folder, after writing this one unless it is empty."""
    launch_id = _hosted(job, "it takes no lease").launch_id
    try:
        return connection.run(script("lease", id=launch_id, note=note), deadline).strip() or None
    except ScriptFailed as error:
        raise (Rejected if error.status == _NOT_YOURS else ProviderError)(error.cause) from error


def _hosted(job: Job, consequence: str) -> HostedJob:
    hosted: HostedJob | None = job.handle.hosted
    if hosted is None:
        raise Rejected(
            f"gpufleet did not launch {job.name}, so {consequence}", f"Ask {job.owner or 'its owner'}."
        )
    return hosted
