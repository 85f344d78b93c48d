"""Hosts whose cards are not all of one NVIDIA model, and how a job is kept to its own."""

import pytest

from gpufleet.model import RegistryLogin
from gpufleet.secret import Secret
from tests.lab import amd_smi
from tests.lab.image import IMAGE
from tests.support.command import gpufleet, write_config
from tests.support.waiting import wait_for

UNIFIED = {"memory.total": "[N/A]", "memory.used": "[N/A]"}
SHOW = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; sleep 1000")


@pytest.fixture
def lab(home):
    write_config(
        home,
        {
            "lab": {
                "type": "ssh",
                "hosts": ["gpu-01"],
                "rates": {"RTX3080": 0.1, "RTX3090": 0.2, "RTX4090": 0.6},
            }
        },
    )


def with_cards(hosts, *cards):
    host = hosts.start(gpus=len(cards))
    for index, (name, mib) in enumerate(cards):
        host.driver.set(index, {"name": f"NVIDIA {name}", "memory.total": f"{mib} MiB"})
    return host


def recording_docker(host):
    """No Docker engine runs in the lab, so this only records what it is asked."""
    host.install("docker", """[ "$1" != create ] || printf '%s\\n' "$@" >~/argv""")
    return lambda: (host.home() / "argv").read_text().splitlines()


def test_fit_price_and_largest_job_follow_each_card(hosts, lab, run):
    host = with_cards(
        hosts, ("GeForce RTX 3080", 10240), ("GeForce RTX 3090", 24576), ("GeForce RTX 4090", 24564)
    )
    for too_many in ("RTX3080:3", "2"):
        assert "no node has" in run("launch", "--gpus", too_many, "--yes", *SHOW, expect=1).err
    run("launch", "--name", "big", "--gpus", "RTX4090:1", "--yes", *SHOW)
    run("launch", "--name", "roomy", "--gpus", "20GB+", "--yes", *SHOW)
    for name, index in (("big", 2), ("roomy", 1)):
        assert wait_for(lambda name=name: run("logs", name).out) == f"{host.driver.cards[index]['uuid']}\n"
    listing = run("--once", "--format", "json").json
    jobs = {job["name"]: job["cost_per_hour"] for job in listing["jobs"]}
    assert jobs == {"big": 0.6, "roomy": 0.2}
    assert "RTX-4090" in run("ls", "--filter", "name:big").out
    assert listing["totals"]["cost_per_hour"] == 0.9
    metrics = run("--once", "--format", "prometheus").out
    for model, fits in (("RTX-3080", 1), ("RTX-3090", 0), ("RTX-4090", 0)):
        assert f'largest_fit_gpus{{model="{model}"}} {fits}' in metrics


def test_of_one_model_only_cards_with_enough_memory_fit(hosts, lab, run):
    host = with_cards(hosts, ("GeForce RTX 4090", 24564), ("GeForce RTX 4090", 49140))
    assert "no node has" in run("launch", "--gpus", "40GB+:2", "--yes", *SHOW, expect=1).err
    run("launch", "--name", "big", "--gpus", "40GB+", "--yes", *SHOW)
    assert wait_for(lambda: run("logs", "big").out) == f"{host.driver.cards[1]['uuid']}\n"


@pytest.mark.parametrize("adapter", [("DGX Display", 3911), ("GeForce GT 1030", 2048)])
def test_a_display_adapter_is_no_gpu(hosts, ssh_user, adapter):
    host = with_cards(hosts, adapter, ("A100-SXM4-80GB", 81920))
    host.driver.add_process(0, 1, "kwin_wayland")
    user = ssh_user("gpu-01")
    assert ([card.index for card in user.node().cards], user.inventory().jobs) == ([1], [])
    job = user.launch(run="echo $CUDA_VISIBLE_DEVICES")
    assert user.log(job, follow=True) == f"{host.driver.cards[1]['uuid']}\n"


def test_a_dgx_spark_is_free_until_it_has_a_process(hosts, lab, run):
    driver = hosts.start(gpus=1).driver
    driver.set(0, {"name": "NVIDIA GB10", **UNIFIED})
    assert run("--once", "--format", "json").json["totals"]["gpus_free"] == 1
    run("launch", "--gpus", "100GB+", "--yes", "--follow", "--", "true")
    driver.add_process(0, 1)
    assert run("--once", "--format", "json").json["totals"]["gpus_used"] == 1


def test_a_jetson_takes_one_job_and_docker_gets_its_runtime(hosts, ssh_user):
    host = hosts.start(gpus=1)
    host.driver.set(0, {"name": "Orin (nvgpu)", "uuid": "[N/A]", **UNIFIED})
    argv, user = recording_docker(host), ssh_user("gpu-01")
    job = user.launch(run="echo $CUDA_VISIBLE_DEVICES; sleep 1000")
    assert (wait_for(lambda: user.log(job)), user.node().counts.used) == ("0\n", 1)
    user.end(job)
    user.launch(image=IMAGE)
    assert argv()[1:3] == ["--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=0"]
    assert "--gpus" not in argv()


def test_docker_is_told_the_devices_so_that_a_daemon_reload_leaves_them(hosts, ssh_user):
    host = hosts.start(gpus=2)
    files = dict.fromkeys(("/dev/nvidiactl", "/dev/nvidia-uvm"), "")
    for card, minor in zip(host.driver.cards, (5, 2), strict=True):
        information = f"GPU UUID: \t {card['uuid']}\nBus Type: \t PCIe\nDevice Minor: \t {minor}\n"
        files[f"/proc/driver/nvidia/gpus/0000:0{minor}:00.0/information"] = information
    host.add_files(files)
    argv = recording_docker(host)
    ssh_user("gpu-01").launch(image=IMAGE)
    devices = [word.removeprefix("--device=/dev/") for word in argv() if word.startswith("--device")]
    assert devices == ["nvidiactl", "nvidia-uvm", "nvidia5"]


def test_a_private_image_is_pulled_by_the_daemon_of_the_users_context(hosts, ssh_user):
    host = hosts.start()
    host.run("mkdir -p ~/.docker/contexts; cd ~/.docker; echo rootless >current; touch contexts/rootless")
    # As docker does, it finds both the current context's name and its definition in the config's folder.
    host.install(
        "docker",
        """config=${DOCKER_CONFIG:-~/.docker}
        context=${DOCKER_CONTEXT:-$(cat "$config/current" || echo default)}
        [ "$context" = default ] || [ -e "$config/contexts/$context" ] || exit 1
        case $1 in
          image) exit 1 ;;
          context) echo "$context" ;;
          pull | create) echo "$context" >>~/daemons ;;
        esac""",
    )
    login = RegistryLogin(server="lab.invalid", username="team", password=Secret("pass-word-1"))
    ssh_user("gpu-01").launch(image=IMAGE, registry=login)
    assert host.run("cat ~/daemons; ls ~/.docker/contexts") == "rootless\n" * 3


def test_a_shell_in_a_job_has_its_cards_variables_and_folder(hosts, lab, run):
    host = hosts.start()
    run("launch", "--name", "train", "--gpus", "1", "--env", "RATE=3", "--yes", *SHOW)
    wait_for(lambda: run("logs", "train").out)
    seen = gpufleet("ssh", "train", stdin='echo "$CUDA_VISIBLE_DEVICES $RATE $PWD"\n').out
    assert seen.startswith(f"{host.driver.cards[0]['uuid']} 3 {host.home()}/gpufleet-jobs/")


@pytest.mark.parametrize("version", ["5.7", "7", "rocm-smi"])
def test_a_process_on_amd_cards_is_kept_to_them_by_rocms_own_numbers(hosts, ssh_user, version):
    host = hosts.start()
    pid = int(host.run("setpriv --reuid 61001 sleep 1000 >/dev/null 2>&1 & echo $!"))
    busy = amd_smi.device("0000:0c:00.0", pids=[(pid, 2**30)])
    amd_smi.install(host, [busy, amd_smi.device("0000:22:00.0"), amd_smi.device("0000:af:00.0")], version)
    user = ssh_user("gpu-01")
    assert user.job(f"python3-{pid}").owner == "team-a"
    run = 'echo "$ROCR_VISIBLE_DEVICES [$HIP_VISIBLE_DEVICES${CUDA_VISIBLE_DEVICES+set}]"; sleep 1000'
    job = user.launch(gpus=2, gpu_model="MI300X", env={"HIP_VISIBLE_DEVICES": "5"}, run=run)
    assert wait_for(lambda: user.log(job)) == "1,0 []\n"
    assert [card.jobs for card in user.node().cards[1:]] == [(job.id,), (job.id,)]


def test_a_container_gets_only_its_amd_cards_render_nodes(hosts, ssh_user):
    host = hosts.start(image=True)
    amd_smi.install(host, [amd_smi.device("0000:0c:00.0", used=9000), amd_smi.device("0000:22:00.0")])
    user = ssh_user("gpu-01", runtime="podman")
    job = user.launch(image=IMAGE, run="echo /dev/kfd* /dev/dri/*")
    assert user.log(job, follow=True) == "/dev/kfd /dev/dri/renderD129\n"
    argv = recording_docker(host)
    ssh_user("gpu-01").launch("second", image=IMAGE)
    assert argv()[1:3] == ["--device=/dev/kfd", "--group-add=0"]
    assert ("--device=/dev/dri/renderD129" in argv(), "--gpus" in argv()) == (True, False)
