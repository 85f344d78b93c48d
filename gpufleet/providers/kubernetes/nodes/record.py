"""The `Node` record of a Kubernetes node: its health, its cards, and what is left on it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.providers.kubernetes.conventions import (
    CLAIMED_CARDS,
    INSTANCE_TYPE_KEYS,
    REGION_KEYS,
    SPOT_LABELS,
    NodeHandle,
)
from gpufleet.providers.kubernetes.nodes.cards import LOST, GpuAssignment, Holder, Layout
from gpufleet.providers.kubernetes.nodes.dra import DeviceCard, Devices
from gpufleet.providers.kubernetes.nodes.hardware import Hardware
from gpufleet.providers.kubernetes.nodes.health import Health, kubectl_status
from gpufleet.providers.kubernetes.nodes.holders import card_memory
from gpufleet.providers.kubernetes.nodes.labels import PRODUCT, first, vgpu_gib
from gpufleet.providers.kubernetes.nodes.registers import RegisteredCard
from gpufleet.providers.kubernetes.objects import NodeObject
from gpufleet.providers.kubernetes.resources import GIB, NVIDIA_GPU
from gpufleet.providers.kubernetes.workloads.pods import Exporter, Pod
from gpufleet.sdk import Gpu, Node, Room, Slice, Supply
from gpufleet.sdk.catalog import rate_for, spec, with_rates
from gpufleet.sdk.text import counted

_NODE_ACTIONS = {False: frozenset({"cordon", "drain"}), True: frozenset({"cordon", "drain", "uncordon"})}
_HEALTHY = Health("ready", "free")


class Machine(NamedTuple):
    """A node's own properties, without its pods."""

    item: NodeObject
    allocatable: Mapping[str, float]
    hardware: Hardware
    devices: Devices
    health: Health


class Gaps(NamedTuple):
    """For each list that GPU counts depend on: why it is incomplete, or None if it is complete."""

    pods: str | None = None
    claims: str | None = None
    slices: str | None = None
    pods_arriving: bool = False


class Occupancy(NamedTuple):
    """What runs on a node, as far as the user may see."""

    pods: Sequence[Pod]  # the unfinished ones
    holders: tuple[Holder, ...]
    assignment: GpuAssignment
    gaps: Gaps


class ListedNode(NodeHandle, frozen=True, kw_only=True):
    """`Node.handle` of a listed node. It adds what is needed to match readings to cards."""

    hardware: Hardware
    holders: tuple[Holder, ...]
    exporter: Exporter | None


def node_record(provider: str, machine: Machine, occupancy: Occupancy, rates: Mapping[str, float]) -> Node:
    item, hardware = machine.item, _with_hidden_devices(machine.hardware, occupancy)
    labels, health = item.metadata.labels, machine.health
    uncertainty = _uncertainty(hardware, occupancy)
    cards = _cards(machine._replace(hardware=hardware), occupancy, health, uncertainty)
    room = None if occupancy.gaps.pods else _room(machine.allocatable, occupancy.pods)
    rate = rate_for(hardware.model, rates) if cards else None
    fault = "; ".join([*_card_faults(hardware, cards or (), uncertainty), *health.faults])
    notes = [health.reason, fault, uncertainty, *_notes(hardware, labels, occupancy, room)]
    info, leftovers = item.status.node_info, [holder.room for holder in occupancy.holders if holder.room > 0]
    if hardware.register and hardware.count:
        leftovers += Layout(hardware, occupancy.holders, occupancy.assignment).leftovers()
    addresses = {address.type: address.address for address in reversed(item.status.addresses)}
    node = Node(
        provider=provider,
        key=item.metadata.name,
        name=item.metadata.name,
        status=health.status,
        raw_status=kubectl_status(item),
        reason="; ".join(filter(None, notes)) or None,
        fault=fault if fault and health.status != "down" else None,
        unfit=health.unfit,
        any_card=True,
        status_since=health.since,
        gpu_model=hardware.model,
        cards=cards,
        slices=tuple(_slices(hardware, occupancy.holders, known=uncertainty is None)),
        room=room,
        cost_per_hour=None if rate is None else round(rate * len(cards or ()), 6),
        cost_source=None if rate is None else "rate",
        instance_type=first(labels, *INSTANCE_TYPE_KEYS),
        region=first(labels, *REGION_KEYS),
        spot=any(labels.get(key) == value for key, value in SPOT_LABELS.items()),
        address=first(addresses, "InternalIP", "ExternalIP", "Hostname"),
        labels=labels,
        uid=item.metadata.uid or None,
        provider_id=item.spec.provider_id or None,
        boot_id=info.boot_id or None,
        system_uuid=info.system_uuid or None,
        machine_id=info.machine_id or None,
        actions=_NODE_ACTIONS[item.spec.unschedulable],
        created_at=item.metadata.creation_timestamp,
        handle=ListedNode(
            resource=hardware.resource,
            device_class=hardware.device_class,
            model_label=hardware.model_label,
            taints=item.spec.taints,
            allocatable=machine.allocatable,
            supplies=dict(_supplies(machine, occupancy, uncertainty)),
            leftovers=() if uncertainty else tuple(leftovers),
            card_memory=card_memory(hardware),
            shares_by_part=hardware.register is not None,
            runtime_handlers=tuple([handler.name for handler in item.status.runtime_handlers]),
            hardware=hardware,
            holders=occupancy.holders,
            exporter=next((pod.exporter for pod in occupancy.pods if pod.exporter), None),
        ),
    )
    return with_rates(node, rates) if node.is_mixed else node


def _with_hidden_devices(hardware: Hardware, occupancy: Occupancy) -> Hardware:
    """A node with no sign of GPUs may still have some, if its pods claim devices that cannot be read."""
    if hardware.count == 0 and occupancy.gaps.slices and any(pod.claims for pod in occupancy.pods):
        return replace(hardware, count=None, unadvertised=True)
    return hardware


def _uncertainty(hardware: Hardware, occupancy: Occupancy) -> str | None:
    """Why a card with no visible holder may still be in use. None if it is surely free."""
    if hardware.unadvertised:
        return occupancy.gaps.slices
    if hardware.device_class:
        return occupancy.gaps.claims
    return occupancy.gaps.pods if hardware.units else None


def _cards(
    machine: Machine, occupancy: Occupancy, health: Health, uncertainty: str | None
) -> tuple[Gpu, ...] | None:
    hardware, devices = machine.hardware, machine.devices.cards
    if not hardware.count:
        return None if hardware.count is None else ()
    assignment = occupancy.assignment
    if hardware.device_class:
        assignment = GpuAssignment(split=frozenset(index for index, card in enumerate(devices) if card.split))
    layout = Layout(hardware, occupancy.holders, assignment)
    idle = "unknown" if uncertainty and health.idle == "free" else health.idle
    down = health.status == "down" or (hardware.unadvertised and not uncertainty)
    cards = layout.cards(idle, down=down, healthy=health.unfit is None)
    if hardware.register:
        registered = hardware.register.cards
        return (*map(partial(_with_entry, registered[0]), cards, registered), *cards[len(registered) :])
    return tuple(map(partial(_with_device, hardware), cards, devices)) if hardware.device_class else cards


def _with_entry(first_entry: RegisteredCard, card: Gpu, entry: RegisteredCard) -> Gpu:
    if entry.type == first_entry.type:
        return replace(card, uuid=entry.id)
    known = spec(entry.model)
    return replace(card, uuid=entry.id, model=entry.model, memory_gib=known.memory_gib if known else None)


def _with_device(hardware: Hardware, card: Gpu, device: DeviceCard) -> Gpu:
    return Gpu(
        index=card.index,
        state="unavailable" if device.fault else card.state,
        model=None if device.model == hardware.model else device.model,
        jobs=card.jobs,
        memory_gib=device.memory_gib,
        uuid=device.uuid,
        fault=device.fault,
        reserved=card.reserved and not device.fault,
    )


def _slices(hardware: Hardware, holders: Sequence[Holder], *, known: bool) -> Iterator[Slice]:
    for name, total in hardware.slices.items():
        held = [holder for holder in holders if holder.unit.slice == name]
        # One device can serve several pods.
        used = sum(holder.units for holder in held if not holder.repeated)
        yield Slice(name=name, total=total, used=used if known else None)


def _supplies(
    machine: Machine, occupancy: Occupancy, uncertainty: str | None
) -> Iterator[tuple[str, Supply]]:
    """The free units of each resource, for a pod that tolerates the node's taints."""
    hardware = machine.hardware
    for resource in hardware.units:
        total = int(min(machine.allocatable.get(resource, 0), hardware.limits.get(resource, math.inf)))
        held = sum(count for pod in occupancy.pods for name, count in pod.accelerators if name == resource)
        if hardware.register and resource == hardware.register.resource:
            states = [card.state for card in _cards(machine, occupancy, _HEALTHY, uncertainty) or ()]
            yield resource, Supply(len(states) - hardware.lost, states.count("free"), states.count("unknown"))
            continue
        if resource == NVIDIA_GPU:  # Fractions whose reservation pod is still to come.
            held += sum(holder.pod is None and bool(holder.sharers) for holder in occupancy.holders)
        yield resource, Supply(total, 0, max(0, total - held)) if uncertainty else Supply(total, total - held)
    if machine.hardware.device_class or (machine.hardware.unadvertised and uncertainty):
        cards = _cards(machine, occupancy, _HEALTHY, uncertainty)
        states = [card.state for card in cards or ()]
        yield CLAIMED_CARDS, Supply(machine.hardware.count, states.count("free"), states.count("unknown"))


def _room(allocatable: Mapping[str, float], pods: Sequence[Pod]) -> Room:
    cpus, memory, slots = (allocatable.get(name) for name in ("cpu", "memory", "pods"))
    return Room(
        cpus=None if cpus is None else max(0, round(cpus - sum(pod.cpus for pod in pods), 3)),
        memory_gib=None if memory is None else max(0, memory / GIB - sum(pod.memory_gib for pod in pods)),
        replicas=None if slots is None else max(0, int(slots) - len(pods)),
    )


def _card_faults(hardware: Hardware, cards: Sequence[Gpu], uncertainty: str | None) -> Iterator[str]:
    if hardware.lost:
        causes = ", ".join(dict.fromkeys(card.fault for card in cards if card.fault and card.fault != LOST))
        total = counted(hardware.count or 0, "GPU")
        yield f"{hardware.lost} of {total} unhealthy: {causes or 'not allocatable'}"
    if hardware.unadvertised and not uncertainty:
        yield "no GPU is advertised: the driver or device plugin is not ready"


def _notes(
    hardware: Hardware, labels: Mapping[str, str], occupancy: Occupancy, room: Room | None
) -> Iterator[str]:
    if hardware.count is None and (hardware.doubt or not hardware.unadvertised):
        why = f": {hardware.doubt}" if hardware.doubt else ""
        yield f"the number of physical cards cannot be derived{why}"
    if size := vgpu_gib(labels.get(PRODUCT, "")):
        yield f"each GPU is a vGPU of {size} GiB"
    if hardware.uncounted:
        yield f"{', '.join(hardware.uncounted)} is not counted"
    if unused := sum(holder.room == 1 for holder in occupancy.holders):
        yield f"{counted(unused, 'GPU')} reserved for fractions that no pod has"
    if hardware.split:
        yield f"{counted(hardware.split, 'GPU')} split into slices"
    evictable = {(pod.namespace, pod.name) for pod in occupancy.pods if pod.preemptible}
    if held := sum(one.units * one.unit.fraction for one in occupancy.holders if one.pod in evictable):
        yield f"{counted(round(held, 2), 'GPU')} held by preemptible pods"
    if room and hardware.count != 0:
        left = {"CPU": room.cpus, "memory": room.memory_gib, "pod slots": room.replicas}
        yield from (f"no {name} left" for name, amount in left.items() if amount == 0)
