"""Errors of ssh and of remote scripts, each with its cause and fix."""

import re

from gpufleet.errors import ProviderError

SSH_FAILED = 255
_SCRIPT_MESSAGE = "gpufleet: "


class Unreachable(ProviderError):
    """The connection could not be made, or broke. Trying again may help."""


class Throttled(Unreachable):
    """The server hung up before the login, as sshd does when too many connect at once."""


class LoginDenied(Unreachable):
    """The host did not accept our key."""


class HostKeyRejected(ProviderError):
    """We did not accept the host's key."""


class ScriptFailed(ProviderError):
    """The script ran, and exited with a `status` other than 0."""

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status


_TRY = "Check that `ssh {host}` works."
# The first that matches: behind a jump host, most failures also end in a closed connection.
_SSH_ERRORS: tuple[tuple[str, type[ProviderError], str, str], ...] = (
    (
        r"IDENTIFICATION HAS CHANGED|Host key for .* has changed",
        HostKeyRejected,
        "The host key of {host} has changed",
        "If you expected that, {forget_key}.",
    ),
    (
        r"Host key verification failed",
        HostKeyRejected,
        "The host key of {host}, or of its jump host, is not known",
        "Run `ssh {host}` once and check the fingerprint.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        LoginDenied,
        "{host} refused the login: {detail}",
        "gpufleet never prompts: load the key with ssh-add, or name it in the SSH config.",
    ),
    (
        r"Bad configuration option|Bad owner or permissions|Can't open user config|line \d+: ",
        ProviderError,
        "ssh cannot use its config: {detail}",
        "Correct that file.",
    ),
    (r"Could not resolve hostname", Unreachable, "{detail}", "Check the name, the SSH config and any VPN."),
    (r"open failed", Unreachable, "The jump host cannot reach {host}: {detail}", _TRY),
    (r"timed out|not responding", Unreachable, "{host} does not answer: {detail}", _TRY),
    (r"kex_exchange_identification", Throttled, "{host} hung up before the login", _TRY),
)


def connection_failure(host: str, stderr: str, forget_key: str) -> ProviderError:
    lines = stderr.strip().splitlines()
    for pattern, kind, cause, fix in _SSH_ERRORS:
        if detail := next((line.strip() for line in lines if re.search(pattern, line)), None):
            words = {"host": host, "detail": detail, "forget_key": forget_key}
            return kind(cause.format(**words), fix.format(**words))
    detail = lines[-1].strip() if lines else "the connection closed"
    return Unreachable(f"Cannot reach a shell on {host}: {detail}", _TRY.format(host=host))


def script_failure(host: str, stderr: str, status: int) -> ScriptFailed:
    lines = stderr.strip().splitlines()
    ours = [line.removeprefix(_SCRIPT_MESSAGE) for line in lines if line.startswith(_SCRIPT_MESSAGE)]
    detail = (ours or lines or [f"a script ended with exit code {status}"])[-1]
    return ScriptFailed(f"On {host}, {detail.strip()}", status)
