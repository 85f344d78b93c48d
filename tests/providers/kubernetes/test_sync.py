"""What a watch reports. The informers' threads are replaced, so that each change is delivered in turn."""

import json
import math
import random
import sys
import tracemalloc
from contextlib import ExitStack, closing

import msgspec
import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Rejected
from gpufleet.model import Changes, Inventory, Pool, Task
from gpufleet.providers.kubernetes import KubernetesSettings, informers, kinds, sync
from gpufleet.providers.kubernetes.api.client import ApiError
from gpufleet.providers.kubernetes.api.reflector import Delta
from gpufleet.providers.kubernetes.provider import KubernetesProvider
from tests.support.kubernetes_plans import LAUNCH_ID, offer_for
from tests.support.listing import applied
from tests.support.manifests import GPU, batch_job, collection_of, device, node, pod, resource_slice, thing

KUBECONFIG = {
    "current-context": "c",
    "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "ml"}}],
    "clusters": [{"name": "c", "cluster": {"server": "https://cluster.invalid"}}],
}


class Watch:
    def __init__(self, provider, manifests, forbidden):
        self.provider, self._forbidden = provider, forbidden
        self.manifests = {manifest["metadata"]["uid"]: manifest for manifest in manifests}
        self.reports = provider.watch(Deadline(90))
        self._informers = {}

    def start(self, owner, collection, namespace):
        """In place of `Informers._start`: the collection is listed at once."""
        informer = informers.Informer(collection, namespace, loading=False)
        owner.changed.set()
        if collection in self._forbidden:
            informer.refusal = ApiError(403, "Forbidden", "forbidden")
            return informer
        self._informers[collection] = owner, informer
        listed = [one for one in self.manifests.values() if collection_of(one) == collection]
        owner.on_change(collection, msgspec.convert(listed, list[collection.item_type]), [])
        return informer

    def put(self, manifest):
        self.manifests[manifest["metadata"]["uid"]] = manifest
        self._deliver(manifest, Delta([msgspec.convert(manifest, collection_of(manifest).item_type)]))

    def remove(self, manifest):
        if self.manifests.pop(manifest["metadata"]["uid"], None):
            self._deliver(manifest, Delta(removed=[manifest["metadata"]["uid"]]))

    def settled(self):
        """An inventory, once the collections that the first ones point to have been read too."""
        inventory = None
        for _ in range(4):
            inventory = applied(inventory, next(self.reports))
        return inventory

    def _deliver(self, manifest, delta):
        if found := self._informers.get(collection_of(manifest)):
            found[0]._deliver(found[1], delta, 0)


@pytest.fixture
def watch(tmp_path, folders, monkeypatch):
    (tmp_path / "config").write_text(json.dumps(KUBECONFIG))
    monkeypatch.setattr(sync, "COALESCE_SECONDS", 0)
    monkeypatch.setattr(KubernetesProvider, "refresh_seconds", 0)

    def begin(*manifests, forbidden=()):
        provider = KubernetesProvider("k8s", KubernetesSettings(kubeconfig=tmp_path / "config"), folders)
        one = Watch(provider, manifests, forbidden)
        monkeypatch.setattr(informers.Informers, "_start", lambda *arguments: one.start(*arguments))
        stack.enter_context(closing(one.reports))
        return one, one.settled()

    with ExitStack() as stack:
        yield begin


def quota(name, resource, used):
    return thing(
        "v1", "ResourceQuota", name, spec={"hard": {resource: "8"}}, status={"used": {resource: used}}
    )


def test_a_change_is_reported_alone_and_quiet_is_an_empty_change(watch):
    leaving = pod("leaving", on="b")
    cluster, first = watch(node("a"), node("b"), node("c"), leaving, pod("staying", on="c"))
    assert first.pools == (Pool(queues=True, shares=True, max_nodes=math.inf),)
    cluster.put(pod("new", 2, on="a"))
    cluster.remove(leaving)
    changes = next(cluster.reports)
    assert {row.name for row in changes.updated} == {"a", "b", "new"}
    assert changes.removed == [job.id for job in first.jobs if job.name == "leaving"]
    assert changes.quotas is None

    cluster.put(quota("cpus", "cpu", "1"))
    assert next(cluster.reports) == Changes(updated=[], removed=[])
    cluster.put(quota("gpus", GPU, "3"))
    assert [one.used for one in next(cluster.reports).quotas] == [3]


def test_the_last_of_the_first_listing_is_reported_without_a_pause(watch, monkeypatch):
    cluster, _ = watch(node("a"))
    monkeypatch.setattr(sync, "COALESCE_SECONDS", 3600)

    def start(owner, collection, namespace):
        informer = cluster.start(owner, collection, namespace)
        informer.loading = collection == kinds.PODS
        return informer

    monkeypatch.setattr(informers.Informers, "_start", start)
    with closing(cluster.provider.watch(Deadline(30))) as reports:
        assert next(reports).loading
        cluster.put(pod("last", on="a"))
        whole = next(reports)
    assert (whole.loading, [job.name for job in whole.jobs]) == (False, ["last"])


def test_a_whole_inventory_comes_again_when_partial_changes(watch):
    cluster, first = watch(node("a"), forbidden=[kinds.SLICES])
    assert first.partial is None
    cluster.put(unadvertised := node("b", {}))
    report = next(cluster.reports)
    assert isinstance(report, Inventory)
    assert "ResourceSlices cannot be listed" in report.partial
    assert report.nodes[0] is first.nodes[0]
    cluster.remove(unadvertised)
    assert next(cluster.reports) == msgspec.structs.replace(first, nodes=tuple(first.nodes), jobs=())


def test_a_new_job_whose_pods_cannot_be_listed_does_not_pass_for_queued(watch):
    cluster, _ = watch(node(), forbidden=[kinds.PODS])
    cluster.put(batch_job())
    assert [job.status for job in next(cluster.reports).updated] == ["unknown"]


def test_a_plan_sees_the_nodes_that_came_and_went(watch):
    cluster, _ = watch(node("small", {GPU: "1"}))
    task = Task(name="train", gpus=8, image="app", command=("train",))
    cluster.put(large := node("large"))
    next(cluster.reports)
    assert cluster.provider.plan(task, offer_for(task), LAUNCH_ID).demand.gpus == 8
    cluster.remove(large)
    next(cluster.reports)
    with pytest.raises(Rejected, match="No node has 8"):
        cluster.provider.plan(task, offer_for(task), LAUNCH_ID)


def cost_of(step):
    """Lines run, and the peak of memory, which shows a copy of every row that takes only one line."""
    lines, before = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        step()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(before)
        tracemalloc.stop()


@pytest.mark.slow
def test_the_work_for_a_change_does_not_grow_with_the_cluster(watch):
    def cheapest_round(size):
        nodes = [node(f"n{index}") for index in range(size)]
        pods = [pod(f"p{index}", on=f"n{index}") for index in range(size)]
        waiting = [batch_job(f"j{index}") for index in range(size)]
        quotas = [quota(f"q{index}", "cpu", "1") for index in range(size)]
        cluster, _ = watch(*nodes, *pods, *waiting, *quotas, forbidden=[kinds.SLICES])

        def change():
            for manifest in (node("extra"), pod("new", on="n1"), batch_job("more"), quota("g", GPU, "1")):
                for apply in (cluster.put, cluster.remove):
                    apply(manifest)
                    assert next(cluster.reports) != Changes(updated=[], removed=[])

        # The least of several, since caches fill and tables grow now and then.
        return [min(costs) for costs in zip(*(cost_of(change) for _ in range(5)), strict=True)]

    (few_lines, few_bytes), (many_lines, many_bytes) = cheapest_round(10), cheapest_round(2000)
    assert many_lines == few_lines
    assert many_bytes < few_bytes + 4000  # One tuple of the nodes would take 16,000.


DEPLOYMENT = thing("apps/v1", "Deployment", "web")
REPLICA_SET = thing("apps/v1", "ReplicaSet", "web-1", owner=DEPLOYMENT)
# These never change, and make every kind of object worth reading.
FIXED = (
    pod("anchor", owner=thing("apps/v1", "ReplicaSet", "unread")),
    pod("anchor-2", owner=thing("apps/v1", "Deployment", "unread")),
    batch_job("podless"),
    resource_slice("elsewhere", [device("gpu-0")], name="fixed"),
)


def random_manifest(chance):
    pick, name = chance.choice, str(chance.randrange(4))
    job = batch_job(f"j{name}", pick([1, 2]), parallelism=pick([1, 2]), suspend=pick([False, False, True]))
    results = [{"driver": "gpu.nvidia.com", "pool": "n3", "device": f"gpu-{name}"}]
    allocation = {"allocation": {"devices": {"results": results}}, "reservedFor": [{"uid": f"uid-c{name}"}]}
    phase = pick(["Running", "Running", "Pending", "Succeeded", "Failed"])
    on, owner = pick(["n0", "n1", "n2", ""]), pick([None, job, REPLICA_SET])
    return pick(
        [
            node(f"n{name}", {} if name == "3" else {GPU: pick("48")}, ready=pick(["True", "False"])),
            *[pod(f"p{chance.randrange(12)}", pick([None, 1, 2]), on=on, phase=phase, owner=owner)] * 4,
            job,
            pick([DEPLOYMENT, REPLICA_SET]),
            quota(f"q{name}", pick([GPU, "cpu"]), pick("12")),
            resource_slice("n3", [device(f"gpu-{index}") for index in range(pick([2, 4]))]),
            thing("resource.k8s.io/v1", "ResourceClaim", f"c{name}", status=pick([{}, allocation])),
            pod(f"c{name}", None, on="n3", resourceClaims=[{"name": "g", "resourceClaimName": f"c{name}"}]),
            thing("v1", "Event", f"e{name}", involvedObject={"uid": f"uid-j{name}"}, message=pick("ab")),
        ]
    )


def unordered(inventory):
    return {row.id: row for row in (*inventory.nodes, *inventory.jobs)}, set(inventory.quotas)


@pytest.mark.parametrize("seed", range(8))
def test_changes_applied_in_order_equal_a_fresh_listing(watch, seed):
    chance = random.Random(seed)
    cluster, inventory = watch(*FIXED)
    for _ in range(80):
        for _ in range(chance.randint(1, 5)):
            chance.choice([cluster.put, cluster.put, cluster.remove])(random_manifest(chance))
        changes = next(cluster.reports)
        assert isinstance(changes, Changes)
        inventory = applied(inventory, changes)
        assert unordered(inventory) == unordered(watch(*cluster.manifests.values())[1])
