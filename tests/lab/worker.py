"""A real kubelet on containerd, with no route out. Its pods run, log, exec and find each other by DNS."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.lab.cluster import WORKER_NODE
from tests.lab.image import IMAGE, build_image
from tests.lab.tools import PREFIX, Unavailable

GPUS = 4
NODE_PATH = f"/api/v1/nodes/{WORKER_NODE}"
CNI_PLUGINS = Path("/usr/lib/cni")
NEEDED = ("containerd", "ctr", "runc", "ip", "socat", "unshare", "busybox", CNI_PLUGINS / "bridge")


class Worker(NamedTuple):
    name: str
    image: str
    gpus: int
    address: str


def start_worker(cluster):
    """It ends with the cluster."""
    if os.geteuid() != 0 or not all(shutil.which(program) for program in NEEDED):
        raise Unavailable(
            "root, containerd, runc, busybox-static, containernetworking-plugins, iproute2, socat"
        )
    folder, daemons = cluster.folder, cluster.daemons
    build_image(folder)
    daemons.start("relay", "socat", f"UNIX-LISTEN:{folder}/api.sock,fork", f"TCP:127.0.0.1:{cluster.port}")
    isolated = "unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
    script = Path(__file__).with_suffix(".sh")
    pid = daemons.start("worker", *isolated, "bash", script, folder, PREFIX / "bin", cluster.port)
    daemons.wait_for((folder / "worker-isolated").exists, "the worker's namespaces")

    address, pod_network = _connect(pid)
    _configure_runtime(folder, pod_network)
    _configure_kubelet(folder, address)
    (folder / "address.partial").write_text(address)
    (folder / "address.partial").rename(folder / "worker-address")
    _advertise_gpus(cluster)
    return Worker(WORKER_NODE, IMAGE, GPUS, address)


def load_image(cluster, archive):
    """Give a started worker one more image."""
    pid = (cluster.folder / "worker.pid").read_text()
    importing = ["ctr", "-n", "k8s.io", "images", "import", archive]
    subprocess.run(["nsenter", "-t", pid, "--mount", *importing], check=True, capture_output=True)


def _connect(pid):
    """Link this machine to the worker. The link's name claims its subnets, and it ends with the worker."""
    for number in range(1, 255):
        link = f"gpufleet{number}"
        added = _ip(f"link add {link} type veth peer name eth0 netns {pid}", check=False)
        if added.returncode == 0:
            address, pod_network = f"10.216.{number}.2", f"10.217.{number}.0/24"
            _ip(f"address add 10.216.{number}.1/24 dev {link}")
            _ip(f"link set {link} up")
            _ip(f"route add {pod_network} via {address}")
            return address, pod_network
        if "exists" not in added.stderr:
            break
    raise Unavailable(f"a virtual network link ({added.stderr.strip()})")


def _ip(arguments, check=True):
    return subprocess.run(["ip", *arguments.split()], capture_output=True, text=True, check=check)


def _configure_runtime(folder, pod_network):
    addresses = {"type": "host-local", "subnet": pod_network, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses}
    (folder / "cni").mkdir()
    (folder / "cni/10-lab.conflist").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "lab", "plugins": [bridge]})
    )
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{bin_dir = "{CNI_PLUGINS}", conf_dir = "{folder}/cni"}}
    """)
    (folder / "Corefile").write_text(f"""
        .:53 {{
            kubernetes cluster.local {{
                kubeconfig {folder}/kubeconfig lab
                pods insecure
            }}
        }}
    """)


def _configure_kubelet(folder, address):
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
        "resolvConf": "",
        "clusterDNS": [address],
        "clusterDomain": "cluster.local",
        "podLogsDir": f"{folder}/pod-logs",
    }
    (folder / "kubelet.json").write_text(json.dumps(settings))


def _advertise_gpus(cluster):
    api, wait_for = cluster.api, cluster.daemons.wait_for

    def usable():
        status = api.get(NODE_PATH)["status"]
        ready = any(state["type"] == "Ready" and state["status"] == "True" for state in status["conditions"])
        return ready and status["allocatable"].get("nvidia.com/gpu") == str(GPUS)

    wait_for(lambda: api.exists(NODE_PATH), "the worker to register")
    labels = {"nvidia.com/gpu.product": "NVIDIA-L4", "nvidia.com/gpu.memory": "23034"}
    api.patch(NODE_PATH, {"metadata": {"labels": labels}})
    api.patch(f"{NODE_PATH}/status", {"status": {"capacity": {"nvidia.com/gpu": str(GPUS)}}})
    wait_for(usable, "the worker to be ready")
    wait_for(lambda: api.exists(f"{NODE_PATH}/proxy/healthz"), "the kubelet to answer")
