"""Inventories of the real cluster."""

import re
from contextlib import closing
from functools import partial

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError, TimedOut
from gpufleet.model import Changes
from gpufleet.providers.kubernetes import sync
from gpufleet.providers.kubernetes.api import reflector
from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.kinds import api_path
from gpufleet.tasks.fit import fits_now
from tests.lab.cluster import rule
from tests.support.listing import applied, create_job, create_pod, listed_job, listed_node, soon, watched
from tests.support.manifests import GPU, H100, PRODUCT, container, device, pod_spec, resource_slice
from tests.support.waiting import wait_for

DRA = "resource.k8s.io/v1"


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def test_nodes_of_every_label_scheme_are_counted_side_by_side(cluster, namespace, add_node, open_kubernetes):
    add_node("mixed-a", {GPU: "8"}, H100, allocatable={GPU: "6"})
    add_node("mixed-b", {GPU: "4"}, {"cloud.google.com/gke-accelerator": "nvidia-l4"}, ready="Unknown")
    add_node("mixed-c", {GPU: "8"}, {"gpu.nvidia.com/class": "H200"})
    create_pod(cluster, namespace, "holder", pod_spec(2, nodeName="mixed-a"))
    provider = open_kubernetes(rates={"H100": 2})
    listed_job(provider, namespace, "holder")
    inventory = provider.inventory(soon())
    nodes = {node.name: (node.gpu_model, node.counts, node.cost_per_hour) for node in inventory.nodes}
    assert nodes["mixed-a"] == ("H100-SXM", (8, 2, 4, 2, 0), 16)
    assert nodes["mixed-b"] == ("L4", (4, 0, 0, 4, 0), None)
    assert nodes["mixed-c"] == ("H200", (8, 0, 8, 0, 0), None)
    assert inventory.partial is None


def test_the_real_scheduler_claims_a_dra_device(cluster, namespace, add_node, open_kubernetes, request):
    add_node("dra", labels=H100)
    devices = resource_slice("dra", [device(f"gpu-{index}") for index in range(4)])["spec"]
    for plural, name, spec in (("resourceslices", "dra", devices), ("deviceclasses", "gpu.nvidia.com", {})):
        cluster.api.create(api_path(DRA, plural), {"metadata": {"name": name}, "spec": spec})
        request.addfinalizer(partial(cluster.api.delete, api_path(DRA, plural, name=name)))
    wanted = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]}}
    cluster.api.create(
        api_path(DRA, "resourceclaims", namespace), {"metadata": {"name": "one"}, "spec": wanted}
    )
    create_pod(
        cluster, namespace, "user", pod_spec(None, resourceClaims=[{"name": "g", "resourceClaimName": "one"}])
    )

    provider = open_kubernetes()
    assert listed_job(provider, namespace, "user", lambda job: job.nodes).gpus == 1
    assert listed_node(provider, "dra", lambda node: node.counts.used).counts == (4, 1, 3, 0, 0)
    without_dra = open_kubernetes(kubeconfig=cluster.add_user(rules=[rule("list", "nodes pods")]))
    assert listed_node(without_dra, "dra").cards is None
    assert "ResourceSlices cannot be listed" in without_dra.inventory(soon()).partial


@pytest.mark.parametrize("discovery", ["works", "is refused"])
def test_add_ons_are_asked_for_only_where_discovery_does_not_rule_them_out(
    add_kind, open_kubernetes, monkeypatch, discovery
):
    add_kind("kueue.x-k8s.io/v1beta1", "ClusterQueue", "Cluster")
    asked, stream, get = [], Client.stream, Client.get

    def recording(client, path, *more, **options):
        asked.append(path)
        return stream(client, path, *more, **options)

    def refusing(client, path, *more, **options):
        if path == "/apis":
            raise ApiError(403, "Forbidden", "forbidden")
        return get(client, path, *more, **options)

    monkeypatch.setattr(Client, "stream", recording)
    if discovery == "is refused":
        monkeypatch.setattr(Client, "get", refusing)
    assert open_kubernetes().inventory(soon()).partial is None
    assert "/apis/kueue.x-k8s.io/v1beta1/clusterqueues" in asked
    assert ("/apis/karpenter.sh/v1beta1/nodepools" in asked) == (discovery == "is refused")


def test_a_namespace_only_user_gets_jobs_and_quota(cluster, namespace, open_kubernetes):
    quota = {"metadata": {"name": "gpus"}, "spec": {"hard": {f"requests.{GPU}": "4", "pods": "9"}}}
    create_job(cluster, namespace, "mine", pod_spec(2), suspend=True)
    cluster.api.create(api_path("v1", "resourcequotas", namespace), quota)
    rules = [rule("list", "pods resourcequotas"), rule("list", "jobs", "batch")]
    provider = open_kubernetes(kubeconfig=cluster.add_user(namespace_rules=rules, namespace=namespace))
    assert listed_job(provider, namespace, "mine").gpus == 2
    inventory = provider.inventory(soon())
    assert (inventory.nodes, inventory.nodes_hidden) == ((), True)
    assert [(quota.resource, quota.limit) for quota in inventory.quotas] == [(f"requests.{GPU}", 4)]
    assert f"only in {namespace}" in inventory.partial


def test_nodes_without_their_pods_are_never_free(cluster, namespace, add_node, open_kubernetes):
    add_node("half-seen", {GPU: "8"}, H100)
    create_pod(cluster, namespace, "own", pod_spec(2, nodeName="half-seen"))
    access = {
        "rules": [rule("list", "nodes")],
        "namespace_rules": [rule("list", "pods")],
        "namespace": namespace,
    }
    provider = open_kubernetes(kubeconfig=cluster.add_user(**access))
    assert listed_node(provider, "half-seen", lambda node: node.counts.used).counts == (8, 2, 0, 0, 6)


def test_a_job_whose_pods_cannot_be_listed_does_not_pass_for_queued(cluster, namespace, open_kubernetes):
    create_job(cluster, namespace, "placed", pod_spec(nodeName="elsewhere"))
    create_job(cluster, namespace, "held", suspend=True)
    reader = cluster.add_user(rules=[rule("list", "nodes"), rule("list", "jobs", "batch")])
    provider = open_kubernetes(kubeconfig=reader)
    job = listed_job(provider, namespace, "placed")
    assert (job.status, job.demand, job.reason) == ("unknown", None, "its pods cannot be listed")
    assert listed_job(provider, namespace, "held").status == "queued"


def test_a_user_who_may_list_nothing_gets_an_error(cluster, open_kubernetes):
    with pytest.raises(ProviderError, match="neither nodes nor the pods in default"):
        open_kubernetes(kubeconfig=cluster.add_user()).inventory(soon())


def test_statuses_are_those_that_kubectl_shows(cluster, namespace, add_node, open_kubernetes):
    add_node("statuses")
    running = {"state": {"running": {}}, "ready": True, "started": True}

    def ended(code, reason=""):
        return {"state": {"terminated": {"exitCode": code, "reason": reason}}}

    def waiting(reason):
        return {"state": {"waiting": {"reason": reason}}}

    cases = [
        ("Pending", [ended(0), running], [waiting("PodInitializing")]),
        ("Pending", [ended(3)], [waiting("PodInitializing")]),
        ("Pending", [waiting("ErrImagePull")], [waiting("PodInitializing")]),
        ("Running", [], [waiting("CrashLoopBackOff"), ended(1, "Error")]),
        ("Running", [], [ended(0, "Completed"), running]),
        ("Running", [], [running]),
        ("Failed", [], [ended(137, "OOMKilled"), ended(0, "Completed")]),
        ("Failed", [], [ended(9)]),
        ("Succeeded", [], [ended(0, "Completed")]),
    ]
    for number, (phase, init, main) in enumerate(cases):
        spec, status = pod_spec(nodeName="statuses"), {"phase": phase}
        for field, states in (("initContainer", init), ("container", main)):
            names = [f"{field.lower()}-{index}" for index in range(len(states))]
            spec[f"{field}s"] = [container(name=name) for name in names]
            status[f"{field}Statuses"] = [
                {"name": name, **state} for name, state in zip(names, states, strict=True)
            ]
        create_pod(cluster, namespace, f"case-{number}", spec)
        cluster.api.patch(api_path("v1", "pods", namespace, f"case-{number}") + "/status", {"status": status})
    create_pod(cluster, namespace, "leaving", pod_spec(None, nodeName="statuses"))
    cluster.api.delete(api_path("v1", "pods", namespace, "leaving"), grace=600)
    create_pod(cluster, namespace, "gated", pod_spec(schedulingGates=[{"name": "example.com/hold"}]))

    provider = open_kubernetes()
    listed_job(provider, namespace, "gated")
    ours = {job.name: job.raw_status for job in provider.inventory(soon()).jobs if job.namespace == namespace}
    rows = map(str.split, cluster.kubectl("get", "pods", "-n", namespace, "--no-headers").splitlines())
    assert ours == {row[0]: row[2] for row in rows}


@pytest.mark.parametrize(
    ("spec", "kind", "words"),
    [
        (pod_spec(9, **on("small")), "placement", "short of GPUs"),
        (pod_spec({GPU: "1", "cpu": "500"}, **on("small")), "placement", "short of CPU"),
        (pod_spec(nodeSelector={PRODUCT: "NVIDIA-Z900"}), "placement", "selector"),
        (pod_spec(**on("reserved")), "placement", "taint"),
        (
            pod_spec(volumes=[{"name": "d", "persistentVolumeClaim": {"claimName": "absent"}}]),
            "volume",
            "absent",
        ),
    ],
)
def test_a_job_that_the_scheduler_cannot_place_says_why(
    cluster, namespace, add_node, open_kubernetes, spec, kind, words
):
    add_node("small", {GPU: "8"}, H100)
    add_node("reserved", {GPU: "8"}, H100, spec={"taints": [{"key": "team", "effect": "NoSchedule"}]})
    create_job(cluster, namespace, "waits", spec)
    provider = open_kubernetes()
    job = listed_job(provider, namespace, "waits", lambda job: words in (job.reason or ""))
    assert (job.status, job.hindrance.kind) == ("queued", kind)
    assert fits_now(provider.inventory(soon()).nodes, job.demand) is (kind == "volume")


def test_a_job_whose_pods_a_quota_refuses_says_so(cluster, namespace, open_kubernetes):
    path = api_path("v1", "resourcequotas", namespace)
    cluster.api.create(path, {"metadata": {"name": "gpus"}, "spec": {"hard": {f"requests.{GPU}": "1"}}})
    wait_for(lambda: cluster.api.get(f"{path}/gpus")["status"].get("used"), "the quota to take effect")
    create_job(cluster, namespace, "greedy", pod_spec(2))
    job = listed_job(open_kubernetes(), namespace, "greedy", lambda job: job.hindrance)
    assert (job.status, job.replicas, job.hindrance.kind) == ("queued", (), "quota")
    assert job.reason.startswith("gpus allows 1 nvidia.com/gpu")


@pytest.mark.parametrize(
    ("trouble", "kind"),
    [
        ({"image": "lab.invalid/absent:1", "imagePullPolicy": "Never"}, "image"),
        ({"envFrom": [{"secretRef": {"name": "absent"}}]}, "setup"),
        ({"script": "exit 7"}, "crash"),
    ],
)
def test_a_pod_that_the_kubelet_cannot_run_says_why(
    cluster, worker, namespace, open_kubernetes, trouble, kind
):
    spec = pod_spec(containers=[container(1, **trouble)], restartPolicy="Always", **on(worker.name))
    create_pod(cluster, namespace, "stuck", spec)
    job = listed_job(open_kubernetes(), namespace, "stuck", lambda job: job.nodes and job.hindrance)
    assert (job.hindrance.kind, job.gpus_held) == (kind, 1)


def test_a_watch_follows_changes_and_keeps_the_other_records(cluster, namespace, add_node, open_kubernetes):
    add_node("busy", {GPU: "8"}, H100)
    add_node("calm", {GPU: "8"}, H100)
    deadline = Deadline(240)
    with closing(watched(open_kubernetes(), deadline)) as inventories:

        def nodes_once(used):
            for inventory in inventories:
                nodes = {node.name: node for node in inventory.nodes}
                if (
                    not inventory.loading
                    and {"busy", "calm"} <= set(nodes)
                    and nodes["busy"].counts.used == used
                ):
                    return nodes
            raise AssertionError("the watch ended")

        before = nodes_once(used=0)
        create_job(cluster, namespace, "train", pod_spec(3, **on("busy")))
        assert nodes_once(used=3)["calm"] is before["calm"]
        cluster.api.delete(api_path("batch/v1", "jobs", namespace, "train"))
        cluster.remove_pods(api_path("v1", "pods", namespace))
        assert nodes_once(used=0)["busy"] == before["busy"]
        deadline.cancel()
        with pytest.raises(Cancelled):
            next(inventories)


def test_details_hold_facts_and_the_schedulers_events(cluster, namespace, add_node, open_kubernetes):
    add_node("described", {GPU: "8"}, H100)
    create_job(cluster, namespace, "waits", pod_spec(9))
    provider = open_kubernetes()
    job = listed_job(provider, namespace, "waits", lambda job: "short of GPUs" in (job.reason or ""))
    said = {fact.label: fact.value for fact in provider.describe(job, soon()).facts}
    assert f"Insufficient {GPU}" in said["Scheduler"]
    reasons = {"SuccessfulCreate", "FailedScheduling"}
    wait_for(
        lambda: reasons <= {event.reason for event in provider.describe(job, soon()).events}, "its events"
    )
    facts = provider.describe(listed_node(provider, "described"), soon()).facts
    assert f"8 {GPU}, 192 CPUs, 2048 GiB" in [fact.value for fact in facts]


def test_a_watch_raises_once_any_one_list_may_be_stale(faulty_proxy, open_kubernetes):
    faulty_proxy.answer(r"/jobs\?.*watch=true", 500, times=99)
    with pytest.raises(ProviderError, match="HTTP 500"):
        list(open_kubernetes(kubeconfig=faulty_proxy.kubeconfig).watch(Deadline(240)))


@pytest.mark.parametrize("status", [404, 500])
def test_an_error_in_place_of_the_pods_is_no_empty_fleet(faulty_proxy, open_kubernetes, status):
    faulty_proxy.answer("/api/v1/pods", status, times=99)
    with pytest.raises(ProviderError, match=f"HTTP {status}"):
        open_kubernetes(kubeconfig=faulty_proxy.kubeconfig).inventory(soon())


def test_an_error_in_place_of_the_jobs_leaves_the_rest(faulty_proxy, open_kubernetes):
    faulty_proxy.answer("/batch/v1/jobs", 500, times=99)
    assert (
        "Jobs cannot be listed"
        in open_kubernetes(kubeconfig=faulty_proxy.kubeconfig).inventory(soon()).partial
    )


def test_slow_events_hold_up_no_rows(cluster, namespace, faulty_proxy, open_kubernetes, monkeypatch):
    create_job(cluster, namespace, "refused", pod_spec(runtimeClassName="absent"))
    listed_job(open_kubernetes(), namespace, "refused", lambda job: job.hindrance)
    monkeypatch.setattr(sync, "PENDING_REASON_SECONDS", 0)
    faulty_proxy.answer("/events", 429, headers={"Retry-After": "8"}, times=2)
    provider = open_kubernetes(kubeconfig=faulty_proxy.kubeconfig)
    with closing(provider.watch(soon())) as inventories:
        first = next(inventory for inventory in inventories if not inventory.loading)
    for inventory in (first, provider.inventory(soon())):
        assert [(job.name, job.reason) for job in inventory.jobs if job.namespace == namespace] == [
            ("refused", None)
        ]


def test_a_silent_server_ends_the_listing_at_its_deadline(faulty_proxy, open_kubernetes):
    faulty_proxy.go_silent()
    with pytest.raises(TimedOut):
        open_kubernetes(kubeconfig=faulty_proxy.kubeconfig).inventory(Deadline(0.5))


def test_only_what_counts_cards_has_the_short_watch(faulty_proxy, open_kubernetes):
    expected = {"nodes": 10, "pods": 10, "jobs": 10, "resourcequotas": 45, "runtimeclasses": 45}

    def timeouts():
        watches = (re.search(r"/(\w+)\?.*timeoutSeconds=(\d+)", line) for line in list(faulty_proxy.requests))
        found = {watch[1]: int(watch[2]) for watch in watches if watch and watch[1] in expected}
        return found.keys() == expected.keys() and found

    with closing(open_kubernetes(kubeconfig=faulty_proxy.kubeconfig).watch(Deadline(240))) as reports:
        next(reports)
        assert wait_for(timeouts, "a watch on each") == expected


def rows_of(inventory, name):
    nodes = [node for node in inventory.nodes if node.name.startswith(name)]
    return {row.id: row for row in (*nodes, *(job for job in inventory.jobs if job.namespace == name))}


@pytest.mark.parametrize("fault", [None, "cut", "expired"])
def test_rows_built_from_changes_equal_a_fresh_listing(
    cluster, namespace, add_node, faulty_proxy, open_kubernetes, monkeypatch, fault
):
    monkeypatch.setattr(reflector, "Intervals", partial(reflector.Intervals, watch=1, poll=0.1, rewatch=0.05))
    a, b, c = (f"{namespace}-{letter}" for letter in "abc")
    pods, jobs = api_path("v1", "pods", namespace), api_path("batch/v1", "jobs", namespace)
    for name in (a, b):
        add_node(name, {GPU: "8"}, H100)
    for name in ("leaving", "failing", "staying"):
        create_pod(cluster, namespace, name, pod_spec(1, nodeName=a))
    create_job(cluster, namespace, "removed", pod_spec(1), suspend=True)
    lister, watcher = open_kubernetes(), open_kubernetes(kubeconfig=faulty_proxy.kubeconfig)
    listed_job(lister, namespace, "removed")

    with closing(watcher.watch(Deadline(240))) as reports:
        inventory = next(report for report in reports if not report.loading)
        if fault:
            for plural in ("/pods", "/nodes", "/jobs"):
                watches = rf"{plural}\?.*watch=true"
                wait_for(partial(faulty_proxy.count, watches), "the first watch")
                before = faulty_proxy.count(watches)
                if fault == "cut":
                    faulty_proxy.cut(watches, after_bytes=400)
                else:
                    faulty_proxy.expire_next_watch(plural)
                wait_for(lambda: faulty_proxy.count(watches) > before, "the next watch")  # noqa: B023
                create_pod(cluster, namespace, f"during-{plural[1:]}", pod_spec(1, nodeName=a))
        add_node(c, {GPU: "4"}, H100)
        cluster.api.delete(f"/api/v1/nodes/{b}")
        cluster.api.patch(f"/api/v1/nodes/{a}", {"spec": {"unschedulable": True}})
        cluster.remove_pods(pods, fieldSelector="metadata.name=leaving")
        cluster.api.patch(f"{pods}/failing/status", {"status": {"phase": "Failed"}})
        cluster.api.delete(f"{jobs}/removed")
        create_job(cluster, namespace, "added", pod_spec(2, **on(c)), parallelism=2, completions=2)
        listed_job(lister, namespace, "added", lambda job: job.gpus_held == 4)

        for report in reports:
            assert isinstance(report, Changes)
            inventory = applied(inventory, report)
            if (rows := rows_of(inventory, namespace)) == rows_of(lister.inventory(soon()), namespace):
                break
    names = {row.name for row in rows.values() if not row.name.startswith("during-")}
    assert names == {a, c, "failing", "staying", "added"}
    assert (faulty_proxy.count(r"/pods\?(?!.*watch=true)") > 1) == (fault == "expired")
