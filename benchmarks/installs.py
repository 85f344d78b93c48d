"""Does an installed gpufleet work, outside the checkout?

    python -m benchmarks.installs [--python python3.13] [--no-cluster]

It installs the last commit as a built wheel and by its git+file:// URL, each into a fresh environment.
Each must have every file of the package, print the demo, open its dashboard in tmux and cope with an empty
home; then list, launch, tail and tear down on a real cluster. It needs a package index, tmux and root.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.lab.cluster import Cluster
from tests.lab.worker import start_worker
from tests.support.requirements import REPOSITORY
from tests.support.waiting import wait_for


def output_of(*argv, expect=0, **options):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == expect, f"{argv}: exit code {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


class Install:
    def __init__(self, python, requirement, folder):
        self.folder = folder
        output_of(python, "-m", "venv", folder / "venv")
        output_of(folder / "venv/bin/pip", "install", "--quiet", requirement)
        (home := folder / "home").mkdir()
        self.environment = {"HOME": str(home), "PATH": f"{folder}/venv/bin", "LANG": "C.UTF-8"}

    def run(self, program, *arguments, expect=0):
        return output_of(program, *arguments, expect=expect, env=self.environment, cwd=self.folder)

    def once(self, *arguments, expect=0):
        return json.loads(self.run("gpufleet", "--once", "--format", "json", *arguments, expect=expect))


def check_files(install, committed):
    (site,) = install.folder.glob("venv/lib/*/site-packages")
    assert not (lost := [name for name in committed if not (site / name).is_file()]), lost


def check_printing(install):
    assert install.once("--demo")["totals"]["gpus"] > 100
    assert "SIMULATED" in install.run("python", "-m", "gpufleet", "--demo", "--once")
    assert install.once(expect=1)["providers"] == []
    assert install.once("--view", "prices")["offers"]


def check_dashboard(install):
    def tmux(*arguments):
        return install.run(shutil.which("tmux"), "-S", install.folder / "tmux", "-f", os.devnull, *arguments)

    tmux("new-session", "-d", "-x", "132", "-y", "38", "gpufleet --demo; echo ended with $?; read line")
    try:
        for key, shown in (("1", "FITS"), ("2", "h100-01"), ("q", "ended with 0")):
            wait_for(lambda: tmux("capture-pane", "-p").strip(), "the first frame")
            tmux("send-keys", key)
            wait_for(lambda shown=shown: shown in tmux("capture-pane", "-p"), shown)
    finally:
        tmux("kill-server")


def check_main_job(install, cluster, worker):
    def used():
        (node,) = install.once("--view", "nodes")["nodes"]
        return node["gpus_used"]

    install.environment["KUBECONFIG"] = str(cluster.kubeconfig)
    job = ("sh", "-c", "trap exit TERM; echo hello from $SKYPILOT_NUM_GPUS_PER_NODE GPUs; sleep 600 & wait")
    flags = ("--name", "tried", "--gpus", "L4:2", "--image", worker.image, "--yes")
    install.run("gpufleet", "launch", *flags, "--", *job)
    wait_for(
        lambda: [row["status"] for row in install.once("--view", "jobs")["jobs"]] == ["running"], "the job"
    )
    assert used() == 2
    wait_for(lambda: "hello from 2 GPUs" in install.run("gpufleet", "logs", "tried"), "its log")
    install.run("gpufleet", "down", "tried", "--yes")
    assert used() == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--no-cluster", action="store_true")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpufleet-installs-")))
        output_of("git", "clone", "--quiet", REPOSITORY, clone := folder / "clone")
        committed = output_of("git", "ls-files", "gpufleet", cwd=clone).splitlines()
        output_of(sys.executable, "-m", "build", "--outdir", folder, clone)  # The wheel, by way of the sdist.
        if not arguments.no_cluster:
            cluster = Cluster(Path(tempfile.mkdtemp(prefix="gpufleet-lab-")))
            stack.callback(cluster.stop)
            cluster.start()
            worker = start_worker(cluster)
        for name, requirement in (("wheel", next(folder.glob("*.whl"))), ("git", f"git+file://{clone}")):
            install = Install(arguments.python, requirement, folder / name)
            check_files(install, committed)
            check_printing(install)
            check_dashboard(install)
            print(f"{name}: has all {len(committed)} files; --demo --once, the dashboard and --once work")
            if not arguments.no_cluster:
                check_main_job(install, cluster, worker)
                print(f"{name}: launch, logs and down work on the real cluster")


if __name__ == "__main__":
    main()
