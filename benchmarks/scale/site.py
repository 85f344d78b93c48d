"""A seeded cluster in a folder, and the commands that look at it."""

import json
import os
import shutil
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.scale.manifests import NAMESPACES, RATES, fleet_of
from tests.lab import worker
from tests.lab.admin import AdminApi
from tests.lab.cluster import Cluster, dismantle
from tests.lab.daemons import Daemons
from tests.lab.tools import Unavailable, tool

GPUFLEET = str(Path(sys.executable).with_name("gpufleet"))
SEEDING_THREADS = 6


class Site:
    """Starts and seeds the cluster, unless an earlier run left it in `folder`."""

    def __init__(self, folder, size, *, with_worker):
        self.folder, self.nodes = folder, fleet_of(size)
        self.pods = [pod for node in self.nodes for pod in node.pods]
        seeded = folder / "seeded"
        try:
            if not seeded.exists():
                self._start(with_worker)
            self._connect()
            if not seeded.exists():
                self._seed()
                seeded.touch()
        except BaseException:
            self.stop()
            raise
        self.has_worker = self.api.exists(worker.NODE_PATH)
        self.use(GPUFLEET)

    def use(self, gpufleet):
        """Look at the cluster with this program. Each has a home folder of its own."""
        self.gpufleet = gpufleet
        self.environment = self._make_home(self.folder / ("home" if gpufleet == GPUFLEET else "other-home"))
        return self

    def stop(self):
        dismantle(self.folder, Daemons(self.folder))

    def add_pod(self, pod):
        self.api.create(pod.collection, pod.manifest())
        self.api.patch(f"{pod.path}/status", pod.running())

    def check_totals(self):
        """Figures from a program that counts wrongly would be worth nothing."""
        command = [self.gpufleet, "--once", "--format", "json", "--timeout", "300"]
        report = json.loads(subprocess.check_output(command, env=self.environment))
        counted = len(report["jobs"]), report["totals"]["gpus"], report["totals"]["gpus_used"]
        gpus = sum(node.gpus for node in self.nodes) + worker.GPUS * self.has_worker
        truth = sum(pod.gpus > 0 for pod in self.pods), gpus, sum(pod.gpus for pod in self.pods)
        if counted != truth:
            sys.exit(f"gpufleet counts (jobs, GPUs, used) as {counted}; the truth is {truth}")

    def has_command(self, name):
        asked = subprocess.run([self.gpufleet, name, "--help"], env=self.environment, capture_output=True)
        return asked.returncode == 0

    def once(self):
        return [self.gpufleet, "--once", "--view", "nodes", "--timeout", "300"]

    def kubectl(self):
        return [tool("kubectl"), "get", "nodes,pods", "-A", "-o", "wide"]

    def k9s(self):
        return [tool("k9s"), "--all-namespaces", "--command", "pods", "--readonly", "--splashless"]

    def download(self):
        """Both lists at once, from the server's cache, unpacked and thrown away."""
        # Without an agent of its own, curl gets indented JSON, which is slower.
        command = [
            "curl",
            "--no-progress-meter",
            "--fail",
            "--parallel",
            "--compressed",
            "--user-agent",
            "bench",
        ]
        command += ["--cacert", self.folder / "ca.crt", "--header", f"@{self.folder}/authorization"]
        return command + [f"{self._server}/api/v1/{kind}?resourceVersion=0" for kind in ("nodes", "pods")]

    def _start(self, with_worker):
        if self.folder.exists():
            sys.exit(f"{self.folder} was left half seeded: python -m tests.lab down {self.folder}")
        self.folder.mkdir(parents=True)
        cluster = Cluster(self.folder, detached=True)
        cluster.start()
        for needless in ("controllers", "scheduler"):  # They would only compete for the processor.
            cluster.daemons.stop(needless)
        try:
            if with_worker:
                worker.start_worker(cluster)
        except Unavailable as needed:
            print(f"The log cannot be measured without {needed}", file=sys.stderr)

    def _connect(self):
        kubeconfig = json.loads((self.folder / "kubeconfig").read_text())
        self._server = kubeconfig["clusters"][0]["cluster"]["server"]
        token = kubeconfig["users"][0]["user"]["token"]
        (self.folder / "authorization").write_text(f"Authorization: Bearer {token}")
        self.api = AdminApi(self._server, ssl.create_default_context(cafile=self.folder / "ca.crt"), token)

    def _seed(self):
        print(f"Seeding {len(self.nodes):,} nodes and {len(self.pods):,} pods", file=sys.stderr)
        for namespace in NAMESPACES:
            self.api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        with ThreadPoolExecutor(SEEDING_THREADS) as pool:
            list(pool.map(self._add_node, self.nodes))

    def _add_node(self, node):
        self.api.create("/api/v1/nodes", node.manifest())
        for pod in node.pods:
            self.add_pod(pod)

    def _make_home(self, home):
        """No program sees the user's own files, and k9s does not look for a newer version of itself."""
        shutil.rmtree(home / ".local", ignore_errors=True)  # An interrupted run leaves its sorts there.
        configs = {
            "gpufleet": {"providers": {"lab": {"type": "kubernetes", "rates": RATES}}},
            "k9s": {"k9s": {"skipLatestRevCheck": True}},
        }
        for program, config in configs.items():
            (home / ".config" / program).mkdir(parents=True, exist_ok=True)
            (home / ".config" / program / "config.yaml").write_text(json.dumps(config))
        return {
            "HOME": str(home),
            "PATH": os.environ["PATH"],
            "KUBECONFIG": str(self.folder / "kubeconfig"),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "COLORTERM": "truecolor",
        }
