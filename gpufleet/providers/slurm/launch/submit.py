"""The one call to sbatch, and then the job's files."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from gpufleet.providers.slurm import commands
from gpufleet.providers.slurm.control import Control
from gpufleet.providers.slurm.launch.plan import Submission
from gpufleet.providers.slurm.launch.script import job_file, registry_file, variables_file
from gpufleet.sdk import (
    Deadline,
    FleetError,
    Launched,
    NoCapacity,
    Plan,
    Progress,
    ProviderError,
    Rejected,
    Uncertain,
)
from gpufleet.sdk.ssh.connection import Connection
from gpufleet.sdk.ssh.jobs import retry, upload

SBATCH_SECONDS = 60  # It retries by itself while the queue is full.
START_SECONDS = 5  # for a job that fits; the scheduler lets batch jobs gather for three
STEP_SECONDS = 30
CLEAN_UP_SECONDS = 15

_FIXES = {
    "account": "Set the provider's `account`.",
    "qos": "Set the provider's `qos`, or ask for less.",
    "time limit": "Give it another --lease.",
    "partition": "Choose one with --queue.",
}


def submit(connection: Connection, plan: Plan, deadline: Deadline) -> Launched:
    order: Submission = plan.handle
    options = [
        *order.options,
        *[f"--exclude={','.join(sorted(plan.excluded_nodes))}"] * bool(plan.excluded_nodes),
    ]
    text = f"set -- {shlex.join(options)}\n" + commands.script(
        "submit",
        folder=order.folder,
        cluster=order.cluster,
        job=job_file(plan, order.folder, order.container, order.cpus),
        variables=variables_file(plan),
        registry=registry_file(plan.task, order.container),
        runtime=order.container.runtime if order.container else "",
        seconds=SBATCH_SECONDS,
    )
    may_be_sent = False
    try:
        with connection.session(text, deadline) as session:
            session.read_until("ready")
            may_be_sent = True  # The script calls sbatch only once it has been told to go on.
            session.send(b"go\n")
            reply = commands.Reply(session.finish(), session.mark)
    except FleetError as error:
        if may_be_sent:
            raise Uncertain(f"sbatch may have been called: {error}") from error
        raise Rejected(error.cause, error.fix) from error
    printed = re.findall(
        r"^([0-9]+)(?:;\S+)?$", reply.text("sbatch"), re.M
    )  # A site's plugins may print more.
    if found := printed[-1:] or re.findall(r"^([0-9]+)\|", reply.text("queued"), re.M):
        return Launched(kind="job", key=found[0], name=plan.task.name)
    failure = reply.failure("sbatch") or Uncertain("sbatch printed no job id")
    if not isinstance(failure, Rejected):
        raise failure
    with suppress(FleetError):
        connection.run(f"cd / && rm -rf {shlex.quote(order.folder)}", deadline)
    if "MaxSubmit" in failure.cause or "GrpSubmit" in failure.cause:
        raise NoCapacity(failure.cause, "Wait until some of your jobs have ended.")
    raise Rejected(
        failure.cause, next((it for word, it in _FIXES.items() if word in failure.cause.lower()), "")
    )


def hand_over(
    connection: Connection,
    control: Control,
    plan: Plan,
    key: str,
    bundle: Path | None,
    progress: Progress,
    deadline: Deadline,
) -> None:
    folder: str = plan.handle.folder

    def release() -> None:
        with deadline.within(STEP_SECONDS) as step:
            if failure := commands.ask(connection, step, "scontrol", "release", key).failure("answer"):
                raise failure

    try:
        if plan.task.uploads:
            if bundle:
                receive = commands.script("upload", folder=folder)
                retry(lambda: upload(connection, receive, bundle, progress, deadline), deadline)
            retry(release, deadline)
    except FleetError as error:
        try:
            control.cancel_key(key, folder, Deadline(CLEAN_UP_SECONDS))
        except FleetError:
            raise ProviderError(
                f"{error.cause}. It stays held", f"End it with `gpufleet down {key}`."
            ) from error
        raise ProviderError(f"{error.cause}. It was cancelled", error.fix) from error
    if plan.offer.available:  # Otherwise it would show as waiting until the next listing.
        log = shlex.quote(f"{folder}/log")
        with suppress(FleetError), deadline.within(STEP_SECONDS) as step:
            connection.run(f"for _ in $(seq {START_SECONDS * 5}); do [ -e {log} ] || sleep 0.2; done", step)
