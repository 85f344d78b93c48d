"""What a request can raise, beyond the plain `ProviderError` of one whose fate is unknown."""

from http import HTTPStatus

import msgspec

from gpufleet.sdk import ProviderError

MAX_MESSAGE_CHARACTERS = 2000

LOG_IN = "Log in to the cluster again; `kubectl auth whoami` should then work."
FIXES = {
    401: LOG_IN,
    403: "Ask the cluster's administrator for this permission; `gpufleet doctor` lists what you have.",
    407: "Put the proxy's user and password in `proxy-url` or HTTPS_PROXY.",
    429: "The API server is overloaded, or is limiting this user. Try again shortly.",
}
SERVER_FIX = "The API server is having trouble. Try again shortly."
ADDRESS_FIX = "Check `server` in the kubeconfig, and any VPN, proxy or login page in between."


class NotSent(ProviderError):
    """The request surely never left, so it changed nothing."""


class Dropped(ProviderError):
    """The connection closed before the reply was complete."""


class Status(msgspec.Struct):
    """How the API server describes a failure."""

    kind: str = ""
    status: str = ""
    code: int = 0
    reason: str = ""
    message: str = ""


class ApiError(ProviderError):
    """An HTTP error reply. `reason` is Kubernetes' word for it, and empty if something else answered."""

    def __init__(self, status: int, reason: str, message: str, fix: str = "") -> None:
        self.status, self.reason, self.message = status, reason, message[:MAX_MESSAGE_CHARACTERS]
        fix = fix or FIXES.get(status) or (SERVER_FIX if status >= 500 else "")
        super().__init__(f"{self.message} (HTTP {status})", fix)


def read_error(code: int, body: bytes, host: str) -> ApiError:
    try:
        status = msgspec.json.decode(body, type=Status)
    except (ValueError, RecursionError):
        status = Status()
    if code == HTTPStatus.UNAUTHORIZED:
        return ApiError(code, status.reason, f"{host} did not accept the credentials")
    if status.message:
        return ApiError(code, status.reason, status.message)
    text = body.decode(errors="replace").strip()
    if code < HTTPStatus.BAD_REQUEST or text.startswith("<"):
        fix = FIXES[code] if code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED else ADDRESS_FIX
        return ApiError(code, "", f"Blocked or redirected before reaching the API at {host}", fix)
    return ApiError(code, "", f"{host} answered: {text[:200] or 'an error with no message'}")


def malformed_reply(path: str, problem: object) -> ProviderError:
    return ProviderError(f"The reply to {path} is not what Kubernetes sends ({problem})", ADDRESS_FIX)
