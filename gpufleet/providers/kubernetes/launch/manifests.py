"""The Job of a launch, and the objects that it owns."""

import json
import math
from collections.abc import Iterator

from gpufleet.providers.kubernetes.conventions import KUEUE_PREFIX, LAUNCH_ID_LABEL
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.names import Names
from gpufleet.sdk import RegistryLogin, Secret, Task


def job(task: Task, names: Names, pod: Json) -> Json:
    """The Job carries the pod's labels and annotations. Kueue's labels go on it alone."""
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    pod_labels = {key: value for key, value in labels.items() if not key.startswith(KUEUE_PREFIX)}
    spec: Json = {"backoffLimit": 0}
    if task.nodes > 1:
        spec |= {"completionMode": "Indexed", "completions": task.nodes, "parallelism": task.nodes}
    if task.lease_seconds:
        spec["activeDeadlineSeconds"] = task.lease_seconds
    spec["template"] = {"metadata": {"labels": pod_labels, "annotations": annotations}, "spec": pod["spec"]}
    metadata = {
        "name": names.job,
        "namespace": names.namespace,
        "labels": labels,
        "annotations": dict(annotations),
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def dependents(task: Task, names: Names, device_class: str | None) -> Iterator[Json]:
    if task.secrets:
        yield owned("v1", "Secret", names.secrets, names, immutable=True, stringData=dict(task.secrets))
    if task.registry:
        login = {".dockerconfigjson": _docker_config(task.registry)}
        yield owned(
            "v1", "Secret", names.registry, names, type="kubernetes.io/dockerconfigjson", stringData=login
        )
    if task.nodes > 1:
        selector = {LAUNCH_ID_LABEL: names.launch_id}
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
        yield owned("v1", "Service", names.service, names, spec=headless)
    if device_class:
        request = {
            "name": "gpus",
            "exactly": {"deviceClassName": device_class, "count": math.ceil(task.gpus)},
        }
        claim = {"spec": {"devices": {"requests": [request]}}}
        yield owned("resource.k8s.io/v1", "ResourceClaimTemplate", names.gpu_claim, names, spec=claim)


def owned(api_version: str, kind: str, name: str, names: Names, **fields: object) -> Json:
    """The reference to the Job is added when it is sent, since the Job has no UID before."""
    metadata = {"name": name, "namespace": names.namespace, "labels": {LAUNCH_ID_LABEL: names.launch_id}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def _docker_config(login: RegistryLogin) -> Secret:
    server = login.server or "docker.io"
    return Secret(
        json.dumps({"auths": {server: {"username": login.username, "password": login.password.reveal()}}})
    )
