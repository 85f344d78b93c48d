"""Start or stop a real Kubernetes on this machine, for trying things by hand and for benchmarks."""

import argparse
import sys
from pathlib import Path

from tests.lab.cluster import MARKER, Cluster, dismantle
from tests.lab.daemons import Daemons
from tests.lab.tools import PREFIX, Unavailable
from tests.lab.worker import start_worker


def up(folder, with_worker):
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty")
    cluster = Cluster(folder, detached=True)
    try:
        cluster.start()
        if with_worker:
            start_worker(cluster)
    except BaseException:
        cluster.stop()
        raise
    print(f"export KUBECONFIG={cluster.kubeconfig} PATH={PREFIX}/bin:$PATH")


def down(folder):
    if not (folder / MARKER).exists():
        sys.exit(f"{folder} holds no lab")
    dismantle(folder, Daemons(folder))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("folder", type=Path, help="holds all of its files, and is deleted by `down`")
    parser.add_argument("--worker", action="store_true", help="add a node whose pods really run; needs root")
    arguments = parser.parse_args()
    try:
        if arguments.action == "up":
            up(arguments.folder.resolve(), arguments.worker)
        else:
            down(arguments.folder.resolve())
    except Unavailable as needed:
        sys.exit(f"The lab needs {needed}")


main()
