"""Why a job waits, in plain words; its place in the queue; and whether Slurm's estimate can be believed."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.gres import GPU, Request, model_of, slice_of
from gpufleet.providers.slurm.limits import Size, breach, limits_on, quota_met
from gpufleet.providers.slurm.needs import Needs
from gpufleet.providers.slurm.nodes import clock_time
from gpufleet.providers.slurm.records import JobRecord
from gpufleet.sdk import Demand, Hindrance, HindranceKind

NEVER = "it can never start: "
HELD = ("JobHeldUser", "JobHeldAdmin", "JobHoldMaxRequeue")
LATE_SECONDS = 120  # An estimate is only renewed now and then.
# Behind a job without a time limit, Slurm says one year.
FARTHEST_SECONDS = 300 * 86_400

# These jobs compete for nodes.
_IN_LINE = {
    "None": "the scheduler has not looked at it yet",
    "Priority": "jobs of higher priority come first",
    "Resources": "it is next, once enough is free",
    "ReqNodeNotAvail": "the nodes that it needs are drained, down or reserved",
    "Nodes required": "the nodes that it needs are drained, down or kept for another partition",
    "NodeDown": "a node that it needs is down",
    "Licenses": "it waits for a licence",
    "Cleaning": "it waits for its earlier run to be cleaned up",
    "Prolog": "its nodes are being prepared",
    "SchedDefer": "the scheduler has not looked at it yet",
}
_HELD_BACK = {
    "JobHeldUser": "its owner holds it",
    "JobHeldAdmin": "an administrator holds it, and only they can release it",
    "JobHoldMaxRequeue": "it was requeued too often, and is held",
    "launch failed": "it failed to start on a node, and is held",
    "job requeued": "it was requeued, and is held",
    "user env": "its owner's login scripts failed on a node, and it is held",
    "Reservation": "its reservation has not begun, or is full",
    "ReservationDeleted": "its reservation was deleted, so it is held",
    "PartitionDown": "partition {partition} is down",
    "PartitionInactive": "partition {partition} is inactive",
    "BeginTime": "it is set to begin later",
    "Dependency": "it waits for other jobs: {dependency}",
    "JobArrayTaskLimit": "as many of its tasks run as it allows",
    "BurstBufferStageIn": "its files are being staged",
    "BurstBufferResources": "it waits for room in the burst buffer",
    "PartitionNodeLimit": "partition {partition} has too few working nodes, or does not allow its size",
}
_NO_ACCOUNT = "partition {partition} does not admit its account. Use another of either"
_NO_QOS = "partition {partition} does not admit its QOS. Use another of either"
_HOPELESS = {
    "DependencyNeverSatisfied": "a job that it depends on ended otherwise ({dependency}). Submit it again",
    "PartitionTimeLimit": "its time limit is over that of partition {partition}. Give it a shorter lease",
    "PartitionConfig": "partition {partition} does not allow what it asks for. Ask for less, or use another",
    "BadConstraints": "no node has all that it asks for. Change its constraints",
    "InvalidAccount": "its account is not valid. Submit it under another",
    "InvalidQOS": "its QOS is not valid. Submit it under another",
    "AccountNotAllowed": _NO_ACCOUNT,
    "Job's account": _NO_ACCOUNT,
    "QOSNotAllowed": _NO_QOS,
    "Job's QOS": _NO_QOS,
    "uid ": "partition {partition} is closed to its owner's groups. Use another",
    "MaxMemPerLimit": "it asks for more memory than partition {partition} allows. Ask for less",
    "DeadLine": "it cannot end by its deadline. Submit it again",
}
_LIMIT = re.compile(r"(QOS|Assoc(?:iation)?)?(Grp|Max|Min|Job|Resource|Time|Usage)(\w*)")
_RESOURCES = {"gres": "GPUs", "cpu": "CPUs", "mem": "memory", "node": "nodes", "wall": "time", "jobs": "jobs"}


class Wait(NamedTuple):
    """What all jobs share that wait for the same reason, and ask for the same."""

    demand: Demand
    kind: HindranceKind
    message: str


class Pending:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waits: dict[tuple[object, ...], Wait] = {}
        self._has_owners = any(state.owner for state in cluster.nodes.values())
        # With hidden jobs, a place would be too good to be true.
        self._places = {} if cluster.site.hides("jobs") else _places(cluster.jobs)

    def wait_of(self, job: JobRecord) -> Wait:
        case = (
            *(job.reason, job.user, job.account, job.qos, job.partition, job.request, job.time_limit),
            *(job.reservation, job.features, job.required_nodes, job.sharing, job.dependency),
        )
        if (wait := self._waits.get(case)) is None:
            wait = self._waits[case] = Wait(self._demand(job), *self._why(job))
        return wait

    def starts_at(self, job: JobRecord, wait: Wait) -> int | None:
        """Slurm keeps an estimate that it made before a hold or a limit applied."""
        if job.started == "N/A" or not (wait.kind == "placement" or job.reason == "BeginTime"):
            return None
        starts, now = notation.epoch(job.started), self._cluster.now
        return starts if starts and now - LATE_SECONDS < starts < now + FARTHEST_SECONDS else None

    def hindrance(self, job: JobRecord, wait: Wait) -> Hindrance:
        note = self._places.get(job.id) if wait.kind == "placement" else None
        if starts := self.starts_at(job, wait):
            note = ", and ".join(filter(None, (note, f"Slurm expects it to start by {clock_time(starts)}")))
        remedy = (
            "release" if wait.kind == "admission" and is_held(job) and NEVER not in wait.message else None
        )
        return Hindrance(kind=wait.kind, message=wait.message, note=note, remedy=remedy)

    def _why(self, job: JobRecord) -> tuple[HindranceKind, str]:
        site, request = self._cluster.site, job.request
        size = Size(
            request.total * (request.name == GPU),
            request.type,
            request.nodes,
            notation.seconds(job.time_limit),
        )
        partitions = list(filter(None, map(self._cluster.partitions.get, job.partition.split(","))))
        limits = [
            limits_on(site, it, job.qos, job.account if job.user == site.login else None) for it in partitions
        ]
        breaches = [breach(size, *pair) for pair in zip(partitions, limits, strict=True)]
        if breaches and all(breaches):
            return "admission", f"{NEVER}{breaches[0]}"
        if words := _words(job.reason, in_line=True):
            return "placement", words
        if words := _words(job.reason, in_line=False):
            return "admission", words.format(partition=job.partition, dependency=job.dependency)
        if not (limit := _LIMIT.fullmatch(job.reason)):
            return "admission", f"Slurm's reason: {job.reason}"
        whose = (
            f"account {job.account}" if "ssoc" in job.reason or "Account" in job.reason else f"QOS {job.qos}"
        )
        what = next((words for word, words in _RESOURCES.items() if word in limit[3].lower()), "resources")
        if limit[2] == "Min":
            return "admission", f"{NEVER}it asks for fewer {what} than {whose} requires. Ask for more"
        if re.search("PerJob|PerNode", limit[3]):
            return "admission", f"{NEVER}it asks for more {what} than {whose} allows a job. Ask for less"
        if re.search("(?<!Run)Minutes|^Wall", limit[3]):
            return "quota", f"{whose} has too little of its allowance left ({job.reason})"
        met = quota_met(size, job.user, limits[0], self._cluster.running) if limits else None
        return "quota", met or f"{whose} is at its limit on {what}, until other jobs end ({job.reason})"

    def _demand(self, job: JobRecord) -> Demand:
        request, required = job.request, frozenset(notation.hosts(job.required_nodes))
        needs = Needs(
            partitions=frozenset(job.partition.split(",")),
            gres=request.name,
            type=request.type,
            features=notation.given(job.features) or "",
            only_on=required if len(required) >= request.nodes else frozenset(),
            seconds=notation.seconds(job.time_limit),
            reservation=notation.given(job.reservation),
            user=job.user if self._has_owners else None,
            whole_nodes=job.sharing == "NO",
        )
        replicas, gpus, spread = _shape(request)
        part = slice_of(request.type) if request.name == GPU else request.name
        return Demand(
            replicas=replicas,
            gpus=gpus,
            gpu_model=None if part else model_of(request.type, self._cluster.settings.models),
            slice=part,
            cpus=request.cpus // replicas if spread else 0,
            memory_gib=request.memory_mib / 1024 / replicas if spread else 0,
            constraints=needs,
            spread=spread,
        )


def is_held(job: JobRecord) -> bool:
    return job.reason in HELD or (job.priority == "0" and "held" in job.reason.lower())


def _shape(request: Request) -> tuple[int, int, bool]:
    """squeue does not tell `--gpus=4` from `--gpus=4 --nodes=1`, so such cards are taken to go anywhere."""
    if request.per_node is None and request.total > request.nodes:
        return request.total, 1, False
    return request.nodes, request.per_node or request.total // request.nodes, True


@lru_cache(maxsize=1024)
def _words(reason: str, *, in_line: bool) -> str | None:
    """Some reasons go on after their first words."""
    table = _IN_LINE if in_line else _HELD_BACK | {key: NEVER + it for key, it in _HOPELESS.items()}
    is_sentence = " " in reason or "," in reason
    return table.get(reason) or next(
        (table[it] for it in table if is_sentence and reason.startswith(it)), None
    )


def _places(jobs: Sequence[JobRecord]) -> dict[str, str]:
    """By job id, among the jobs that compete for the nodes of its partition."""
    in_line = [job for job in jobs if job.state == "PENDING" and _words(job.reason, in_line=True)]
    in_line.sort(key=lambda job: (-int(job.priority) if job.priority.isdecimal() else 0, len(job.id), job.id))
    ahead: Counter[str] = Counter()
    places = {}
    for job in in_line:
        names = job.partition.split(",")
        best = min(names, key=ahead.__getitem__) if names[1:] else names[0]
        places[job.id] = f"number {ahead[best] + 1} in the queue of {best}"
        for name in names:
            ahead[name] += 1
    return places
