"""Clusters as they are really run: read twice, grown on demand, locked down, or badly measured."""

import pytest

from gpufleet.providers.kubernetes.kinds import api_path
from tests.lab.cluster import rule
from tests.lab.daemons import free_ports
from tests.lab.image import IMAGE
from tests.support.command import write_config
from tests.support.listing import create_from, create_job, create_pod
from tests.support.manifests import GPU, H100, PRODUCT, container, node_pool, pod_spec, thing
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(run):
    def once(condition):
        def holds():
            found = run("--once", "--format", "json", expect=None).json
            return condition(found) and found

        return wait_for(holds, "the listing to catch up")

    return once


def named(report, view, name):
    return [row for row in report[view] if row["name"] == name]


def lab(cluster, **settings):
    return {"type": "kubernetes", "kubeconfig": cluster.kubeconfig, **settings}


def test_two_contexts_of_one_cluster_count_once(cluster, namespace, add_node, home, run, report, tmp_path):
    add_node("twice", {GPU: "8"}, H100, allocatable={GPU: "7"})
    create_job(cluster, namespace, "both", pod_spec(2, nodeName="twice"))
    write_config(home, {"admin": lab(cluster)})
    alone = report(lambda it: any(job["replicas"] for job in named(it, "jobs", "both")))
    elsewhere = cluster.write_kubeconfig(
        tmp_path / "other", cluster={"server": f"https://localhost:{cluster.port}"}
    )
    team = cluster.add_user(namespace_rules=[rule("list", "pods")], namespace=namespace)
    others = {
        "again": lab(cluster, kubeconfig=elsewhere, read_only=True),
        "team": lab(cluster, kubeconfig=team),
    }
    write_config(home, {"admin": lab(cluster), **others})
    together = report(bool)
    assert (together["totals"], len(together["jobs"])) == (alone["totals"], len(alone["jobs"]))
    assert (
        len([it for it in together["problems"] if it["kind"] == "unhealthy" and "twice" in it["subject"]])
        == 1
    )
    assert named(together, "nodes", "twice")[0]["aliases"] == ["again/node/twice"]
    assert "again, which is read_only" in run("cordon", "admin/node/twice", "--yes", expect=2).err
    assert "same cluster as admin" in run("doctor", expect=None).out


def test_an_ssh_host_that_is_a_node_is_one_row(cluster, add_node, hosts, home, run, report):
    host = hosts.start("box", gpus=4)
    # The host gets ids of its own, since it shares its kernel with the real kubelet.
    ids = "*machine-id) echo 4f1d ;; *boot_id) echo b007 ;; *product_uuid) ;;"
    host.install("cat", f'case $1 in {ids} *) exec /bin/cat "$@" ;; esac')
    add_node("box-node", {GPU: "4"}, H100)
    providers = {"ssh": {"type": "ssh", "hosts": ["box"]}, "lab": lab(cluster)}
    write_config(home, providers)
    report(lambda it: named(it, "nodes", "box") and named(it, "nodes", "box-node"))
    write_config(home, providers, same_machine=[["ssh/box", "lab/box-node"]])
    assert not named(report(bool), "nodes", "box")

    write_config(home, providers)
    identity = {"bootID": "b007", "machineID": "4f1d"}
    cluster.api.patch("/api/v1/nodes/box-node/status", {"status": {"nodeInfo": identity}})
    (row,) = named(report(lambda it: not named(it, "nodes", "box")), "nodes", "box-node")
    assert (row["aliases"], row["gpus"], row["load"] is None) == (["ssh/node/box"], 4, False)
    run("cordon", "box", "--yes")
    assert cluster.api.get("/api/v1/nodes/box-node")["spec"]["unschedulable"]


def test_a_rented_vm_that_has_joined_is_one_row_and_its_teardown_lists_its_pods(
    cluster, namespace, add_node, lambda_cloud, home, run, report, brisk
):
    machine = lambda_cloud.add_machine("rented", status=lambda_cloud.starting)
    add_node("joined", {GPU: "8"}, H100, spec={"providerID": f"lambda://{machine.id}"})
    create_pod(cluster, namespace, "tenant", pod_spec(2, nodeName="joined"), labels={"owner": "ana"})
    write_config(home, {"lambda": lambda_cloud.settings, "lab": lab(cluster, rates={"H100": 9})})
    shown = report(lambda it: named(it, "jobs", "tenant") and named(it, "nodes", "joined"))
    (row,) = named(shown, "nodes", "joined")
    assert (row["cost_per_hour"], row["gpus_free"], named(shown, "nodes", "rented")) == (
        machine.per_hour,
        6,
        [],
    )
    said = run("down", f"lambda/node/{machine.id}", "--yes").err
    assert f"It is also the node joined of lab. That ends {namespace}/tenant (of ana)." in said
    assert not lambda_cloud.machines


def test_an_eks_node_is_one_row_with_its_ec2_price_and_is_not_torn_down(
    cluster, namespace, add_node, aws, home, run, report
):
    machine = aws.add_machine("gpus-1", tags={"aws:eks:cluster-name": "prod", "eks:nodegroup-name": "gpus"})
    add_node("ip-10-0-0-7", {GPU: "8"}, H100, spec={"providerID": f"aws:///us-east-1a/{machine.id}"})
    create_pod(cluster, namespace, "tenant", pod_spec(2, nodeName="ip-10-0-0-7"))
    write_config(home, {"ec2": aws.settings, "lab": lab(cluster)})
    shown = report(lambda it: named(it, "jobs", "tenant") and named(it, "nodes", "ip-10-0-0-7"))
    (row,) = named(shown, "nodes", "ip-10-0-0-7")
    assert (row["cost_per_hour"], row["gpus_free"], named(shown, "nodes", "gpus-1")) == (55.04, 6, [])
    for name in ("ip-10-0-0-7", f"ec2/node/{machine.id}"):
        assert "it belongs to the EKS cluster prod" in run("down", name, "--yes", expect=1).err
    assert aws.changes() == []


def test_a_launch_goes_to_a_pool_at_zero_and_rents_nothing(
    cluster, namespace, add_kind, runpod, home, run, report
):
    add_kind("karpenter.sh/v1", "NodePool", "Cluster")
    create_from(cluster, None, node_pool("gpus", {"karpenter.k8s.aws/instance-family": ["p5"]}))
    write_config(
        home, {"runpod": runpod.settings, "lab": lab(cluster, namespace=namespace, default_image=IMAGE)}
    )
    said = run("launch", "--name", "grow", "--gpus", "H100:8", "--yes", "--", "true").err
    assert ("autoscaler to add one" in said, runpod.created) == (True, [])
    (pod,) = wait_for(lambda: cluster.api.items(api_path("v1", "pods", namespace)))
    about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
    event = {"reason": "TriggeredScaleUp", "message": "pod triggered scale-up: [{gpus 0->1}]"}
    create_from(cluster, namespace, thing("v1", "Event", "up", involvedObject=about, **event))
    report(
        lambda it: any("waits for a new node" in (job["reason"] or "") for job in named(it, "jobs", "grow"))
    )


@pytest.mark.parametrize("may_create_pods", [True, False])
def test_a_job_that_pod_security_would_never_let_start_is_no_success(
    cluster, namespace, use_cluster, run, may_create_pods
):
    rules = [rule("create get list delete", "jobs", "batch"), rule("list get", "pods namespaces")]
    user = cluster.add_user(
        namespace_rules=rules + [rule("create", "pods")] * may_create_pods, namespace=namespace
    )
    use_cluster(kubeconfig=user, default_image=IMAGE)
    launch = ("launch", "--gpus", "H100", "--yes")
    cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    assert "Its pods would be refused" in run(*launch, "--name", "refused", "--", "true", expect=1).err
    assert not cluster.api.exists(api_path("batch/v1", "jobs", namespace, "refused"))
    levels = ("pod-security.kubernetes.io/enforce-", "pod-security.kubernetes.io/warn=restricted")
    cluster.kubectl("label", "namespace", namespace, *levels)
    warned = wait_for(
        lambda: (ran := run(*launch, "--name", "warned", "--", "true", expect=None)).code == 0 and ran
    )
    assert "The cluster warns: would violate PodSecurity" in warned.err


def test_a_pod_of_a_cluster_wide_controller_is_torn_down_alone(
    cluster, namespace, add_kind, use_cluster, run, report
):
    add_kind("nvidia.com/v1", "ClusterPolicy", "Cluster")
    policy = create_from(cluster, None, thing("nvidia.com/v1", "ClusterPolicy", "cluster-policy"))
    create_from(cluster, namespace, thing("v1", "Pod", "validator", owner=policy, spec=pod_spec(99)))
    use_cluster()
    assert not named(report(lambda it: named(it, "jobs", "validator")), "jobs", "cluster-policy")
    assert "The ClusterPolicy cluster-policy stays" in run("down", "validator", "--yes").err
    assert cluster.api.exists("/apis/nvidia.com/v1/clusterpolicies/cluster-policy")


def serve_metrics(cluster, worker, namespace, metrics):
    """As GKE's exporter."""
    script = (
        'mkdir -p /tmp/www; echo "$METRICS" > /tmp/www/metrics; busybox httpd -f -p 9400 -h /tmp/www & wait'
    )
    ready = {"tcpSocket": {"port": 9400}, "periodSeconds": 1}
    server = container(script=script, env=[{"name": "METRICS", "value": metrics}], readinessProbe=ready)
    labels = {"app.kubernetes.io/name": "gke-managed-dcgm-exporter"}
    create_pod(
        cluster, namespace, "exporter", pod_spec(containers=[server], nodeName=worker.name), labels=labels
    )
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", "pods", "--all", "--timeout=200s")


def test_a_dead_card_that_is_still_on_offer_is_no_fit(cluster, worker, namespace, use_cluster, run, report):
    loads = "".join(f'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}"}} 0\n' for gpu in range(4))
    serve_metrics(cluster, worker, namespace, loads + 'DCGM_FI_DEV_XID_ERRORS{gpu="3"} 79')
    use_cluster(namespace=namespace, default_image=IMAGE)
    shown = report(lambda it: named(it, "nodes", worker.name)[0]["load"] == 0)
    assert any("XID 79: fallen off the bus" in it["message"] for it in shown["problems"])
    for gpus in ("L4:4", "L4:1"):
        assert "is faulty (XID 79" in run("launch", "--gpus", gpus, "--yes", "--", "true", expect=1).err


@pytest.mark.parametrize("source", ["exporter", "prometheus"])
def test_load_that_cannot_be_read_is_a_problem_and_fails_doctor(
    cluster, worker, namespace, use_cluster, run, report, source
):
    if source == "exporter":
        serve_metrics(cluster, worker, namespace, 'some_other_name{gpu="0"} 5')
    use_cluster(
        **{"prometheus_url": f"http://127.0.0.1:{free_ports(1)[0]}"} if source == "prometheus" else {}
    )
    report(lambda it: "unmeasured" in [problem["kind"] for problem in it["problems"]])
    assert "Idleness cannot be judged" in run("doctor", expect=1).out


def test_doctor_names_every_model_without_a_price(add_node, use_cluster, run, report):
    models = ["A10", "A30", "A40", "T4"]
    for model in models:
        add_node(model.lower(), {GPU: "1"}, {PRODUCT: f"NVIDIA-{model}"})
    use_cluster(rates={"L4": 1})
    report(lambda it: named(it, "nodes", "t4"))
    assert f"Spend leaves out {', '.join(models)}," in run("doctor").out


def test_one_who_cannot_see_the_nodes_is_told_that_it_may_queue_and_what_could_be_rented(
    member, runpod, home, run
):
    write_config(home, {"lab": {"type": "kubernetes"}, "runpod": runpod.settings})
    said = run("launch", "--gpus", "H100:8", "--yes", "--", "true").err
    assert "You may not see what is free on lab, so it may queue there." in said
    assert "add --provider runpod." in said
    assert not runpod.created
