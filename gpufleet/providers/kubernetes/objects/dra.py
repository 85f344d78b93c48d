"""Dynamic Resource Allocation: the devices that nodes offer, and the claims on them."""

from collections.abc import Mapping
from typing import Any

from gpufleet.providers.kubernetes.conventions import Taint
from gpufleet.providers.kubernetes.objects.common import Fields, Named, Object, Reference


class Device(Named, frozen=True):
    attributes: Mapping[str, Mapping[str, Any]] = {}
    capacity: Mapping[str, Mapping[str, Any]] = {}
    taints: tuple[Taint, ...] = ()
    basic: "Device | None" = None  # v1beta1 nests the fields here


class DevicePool(Named, frozen=True):
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Fields, frozen=True):
    driver: str = ""
    node_name: str = ""
    pool: DevicePool = DevicePool()
    devices: tuple[Device, ...] | None = None


class SliceObject(Object, frozen=True):
    spec: SliceSpec = SliceSpec()


class DeviceRequest(Fields, frozen=True):
    device_class_name: str = ""
    allocation_mode: str = ""
    count: int = 1
    exactly: "DeviceRequest | None" = None  # v1beta1 has its fields on the request itself
    first_available: "tuple[DeviceRequest, ...]" = ()


class AllocatedDevice(Fields, frozen=True):
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool | None = None


class ClaimDevices(Fields, frozen=True):
    requests: tuple[DeviceRequest, ...] | None = None
    results: tuple[AllocatedDevice, ...] = ()


class ClaimPart(Fields, frozen=True):
    devices: ClaimDevices = ClaimDevices()


class ClaimState(Fields, frozen=True):
    allocation: ClaimPart = ClaimPart()
    reserved_for: tuple[Reference, ...] = ()


class ClaimObject(Object, frozen=True):
    spec: ClaimPart = ClaimPart()
    status: ClaimState = ClaimState()
