"""Storage that exists, mounted where it is."""

import pytest

from gpufleet.providers.kubernetes.kinds import api_path
from tests.lab.image import IMAGE
from tests.support.command import write_config
from tests.support.spending import LAUNCH, configure
from tests.support.waiting import wait_for

READ = ("--follow", "--", "cat", "/data/set")


def create_in_phase(cluster, path, name, spec, phase):
    cluster.api.create(path, {"metadata": {"name": name}, "spec": spec})
    wait_for(lambda: cluster.api.get(f"{path}/{name}")["status"]["phase"] == phase, f"{name} to be {phase}")


@pytest.mark.xdist_group("cluster")
def test_a_claim_keeps_files_from_one_job_to_the_next(on_cluster, cluster, namespace, run, tmp_path):
    launch = ("launch", *on_cluster, "--yes", "--volume", "sets:/data")
    assert "has no claim named sets" in run(*launch, *READ, expect=1).err
    (folder := tmp_path / "disk").mkdir()
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    disk = {"capacity": size, "hostPath": {"path": str(folder)}, **modes}
    claim = {"resources": {"requests": size}, "volumeName": namespace, **modes}
    # A pod that reaches the scheduler before its claim is bound may not be tried again for five minutes.
    create_in_phase(cluster, api_path("v1", "persistentvolumes", None), namespace, disk, "Available")
    create_in_phase(cluster, api_path("v1", "persistentvolumeclaims", namespace), "sets", claim, "Bound")
    run(*launch, "--name", "write", "--follow", "--", "sh", "-c", "echo rows > /data/set")
    assert run(*launch, "--name", "read", *READ).out.endswith("rows\n")
    assert "one node at a time" in run(*launch, "--nodes", "2", "--dry-run", "--", "true").err


def test_a_hosts_folder_is_mounted_in_a_container_and_never_made(hosts, home, run):
    host = hosts.start("gpu-01", image=True)
    write_config(home, {"lab": {"type": "ssh", "hosts": ["gpu-01"], "runtime": "podman"}})
    folder = host.home() / "sets"
    launch = ("launch", "--yes", "--volume", f"{folder}:/data")
    assert "only a container" in run(*launch, *READ, expect=1).err
    assert "has no folder" in run(*launch, "--name", "early", "--image", IMAGE, *READ, expect=1).err
    host.run(f"mkdir {folder} && echo rows > {folder}/set")
    assert run(*launch, "--image", IMAGE, *READ).out.endswith("rows\n")


def test_a_lambda_launch_goes_to_its_filesystems_region(on_vm, lambda_cloud, run, tmp_path, monkeypatch):
    (product,) = (
        it for it in lambda_cloud.products.values() if it.sizes[0] == 8 and "H100" in it.description
    )
    product.regions = ("us-east-1", "us-west-3", "us-west-9")
    lambda_cloud.filesystems = [{"id": "f1", "name": "sets", "region": {"name": "us-west-3"}}]
    (tmp_path / "nfs/sets").mkdir(parents=True)
    (tmp_path / "nfs/sets/set").write_text("rows\n")
    monkeypatch.setattr("gpufleet.providers.lambda_cloud.provider.FILESYSTEMS_FOLDER", str(tmp_path / "nfs"))
    ran = run(
        *LAUNCH, "--volume", f"sets:{tmp_path}/a/data", "--follow", "--", "cat", f"{tmp_path}/a/data/set"
    )
    assert ran.out.endswith("rows\n")
    assert [machine.region for machine in lambda_cloud.machines.values()] == ["us-west-3"]


def test_a_runpod_pod_goes_to_its_volumes_data_centre_and_keeps_its_stage_there(pods, home, run):
    configure(home, pods)
    region = next(it.regions[-1] for it in pods.products.values() if "H100" in it.description)
    assert "has no volume named sets" in run(*LAUNCH, "--volume", "sets:/data", *READ, expect=1).err
    pods.volumes = [{"id": "v1", "name": "sets", "size": 10, "dataCenter": region}]
    run(*LAUNCH, "--volume", "sets:/data", "--follow", "--", "true")
    (request,) = (machine.request for machine in pods.machines.values())
    assert request["mounts"] == {"network": [{"volumeId": "v1", "path": "/data"}]}
    assert request["dataCenterIds"] == [region]
    assert request["env"]["GPUFLEET_STATE"] == f"/data/.gpufleet/{request['env']['GPUFLEET_LAUNCH_ID']}"


def test_a_provider_that_mounts_nothing_is_ruled_out(run):
    plan = run(
        "--demo", "launch", "--gpus", "H100", "--volume", "datasets:/data", "--dry-run", "--format", "json"
    ).json
    assert {it["provider"] for it in plan["candidates"]} == {"podbay"}
    assert {"provider": "prod", "reason": "it mounts no volumes"} in plan["ruled_out"]


@pytest.mark.parametrize("flag", ["sets", "sets:data", ":/data", "sets:/", "sets:/a/../b", "/a:/b:ro"])
def test_a_volume_needs_a_name_and_an_absolute_path(flag, run):
    assert (
        "datasets:/data"
        in run("--demo", "launch", "--gpus", "L4", "--volume", flag, "--dry-run", expect=2).err
    )
