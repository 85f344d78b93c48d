"""The little of a pod that logs and exec need: its containers, and how far each has got."""

from urllib.parse import quote

from msgspec import Struct

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError
from gpufleet.providers.kubernetes.api.client import Client
from gpufleet.providers.kubernetes.conventions import DEFAULT_CONTAINER


class _Shape(Struct, frozen=True, rename="camel"):
    pass


class _Phase(_Shape, frozen=True):
    reason: str = ""
    exit_code: int = 0


class _State(_Shape, frozen=True):
    waiting: _Phase | None = None
    running: _Phase | None = None
    terminated: _Phase | None = None


class ContainerStatus(_Shape, frozen=True):
    name: str
    restart_count: int = 0
    state: _State = _State()
    last_state: _State = _State()

    @property
    def has_started(self) -> bool:
        return bool(self.state.running or self.state.terminated or self.last_state.terminated)


class _Container(_Shape, frozen=True):
    name: str
    restart_policy: str = ""


class _Metadata(_Shape, frozen=True):
    name: str
    uid: str = ""
    annotations: dict[str, str] | None = None


class _Spec(_Shape, frozen=True):
    containers: tuple[_Container, ...]
    init_containers: tuple[_Container, ...] = ()
    ephemeral_containers: tuple[_Container, ...] = ()
    restart_policy: str = "Always"


class _Status(_Shape, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    ephemeral_container_statuses: tuple[ContainerStatus, ...] = ()


class PodState(_Shape, frozen=True):
    metadata: _Metadata
    spec: _Spec
    status: _Status = _Status()

    def choose_container(self, wanted: str | None) -> str:
        """As kubectl does: the one named, else the one that the pod prefers, else its first."""
        spec = self.spec
        names = [each.name for each in (*spec.containers, *spec.init_containers, *spec.ephemeral_containers)]
        if not names or (wanted and wanted not in names):
            raise ProviderError(
                f"Pod {self.metadata.name} has no container '{wanted}'", f"Choose one of: {', '.join(names)}."
            )
        preferred = wanted or (self.metadata.annotations or {}).get(DEFAULT_CONTAINER, "")
        return preferred if preferred in names else names[0]

    def container(self, name: str) -> ContainerStatus:
        status = self.status
        known = (
            *status.container_statuses,
            *status.init_container_statuses,
            *status.ephemeral_container_statuses,
        )
        return next((each for each in known if each.name == name), ContainerStatus(name))

    def has_ended(self, name: str) -> bool:
        """Whether the container will never run again. A sidecar can keep the pod itself running."""
        if self.status.phase in ("Succeeded", "Failed"):
            return True
        ended = self.container(name).state.terminated
        policy = self._restart_policy(name)
        return ended is not None and (policy == "Never" or (policy == "OnFailure" and ended.exit_code == 0))

    def why_not_running(self, name: str) -> str:
        for setup in self.status.init_container_statuses:
            ended = setup.state.terminated or setup.last_state.terminated
            if ended and ended.exit_code:
                return f"init container {setup.name} exited with code {ended.exit_code}"
        state = self.container(name).state
        phase = state.waiting or state.terminated
        return self.status.reason or (phase.reason if phase else "") or self.status.phase

    def _restart_policy(self, name: str) -> str:
        for container in self.spec.containers:
            if container.name == name:
                return container.restart_policy or self.spec.restart_policy
        for container in self.spec.init_containers:
            if container.name == name:
                return container.restart_policy or self.spec.restart_policy.replace("Always", "OnFailure")
        return "Never"


def pod_path(namespace: str, pod: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(pod, safe='')}"


def read_pod(client: Client, path: str, deadline: Deadline) -> PodState:
    return client.get(path, PodState, deadline)
