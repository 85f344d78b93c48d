"""Machines and their cards. Throughout the model, None means unknown and money is in US dollars."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from gpufleet.model.record import Record, cached, node_id, reservation_id, volume_id

Action = Literal["logs", "shell", "terminate", "stop", "start"]
CardState = Literal["used", "free", "unavailable", "unknown"]
CostSource = Literal["billed", "rate", "list"]
NodeStatus = Literal["starting", "ready", "cordoned", "down", "stopping", "stopped", "terminating", "unknown"]


class Gpu(Record, frozen=True, kw_only=True):
    """One physical card."""

    index: int
    state: CardState
    model: str | None = None  # only where it differs from its node's
    jobs: tuple[str, ...] = ()  # ids
    load: float | None = None  # measured, 0 to 100
    memory_gib: float | None = None
    memory_used_gib: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    uuid: str | None = None
    fault: str | None = None
    reserved: bool = False  # it is unavailable but healthy: cordoned, tainted or split
    cost_per_hour: float | None = None  # its rate, only on a node with several models


def cards(
    *, used: int = 0, free: int = 0, unavailable: int = 0, unknown: int = 0, memory_gib: float | None = None
) -> tuple[Gpu, ...]:
    """Cards for a source that only knows how many are in each state."""
    counts: dict[CardState, int] = {
        "used": used,
        "free": free,
        "unavailable": unavailable,
        "unknown": unknown,
    }
    states = [state for state, count in counts.items() for _ in range(count)]
    return tuple(Gpu(index=index, state=state, memory_gib=memory_gib) for index, state in enumerate(states))


class CardCounts(NamedTuple):
    total: int = 0
    used: int = 0
    free: int = 0
    unavailable: int = 0
    unknown: int = 0


class Slice(Record, frozen=True, kw_only=True):
    """MIG slices or time-shares of one kind, counted beside the physical cards."""

    name: str
    total: int
    used: int | None


class Room(Record, frozen=True, kw_only=True):
    """What a node has left for one more job, apart from cards."""

    cpus: float | None = None
    memory_gib: float | None = None
    replicas: int | None = None


class SshAddress(Record, frozen=True, kw_only=True):
    """Where a machine's sshd listens. What is None is left to the user's SSH config."""

    host: str
    port: int | None = None
    user: str | None = None


class Node(Record, frozen=True, kw_only=True, dict=True):
    """One machine, owned or rented."""

    provider: str
    key: str  # stable, and unique within the provider
    name: str
    status: NodeStatus = "ready"
    raw_status: str | None = None
    reason: str | None = None  # why cards are not free or not counted, or what else is notable
    fault: str | None = None  # what is wrong with a machine that is not simply down
    unfit: str | None = None  # why no new job should go here, though its scheduler may send one
    any_card: bool = False  # a job cannot choose its cards, so a faulty one on offer makes the node unfit
    status_since: datetime | None = None  # for a silent host, when it was last seen
    gpu_model: str | None = None  # the catalog's name
    cards: tuple[Gpu, ...] | None = ()  # None where their number cannot be derived
    slices: tuple[Slice, ...] = ()
    room: Room | None = None
    pools: tuple[str, ...] = ()  # names; without any, it is in each owned or reserved pool of its provider
    rented: bool = False  # it bills until it is terminated; an owned node is never torn down
    cost_per_hour: float | None = None  # the whole node in its present status
    cost_source: CostSource | None = None
    instance_type: str | None = None
    region: str | None = None
    spot: bool = False
    address: str | None = None
    ssh: SshAddress | None = None
    owner: str | None = None
    labels: Mapping[str, str] = {}  # as they came: pass them through `plain` to show them
    # Evidence that a row of another provider is this machine.
    uid: str | None = None  # its scheduler's, unique across clusters
    provider_id: str | None = None  # of the rented machine under it: `VENDOR://.../KEY`
    boot_id: str | None = None  # with one of the next two
    system_uuid: str | None = None
    machine_id: str | None = None
    created_at: datetime | None = None
    created_at_estimated: bool = False  # it is not the source's own, so it cannot tell two machines apart
    lease_expires_at: datetime | None = None
    lease_set_by: str | None = None  # set by gpufleet alone
    carries_lease: bool = False  # its vendor has a place for a lease on it
    lease_note: str | None = None  # what is in that place
    lease_timer: bool = False  # a timer in the machine is known to obey that note
    interruption: str | None = None  # why its vendor has stopped this spot machine
    managed_by: str | None = None  # what owns it, so that it is not ended from here: "the EKS cluster prod"
    in_use: bool = False  # someone is logged in to it, or is copying files
    stops_at: datetime | None = None  # when its vendor's own timer stops it
    aliases: tuple[str, ...] = ()  # its ids under other providers; set by gpufleet alone
    joined: bool = False  # it is rented from one provider and scheduled by this one; set by gpufleet alone
    down_on_success: bool = False  # it is torn down once its job has succeeded; set by gpufleet alone
    launch_id: str | None = None  # set on what gpufleet launched
    actions: frozenset[str] = frozenset()  # each an `Action`, or the name of one of its plugin's own
    handle: Any = None  # the provider's own; never shown or stored

    @cached
    def id(self) -> str:
        return node_id(self.provider, self.key)

    @cached
    def counts(self) -> CardCounts:
        """All zero where `cards` is None."""
        states: list[str] = [card.state for card in self.cards or ()]
        return CardCounts(len(states), *map(states.count, ("used", "free", "unavailable", "unknown")))

    @cached
    def gpus_reserved(self) -> int:
        """The part of the unavailable cards that is healthy."""
        if not self.counts.unavailable:
            return 0
        return sum(card.reserved and card.state == "unavailable" for card in self.cards or ())

    @property
    def takes_jobs(self) -> bool:
        """Whether launches can be placed on it. A rented machine is otherwise held whole by its renter."""
        return self.joined or not self.rented

    @cached
    def load(self) -> float | None:
        """The mean over the cards that have a reading."""
        loads = [card.load for card in self.cards or () if card.load is not None]
        return sum(loads) / len(loads) if loads else None

    @property
    def has_gpus(self) -> bool:
        return self.cards is None or bool(self.cards or self.slices)

    @property
    def cost_per_gpu_hour(self) -> float | None:
        return self.cost_per_hour / len(self.cards) if self.cards and self.cost_per_hour is not None else None

    def model_of(self, card: Gpu) -> str | None:
        return card.model or self.gpu_model

    @cached
    def is_mixed(self) -> bool:
        return not {card.model for card in self.cards or ()} <= {None, self.gpu_model}

    @property
    def by_model(self) -> Sequence["Node"]:
        """The node once for each model, with only those cards."""
        return self._parts if self.is_mixed else (self,)

    @cached
    def _parts(self) -> Sequence["Node"]:
        groups: dict[str | None, list[Gpu]] = {}
        for card in self.cards or ():
            groups.setdefault(self.model_of(card), []).append(card)
        return tuple(map(self.with_only, groups.values()))

    def with_only(self, cards: Iterable[Gpu]) -> "Node":
        """As if it had just these of its cards, at their share of its price."""
        kept = tuple(cards)
        models = Counter(map(self.model_of, kept))
        model = next((model for model, _ in models.most_common(1)), None)
        prices = [self.cost_of(card) for card in kept]
        cost = None if None in prices else round(sum(filter(None, prices), 0.0), 6)
        kept = tuple(replace(card, model=self.model_of(card)) for card in kept)
        return replace(self, cards=kept, gpu_model=model, cost_per_hour=cost)

    def held_by(self, job_id: str) -> "Node":
        """A node whose model and price per GPU are those of this job's cards."""
        own = [card for card in self.cards or () if job_id in card.jobs] if self.is_mixed else None
        return self.with_only(own) if own else self

    def cost_of(self, card: Gpu) -> float | None:
        """Per hour. The node's price is split by the cards' own rates, or else evenly."""
        if not self.is_mixed:
            return self.cost_per_gpu_hour
        if self.cost_per_hour is None:
            return card.cost_per_hour
        rates = [it.cost_per_hour for it in self.cards or ()]
        if None in rates or not (whole := sum(filter(None, rates))):
            return self.cost_per_gpu_hour
        return self.cost_per_hour * (card.cost_per_hour or 0) / whole


class Volume(Record, frozen=True, kw_only=True):
    """Storage that bills apart from any machine."""

    provider: str
    key: str
    name: str
    attached: bool | None
    size_gb: float | None = None
    region: str | None = None
    cost_per_hour: float | None = None
    created_at: datetime | None = None

    @property
    def id(self) -> str:
        return volume_id(self.provider, self.key)


class Reservation(Record, frozen=True, kw_only=True):
    """Machines that are paid for, whether or not they run. Those that do are listed as nodes."""

    provider: str
    key: str
    name: str
    machines: int
    unused: int
    instance_type: str | None = None
    region: str | None = None
    cost_per_hour: float | None = None  # of the unused ones

    @property
    def id(self) -> str:
        return reservation_id(self.provider, self.key)
