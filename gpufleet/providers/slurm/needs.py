"""Where a job may run, by the scheduler's own rules."""

import math
import re
import time

import msgspec

from gpufleet.providers.slurm import notation
from gpufleet.providers.slurm.gres import GPU
from gpufleet.providers.slurm.nodes import NodeState, describe_reservation
from gpufleet.sdk import Node, Replica, Supply

_NONE = Supply(0, 0)


class Needs(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """The `Constraints` of a job."""

    partitions: frozenset[str]
    gres: str = GPU
    type: str | None = None
    features: str = ""
    only_on: frozenset[str] = frozenset()
    seconds: int | None = None
    reservation: str | None = None
    user: str | None = None
    whole_nodes: bool = False
    all_memory: bool = False
    over_quota: str | None = None
    is_new: bool = False  # it would queue behind the jobs that wait

    def objection(self, node: Node) -> str | None:
        state: NodeState = node.handle
        if not self.suits(state):
            return "it is not in the partition, or lacks a feature"
        return self.over_quota or self.obstacle(state)

    def supply(self, node: Node) -> Supply:
        return self.units(node.handle)

    def units_held(self, replica: Replica) -> int:
        return int(replica.gpus) if self.gres == GPU else 0

    def suits(self, state: NodeState) -> bool:
        if self.partitions.isdisjoint(state.partitions) or (
            self.only_on and state.record.name not in self.only_on
        ):
            return False
        return not self.features or _has_features(state.record.features, self.features)

    def obstacle(self, state: NodeState) -> str | None:
        """What keeps it off a node that suits it, apart from a lack of cards, CPUs or memory."""
        if state.is_drained:
            return "it is drained"
        names = [it.name for it in state.reservations if it.is_active]
        if self.reservation and self.reservation not in names:
            return f"it is not in the reservation {self.reservation} now"
        ends = time.time() + (self.seconds or math.inf)
        for reservation in (it for it in state.reservations if it.is_maintenance or not self.reservation):
            if reservation.name == self.reservation:
                continue
            if reservation.is_active:
                return f"it is {describe_reservation(reservation)}"
            if reservation.starts < ends:
                return f"it is {describe_reservation(reservation)}, before the job's time limit"
        if not names and "maintenance" in state.flags:
            return "it is reserved for maintenance"
        if not state.reservations and "reserved" in state.flags:
            return "it is reserved"
        if state.owner not in (None, self.user):
            return f"{state.owner} has it to themselves"
        if self.whole_nodes and not state.is_idle:
            return "the job takes whole nodes, and others run there"
        if self.all_memory and state.memory_free_mib not in (None, state.memory_mib):
            return "the job takes all of a node's memory, and others have some"
        return None

    def units(self, state: NodeState) -> Supply:
        if not self.suits(state):
            return _NONE
        layout, use = state.layout, state.use
        if self.gres != GPU:
            total, taken = dict(layout.shares).get(self.gres, 0), dict(use.shares).get(self.gres, 0)
            each = int(layout.per_card(self.gres))
            if taken is None:
                return Supply(
                    total, total - each * (len(use.whole) + len(use.shared)), each * len(use.shared)
                )
            return Supply(total, total - each * len(use.whole) - taken)
        total = free = unsure = 0
        for index, unit in enumerate(layout.units):
            if self.type is None or self.type == unit.type:
                total += 1
                unsure += index in use.perhaps_shared
                free += index not in use.whole and index not in use.shared
        is_planned = self.is_new and state.planned_at is not None
        if is_planned and (state.planned_at or 0) < time.time() + (self.seconds or math.inf):
            unsure = free  # It starts there only if its priority is higher.
        return Supply(total, free - unsure, unsure)


def _has_features(features: str, wanted: str) -> bool:
    """Counts and brackets are about the job's nodes together, so any one node may do."""
    if re.search(r"[*(\[]", wanted):
        return True
    own, met, joiner = notation.items(features), True, "&"
    for word in re.split("([&|,])", wanted):  # Slurm reads from left to right.
        if word in ("&", "|", ","):
            joiner = word
        else:
            met = (met or word in own) if joiner == "|" else (met and word in own)
    return met
