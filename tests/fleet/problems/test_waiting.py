"""Why a job waits: on the real API server and scheduler, and on made-up rows for what they cannot show."""

import re
from dataclasses import dataclass

import pytest

from gpufleet.fleet.problems import waiting
from gpufleet.model import Demand, Hindrance, ProviderState
from gpufleet.tasks.policy import Policy
from tests.support.analysis import RENTED, SCHEDULER, ago, analysed, mapped_rows, only_problem
from tests.support.command import write_config
from tests.support.listing import create_job, create_pod
from tests.support.manifests import GPU, H100, PRODUCT, Mapped, batch_job, pod_spec, thing
from tests.support.manifests import node as node_manifest
from tests.support.rows import job, node, offer, snapshot
from tests.support.waiting import wait_for

EIGHT = {GPU: "8"}


@pytest.fixture
def problem_of(cluster, namespace, home, run):
    """Waits for a problem whose text has `telling`. The job's row must say the same."""
    write_config(home, {"lab": {"type": "kubernetes", "kubeconfig": cluster.kubeconfig}})

    def find(name, telling="The scheduler's verdict"):
        def listed():
            report = run("--once", "--format", "json", "--filter", f"namespace:{namespace}").json
            found = [one for one in report["problems"] if one["name"] == name and telling in str(one)]
            return found and (found[0], next(one for one in report["jobs"] if one["name"] == name))

        problem, row = wait_for(listed, f"the problem of {name}")
        assert row["status"] == "queued"
        assert row["reason"].lower().rstrip(".") in problem["message"].lower()
        return problem

    return find


def test_fragmentation_names_the_nodes_and_the_fewest_jobs_to_end(cluster, namespace, add_node, problem_of):
    for host, holders in {"a": [3], "b": [1, 2], "c": [2, 1], "d": [2, 2]}.items():
        add_node(host, EIGHT, H100)
        for at, gpus in enumerate(holders):
            create_pod(cluster, namespace, f"{host}{at}", pod_spec(gpus, nodeName=host))
    create_job(cluster, namespace, "big", pod_spec(8, nodeSelector=H100))
    problem = problem_of("big")
    assert problem["message"] == "Needs 8 H100-SXM on one node; 19 are free, at most 5 together."
    assert problem["details"][:5] == [
        f"Ending 1 job would make room: a0 ({namespace}).",
        *(f"{host}: 5 of 8 free" for host in "abc"),
        "d: 4 of 8 free",
    ]
    assert re.match(
        r"The scheduler's verdict: no node fits: \d+ of \d+ are short of GPUs", problem["details"][-1]
    )


def test_each_reason_that_the_nodes_give(cluster, namespace, add_node, problem_of):
    a100, l40s = {PRODUCT: "NVIDIA-A100-SXM4-80GB"}, {PRODUCT: "NVIDIA-L40S"}
    add_node("small", EIGHT | {"cpu": "16", "memory": "64Gi"}, H100)
    add_node(
        "kept", EIGHT, a100, spec={"taints": [{"key": "team", "value": "vision", "effect": "NoSchedule"}]}
    )
    add_node("drained", EIGHT, l40s, spec={"unschedulable": True})
    requests = {
        "absent": (1, {PRODUCT: "NVIDIA-B200"}, "Needs 1 B200; no node offers that GPU."),
        "taint": (1, a100, "Needs 1 A100-80GB-SXM; kept off the only such node: taint team=vision."),
        "selector": (
            1,
            H100 | {"zone": "b"},
            "Needs 1 H100-SXM; kept off the only such node: selector zone=b.",
        ),
        "cordon": (1, l40s, "Needs 1 L40S; the only such node is cordoned."),
        "size": (9, H100, "Needs 9 H100-SXM on one node; the largest offers 8."),
        "cpus": (
            {GPU: "1", "cpu": "32"},
            H100,
            "Needs 32 CPUs; nodes with 1 H100-SXM free have at most 16 left.",
        ),
        "memory": (
            {GPU: "1", "memory": "96Gi"},
            H100,
            "Needs 96 GiB of memory; nodes with 1 H100-SXM free have at most 64 GiB left.",
        ),
    }
    for name, (limits, selector, _) in requests.items():
        create_pod(cluster, namespace, name, pod_spec(limits, nodeSelector=selector))
    assert {name: problem_of(name)["message"] for name in requests} == {k: v[2] for k, v in requests.items()}


def test_quota(cluster, namespace, add_node, problem_of):
    add_node("n", EIGHT, H100)
    quotas = f"/api/v1/namespaces/{namespace}/resourcequotas"
    cluster.api.create(quotas, {"metadata": {"name": "team"}, "spec": {"hard": {f"requests.{GPU}": "2"}}})
    wait_for(lambda: cluster.api.get(f"{quotas}/team")["status"].get("used"), "the quota to be in force")
    create_job(cluster, namespace, "greedy", pod_spec(4))
    assert (
        problem_of("greedy", "quota")["message"]
        == "Over quota: team allows 2 nvidia.com/gpu, has 0 in use, and is asked for 4 more."
    )


def test_admission_by_kueue_with_what_the_nodes_would_say_next(cluster, namespace, add_node, problem_of):
    add_node("n", EIGHT, H100)
    metadata = {"name": "held", "labels": {"kueue.x-k8s.io/queue-name": "research"}}
    spec = {"suspend": True, "template": {"spec": pod_spec(9, nodeSelector=H100)}}
    cluster.api.create(f"/apis/batch/v1/namespaces/{namespace}/jobs", {"metadata": metadata, "spec": spec})
    problem = problem_of("held", "Kueue")
    assert problem["message"] == "Kueue has not admitted it from the queue research."
    assert problem["details"][0] == "Besides that, it needs 9 H100-SXM on one node; the largest offers 8."


def test_an_unbound_volume(cluster, namespace, add_node, problem_of):
    add_node("n", EIGHT, H100)
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
    cluster.api.create(claims, {"metadata": {"name": "data"}, "spec": claim})
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    create_job(cluster, namespace, "reader", pod_spec(1, volumes=volumes))
    message = problem_of("reader", "unbound")["message"]
    assert message == "Waits for a volume: pod has unbound immediate PersistentVolumeClaims."


def test_an_image_that_cannot_be_pulled(cluster, worker, namespace, problem_of):
    spec = pod_spec(2, nodeName=worker.name)
    spec["containers"][0] |= {"image": "lab.invalid/absent:1", "imagePullPolicy": "Never"}
    create_job(cluster, namespace, "typo", spec)
    problem = problem_of("typo", "image")
    assert problem["kind"] == "stuck"
    assert problem["message"].startswith("It holds 2 GPUs, and cannot pull its image: ErrImageNeverPull: ")


def test_kueues_own_verdict_is_given_where_there_is_one():
    held = batch_job(labels={"kueue.x-k8s.io/queue-name": "research"}, suspend=True)
    verdict = {"type": "QuotaReserved", "status": "False", "message": "insufficient quota in flavor h100"}
    workload = thing("kueue.x-k8s.io/v1beta1", "Workload", "w", owner=held, status={"conditions": [verdict]})
    problem = only_problem(**mapped_rows(Mapped(node_manifest(), held, workload)))
    assert problem.message == "Kueue: insufficient quota in flavor h100."


def queued(demand, **more):
    return job("waits", status="queued", demand=demand, **{"created_at": ago(hours=1), **more})


def test_the_cheapest_place_where_it_fits_now_is_offered():
    providers = [
        ProviderState(name="prod", type="test", status="ok"),
        ProviderState(name="cloud", type="test", status="ok", pools=[RENTED], can_launch=True),
    ]
    offers = [
        offer("H100-SXM", 30.0, 8),
        offer("H100-PCIe", 24.0, 8),
        offer("H100-NVL", 20.0, 8, available=False),
        offer("H100-SXM", 3.0, 1),
        offer("A100", 10.0, 8),
    ]
    rows = [node("n", used=3, free=5)], [queued(Demand(gpus=8, gpu_model="H100"))]
    problem = only_problem(*rows, providers=providers, offers=offers)
    assert (problem.offer.id, problem.remedy) == (offers[1].id, "launch")
    assert problem.details[0] == "It fits now on cloud: 8x H100-PCIe, $24.00/h."
    assert problem.summary == "needs 8 H100 on one node; only 5 free"


@pytest.mark.parametrize(
    ("demand", "message"),
    [
        (Demand(gpus=4, replicas=3), "Needs 3 replicas of 4 GPUs; there is room for 1."),
        (Demand(gpus=1, gpu_model="L4"), "Needs 1 L4; none are free."),
        (Demand(gpus=1, slice="mig-1g.10gb"), "Needs 1 mig-1g.10gb; no node offers that GPU."),
    ],
)
def test_other_shortages(demand, message):
    nodes = [node("n", used=3, free=5), node("full", used=4, free=0, gpu_model="L4")]
    assert only_problem(nodes, [queued(demand)]).message == message


class WithoutSupply:
    def objection(self, node):
        return None


class Raising(WithoutSupply):
    def supply(self, node):
        raise KeyError("gpus")


@dataclass
class Unhashable(WithoutSupply):
    def supply(self, node):
        return None


@pytest.mark.parametrize(
    ("constraints", "fault"),
    [(WithoutSupply(), "no attribute 'supply'"), (Raising(), "KeyError: 'gpus'"), (Unhashable(), "NoneType")],
)
def test_faulty_constraints_cost_only_their_own_jobs_reason(constraints, fault):
    odd = job("odd", status="queued", demand=Demand(gpus=8, constraints=constraints), created_at=ago(hours=1))
    found = analysed([node("n", used=3, free=5)], [odd, queued(Demand(gpus=8))])
    assert [row.reason for row in found.jobs] == [
        "waits to be scheduled",
        "needs 8 GPUs on one node; only 5 free",
    ]
    assert fault in next(one for one in found.problems if one.subject == odd.id).details[0]


def test_without_nodes_to_read_the_scheduler_speaks():
    hidden = [ProviderState(name="k8s", type="test", status="partial", nodes_hidden=True)]
    verdict = Hindrance(kind="placement", message="0/9 nodes are available")
    held = queued(Demand(gpus=1), hindrance=verdict, provider=SCHEDULER.name)
    assert only_problem([], [held], providers=hidden).message == "0/9 nodes are available."


def test_a_job_that_fits_gets_a_minute_to_be_placed():
    assert not analysed([node("n")], [queued(Demand(gpus=1), created_at=ago(seconds=59))]).problems
    assert only_problem([node("n")], [queued(Demand(gpus=1))]).message == "Waits to be scheduled."


def test_on_a_large_fleet_explanations_take_turns(monkeypatch):
    monkeypatch.setattr(waiting, "WALK_FOR_NEW_DEMANDS", 1)
    monkeypatch.setattr(waiting, "WALK_FOR_KNOWN_DEMANDS", 1)
    explainer = waiting.Explainer(Policy())
    jobs = [job(str(gpus), status="queued", demand=Demand(gpus=gpus), reason="Pending") for gpus in (7, 8)]

    def reasons(free):
        explainer.renew(snapshot([node("n", used=8 - free, free=free)], jobs), jobs, sparingly=False)
        return [explainer.by_job[it.id].why.rpartition("; ")[2] for it in jobs if it.id in explainer.by_job]

    assert reasons(5) == ["only 5 free"]
    assert reasons(5) == ["only 5 free", "only 5 free"]
    assert reasons(2) == ["only 2 free", "only 5 free"]
    assert reasons(2) == ["only 2 free", "only 2 free"]
