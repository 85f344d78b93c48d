"""A task as sbatch's options, or the reason why a partition can never run it."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.gres import Unit
from gpufleet.providers.slurm.launch.script import Container, container_of, environment_of
from gpufleet.providers.slurm.limits import Size, breach, limits_on, longest, quota_met
from gpufleet.providers.slurm.needs import Needs
from gpufleet.providers.slurm.nodes import NodeState, describe_reservation
from gpufleet.providers.slurm.records import FOLDER_PREFIX, Partition
from gpufleet.providers.slurm.site import Limits, admits
from gpufleet.sdk import Demand, Offer, Plan, Rejected, Task, job_command
from gpufleet.sdk.ssh.jobs import check_folder_volumes, check_text
from gpufleet.sdk.text import counted, exact_duration

LONGEST_COMMENT = 1000
# gpufleet depends on its own values of these.
_OWN_OPTIONS = re.compile(
    r"--(array|chdir|comment|error|export|export-file|get-user-env|gpus.*|gres|hold|job-name|nodes|open-mode"
    r"|output|parsable|partition|requeue|time|wait|wrap|clusters|test-only|account|qos|reservation|constraint)"
)


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`config.slurm` of a task file."""

    account: str | None = None
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    image: str | None = None  # in place of the task's, such as a whole path to a .sif or .sqsh file
    options: tuple[str, ...] = ()  # more of sbatch's, each as --name or --name=value


class Submission(NamedTuple):
    """The `handle` of a plan."""

    folder: str
    options: Sequence[str]
    container: Container | None
    cpus: int | None


def plan(provider: str, cluster: Cluster, task: Task, offer: Offer, launch_id: str) -> Plan:
    section = _section(task)
    container = container_of(replace(task, image=section.image or task.image), cluster)
    check_text(replace(task, image=None))
    check_folder_volumes(replace(task, image=container.image if container else None))
    if not job_command(task):
        raise Rejected("The task has nothing to run", "Give it a command or `run`.")
    partition = _partition(cluster, task, offer)
    account, qos = section.account or cluster.settings.account, section.qos or cluster.settings.qos
    limits = _limits(cluster, partition, account, qos)
    asked = task.lease_seconds and 60 * math.ceil(task.lease_seconds / 60)
    default = notation.seconds(partition.fields.get("DefaultTime", ""))
    seconds = asked or min(filter(None, (default, (longest(partition, limits) or [None])[0])), default=None)
    demand, needs = _demand(cluster, partition, task, offer, section, seconds)
    size = Size(demand.gpus * task.nodes, needs.type, task.nodes, asked)
    if why := breach(size, partition, limits):
        raise Rejected(why)
    needs = replace(needs, over_quota=quota_met(size, cluster.site.login, limits, cluster.running))
    folder, cpus = f"{cluster.folder}/{FOLDER_PREFIX}{launch_id}", math.ceil(task.cpus) if task.cpus else None
    chosen = {
        "job-name": task.name,
        "comment": _comment(task, launch_id),
        "partition": partition.name if cluster.partitions else task.queue,
        "account": account,
        "qos": qos,
        "reservation": needs.reservation,
        "nodes": task.nodes,
        "ntasks-per-node": 1,
        "gres": demand.gpus and ":".join(filter(None, ("gpu", needs.type, str(demand.gpus)))),
        "constraint": needs.features,
        "cpus-per-task": cpus,
        "mem": task.memory_gib and f"{math.ceil(task.memory_gib * 1024)}M",
        "time": asked and asked // 60,
        "chdir": folder,
        "output": "log",
        "open-mode": "append",
    }
    options = [f"--{name}={value}" for name, value in chosen.items() if value]
    # A rerun would find its secrets deleted. A job with files is held until they have arrived.
    options += ["--no-requeue", *["--hold"] * task.uploads, *section.options]
    request = {
        "sbatch": options,
        **({"container": container._asdict()} if container else {}),
        "command": job_command(task),
        "env": {**environment_of(provider, task, launch_id), **task.secrets},
    }
    nodes = [state for state in cluster.nodes.values() if needs.suits(state)]
    return Plan(
        task=task,
        offer=offer,
        launch_id=launch_id,
        request=request,
        warnings=(*_terms(cluster, partition, task, demand, needs), *_ignored(task, container)),
        enforces_own_lease=bool(asked),
        demand=replace(demand, constraints=needs),
        adds_nodes=not needs.over_quota
        and _fitting(nodes, demand, needs, off_too=True) >= task.nodes > _fitting(nodes, demand, needs),
        handle=Submission(folder, options, container, cpus),
    )


def _section(task: Task) -> Section:
    try:
        section = msgspec.convert(task.config.get("slurm", {}), Section)
    except msgspec.ValidationError as error:
        fix = f"Its keys are {', '.join(Section.__struct_fields__)}."
        raise Rejected(f"config.slurm: {error}", fix) from None
    for option in section.options:
        if not re.fullmatch(r"--[a-z][-a-z]+(=[^\0]*)?", option):
            raise Rejected(
                f"config.slurm.options: {option!r} is not an option", "Write --name or --name=value."
            )
        if _OWN_OPTIONS.fullmatch(name := option.partition("=")[0]):
            raise Rejected(
                f"config.slurm.options: gpufleet sets {name} itself", "Use the task's own field for it."
            )
    return section


def _partition(cluster: Cluster, task: Task, offer: Offer) -> Partition:
    if not cluster.partitions:  # They are private.
        return Partition(task.queue or "default", {}, True)
    if task.queue and task.queue not in cluster.partitions:
        raise Rejected(f"it has no partition {task.queue}", f"It has {', '.join(cluster.partitions)}.")
    partition = cluster.partitions.get(task.queue or offer.pool or "") or next(
        iter(cluster.partitions.values())
    )
    if why := cluster.site.why_closed(partition):
        raise Rejected(f"partition {partition.name} {why}")
    return partition


def _limits(cluster: Cluster, partition: Partition, account: str | None, qos: str | None) -> list[Limits]:
    """Raises for an account or QOS that is not usable. Another is never chosen: it decides who pays."""
    site = cluster.site
    if site.associations is None or not site.enforces("associations"):
        return limits_on(site, partition, qos)
    association = site.association(account, partition.name)
    if not (association and admits(partition, "Accounts", association.account, *association.parents)):
        usable = {
            it.account for it in site.associations if admits(partition, "Accounts", it.account, *it.parents)
        }
        cause = f"you cannot use the account {account or site.default_account} in partition {partition.name}"
        raise Rejected(cause, f"Set `account` to {' or '.join(sorted(usable))}.")
    qos, own = (
        (qos or association.default_qos).lower(),
        [it for it in association.qos if admits(partition, "Qos", it)],
    )
    if site.enforces("qos") and qos not in own:
        fix = f"Set `qos` to {' or '.join(own)}." if own else "Set another `account`."
        raise Rejected(f"you cannot use the QOS {qos} in partition {partition.name}", fix)
    return limits_on(site, partition, qos, association.account)


def _demand(
    cluster: Cluster, partition: Partition, task: Task, offer: Offer, section: Section, seconds: int | None
) -> tuple[Demand, Needs]:
    """Of the ways to ask for the model, the first that has room, if need be in a reservation."""
    gpus, site = math.ceil(task.gpus), cluster.site
    inside = [state for state in cluster.nodes.values() if partition.name in state.partitions]
    kinds = dict.fromkeys(
        it
        for state in inside
        for it in state.layout.units
        if gpus and not it.slice and it.model == offer.gpu_model
    )
    cpus, memory_mib = _resources(cluster, partition, task, inside)
    demand = Demand(
        replicas=task.nodes,
        gpus=gpus,
        gpu_model=offer.gpu_model,
        cpus=cpus,
        memory_gib=(memory_mib or 0) / 1024,
        spread=True,
    )
    takes_nodes = partition.fields.get("OverSubscribe") == "EXCLUSIVE" or site.has("SelectType", "linear")
    own = [it.name for it in cluster.reservations if it.is_active and site.may_use(it)]
    reservations = (
        [section.reservation]
        if section.reservation
        else [None] * (partition.fields.get("ReqResv") != "YES") + [*own]
    )
    ways = [
        Needs(
            partitions=frozenset([partition.name]),
            type=unit.type,
            features="&".join(filter(None, (section.constraint, unit.feature))),
            seconds=seconds,
            reservation=reservation,
            user=site.login,
            whole_nodes=takes_nodes or "--exclusive" in section.options,
            all_memory=memory_mib is None,
            is_new=True,
        )
        for reservation in reservations
        for unit in kinds or [Unit(_type_for(cluster, offer.gpu_model), None, None, None)]
    ]
    if not ways:
        raise Rejected(f"partition {partition.name} needs a reservation, and you are in none now")
    if cluster.nodes_hidden:
        return demand, ways[0]
    able = [it for it in ways if sum(_could_hold(state, demand, it) for state in inside) >= task.nodes]
    if not able:
        wishes = (
            f"{gpus} {offer.gpu_model or 'GPUs'}" if gpus else None,
            counted(cpus, "CPU") if task.cpus else None,
            f"{task.memory_gib:g} GiB of memory" if task.memory_gib else None,
            section.constraint,
        )
        nodes = "no node" if task.nodes == 1 else f"fewer than {task.nodes} nodes"
        raise Rejected(
            f"partition {partition.name} has {nodes} with {', '.join(filter(None, wishes)) or 'a CPU'}"
        )
    return demand, max(able, key=lambda needs: _fitting(inside, demand, needs) >= task.nodes)


def _type_for(cluster: Cluster, model: str | None) -> str | None:
    """Where the nodes cannot be seen."""
    named = (
        word for word, meaning in cluster.settings.models.items() if meaning.lower() == (model or "").lower()
    )
    return next(named, model and model.lower())


def _resources(
    cluster: Cluster, partition: Partition, task: Task, nodes: Sequence[NodeState]
) -> tuple[int, int | None]:
    """CPUs and MiB on each node, with the site's defaults. None is all of a node's memory."""
    config, gpus = cluster.site.config, math.ceil(task.gpus)
    defaults = notation.pairs(config.get("JobDefaults", "")) | notation.pairs(
        partition.fields.get("JobDefaults", "")
    )
    cpus = math.ceil(task.cpus or 0) or notation.count(defaults.get("DefCpuPerGPU", "")) * gpus or 1
    threads = max((notation.count(it.record.threads) for it in nodes), default=1) or 1
    cpus = math.ceil(cpus / threads) * threads if cluster.site.has("SelectTypeParameters", "core") else cpus

    def setting(key: str) -> int:
        is_own = any(name.startswith(key[:6]) for name in partition.fields)
        return notation.count((partition.fields if is_own else config).get(key, ""))

    if task.memory_gib:
        memory = math.ceil(task.memory_gib * 1024)
        if (most := setting("MaxMemPerNode")) and memory > most:
            raise Rejected(f"partition {partition.name} allows {most / 1024:g} GiB of memory on a node")
        return max(cpus, math.ceil(memory / (setting("MaxMemPerCPU") or memory))), memory
    per_gpu = notation.count(defaults.get("DefMemPerGPU", "")) * gpus
    return cpus, per_gpu or setting("DefMemPerCPU") * cpus or setting("DefMemPerNode") or (
        None if cluster.site.counts_memory else 0
    )


def _could_hold(state: NodeState, demand: Demand, needs: Needs) -> bool:
    is_large = state.cpus >= demand.cpus and state.memory_mib >= demand.memory_gib * 1024
    return is_large and needs.suits(state) and (needs.units(state).total or 0) >= demand.gpus


def _fitting(nodes: Sequence[NodeState], demand: Demand, needs: Needs, *, off_too: bool = False) -> int:
    def fits(state: NodeState) -> bool:
        is_up = state.flags.isdisjoint(("down", "not_responding", "powered_down")) or (
            off_too and state.is_off
        )
        has_memory = state.memory_free_mib is None or state.memory_free_mib >= demand.memory_gib * 1024
        has_room = state.cpus_free >= demand.cpus and has_memory and needs.units(state).free >= demand.gpus
        return is_up and has_room and needs.suits(state) and not needs.obstacle(state)

    return sum(map(fits, nodes))


def _comment(task: Task, launch_id: str) -> str:
    comment = f"gpufleet:{launch_id}" + (
        f"?{urlencode(task.labels, errors='replace')}" if task.labels else ""
    )
    if len(comment) > LONGEST_COMMENT:
        raise Rejected(f"The task's labels do not fit in a job's comment of {LONGEST_COMMENT} characters")
    return comment


def _terms(cluster: Cluster, partition: Partition, task: Task, demand: Demand, needs: Needs) -> Iterator[str]:
    """What Slurm adds of its own."""
    if task.lease_seconds:
        yield "The lease is its time limit: it counts from the start, and cannot be extended after that."
    elif needs.seconds:
        yield f"Slurm ends it after {exact_duration(needs.seconds)}, for good. --lease sets another limit."
    defaults = [counted(demand.cpus, "CPU")] * (not task.cpus)
    defaults += [f"{demand.memory_gib:.3g} GiB of memory"] * bool(demand.memory_gib and not task.memory_gib)
    if defaults and cluster.partitions and not needs.whole_nodes:
        yield f"Each node gives it the default of {' and '.join(defaults)}. --cpus and --memory ask for more."
    if needs.over_quota:
        yield f"It will wait: {needs.over_quota}."
    for reservation in (it for it in cluster.reservations if it.name == needs.reservation):
        yield f"It runs on nodes that are {describe_reservation(reservation)}."
    tiers = (it.number("PriorityTier") or 0 for it in cluster.partitions.values())
    is_outranked = cluster.site.has("PreemptType", "partition") and max(tiers, default=0) > (
        partition.number("PriorityTier") or 0
    )
    if is_outranked and partition.fields.get("PreemptMode", "OFF") != "OFF":
        yield f"Jobs in partition {partition.name} can be preempted, and this one is not started again."


def _ignored(task: Task, container: Container | None) -> list[str]:
    ignored = {
        "disk_size is ignored: the job uses the cluster's disks": task.disk_gib,
        "use_spot is ignored on your own cluster": task.spot,
        "region is ignored: a Slurm cluster has none": task.region,
        "priority_class is ignored: set config.slurm.qos": task.priority_class,
        "network_tier is ignored: config.slurm.constraint asks for a feature": task.fast_network,
        "ports are the node's own: nothing opens them, but `gpufleet forward` reaches them": task.ports,
        "The image is ignored, since the provider's `runtime` is none": task.image and not container,
        "The registry login is ignored: enroot reads ~/.config/enroot/.credentials": task.registry
        and container
        and container.runtime == "pyxis",
        "An output outside the workdir ends with the container": container
        and any(it.startswith("/") for it in task.outputs),
        f"The job gets whole cards: {math.ceil(task.gpus)} for {task.gpus:g}": task.gpus % 1,
    }
    return [warning for warning, applies in ignored.items() if applies]
