"""What can be done with a job that is on a machine: read its log, enter it, end it."""

from collections.abc import Iterator

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError, Rejected, TimedOut
from gpufleet.model import Job
from gpufleet.sdk.protocols import LogOptions
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.ssh.failures import ScriptFailed, Unreachable
from gpufleet.sdk.ssh.nvidia_smi import number
from gpufleet.sdk.ssh.report import HostedJob
from gpufleet.sdk.ssh.scripts import script

GRACE_SECONDS = 10  # between SIGTERM and SIGKILL
FOLLOW_SECONDS = 30  # for one remote reader
RECONNECT_SECONDS = 2
RECONNECT_ATTEMPTS = 150
_MORE_TO_COME = 75  # exit codes of log.sh and end.sh
_NOT_YOURS = 77


def read_log(connection: Connection, job: Job, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
    """The log is a file, so a count of bytes resumes it exactly."""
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


def open_shell(connection: Connection, job: Job) -> int:
    """A shell in the job's container, or in its working folder."""
    hosted = _hosted(job, "it cannot be entered")
    if not hosted.runtime:
        return connection.interact(f"sh -c 'cd ~/gpufleet-jobs/{hosted.launch_id}; exec \"${{SHELL:-sh}}\"'")
    runtime = f"sudo -n {hosted.runtime}" if hosted.sudo else hosted.runtime
    best_shell = "cd ~/sky_workdir 2>/dev/null; command -v bash >/dev/null && exec bash; exec sh"
    enter = f'exec {runtime} exec -i $terminal gpufleet-{hosted.launch_id} sh -c "{best_shell}"'
    return connection.interact(f"sh -c 'terminal=; test -t 0 && terminal=-t; {enter}'")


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


def _hosted(job: Job, consequence: str) -> HostedJob:
    hosted: HostedJob | None = job.handle.hosted
    if hosted is None:
        raise Rejected(
            f"gpufleet did not launch {job.name}, so {consequence}", f"Ask {job.owner or 'its owner'}."
        )
    return hosted
