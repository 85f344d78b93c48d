"""The limits of partitions, QOS and accounts: which a job can never meet, and which it waits for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpufleet.providers.slurm.gres import GPU, Gres
from gpufleet.providers.slurm.records import JobRecord, Partition
from gpufleet.providers.slurm.site import Limits, Site
from gpufleet.sdk.text import counted, exact_duration


class Size(NamedTuple):
    gpus: int
    type: str | None
    nodes: int
    seconds: int | None


def limits_on(site: Site, partition: Partition, qos: str | None, account: str | None = None) -> list[Limits]:
    """Of each kind of limit, the first that is set counts. `account` is for the user's own jobs."""
    if not site.enforces("limits"):
        return []
    own, of_partition = site.qos.get(qos or ""), site.qos.get(partition.fields.get("QoS", ""))
    ordered = [own, of_partition] if own and "OverPartQOS" in own.flags else [of_partition, own]
    association = site.association(account, partition.name) if account else None
    return list(filter(None, (*ordered, association and association.limits)))


def longest(partition: Partition, limits: Sequence[Limits]) -> tuple[int, str] | None:
    """The longest time limit that a job may have, and who says so."""
    found = [(it.seconds, it.title) for it in limits if it.seconds][:1]
    if partition.max_seconds and not any("PartitionTimeLimit" in it.flags for it in limits):
        found.append((partition.max_seconds, f"partition {partition.name}"))
    return min(found, default=None)


def breach(size: Size, partition: Partition, limits: Sequence[Limits]) -> str | None:
    """Why the job can never start there, and what to change."""
    if size.seconds and (most := longest(partition, limits)) and size.seconds > most[0]:
        asked, allowed = exact_duration(size.seconds), exact_duration(most[0])
        return f"it asks for {asked}, and {most[1]} allows {allowed}. Give it a lease of {allowed} or less"
    flags = {flag for it in limits for flag in it.flags}
    most_nodes, fewest = partition.number("MaxNodes"), partition.number("MinNodes")
    if most_nodes and size.nodes > most_nodes and "PartitionMaxNodes" not in flags:
        return f"partition {partition.name} allows {counted(most_nodes, 'node')} a job. Ask for fewer"
    if fewest and size.nodes < fewest and "PartitionMinNodes" not in flags:
        return f"partition {partition.name} takes jobs of {fewest} nodes or more. Use another"
    for field, whose in (("per_job", "a job"), ("per_user", "a user"), ("in_all", "in all")):
        for owner, limit in _gpu_limits(limits, field, size):
            if size.gpus > limit.number:
                allowed = f"{owner.title} allows {_gpus(limit)} {whose}"
                return f"{allowed}, and it asks for {size.gpus}. Ask for fewer, or use another QOS"
    return None


def quota_met(size: Size, user: str, limits: Sequence[Limits], jobs: "RunningJobs") -> str | None:
    """The limit that keeps the job waiting until others have ended."""
    for field, who, whose in (("per_user", user, "a user"), ("in_all", None, "in all")):
        for owner, limit in _gpu_limits(limits, field, size):
            if (held := jobs.gpus(owner, who, limit.type)) + size.gpus > limit.number:
                holders = f"{who} holds" if who else "its jobs hold"
                return f"{owner.title} allows {_gpus(limit)} {whose}, and {holders} {held}"
    for owner in [it for it in limits if it.jobs_per_user][:1]:
        if len(jobs.under(owner, user)) >= (most := owner.jobs_per_user or 0):
            return f"{owner.title} allows {counted(most, 'running job')} a user"
    return None


class RunningJobs:
    """By the QOS that they count against: their own, and their partition's."""

    def __init__(self, jobs: Iterable[JobRecord], partitions: Iterable[Partition]) -> None:
        of_partition = {it.name: it.fields.get("QoS") for it in partitions}
        self._jobs: dict[tuple[str, str | None], list[JobRecord]] = {}
        for job in (it for it in jobs if it.node_list and it.status in ("running", "starting")):
            for qos in {job.qos, of_partition.get(job.partition)}:
                for user in (job.user, None):
                    self._jobs.setdefault((f"QOS {qos}", user), []).append(job)

    def under(self, limits: Limits, user: str | None) -> Sequence[JobRecord]:
        return self._jobs.get((limits.title, user), ())

    def gpus(self, limits: Limits, user: str | None, type: str | None = None) -> int:
        requests = (job.request for job in self.under(limits, user))
        return sum(it.total for it in requests if it.name == GPU and type in (None, it.type))


def _gpu_limits(limits: Sequence[Limits], field: str, size: Size) -> Iterator[tuple[Limits, Gres]]:
    for type in dict.fromkeys((None, size.type)) if size.gpus else ():
        found = ((owner, it) for owner in limits for it in getattr(owner, field) if it.type == type)
        yield from filter(None, [next(found, None)])


def _gpus(limit: Gres) -> str:
    return f"{limit.number} {limit.type}" if limit.type else counted(limit.number, "GPU")
