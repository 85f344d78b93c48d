"""Keeps a context's identity fresh: from the kubeconfig, the files that it names, or a plugin."""

import math
import ssl
import time
from contextlib import suppress
from urllib.parse import quote, urlsplit

from gpufleet.providers.kubernetes.api.identity import Identity, encoded_secret, tls_context
from gpufleet.providers.kubernetes.api.kubeconfig import Access, merge
from gpufleet.providers.kubernetes.api.schema import User, read_named_file, read_pem
from gpufleet.sdk import Deadline, ProviderError, Secret
from gpufleet.sdk.http import Authorization, Renewable, Request, is_loopback

REREAD_FILES_SECONDS = 60


class Credentials:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._server = urlsplit(access.server)
        self._logins = Renewable(self._log_in)
        self._tried = False
        self._tls: tuple[object, ssl.SSLContext] | None = None  # with what it was built from

    def authorize(self, request: Request, deadline: Deadline) -> Authorization:
        if self._server.scheme == "http" and not is_loopback(self._server.hostname or ""):
            return Authorization(_impersonation_headers(self._access.user))  # No credentials in the clear.
        login = self._logins.current(deadline)
        return login._replace(on_rejected=lambda: self._logins.reject(login))

    def _log_in(self, deadline: Deadline) -> tuple[Authorization, float]:
        if self._tried:
            self._reread_kubeconfig()
        self._tried = True
        identity = _identify(self._access, deadline)
        headers = _impersonation_headers(self._access.user)
        if identity.token:
            headers.append(("Authorization", Secret(f"{identity.scheme} {identity.token.reveal()}")))
        return Authorization(headers, self._tls_context(identity)), identity.expires_at

    def _reread_kubeconfig(self) -> None:
        """Logging in again rewrites it. A context that now names another server is not followed."""
        with suppress(ProviderError):
            latest = merge(self._access.files).access(self._access.context)
            if latest.server == self._access.server:
                self._access = latest

    def _tls_context(self, identity: Identity) -> ssl.SSLContext | None:
        """The same one while the certificates are, so that open connections stay in use."""
        if self._server.scheme == "http":
            return None
        inputs = self._access.cluster, identity.certificate
        if not self._tls or self._tls[0] != inputs:
            self._tls = inputs, tls_context(self._access.cluster, identity)
        return self._tls[1]


def _impersonation_headers(user: User) -> list[tuple[str, str | Secret]]:
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return [(name, value) for name, value in headers if value]


def _identify(access: Access, deadline: Deadline) -> Identity:
    """As in kubectl, a token, password or certificate takes the place of a plugin."""
    user = access.user
    if user.username and (user.token or user.token_file):
        raise ProviderError(
            f"The user '{access.user_name}' has both a token and a password", "Keep only one."
        )
    static = _static_identity(user)
    if static.token or static.certificate:
        return static
    if user.auth_provider:
        from gpufleet.providers.kubernetes.api.oidc import provider_identity

        return provider_identity(user.auth_provider, access, deadline)
    if user.exec:
        from gpufleet.providers.kubernetes.api.exec_plugin import run_plugin

        return run_plugin(user.exec, access, deadline)
    return static


def _static_identity(user: User) -> Identity:
    uses_files = user.token_file or user.client_certificate or user.client_key
    key_data = user.client_key_data
    return Identity(
        scheme="Basic" if user.username else "Bearer",
        token=_token(user),
        certificate=read_pem(user.client_certificate_data, user.client_certificate, "client-certificate"),
        key=encoded_secret(read_pem(key_data.reveal() if key_data else "", user.client_key, "client-key")),
        expires_at=time.time() + REREAD_FILES_SECONDS if uses_files else math.inf,
    )


def _token(user: User) -> Secret | None:
    if user.username:
        return encoded_secret(f"{user.username}:{user.password.reveal() if user.password else ''}".encode())
    if not user.token_file:
        return user.token
    try:
        return Secret(read_named_file(user.token_file, "token file").strip())
    except ProviderError:
        if user.token:
            return user.token
        raise
