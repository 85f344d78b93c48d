"""Jobs as rows. An array or a heterogeneous job is one row, whose replicas are its tasks or parts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from urllib.parse import parse_qsl

from msgspec.structs import replace

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.cluster import Cluster
from gpufleet.providers.slurm.gres import GPU, model_of, slice_fraction, slice_of
from gpufleet.providers.slurm.holdings import Holding
from gpufleet.providers.slurm.pending import Pending, is_held
from gpufleet.providers.slurm.records import NONE, VANISHED, JobRecord
from gpufleet.sdk import Job, JobStatus, Replica, node_id
from gpufleet.sdk.text import exact_duration

MOST_WAITING_SHOWN = 200  # tasks of one array

# The first that any part has is the row's.
_PRECEDENCE: Sequence[JobStatus] = (
    "running",
    "starting",
    "queued",
    "terminating",
    "unknown",
    "failed",
    "succeeded",
)
_ENDINGS = {
    "CANCELLED": "cancelled",
    "OUT_OF_MEMORY": "out of memory",
    "NODE_FAIL": "a node failed under it",
    "PREEMPTED": "preempted",
    "BOOT_FAIL": "its node did not boot",
    "DEADLINE": "it could not end by its deadline",
    "SUSPENDED": "suspended, with its GPUs kept",
    "STOPPED": "stopped, with its GPUs kept",
    VANISHED: "it ended unseen, and Slurm no longer knows how",
}
_UNSEEN = "ended unseen"
_NOTHING = Holding()


class Seat(NamedTuple):
    """The `handle` of a replica. That of a row is its records."""

    record: JobRecord
    place: int = 0  # among the record's nodes
    holding: Holding = _NOTHING

    @property
    def node(self) -> str | None:
        return self.record.nodes[self.place] if self.record.nodes else None


def grouped(records: Iterable[JobRecord]) -> dict[str, list[JobRecord]]:
    groups: dict[str, list[JobRecord]] = {}
    for record in records:
        groups.setdefault(record.key, []).append(record)
    return groups


def ending_of(record: JobRecord) -> str | None:
    if record.state == "TIMEOUT":
        limit = notation.seconds(record.time_limit)
        return "it reached its time limit" + (f" of {exact_duration(limit)}" if limit else "")
    if record.state == "FAILED" and record.reason == "JobLaunchFailure":
        return "it could not start: do its folder and that of its log exist on the node?"
    if record.state == "CANCELLED" and record.reason.startswith("by "):
        return f"cancelled {record.reason}"
    return _ENDINGS.get(record.state)


def exit_code_of(record: JobRecord) -> int | None:
    """Slurm gives 0 for a job that it ended itself."""
    if record.state == "FAILED":
        return notation.exit_code(record.exit_code) or None
    return 0 if record.state == "COMPLETED" else None


class JobRows:
    def __init__(self, provider: str, cluster: Cluster, first_submitted: Mapping[str, str]) -> None:
        self._provider, self._cluster, self._first_submitted = provider, cluster, first_submitted
        self._site, self._pending = cluster.site, Pending(cluster)
        self._is_operator, self._identity = cluster.site.is_operator, cluster.site.identity
        self._per_card = {
            name: it.layout.per_card(name) for it in cluster.nodes.values() for name, _ in it.layout.shares
        }

    def row(self, key: str, parts: Sequence[JobRecord]) -> Job:
        if len(parts) == 1:
            lead = first = parts[0]
        else:
            parts = sorted(parts, key=_order)
            first, lead = parts[0], min(parts, key=lambda it: _PRECEDENCE.index(it.status))
        status, is_array, is_own = lead.status, first.tasks != NONE, first.user == self._site.login
        replicas = self._replicas(parts) if is_own or status != "queued" or is_array else ()
        hindrance = demand = starts_at = started_at = ends_at = None
        if status == "queued":
            wait = self._pending.wait_of(lead)
            hindrance = self._pending.hindrance(lead, wait)
            demand, starts_at = wait.demand, notation.moment(str(self._pending.starts_at(lead, wait)))
        else:
            started_at, ends_at = _span(parts)
        finished, launch_id = lead.finished, first.launch_id
        has_end = status in ("running", "starting") and not is_array and notation.seconds(lead.time_limit)
        return Job(
            provider=self._provider,
            key=key,
            name=first.name or key,
            kind="Array" if is_array else "Job" if first.het_id == NONE else "HetJob",
            status=status,
            raw_status=lead.state,
            reason=self._tally(parts) if is_array and status != "queued" else ending_of(lead),
            namespace=notation.given(first.account),
            queue=lead.partition or None,
            owner=first.user,
            labels=_labels(
                lead.partition,
                first.account,
                first.qos,
                first.reservation,
                first.comment if launch_id else "",
            ),
            gpus=self._gpus(parts, replicas, status),
            gpu_model=self._model(lead, replicas),
            replicas=replicas,
            demand=demand,
            hindrance=hindrance,
            exit_code=exit_code_of(lead),
            created_at=notation.moment(self._first_submitted[key]),
            starts_at=starts_at,
            started_at=started_at,
            finished_at=ends_at if finished else None,
            lease_expires_at=ends_at if has_end else None,
            enforces_own_lease=True,
            uid=self._identity and f"{self._identity} {key}",
            launch_id=launch_id,
            actions=self._actions(parts, status, is_own),
            handle=parts,
        )

    def _tally(self, parts: Sequence[JobRecord]) -> str:
        """`tasks: 2 running, 19 queued (2 at a time)`."""
        counts: Counter[str] = Counter()
        for record in parts:
            counts[_UNSEEN if record.state == VANISHED else record.status] += notation.tasks(
                record.tasks
            ).number
        tally = "tasks: " + ", ".join(f"{counts[it]} {it}" for it in (*_PRECEDENCE, _UNSEEN) if counts[it])
        if (waiting := next((it for it in parts if it.status == "queued"), None)) is None:
            return tally
        if waiting.reason == "JobArrayTaskLimit" and (limit := notation.tasks(waiting.tasks).at_a_time):
            return f"{tally} ({limit} at a time)"
        return f"{tally} ({self._pending.wait_of(waiting).message})"

    def _replicas(self, parts: Sequence[JobRecord]) -> tuple[Replica, ...]:
        replicas: list[Replica] = []
        cluster = self._cluster
        for record, rank in self._one_by_one(parts):
            nodes, status, request = record.nodes, record.status, record.request
            share = 1 / len(nodes) if nodes and status in ("running", "starting") else 0
            has_errors = record.stderr != record.stdout and record.stderr not in notation.BLANKS
            for place, name in enumerate(nodes or [""]):
                holding = cluster.holdings.held.get((record.id, name), _NOTHING)
                is_listed = name in cluster.nodes
                replica = Replica(
                    name=f"{record.label}/{place}" if place else record.label,
                    rank=len(replicas) if rank is None else rank,
                    status=status,
                    raw_status=record.state,
                    node=node_id(self._provider, name) if is_listed else None,
                    hostname=name or None,
                    gpus=holding.cards if is_listed else (self._asked(record) or 0) * share,
                    cpus=request.cpus * share,
                    memory_gib=request.memory_mib / 1024 * share,
                    exit_code=exit_code_of(record),
                    containers=("stdout", "stderr") if has_errors and not place else (),
                    handle=Seat(record, place, holding),
                )
                replicas.append(replica)
        return tuple(replicas)

    def _one_by_one(self, parts: Sequence[JobRecord]) -> Iterator[tuple[JobRecord, int | None]]:
        """Each with its task's id. The first waiting tasks come singly, so that they can be named."""
        for record in parts:
            if record.tasks == NONE:
                yield record, None
                continue
            is_split = record.status == "queued" and self._may_change(record)
            ids = list(islice(notation.task_ids(record.tasks), MOST_WAITING_SHOWN * is_split + 1))
            singly = ids[:MOST_WAITING_SHOWN] if is_split else []
            yield from ((replace(record, tasks=str(task)), task) for task in singly)
            yield from ((record, task) for task in ids[len(singly) :])

    def _may_change(self, record: JobRecord) -> bool:
        return (
            record.user == self._site.login or self._is_operator or record.account in self._site.coordinates
        )

    def _gpus(
        self, parts: Sequence[JobRecord], replicas: Sequence[Replica], status: JobStatus
    ) -> float | None:
        """What it holds, or else what it asks for or had."""
        if status != "queued" and (held := sum(it.gpus + it.handle.holding.slices for it in replicas)):
            return round(float(held), 3)
        if status in ("running", "starting", "queued"):
            parts = [it for it in parts if it.status == status]
        total: float = 0
        for record in parts:
            if (asked := self._asked(record)) is None:
                return None
            total += asked * (1 if record.tasks == NONE else notation.tasks(record.tasks).number)
        return round(total, 3)

    def _asked(self, record: JobRecord) -> float | None:
        request = record.request
        if request.name != GPU:
            return request.total / self._per_card.get(request.name, max(1, request.total))
        if not (request.total or record.per_node or self._site.has("AccountingStorageTRES", "gres/gpu")):
            # It is known only from accounts that count no GPUs.
            nodes = filter(None, map(self._cluster.nodes.get, record.nodes))
            return None if any(it.layout.units for it in nodes) else 0
        return request.total * slice_fraction(request.type)

    def _model(self, record: JobRecord, replicas: Sequence[Replica]) -> str | None:
        for seat in (replica.handle for replica in replicas if replica.gpus and replica.node):
            first: int = seat.holding.units[0]
            return self._cluster.nodes[seat.node].layout.units[first].model
        asked = record.request.type
        return None if asked is None or slice_of(asked) else model_of(asked, self._cluster.settings.models)

    def _actions(self, parts: Sequence[JobRecord], status: JobStatus, is_own: bool) -> frozenset[str]:
        if not self._may_change(parts[0]):
            return frozenset()
        waiting = [is_held(it) for it in parts if it.status == "queued"]
        return _offered(
            logs=is_own or self._site.uid == "0",
            shell=is_own and status == "running",
            terminate=status != "terminating" and (is_own or status not in ("succeeded", "failed")),
            hold=not all(waiting),
            release=any(waiting),
            delete_replica=parts[0].tasks != NONE and status in ("running", "starting", "queued"),
        )


@lru_cache(maxsize=64)
def _offered(**actions: bool) -> frozenset[str]:
    return frozenset(name.replace("_", "-") for name, applies in actions.items() if applies)


@lru_cache(maxsize=4096)
def _labels(partition: str, account: str, qos: str, reservation: str, comment: str) -> Mapping[str, str]:
    """A launch's own labels are in its comment."""
    own = {"partition": partition, "account": account, "qos": qos, "reservation": reservation}
    given = {key: value for key, value in own.items() if notation.given(value)}
    return dict(parse_qsl(comment.partition("?")[2])) | given


def _span(parts: Sequence[JobRecord]) -> tuple[datetime | None, datetime | None]:
    """The first start, and the last end, which for a part that runs is its time limit."""
    starts = (notation.moment(it.started) for it in parts if it.nodes)
    ends = (notation.moment(it.ends) for it in parts if it.status != "queued")
    return min(filter(None, starts), default=None), max(filter(None, ends), default=None)


def _order(record: JobRecord) -> int:
    return notation.count(record.het_offset if record.tasks == NONE else record.tasks)
