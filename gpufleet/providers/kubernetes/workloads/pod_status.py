"""A pod's STATUS as kubectl shows it, and what keeps the pod from running."""

from gpufleet.providers.kubernetes.conventions import KUEUE_QUEUE_LABEL
from gpufleet.providers.kubernetes.objects import ContainerStatus, PodObject, Terminated
from gpufleet.providers.kubernetes.workloads.pending_reasons import read_scheduler_message
from gpufleet.sdk import Hindrance, HindranceKind, JobStatus

_STATUSES: dict[str, JobStatus] = {"Running": "running", "Succeeded": "succeeded", "Failed": "failed"}
_WAITING_KINDS: dict[str, HindranceKind] = {
    "ErrImagePull": "image",
    "ImagePullBackOff": "image",
    "ErrImageNeverPull": "image",
    "InvalidImageName": "image",
    "ImageInspectError": "image",
    "RegistryUnavailable": "image",
    "SignatureValidationFailed": "image",
    "CreateContainerConfigError": "setup",
    "CreateContainerError": "setup",
    "RunContainerError": "setup",
    "CrashLoopBackOff": "crash",
}


def pod_status(pod: PodObject) -> JobStatus:
    phase = pod.status.phase
    if pod.metadata.deletion_timestamp and phase not in ("Succeeded", "Failed"):
        return "terminating"
    if phase == "Pending":
        return "starting" if pod.spec.node_name else "queued"
    return _STATUSES.get(phase, "unknown")


def kubectl_status(pod: PodObject) -> str:
    state = pod.status
    if pod.metadata.deletion_timestamp:
        if state.reason == "NodeLost":
            return "Unknown"
        if state.phase not in ("Succeeded", "Failed"):
            return "Terminating"
    word = state.reason or state.phase
    unscheduled = None if pod.spec.node_name else state.condition("PodScheduled", "False")
    if unscheduled and unscheduled.reason == "SchedulingGated":
        word = unscheduled.reason
    if state.init_container_statuses and (initialising := _init_status(pod)):
        word = initialising
        if not state.condition("Initialized", "True"):
            return word
    return _containers_status(pod, word)


def _init_status(pod: PodObject) -> str | None:
    sidecars = {container.name for container in pod.spec.init_containers if container.is_sidecar}
    for position, container in enumerate(pod.status.init_container_statuses):
        ended, waiting = container.state.terminated, container.state.waiting
        if (ended and ended.exit_code == 0) or (container.name in sidecars and container.started):
            continue
        if ended:
            return f"Init:{_ending(ended)}"
        if waiting and waiting.reason not in ("", "PodInitializing"):
            return f"Init:{waiting.reason}"
        return f"Init:{position}/{len(pod.spec.init_containers)}"
    return None


def _containers_status(pod: PodObject, word: str) -> str:
    any_running, failure = False, None
    for container in reversed(pod.status.container_statuses):
        state = container.state
        if state.waiting and state.waiting.reason:
            word = state.waiting.reason
        elif state.terminated:
            word = _ending(state.terminated)
            failure = word if state.terminated.exit_code else failure
        elif container.ready and state.running:
            any_running = True
    if word != "Completed":
        return word
    if any_running and pod.status.condition("Ready", "True"):
        return "Running"
    # As newer servers do; 1.34 shows `Completed` even if a later container failed.
    return failure or ("NotReady" if any_running else word)


def _ending(ended: Terminated) -> str:
    return ended.reason or (f"Signal:{ended.signal}" if ended.signal else f"ExitCode:{ended.exit_code}")


def pod_hindrance(pod: PodObject) -> Hindrance | None:
    """For a pod that has not finished."""
    if not pod.spec.node_name:
        return _scheduling_hindrance(pod)
    for container in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if found := _container_trouble(container):
            unready = pod.status.condition("Ready", "False")
            since = unready.last_transition_time if unready else pod.status.start_time
            return Hindrance(kind=found[0], message=found[1], since=since)
    return None


def _scheduling_hindrance(pod: PodObject) -> Hindrance:
    created = pod.metadata.creation_timestamp
    if gates := ", ".join(gate.name for gate in pod.spec.scheduling_gates):
        queue = pod.metadata.labels.get(KUEUE_QUEUE_LABEL)
        message = awaiting_kueue(queue) if queue else f"held by the scheduling gate {gates}"
        return Hindrance(kind="admission", message=message, since=created)
    verdict = pod.status.condition("PodScheduled", "False")
    if verdict is None:
        return Hindrance(kind="placement", message="the scheduler has not looked at it yet", since=created)
    kind, message = read_scheduler_message(verdict.message or verdict.reason)
    return Hindrance(kind=kind, message=message, since=verdict.last_transition_time or created)


def awaiting_kueue(queue: str) -> str:
    return f"Kueue has not admitted it from the queue {queue}"


def _container_trouble(container: ContainerStatus) -> tuple[HindranceKind, str] | None:
    waiting, ended = container.state.waiting, container.state.terminated
    kind = _WAITING_KINDS.get(waiting.reason) if waiting else None
    if waiting and kind and kind != "crash":
        return kind, f"{waiting.reason}: {waiting.message}".removesuffix(": ")
    # Between two restarts, a crashing container shows as ended rather than as waiting.
    if kind or (ended and ended.exit_code and container.restart_count):
        last = ended or container.last_state.terminated
        how = f", last with exit code {last.exit_code} ({_ending(last)})" if last else ""
        return "crash", f"CrashLoopBackOff: container {container.name} keeps ending{how}"
    return None
