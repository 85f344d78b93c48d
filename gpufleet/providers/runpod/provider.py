"""The RunPod provider."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpufleet.providers.runpod import RunPodSettings, access, account, catalog, launch, serverless
from gpufleet.providers.runpod.api import RUNPOD, pod_path
from gpufleet.providers.runpod.logs import PodLog
from gpufleet.providers.runpod.observer import Observer
from gpufleet.providers.runpod.pods import Pod, to_job, to_node
from gpufleet.providers.runpod.upload import upload
from gpufleet.providers.runpod.wrapper import BUNDLE_VARIABLE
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
from gpufleet.sdk.cloud import ApiCloud, Periodic, fetch_extras, launched, preparing, time_for_extras
from gpufleet.sdk.http import Priority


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
        nodes = [to_node(self.name, pod, self._observer.seen(pod.id), jobs[pod.id]) for pod in pods]
        endpoints, failure = self._endpoints.value, self._endpoints.failure
        mounted = {key for pod in pods for key in pod.network_volumes}
        # A volume that no pod has may still be an endpoint's.
        otherwise = False if self._endpoints.known and not endpoints else None
        volumes = [replace(one, attached=one.key in mounted or otherwise) for one in self._volumes.value]
        if credit := self._credit.value:
            # RunPod's own figure includes Serverless, but is older than the listing and not always given.
            listed = sum(row.cost_per_hour or 0 for rows in (nodes, volumes) for row in rows)
            credit = replace(credit, spend_per_hour=max(listed, credit.spend_per_hour or 0) or None)
        return Inventory(
            nodes=nodes,
            jobs=[*filter(None, jobs.values()), *endpoints],
            volumes=volumes,
            pools=self.pools,
            credit=credit,
            partial=lost or (f"Serverless endpoints: {failure}" if failure else None),
            nodes_complete=not lost,
        )

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        with time_for_extras(deadline) as step:
            yield from self._observer.readings(nodes, step)

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.USER if gpus else Priority.LISTING
        return [
            offer
            for tier in catalog.TIERS
            for offer in catalog.list_offers(self.api, self.name, tier, gpus or 1, deadline, priority)
        ]

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        warnings = (*self.check_offer(task, offer), *launch.warnings(task))
        request = launch.pod_request(task, offer, launch_id, self.settings)
        return Plan(task=task, offer=offer, launch_id=launch_id, request=request, warnings=warnings)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        # RunPod stores a registry login in the account, so each launch removes its own.
        request, stored = dict(plan.request), plan.request.get("registry")
        try:
            if login := plan.task.registry:
                with preparing():
                    request["registry"] = account.add_login(self.api, stored, login, deadline)
            reply = self.rent("/pods", request, plan.offer, deadline)
            return launched(RUNPOD.name, [reply["id"].text], plan.task)
        except Uncertain as error:  # A pod may need the login.
            note = account.LOGIN_LEFT.format(stored) if stored else ""
            raise Uncertain(error.cause, f"{error.fix} {note}".strip()) from None
        except (NoCapacity, Rejected) as error:
            notes = account.remove_login(self.api, stored, deadline) if stored else []
            kind = NoCapacity if isinstance(error, NoCapacity) else Rejected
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

    def logs(self, job: Job, replica: Replica, options: LogOptions, deadline: Deadline) -> Iterator[bytes]:
        log = PodLog(self.api, _pod_of(job), options, Priority.USER, finished=job.finished)
        if options.follow:
            return log.follow(deadline, partial(self._observer.has_ended, job.key))
        return log.read(deadline)

    def shell(self, target: Target, replica: Replica | None) -> int:
        pod = _pod_of(target)
        record = self._observer.fetch(pod.id, Deadline(self.timeout_seconds))
        return access.open_shell(pod, record, self.settings, self.folders.state)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        if not isinstance(pod := target.handle, Pod):
            return Details()
        return access.describe(pod, self._observer.fetch(pod.id, deadline), self.settings)

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        if not serverless.has_sdk():
            yield Check(
                outcome="ok",
                finding="Serverless queue depth is off: it needs the runpod package",
                fix="To have it, add that to gpufleet's environment, as with `pipx inject gpufleet runpod`.",
            )
        if not self.api.read("/account/ssh-keys", deadline)["keys"].members:
            yield Check(
                outcome="warning",
                finding="The account has no SSH key, so no shell can be opened",
                fix="Add your public key under Settings in RunPod's console.",
            )
        in_use = {f"{account.LOGIN_PREFIX}{pod.launch_id}" for pod in self._pods(deadline)[0]}
        stored = {name for _, name in account.list_logins(self.api, deadline)}
        for name in sorted(name for name in stored - in_use if name.startswith(account.LOGIN_PREFIX)):
            yield Check(outcome="warning", finding=f"No pod uses {name}", fix=account.LOGIN_LEFT.format(name))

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
