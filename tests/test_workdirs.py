"""The user's code really arrives, through `gpufleet launch`, from a folder and from git."""

import hashlib
import json
import random
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager

import pytest

from tests.lab.daemons import Daemons, free_ports
from tests.lab.image import IMAGE, build_image
from tests.lab.worker import load_image
from tests.support.command import write_config
from tests.support.requirements import missing
from tests.support.waiting import wait_for

WEIGHTS = random.Random(1).randbytes(1_000_000)
EXPECTED = f"{hashlib.sha256(WEIGHTS).hexdigest()}  data/weights\nnothing ignored\n"
GIT_IMAGE = "lab.invalid/git:1"


@pytest.fixture
def code(tmp_path):
    folder = tmp_path / "code"
    (folder / "data").mkdir(parents=True)
    (folder / "data/weights").write_bytes(WEIGHTS)
    (folder / ".gitignore").write_text("*.ckpt\n")
    (folder / "last.ckpt").touch()
    (folder / "train").write_text(
        "#!/bin/sh\nsha256sum data/weights\n[ -e last.ckpt ] || echo nothing ignored\n"
    )
    (folder / "train").chmod(0o755)
    return folder


@contextmanager
def served(code, address="127.0.0.1"):
    """The folder as a git workdir. It is under a tag: the default branch has since lost its program."""
    if not shutil.which("git"):
        missing("git")
    git = ["git", "-C", code, "-c", "user.name=team", "-c", "user.email=team@example.com"]
    for step in ("init -q", "add .", "commit -qm one", "tag v1", "rm -q train", "commit -qm two"):
        subprocess.run([*git, *step.split()], check=True)
    [port], daemons = free_ports(1), Daemons(code.parent)
    daemons.start(
        "git",
        "git",
        "daemon",
        "--export-all",
        f"--base-path={code.parent}",
        f"--listen={address}",
        f"--port={port}",
    )

    def listens():
        with closing(socket.socket()) as attempt:
            return attempt.connect_ex((address, port)) == 0

    try:
        wait_for(listens, "git daemon")
        yield {"url": f"git://{address}:{port}/code", "ref": "v1"}
    finally:
        daemons.stop_all()


@pytest.fixture(params=["folder", "git"])
def workdir(request, code):
    if request.param == "folder":
        yield str(code)
    else:
        with served(code) as source:
            yield source


@pytest.fixture
def output_on(run, home, tmp_path):
    def launch(settings, workdir, *flags):
        write_config(home, {"there": settings})
        task = {"name": "train", "workdir": workdir, "run": "./train"}
        (tmp_path / "task.yaml").write_text(json.dumps(task))
        run("launch", tmp_path / "task.yaml", "--gpus", 1, "--yes", *flags)
        log = run("logs", "train", "--follow").out
        run("down", "train", "--yes")
        return log

    return launch


def test_on_an_ssh_host(hosts, output_on, workdir):
    hosts.start()
    assert output_on({"type": "ssh", "hosts": ["team-a@gpu-01"]}, workdir) == EXPECTED


@pytest.mark.parametrize("vendor", ["lambda_cloud", "fluidstack"])
def test_on_a_rented_vm(request, vendor, hosts, output_on, workdir):
    fake = request.getfixturevalue(vendor)
    fake.run_on(hosts.start_vm("192.0.2.7"))
    assert output_on(fake.settings, workdir) == EXPECTED


@pytest.mark.slow
def test_in_a_runpod_pod(runpod, output_on, workdir):
    assert output_on(runpod.settings, workdir, "--image", IMAGE) == EXPECTED


def test_from_git_in_a_kubernetes_pod(cluster, worker, namespace, output_on, code, tmp_path):
    this_machine = f"{worker.address.rpartition('.')[0]}.1"  # the near end of the worker's link
    with served(code, this_machine) as source:
        load_image(cluster, build_image(tmp_path, GIT_IMAGE, [shutil.which("git")]))
        settings = {"type": "kubernetes", "kubeconfig": cluster.kubeconfig, "namespace": namespace}
        assert output_on(settings, source, "--image", GIT_IMAGE, "--env", "GIT_TEMPLATE_DIR=") == EXPECTED
