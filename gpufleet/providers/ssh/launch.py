"""Planning a launch, and finding the host that takes it."""

import math
from collections.abc import Callable, Mapping, Sequence

from gpufleet.providers.ssh import SshSettings
from gpufleet.providers.ssh.picking import free_cards, pick_cards
from gpufleet.providers.ssh.polling import HostPoller
from gpufleet.providers.ssh.rows import first_few
from gpufleet.sdk import (
    FINISHED,
    Deadline,
    NoCapacity,
    Offer,
    Plan,
    ProviderError,
    Rejected,
    Task,
    Uncertain,
    job_environment,
)
from gpufleet.sdk.ssh.connection import Connection, ScriptFailed
from gpufleet.sdk.ssh.jobs import JobSpec, check_task, has_job, start_job
from gpufleet.sdk.ssh.probe import Card, HostInfo
from gpufleet.sdk.text import counted

_SURVEY_SECONDS = 30


class _NameTaken(Rejected):
    """No other host would do either."""


def plan(provider: str, settings: SshSettings, task: Task, offer: Offer, launch_id: str) -> Plan:
    warnings = (*check_task(task), *_ignored(task))
    if not has_job(task):
        raise Rejected("The task has nothing to run", "Give it a command, `run` or an image.")
    environment = job_environment(task, launch_id=launch_id, provider=provider, region=None)
    runtimes = (settings.runtime,) if settings.runtime else ("docker", "podman")
    spec = JobSpec(
        task=task,
        launch_id=launch_id,
        environment=environment,
        runtimes=runtimes,
        share_log=settings.share_logs,
    )
    request = {**spec.preview(), "gpus": math.ceil(task.gpus), "gpu_model": offer.gpu_model}
    return Plan(task=task, offer=offer, launch_id=launch_id, request=request, warnings=warnings, handle=spec)


def place(
    plan: Plan,
    names: Sequence[str],
    poller: HostPoller,
    connect: Callable[[str], Connection],
    deadline: Deadline,
) -> str:
    """Start the job, and return its host. Hosts are tried by their last reports, the rest by fresh ones."""

    def pick(report: HostInfo) -> Sequence[Card]:
        if _runs_a_namesake(report, plan):
            raise _NameTaken(
                f"A job named {plan.task.name} is already running on {plan.offer.provider}",
                f"Choose another name with --name, or end it with `gpufleet down {plan.task.name}`.",
            )
        return pick_cards(report, plan.task, plan.offer.gpu_model)

    def survey(hosts: Sequence[str]) -> None:
        with deadline.within(_SURVEY_SECONDS) as step:
            poller.survey(hosts, step)

    # A namesake may have ended since its host was last heard from.
    survey([name for name in names if _runs_a_namesake(poller.state(name).report, plan)])
    refusals: dict[str, ProviderError] = {}
    for afresh in (False, True):
        if afresh:
            survey(names)
        fitting, lacking = _sort_out({name: poller.state(name).report for name in names}, pick)
        refusals |= lacking
        for name in fitting:
            try:
                start_job(connect(name), plan.handle, pick, deadline)
                return name
            except (Uncertain, _NameTaken):
                raise
            except ProviderError as error:
                refusals[name] = error
            finally:
                poller.ask([name])
        names = list(lacking)
    raise _refusal(plan, refusals)


def _ignored(task: Task) -> list[str]:
    chooser = "NVIDIA_VISIBLE_DEVICES" if task.image else "CUDA_VISIBLE_DEVICES"
    ignored = {
        "disk_size is ignored: the job uses the host's disk": task.disk_gib,
        "use_spot is ignored on your own machines": task.spot,
        "instance_type is ignored on your own machines": task.instance_type,
        "region is ignored: SSH hosts have none": task.region,
        "ports are the host's own: nothing opens or forwards them": task.ports,
        f"{chooser} is replaced by the cards that the job gets": chooser in task.env,
    }
    return [warning for warning, applies in ignored.items() if applies]


def _runs_a_namesake(report: HostInfo | None, plan: Plan) -> bool:
    """Only the user's own jobs count: those of other logins are not theirs to end."""
    return report is not None and any(
        job.record.name == plan.task.name and job.launch_id != plan.launch_id
        for job in report.jobs
        if job.endable and job.status not in FINISHED
    )


def _sort_out(
    reports: Mapping[str, HostInfo | None], pick: Callable[[HostInfo], object]
) -> tuple[list[str], dict[str, ProviderError]]:
    """The hosts that fit, fullest first so that empty ones stay whole, and what the others lack."""
    spare: dict[str, int] = {}
    lacking: dict[str, ProviderError] = {}
    for name, report in reports.items():
        try:
            if report is None:
                raise NoCapacity("does not answer")
            pick(report)
            spare[name] = len(free_cards(report))
        except NoCapacity as error:
            lacking[name] = error
    return sorted(spare, key=spare.__getitem__), lacking


def _refusal(plan: Plan, refusals: Mapping[str, ProviderError]) -> ProviderError:
    # Waiting would not help a host that has room but cannot run the task.
    if broken := [str(error) for error in refusals.values() if isinstance(error, ScriptFailed)]:
        return Rejected(first_few(broken))
    reasons = [
        f"{name} {error}" if isinstance(error, NoCapacity) else str(error) for name, error in refusals.items()
    ]
    wanted = counted(math.ceil(plan.task.gpus), "free GPU") if plan.task.gpus else "room"
    return NoCapacity(f"No host of {plan.offer.provider} has {wanted}: {first_few(reasons)}")
