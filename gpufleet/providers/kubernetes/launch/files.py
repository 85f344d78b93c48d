"""How a task's files reach its pods: in a Secret where they fit, else streamed into each running pod."""

import base64
from pathlib import Path

from gpufleet.providers.kubernetes.launch.manifests import owned
from gpufleet.providers.kubernetes.launch.merge import Json
from gpufleet.providers.kubernetes.launch.names import Names
from gpufleet.providers.kubernetes.launch.pod_config import for_main_container

MAX_SECRET_BYTES = 1_000_000  # The API server's limit is 1 MiB.
UPLOAD_WAIT_SECONDS = 900

_BUNDLE = "bundle.tar.gz"
_STORED = "/gpufleet/stored"
_UPLOADED = "/gpufleet/uploaded"
_PARTIAL = f"{_UPLOADED}/partial"

# A pod must not hold its GPUs for an upload that will never come. The wait starts again as long as it grows.
AWAIT_BUNDLE = f"""\
_silent=0 _received=
until GPUFLEET_BUNDLE={_STORED}/{_BUNDLE}; [ -f $GPUFLEET_BUNDLE ] ||
  {{ GPUFLEET_BUNDLE={_UPLOADED}/{_BUNDLE}; [ -f $GPUFLEET_BUNDLE ]; }}; do
  [ "$_received" = "$(ls -ln {_UPLOADED})" ] || _silent=0 _received=$(ls -ln {_UPLOADED})
  [ $((_silent += 1)) -le "${{GPUFLEET_UPLOAD_WAIT_SECONDS:-{UPLOAD_WAIT_SECONDS}}}" ] ||
    fail "the task's files did not arrive: the launch was interrupted, or this pod replaces an earlier one"
  step sleep 1
done
"""


def pod_spec(names: Names) -> Json:
    """Both ways in, since the size of the files is not known when the launch is planned."""
    mounts = [
        {"name": "gpufleet-stored", "mountPath": _STORED, "readOnly": True},
        {"name": "gpufleet-uploaded", "mountPath": _UPLOADED},
    ]
    volumes = [
        {"name": "gpufleet-stored", "secret": {"secretName": names.files, "optional": True}},
        {"name": "gpufleet-uploaded", "emptyDir": {}},
    ]
    return {**for_main_container(volumeMounts=mounts), "volumes": volumes}


def as_secret(bundle: Path, names: Names) -> Json | None:
    if bundle.stat().st_size > MAX_SECRET_BYTES:
        return None
    content = base64.b64encode(bundle.read_bytes()).decode()
    return owned("v1", "Secret", names.files, names, immutable=True, data={_BUNDLE: content})


def receiving_command(size: int) -> list[str]:
    """A dropped connection looks like the end of the input, so the length is checked."""
    complete = f"[ $(wc -c < {_PARTIAL}) -eq {size} ]"
    return ["sh", "-c", f"cat > {_PARTIAL} && {complete} && mv {_PARTIAL} {_UPLOADED}/{_BUNDLE}"]
