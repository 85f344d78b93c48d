"""JSON requests to one cluster, and the errors that its API server answers with."""

import math
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote

import msgspec

from gpufleet.providers.kubernetes.api.credentials import Credentials
from gpufleet.providers.kubernetes.api.identity import LOG_IN
from gpufleet.providers.kubernetes.api.kubeconfig import Access
from gpufleet.sdk import Deadline, ProviderError, Secret, http
from gpufleet.sdk.http import Params, Request, Response, Retry, Server

T = TypeVar("T")

SILENCE_SECONDS = 65.0  # The server gives up on a request after 60.
MAX_MESSAGE_CHARACTERS = 2000
FIXES = {
    401: LOG_IN,
    403: "Ask the cluster's administrator for this permission; `gpufleet doctor` lists what you have.",
    407: "Put the proxy's user and password in `proxy-url` or HTTPS_PROXY.",
    429: "The API server is overloaded, or is limiting this user. Try again shortly.",
}
SERVER_FIX = "The API server is having trouble. Try again shortly."
ADDRESS_FIX = "Check `server` in the kubeconfig, and any VPN, proxy or login page in between."

_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')


class _Cause(msgspec.Struct):
    message: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class Status(msgspec.Struct):
    """How the API server describes a failure."""

    code: int = 0
    reason: str = ""
    message: str = ""
    details: _Details | None = None


class ApiError(http.ApiError):
    """`reason` is Kubernetes' word for the error, and empty if something else answered, such as a proxy."""

    def __init__(
        self, status: int, reason: str, message: str, fix: str = "", causes: Sequence[str] = ()
    ) -> None:
        self.causes = causes  # such as the disruption budget that refused an eviction
        self.reason, message = reason, message[:MAX_MESSAGE_CHARACTERS]
        fix = fix or FIXES.get(status) or (SERVER_FIX if status >= 500 else "")
        super().__init__(f"{message} (HTTP {status})", fix, status=status, message=message)


class Client:
    """Threads may share it. Building one reads nothing and connects to nothing."""

    def __init__(self, access: Access) -> None:
        self.access = access
        server = Server(
            access.server,
            tls_name=access.cluster.tls_server_name,
            gzip=not access.cluster.disable_compression,
            proxy=access.cluster.proxy_url,
            proxy_setting="`proxy-url` in the kubeconfig",
            go_proxy_rules=True,
            network_fix="Check the network or VPN, and `server` in the kubeconfig.",
            proxy_fix="Check the proxy and its login (`proxy-url`, HTTPS_PROXY), or use NO_PROXY.",
            certificate_fix="Check `certificate-authority`, `tls-server-name` and this machine's clock.",
        )
        self.http = http.Client(server, auth=Credentials(access).authorize, read_error=self._read_error)

    def get(self, path: str, type: type[T], deadline: Deadline, params: Params | None = None) -> T:
        return self._fetch(Request("GET", path, params, silence=SILENCE_SECONDS), type, deadline)

    def find(self, path: str, type: type[T], deadline: Deadline) -> T | None:
        """None if the API server itself, and not a proxy, says that there is no such object."""
        try:
            return self.get(path, type, deadline)
        except ApiError as error:
            if error.reason == "NotFound":
                return None
            raise

    def send(
        self,
        method: str,
        path: str,
        body: object,
        type: type[T],
        deadline: Deadline,
        params: Params | None = None,
    ) -> T:
        """A PATCH is a merge patch. Only a 401 or a 429, given before the server acts, causes a resend."""
        return self._fetch(_write(method, path, body, params), type, deadline)

    def create(self, path: str, body: object, deadline: Deadline, params: Params | None = None) -> list[str]:
        """Returns the server's warnings."""
        response = self.http.fetch(_write("POST", path, body, params), deadline)
        with decoding(path):
            msgspec.json.decode(response.body, type=msgspec.Raw)
        quoted = _WARNING.findall(", ".join(response.warnings))
        return [re.sub(r"\\(.)", r"\1", text)[:MAX_MESSAGE_CHARACTERS] for text in quoted]

    def evict(self, namespace: str, pod: str, uid: str, deadline: Deadline) -> None:
        """Only the pod with this UID. A disruption budget refuses with a 429, which is not sent again."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(pod, safe='')}/eviction"
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        self._fetch(_write("POST", path, eviction)._replace(retry=Retry.NEVER), msgspec.Raw, deadline)

    def delete(self, path: str, uid: str, deadline: Deadline) -> None:
        """Only the object with this UID. Without a propagation policy, a Job's pods would keep their GPUs."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        self.send("DELETE", path, options, msgspec.Raw, deadline)

    def stream(
        self,
        path: str,
        deadline: Deadline,
        params: Params | None = None,
        *,
        silence: float = SILENCE_SECONDS,
        read_interval: float = 0,
    ) -> Generator[bytes, None, None]:
        """The body of a GET as it arrives. It raises `Silent` after `silence` seconds without a byte."""
        request = Request("GET", path, params, silence=silence, read_interval=read_interval)
        return self.http.stream(request, deadline)

    def close(self) -> None:
        """Also cancels the requests and the credential plugin that are still running."""
        self.http.close()

    def _fetch(self, request: Request, type: type[T], deadline: Deadline) -> T:
        body = self.http.fetch(request, deadline).body
        with decoding(request.path):
            return msgspec.json.decode(body, type=type)

    def _read_error(self, response: Response) -> ApiError:
        code, host = response.status, self.http.server.host
        try:
            status = msgspec.json.decode(response.body, type=Status)
        except (ValueError, RecursionError):
            status = Status()
        if code == HTTPStatus.UNAUTHORIZED:
            return ApiError(code, status.reason, f"{host} did not accept the credentials")
        pause = math.ceil(response.retry_after or 0)
        fix = f"The API server asked for a pause of {pause}s more." if pause else ""
        if status.message:
            causes = [cause.message for cause in status.details.causes] if status.details else []
            return ApiError(code, status.reason, status.message, fix, causes)
        text = response.body.decode(errors="replace").strip()
        if code < HTTPStatus.BAD_REQUEST or text.startswith("<"):
            fix = FIXES[code] if code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED else ADDRESS_FIX
            return ApiError(code, "", f"Blocked or redirected before reaching the API at {host}", fix)
        return ApiError(code, "", f"{host} answered: {text[:200] or 'an error with no message'}", fix)


def _write(method: str, path: str, body: object, params: Params | None = None) -> Request:
    content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers, content = [("Content-Type", content_type)], msgspec.json.encode(body, enc_hook=Secret.reveal)
    return Request(method, path, params, headers, content, silence=SILENCE_SECONDS)


@contextmanager
def decoding(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ProviderError(
            f"The reply to {path} is not what Kubernetes sends ({error})", ADDRESS_FIX
        ) from None
