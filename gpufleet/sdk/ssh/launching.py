"""Starting a job so that it outlives the connection.

Under the host's lock, `start_job` probes, picks cards and detaches a supervisor, whose folder claims them.
The supervisor pulls the image and waits for the files, so neither keeps the lock from anyone else.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, ProviderError, TimedOut, Uncertain
from gpufleet.sdk.protocols import Progress
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.ssh.failures import ScriptFailed, Unreachable
from gpufleet.sdk.ssh.order import Cards, Order, start_script
from gpufleet.sdk.ssh.planning import needs_bundle
from gpufleet.sdk.ssh.probe import probe_script, read_report, split_sections
from gpufleet.sdk.ssh.report import Report
from gpufleet.sdk.ssh.scripts import script
from gpufleet.text import plain

LOCK_SECONDS = 60
_ATTEMPTS = 3
_STEP_SECONDS = 30
_UPLOAD_CHUNK_BYTES = 2**18
_SUDO_DOCKER = "sudo -n -E docker"

T = TypeVar("T")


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
        start = start_script(order, runtime, pick(report))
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
