"""The Job of a launch, the objects that it owns, and their names."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpufleet.providers.kubernetes.conventions import KUEUE_PREFIX, LAUNCH_ID_LABEL
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.sdk import Secret, Task, login_name

LONGEST_LABEL_VALUE = 63
LONGEST_JOB_NAME = 52  # leaves room for a rank, and for the suffix of the Service

_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", re.ASCII)
_LABEL_PREFIX = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_SUFFIX_DIGITS = 6


class Names(NamedTuple):
    """All but the Job carry part of the launch's id, so they clash with nothing that the user already has."""

    job: str
    launch_id: str
    namespace: str

    @classmethod
    def of(cls, wanted: str, launch_id: str, namespace: str) -> "Names":
        name = re.sub(r"[^a-z0-9]+", "-", _ascii(wanted).lower()).strip("-")
        if not name[:1].isalpha():
            name = f"job-{name or launch_id[:_SUFFIX_DIGITS]}"
        return cls(name[:LONGEST_JOB_NAME].rstrip("-"), launch_id, namespace)

    @property
    def service(self) -> str:
        return f"{self.job}-{self.launch_id[:_SUFFIX_DIGITS]}"

    def part(self, role: Literal["secrets", "registry", "files", "gpus"]) -> str:
        return f"{self.service}-{role}"

    def host(self, rank: int) -> str:
        """Resolved through the pod's search path, so it holds in any DNS zone."""
        return f"{self.job}-{rank}.{self.service}"


def is_label_value(text: str) -> bool:
    return bool(_LABEL_VALUE.fullmatch(text))


def is_label_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return bool(name) and is_label_value(name) and (not slash or bool(_LABEL_PREFIX.fullmatch(prefix)))


def local_user() -> str | None:
    """The login name as a label value."""
    user = login_name() or ""
    return re.sub(r"[^-\w.]+", "-", _ascii(user))[:LONGEST_LABEL_VALUE].strip("-_.") or None


def _ascii(text: str) -> str:
    return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()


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
        values = dict(task.secrets)
        yield owned("v1", "Secret", names.part("secrets"), names, immutable=True, stringData=values)
    if login := task.registry:
        entry = {"username": login.username, "password": login.password.reveal()}
        config = {".dockerconfigjson": Secret(json.dumps({"auths": {login.server or "docker.io": entry}}))}
        kind = "kubernetes.io/dockerconfigjson"
        yield owned("v1", "Secret", names.part("registry"), names, type=kind, stringData=config)
    if task.nodes > 1:
        selector = {LAUNCH_ID_LABEL: names.launch_id}
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
        yield owned("v1", "Service", names.service, names, spec=headless)
    if device_class:
        exactly = {"deviceClassName": device_class, "count": math.ceil(task.gpus)}
        claim = {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}}
        yield owned("resource.k8s.io/v1", "ResourceClaimTemplate", names.part("gpus"), names, spec=claim)


def owned(api_version: str, kind: str, name: str, names: Names, **fields: object) -> Json:
    """The reference to the Job is added when it is sent, since the Job has no UID before."""
    metadata = {"name": name, "namespace": names.namespace, "labels": {LAUNCH_ID_LABEL: names.launch_id}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
