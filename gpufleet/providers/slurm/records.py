"""What sinfo, squeue and scontrol print, as records. Times are Unix times."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.gres import Gres, Request, parse, request_of
from gpufleet.sdk import JobStatus, ProviderError

# In the order of the records' fields. A release that lacks one leaves its column empty.
NODE_COLUMNS = (
    "NodeList,Partition,StateLong,Gres,GresUsed,Features,CPUsState,Memory,AllocMem,Reason,"
    "StateComplete,TimeStamp,User,Threads"
)
JOB_COLUMNS = (
    "JobID,ArrayJobID,ArrayTaskID,HetJobID,HetJobOffset,UserName,Account,QOS,Partition,State,Reason,NodeList,"
    "NumNodes,tres-alloc,tres-per-node,tres-per-job,tres-per-task,SubmitTime,StartTime,EndTime,TimeLimit,"
    "exit_code,WorkDir,STDOUT,Comment,Name,"
    "NumTasks,PriorityLong,Reservation,Feature,ReqNodes,Dependency,OverSubscribe,SchedNodes,STDERR"
)
NONE = "N/A"
VANISHED = "VANISHED"  # our own state, for a job that ended unseen
FOLDER_PREFIX = "gpufleet-"

_STATES: Mapping[JobStatus, str] = {
    "queued": "PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT",
    "starting": "CONFIGURING",
    "running": "RUNNING RESIZING SIGNALING SUSPENDED STOPPED",  # A suspended job keeps its GPUs.
    "terminating": "COMPLETING STAGE_OUT",
    "succeeded": "COMPLETED",
    "failed": "FAILED CANCELLED TIMEOUT OUT_OF_MEMORY NODE_FAIL REVOKED PREEMPTED BOOT_FAIL DEADLINE "
    + VANISHED,
}
_STATUSES = {state: status for status, states in _STATES.items() for state in states.split()}
_LAUNCH_FOLDER = re.compile(rf"/{FOLDER_PREFIX}([0-9a-f]{{12}})$")
_KEY = re.compile(r"(?:^|\s)([A-Z][A-Za-z]*)=")
_ALLOCATION = re.compile(r"^JobId=([0-9]+)|(?<!\w)Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", re.M)

Allocations = Mapping[str, Mapping[str, Sequence[Gres]]]  # by job id and node


class NodeRecord(msgspec.Struct, frozen=True, gc=False):
    """One node in one partition."""

    name: str
    partition: str
    state: str
    gres: str
    gres_used: str
    features: str
    cpus: str  # allocated/idle/other/total
    memory: str
    memory_used: str
    reason: str
    all_states: str = ""
    reason_at: str = ""
    reason_by: str = ""
    threads: str = ""


class JobRecord(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A line of squeue: a job, a task of an array, its waiting tasks, or a part of a heterogeneous job."""

    id: str
    array_id: str = ""
    tasks: str = NONE
    het_id: str = NONE
    het_offset: str = NONE
    user: str = ""
    account: str = ""
    qos: str = ""
    partition: str = ""
    state: str = ""
    reason: str = ""
    node_list: str = ""
    node_count: str = ""
    tres: str = ""
    per_node: str = ""
    per_job: str = ""
    per_task: str = ""
    submitted: str = ""
    started: str = ""
    ends: str = ""
    time_limit: str = ""
    exit_code: str = ""
    work_dir: str = ""
    stdout: str = ""
    comment: str = ""
    name: str = ""
    task_count: str = ""
    priority: str = ""
    reservation: str = ""
    features: str = ""
    required_nodes: str = ""
    dependency: str = ""
    sharing: str = ""
    planned_nodes: str = ""
    stderr: str = ""

    @property
    def key(self) -> str:
        """Of the row that it is part of."""
        return self.array_id if self.tasks != NONE else self.id if self.het_id == NONE else self.het_id

    @property
    def label(self) -> str:
        """As squeue shows it: `7`, `3_2`, `3_[4-40%2]` or `9+1`."""
        if self.tasks != NONE:
            return f"{self.array_id}_{self.tasks if self.tasks.isdecimal() else f'[{self.tasks}]'}"
        return self.id if self.het_id == NONE else f"{self.het_id}+{self.het_offset}"

    @property
    def status(self) -> JobStatus:
        return _STATUSES.get(self.state, "unknown")

    @property
    def finished(self) -> bool:
        return self.status in ("succeeded", "failed")

    @property
    def nodes(self) -> tuple[str, ...]:
        return notation.hosts(self.node_list)

    @property
    def request(self) -> Request:
        return request_of(
            self.tres, self.per_node, self.per_job, self.per_task, self.node_count, self.task_count
        )

    @property
    def launch_id(self) -> str | None:
        """From its folder, which the accounts keep, unlike a comment."""
        found = FOLDER_PREFIX in self.work_dir and _LAUNCH_FOLDER.search(self.work_dir)
        return found[1] if found else None


class Partition(NamedTuple):
    name: str
    fields: Mapping[str, str]  # by scontrol's own keys, without the blank and the unlimited
    is_shown: bool  # to this user without --all, so their groups may use it

    @property
    def is_default(self) -> bool:
        return self.fields.get("Default") == "YES"

    @property
    def max_seconds(self) -> int | None:
        return notation.seconds(self.fields.get("MaxTime", ""))

    def listed(self, key: str) -> list[str]:
        """Empty for ALL."""
        return [it for it in notation.items(self.fields.get(key, "")) if it != "ALL"]

    def number(self, key: str) -> int | None:
        return notation.count(self.fields.get(key, "")) or None


class Reservation(NamedTuple):
    name: str
    node_list: str
    starts: int
    ends: int
    is_active: bool
    is_maintenance: bool
    takes_whole_nodes: bool
    users: tuple[str, ...]  # A name after "-" is kept out.
    accounts: tuple[str, ...]
    groups: tuple[str, ...]


def format_of(columns: str, mark: str) -> str:
    return ",".join(f"{column}:{mark}" for column in columns.split(","))


def rows_in(text: str, mark: str, columns: str) -> Iterator[tuple[str, ...]]:
    """Names and comments may hold any character, so fields are counted, and not lines."""
    *fields, rest = text.split(mark)
    width = columns.count(",") + 1
    if rest.strip() or len(fields) % width:
        cause = f"Slurm's reply is not in the format that was asked for: {text[:100]!r}"
        raise ProviderError(cause, "gpufleet needs Slurm 20.11 or later, and its own sinfo and squeue.")
    fields[::width] = map(str.strip, fields[::width])
    return zip(*[iter(fields)] * width, strict=True)


def read_partitions(text: str, shown: str) -> dict[str, Partition]:
    """The default one first."""
    names = {fields["PartitionName"] for fields in _entries(shown, "PartitionName")}
    found = [
        Partition(it["PartitionName"], it, it["PartitionName"] in names)
        for it in _entries(text, "PartitionName")
    ]
    return {it.name: it for it in sorted(found, key=lambda it: not it.is_default)}


def read_reservations(text: str) -> list[Reservation]:
    return [
        Reservation(
            fields["ReservationName"],
            fields["Nodes"],
            notation.epoch(fields.get("StartTime", "")) or 0,
            notation.epoch(fields.get("EndTime", "")) or 0,
            fields.get("State") == "ACTIVE",
            "MAINT" in notation.items(fields.get("Flags", "")),
            "CoreIDs" not in fields,
            *(tuple(notation.items(fields.get(key, ""))) for key in ("Users", "Accounts", "Groups")),
        )
        for fields in _entries(text, "ReservationName")
        if "Nodes" in fields
    ]


def read_allocations(text: str) -> Allocations:
    """From `scontrol -d show job`, which a job's name can forge. What is said twice is dropped."""
    found: dict[str, dict[str, Sequence[Gres]]] = {}
    doubted, job = set[str](), ""
    for job_id, nodes, gres in _ALLOCATION.findall(text):
        if job_id:
            doubted.update([job_id] * (job_id in found))
            found[job := job_id] = {}
        for node in notation.hosts(nodes) if job else ():
            doubted.update([job] * (node in found[job]))
            found[job][node] = parse(gres)
    return {job: nodes for job, nodes in found.items() if nodes and job not in doubted}


def _entries(text: str, first_key: str) -> Iterator[dict[str, str]]:
    for line in (it for it in text.splitlines() if it.startswith(f"{first_key}=")):
        _, *parts = _KEY.split(line)
        fields = zip(parts[::2], map(str.strip, parts[1::2]), strict=True)
        yield {
            key: value
            for key, value in fields
            if key == first_key or (value not in notation.BLANKS and value != "UNLIMITED")
        }
