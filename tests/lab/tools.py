"""Where the lab's programs are, installing them on first use."""

import fcntl
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = ("kubernetes-server", "kubernetes-client", "kubernetes-node", "etcd", "coredns", "k9s")
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
# Tests replace HOME, so ask the user database.
PREFIX = Path(pwd.getpwuid(os.getuid()).pw_dir) / ".cache/gpufleet-lab/tools"
_ENVIRONMENT = dict(os.environ)  # with the user's own settings for pip


class Unavailable(Exception):
    """This machine lacks what the lab needs. The message says what."""


def tool(name):
    """The path of one of the programs in PACKAGES."""
    return _installed(PREFIX, PACKAGES, PROGRAMS) + f"/{name}"


def bucket_tool(name):
    """`rclone` or `weed`, which tests that need no Kubernetes can have alone."""
    return _installed(PREFIX.with_name("buckets"), ("rclone", "seaweedfs"), ("rclone", "weed")) + f"/{name}"


def apptainer():
    return _installed(PREFIX.with_name("apptainer"), ("apptainer",), ("apptainer",)) + "/apptainer"


def vast_cli():
    """It pins its dependencies, so it has an environment of its own."""
    prefix = PREFIX.with_name("vastai")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin/vastai").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", prefix], check=True)
            install = [prefix / "bin/pip", "install", "--quiet", "vastai==1.9.1"]
            result = subprocess.run(install, env=_ENVIRONMENT, capture_output=True, text=True)
            if result.returncode:
                raise Unavailable(f"Vast's CLI (pip said: {' '.join(result.stderr.split())[-200:]})")
    return f"{prefix}/bin/vastai"


def _installed(prefix, packages, programs):
    wanted = f"{', '.join(programs)} in {prefix}/bin"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not all((prefix / "bin" / name).exists() for name in programs):
            if not shutil.which("micromamba"):
                raise Unavailable(f"micromamba, or {wanted}")
            command = ["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", *packages]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise Unavailable(f"{wanted} (micromamba said: {' '.join(result.stderr.split())[-200:]})")
    return f"{prefix}/bin"
