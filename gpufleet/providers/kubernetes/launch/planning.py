"""From a task to the objects that would be created, with no request made."""

import math
from collections.abc import Iterator, Sequence

import msgspec

from gpufleet.providers.kubernetes import KubernetesSettings
from gpufleet.providers.kubernetes.launch import checks, manifests, pod, pod_config, selection
from gpufleet.providers.kubernetes.launch.layers import Layer, Layers, combine
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.names import Names
from gpufleet.providers.kubernetes.launch.network import choose_network
from gpufleet.providers.kubernetes.launch.suitability import (
    PLACE_KEYS,
    hands_out_slices,
    label_with,
    suitable_nodes,
)
from gpufleet.providers.kubernetes.launch.task_options import read_options
from gpufleet.providers.kubernetes.objects.pods import PodSpec
from gpufleet.providers.kubernetes.resources import pod_requests
from gpufleet.providers.kubernetes.workloads.constraints import read_demand
from gpufleet.sdk import Demand, Node, Offer, Plan, Rejected, Task, job_environment
from gpufleet.sdk.text import plain

DEFAULT_IMAGE = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"


class Destination(msgspec.Struct, frozen=True, kw_only=True):
    provider: str
    settings: KubernetesSettings
    context: str
    namespace: str
    nodes: Sequence[Node]  # empty where the user may not list them


def make_plan(task: Task, offer: Offer, launch_id: str, to: Destination) -> Plan:
    checks.check_task(task)
    placed = msgspec.structs.replace(task, region=_region(task, to))
    model = (offer.gpu_model or task.gpu_model) if task.gpus else None
    suitable = suitable_nodes(placed, model, to.nodes) if to.nodes else []
    network = choose_network(to.settings.network, task, model, suitable)
    if to.nodes:
        selected = selection.select_nodes(placed, network.nodes, to.nodes)
    else:
        selected = selection.select_unseen(placed, model)

    names = Names.of(task.name, launch_id, to.namespace)
    options = read_options(task)
    environment = job_environment(task, launch_id=launch_id, provider=to.provider, region=task.region)
    layers = Layers(
        built_in=pod.built_in(task, names, environment, to.settings.default_image or DEFAULT_IMAGE),
        defaults=[*filter(None, [network.layer]), _configured(to, "pod_config")],
        task=[Layer("the task", pod.from_task(task, names, options.labels)), *options.layers],
        essential=pod.essential(task, names, selected),
        enforced=_configured(to, "enforced_pod_config"),
    )
    template, changes = combine(layers)
    labels = template["metadata"]["labels"]
    checks.check_labels(labels)
    checks.check_images(template)
    request = [
        manifests.job(task, names, template),
        *manifests.dependents(task, names, selected.device_class),
    ]
    checks.check_encoding(request)

    warnings = (
        *checks.task_warnings(task, names, labels),
        *options.warnings,
        *_surprises(task, model, template, network.nodes),
        network.warning,
    )
    return Plan(
        task=task,
        offer=offer,
        launch_id=launch_id,
        request=request,
        warnings=tuple(plain(warning) for warning in warnings if warning),
        changes=tuple(changes),
        enforces_own_lease=task.lease_seconds is not None,
        demand=_demand(task, template),
        handle=names,
    )


def _demand(task: Task, template: Json) -> Demand | None:
    """Read from the finished pod, so that every overlay's selectors, tolerations and requests count."""
    try:
        spec = msgspec.convert(template["spec"], PodSpec)
    except msgspec.ValidationError:
        return None  # A faulty pod_config, of which the API server gives the better account.
    demand = read_demand(spec, pod_requests(spec))
    return msgspec.structs.replace(demand, replicas=task.nodes, gpus=demand.gpus or math.ceil(task.gpus))


def _region(task: Task, to: Destination) -> str | None:
    """`infra: k8s/NAME` names a context, which is met by being here. Anything else must be a real region."""
    if task.region in (None, to.context, to.provider):
        return None
    if any(label_with(task.region, PLACE_KEYS, node) for node in to.nodes):
        return task.region
    nodes = "none of its nodes is in that region" if to.nodes else "the regions of its nodes cannot be read"
    raise Rejected(f"The task asks for {task.region}, but this is the context {to.context}, and {nodes}")


def _configured(to: Destination, setting: str) -> Layer:
    source = f"the {setting} of {to.provider}"
    return Layer(source, pod_config.read(getattr(to.settings, setting), source))


def _surprises(task: Task, model: str | None, template: Json, nodes: Sequence[Node]) -> Iterator[str]:
    if template["spec"]["containers"][0]["image"] == DEFAULT_IMAGE and not task.image:
        yield f"The task names no image, so it runs in {DEFAULT_IMAGE}. `default_image` sets another."
    if task.gpus and any(map(hands_out_slices, nodes)):
        yield "These nodes split or share their cards, so each GPU of the Job is only part of one."
    if not nodes and task.gpus and (model or task.gpu_memory_gib):
        yield (
            f"The nodes cannot be read, so the Job selects on the usual labels for {model or 'such a GPU'}. "
            "If the cluster has none or labels them otherwise, it stays queued."
        )
