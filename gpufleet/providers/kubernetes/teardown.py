"""Ending a workload, now or when its lease expires, and telling when its GPUs are free again."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from http import HTTPStatus

from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.api.reflector import Reflector
from gpufleet.providers.kubernetes.kinds import api_path, find_plural
from gpufleet.providers.kubernetes.objects import Fields, JobObject, Object, PodObject, Reference
from gpufleet.providers.kubernetes.workloads.owners import SKYPILOT, SKYPILOT_LABELS, WORKLOAD_LABELS
from gpufleet.providers.kubernetes.workloads.pods import SKYPILOT_MANAGED_JOB
from gpufleet.providers.kubernetes.workloads.workload import Workload
from gpufleet.sdk import Deadline, Job, Rejected
from gpufleet.sdk.http import NotSent, Params
from gpufleet.sdk.text import counted

_SELECTOR_LABELS = (*WORKLOAD_LABELS, "app.kubernetes.io/name", "app")


def teardown_notes(job: Job) -> Iterator[str]:
    workload: Workload = job.handle
    pods = counted(len(workload.pods), "pod")
    if workload.root.reference and workload.pods:
        yield f"Deletes the {job.kind} and its {pods}, with their logs and any files outside volumes."
    elif workload.pods:
        yield f"Deletes {pods}, with the logs and any files outside volumes."
    if job.kind == "StatefulSet":
        yield "Its PersistentVolumeClaims stay."
    if workload.root_object and (manager := workload.root_object.controller):
        yield f"The {manager.kind} {manager.name} stays, and may start it again."
    if not workload.root.reference and (maker := workload.pods[0].controller):
        yield f"The {maker.kind} {maker.name} stays, and may start it again."
    if job.kind == SKYPILOT:
        managed = next(filter(None, (pod.annotation(SKYPILOT_MANAGED_JOB) for pod in workload.pods)), None)
        if managed:
            yield f"SkyPilot will launch this managed job again. To end it, run `sky jobs cancel {managed}`."
        else:
            yield f"Its Services are deleted too. SkyPilot will not know: prefer `sky down {job.name}`."


class Teardown:
    def __init__(self, client: Client, job: Job, deadline: Deadline) -> None:
        self._client, self._job, self._deadline = client, job, deadline
        self._workload: Workload = job.handle
        self._sent_any = False

    def request(self) -> list[str]:
        """Delete the root controller, and any pods that no controller would take with it."""
        try:
            notes = self._delete_root()
            for pod in self._workload.pods:
                if pod.controller is None or self._workload.root.reference is None:
                    self._delete(self._path("pods", pod.name), pod.uid)
        except (ApiError, NotSent) as error:
            refused = isinstance(error, NotSent) or error.status in (400, 401, 403, 405, 422)
            if refused and not self._sent_any:
                raise Rejected(error.cause, error.fix) from None
            raise
        return [*notes, *self._delete_skypilot_services()]

    def remains(self) -> str | None:
        pods = self._pods_left()
        if running := [pod for pod in pods if pod.status.phase not in ("Succeeded", "Failed")]:
            nodes = ", ".join(sorted({pod.spec.node_name for pod in running} - {""}))
            state = "terminating" if all(pod.metadata.deletion_timestamp for pod in running) else "there"
            left = f"{counted(len(running), 'pod')} still {state}" + (f" on {nodes}" if nodes else "")
            grace = max(pod.metadata.deletion_grace_period_seconds or 0 for pod in running)
            return f"{left}, with a grace period of {grace}s" if grace else left
        if ended := [pod for pod in pods if not pod.metadata.deletion_timestamp]:
            return f"{counted(len(ended), 'finished pod')} not deleted yet"
        found = self._fetch_root()
        if found and not found[1].metadata.deletion_timestamp:
            return f"the {self._job.kind} still exists"
        return None

    def _delete_root(self) -> list[str]:
        found = self._fetch_root()
        if found is None:
            # Its pods may have outlived it, if it was deleted with its dependents orphaned.
            for pod in self._workload.pods if self._workload.root.reference else ():
                self._delete(self._path("pods", pod.name), pod.uid)
            return []
        path, root = found
        self._delete(path, root.metadata.uid)
        manager = root.metadata.controller
        if manager and self._workload.root_object is None:  # Otherwise the confirmation has said so.
            return [f"The {manager.kind} {manager.name} may start it again."]
        return []

    def _fetch_root(self) -> tuple[str, Object] | None:
        """None if it is gone, even if something newer has taken its name."""
        reference = self._workload.root.reference
        if reference is None:
            return None
        try:
            plural = find_plural(self._client, reference.api_version, reference.kind, self._deadline)
            path = api_path(reference.api_version, plural, self._job.namespace, reference.name)
            root = self._client.get(path, Object, self._deadline)
        except ApiError as error:
            if error.not_found:
                return None
            raise
        return (path, root) if self._is_listed_one(reference, root) else None

    def _is_listed_one(self, reference: Reference, root: Object) -> bool:
        if reference.uid:
            return root.metadata.uid == reference.uid
        # Known only from its pods' labels, so it is theirs only if it is no younger than they are.
        created, oldest_pod = root.metadata.creation_timestamp, self._job.created_at
        return created is not None and oldest_pod is not None and created <= oldest_pod

    def _delete(self, path: str, uid: str) -> None:
        try:
            self._client.delete(path, uid, self._deadline)
            self._sent_any = True
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):  # A conflict: another UID.
                raise

    def _delete_skypilot_services(self) -> list[str]:
        if self._job.kind != SKYPILOT:
            return []
        labels = self._workload.pods[0].labels
        selector = next(f"{key}={labels[key]}" for key in SKYPILOT_LABELS if labels.get(key))
        services = Reflector(self._client, self._path("services"), Object, {"labelSelector": selector})
        try:
            for service in list(services.items(self._deadline, consistent=True)):
                self._delete(self._path("services", service.metadata.name), service.metadata.uid)
        except ApiError as error:
            return [f"Its Services were left behind: {error.cause}."]
        return []

    def _pods_left(self) -> list[PodObject]:
        """Those that were listed, and any that their controllers have made since."""
        root, pods = self._workload.root, self._workload.pods
        own = {member.uid for member in (*pods, *self._workload.batch_jobs)}
        controllers = (pod.controller.uid for pod in pods if root.reference and pod.controller)
        owners = own.union(root.chain, controllers)
        reflector = Reflector(self._client, self._path("pods"), PodObject, self._pod_selector())
        return [
            pod
            for pod in reflector.items(self._deadline, consistent=True)
            if pod.metadata.uid in own or (pod.metadata.controller and pod.metadata.controller.uid in owners)
        ]

    def _pod_selector(self) -> Params:
        """A selector for its pods, if there is one, to avoid listing the whole namespace."""
        root, pods = self._workload.root, self._workload.pods
        if root.reference is None and len(pods) == 1:
            return {"fieldSelector": f"metadata.name={pods[0].name}"}
        for key in _SELECTOR_LABELS:
            values = {pod.labels.get(key) for pod in pods}
            if len(values) == 1 and None not in values:
                return {"labelSelector": f"{key}={values.pop()}"}
        return {}

    def _path(self, plural: str, name: str = "") -> str:
        return api_path("v1", plural, self._job.namespace, name)


def set_lease(client: Client, job: Job, expires_at: datetime | None, deadline: Deadline) -> None:
    """A lease on a batch Job is its `activeDeadlineSeconds`, which the cluster enforces by itself."""
    workload: Workload = job.handle
    if workload.root_job is None:
        raise Rejected(f"{job.name} is a {job.kind}, and only a Job can be given a deadline")
    path, uid = api_path("batch/v1", "jobs", job.namespace, job.name), workload.root_job.uid
    try:
        current = client.get(path, JobObject, deadline)
        if current.metadata.uid != uid:
            raise Rejected(f"{job.name} has been replaced by another Job of the same name", "List it again.")
        if current.status.first_true("Complete", "Failed", "FailureTarget"):
            raise Rejected(f"{job.name} has already ended")
        # Counted from the Job's start. One that has not started gets its whole lease once it does.
        start = (None if current.spec.suspend else current.status.start_time) or datetime.now(UTC)
        seconds = max(1, math.ceil((expires_at - start).total_seconds())) if expires_at else None
        # The UID cannot change, so naming it makes the patch fail on any other Job.
        patch = {"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": seconds}}
        client.send("PATCH", path, patch, Fields, deadline)
    except ApiError as error:
        if error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
            raise Rejected(error.cause, error.fix) from None
        raise
