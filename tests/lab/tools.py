"""Where the Kubernetes programs are, installing them on first use."""

import fcntl
import os
import pwd
import shutil
import subprocess
from pathlib import Path

PACKAGES = ("kubernetes-server", "kubernetes-client", "kubernetes-node", "etcd", "coredns", "k9s")
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
# Tests replace HOME, so ask the user database.
PREFIX = Path(pwd.getpwuid(os.getuid()).pw_dir) / ".cache/gpufleet-lab/tools"


class Unavailable(Exception):
    """This machine lacks what the lab needs. The message says what."""


def tool(name):
    """The path of one of the programs in PACKAGES."""
    if not _installed():
        _install()
    return str(PREFIX / "bin" / name)


def _installed():
    return all((PREFIX / "bin" / name).exists() for name in PROGRAMS)


def _install():
    wanted = f"{', '.join(PROGRAMS)} in {PREFIX}/bin"
    if not shutil.which("micromamba"):
        raise Unavailable(f"micromamba, or {wanted}")
    PREFIX.parent.mkdir(parents=True, exist_ok=True)
    with (PREFIX.parent / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _installed():
            return
        command = ["micromamba", "create", "-y", "-q", "-p", PREFIX, "-c", "conda-forge", *PACKAGES]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"{wanted} (micromamba said: {' '.join(result.stderr.split())[-200:]})")
