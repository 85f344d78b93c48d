"""Pods."""

from datetime import datetime

import msgspec

from gpufleet.providers.kubernetes.objects.common import Conditions, Fields, Named, Object
from gpufleet.providers.kubernetes.quantities import Quantities


class Resources(Fields, frozen=True):
    requests: Quantities = msgspec.field(default_factory=dict)
    limits: Quantities = msgspec.field(default_factory=dict)


class Port(Fields, frozen=True):
    name: str = ""
    container_port: int = 0


class Container(Fields, frozen=True):
    name: str = ""
    image: str | None = None
    restart_policy: str = ""
    resources: Resources = Resources()
    ports: tuple[Port, ...] = ()

    @property
    def is_sidecar(self) -> bool:
        """For an init container: whether it keeps running beside the others."""
        return self.restart_policy == "Always"


class Toleration(Fields, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Requirement(Fields, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class SelectorTerm(Fields, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Fields, frozen=True):
    node_selector_terms: tuple[SelectorTerm, ...] | None = None


class NodeAffinity(Fields, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class Affinity(Fields, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


class ClaimName(Named, frozen=True):
    resource_claim_name: str | None = None


class PodSpec(Fields, frozen=True):
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: Quantities | None = None
    priority: int = 0
    node_selector: dict[str, str] | None = None
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[ClaimName, ...] = ()


class Waiting(Fields, frozen=True):
    reason: str = ""
    message: str = ""


class Terminated(Fields, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    signal: int = 0
    finished_at: datetime | None = None


class ContainerState(Fields, frozen=True):
    waiting: Waiting | None = None
    running: Fields | None = None
    terminated: Terminated | None = None


class ContainerStatus(Named, frozen=True):
    ready: bool = False
    started: bool = False
    restart_count: int = 0
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()

    @property
    def has_started(self) -> bool:
        return bool(self.state.running or self.state.terminated or self.last_state.terminated)


class PodState(Conditions, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str = msgspec.field(default="", name="podIP")
    start_time: datetime | None = None
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimName, ...] = ()
    extended_resource_claim_status: ClaimName | None = None


class PodObject(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodState = PodState()
