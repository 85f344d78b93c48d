import pytest

from gpufleet.errors import Rejected
from gpufleet.providers.kubernetes.launch.network import SHIPPED, shipped_names
from tests.support.kubernetes_plans import (
    FABRICS,
    GKE,
    environment,
    gpu_node,
    main_container,
    plan,
    pod_spec,
)

TWO_NODES = {"nodes": 2, "gpus": 8, "gpu_model": "H100"}


def on_tcpxo(pod_config):
    return plan([FABRICS["gke-tcpxo"]], fast_network=True, pod_config=pod_config, **TWO_NODES)


@pytest.mark.parametrize("name", shipped_names())
def test_the_overlay_is_found_from_the_nodes_or_named_where_they_are_hidden(name):
    found = plan([FABRICS[name]], fast_network=True, **TWO_NODES)
    named = plan(settings={"network": name}, **TWO_NODES)
    for made in (found, named):
        assert made.changes
        assert all(line.startswith(f"network {name} added to ") for line in made.changes)
    assert found.warnings == ()


@pytest.mark.parametrize(
    ("nodes", "fields", "reason"),
    [
        ([FABRICS["eks-efa"]], {"nodes": 1}, "one node"),
        ([FABRICS["eks-efa"]], {"gpus": 1}, "does not take all the GPUs"),
        ([gpu_node("plain")], {}, "eks-efa does not fit"),
        ([], {"gpus": 1}, "eks-efa does not fit"),
        ([], {"gpu_model": "L4"}, "eks-efa does not fit"),
    ],
)
def test_an_overlay_is_left_out_where_it_does_not_fit(nodes, fields, reason):
    made = plan(nodes, {"network": "eks-efa"}, fast_network=True, **TWO_NODES | fields)
    assert made.changes == ()
    assert reason in made.warnings[-1]


def test_no_overlay_is_applied_unasked():
    assert plan([FABRICS["eks-efa"]], **TWO_NODES).changes == ()


def test_efa_takes_what_the_nodes_really_have():
    limits = main_container(plan([FABRICS["eks-efa"]], fast_network=True, **TWO_NODES))["resources"]["limits"]
    assert limits == {"vpc.amazonaws.com/efa": "4", "hugepages-2Mi": str(2**30), "nvidia.com/gpu": "8"}


def test_only_the_nodes_with_the_fabric_are_selected():
    made = plan([gpu_node("plain"), FABRICS["gke-tcpxo"]], fast_network=True, **TWO_NODES)
    assert pod_spec(made)["nodeSelector"] == {GKE: "nvidia-h100-mega-80gb"}


def test_the_users_init_container_and_the_overlays_daemon_both_stay_whole():
    mine = {"name": "fetch", "image": "curl", "command": ["curl"]}
    [daemon] = pod_spec(on_tcpxo({}))["initContainers"]
    assert pod_spec(on_tcpxo({"spec": {"initContainers": [mine]}}))["initContainers"] == [daemon, mine]


def test_the_users_volumes_called_nvidia_and_sys_stay_apart_from_the_overlays():
    mine = [{"name": name, "emptyDir": {}} for name in ("nvidia", "sys")]
    theirs = pod_spec(on_tcpxo({}))["volumes"]
    assert pod_spec(on_tcpxo({"spec": {"volumes": mine}}))["volumes"] == [*theirs, *mine]


def test_a_task_without_gpus_or_labels_meets_no_surprise():
    made = plan([FABRICS["gke-tcpxo"]], {"network": "gke-tcpxo"}, nodes=2, queue="team", lease_seconds=60)
    assert made.changes == ()
    assert made.request[0]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"


def test_an_edited_copy_takes_the_place_of_the_shipped_file(home):
    (home / "mine.yaml").write_text((SHIPPED / "nebius-infiniband.yaml").read_text().replace("mlx5}", "own}"))
    assert environment(plan(settings={"network": "~/mine.yaml"}, **TWO_NODES))["NCCL_IB_HCA"] == "own"


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("efa", None, "Set `network` to coreweave-infiniband, eks-efa"),
        ("~/absent.yaml", None, "absent.yaml"),
        ("~/mine.yaml", "pod_config: [", "mine.yaml:1"),
        ("~/mine.yaml", "spec: {}", "mine.yaml:1.*spec"),
        ("~/mine.yaml", "pod_config: {spec: 1}", "spec must be a mapping"),
    ],
)
def test_a_bad_overlay_is_a_clear_error(home, name, text, problem):
    if text:
        (home / "mine.yaml").write_text(text)
    with pytest.raises(Rejected, match=problem):
        plan(settings={"network": name}, **TWO_NODES)
