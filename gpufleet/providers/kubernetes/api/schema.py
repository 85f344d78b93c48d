"""The entries of a kubeconfig, under kubectl's own keys, and the files that they name."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from gpufleet.sdk import ProviderError, Secret, UsageError
from gpufleet.sdk.files import read_text

FETCH_AGAIN = "Fetch the cluster's credentials again."


class Context(Struct, frozen=True):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class Extension(Struct, frozen=True):
    name: str
    extension: Any = None


class Cluster(Struct, frozen=True, rename="kebab"):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: Secret | None = None  # may hold a password
    disable_compression: bool = False
    extensions: tuple[Extension, ...] = ()

    def read_authority(self) -> bytes:
        return read_pem(self.certificate_authority_data, self.certificate_authority, "certificate-authority")


class Variable(Struct, frozen=True):
    name: str
    value: str = ""

    def __repr__(self) -> str:
        return self.name  # The value is often a key.


class Exec(Struct, frozen=True, rename="camel"):
    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = ""

    def __repr__(self) -> str:
        return self.command  # The arguments may hold a client secret.


class AuthProvider(Struct, frozen=True):
    name: str
    config: dict[str, str] = {}

    def __repr__(self) -> str:
        return self.name  # The config holds tokens.


class User(Struct, frozen=True, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: Secret | None = None
    token: Secret | None = None
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: Secret | None = None
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}


def to_secret(kind: type, value: object) -> Secret:
    """The `dec_hook` for structs that hold secrets."""
    if not isinstance(value, str):
        raise TypeError("Expected `str`")
    return Secret(value.strip())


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
