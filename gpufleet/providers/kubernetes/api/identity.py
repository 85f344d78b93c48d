"""What a request presents to prove who we are, and the TLS context that carries a client certificate."""

import base64
import math
import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpcore
import msgspec

from gpufleet.providers.kubernetes.api.schema import FETCH_AGAIN, Cluster
from gpufleet.sdk import ProviderError, Secret

LOG_IN = "Log in to the cluster again; `kubectl auth whoami` should then work."
_HEADER_SAFE = re.compile(r"[!-~]+( [!-~]+)*")
OPEN_FILES = Path("/proc/self/fd")


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    scheme: str = "Bearer"
    token: Secret | None = None
    certificate: bytes = b""  # PEM
    key: Secret | None = None  # PEM in base64: one line is cheaper to redact than thirty
    expires_at: float = math.inf  # by the wall clock, which runs in sleep

    def __post_init__(self) -> None:
        if self.token and not _HEADER_SAFE.fullmatch(self.token.reveal()):
            raise ProviderError(
                "The token is empty, or holds a line break or another character that HTTP cannot carry",
                FETCH_AGAIN,
            )
        if bool(self.certificate) != bool(self.key):
            raise ProviderError(
                "A client certificate and its key must be given together", "Add the one that is missing."
            )


def encoded_secret(content: bytes) -> Secret | None:
    return Secret(base64.b64encode(content).decode()) if content else None


def tls_context(cluster: Cluster, identity: Identity) -> ssl.SSLContext:
    authority = cluster.read_authority()
    if authority and cluster.insecure_skip_tls_verify:
        raise ProviderError(
            "The cluster has both a certificate authority and `insecure-skip-tls-verify`",
            "Remove one of them from the kubeconfig.",
        )
    context = trust_context(authority, "The cluster")
    if cluster.insecure_skip_tls_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if identity.key:
        _load_client_certificate(context, identity.certificate, identity.key)
    return context


def trust_context(authority: bytes, whose: str) -> ssl.SSLContext:
    """Trusts the certificates in `authority`, or the public authorities if it is empty."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if authority else httpcore.default_ssl_context()
    try:
        if authority:
            context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise ProviderError(
            f"{whose}'s certificate authority is not a PEM certificate", FETCH_AGAIN
        ) from None
    # As in Go, any trusted certificate is an anchor. Python's strict mode would refuse old clusters.
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN | ssl.VERIFY_X509_TRUSTED_FIRST
    context.hostname_checks_common_name = False
    return context


def _load_client_certificate(context: ssl.SSLContext, certificate: bytes, key: Secret) -> None:
    try:
        with _key_file(certificate, key) as path:
            context.load_cert_chain(path, password=b"")  # Without one, OpenSSL would ask on the terminal.
    except ssl.SSLError:
        raise ProviderError(
            "The client certificate and key do not match, are not PEM, or are locked by a password",
            FETCH_AGAIN,
        ) from None
    except OSError as error:
        raise ProviderError(
            f"Cannot load the client key: {error}", "Set TMPDIR to a writable folder."
        ) from None


@contextmanager
def _key_file(certificate: bytes, key: Secret) -> Iterator[str]:
    """OpenSSL takes a key only by path. If it must go to disk, the file is private and removed at once."""
    in_memory = hasattr(os, "memfd_create") and OPEN_FILES.is_dir()
    with os.fdopen(os.memfd_create("key"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(certificate + b"\n" + base64.b64decode(key.reveal()))
        file.flush()
        yield str(OPEN_FILES / str(file.fileno())) if in_memory else file.name
