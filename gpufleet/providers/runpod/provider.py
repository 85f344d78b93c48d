"""The RunPod provider."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import ProviderError, Rejected
from gpufleet.model import (
    Check,
    Credit,
    Details,
    Fact,
    Inventory,
    Job,
    Launched,
    Node,
    Offer,
    Plan,
    Reading,
    Replica,
    Target,
    Task,
    Volume,
)
from gpufleet.providers.http.cloud import Cloud, time_for_extras
from gpufleet.providers.http.failures import Refused
from gpufleet.providers.http.fields import read_each
from gpufleet.providers.http.pacing import Priority
from gpufleet.providers.http.periodic import Periodic
from gpufleet.providers.protocols import LogOptions, Progress
from gpufleet.providers.runpod import RunPodSettings, account, catalog, launch, registry, serverless, shell
from gpufleet.providers.runpod.api import RUNPOD, list_all, pod_path
from gpufleet.providers.runpod.logs import PodLog
from gpufleet.providers.runpod.observer import Observer
from gpufleet.providers.runpod.pods import Pod, to_job, to_node
from gpufleet.providers.runpod.upload import Upload
from gpufleet.storage import Folders
from gpufleet.units import dollars


class RunPod(Cloud[RunPodSettings]):
    vendor = RUNPOD
    queues = False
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
        with time_for_extras(deadline) as extras:
            credit, volumes = self._credit.get(extras), self._volumes.get(extras)
            with time_for_extras(extras) as share:
                self._observer.update(pods, share)
            endpoints = self._endpoints.get(extras)
        jobs = {pod.id: to_job(self.name, pod, self._observer.stage(pod)) for pod in pods}
        nodes = [to_node(self.name, pod, self._observer.sighting(pod), jobs[pod.id]) for pod in pods]
        # A volume that no pod has may still be an endpoint's.
        mounted, is_sure = {key for pod in pods for key in pod.network_volumes}, not endpoints
        volumes = [
            replace(each, attached=each.key in mounted or (False if is_sure else None)) for each in volumes
        ]
        failure = self._endpoints.failure
        return Inventory(
            nodes=nodes,
            jobs=[*filter(None, jobs.values()), *endpoints],
            volumes=volumes,
            credit=credit and _with_spend(credit, [*nodes, *volumes]),
            partial=self.without_id(without_id) or (f"Serverless endpoints: {failure}" if failure else None),
        )

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        return self._observer.readings(nodes, deadline)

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
        if bundle:
            Upload(self.api, launched.key, plan.request["env"]["GPUFLEET_BUNDLE"], deadline).send(
                bundle, progress
            )

    def teardown_notes(self, target: Target) -> list[str]:
        pod: Pod = _machine(target).handle
        notes = [f"Its container disk{f' and {_volume(pod)} are' if pod.volume_gb else ' is'} deleted."]
        return notes + [f"The network volume {key} stays, and keeps billing." for key in pod.network_volumes]

    def terminate(self, target: Target, deadline: Deadline) -> list[str]:
        node = _machine(target)
        try:
            self.api.change("DELETE", pod_path(node.key), deadline)
        except Refused as error:
            if not error.not_found:
                raise
        if node.launch_id and (node.handle is None or node.handle.has_registry_login):
            with time_for_extras(deadline) as extras:
                return registry.remove_login(self.api, node.launch_id, extras)
        return []

    def stop_notes(self, node: Node) -> list[str]:
        pod: Pod = node.handle
        per_day = dollars(catalog.stopped_volume_per_hour(pod.volume_gb) * 24)
        notes = {
            "Its container disk is wiped.": True,
            f"It keeps {_volume(pod)}, which bills about {per_day} a day.": pod.volume_gb,
            "Its network volume stays, and keeps billing.": pod.network_volumes,
            "Its command ends, and is not run again.": pod.state_folder,
            "Someone else may rent its GPUs, and it then cannot start.": pod.gpus,
        }
        return [note for note, applies in notes.items() if applies]

    def start_price(self, node: Node, deadline: Deadline) -> float | None:
        pod: Pod = node.handle
        if pod.gpus and pod.tier:
            offers = catalog.list_offers(
                self.api, self.name, pod.tier.lower(), pod.gpus, deadline, Priority.USER
            )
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
        record = self._observer.look(pod, Deadline(self.timeout_seconds), Priority.USER)
        return shell.open_shell(pod, record, self.settings, self.folders.state)

    def describe(self, target: Target, deadline: Deadline) -> Details:
        if not isinstance(pod := target.handle, Pod):
            return Details()
        record = self._observer.look(pod, deadline, Priority.USER)
        route = shell.ssh_route(pod, record, self.settings)
        ports = [
            f"{port['private'].text} at {port['ip'].text}:{port['public'].text}"
            for port in record["runtime"]["ports"].members
            if port["ip"].text and port["public"].text
        ]
        facts = {
            "Pod": pod.id,
            "Tier": pod.tier and pod.tier.lower(),
            "CUDA": record["cudaVersion"].text,
            "Container disk": f"{pod.disk_gb:g} GB" if pod.disk_gb else None,
            "Volume": f"{pod.volume_gb:g} GB at {pod.volume_path}" if pod.volume_gb else None,
            "Network volume": ", ".join(pod.network_volumes),
            "Ports": ", ".join(ports),
            "SSH": "{}@{} port {}".format(*route) if route else "not ready",
        }
        return Details(facts=[Fact(label=label, value=value) for label, value in facts.items() if value])

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        if not serverless.has_sdk():
            yield Check(outcome="ok", finding="Serverless queue depth is off: it needs gpufleet[runpod]")
        if not self.api.read("/account/ssh-keys", deadline)["keys"].members:
            yield Check(
                outcome="warning",
                finding="The account has no SSH key, so no shell can be opened",
                fix="Add your public key under Settings in RunPod's console.",
            )
        in_use = {registry.login_name(pod.launch_id) for pod in self._pods(deadline)[0] if pod.launch_id}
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


def _volume(pod: Pod) -> str:
    return f"its {pod.volume_gb or 0:g} GB volume at {pod.volume_path}"


def _with_spend(credit: Credit, billing: Sequence[Node | Volume]) -> Credit:
    """RunPod's own figure includes Serverless, but is older than the listing and not always given."""
    listed = sum(each.cost_per_hour or 0 for each in billing)
    return replace(credit, spend_per_hour=max(listed, credit.spend_per_hour or 0) or None)
