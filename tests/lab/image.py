"""A container image made from this machine's static busybox, so that no registry is needed."""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.lab.tools import Unavailable

IMAGE = "lab.invalid/busybox:1"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def build_image(folder, name=IMAGE, programs=()):
    """An archive for `ctr images import` or `podman load`. It has `sh`, these programs, and no `bash`."""
    layer = _layer(programs)
    config = {
        "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "100000"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    path = folder / "image.tar"
    with tarfile.open(path, "w") as archive:
        _add(archive, "manifest.json", json.dumps(manifest).encode())
        _add(archive, "config.json", json.dumps(config).encode())
        _add(archive, "layer.tar", layer)
    return path


def _layer(programs):
    busybox = shutil.which("busybox")
    if not busybox:
        raise Unavailable("busybox-static")
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        _add(archive, "bin", type=tarfile.DIRTYPE)
        _add(archive, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(archive, "bin/busybox", Path(busybox).read_bytes())
        for applet in applets:
            if applet != "busybox":
                _add(archive, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        for program in map(Path, programs):
            _add(archive, f"bin/{program.name}", program.read_bytes())
            linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
            for library in re.findall(r"\s/(\S+)", linked):
                _add(archive, library, Path("/", library).read_bytes())
    return layer.getvalue()


def _add(archive, name, content=b"", **attributes):
    entry = tarfile.TarInfo(name)
    for key, value in {"size": len(content), "mode": 0o755, **attributes}.items():
        setattr(entry, key, value)
    archive.addfile(entry, io.BytesIO(content))
