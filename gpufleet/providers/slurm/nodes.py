"""Nodes: their state as the scheduler sees it, and their rows as this user can use them."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache

import msgspec

from gpufleet.providers.slurm import SlurmSettings, notation
from gpufleet.providers.slurm.gres import Layout, Use, layout_of, use_of
from gpufleet.providers.slurm.records import JobRecord, NodeRecord, Partition, Reservation
from gpufleet.providers.slurm.site import Site
from gpufleet.sdk import CardState, Gpu, Node, NodeStatus, Room, Slice
from gpufleet.sdk.catalog import rate_for, spec, with_rates

_SUFFIXES = {
    "*": "not_responding",
    "~": "powered_down",
    "#": "powering_up",
    "%": "powering_down",
    "$": "maintenance",
    "^": "reboot_issued",
}
_SYNONYMS = {
    "drained": "drain",
    "draining": "drain",
    "failing": "fail",
    "maint": "maintenance",
    "inval": "invalid_reg",
    "power_up": "powering_up",
}
# The first flag that a node has decides.
_STATUSES: Sequence[tuple[str, NodeStatus, str]] = (
    ("reboot_issued", "starting", "rebooting"),
    ("down", "down", "down"),
    ("invalid_reg", "down", "its hardware is not as configured"),
    ("powered_down", "stopped", "powered off; starts on demand"),
    ("powering_down", "stopping", "powering off"),
    ("powering_up", "starting", "powering up"),
    ("not_responding", "down", "not responding"),
    ("future", "stopped", "not in service yet"),
    ("unknown", "unknown", "it has not registered yet"),
)
_DRAINED = frozenset({"drain", "fail"})
_IN_SERVICE = frozenset({"cordon", "drain"})
_OUT_OF_SERVICE = _IN_SERVICE | {"uncordon", "resume"}


class NodeState(msgspec.Struct, frozen=True):
    """The `handle` of a node's row."""

    record: NodeRecord
    partitions: tuple[str, ...]
    flags: frozenset[str]
    layout: Layout
    use: Use
    cpus: int
    cpus_free: int
    memory_mib: int
    memory_free_mib: int | None  # None where jobs are not given memory
    reservations: tuple[Reservation, ...]  # of the whole node, now or later
    owner: str | None  # the user who has it to themselves
    planned_at: int | None  # when a waiting job is to start on it

    @property
    def is_drained(self) -> bool:
        return not self.flags.isdisjoint(_DRAINED)

    @property
    def is_idle(self) -> bool:
        return self.cpus_free >= self.cpus

    @property
    def is_off(self) -> bool:
        """But would be started for a job."""
        return "powered_down" in self.flags and "down" not in self.flags and not self.is_drained


def node_states(
    records: Iterable[NodeRecord],
    jobs: Sequence[JobRecord],
    partitions: Mapping[str, Partition],
    reservations: Sequence[Reservation],
    site: Site,
    settings: SlurmSettings,
) -> dict[str, NodeState]:
    by_name: dict[str, list[NodeRecord]] = {}
    for record in records:
        by_name.setdefault(record.name, []).append(record)
    reserved: dict[str, tuple[Reservation, ...]] = {}
    for reservation in (it for it in reservations if it.takes_whole_nodes):
        for name in notation.hosts(reservation.node_list):
            reserved[name] = (*reserved.get(name, ()), reservation)
    one_user = {it.name for it in partitions.values() if it.fields.get("ExclusiveUser") == "YES"}
    owners = {
        name: job.user
        for job in jobs
        if (job.sharing == "USER" or job.partition in one_user) and job.status in ("running", "starting")
        for name in job.nodes
    }
    planned, counts_memory = _planned(jobs, partitions, site), site.counts_memory
    layout_for = lru_cache(None)(lambda gres, features: layout_of(gres, features, settings.models))
    states = {}
    for name, (record, *others) in by_name.items():
        layout, flags = layout_for(record.gres, record.features), _flags(record.state, record.all_states)
        used, idle, other = _cpus(record.cpus)
        idle = idle or other  # Those of a drained node are "other".
        memory = max(0, notation.count(record.memory) - site.kept_mib.get(name, 0))
        states[name] = NodeState(
            record,
            tuple(it.partition.removesuffix("*") for it in (record, *others)),
            flags,
            layout,
            use_of(layout, record.gres_used),
            used + idle,
            idle if "allocated" not in flags else 0,
            memory,
            max(0, memory - notation.count(record.memory_used)) if counts_memory else None,
            reserved.get(name, ()),
            owners.get(name),
            planned.get(name),
        )
    return states


@lru_cache(maxsize=1024)
def _cpus(text: str) -> tuple[int, ...]:
    return tuple(map(notation.count, f"{text}//".split("/")[:3]))


@lru_cache(maxsize=256)
def _flags(state: str, all_states: str) -> frozenset[str]:
    word = state.lower().rstrip("*~#%!$@^+-")
    words = {word, *all_states.lower().split("+"), *(_SUFFIXES.get(it, "") for it in state[len(word) :])}
    return frozenset(_SYNONYMS.get(it, it) for it in words if it)


def _planned(jobs: Sequence[JobRecord], partitions: Mapping[str, Partition], site: Site) -> dict[str, int]:
    """A new job is backfilled only if it ends by then."""
    planned: dict[str, int] = {}
    if site.has("SchedulerType", "builtin"):  # It does not backfill at all.
        blocked = {it for job in jobs if job.reason == "Resources" for it in job.partition.split(",")}
        lists = (it.fields.get("Nodes", "") for it in partitions.values() if it.name in blocked)
        return {name: 0 for nodes in lists for name in notation.hosts(nodes)}
    for job in jobs:
        if job.planned_nodes not in notation.BLANKS and job.state == "PENDING":
            starts = notation.epoch(job.started)
            for name in notation.hosts(job.planned_nodes) if starts else ():
                planned[name] = min(starts or 0, planned.get(name, starts or 0))
    return planned


def clock_time(at: int) -> str:
    return f"{datetime.fromtimestamp(at, UTC).astimezone():%a %d %b %H:%M}"


def describe_reservation(reservation: Reservation) -> str:
    purpose = "maintenance" if reservation.is_maintenance else reservation.name
    if reservation.is_active:
        return f"reserved for {purpose} until {clock_time(reservation.ends)}"
    return f"reserved for {purpose} from {clock_time(reservation.starts)}"


class NodeRows:
    def __init__(
        self, provider: str, site: Site, partitions: Mapping[str, Partition], settings: SlurmSettings
    ) -> None:
        self._provider, self._site, self._identity = provider, site, site.identity
        self._closed = {name: site.why_closed(it) for name, it in partitions.items()}
        self._needs_reservation = {it.name for it in partitions.values() if it.fields.get("ReqResv") == "YES"}
        self._rates = settings.rates
        self._rate = lru_cache(None)(lambda model: rate_for(model, settings.rates))
        self._hardware = lru_cache(None)(self._hardware_of)

    def row(self, state: NodeState, holders: Mapping[int, Sequence[str]]) -> Node:
        """`holders` are the ids of the jobs on each card."""
        record, use = state.record, state.use
        status, reason = self._status(state)
        model, cards, price = self._hardware(state.layout)
        idle: CardState = "unknown" if status == "unknown" else "unavailable" if reason else "free"
        is_out = status in ("down", "stopped")

        def card(index: int, own_model: str | None, memory_gib: float | None) -> Gpu:
            is_used = index in use.whole or index in use.shared
            is_unsure = idle == "free" and index in use.perhaps_shared
            held: CardState = "used" if is_used and not is_out else "unknown" if is_unsure else idle
            is_healthy = held == "unavailable" and status != "down"
            jobs = tuple(holders.get(index, ()))
            return Gpu(
                index=index,
                state=held,
                model=own_model,
                jobs=jobs,
                memory_gib=memory_gib,
                reserved=is_healthy,
            )

        is_billed = price is not None and status != "stopped"
        is_out_of_service = state.is_drained or "down" in state.flags
        has_spare = len(use.whole) + len(use.shared) < len(state.layout.units)
        node = Node(
            provider=self._provider,
            key=record.name,
            name=record.name,
            status=status,
            raw_status=record.state,
            reason=reason if has_spare or status != "ready" else None,
            fault=reason if "fail" in state.flags else None,
            status_since=notation.moment(record.reason_at) if is_out_of_service else None,
            gpu_model=model,
            cards=tuple(card(*it) for it in cards),
            slices=_slices(state.layout, use),
            room=_room(state.cpus_free, state.memory_free_mib),
            pools=state.partitions,
            cost_per_hour=price if is_billed else None,
            cost_source="rate" if is_billed else None,
            labels=_labels(state.partitions, record.features),
            uid=self._identity and f"{self._identity} {record.name}",
            actions=_OUT_OF_SERVICE if is_out_of_service else _IN_SERVICE,
            handle=state,
        )
        return with_rates(node, self._rates) if status != "stopped" and node.is_mixed else node

    def _hardware_of(
        self, layout: Layout
    ) -> tuple[str | None, list[tuple[int, str | None, float | None]], float | None]:
        """The node's model, each card's index, own model and memory, and the price of them all."""
        models = {index: layout.units[index].model for index in layout.cards}
        usual = max(models.values(), key=list(models.values()).count, default=None)
        cards = [
            (index, None if model == usual else model, known.memory_gib if (known := spec(model)) else None)
            for index, model in models.items()
        ]
        rates = list(map(self._rate, models.values()))
        return usual, cards, None if None in rates or not rates else round(sum(filter(None, rates)), 6)

    def _status(self, state: NodeState) -> tuple[NodeStatus, str | None]:
        """With the reason why this user can have no card there now, if there is one."""
        record, flags = state.record, state.flags
        said = notation.given(record.reason)
        for flag, status, words in _STATUSES:
            if flag in flags and not (state.is_drained and status in ("stopped", "stopping", "unknown")):
                return status, said if said and status == "down" else words
        if state.is_drained:
            word = "failing" if "fail" in flags else "drained" if state.is_idle else "draining"
            return "cordoned", f"{word}: {said}" if said else word
        active = [it for it in state.reservations if it.is_active]
        if maintenance := next((it for it in active if it.is_maintenance), None):
            return "cordoned", describe_reservation(maintenance)
        if "maintenance" in flags:
            return "cordoned", "reserved for maintenance"
        return "ready", self._withheld(state, active)

    def _withheld(self, state: NodeState, active: Sequence[Reservation]) -> str | None:
        if active and not any(map(self._site.may_use, active)):
            return describe_reservation(active[0])
        if "reserved" in state.flags and self._site.hides("reservations") and not active:
            return "reserved"
        closed = [
            (
                name,
                self._closed.get(name)
                or (name in self._needs_reservation and not active and "needs a reservation"),
            )
            for name in state.partitions
        ]
        if all(why for _, why in closed):
            return "partition {} {}".format(*closed[0])
        if state.owner not in (None, self._site.login):
            return f"{state.owner} has the node to themselves"
        if state.cpus and not state.cpus_free:
            return "no CPU is left"
        return "no memory is left" if state.memory_mib and state.memory_free_mib == 0 else None


@lru_cache(maxsize=1024)
def _room(cpus: int, memory_mib: int | None) -> Room:
    return Room(cpus=cpus, memory_gib=None if memory_mib is None else memory_mib / 1024)


@lru_cache(maxsize=1024)
def _labels(partitions: tuple[str, ...], features: str) -> Mapping[str, str]:
    return {"partition": ",".join(partitions), **({"features": features} if notation.given(features) else {})}


@lru_cache(maxsize=1024)
def _slices(layout: Layout, use: Use) -> tuple[Slice, ...]:
    kinds: dict[str, list[bool]] = {}
    for index, unit in enumerate(layout.units):
        if unit.slice:
            kinds.setdefault(unit.slice, []).append(index in use.whole or index in use.shared)
    return (
        *(Slice(name=name, total=len(used), used=sum(used)) for name, used in kinds.items()),
        *(Slice(name=name, total=total, used=dict(use.shares).get(name, 0)) for name, total in layout.shares),
    )
