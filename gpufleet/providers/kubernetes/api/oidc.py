"""The legacy `auth-provider` entry. kubectl still supports `oidc`, and has dropped the others."""

import base64
import json
import math
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import parse_qs, quote_plus, urlencode, urlsplit

import msgspec
from msgspec.structs import astuple

from gpufleet.providers.kubernetes.api.identity import LOG_IN, Identity, trust_context
from gpufleet.providers.kubernetes.api.kubeconfig import Access
from gpufleet.providers.kubernetes.api.schema import AuthProvider, read_pem
from gpufleet.sdk import Deadline, ProviderError, Secret, write_private_file
from gpufleet.sdk.http import ApiError, Client, Request, Response, Server
from gpufleet.sdk.text import redact
from gpufleet.sdk.threads import abandonable

T = TypeVar("T")

REFRESH_SECONDS = 25
TOKEN_KEYS = ("id-token", "refresh-token")
REPLACEMENTS = {"gcp": "gke-gcloud-auth-plugin", "azure": "kubelogin"}


class _Discovery(msgspec.Struct):
    token_endpoint: str
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)


class _Tokens(msgspec.Struct):
    id_token: str | None = None
    refresh_token: str | None = None  # None: the old one stays valid

    def __repr__(self) -> str:
        return "tokens"


def provider_identity(provider: AuthProvider, access: Access, deadline: Deadline) -> Identity:
    if provider.name != "oidc":
        raise ProviderError(
            f"The `{provider.name}` auth-provider is no longer supported, by kubectl either",
            f"Install {REPLACEMENTS.get(provider.name, 'its exec plugin')} and fetch the credentials again.",
        )
    # Each becomes a Secret, so that it is masked if the issuer repeats it in an error.
    secrets = {key: Secret(provider.config.get(key, "")) for key in (*TOKEN_KEYS, "client-secret")}
    token = secrets["id-token"]
    if _expiry(token) <= time.time():
        # It runs on if the caller gives up: the old refresh token is spent, so the new one must be saved.
        token = abandonable(lambda: _refresh(provider, access), deadline, "the OIDC issuer")
    return Identity(token=token, expires_at=_expiry(token))


def _expiry(token: Secret) -> float:
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.reveal().split(".")[1] + "=="))
        return float(claims.get("exp", math.inf))
    except (IndexError, ValueError, TypeError, AttributeError):
        return 0


def _refresh(provider: AuthProvider, access: Access) -> Secret:
    if not provider.config.get("refresh-token"):
        raise ProviderError("The OIDC token has expired, and there is no refresh token", LOG_IN)
    try:
        issued = _request_tokens(provider.config, Deadline(REFRESH_SECONDS))
    except (ProviderError, ValueError, RecursionError) as error:
        cause = error.cause if isinstance(error, ProviderError) else error
        raise ProviderError(f"Cannot renew the OIDC token: {cause}", LOG_IN) from None
    tokens = {key: Secret(token) for key, token in zip(TOKEN_KEYS, astuple(issued), strict=True) if token}
    if access.user_file:
        _save(access.user_file, provider, tokens)
    if "id-token" not in tokens or _expiry(tokens["id-token"]) <= time.time():
        raise ProviderError("The OIDC issuer did not renew the token", LOG_IN)
    return tokens["id-token"]


def _request_tokens(config: dict[str, str], deadline: Deadline) -> _Tokens:
    """The refresh grant of OAuth 2.0, at the endpoint that the issuer's discovery document names."""
    key = "idp-certificate-authority"
    tls = trust_context(read_pem(config.get(f"{key}-data", ""), config.get(key, ""), key), "The OIDC issuer")

    def call(url: str, type: type[T], request: Request) -> T:
        parts = urlsplit(url)
        if parts.scheme != "https" or not parts.hostname:
            raise ProviderError(f"the issuer's address {url!r} does not start with https://")
        server = Server(f"https://{parts.netloc}", name="the issuer", tls=tls)
        request = request._replace(path=parts.path, params=parse_qs(parts.query))
        with closing(Client(server, read_error=_read_error)) as client:
            return msgspec.json.decode(client.fetch(request, deadline).body, type=type)

    discovery = f"{config.get('idp-issuer-url', '').rstrip('/')}/.well-known/openid-configuration"
    issuer = call(discovery, _Discovery, Request("GET", ""))
    client_id, secret = config.get("client-id", ""), config.get("client-secret")
    form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"], "client_id": client_id}
    headers = [("Content-Type", "application/x-www-form-urlencoded")]
    if secret and "client_secret_basic" in issuer.token_endpoint_auth_methods_supported:
        login = base64.b64encode(f"{quote_plus(client_id)}:{quote_plus(secret)}".encode())
        headers.append(("Authorization", f"Basic {login.decode()}"))
    elif secret:
        form["client_secret"] = secret
    return call(issuer.token_endpoint, _Tokens, Request("POST", "", None, headers, urlencode(form).encode()))


def _read_error(response: Response) -> ApiError:
    said = " ".join(redact(response.body.decode(errors="replace")).split())[:200]
    return ApiError(f"the issuer answered HTTP {response.status} {said}", status=response.status)


def _save(file: Path, provider: AuthProvider, tokens: dict[str, Secret]) -> None:
    """Issuers retire a refresh token once it is used, so kubectl needs the new one too."""
    with suppress(OSError):
        content = file.read_bytes()
        for key, token in tokens.items():
            if old := provider.config.get(key):
                content = content.replace(old.encode(), token.reveal().encode())
        write_private_file(file.resolve(), content)
    provider.config.update({key: token.reveal() for key, token in tokens.items()})
