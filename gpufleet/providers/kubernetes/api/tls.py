"""The TLS settings for a cluster: whom we trust, and the certificate that we present."""

import base64
import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpcore

from gpufleet.providers.kubernetes.api.identity import Identity
from gpufleet.providers.kubernetes.api.schema import FETCH_AGAIN, Cluster, read_authority
from gpufleet.sdk import ProviderError, Secret

OPEN_FILES = Path("/proc/self/fd")


def tls_context(cluster: Cluster, identity: Identity) -> ssl.SSLContext:
    context = _checking_as_go_does(_trusting(cluster))
    if identity.key:
        _present(context, identity.certificate, identity.key)
    return context


def public_tls_context() -> ssl.SSLContext:
    return _checking_as_go_does(httpcore.default_ssl_context())


def _checking_as_go_does(context: ssl.SSLContext) -> ssl.SSLContext:
    """Any certificate given is an anchor. Python's strict mode is off: it refuses those of old clusters."""
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN | ssl.VERIFY_X509_TRUSTED_FIRST
    context.hostname_checks_common_name = False
    return context


def _trusting(cluster: Cluster) -> ssl.SSLContext:
    authority = read_authority(cluster)
    if authority and cluster.insecure_skip_tls_verify:
        raise ProviderError(
            "The cluster has both a certificate authority and `insecure-skip-tls-verify`",
            "Remove one of them from the kubeconfig.",
        )
    if not authority and not cluster.insecure_skip_tls_verify:
        return httpcore.default_ssl_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if cluster.insecure_skip_tls_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    try:
        context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise ProviderError(
            "The cluster's certificate authority is not a PEM certificate", FETCH_AGAIN
        ) from None
    return context


def _present(context: ssl.SSLContext, certificate: bytes, key: Secret) -> None:
    try:
        with _fleeting_file(certificate, key) as path:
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
def _fleeting_file(certificate: bytes, key: Secret) -> Iterator[str]:
    """OpenSSL takes a key only by path. If it must go to disk, the file is private and removed at once."""
    in_memory = hasattr(os, "memfd_create") and OPEN_FILES.is_dir()
    with os.fdopen(os.memfd_create("key"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(certificate + b"\n" + base64.b64decode(key.reveal()))
        file.flush()
        yield str(OPEN_FILES / str(file.fileno())) if in_memory else file.name
