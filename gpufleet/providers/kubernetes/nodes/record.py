"""The `Node` record of a Kubernetes node: its health, its cards, and what is left on it."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import msgspec

from gpufleet.providers.kubernetes.conventions import (
    CLAIMED_CARDS,
    CORDON_TAINT,
    INSTANCE_TYPE_KEYS,
    REGION_KEYS,
    SPOT_LABELS,
    NodeHandle,
)
from gpufleet.providers.kubernetes.nodes.cards import GpuAssignment, Holder, Layout
from gpufleet.providers.kubernetes.nodes.dra import DeviceCard, Devices
from gpufleet.providers.kubernetes.nodes.hardware import Hardware, first
from gpufleet.providers.kubernetes.objects import NodeObject
from gpufleet.providers.kubernetes.resources import GIB
from gpufleet.providers.kubernetes.workloads.pods import Exporter, Pod
from gpufleet.sdk import CardState, Gpu, Node, NodeStatus, Room, Slice, Supply
from gpufleet.sdk.catalog import rate_for
from gpufleet.sdk.text import counted

_DOWN_TAINTS = frozenset(
    f"node.kubernetes.io/{name}" for name in ("not-ready", "unreachable", "out-of-service")
)
_LEAVING_TAINTS = frozenset({"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"})
_BAD_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


class Health(NamedTuple):
    status: NodeStatus
    idle: CardState  # the state of a card that nobody holds
    reason: str | None = None
    since: datetime | None = None


def _read_health(node: NodeObject) -> Health:
    ready = node.status.condition("Ready")
    taints = [taint for taint in node.spec.taints if taint.repels and not taint.marks_gpus]
    keys = {taint.key for taint in taints}
    if ready and ready.status != "True":
        cause = ready.message or ready.reason or f"its Ready condition is {ready.status}"
        return Health("down", "unavailable", f"not ready: {cause}", ready.last_transition_time)
    if down := keys & _DOWN_TAINTS:
        return Health("down", "unavailable", f"taint {min(down)}")
    if node.metadata.deletion_timestamp or keys & _LEAVING_TAINTS:
        since = node.metadata.deletion_timestamp
        return Health("terminating", "unavailable", "being removed from the cluster", since)
    if node.spec.unschedulable or CORDON_TAINT in keys:
        return Health("cordoned", "unavailable", "cordoned")
    if taints:
        return Health("ready", "unavailable", f"reserved by taint {', '.join(map(str, taints))}")
    if ready is None:
        return Health("unknown", "unknown", "its kubelet has not reported yet")
    return Health("ready", "free")


def _kubectl_status(node: NodeObject) -> str:
    ready = node.status.condition("Ready")
    word = "Unknown" if ready is None else "Ready" if ready.status == "True" else "NotReady"
    return f"{word},SchedulingDisabled" if node.spec.unschedulable else word


class Machine(NamedTuple):
    """A node's own properties, without its pods."""

    item: NodeObject
    allocatable: Mapping[str, float]
    hardware: Hardware
    devices: Devices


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
    labels, health = item.metadata.labels, _read_health(item)
    uncertainty = _uncertainty(hardware, occupancy)
    cards = _cards(machine._replace(hardware=hardware), occupancy, health, uncertainty)
    room = None if occupancy.gaps.pods else _room(machine.allocatable, occupancy.pods)
    rate = rate_for(hardware.model, rates) if cards else None
    pressures = [name for name in _BAD_CONDITIONS if item.status.condition(name, "True")]
    fault = "; ".join([*_card_faults(hardware, uncertainty), *pressures])
    notes = [health.reason, fault, uncertainty, *_notes(hardware, occupancy, room)]
    addresses = {address.type: address.address for address in reversed(item.status.addresses)}
    return Node(
        provider=provider,
        key=item.metadata.name,
        name=item.metadata.name,
        status=health.status,
        raw_status=_kubectl_status(item),
        reason="; ".join(filter(None, notes)) or None,
        fault=fault if fault and health.status != "down" else None,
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
        created_at=item.metadata.creation_timestamp,
        handle=ListedNode(
            resource=hardware.resource,
            device_class=hardware.device_class,
            model_label=hardware.model_label,
            taints=item.spec.taints,
            allocatable=machine.allocatable,
            supplies=dict(_supplies(machine, occupancy, uncertainty)),
            hardware=hardware,
            holders=occupancy.holders,
            exporter=next((pod.exporter for pod in occupancy.pods if pod.exporter), None),
        ),
    )


def _with_hidden_devices(hardware: Hardware, occupancy: Occupancy) -> Hardware:
    """A node with no sign of GPUs may still have some, if its pods claim devices that cannot be read."""
    if hardware.count == 0 and occupancy.gaps.slices and any(pod.claims for pod in occupancy.pods):
        return msgspec.structs.replace(hardware, count=None, unadvertised=True)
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
    cards = layout.cards(idle, down=health.status == "down" or (hardware.unadvertised and not uncertainty))
    return tuple(map(partial(_with_device, hardware), cards, devices)) if hardware.device_class else cards


def _with_device(hardware: Hardware, card: Gpu, device: DeviceCard) -> Gpu:
    return Gpu(
        index=card.index,
        state="unavailable" if device.fault else card.state,
        model=None if device.model == hardware.model else device.model,
        jobs=card.jobs,
        memory_gib=device.memory_gib,
        uuid=device.uuid,
        fault=device.fault,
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
    for resource in machine.hardware.units:
        total = int(machine.allocatable.get(resource, 0))
        held = sum(count for pod in occupancy.pods for name, count in pod.accelerators if name == resource)
        yield resource, Supply(total, 0, max(0, total - held)) if uncertainty else Supply(total, total - held)
    if machine.hardware.device_class or (machine.hardware.unadvertised and uncertainty):
        cards = _cards(machine, occupancy, Health("ready", "free"), uncertainty)
        states = [card.state for card in cards or ()]
        yield CLAIMED_CARDS, Supply(machine.hardware.count, states.count("free"), states.count("unknown"))


def _room(allocatable: Mapping[str, float], pods: Sequence[Pod]) -> Room:
    cpus, memory, slots = (allocatable.get(name) for name in ("cpu", "memory", "pods"))
    return Room(
        cpus=None if cpus is None else max(0, round(cpus - sum(pod.cpus for pod in pods), 3)),
        memory_gib=None if memory is None else max(0, memory / GIB - sum(pod.memory_gib for pod in pods)),
        replicas=None if slots is None else max(0, int(slots) - len(pods)),
    )


def _card_faults(hardware: Hardware, uncertainty: str | None) -> Iterator[str]:
    if hardware.lost:
        yield f"{hardware.lost} of {counted(hardware.count or 0, 'GPU')} unhealthy: not allocatable"
    if hardware.unadvertised and not uncertainty:
        yield "no GPU is advertised: the driver or device plugin is not ready"


def _notes(hardware: Hardware, occupancy: Occupancy, room: Room | None) -> Iterator[str]:
    if hardware.count is None and not hardware.unadvertised:
        yield "the number of physical cards cannot be derived"
    if hardware.split:
        yield f"{counted(hardware.split, 'GPU')} split into slices"
    evictable = {(pod.namespace, pod.name) for pod in occupancy.pods if pod.preemptible}
    if held := sum(one.units * one.unit.fraction for one in occupancy.holders if one.pod in evictable):
        yield f"{counted(round(held, 2), 'GPU')} held by preemptible pods"
    if room and hardware.count != 0:
        left = {"CPU": room.cpus, "memory": room.memory_gib, "pod slots": room.replicas}
        yield from (f"no {name} left" for name, amount in left.items() if amount == 0)
