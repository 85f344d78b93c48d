"""A shell in a pod, on the system's ssh."""

import hashlib
import re
import subprocess
from pathlib import Path

from gpufleet.errors import ProviderError
from gpufleet.providers.http.fields import Fields
from gpufleet.providers.machine.connection import path_option
from gpufleet.providers.runpod import RunPodSettings, is_login
from gpufleet.providers.runpod.pods import Pod
from gpufleet.storage import make_private_folder

_RUNPODCTL_KEYS = ("~/.runpod/ssh/runpodctl-ssh-key", "~/.runpod/ssh/RunPod-Key-Go")
_HOST = re.compile(r"[0-9A-Za-z][0-9A-Za-z.:-]*")


def ssh_route(pod: Pod, record: Fields, settings: RunPodSettings) -> tuple[str, str, int] | None:
    """User, host and port: the pod's own sshd where it is exposed, else RunPod's proxy."""
    direct, proxy = record["ssh"]["direct"], record["ssh"]["proxy"]
    if record["status"].text != "RUNNING" or not record["runtime"].is_object:
        return None
    for route, user in ((direct, pod.ssh_user or settings.ssh_user), (proxy, proxy["username"].text or "")):
        host, port = route["host"].text or "", route["port"].count
        if port and _HOST.fullmatch(host) and is_login(user):
            return user, host, port
    return None


def open_shell(pod: Pod, record: Fields, settings: RunPodSettings, state: Path) -> int:
    route = ssh_route(pod, record, settings)
    if route is None:
        raise ProviderError(f"SSH to {pod.name} is not ready", "Wait until its container runs.")
    user, host, port = route
    # Pods reuse addresses, and get a new host key with each fresh container disk.
    start = hashlib.sha256(f"{pod.id} {record['startedAt'].text} {host}".encode()).hexdigest()[:16]
    known_hosts = path_option("UserKnownHostsFile", make_private_folder(state) / "known_hosts")
    options = [f"HostKeyAlias=runpod-{start}", known_hosts, "StrictHostKeyChecking=accept-new"]
    command = ["ssh", "-tt", *(f"-o{option}" for option in options), *_identities(settings)]
    try:
        return subprocess.call([*command, "-p", str(port), "-l", user, "--", host])
    except OSError as error:
        raise ProviderError(f"Cannot run ssh ({error.strerror})", "Install the OpenSSH client.") from None


def _identities(settings: RunPodSettings) -> list[str]:
    """Naming any key turns ssh's own default keys off, so they are named too."""
    if settings.ssh_key:
        return ["-i", str(settings.ssh_key)]
    names = (*_RUNPODCTL_KEYS, "~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
    return [f"-i{path}" for name in names if (path := Path(name).expanduser()).is_file()]
