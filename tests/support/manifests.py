"""Kubernetes objects as plain dicts, for a real API server or for `Mapped`."""

import itertools

import msgspec

from gpufleet.fleet.collect.validation import faults_in
from gpufleet.model import Job, Node
from gpufleet.providers.kubernetes import KubernetesSettings, kinds
from gpufleet.providers.kubernetes.nodes.index import Gaps
from gpufleet.providers.kubernetes.state import ClusterState
from tests.lab.image import IMAGE

GPU = "nvidia.com/gpu"
PRODUCT = "nvidia.com/gpu.product"
H100 = {PRODUCT: "NVIDIA-H100-80GB-HBM3"}
_seconds = itertools.count()


def metadata(name, labels=None, owner=None, **more):
    """Each is younger than the one before. `owner` is another manifest."""
    hour, second = divmod(next(_seconds) % 86_400, 3600)
    created = f"2026-01-01T{hour:02}:{second // 60:02}:{second % 60:02}Z"
    fields = {"name": name, "namespace": "ml", "uid": f"uid-{name}", "creationTimestamp": created}
    return {**fields, "labels": labels or {}, "ownerReferences": owned_by(owner) if owner else [], **more}


def owned_by(owner):
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True, **identity}]


def node(name="n", resources=None, labels=H100, *, allocatable=None, ready="True", **spec):
    capacity = {
        "cpu": "64",
        "memory": "512Gi",
        "pods": "110",
        **({GPU: "8"} if resources is None else resources),
    }
    status = {
        "capacity": capacity,
        "allocatable": capacity | (allocatable or {}),
        "conditions": [{"type": "Ready", "status": ready}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata(name, labels),
        "spec": spec,
        "status": status,
    }


def annotated(manifest, annotations):
    return {**manifest, "metadata": {**manifest["metadata"], "annotations": annotations}}


def with_condition(manifest, type, status="True", **more):
    conditions = [*manifest["status"].get("conditions", ()), {"type": type, "status": status, **more}]
    return {**manifest, "status": {**manifest["status"], "conditions": conditions}}


def hami_register(cards, shares=10, model="NVIDIA-Tesla T4", mebibytes=15360, unhealthy=()):
    entries = (
        f"GPU-{card},{shares},{mebibytes},100,{model},0,{str(card not in unhealthy).lower()}:"
        for card in range(cards)
    )
    return {"hami.io/node-nvidia-register": "".join(entries)}


def container(limits=None, name="main", script="sleep 3600 & wait", **more):
    limits = {GPU: str(limits)} if isinstance(limits, int) else limits or {}
    command = ["sh", "-c", f"trap exit TERM; {script}"]
    return {"name": name, "image": IMAGE, "command": command, "resources": {"limits": limits}, **more}


def pod_spec(limits=1, script="sleep 3600 & wait", **more):
    containers = [container(limits, script=script)]
    return {"containers": containers, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, **more}


def pod(
    name="p", limits=1, *, on="n", phase="Running", labels=None, owner=None, meta=None, status=None, **spec
):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata(name, labels, owner, **(meta or {})),
        "spec": pod_spec(limits, nodeName=on, **spec),
        "status": {"phase": phase, **(status or {})},
    }


def batch_job(name="train", limits=1, *, labels=None, owner=None, status=None, **spec):
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata(name, labels, owner),
        "spec": {"template": {"spec": pod_spec(limits)}, **spec},
        "status": status or {},
    }


def thing(api_version, kind, name, *, labels=None, owner=None, **fields):
    named = metadata(name, labels, owner, uid=f"uid-{kind}-{name}")
    return {"apiVersion": api_version, "kind": kind, "metadata": named, **fields}


def kueue_workload(name, owner, *, queue="main", pods=2, gpus=4, **spec):
    pod_sets = [{"name": "workers", "count": pods, "template": {"spec": pod_spec(gpus)}}]
    spec = {"queueName": queue, "podSets": pod_sets, **spec}
    return thing("kueue.x-k8s.io/v1beta2", "Workload", name, owner=owner, spec=spec, status={})


def cluster_queue(name, limit, used, borrowed=0, **spec):
    granted = [{"name": GPU, "nominalQuota": limit}, {"name": "cpu", "nominalQuota": "900"}]
    usage = [{"name": "h100", "resources": [{"name": GPU, "total": str(used), "borrowed": str(borrowed)}]}]
    spec["resourceGroups"] = [{"flavors": [{"name": "h100", "resources": granted}]}]
    return thing(
        "kueue.x-k8s.io/v1beta2", "ClusterQueue", name, spec=spec, status={"flavorsReservation": usage}
    )


def local_queue(name, parent):
    return thing("kueue.x-k8s.io/v1beta2", "LocalQueue", name, spec={"clusterQueue": parent})


def node_pool(name, requirements, *, node_class="EC2NodeClass", taints=(), **spec):
    rules = [{"key": key, "operator": "In", "values": values} for key, values in requirements.items()]
    template = {"spec": {"requirements": rules, "taints": list(taints), "nodeClassRef": {"kind": node_class}}}
    return thing("karpenter.sh/v1", "NodePool", name, spec={"template": template, **spec})


def resource_slice(node_name, devices, *, name="slice", driver="gpu.nvidia.com", generation=1, of=1):
    pool = {"name": node_name, "generation": generation, "resourceSliceCount": of}
    spec = {"driver": driver, "nodeName": node_name, "pool": pool, "devices": devices}
    return thing("resource.k8s.io/v1", "ResourceSlice", name, spec=spec)


def device(name, **attributes):
    attributes = {"type": "gpu", "productName": "NVIDIA A100-PCIE-40GB", "uuid": f"GPU-{name}", **attributes}
    return {"name": name, "attributes": {key: {"string": value} for key, value in attributes.items()}}


def _by_name(records, kind):
    """The fleet takes this provider's types on trust, so every test of its mapping checks them."""
    assert not faults_in(list(records.values()), kind)
    return {record.name: record for record in records.values()}


class Mapped:
    """Maps manifests to records, with no server."""

    def __init__(self, *manifests, gaps=None, parks=False, **settings):
        self.state = ClusterState("k8s", KubernetesSettings(**settings), parks=parks)
        self.gaps = gaps or Gaps()
        self.put(*manifests)

    def put(self, *manifests):
        for manifest in manifests:
            collection = collection_of(manifest)
            self.state.apply(collection, [msgspec.convert(manifest, collection.item_type)])

    def remove(self, manifest):
        self.state.apply(collection_of(manifest), [], [manifest["metadata"]["uid"]])

    @property
    def nodes(self):
        self.state.rebuild(self.gaps)
        return _by_name(self.state.nodes.records, Node)

    @property
    def jobs(self):
        self.state.workloads.rebuild()
        return _by_name(self.state.workloads.records, Job)

    @property
    def node(self):
        (only,) = self.nodes.values()
        return only

    @property
    def job(self):
        (only,) = self.jobs.values()
        return only


def collection_of(manifest):
    version, kind = manifest["apiVersion"], manifest["kind"]
    listed = (*kinds.ALWAYS_READ, kinds.CLAIMS, *kinds.OPTIONAL)
    if kind == "Event" and manifest.get("reason") != "FailedCreate":
        return kinds.SCALING_EVENTS
    known = (one for one in listed if one.kind == kind and version in one.versions)
    return next(known, None) or kinds.owners(version, kind)
