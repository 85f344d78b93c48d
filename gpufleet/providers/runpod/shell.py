"""A shell in a pod."""

import hashlib
from contextlib import closing
from pathlib import Path

from gpufleet.providers.runpod import RunPodSettings
from gpufleet.providers.runpod.pods import Pod
from gpufleet.sdk import ProviderError
from gpufleet.sdk.files import make_private_folder
from gpufleet.sdk.http import Fields
from gpufleet.sdk.ssh import is_host_name, is_user_name
from gpufleet.sdk.ssh.connection import Connections, Route
from gpufleet.sdk.ssh.keys import Keys, Login

_RUNPODCTL_KEYS = (".runpod/ssh/runpodctl-ssh-key", ".runpod/ssh/RunPod-Key-Go")


def ssh_login(pod: Pod, record: Fields, settings: RunPodSettings) -> Login | None:
    """The pod's own sshd where it is exposed, else RunPod's proxy. None until its container runs."""
    direct, proxy = record["ssh"]["direct"], record["ssh"]["proxy"]
    if record["status"].text != "RUNNING" or not record["runtime"].is_object:
        return None
    for way, user in ((direct, pod.ssh_user or settings.ssh_user), (proxy, proxy["username"].text or "")):
        host, port = way["host"].text or "", way["port"].count
        if port and is_host_name(host) and is_user_name(user):
            return Login(host, user, port)
    return None


def open_shell(pod: Pod, record: Fields, settings: RunPodSettings, state: Path) -> int:
    login = ssh_login(pod, record, settings)
    if login is None:
        raise ProviderError(f"SSH to {pod.name} is not ready", "Wait until its container runs.")
    # Pods reuse addresses, and get a new host key with each fresh container disk.
    this_start = hashlib.sha256(ascii((pod.id, record["startedAt"].text, login.address)).encode())
    alias = f"runpod-{this_start.hexdigest()[:16]}"
    options = login.options(_private_keys(settings, state), make_private_folder(state) / "known_hosts", alias)
    with closing(Connections()) as connections:
        return connections.to(Route(login.address, options)).interact()


def _private_keys(settings: RunPodSettings, state: Path) -> list[Path]:
    keys = Keys(settings.ssh_key, state)
    keys.check()
    return keys.existing() + [path for name in _RUNPODCTL_KEYS if (path := Path.home() / name).is_file()]
