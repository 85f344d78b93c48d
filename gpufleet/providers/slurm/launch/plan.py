"""A task as sbatch's options, or the reason why a partition can never run it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from msgspec.structs import replace

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.launch.demand import demand_of, waits_for_power
from gpufleet.providers.slurm.launch.script import Container, container_of, environment_of
from gpufleet.providers.slurm.launch.section import section_of
from gpufleet.providers.slurm.limits import Size, breach, limits_on, longest, quota_met
from gpufleet.providers.slurm.needs import Needs
from gpufleet.providers.slurm.nodes import describe_reservation
from gpufleet.providers.slurm.records import FOLDER_PREFIX, Partition
from gpufleet.providers.slurm.site import Limits, admits
from gpufleet.sdk import Demand, Offer, Plan, Rejected, Task, job_command
from gpufleet.sdk.ssh.jobs import check_folder_volumes, check_text
from gpufleet.sdk.text import counted, exact_duration

LONGEST_COMMENT = 1000


class Submission(NamedTuple):
    """The `handle` of a plan."""

    cluster: str  # its identity
    folder: str
    options: Sequence[str]
    container: Container | None
    cpus: int | None


def plan(provider: str, cluster: Cluster, task: Task, offer: Offer, launch_id: str) -> Plan:
    section = section_of(task)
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
    most = longest(partition, limits)
    seconds = asked or min(filter(None, (default, most and most[0])), default=None)
    demand, needs = demand_of(cluster, partition, task, offer, section, seconds)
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
    return Plan(
        task=task,
        offer=offer,
        launch_id=launch_id,
        request=request,
        warnings=(*_terms(cluster, partition, task, demand, needs), *_ignored(task, container)),
        enforces_own_lease=bool(asked),
        demand=replace(demand, constraints=needs),
        adds_nodes=waits_for_power(cluster, demand, needs),
        handle=Submission(cluster.site.identity or "", folder, options, container, cpus),
    )


def _partition(cluster: Cluster, task: Task, offer: Offer) -> Partition:
    if not cluster.partitions:  # They are private.
        return Partition(task.queue or "default", {}, True)
    if task.queue and task.queue not in cluster.partitions:
        raise Rejected(f"it has no partition {task.queue}", f"It has {', '.join(cluster.partitions)}.")
    default = next(iter(cluster.partitions.values()))
    partition = cluster.partitions.get(task.queue or offer.pool or "", default)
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
    qos = (qos or association.default_qos).lower()
    own = [it for it in association.qos if admits(partition, "Qos", it)]
    if site.enforces("qos") and qos not in own:
        fix = f"Set `qos` to {' or '.join(own)}." if own else "Set another `account`."
        raise Rejected(f"you cannot use the QOS {qos} in partition {partition.name}", fix)
    return limits_on(site, partition, qos, association.account)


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
    tiers = {name: it.number("PriorityTier") or 0 for name, it in cluster.partitions.items()}
    is_outranked = max(tiers.values(), default=0) > tiers.get(partition.name, 0)
    may_yield = partition.fields.get("PreemptMode", "OFF") != "OFF"
    if is_outranked and may_yield and cluster.site.has("PreemptType", "partition"):
        yield f"Jobs in partition {partition.name} can be preempted, and this one is not started again."


def _ignored(task: Task, container: Container | None) -> list[str]:
    is_pyxis = container and container.runtime == "pyxis"
    is_outside = any(path.startswith("/") for path in task.outputs)
    ignored = {
        "disk_size is ignored: the job uses the cluster's disks": task.disk_gib,
        "use_spot is ignored on your own cluster": task.spot,
        "region is ignored: a Slurm cluster has none": task.region,
        "priority_class is ignored: set config.slurm.qos": task.priority_class,
        "network_tier is ignored: config.slurm.constraint asks for a feature": task.fast_network,
        "ports are the node's own: nothing opens them, but `gpufleet forward` reaches them": task.ports,
        "The image is ignored, since the provider's `runtime` is none": task.image and not container,
        "The registry login is ignored: enroot reads its own .credentials": task.registry and is_pyxis,
        "An output outside the workdir ends with the container": container and is_outside,
        f"The job gets whole cards: {math.ceil(task.gpus)} for {task.gpus:g}": task.gpus % 1,
    }
    return [warning for warning, applies in ignored.items() if applies]
