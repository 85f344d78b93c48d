"""Keeps a context's identity fresh: from the kubeconfig, the files that it names, or a plugin."""

import math
import threading
import time
from contextlib import suppress
from urllib.parse import quote

from gpufleet.providers.kubernetes.api.exec_plugin import run_plugin
from gpufleet.providers.kubernetes.api.identity import Identity, encoded_secret
from gpufleet.providers.kubernetes.api.kubeconfig import Access, merge
from gpufleet.providers.kubernetes.api.oidc import provider_identity
from gpufleet.providers.kubernetes.api.schema import User, read_named_file, read_pem
from gpufleet.sdk import Deadline, ProviderError, Secret

REREAD_FILES_SECONDS = 60
TURN_POLL_SECONDS = 0.05


class Credentials:
    """Renews in one thread at a time; those that waited share its result, or its failure."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._renewing = threading.Lock()
        self._identity: Identity | None = None
        self._rejected: Identity | None = None
        self._failure: ProviderError | None = None

    def current(self, deadline: Deadline) -> Identity:
        earlier_failure = self._failure
        while not self._renewing.acquire(timeout=TURN_POLL_SECONDS):
            deadline.check("the cluster's credentials")
        try:
            known = self._identity
            if known and known is not self._rejected and time.time() < known.expires_at:
                return known
            if self._failure and self._failure is not earlier_failure:
                raise ProviderError(self._failure.cause, self._failure.fix)
            return self._renew(deadline)
        finally:
            self._renewing.release()

    def reject(self, identity: Identity) -> None:
        """The server refused it. That is old news if it has been replaced since."""
        if identity is self._identity:
            self._rejected = identity

    def _renew(self, deadline: Deadline) -> Identity:
        if self._identity or self._failure:
            self._adopt_new_login()
        try:
            self._identity = _identify(self.access, deadline)
        except ProviderError as error:
            if not deadline.ended:  # One caller's impatience is not the others' failure.
                self._failure = error
            raise
        return self._identity

    def _adopt_new_login(self) -> None:
        """Logging in again rewrites the kubeconfig. A context that now leads elsewhere is not followed."""
        with suppress(ProviderError):
            latest = merge(self.access.files).access(self.access.context)
            if latest.server == self.access.server:
                self.access = latest


def impersonation_headers(user: User) -> list[tuple[str, str]]:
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
    written = _written_identity(user)
    if written.token or written.certificate:
        return written
    if user.auth_provider:
        return provider_identity(user.auth_provider, access, deadline)
    if user.exec:
        return run_plugin(user.exec, access, deadline)
    return written


def _written_identity(user: User) -> Identity:
    uses_files = user.token_file or user.client_certificate or user.client_key
    key_data = user.client_key_data
    return Identity(
        scheme="Basic" if user.username else "Bearer",
        token=_password(user) if user.username else _token(user),
        certificate=read_pem(user.client_certificate_data, user.client_certificate, "client-certificate"),
        key=encoded_secret(read_pem(key_data.reveal() if key_data else "", user.client_key, "client-key")),
        expires_at=time.time() + REREAD_FILES_SECONDS if uses_files else math.inf,
    )


def _password(user: User) -> Secret | None:
    return encoded_secret(f"{user.username}:{user.password.reveal() if user.password else ''}".encode())


def _token(user: User) -> Secret | None:
    if not user.token_file:
        return user.token
    try:
        return Secret(read_named_file(user.token_file, "token file").strip())
    except ProviderError:
        if user.token:
            return user.token
        raise
