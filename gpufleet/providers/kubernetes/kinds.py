"""The collections that are read, and where the API serves each kind of object."""

from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from gpufleet.providers.kubernetes import objects
from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.objects import Fields, Named, Object
from gpufleet.sdk import Deadline


class Collection(NamedTuple):
    kind: str
    versions: tuple[str, ...]  # to try in turn
    item_type: type[Object]
    plural: str | None = None  # None: ask the server
    namespaced: bool = True
    selector: str | None = None  # of fields


_DRA = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
_KUEUE = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
_KARPENTER = ("karpenter.sh/v1", "karpenter.sh/v1beta1")

NODES = Collection("Node", ("v1",), objects.NodeObject, "nodes", namespaced=False)
PODS = Collection("Pod", ("v1",), objects.PodObject, "pods")
JOBS = Collection("Job", ("batch/v1",), objects.JobObject, "jobs")
QUOTAS = Collection("ResourceQuota", ("v1",), objects.QuotaObject, "resourcequotas")
SLICES = Collection("ResourceSlice", _DRA, objects.SliceObject, "resourceslices", namespaced=False)
CLAIMS = Collection("ResourceClaim", _DRA, objects.ClaimObject, "resourceclaims")
FAILED_CREATES = Collection("Event", ("v1",), objects.EventObject, "events", selector="reason=FailedCreate")
KUEUE_WORKLOADS = Collection("Workload", _KUEUE, objects.KueueWorkloadObject, "workloads")
CLUSTER_QUEUES = Collection("ClusterQueue", _KUEUE, objects.QueueObject, "clusterqueues", namespaced=False)
LOCAL_QUEUES = Collection("LocalQueue", _KUEUE, objects.QueueObject, "localqueues")
NODE_POOLS = Collection("NodePool", _KARPENTER, objects.NodePoolObject, "nodepools", namespaced=False)
RUNTIME_CLASSES = Collection(
    "RuntimeClass",
    ("node.k8s.io/v1",),
    objects.RuntimeClassObject,
    "runtimeclasses",
    namespaced=False,
    selector="metadata.name=nvidia",
)
# A selector cannot name several reasons, so it rules out the sources of nearly all other events.
SCALING_EVENTS = Collection(
    "Event",
    ("v1",),
    objects.EventObject,
    "events",
    selector="involvedObject.kind=Pod,source!=kubelet,source!=default-scheduler,reason!=Scheduled",
)

ADD_ONS = (KUEUE_WORKLOADS, CLUSTER_QUEUES, LOCAL_QUEUES, NODE_POOLS)  # which most clusters lack
EXTRAS = (*ADD_ONS, RUNTIME_CLASSES)
ALWAYS_READ = (NODES, PODS, JOBS, SLICES, QUOTAS, *EXTRAS)
# Rows do not wait long for these: events can be slow to list, and so can a kind whose webhook is down.
OPTIONAL = (FAILED_CREATES, SCALING_EVENTS, *EXTRAS)

_BUILT_IN_VERSIONS = ("v1", "apps/v1", "batch/v1")


class _Resource(Named, frozen=True):
    kind: str = ""
    namespaced: bool = False


class _ResourceList(Fields, frozen=True):
    resources: tuple[_Resource, ...] = ()


class _GroupVersion(Fields, frozen=True):
    group_version: str = ""


class _Group(Fields, frozen=True):
    versions: tuple[_GroupVersion, ...] = ()


class _GroupList(Fields, frozen=True):
    groups: tuple[_Group, ...] = ()


def owners(api_version: str, kind: str) -> Collection:
    """The collection that holds the owners of this kind."""
    for known in (PODS, JOBS):
        if (api_version, kind) == (known.versions[0], known.kind):
            return known
    return Collection(kind, (api_version,), Object)


def api_path(api_version: str, plural: str = "", namespace: str | None = None, name: str = "") -> str:
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    parts = ("namespaces" if namespace else "", namespace, plural, name)
    return "/".join([root, *(quote(part, safe="") for part in parts if part)])


def served_versions(client: Client, deadline: Deadline) -> frozenset[str]:
    """Such as `apps/v1`. Empty if the server does not tell."""
    try:
        groups = client.get("/apis", _GroupList, deadline).groups
    except ApiError:
        return frozenset()
    return frozenset(version.group_version for group in groups for version in group.versions)


def find_plural(client: Client, api_version: str, kind: str, deadline: Deadline) -> str:
    """Raises a 404 unless the server has such a kind, inside namespaces."""
    if api_version in _BUILT_IN_VERSIONS:
        return f"{kind.lower()}s"
    for resource in client.get(api_path(api_version), _ResourceList, deadline).resources:
        if resource.kind == kind and resource.namespaced and "/" not in resource.name:
            return resource.name
    raise ApiError(
        HTTPStatus.NOT_FOUND, "NotFound", f"The cluster has no {kind} of {api_version} in namespaces"
    )
