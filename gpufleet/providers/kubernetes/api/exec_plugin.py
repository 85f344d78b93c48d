"""Runs a kubeconfig's `exec` credential plugin, away from the terminal and with a time limit."""

import base64
import math
import os
import selectors
import signal
import subprocess
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec

from gpufleet.providers.kubernetes.api.identity import LOG_IN, Identity, encoded_secret
from gpufleet.providers.kubernetes.api.kubeconfig import Access
from gpufleet.providers.kubernetes.api.schema import Exec
from gpufleet.sdk import Deadline, ProviderError, Secret, TimedOut
from gpufleet.sdk.text import redact

PLUGIN_SECONDS = 25
MAX_OUTPUT_BYTES = 1 << 20
SHOWN_ERROR_CHARACTERS = 600
POLL_SECONDS = 0.05
CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class _Issued(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None

    def __repr__(self) -> str:
        return "credentials"


class _ExecCredential(msgspec.Struct):
    status: _Issued


def run_plugin(plugin: Exec, access: Access, deadline: Deadline) -> Identity:
    name = f"credential plugin `{Path(plugin.command).name}`"
    if plugin.interactive_mode == "Always":
        raise ProviderError(
            f"The {name} needs a terminal, which gpufleet cannot give it",
            "Set `interactiveMode: IfAvailable` in the kubeconfig, and log in once with kubectl.",
        )
    with _start(plugin, access, name) as child, deadline.within(PLUGIN_SECONDS) as limit:
        try:
            with limit.on_cancel(lambda: _kill(child)):
                return _parse(_output(child, name, limit), name)
        finally:
            _kill(child)


def _start(plugin: Exec, access: Access, name: str) -> subprocess.Popen[bytes]:
    variables = {variable.name: variable.value for variable in plugin.env}
    try:
        return subprocess.Popen(
            [plugin.command, *plugin.args],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": _exec_info(plugin, access)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # It cannot open /dev/tty, and can be killed with its children.
        )
    except FileNotFoundError:
        fix = plugin.install_hint or "Install it, or correct `exec.command` in the kubeconfig."
        raise ProviderError(f"The {name} is not installed", fix) from None
    except (OSError, ValueError) as error:
        raise ProviderError(f"Cannot run the {name}: {error}", "Check `exec` in the kubeconfig.") from None


def _exec_info(plugin: Exec, access: Access) -> str:
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        cluster = access.cluster
        facts = {
            "server": access.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": base64.b64encode(cluster.read_authority()).decode(),
            "proxy-url": cluster.proxy_url and cluster.proxy_url.reveal(),
            "disable-compression": cluster.disable_compression,
        }
        config = next((item.extension for item in cluster.extensions if item.name == CLUSTER_EXTENSION), None)
        spec["cluster"] = {key: value for key, value in facts.items() if value} | {"config": config}
    return msgspec.json.encode(
        {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
    ).decode()


def _output(child: subprocess.Popen[bytes], name: str, limit: Deadline) -> bytes:
    output, errors = bytearray(), bytearray()
    with selectors.DefaultSelector() as pipes:
        assert child.stdout is not None
        assert child.stderr is not None
        pipes.register(child.stdout, selectors.EVENT_READ, output)
        pipes.register(child.stderr, selectors.EVENT_READ, errors)
        while not limit.ended:
            # Wait for its exit and not for its pipes to close: an agent that it started may hold them.
            exited = child.poll() is not None
            if not _drain(pipes, 0 if exited else POLL_SECONDS) and exited:
                break
            if len(output) + len(errors) > MAX_OUTPUT_BYTES:
                raise ProviderError(f"The {name} printed more than {MAX_OUTPUT_BYTES >> 20} MiB", LOG_IN)
    said = " ".join(redact(errors.decode(errors="replace")).split())[-SHOWN_ERROR_CHARACTERS:]
    said = said and f": {said}"
    if limit.cancelled:
        limit.check()
    if limit.ended:
        raise TimedOut(f"The {name} did not finish in time{said}", LOG_IN)
    if child.returncode:
        raise ProviderError(f"The {name} failed with exit code {child.returncode}{said}", LOG_IN)
    return bytes(output)


def _drain(pipes: selectors.BaseSelector, seconds: float) -> bool:
    ready = pipes.select(seconds)
    for pipe, _ in ready:
        if chunk := os.read(pipe.fd, 65536):
            pipe.data.extend(chunk)
        else:
            pipes.unregister(pipe.fileobj)
    return bool(ready)


def _parse(output: bytes, name: str) -> Identity:
    try:
        issued = msgspec.json.decode(output, type=_ExecCredential).status
    except (ValueError, RecursionError):
        issued = _Issued()
    if not (issued.token or issued.client_certificate_data):
        raise ProviderError(f"The {name} printed no valid ExecCredential", LOG_IN)
    return Identity(
        token=Secret(issued.token.strip()) if issued.token else None,
        certificate=(issued.client_certificate_data or "").encode(),
        key=encoded_secret((issued.client_key_data or "").encode()),
        expires_at=issued.expiration_timestamp.timestamp() if issued.expiration_timestamp else math.inf,
    )


def _kill(child: subprocess.Popen[bytes]) -> None:
    if child.returncode is None:
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
