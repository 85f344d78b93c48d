"""A made-up fleet of any size. As the API server lists it, a pod is about 6.7 kB of JSON."""

import random
from typing import NamedTuple

PODS_PER_NODE = 10
GPU_PODS_PER_NODE = 4  # at most
NAMESPACES = ("audio", "infra", "language", "ranking", "robotics")
PRODUCTS = (
    ("NVIDIA-H100-80GB-HBM3", 8),
    ("NVIDIA-B200", 8),
    ("NVIDIA-A100-SXM4-40GB", 8),
    ("NVIDIA-L40S", 4),
)
RATES = {"H100": 2.10, "B200": 4.50, "A100": 1.10, "L40S": 0.80}
SINCE = "2025-06-01T08:00:00Z"
IMAGE = "lab.invalid/trainer:7"
GPU = "nvidia.com/gpu"


class Pod(NamedTuple):
    name: str
    namespace: str
    node: str | None
    gpus: int
    address: str = ""

    @property
    def collection(self):
        return f"/api/v1/namespaces/{self.namespace}/pods"

    @property
    def path(self):
        return f"{self.collection}/{self.name}"

    def manifest(self):
        disks = ("checkpoints", "datasets", "scratch", "shm")
        container = {
            "name": "trainer",
            "image": IMAGE,
            "args": ["python", "-m", "trainer.main", "--recipe", f"/mnt/datasets/recipes/{self.name}.toml"],
            "env": [
                {"name": f"OPTION_{number}", "value": f"{self.name}/option/{number}"} for number in range(21)
            ],
            "resources": {
                "limits": {"cpu": "4", "memory": "16Gi", **({GPU: self.gpus} if self.gpus else {})}
            },
            "volumeMounts": [{"name": disk, "mountPath": f"/mnt/{disk}"} for disk in disks],
        }
        spec = {
            "nodeName": self.node,
            "containers": [container],
            "volumes": [{"name": disk, "emptyDir": {}} for disk in disks],
        }
        return {"metadata": {"name": self.name, "labels": {"app": self.name}}, "spec": spec}

    def running(self):
        conditions = ("PodScheduled", "Initialized", "ContainersReady", "Ready")
        container = {"name": "trainer", "image": IMAGE, "imageID": IMAGE, "ready": True, "restartCount": 0}
        status = {
            "phase": "Running",
            "podIP": self.address,
            "startTime": SINCE,
            "conditions": [{"type": it, "status": "True", "lastTransitionTime": SINCE} for it in conditions],
            "containerStatuses": [{**container, "state": {"running": {"startedAt": SINCE}}}],
        }
        return {"status": status}


class Node(NamedTuple):
    name: str
    product: str
    gpus: int
    pods: list[Pod]

    def manifest(self):
        labels = {
            f"{GPU}.product": self.product,
            "kubernetes.io/hostname": self.name,
            "kubernetes.io/os": "linux",
            "node.kubernetes.io/instance-type": f"gpu-{self.gpus}x",
            "topology.kubernetes.io/region": "north-1",
        }
        room = {"cpu": "128", "memory": "1Ti", "pods": "110", GPU: self.gpus}
        images = [{"names": [f"{IMAGE}-{it}@sha256:{it:064}"], "sizeBytes": 2**31} for it in range(20)]
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": SINCE}
        status = {"capacity": room, "allocatable": room, "conditions": [ready], "images": images}
        return {"metadata": {"name": self.name, "labels": labels}, "status": status}


def fleet_of(size):
    """The same on every call."""
    dice = random.Random(0)
    return [_node(number, dice) for number in range(size)]


def _node(number, dice):
    name, (product, gpus), pods = f"node-{number:05}", PRODUCTS[number % len(PRODUCTS)], []
    for place in range(PODS_PER_NODE):
        asked = dice.choice((0, 1, 1, 2, 4, 8)) if place < GPU_PODS_PER_NODE else 0
        held = asked if asked + sum(pod.gpus for pod in pods) <= gpus else 0
        address = f"10.{number // 256}.{number % 256}.{place + 1}"
        pod_name = f"{'train' if held else 'serve'}-{number:05}-{place}"
        pods.append(Pod(pod_name, dice.choice(NAMESPACES), name, held, address))
    return Node(name, product, gpus, pods)
