"""The `Node` record of a Kubernetes node."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpufleet.providers.kubernetes.conventions import CLAIMED_CARDS, INSTANCE_TYPE_KEYS, NodeHandle
from gpufleet.providers.kubernetes.nodes import labels as read
from gpufleet.providers.kubernetes.nodes.cards import Holder, Layout, Sighting
from gpufleet.providers.kubernetes.nodes.dra import DeviceCard, Devices
from gpufleet.providers.kubernetes.nodes.hardware import Hardware
from gpufleet.providers.kubernetes.nodes.health import Health, kubectl_status, pressures, read_health
from gpufleet.providers.kubernetes.objects.nodes import NodeObject
from gpufleet.providers.kubernetes.quantities import GIB
from gpufleet.providers.kubernetes.workloads.pods import Exporter, Pod
from gpufleet.sdk import Gpu, Node, Room, Slice, Supply
from gpufleet.sdk.catalog import rate_for
from gpufleet.sdk.text import counted


class Machine(NamedTuple):
    """A node apart from what runs on it."""

    item: NodeObject
    allocatable: Mapping[str, float]
    hardware: Hardware
    devices: Devices


class Occupancy(NamedTuple):
    """What runs on a node, as far as the user may see."""

    pods: Sequence[Pod]  # the unfinished ones
    holders: tuple[Holder, ...]
    sighting: Sighting
    pods_unknown: str | None  # why there may be more pods than these
    claims_unknown: str | None
    slices_unknown: str | None


class ListedNode(NodeHandle, frozen=True, kw_only=True):
    """The handle, with what it takes to tie a reading to a card."""

    hardware: Hardware
    holders: tuple[Holder, ...]
    exporter: Exporter | None


def node_record(provider: str, machine: Machine, occupancy: Occupancy, rates: Mapping[str, float]) -> Node:
    item, hardware = machine.item, _counted(machine.hardware, occupancy)
    labels, health = item.metadata.labels, read_health(item)
    doubt = _doubt(hardware, occupancy)
    cards = _cards(machine._replace(hardware=hardware), occupancy, health, doubt)
    room = None if occupancy.pods_unknown else _room(machine.allocatable, occupancy.pods)
    rate = rate_for(hardware.model, rates) if cards else None
    fault = "; ".join([*_card_faults(hardware, doubt), *pressures(item)])
    notes = [health.reason, fault, doubt, *_notes(hardware, occupancy, room)]
    addresses = {address.type: address.address for address in reversed(item.status.addresses)}
    return Node(
        provider=provider,
        key=item.metadata.name,
        name=item.metadata.name,
        status=health.status,
        raw_status=kubectl_status(item),
        reason="; ".join(filter(None, notes)) or None,
        fault=fault if fault and health.status != "down" else None,
        status_since=health.since,
        gpu_model=hardware.model,
        cards=cards,
        slices=tuple(_slices(hardware, occupancy.holders, known=doubt is None)),
        room=room,
        cost_per_hour=None if rate is None else round(rate * len(cards or ()), 6),
        cost_source=None if rate is None else "rate",
        instance_type=read.first(labels, *INSTANCE_TYPE_KEYS),
        region=read.first(labels, *read.REGION_KEYS),
        spot=read.is_spot(labels),
        address=read.first(addresses, "InternalIP", "ExternalIP", "Hostname"),
        labels=labels,
        created_at=item.metadata.creation_timestamp,
        handle=ListedNode(
            resource=hardware.resource,
            device_class=hardware.device_class,
            model_label=hardware.model_label,
            taints=item.spec.taints,
            allocatable=machine.allocatable,
            supplies=dict(_supplies(machine, occupancy, doubt)),
            hardware=hardware,
            holders=occupancy.holders,
            exporter=next((pod.exporter for pod in occupancy.pods if pod.exporter), None),
        ),
    )


def _counted(hardware: Hardware, occupancy: Occupancy) -> Hardware:
    """A node with no sign of GPUs may still have some, if its pods claim devices that cannot be read."""
    if hardware.count == 0 and occupancy.slices_unknown and any(pod.claims for pod in occupancy.pods):
        return msgspec.structs.replace(hardware, count=None, unadvertised=True)
    return hardware


def _doubt(hardware: Hardware, occupancy: Occupancy) -> str | None:
    """Why a card that nobody is seen to hold may yet not be free."""
    if hardware.unadvertised:
        return occupancy.slices_unknown
    if hardware.device_class:
        return occupancy.claims_unknown
    return occupancy.pods_unknown if hardware.units else None


def _cards(
    machine: Machine, occupancy: Occupancy, health: Health, doubt: str | None
) -> tuple[Gpu, ...] | None:
    hardware, devices = machine.hardware, machine.devices.cards
    if not hardware.count:
        return None if hardware.count is None else ()
    sighting = occupancy.sighting
    if hardware.device_class:
        sighting = Sighting(split=frozenset(index for index, card in enumerate(devices) if card.split))
    layout = Layout(hardware, occupancy.holders, sighting)
    idle = "unknown" if doubt and health.idle == "free" else health.idle
    cards = layout.cards(idle, down=health.status == "down" or (hardware.unadvertised and not doubt))
    if hardware.device_class:
        return tuple(_described(card, device, hardware) for card, device in zip(cards, devices, strict=True))
    return cards


def _described(card: Gpu, device: DeviceCard, hardware: Hardware) -> Gpu:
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


def _supplies(machine: Machine, occupancy: Occupancy, doubt: str | None) -> Iterator[tuple[str, Supply]]:
    """What is left for a pod that the node's taints let in."""
    for resource in machine.hardware.units:
        total = int(machine.allocatable.get(resource, 0))
        held = sum(count for pod in occupancy.pods for name, count in pod.accelerators if name == resource)
        yield resource, Supply(total, 0, max(0, total - held)) if doubt else Supply(total, total - held)
    if machine.hardware.device_class or (machine.hardware.unadvertised and doubt):
        cards = _cards(machine, occupancy, Health("ready", "free"), doubt)
        states = [card.state for card in cards or ()]
        yield CLAIMED_CARDS, Supply(machine.hardware.count, states.count("free"), states.count("unknown"))


def _room(allocatable: Mapping[str, float], pods: Sequence[Pod]) -> Room:
    cpus, memory, slots = (allocatable.get(name) for name in ("cpu", "memory", "pods"))
    return Room(
        cpus=None if cpus is None else max(0, round(cpus - sum(pod.cpus for pod in pods), 3)),
        memory_gib=None if memory is None else max(0, memory / GIB - sum(pod.memory_gib for pod in pods)),
        replicas=None if slots is None else max(0, int(slots) - len(pods)),
    )


def _card_faults(hardware: Hardware, doubt: str | None) -> Iterator[str]:
    if hardware.lost:
        yield f"{hardware.lost} of {counted(hardware.count or 0, 'GPU')} unhealthy: not allocatable"
    if hardware.unadvertised and not doubt:
        yield "no GPU is advertised: the driver or device plugin is not ready"


def _notes(hardware: Hardware, occupancy: Occupancy, room: Room | None) -> Iterator[str]:
    if hardware.count is None and not hardware.unadvertised:
        yield "the number of physical cards cannot be derived"
    if hardware.split:
        yield f"{counted(hardware.split, 'GPU')} split into slices"
    evictable = {(pod.namespace, pod.name) for pod in occupancy.pods if pod.preemptible}
    if held := sum(
        holder.units * holder.unit.fraction for holder in occupancy.holders if holder.pod in evictable
    ):
        yield f"{counted(round(held, 2), 'GPU')} held by preemptible pods"
    if room and hardware.count != 0:
        left = {"CPU": room.cpus, "memory": room.memory_gib, "pod slots": room.replicas}
        yield from (f"no {name} left" for name, amount in left.items() if amount == 0)
