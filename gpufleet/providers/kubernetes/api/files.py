"""Reads the files and certificates that a kubeconfig names."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpufleet.providers.kubernetes.api.schema import Cluster
from gpufleet.sdk import ProviderError, UsageError
from gpufleet.sdk.files import read_text

FETCH_AGAIN = "Fetch the cluster's credentials again."


@contextmanager
def as_provider_error() -> Iterator[None]:
    """A bad kubeconfig fails one provider, and not the whole command."""
    try:
        yield
    except UsageError as error:
        raise ProviderError(error.cause, error.fix) from None


def read_named_file(file: str, what: str) -> str:
    with as_provider_error():
        return read_text(Path(file), what)


def read_pem(encoded: str, file: str, key: str) -> bytes:
    """The content of `<key>-data`, or else of the file in `<key>`; empty when there is neither."""
    if not encoded:
        return read_named_file(file, key).encode() if file else b""
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ProviderError(f"`{key}-data` in the kubeconfig is not base64", FETCH_AGAIN) from None


def read_authority(cluster: Cluster) -> bytes:
    return read_pem(
        cluster.certificate_authority_data, cluster.certificate_authority, "certificate-authority"
    )
