"""Renting a pod."""

import math
from collections.abc import Iterator
from typing import Any

from gpufleet.providers.runpod import RunPodSettings, registry
from gpufleet.providers.runpod.api import RUNPOD
from gpufleet.providers.runpod.catalog import TIERS
from gpufleet.providers.runpod.pods import (
    LAUNCH_VARIABLE,
    OWNER_VARIABLE,
    SECRETS_VARIABLE,
    SSH_USER_VARIABLE,
)
from gpufleet.providers.runpod.wrapper import BUNDLE_VARIABLE, STATE_VARIABLE, wrap
from gpufleet.sdk import (
    Deadline,
    Launched,
    NoCapacity,
    Offer,
    Plan,
    Rejected,
    Task,
    Uncertain,
    job_command,
    job_environment,
    login_name,
)
from gpufleet.sdk.cloud import launched, marked_name, preparing, size_warnings, sold_out
from gpufleet.sdk.http import Api, Refused, encode_json
from gpufleet.sdk.ssh import is_user_name

MAX_REQUEST_BYTES = 100 * 1024

_GB_PER_GIB = 2**30 / 10**9
# RunPod has no error code for being sold out.
_SOLD_OUT = (
    "no longer any instances available",
    "no instances currently available",
    "does not have the resources",
)


def plan_pod(task: Task, offer: Offer, launch_id: str, settings: RunPodSettings) -> Plan:
    _check(task, offer, settings)
    command = job_command(task)
    region = offer.region or task.region
    request: dict[str, Any] = {
        "name": marked_name(task.name, launch_id),
        "image": task.image or settings.default_image,
        "cloud": offer.tier.upper(),
        "gpu": _gpu(task, offer),
        **({"dataCenterIds": [region.upper()]} if region else {}),
        "disk": math.ceil(task.disk_gib * _GB_PER_GIB) if task.disk_gib else settings.disk_gb,
        "mounts": {"persistent": {"size": settings.volume_gb, "path": settings.volume_path}},
        "ports": [f"{port}/tcp" for port in dict.fromkeys(task.ports if command else (22, *task.ports))],
        "startSsh": True,
        "env": _environment(task, offer, launch_id, settings, wrapped=bool(command)),
        **(wrap(command, launch_id) if command else {}),
        **({"registry": registry.stored_name(launch_id)} if task.registry else {}),
    }
    if len(encode_json(request)) > MAX_REQUEST_BYTES:
        raise Rejected(
            f"RunPod takes at most {MAX_REQUEST_BYTES // 1024} KiB of commands and variables",
            "Move them into files in the workdir.",
        )
    return Plan(
        task=task, offer=offer, launch_id=launch_id, request=request, warnings=(*_warnings(task, offer),)
    )


def submit_pod(api: Api, plan: Plan, deadline: Deadline) -> Launched:
    login = plan.task.registry
    if login is None:
        return _create(api, plan, plan.request, deadline)
    try:
        with preparing():
            login_id = registry.add_login(api, login, plan.launch_id, deadline)
        return _create(api, plan, {**plan.request, "registry": login_id}, deadline)
    except Uncertain as error:  # A pod may need the login.
        note = registry.how_to_remove(registry.stored_name(plan.launch_id))
        raise Uncertain(error.cause, f"{error.fix} {note}".strip()) from None
    except (NoCapacity, Rejected) as error:
        fix = " ".join([error.fix, *registry.remove_login(api, plan.launch_id, deadline)]).strip()
        raise (NoCapacity if isinstance(error, NoCapacity) else Rejected)(error.cause, fix) from None


def _check(task: Task, offer: Offer, settings: RunPodSettings) -> None:
    if task.spot:
        raise Rejected("RunPod's API has no spot machines", "Remove use_spot.")
    if task.nodes > 1:
        raise Rejected("RunPod runs a job on one node", "Launch it on Kubernetes, or set num_nodes to 1.")
    if offer.tier not in TIERS:
        raise Rejected(f"RunPod has no tier called {offer.tier}", f"Choose {' or '.join(TIERS)}.")
    if not is_user_name(task.env.get(SSH_USER_VARIABLE, settings.ssh_user)):
        raise Rejected(f"{SSH_USER_VARIABLE} is not a user's name")


def _create(api: Api, plan: Plan, request: object, deadline: Deadline) -> Launched:
    try:
        return launched(RUNPOD.name, [api.create("/pods", deadline, request)["id"].text], plan.task)
    except Refused as error:
        if any(wording in error.message.lower() for wording in _SOLD_OUT):
            raise sold_out(RUNPOD.name, plan.offer) from None
        raise


def _gpu(task: Task, offer: Offer) -> dict[str, object]:
    needs = {
        "minVcpuCountPerGpu": task.cpus,
        "minRamPerGpu": task.memory_gib and task.memory_gib * _GB_PER_GIB,
    }
    per_gpu = {name: math.ceil(total / offer.gpus) for name, total in needs.items() if total}
    return {"id": offer.key, "count": offer.gpus, **per_gpu}


def _environment(
    task: Task, offer: Offer, launch_id: str, settings: RunPodSettings, *, wrapped: bool
) -> dict[str, object]:
    state = f"{settings.volume_path}/.gpufleet"
    return {
        **job_environment(task, launch_id=launch_id, provider=offer.provider, region=offer.region),
        **task.secrets,
        **({SECRETS_VARIABLE: " ".join(task.secrets)} if task.secrets else {}),
        LAUNCH_VARIABLE: launch_id,
        **({OWNER_VARIABLE: owner} if (owner := login_name()) else {}),
        **({STATE_VARIABLE: state} if wrapped else {}),
        **({BUNDLE_VARIABLE: f"{state}/bundle.tar.gz"} if wrapped and task.uploads else {}),
    }


def _warnings(task: Task, offer: Offer) -> Iterator[str]:
    yield from size_warnings(task, offer)
    unused = {
        "queue": task.queue,
        "priority_class": task.priority_class,
        "network_tier": task.fast_network,
        "labels": task.labels,
        **{f"config.{section}": True for section in task.config},
    }
    yield from (f"{field} is ignored: RunPod has no such thing" for field, value in unused.items() if value)
    if (task.workdir or task.file_mounts) and not job_command(task):
        yield "workdir and file_mounts are ignored: the task has no command to use them"
    if task.down and not job_command(task):
        yield "The image's own command never ends on RunPod, so the pod will not be torn down after it"
    if task.ports:
        yield "RunPod opens each port to the internet under another number, shown in the pod's details"
    if task.secrets:
        yield "Secrets become the pod's variables, which everyone in the RunPod account can read"
