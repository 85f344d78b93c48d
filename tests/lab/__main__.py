"""Start or stop a real Kubernetes or Slurm on this machine, for trying things by hand and for benchmarks."""

import argparse
import shlex
import sys
from pathlib import Path

from tests.lab import slurm
from tests.lab.cluster import MARKER, Cluster, dismantle
from tests.lab.daemons import Daemons
from tests.lab.tools import PREFIX, Unavailable
from tests.lab.worker import start_worker


def slurm_up(folder, with_accounting):
    lab = slurm.Slurm(folder, detached=True)
    try:
        lab.start(accounting=with_accounting)
    except BaseException:
        lab.stop()
        raise
    print(f"ssh -F {lab.write_ssh_config(folder / 'ssh_config')} ana  # or ben, or root")
    print(shlex.join([*lab.entering("ana"), "bash"]))


def kubernetes_up(folder, with_worker):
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
    if (folder / slurm.MARKER).exists():
        slurm.Slurm(folder).stop()
    elif (folder / MARKER).exists():
        dismantle(folder, Daemons(folder))
    else:
        sys.exit(f"{folder} holds no lab")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("folder", type=Path, help="holds all of its files, and is deleted by `down`")
    parser.add_argument("--worker", action="store_true", help="add a node whose pods really run; needs root")
    parser.add_argument("--slurm", action="store_true", help="in place of Kubernetes; needs root")
    parser.add_argument("--accounting", action="store_true", help="give Slurm a database")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if arguments.action == "down":
        down(folder)
        return
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty")
    try:
        if arguments.slurm:
            slurm_up(folder, arguments.accounting)
        else:
            kubernetes_up(folder, arguments.worker)
    except Unavailable as needed:
        sys.exit(f"The lab needs {needed}")


main()
