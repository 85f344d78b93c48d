"""Network overlays: what a pod needs in order to use one provider's fast fabric."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpufleet.providers.kubernetes.launch import pod_config
from gpufleet.providers.kubernetes.launch.merge import Layer, merge
from gpufleet.sdk import Node, Rejected, Task, UsageError
from gpufleet.sdk.catalog import matches
from gpufleet.sdk.files import convert, load_yaml, path_from

SHIPPED = Path(__file__).with_name("networks")


class _Fits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    node_labels: Mapping[str, str] = {}  # keys and values may hold `*`
    node_resources: tuple[str, ...] = ()
    # These two are used instead where the nodes cannot be listed.
    gpu_models: tuple[str, ...] = ()
    gpus_per_node: int = 8

    def node(self, node: Node) -> bool:
        return all(node.handle.allocatable.get(name) for name in self.node_resources) and all(
            any(fnmatchcase(k, key) and fnmatchcase(v, value) for k, v in node.labels.items())
            for key, value in self.node_labels.items()
        )

    def model(self, model: str | None) -> bool:
        return not self.gpu_models or any(matches(wanted, model) for wanted in self.gpu_models)


class _Overlay(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pod_config: Any
    fits: _Fits = _Fits()
    whole_resources: tuple[str, ...] = ()  # the pod asks for all that a node has of these


class Network(NamedTuple):
    nodes: Sequence[Node]  # those of the suitable nodes that have it
    layer: Layer | None = None
    warning: str | None = None


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def choose_network(setting: str | None, task: Task, model: str | None, nodes: Sequence[Node]) -> Network:
    """The configured overlay, or else a shipped one, if it fits. `nodes` is empty where they are hidden."""
    if not (setting or task.fast_network):
        return Network(nodes)
    names = [setting] if setting else shipped_names() if nodes else []
    overlays = {name: _load(name) for name in names}
    if task.nodes == 1:
        unused = "The fast network is not set up: a job on one node has no use for it."
        return Network(nodes, warning=unused if task.fast_network else None)
    whole = [node for node in nodes if task.gpus and node.counts.total == task.gpus]
    for name, overlay in overlays.items():
        fitting = [node for node in whole if overlay.fits.node(node)]
        if fitting or (not nodes and task.gpus == overlay.fits.gpus_per_node and overlay.fits.model(model)):
            return Network(fitting, _layer(name, overlay, fitting))
    if nodes and not whole:
        reason = "the job does not take all the GPUs of a node"
    elif setting:
        reason = f"{setting} does not fit these GPUs or nodes"
    else:
        reason = "no overlay is known to fit these nodes; set `network` in the provider's config"
    return Network(nodes, warning=f"The fast network is not set up: {reason}.")


def _load(name: str) -> _Overlay:
    is_file = name.endswith((".yaml", ".yml"))
    if not is_file and name not in shipped_names():
        raise Rejected(
            f"There is no network overlay named {name!r}",
            f"Set `network` to {', '.join(shipped_names())} or the path of a .yaml file.",
        )
    try:
        path = path_from(name, Path()) if is_file else SHIPPED / f"{name}.yaml"
        return convert(load_yaml(path, "network overlay"), _Overlay)
    except UsageError as error:
        raise Rejected(error.cause, error.fix) from error


def _layer(name: str, overlay: _Overlay, nodes: Sequence[Node]) -> Layer:
    source = f"network {name}"
    pod = pod_config.read(overlay.pod_config, source)
    if nodes and overlay.whole_resources:
        amounts = {
            resource: int(min(node.handle.allocatable.get(resource, 0) for node in nodes))
            for resource in overlay.whole_resources
        }
        limits = {resource: str(amount) for resource, amount in amounts.items()}
        pod = merge(pod, {"spec": pod_config.for_main_container(resources={"limits": limits})}).pod
    return Layer(source, pod)
