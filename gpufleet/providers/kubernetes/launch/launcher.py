"""The three steps of a launch, as `Launches` and `HandsOver` describe them."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.conventions import job_key
from gpufleet.providers.kubernetes.launch import files, live_job
from gpufleet.providers.kubernetes.launch.manifests import Names
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.plan import Destination, make_plan
from gpufleet.sdk import (
    Cancelled,
    Deadline,
    FleetError,
    Launched,
    NoCapacity,
    Node,
    Offer,
    Plan,
    Progress,
    ProviderError,
    Rejected,
    Task,
    Uncertain,
)
from gpufleet.sdk.http import NotSent
from gpufleet.sdk.text import explain

SETUP_SECONDS = 120  # for all that comes before the Job's release
CLEANUP_SECONDS = 15


class Launcher:
    def __init__(self, name: str, settings: KubernetesSettings, client: Client) -> None:
        self._name = name
        self._settings = settings
        self._client = client

    def plan(self, task: Task, offer: Offer, launch_id: str, nodes: Sequence[Node]) -> Plan:
        """`nodes` is empty where the user may not list them."""
        destination = Destination(
            provider=self._name,
            settings=self._settings,
            context=self._client.access.context,
            namespace=self._settings.namespace or self._client.access.namespace,
            nodes=nodes,
        )
        return make_plan(task, offer, launch_id, destination)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        names: Names = plan.handle
        job = plan.request[0]
        try:
            live_job.create(self._client, live_job.suspended(job) if _has_dependents(plan) else job, deadline)
        except FleetError as error:
            raise _submit_error(error, names) from error
        return Launched(kind="job", key=job_key(names.namespace, "Job", names.job), name=names.job)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        """Give the Job what it needs and let it start. If that fails it could never run, so it is deleted."""
        if not _has_dependents(plan):
            return
        try:
            self._complete(plan, bundle, progress, deadline)
        except BaseException as error:
            self._delete_job(plan.handle, error)
            deleted = f"The Job {launched.name} was deleted."
            if isinstance(error, Cancelled):
                raise Cancelled(f"Cancelled. {deleted}") from error
            if isinstance(error, FleetError):
                raise Rejected(error.cause, f"{error.fix} {deleted}".lstrip()) from error
            raise

    def _complete(self, plan: Plan, bundle: Path | None, progress: Progress, deadline: Deadline) -> None:
        names: Names = plan.handle
        progress("Creating what the Job needs")
        with deadline.within(SETUP_SECONDS) as setup:
            job = live_job.find(self._client, names, setup)
            if job is None:
                raise ProviderError("Something else removed the Job before it could start")
            owner = live_job.as_owner(job, names)
            for dependent in plan.request[1:]:
                live_job.create(self._client, dependent, setup, owner)
            upload = None
            if bundle and not self._store_in_secret(bundle, names, owner, setup):
                upload = files.Upload(self._client, names, bundle, plan.task.nodes, progress)
                upload.check_permission(setup)
            live_job.release(self._client, job, names, plan.task.lease_seconds, setup)
        if upload:
            upload.run(deadline)

    def _store_in_secret(self, bundle: Path, names: Names, owner: Json, deadline: Deadline) -> bool:
        """Put the files in a Secret, if they fit and the user may create one."""
        secret = files.as_secret(bundle, names)
        try:
            if secret:
                live_job.create(self._client, secret, deadline, owner)
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                return False
            raise
        return secret is not None

    def _delete_job(self, names: Names, cause: BaseException) -> None:
        """It has a deadline of its own, since the launch's may be what ended."""
        try:
            live_job.delete(self._client, names, Deadline(CLEANUP_SECONDS))
        except FleetError as error:
            raise Uncertain(
                f"The Job {names.job} could not be started ({explain(cause)}) or deleted ({explain(error)})",
                f"Run `gpufleet down {names.job}`.",
            ) from cause


def _has_dependents(plan: Plan) -> bool:
    return len(plan.request) > 1 or plan.task.uploads


def _submit_error(error: FleetError, names: Names) -> ProviderError:
    if isinstance(error, NotSent):
        return Rejected(error.cause, error.fix)
    if not isinstance(error, ApiError) or error.status >= 500 or error.status == HTTPStatus.REQUEST_TIMEOUT:
        return Uncertain(f"The Job {names.job} may or may not have been created: {error.cause}", error.fix)
    if error.reason == "AlreadyExists":
        return Rejected(
            f"There is already a Job named {names.job} in {names.namespace}",
            f"Choose another name with --name, or remove it with `gpufleet down {names.job}`.",
        )
    if error.status == HTTPStatus.FORBIDDEN and "exceeded quota" in error.message:
        return NoCapacity(error.cause, "Remove Jobs that have finished, or ask for a larger quota.")
    if error.not_found and error.reason:
        return Rejected(error.cause, "Set `namespace` in the provider's config to one that exists.")
    if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
        return Rejected(error.cause, "Check the task and any pod_config; --dry-run shows the Job.")
    return Rejected(error.cause, error.fix)
