"""The RunPod provider."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from pathlib import Path
from socket import socket
from typing import Any

from msgspec.structs import replace

from gpufleet.providers.runpod import (
    RunPodSettings,
    access,
    account,
    catalog,
    grants,
    launch,
    serverless,
    stop_time,
)
from gpufleet.providers.runpod.api import RUNPOD, execute, pod_path
from gpufleet.providers.runpod.logs import PodLog, touch_log
from gpufleet.providers.runpod.observer import Observer
from gpufleet.providers.runpod.pods import Pod, to_job, to_node
from gpufleet.providers.runpod.upload import upload
from gpufleet.providers.runpod.wrapper import BUNDLE_VARIABLE, STATE_VARIABLE
from gpufleet.sdk import (
    Check,
    Credit,
    Deadline,
    Details,
    Folders,
    Inventory,
    Job,
    Launched,
    LogOptions,
    NoCapacity,
    Node,
    NotOffered,
    Offer,
    Plan,
    Progress,
    ProviderError,
    Reading,
    Rejected,
    Replica,
    Target,
    Task,
    Uncertain,
    Volume,
)
from gpufleet.sdk.archive import send_script
from gpufleet.sdk.cloud import (
    ApiCloud,
    Periodic,
    fetch_extras,
    launched,
    preparing,
    time_for_extras,
    uncounted,
)
from gpufleet.sdk.http import Fields, Priority, Refused
from gpufleet.sdk.reach import Streams
from gpufleet.sdk.ssh.connection import Connection, Connections


class RunPod(ApiCloud[RunPodSettings]):
    vendor = RUNPOD

    def __init__(self, name: str, settings: RunPodSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._observer = Observer(self.api)
        self._credit = Periodic[Credit | None](120, partial(account.read_credit, self.api), None)
        self._volumes = Periodic[list[Volume]](300, partial(account.list_volumes, self.api, name), [])
        self._endpoints = Periodic[list[Job]](60, partial(serverless.list_endpoints, self.api, name), [])

    def inventory(self, deadline: Deadline) -> Inventory:
        pods, lost = self._pods(deadline)
        periodic = (self._credit.refresh, self._volumes.refresh, self._endpoints.refresh)
        fetch_extras(deadline, partial(self._observer.update, pods), *periodic)
        jobs = {pod.id: to_job(self.name, pod, self._observer.seen(pod.id).stage) for pod in pods}
        nodes = [
            to_node(self.name, pod, self._observer.seen(pod.id), jobs[pod.id], self.settings.ssh_user)
            for pod in pods
        ]
        endpoints, failure = self._endpoints.value, self._endpoints.failure
        mounted = {key for pod in pods for key in pod.network_volumes}
        # A volume that no pod has may still be an endpoint's.
        otherwise = False if self._endpoints.known and not endpoints else None
        volumes = [replace(one, attached=one.key in mounted or otherwise) for one in self._volumes.value]
        if credit := self._credit.value:
            # RunPod's own figure includes Serverless, but is older than the listing and not always given.
            listed = sum(row.cost_per_hour or 0 for rows in (nodes, volumes) for row in rows)
            credit = replace(credit, spend_per_hour=max(listed, credit.spend_per_hour or 0) or None)
        denied = None
        if refusal := self._observer.log_refusal:
            denied = f"{refusal.cause}, so no job's end is seen, and --down never fires. {refusal.fix}"
        return Inventory(
            nodes=nodes,
            jobs=[*filter(None, jobs.values()), *endpoints],
            volumes=volumes,
            pools=self.pools,
            credit=credit,
            partial=lost or (f"Serverless endpoints: {failure}" if failure else None),
            nodes_complete=not lost,
            denied=denied,
            uncounted=uncounted({"network volumes": self._volumes}),
        )

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        with time_for_extras(deadline) as step:
            yield from self._observer.readings(nodes, step)

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.USER if gpus else Priority.LISTING
        cuda = self.settings.cuda_needed_by(self.settings.default_image)
        return [
            offer
            for tier in catalog.TIERS
            for offer in catalog.list_offers(self.api, self.name, tier, gpus or 1, deadline, priority, cuda)
        ]

    def billed(self, since: datetime, until: datetime, deadline: Deadline) -> float:
        return account.read_bill(self.api, since, until, deadline)

    def look_for_volumes(self, names: Sequence[str], deadline: Deadline) -> None:
        self._volumes.value = account.list_volumes(self.api, self.name, deadline)

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        warnings = (*self.check_offer(task, offer), *launch.warnings(task, self.settings))
        request = launch.pod_request(task, offer, launch_id, self.settings, self._volumes.value)
        return Plan(task=task, offer=offer, launch_id=launch_id, request=request, warnings=warnings)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        # RunPod stores a registry login in the account, so each launch removes its own.
        request, stored = dict(plan.request), plan.request.get("registry")
        warnings = self._check_grants(plan, deadline)
        try:
            if login := plan.task.registry:
                with preparing():
                    request["registry"] = account.add_login(self.api, stored, login, deadline)
            if stop_time.FIELD in request:
                lease = timedelta(seconds=plan.task.lease_seconds or 0)
                request[stop_time.FIELD] = stop_time.after(datetime.now(UTC) + lease)
            reply = self._rent_pod(request, plan.offer, deadline)
            if stop_time.FIELD in request and not stop_time.is_echoed(reply, request[stop_time.FIELD]):
                warnings.append(stop_time.NOT_ECHOED)
            return replace(launched(RUNPOD.name, [reply["id"].text], plan.task), warnings=tuple(warnings))
        except Uncertain as error:  # A pod may need the login.
            note = account.LOGIN_LEFT.format(stored) if stored else ""
            raise Uncertain(error.cause, f"{error.fix} {note}".strip()) from None
        except (NoCapacity, Rejected) as error:
            notes = account.remove_login(self.api, stored, deadline) if stored else []
            kind = type(error) if isinstance(error, NoCapacity) else Rejected
            raise kind(error.cause, " ".join([error.fix, *notes]).strip()) from None

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        if bundle and (destination := plan.request["env"].get(BUNDLE_VARIABLE)):
            upload(self.api, launched.key, bundle, destination, progress, deadline)

    def teardown_notes(self, target: Target) -> list[str]:
        return _pod_of(_machine(target)).teardown_notes()

    def terminate(self, target: Target, deadline: Deadline) -> list[str]:
        node = _machine(target)
        self.api.delete(pod_path(node.key), deadline)
        if node.launch_id and node.handle.has_registry_login:
            with time_for_extras(deadline) as extras:
                return account.remove_login(self.api, account.LOGIN_PREFIX + node.launch_id, extras)
        return []

    def stop_notes(self, node: Node) -> list[str]:
        return _pod_of(node).stop_notes()

    def start_price(self, node: Node, deadline: Deadline) -> float | None:
        pod: Pod = node.handle
        if pod.gpus and pod.tier:
            offers = catalog.list_offers(self.api, self.name, pod.tier, pod.gpus, deadline, Priority.USER)
            return next((offer.price_per_hour for offer in offers if offer.key == pod.gpu_type), pod.rate)
        return pod.rate

    def stop(self, node: Node, deadline: Deadline) -> None:
        self.api.change("POST", f"{pod_path(node.key)}/action", deadline, {"action": "stop"})

    def start(self, node: Node, deadline: Deadline) -> None:
        self.api.change("POST", f"{pod_path(node.key)}/action", deadline, {"action": "start"})

    def stop_time(self, node: Node, deadline: Deadline) -> datetime | None:
        return stop_time.read(self.api, node.key, deadline) if self._stops_after_lease(node) else None

    def move_stop_time(self, node: Node, lease_ends: datetime | None, deadline: Deadline) -> datetime | None:
        if not self._stops_after_lease(node) or not (lease_ends or node.stops_at):
            return None
        return stop_time.move(self.api, node.key, lease_ends, deadline)

    def run_command(self, node: Node, command: Sequence[str], deadline: Deadline) -> str:
        reply = execute(self.api, node.key, command, deadline)
        if reply["exitCode"].count != 0:
            raise ProviderError(
                f"{command[0]} failed in {node.name}: {reply['stderr'].text or 'it timed out'}"
            )
        return reply["stdout"].text or ""

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        log = PodLog(self.api, _pod_of(job), options, Priority.USER, finished=job.finished)
        if options.follow:
            return log.follow(deadline, partial(self._observer.end_of, job.key))
        return log.read(deadline)

    def shell(self, target: Target, replica: Replica | None) -> int:
        pod = _pod_of(target)
        record = self._observer.fetch(pod.id, Deadline(self.timeout_seconds), insist=True)
        answers_exec = self._observer.seen(pod.id).answers_exec
        return access.open_shell(pod, record, self.settings, self.folders.state, answers_exec)

    def attach(
        self, target: Target, replica: Replica | None, script: str, streams: Streams, deadline: Deadline
    ) -> int:
        with self._connected(target, deadline) as connection:
            return connection.attach(access.inside(_pod_of(target)) + script, streams, deadline)

    def forward(
        self, target: Target, replica: Replica | None, port: int, client: socket, deadline: Deadline
    ) -> None:
        with self._connected(target, deadline) as connection:
            connection.forward(port, client, deadline)

    def send_files(self, job: Job, path: str, streams: Streams, deadline: Deadline) -> int:
        return self.attach(job, None, send_script(path), streams, deadline)

    def ssh_options(self, target: Target, deadline: Deadline) -> list[str]:
        with self._connected(target, deadline) as connection:
            return connection.options(deadline)

    @contextmanager
    def _connected(self, target: Target, deadline: Deadline) -> Iterator[Connection]:
        pod = _pod_of(target)
        with deadline.within(self.timeout_seconds) as step:
            record = self._observer.fetch(pod.id, step, insist=True)
        answers_exec = self._observer.seen(pod.id).answers_exec
        route = access.direct_route(pod, record, self.settings, self.folders.state, answers_exec)
        with closing(Connections()) as connections:
            yield connections.to(route)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        if not isinstance(pod := target.handle, Pod):
            return Details()
        return access.describe(pod, self._observer.fetch(pod.id, deadline), self.settings)

    def machine_record(self, key: str, deadline: Deadline) -> Fields | None:
        return self.api.record(pod_path(key), deadline)

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        if not serverless.has_sdk():
            yield Check(
                outcome="ok",
                finding="Serverless queue depth is off: it needs the runpod package",
                fix="To have it, add that to gpufleet's environment, as with `pipx inject gpufleet runpod`.",
            )
        pods = self._pods(deadline)[0]
        if refusals := [*self._missing_grants([pod.id for pod in pods], deadline).values()]:
            without = "Without that, a launch cannot upload files, and --down cannot work."
            yield from (
                Check(outcome="failed", finding=it.cause, fix=f"{it.fix} {without}") for it in refusals
            )
        if not self.api.read("/account/ssh-keys", deadline)["keys"].members:
            yield Check(
                outcome="warning",
                finding="The account has no SSH key, so no shell can be opened",
                fix="Add your public key under Settings in RunPod's console.",
            )
        in_use = {f"{account.LOGIN_PREFIX}{pod.launch_id}" for pod in pods}
        stored = {name for _, name in account.list_logins(self.api, deadline)}
        for name in sorted(name for name in stored - in_use if name.startswith(account.LOGIN_PREFIX)):
            yield Check(outcome="warning", finding=f"No pod uses {name}", fix=account.LOGIN_LEFT.format(name))

    def _stops_after_lease(self, node: Node) -> bool:
        """A timer that was set in the console is left alone, unless the user has opted in."""
        return self.settings.stop_after_lease or _pod_of(node).stops_after_lease

    def _missing_grants(self, keys: Sequence[str], deadline: Deadline) -> dict[str, ProviderError]:
        """Exec is tried only on a pod that does not exist, so a 404 may hide that it is missing."""
        attempts: dict[str, Callable[[], object]] = {
            "exec": partial(execute, self.api, grants.NO_SUCH_POD, ["true"], deadline),
            "logs": partial(touch_log, self.api, keys[0] if keys else grants.NO_SUCH_POD, deadline),
        }
        return {grant: refusal for grant, attempt in attempts.items() if (refusal := grants.refusal(attempt))}

    def _check_grants(self, plan: Plan, deadline: Deadline) -> list[str]:
        """Raises if the task cannot work without what is missing. Otherwise returns warnings."""
        env = plan.request["env"]
        if STATE_VARIABLE not in env:
            return []
        with preparing(), time_for_extras(deadline) as step:
            missing = self._missing_grants(self._observer.keys(), step)
        # Logs need less than exec does.
        if BUNDLE_VARIABLE in env and (refusal := missing.get("exec") or missing.get("logs")):
            raise Rejected(f"{refusal.cause}, so the task's files could not be uploaded", refusal.fix)
        if plan.task.down and (refusal := missing.get("logs")):
            raise Rejected(f"{refusal.cause}, so --down would never fire", refusal.fix)
        return [str(missing["logs"])] if "logs" in missing else []

    def _rent_pod(self, request: dict[str, Any], offer: Offer, deadline: Deadline) -> Fields:
        try:
            return self.rent("/pods", request, offer, deadline)
        except Refused as error:
            if error.status == HTTPStatus.FORBIDDEN and not re.search("scope|pods:write", error.message):
                raise NotOffered(error.cause, error.fix) from None  # RunPod's answer for one pool.
            if stop_time.FIELD not in request or stop_time.FIELD not in error.message:
                raise
        return self._rent_pod(
            {key: it for key, it in request.items() if key != stop_time.FIELD}, offer, deadline
        )

    def _pods(self, deadline: Deadline) -> tuple[list[Pod], str | None]:
        records = self.api.records("/pods", deadline, "pods", {"includeClusterPods": True})
        pods, lost = self.read_machines(records, Pod)
        return [pod for pod in pods if not pod.gone], lost


def _machine(target: Target) -> Node:
    """Ending a job never ends its machine, and a pod's job cannot end without it."""
    if not isinstance(target, Node):
        raise Rejected(f"{target.name} cannot be ended by itself on RunPod", "Tear its machine down.")
    return target


def _pod_of(target: Target) -> Pod:
    if not isinstance(target.handle, Pod):
        raise ProviderError(f"{target.name} is not a pod", "See its workers in RunPod's console.")
    return target.handle
