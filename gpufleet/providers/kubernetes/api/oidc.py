"""The legacy `auth-provider` entry. kubectl still supports `oidc`, and has dropped the others."""

import base64
import json
import math
import time
from contextlib import suppress
from pathlib import Path

from gpufleet.providers.kubernetes.api.errors import LOG_IN
from gpufleet.providers.kubernetes.api.identity import Identity
from gpufleet.providers.kubernetes.api.kubeconfig import Access
from gpufleet.providers.kubernetes.api.schema import AuthProvider
from gpufleet.sdk import Deadline, FleetError, ProviderError, Secret, write_private_file
from gpufleet.sdk.threads import abandonable

REFRESH_SECONDS = 25
TOKEN_KEYS = ("id-token", "refresh-token")
REPLACEMENTS = {"gcp": "gke-gcloud-auth-plugin", "azure": "kubelogin"}


def provider_identity(provider: AuthProvider, access: Access, deadline: Deadline) -> Identity:
    if provider.name != "oidc":
        raise ProviderError(
            f"The `{provider.name}` auth-provider is no longer supported, by kubectl either",
            f"Install {REPLACEMENTS.get(provider.name, 'its exec plugin')} and fetch the credentials again.",
        )
    # Each becomes a Secret, so that no error of the library can show it.
    secrets = {key: Secret(provider.config.get(key, "")) for key in (*TOKEN_KEYS, "client-secret")}
    token = secrets["id-token"]
    if _expiry(token) <= time.time():
        with deadline.within(REFRESH_SECONDS) as limit:
            token = abandonable(lambda: _refresh(provider, access), limit, "the OIDC issuer")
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
        renewed = _ask_issuer(provider.config)
    except FleetError:
        raise
    except Exception as error:  # The library passes on the errors of urllib3, requests and oauthlib.
        raise ProviderError(f"Cannot renew the OIDC token: {error}", LOG_IN) from None
    tokens = {key: Secret(renewed[key]) for key in TOKEN_KEYS}
    if _expiry(tokens["id-token"]) <= time.time():
        raise ProviderError("The OIDC issuer did not renew the token", LOG_IN)
    if access.user_file:
        _save(access.user_file, provider, tokens)
    return tokens["id-token"]


def _ask_issuer(config: dict[str, str]) -> dict[str, str]:
    import certifi
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    # The library checks no certificate unless it is given an authority, and renews only an expired token.
    expired = "e30." + base64.urlsafe_b64encode(b'{"exp":1}').decode() + ".e30"
    config = {
        "idp-certificate-authority": certifi.where(),
        "client-secret": "",
        **config,
        "id-token": expired,
    }
    document = {
        "contexts": [{"name": "oidc", "context": {"cluster": "oidc", "user": "oidc"}}],
        "clusters": [{"name": "oidc", "cluster": {}}],
        "users": [{"name": "oidc", "user": {"auth-provider": {"name": "oidc", "config": config}}}],
    }
    KubeConfigLoader(document, active_context="oidc").load_and_set(Configuration())
    return config


def _save(file: Path, provider: AuthProvider, tokens: dict[str, Secret]) -> None:
    """Issuers retire a refresh token once it is used, so kubectl needs the new one too."""
    with suppress(OSError):
        content = file.read_bytes()
        for key, token in tokens.items():
            if old := provider.config.get(key):
                content = content.replace(old.encode(), token.reveal().encode())
        write_private_file(file.resolve(), content)
    provider.config.update({key: token.reveal() for key, token in tokens.items()})
