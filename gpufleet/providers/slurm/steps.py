"""Getting into a running job, by a step beside its own: shells, commands, files and ports."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socket import socket

from gpufleet.providers.slurm import commands
from gpufleet.providers.slurm.jobs import Seat
from gpufleet.providers.slurm.listing import Lister
from gpufleet.providers.slurm.records import NONE
from gpufleet.providers.slurm.site import Site
from gpufleet.sdk import Deadline, Job, ProviderError, Rejected, Replica, Target
from gpufleet.sdk.archive import send_script
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.script import BEST_SHELL
from gpufleet.sdk.ssh.connection import Connection, for_any_shell
from gpufleet.sdk.threads import spawn

STEP_SECONDS = 60  # for a step to be granted
_REFUSED = 69  # the exit code of relay.sh
_EXIT_NOTICE = re.compile(
    rb"srun: error: \S+: task 0: (?:Exited with exit code [0-9]+|Terminated|Killed)\r?\n"
)


def step_options(seat: Seat, site: Site) -> list[str]:
    """For one task on the seat's node, with the job's GPUs there."""
    record, holding = seat.record, seat.holding
    options = [f"--jobid={record.id}"]
    if record.het_id != NONE:
        options = [f"--jobid={record.het_id}", f"--het-group={record.het_offset}"]
    if site.version < (21, 8):  # Steps cannot share GPUs yet.
        options.append("--gres=none")
    elif holding.units and not holding.is_shared:
        # A step inherits the job's total. With unequal nodes, 22.05 and 24.11 each take only one form.
        options.append(f"--gpus{'-per-node' * (site.version >= (23, 11))}={len(holding.units)}")
    place = ["--nodes=1", "--ntasks=1", f"--nodelist={seat.node}"]
    return [*options, *place, "--overlap", "--mem=0", "--mpi=none", "--quiet", "--job-name=gpufleet"]


class Steps:
    def __init__(self, lister: Lister, connection: Connection) -> None:
        self._lister, self._connection = lister, connection

    def shell(self, target: Target, replica: Replica | None) -> int:
        text = self._script(target, replica, BEST_SHELL, tty=os.isatty(0))
        return self._connection.interact(for_any_shell(text))

    def attach(
        self, target: Target, replica: Replica | None, script: str, streams: Streams, deadline: Deadline
    ) -> int:
        text = self._script(target, replica, script, tty=streams.tty)
        if streams.tty:
            return self._connection.attach(text, streams, deadline)
        with _without_exit_notice(streams.stderr) as errors:
            return self._connection.attach(text, streams._replace(stderr=errors), deadline)

    def forward(
        self, target: Target, replica: Replica | None, port: int, client: socket, deadline: Deadline
    ) -> None:
        """A node may admit no ssh, and the port is on its loopback. So a step carries each connection."""
        text = self._script(
            target, replica, f"port={port}\n{commands.source('relay')}", tty=False, inside=False
        )
        with tempfile.TemporaryFile() as errors:
            code = self._connection.attach(
                text, Streams(client.fileno(), client.fileno(), errors.fileno()), deadline
            )
            errors.seek(0)
            said = _EXIT_NOTICE.sub(b"", errors.read(4096)).decode(errors="replace").strip()
        if code == _REFUSED:
            raise ProviderError(
                f"Nothing answers on port {port} of {target.name}", "Check that its server is up."
            )
        if code and said:
            raise ProviderError(f"Cannot reach port {port} of {target.name}: {said.splitlines()[-1]}")

    def send_files(self, job: Job, path: str, streams: Streams, deadline: Deadline) -> int:
        if job.status == "running":
            return self.attach(job, None, send_script(path), streams, deadline)
        record = job.handle[0]
        folder = shlex.quote(record.work_dir + "/work" * bool(job.launch_id))
        home = "[ ! -d ../home ] || HOME=$PWD/../home\n" * bool(job.launch_id)
        enter = f"cd {folder} 2>/dev/null || {{ echo its folder, {folder}, is not there >&2; exit 2; }}\n"
        return self._connection.attach(enter + home + send_script(path), streams, deadline)

    def _script(
        self, target: Target, replica: Replica | None, script: str, *, tty: bool, inside: bool = True
    ) -> str:
        if not isinstance(target, Job):
            raise Rejected(f"{target.name} is a node of a Slurm cluster", "Name a job of yours on it.")
        site = self._lister.site
        if target.owner != site.login:
            raise Rejected(f"{target.name} belongs to {target.owner}", "Slurm lets only them into it.")
        replica = replica or next((it for it in target.replicas if it.status == "running"), None)
        if replica is None or replica.status != "running":
            fix = "`gpufleet cp` still gets its files." if target.finished else ""
            raise Rejected(f"{target.name} is not running: it is {(replica or target).status}", fix)
        seat: Seat = replica.handle
        options = [
            *step_options(seat, site),
            f"--immediate={STEP_SECONDS}",
            f"--chdir={seat.record.work_dir}",
        ]
        launched = seat.record.work_dir if target.launch_id and inside else ""
        variables = {"folder": launched, "rank": seat.place, "text": script, "tty": "yes" * tty}
        return f"set -- {shlex.join(options)}\n{commands.script('step', **variables)}"


@contextmanager
def _without_exit_notice(stderr: int) -> Iterator[int]:
    """srun adds a line when a command fails, which would pass for the command's own last words."""
    reading, writing = os.pipe()

    def copy() -> None:
        with (
            os.fdopen(reading, "rb", buffering=0) as source,
            os.fdopen(stderr, "wb", closefd=False) as sink,
            suppress(OSError),
        ):
            while chunk := source.read(2**16):
                sink.write(_EXIT_NOTICE.sub(b"", chunk))
                sink.flush()

    copying = spawn(copy, "stderr")
    try:
        yield writing
    finally:
        os.close(writing)
        copying.join(2)
