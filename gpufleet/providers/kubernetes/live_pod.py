"""One pod, fetched for its log or a command in it, with the state of each container."""

from gpufleet.providers.kubernetes.conventions import DEFAULT_CONTAINER
from gpufleet.providers.kubernetes.objects import ContainerStatus, PodObject
from gpufleet.sdk import ProviderError


class LivePod(PodObject, frozen=True):
    def choose_container(self, wanted: str | None) -> str:
        """As kubectl does: the one named, else the one that the pod prefers, else its first."""
        spec = self.spec
        names = [each.name for each in (*spec.containers, *spec.init_containers, *spec.ephemeral_containers)]
        if not names or (wanted and wanted not in names):
            raise ProviderError(
                f"Pod {self.metadata.name} has no container '{wanted}'", f"Choose one of: {', '.join(names)}."
            )
        preferred = wanted or self.metadata.annotations.get(DEFAULT_CONTAINER, "")
        return preferred if preferred in names else names[0]

    def container(self, name: str) -> ContainerStatus:
        known = self.status.container_statuses + self.status.init_container_statuses
        known += self.status.ephemeral_container_statuses
        return next((each for each in known if each.name == name), ContainerStatus(name=name))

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
