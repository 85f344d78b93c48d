"""The RunPod provider."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from gpufleet.providers.runpod import (
    RunPodSettings,
    account,
    catalog,
    details,
    launch,
    registry,
    serverless,
    shell,
)
from gpufleet.providers.runpod.api import RUNPOD, list_all, pod_path
from gpufleet.providers.runpod.logs import PodLog
from gpufleet.providers.runpod.observer import Observer
from gpufleet.providers.runpod.pods import Pod, to_job, to_node
from gpufleet.providers.runpod.upload import Upload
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
    Volume,
)
from gpufleet.sdk.cloud import ApiCloud, Periodic, fetch_extras, time_for_extras
from gpufleet.sdk.http import Priority, read_each


class RunPod(ApiCloud[RunPodSettings]):
    vendor = RUNPOD
    readable: ClassVar[Mapping[str, str]] = {
        "pods": "/pods",
        "prices": "/catalog/gpus",
        "the balance": "/billing/balance",
        "network volumes": "/network-volumes",
        "Serverless endpoints": "/serverless",
    }

    def __init__(self, name: str, settings: RunPodSettings, folders: Folders) -> None:
        super().__init__(name, settings, folders)
        self._observer = Observer(self.api)
        self._credit = Periodic[Credit | None](120, partial(account.read_credit, self.api), None)
        self._volumes = Periodic[list[Volume]](300, partial(account.list_volumes, self.api, name), [])
        self._endpoints = Periodic[list[Job]](60, partial(serverless.list_endpoints, self.api, name), [])

    def inventory(self, deadline: Deadline) -> Inventory:
        pods, without_id = self._pods(deadline)
        periodic = (self._credit.refresh, self._volumes.refresh, self._endpoints.refresh)
        fetch_extras(deadline, partial(self._observer.update, pods), *periodic)
        jobs = {pod.id: to_job(self.name, pod, self._observer.stage(pod)) for pod in pods}
        nodes = [to_node(self.name, pod, self._observer.observation(pod), jobs[pod.id]) for pod in pods]
        endpoints, failure = self._endpoints.value, self._endpoints.failure
        only_pods = self._endpoints.known and not endpoints
        volumes = account.with_attachment(self._volumes.value, pods, only_pods=only_pods)
        return Inventory(
            nodes=nodes,
            jobs=[*filter(None, jobs.values()), *endpoints],
            volumes=volumes,
            pools=self.pools,
            credit=self._credit.value and account.with_spend(self._credit.value, [*nodes, *volumes]),
            partial=self.without_id(without_id) or (f"Serverless endpoints: {failure}" if failure else None),
            nodes_complete=not without_id,
        )

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        with time_for_extras(deadline) as step:
            yield from self._observer.readings(nodes, step)

    def offers(self, deadline: Deadline, gpus: int | None = None) -> list[Offer]:
        priority = Priority.LISTING if gpus is None else Priority.USER
        return [
            offer
            for tier in catalog.TIERS
            for offer in catalog.list_offers(self.api, self.name, tier, gpus or 1, deadline, priority)
        ]

    def plan(self, task: Task, offer: Offer, launch_id: str) -> Plan:
        return launch.plan_pod(task, offer, launch_id, self.settings)

    def submit(self, plan: Plan, deadline: Deadline) -> Launched:
        return launch.submit_pod(self.api, plan, deadline)

    def hand_over(
        self, plan: Plan, launched: Launched, bundle: Path | None, progress: Progress, deadline: Deadline
    ) -> None:
        if bundle and (destination := plan.request["env"].get(BUNDLE_VARIABLE)):
            Upload(self.api, launched.key, destination).send(bundle, progress, deadline)

    def teardown_notes(self, target: Target) -> list[str]:
        return details.teardown_notes(_machine(target).handle)

    def terminate(self, target: Target, deadline: Deadline) -> list[str]:
        node = _machine(target)
        self.api.delete(pod_path(node.key), deadline)
        if node.launch_id and node.handle.has_registry_login:
            with time_for_extras(deadline) as extras:
                return registry.remove_login(self.api, node.launch_id, extras)
        return []

    def stop_notes(self, node: Node) -> list[str]:
        return details.stop_notes(node.handle)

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
        log = PodLog(self.api, _pod_of(job), options, finished=job.finished)
        if options.follow:
            return log.follow(deadline, partial(self._observer.has_ended, job.handle))
        return log.read(deadline)

    def shell(self, target: Target, replica: Replica | None) -> int:
        pod = _pod_of(target)
        record = self._observer.fetch(pod, Deadline(self.timeout_seconds), Priority.USER)
        return shell.open_shell(pod, record, self.settings, self.folders.state)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        if not isinstance(pod := target.handle, Pod):
            return Details()
        return details.describe(pod, self._observer.fetch(pod, deadline, Priority.USER), self.settings)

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
        in_use = {registry.stored_name(pod.launch_id) for pod in self._pods(deadline)[0] if pod.launch_id}
        for name in sorted(set(registry.own_logins(self.api, deadline).values()) - in_use):
            yield Check(outcome="warning", finding=f"No pod uses {name}", fix=registry.how_to_remove(name))

    def _pods(self, deadline: Deadline) -> tuple[list[Pod], int]:
        records = list_all(self.api, "/pods", "pods", deadline, {"includeClusterPods": "true"})
        pods, without_id = read_each(records, Pod.read)
        return [pod for pod in pods if not pod.gone], without_id


def _machine(target: Target) -> Node:
    """Ending a job never ends its machine, and a pod's job cannot end without it."""
    if not isinstance(target, Node):
        raise Rejected(f"{target.name} cannot be ended by itself on RunPod", "Tear its machine down.")
    return target


def _pod_of(target: Target) -> Pod:
    if not isinstance(target.handle, Pod):
        raise ProviderError(f"{target.name} is not a pod", "See its workers in RunPod's console.")
    return target.handle
