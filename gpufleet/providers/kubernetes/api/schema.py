"""The entries of a kubeconfig file, under kubectl's own keys. Other keys are ignored, as kubectl does."""

from typing import Any

from msgspec import Struct, field

from gpufleet.sdk import Secret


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
