"""What `--once` and `doctor` say of a real cluster."""

import json
import re
import socket

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from tests.lab.cluster import rule
from tests.support.command import gpufleet
from tests.support.listing import create_job, create_pod
from tests.support.manifests import GPU, H100, PRODUCT, container, pod_spec
from tests.support.waiting import wait_for

STATES = ("used", "free", "unavailable", "unknown")
EIGHT = {GPU: "8"}
PROMISED = {
    "providers": "name type status error as_of",
    "nodes": "id provider name status raw_status reason gpu_model gpus gpus_used gpus_free gpus_unavailable "
    "gpus_unknown slices load cost_per_hour cost_source region address created_at lease_expires_at",
    "gpus": "node index model state jobs load memory_gib memory_used_gib temperature_c power_w",
    "jobs": "id provider namespace name kind status raw_status reason owner gpus cost_per_hour "
    "created_at replicas",
    "offers": "provider gpu_model gpus region tier price_per_hour price_per_gpu_hour available source as_of",
    "problems": "kind subject message cost_per_hour",
}


def report_with(run, jobs, *arguments, expect=0):
    def listed():
        report = run("--once", "--format", "json", *arguments, expect=expect).json
        return len(report["jobs"]) == jobs and report

    return wait_for(listed, "every job to be listed")


def counts(row):
    return row["gpus"], *(row[f"gpus_{state}"] for state in STATES)


def test_awkward_nodes_are_counted_in_physical_cards(cluster, namespace, add_node, use_cluster, run):
    add_node("x-idle", EIGHT, H100)
    add_node("x-silent", EIGHT, H100, ready="Unknown")
    add_node("x-lost", EIGHT, H100, allocatable={GPU: "6"})
    add_node("x-full", {GPU: "2"}, {"cloud.google.com/gke-accelerator": "nvidia-l4"})
    add_node("x-init", EIGHT, {"gpu.nvidia.com/class": "L40S"})
    add_node("x-checked", EIGHT, H100)
    add_node("x-shared", {GPU: "10"}, H100 | {f"{GPU}.count": "2", f"{GPU}.replicas": "5"})
    add_node("x-mig", {GPU: "3", "nvidia.com/mig-1g.10gb": "7"}, H100 | {f"{GPU}.count": "4"})
    add_node("x-dra", labels={PRODUCT: "NVIDIA-A10"})
    devices = [{"name": f"gpu-{number}"} for number in range(4)]
    pool = {"name": "x-dra", "generation": 1, "resourceSliceCount": 1}
    owner = {"apiVersion": "v1", "kind": "Node", "name": "x-dra"}
    owner["uid"] = cluster.api.get("/api/v1/nodes/x-dra")["metadata"]["uid"]
    slices, classes = "/apis/resource.k8s.io/v1/resourceslices", "/apis/scheduling.k8s.io/v1/priorityclasses"
    offered = {"driver": "gpu.nvidia.com", "nodeName": "x-dra", "pool": pool, "devices": devices}
    cluster.api.create(slices, {"metadata": {"name": namespace}, "spec": offered})
    cluster.api.create(classes, {"metadata": {"name": namespace}, "value": -1})
    pods = {
        "lost": pod_spec(2),
        "full": pod_spec(2),
        "init": pod_spec(2, initContainers=[container(1, name="sidecar", restartPolicy="Always")]),
        "checked": pod_spec(8, priorityClassName=namespace),
    }
    try:
        for name, spec in pods.items():
            create_pod(cluster, namespace, f"x-{name}", spec | {"nodeName": f"x-{name}"})
        create_job(cluster, namespace, "x-queued", pod_spec(16), suspend=True)
        use_cluster(rates={"H100": 2})
        report = report_with(run, 5, "--filter", "x-")
        offers = run("--once", "--format", "json", "--view", "prices").json["offers"]
    finally:
        cluster.api.delete(f"{slices}/{namespace}")
        cluster.api.delete(f"{classes}/{namespace}")

    nodes = {row["name"].removeprefix("x-"): row for row in report["nodes"]}
    assert {name: counts(row) for name, row in nodes.items()} == {
        "idle": (8, 0, 8, 0, 0),
        "silent": (8, 0, 0, 8, 0),
        "lost": (8, 2, 4, 2, 0),
        "full": (2, 2, 0, 0, 0),
        "init": (8, 3, 5, 0, 0),
        "checked": (8, 8, 0, 0, 0),
        "shared": (2, 0, 2, 0, 0),
        "mig": (4, 0, 3, 1, 0),
        "dra": (4, 0, 4, 0, 0),
    }
    assert [nodes[name]["gpu_model"] for name in ("idle", "full", "init")] == ["H100-SXM", "L4", "L40S"]
    for name, word in {"silent": "not ready", "lost": "unhealthy", "checked": "preemptible"}.items():
        assert word in nodes[name]["reason"]
    assert (nodes["shared"]["cost_per_hour"], nodes["shared"]["slices"][0]["total"]) == (4, 10)
    assert nodes["mig"]["slices"] == [{"name": "mig-1g.10gb", "total": 7, "used": 0}]
    assert counts(report["totals"]) == (52, 15, 26, 11, 0)
    assert (report["totals"]["cost_per_hour"], report["totals"]["gpus_unpriced"]) == (76, 14)

    for name, keys in PROMISED.items():
        rows = offers if name == "offers" else report[name]
        assert rows, name
        assert all(row.keys() >= set(keys.split()) for row in rows), name
    ids = [row["id"] for row in (*report["nodes"], *report["jobs"])]
    assert len(set(ids)) == len(ids)
    assert {problem["subject"] for problem in report["problems"]} <= set(ids)
    assert {name for card in report["gpus"] for name in (card["node"], *card["jobs"])} <= set(ids)


def test_cards_whose_holders_cannot_be_read_are_unknown_not_free(
    cluster, namespace, add_node, use_cluster, run
):
    add_node("seen", EIGHT, H100)
    create_pod(cluster, namespace, "mine", pod_spec(2, nodeName="seen"))
    own = [rule("list", "pods")]
    use_cluster(
        kubeconfig=cluster.add_user(rules=[rule("list", "nodes")], namespace_rules=own, namespace=namespace)
    )
    report = report_with(run, 1, "--filter", "h100", expect=3)
    assert report["providers"][0]["status"] == "partial"
    assert counts(report["totals"]) == counts(report["nodes"][0]) == (8, 2, 0, 0, 6)
    assert [offer["available"] for offer in report["offers"] if offer["tier"] == "owned"] == [None]
    assert re.search(r"seen .* \?/8 +\? ", run("--once", "--view", "nodes", expect=3).out)
    assert "2 used  ? free  6 unknown" in run("--once", "--filter", "h100", expect=3).out
    launch = run("launch", "--gpus", "H100:4", "--dry-run", "--format", "json", "--", "true").json
    assert [candidate["outlook"] for candidate in launch["candidates"]] == ["maybe"]


@pytest.fixture
def contexts(cluster, tmp_path, monkeypatch):
    """`lab`, beside `hung`, which accepts connections and never answers, and `dead`, which refuses them."""
    with socket.create_server(("127.0.0.1", 0)) as hung, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        document = json.loads(cluster.kubeconfig.read_text())
        for name, port in {"hung": hung.getsockname()[1], "dead": dead.getsockname()[1]}.items():
            document["clusters"].append({"name": name, "cluster": {"server": f"https://127.0.0.1:{port}"}})
            document["contexts"].insert(0, {"name": name, "context": {"cluster": name, "user": "lab"}})
        (tmp_path / "kubeconfig").write_text(json.dumps(document))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield


def test_a_context_that_never_answers_holds_up_no_other(add_node, contexts, run):
    add_node("n", EIGHT, H100)
    with open_fleet(Options(contexts=["hung", "lab"])) as fleet:
        fleet.start(lambda: None)
        snapshot = wait_for(lambda: (now := fleet.snapshot()).provider("lab").status == "ok" and now)
        assert snapshot.provider("hung").status == "loading"

    report = gpufleet("--once", "--all-contexts", "--format", "json", "--timeout", 4, expect=3, timeout=90)
    states = {one["name"]: one["status"] for one in report.json["providers"]}
    assert states == {"lab": "ok", "hung": "error", "dead": "error"}
    assert "lab/node/n" in [node["id"] for node in report.json["nodes"]]
    assert re.search(r"hung \(error\): .*[Tt]imed out", report.err)
    run("--once", "--context", "dead", expect=1)


def findings(ran):
    lines = [line.strip() for line in ran.out.splitlines() if line.strip()]
    assert len(set(lines)) == len(lines), ran.out
    return [line for line in lines if line.startswith(("warn", "FAIL"))]


def test_doctor_finds_nothing_wrong_for_an_administrator(use_cluster, run):
    use_cluster()
    ran = run("doctor")
    assert findings(ran) == []
    assert "Logged in as admin" in ran.out


def test_doctor_tells_a_member_what_to_ask_for(member, run):
    ran = run("doctor", expect=3)
    *abilities, outcome = findings(ran)
    assert [re.search("may not (.*?),", one)[1] for one in abilities] == [
        "see nodes",
        "see all jobs",
        "read GPU load",
    ]
    assert outcome == "warn  Nodes cannot be listed; Pods can be listed only in team-a."
    assert "a ClusterRole that allows: list nodes." in ran.out


@pytest.mark.parametrize("context", ["dead", "hung"])
def test_doctor_reports_a_server_that_is_out_of_reach_once(contexts, run, context):
    (failure,) = findings(run("doctor", "--context", context, "--timeout", 1, expect=1))
    assert "127.0.0.1" in failure
