"""Pods for the lab's worker."""

from tests.lab.cluster import WORKER_NODE
from tests.lab.image import IMAGE
from tests.support.waiting import wait_for


class Pod:
    """Has one container for each keyword in `scripts`, which runs that shell script."""

    def __init__(self, cluster, namespace, scripts, *, name="pod", annotations=None, **spec):
        self._cluster, self.namespace, self.name = cluster, namespace, name
        self.path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        spec = {
            "nodeName": WORKER_NODE,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [container(*each) for each in scripts.items()],
            **spec,
        }
        metadata = {"name": name, "annotations": annotations}
        cluster.api.create(f"/api/v1/namespaces/{namespace}/pods", {"metadata": metadata, "spec": spec})

    def reaches(self, phase):
        wait_for(lambda: self._cluster.api.get(self.path)["status"]["phase"] == phase, f"phase {phase}")
        return self

    def run(self, script):
        """Through kubectl, in its default container."""
        return self._cluster.kubectl("-n", self.namespace, "exec", self.name, "--", "sh", "-c", script)


def container(name, script):
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", f"trap exit TERM; {script}"]}
