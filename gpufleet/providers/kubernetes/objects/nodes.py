"""Nodes."""

import msgspec

from gpufleet.providers.kubernetes.conventions import Taint
from gpufleet.providers.kubernetes.objects.common import Conditions, Fields, Object
from gpufleet.providers.kubernetes.quantities import Quantities


class NodeSpec(Fields, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class Address(Fields, frozen=True):
    type: str = ""
    address: str = ""


class NodeState(Conditions, frozen=True):
    capacity: Quantities = msgspec.field(default_factory=dict)
    allocatable: Quantities = msgspec.field(default_factory=dict)
    addresses: tuple[Address, ...] = ()


class NodeObject(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeState = NodeState()
