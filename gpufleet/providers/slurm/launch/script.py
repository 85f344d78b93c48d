"""The files in a launched job's folder: its script, and its variables."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.providers.slurm import commands
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.sdk import Plan, Rejected, Task, job_command, job_environment
from gpufleet.sdk.catalog import spec
from gpufleet.sdk.runs import SERVE
from gpufleet.sdk.script import MASTER_VARIABLES, PEER_VARIABLES, RANK_VARIABLES, WITH_JOB_VARIABLES
from gpufleet.sdk.ssh.connection import assignments

# Known only on the node, as these variables of shell/job.sh.
_FROM_THE_NODE = {
    **dict.fromkeys(RANK_VARIABLES, "$_rank"),
    **dict.fromkeys(MASTER_VARIABLES, "$_master"),
    **dict.fromkeys(PEER_VARIABLES, "$_peers"),
}
_PORTS = ("MASTER_PORT", "PET_MASTER_PORT")


class Container(NamedTuple):
    runtime: str
    image: str  # as the runtime writes it


def container_of(task: Task, cluster: Cluster) -> Container | None:
    runtime = cluster.runtime
    if not task.image or runtime == "none":
        return None
    if runtime is None:
        fix = "Leave the image out, or set the provider's `runtime` if only the nodes have one."
        raise Rejected("it has neither pyxis nor apptainer to run the image in", fix)
    if not re.fullmatch(r"[\w/][\w.:/@+-]*", task.image, re.ASCII):
        raise Rejected(f"{task.image!r} is not the name of a container image, nor a whole path to one")
    if any(re.search("[,:]", path) for pair in task.volumes.items() for path in pair):
        raise Rejected("a container cannot mount a path that has a comma or a colon")
    first, slash, rest = task.image.partition("/")
    if not first:
        return Container(runtime, task.image)
    if runtime != "pyxis":
        return Container(runtime, f"docker://{task.image}")
    has_registry = slash and ("." in first or ":" in first or first == "localhost")
    return Container(
        runtime, rest if first == "docker.io" else f"{first}#{rest}" if has_registry else task.image
    )


def environment_of(provider: str, task: Task, launch_id: str) -> dict[str, str]:
    """Those that are known beforehand."""
    later = {*_FROM_THE_NODE, *(() if "MASTER_PORT" in task.env else _PORTS)} - task.env.keys()
    environment = job_environment(task, launch_id=launch_id, provider=provider, region=None)
    return {name: value for name, value in environment.items() if name not in later}


def variables_file(plan: Plan) -> str:
    task = plan.task
    of_node = "".join(
        f'export {name}="{it}"\n' for name, it in (_FROM_THE_NODE | dict.fromkeys(_PORTS, "$_port")).items()
    )
    secrets = {name: secret.reveal() for name, secret in task.secrets.items()}
    return of_node + _exports(environment_of(plan.offer.provider, task, plan.launch_id) | secrets)


def registry_file(task: Task, container: Container | None) -> str:
    if not (task.registry and container and container.runtime != "pyxis"):
        return ""
    login = {"USERNAME": task.registry.username, "PASSWORD": task.registry.password.reveal()}
    return _exports({f"{container.runtime.upper()}_DOCKER_{name}": value for name, value in login.items()})


def job_file(plan: Plan, folder: str, container: Container | None, cpus: int | None) -> str:
    task, card = plan.task, spec(plan.offer.gpu_model)
    settings = assignments(
        folder=folder,
        name=" ".join(task.name.split()),
        nodes=task.nodes,
        gpus=math.ceil(task.gpus),
        cpus=cpus or "",
        runtime=container.runtime if container else "",
        image=container.image if container else "",
        driver=("--rocm" if card and card.vendor == "AMD" else "--nv") if task.gpus else "",
        mounts=",".join(f"{source}:{path}" for path, source in {folder: folder, **task.volumes}.items()),
    )
    functions = (
        f'task() {{ exec "$@" {shlex.join(job_command(task))}; }}\n'
        f"serve() {{\n{SERVE}}}\nwith_job_variables() {{{WITH_JOB_VARIABLES}}}\n"
    )
    return f"#!/bin/sh\n{settings}{functions}{commands.source('job')}"


def _exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
