"""Planning a launch, and choosing its host and cards."""

import math
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from gpufleet.providers.ssh import HostSettings
from gpufleet.providers.ssh.hosts import LOCALHOST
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
from gpufleet.sdk.catalog import matches, spec
from gpufleet.sdk.ssh.connection import Connection, ScriptFailed
from gpufleet.sdk.ssh.jobs import JobSpec, Queued, check_folder_volumes, check_task, has_job, start_job
from gpufleet.sdk.ssh.probe import Card, HostInfo
from gpufleet.sdk.text import counted

_REFRESH_SECONDS = 30
_USABLE_MEMORY_SHARE = 0.9  # A card sold as 48 GB reports 45 GiB.


class _NameTaken(Rejected):
    """Applies to the whole provider, so no other host is tried."""


def plan(provider: str, settings: HostSettings, task: Task, offer: Offer, launch_id: str) -> Plan:
    warnings = (*check_task(task), *_ignored(task))
    if getattr(settings, "hosts", None) == (LOCALHOST,) and shutil.which("sbatch"):
        warnings += (
            "It runs on this machine itself, and not through Slurm. On a login node, use --provider slurm.",
        )
    if not has_job(task):
        raise Rejected("The task has nothing to run", "Give it a command, `run` or an image.")
    check_folder_volumes(task)
    environment = job_environment(task, launch_id=launch_id, provider=provider, region=None)
    runtimes = (settings.runtime,) if settings.runtime else ("docker", "podman")
    job = JobSpec(
        task=task,
        launch_id=launch_id,
        environment=environment,
        runtimes=runtimes,
        share_log=settings.share_logs,
        mounts=task.volumes,
    )
    request = {**job.preview(), "gpus": math.ceil(task.gpus), "gpu_model": offer.gpu_model}
    return Plan(task=task, offer=offer, launch_id=launch_id, request=request, warnings=warnings, handle=job)


def start_on_a_host(
    plan: Plan,
    names: Sequence[str],
    poller: HostPoller,
    connect: Callable[[str], Connection],
    deadline: Deadline,
    *,
    may_queue: bool,
) -> str:
    """Start the job, and return its host. Hosts that fit at their last probe are tried first."""

    def choose(info: HostInfo, *, or_queue: bool = False) -> Sequence[Card] | Queued:
        if _name_in_use(info, plan):
            raise _NameTaken(
                f"A job named {plan.task.name} is already running on {plan.offer.provider}",
                f"Choose another name with --name, or end it with `gpufleet down {plan.task.name}`.",
            )
        try:
            return _choose_cards(info, plan.task, plan.offer.gpu_model)
        except NoCapacity:
            if or_queue and (queued := _place_in_queue(info, plan.task, plan.offer.gpu_model)):
                return queued
            raise

    def start(hosts: Iterable[str], *, or_queue: bool) -> str | None:
        for name in hosts:
            try:
                start_job(connect(name), plan.handle, partial(choose, or_queue=or_queue), deadline)
                return name
            except (Uncertain, _NameTaken):
                raise
            except ProviderError as error:
                refusals[name] = error
            finally:
                poller.request([name])
        return None

    def refresh(hosts: Sequence[str]) -> None:
        with deadline.within(_REFRESH_SECONDS) as step:
            poller.refresh(hosts, step)

    # A job of that name may have ended since its host was last probed.
    refresh([name for name in names if _name_in_use(poller.state(name).info, plan)])
    refusals: dict[str, ProviderError] = {}
    every_name = names
    for probe_again in (False, True):
        if probe_again:
            refresh(names)
        spare, lacking = dict[str, int](), []
        for name in names:
            try:
                if (info := (state := poller.state(name)).info) is None:
                    raise NoCapacity(f"does not answer: {state.error}" if state.error else "does not answer")
                choose(info)
                spare[name] = len(_free_cards(info))
            except NoCapacity as error:
                refusals[name] = error
                lacking.append(name)
        # Fullest first, to keep empty hosts whole.
        if started := start(sorted(spare, key=spare.__getitem__), or_queue=False):
            return started
        names = lacking
    backlogs = {
        name: _backlog(info, queued)
        for name in every_name
        if may_queue
        and (info := poller.state(name).info)
        and (queued := _place_in_queue(info, plan.task, plan.offer.gpu_model))
    }
    if started := start(sorted(backlogs, key=backlogs.__getitem__), or_queue=True):
        return started
    raise _refusal(plan, refusals)


def _free_cards(info: HostInfo) -> list[Card]:
    return [card for card in info.cards or () if info.state_of(card) == "free"]


def _choose_cards(info: HostInfo, task: Task, model: str | None) -> Sequence[Card]:
    """Free cards of one model. Raises `NoCapacity`, with a phrase that follows the host's name."""
    if task.cpus and info.cpus is not None and info.cpus < task.cpus:
        raise NoCapacity(f"has only {info.cpus:g} CPUs")
    memory = info.memory_available_gib
    if task.memory_gib and memory is not None and memory < task.memory_gib:
        raise NoCapacity(f"has only {memory:g} GiB of memory available")
    wanted = math.ceil(task.gpus)
    if not wanted:
        return ()
    if info.fault:
        raise NoCapacity(f"cannot use its cards: {info.fault}")
    suitable = [card for card in info.cards or () if _suits(card, task, model)]
    if not suitable:
        raise NoCapacity("has no such cards")
    most = _most_of_one_model(card for card in _free_cards(info) if card in suitable)
    if len(most) < wanted:
        waiting = info.waiting_for(suitable)
        queue = f", and {counted(len(waiting), 'job')} queued" if waiting else ""
        raise NoCapacity(f"has {len(most)} of {len(suitable)} free{queue}")
    return adjacent_cards(most, wanted)


def _place_in_queue(info: HostInfo, task: Task, model: str | None) -> Queued | None:
    """None where no wait would help."""
    sizes = ((info.cpus, task.cpus), (info.memory_gib, task.memory_gib))
    if info.fault or any(has is not None and has < (needs or 0) for has, needs in sizes):
        return None
    whole = (card for card in info.cards or () if not (card.fault or card.mig or card.prohibited))
    cards = _most_of_one_model(card for card in whole if card.readable and _suits(card, task, model))
    return Queued(cards, math.ceil(task.gpus)) if 0 < task.gpus <= len(cards) else None


def _backlog(info: HostInfo, queued: Queued) -> float:
    """The cards that would be handed out up to and with this job, for each that there is."""
    ahead = sum(job.ticket.count for job in info.waiting_for(queued.cards) if job.ticket)
    return (ahead + queued.count) / len(queued.cards)


def _most_of_one_model(cards: Iterable[Card]) -> list[Card]:
    by_model: dict[str | None, list[Card]] = {}
    for card in cards:
        by_model.setdefault(card.model, []).append(card)
    return max(by_model.values(), key=len, default=[])


def adjacent_cards(free: Sequence[Card], wanted: int) -> Sequence[Card]:
    """Cards with the closest indices, from the shortest free run that fits, to keep longer runs whole."""
    indices = {card.index for card in free}

    def run_around(index: int) -> int:
        low = high = index
        while low - 1 in indices:
            low -= 1
        while high + 1 in indices:
            high += 1
        return high - low

    windows = [free[at : at + wanted] for at in range(len(free) - wanted + 1)]
    return min(windows, key=lambda cards: (cards[-1].index - cards[0].index, run_around(cards[0].index)))


def _suits(card: Card, task: Task, model: str | None) -> bool:
    known = spec(card.model)
    memory_gib = (card.memory_mib or 0) / 1024 or (known and known.memory_gib) or 0
    enough_memory = memory_gib >= (task.gpu_memory_gib or 0) * _USABLE_MEMORY_SHARE
    return enough_memory and matches(model, card.model) and matches(task.gpu_model, card.model)


def _ignored(task: Task) -> list[str]:
    chooser = "NVIDIA_VISIBLE_DEVICES" if task.image else "CUDA_VISIBLE_DEVICES"
    ignored = {
        "disk_size is ignored: the job uses the host's disk": task.disk_gib,
        "use_spot is ignored on your own machines": task.spot,
        "instance_type is ignored on your own machines": task.instance_type,
        "region is ignored: SSH hosts have none": task.region,
        "ports are the host's own: nothing opens them, but `gpufleet forward` reaches them": task.ports,
        f"{chooser} is replaced by the cards that the job gets": chooser in task.env,
        "ROCR_ and HIP_VISIBLE_DEVICES are replaced by the cards that the job gets": not task.image
        and not {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}.isdisjoint(task.env),
    }
    return [warning for warning, applies in ignored.items() if applies]


def _name_in_use(info: HostInfo | None, plan: Plan) -> bool:
    """Only the user's own jobs count: those of other logins are not theirs to end."""
    return info is not None and any(
        job.record.name == plan.task.name and job.launch_id != plan.launch_id
        for job in info.jobs
        if job.endable and job.status not in FINISHED
    )


def _refusal(plan: Plan, refusals: Mapping[str, ProviderError]) -> ProviderError:
    # Waiting would not help a host that has room but cannot run the task.
    if broken := [str(error) for error in refusals.values() if isinstance(error, ScriptFailed)]:
        return Rejected(first_few(broken))
    reasons = [
        f"{name} {error}" if isinstance(error, NoCapacity) else str(error) for name, error in refusals.items()
    ]
    wanted = counted(math.ceil(plan.task.gpus), "free GPU") if plan.task.gpus else "room"
    return NoCapacity(f"No host of {plan.offer.provider} has {wanted}: {first_few(reasons)}")
