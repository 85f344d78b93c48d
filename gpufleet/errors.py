"""Every failure that a user can meet. Each names its cause, and the fix where there is one."""

from gpufleet.text import plain, plain_lines


class FleetError(Exception):
    """A failure to show as a message, never as a traceback."""

    def __init__(self, cause: str, fix: str = "") -> None:
        self.cause = plain_lines(cause)
        self.fix = plain_lines(fix)
        separator = " " if self.cause.endswith((".", "?", "!")) else ". "
        super().__init__(f"{self.cause}{separator}{self.fix}" if fix else self.cause)


class UsageError(FleetError):
    """Bad arguments, config or task file."""


class Cancelled(FleetError):
    """The user, or the end of the process, stopped the work."""

    def __init__(self, cause: str = "Cancelled") -> None:
        super().__init__(cause)


class CancelledUnsent(Cancelled):
    """Cancelled while the request still waited for its turn."""


class NotListed(FleetError):
    """No node or job has that name now."""


class ProviderError(FleetError):
    """A source could not be reached, refused a request, or answered nonsense."""


class NotSent(ProviderError):
    """The request never left this machine, so it changed nothing."""


class RateLimited(ProviderError):
    """The request was put off and changed nothing. It may be sent again after `retry_after` seconds."""

    retry_after: float | None = None


class TimedOut(ProviderError):
    """A deadline passed."""


class NoCapacity(ProviderError):
    """Nothing was created, for lack of capacity: the next candidate may be tried."""


class NotOffered(NoCapacity):
    """This account may not have that kind of machine. Waiting will not help, but the next candidate may."""


class Rejected(ProviderError):
    """The request was refused and changed nothing: do not try it again as it is."""


class NeverStarted(ProviderError):
    """From `hand_over`: what the launch rented is already gone, so nothing bills."""


class Uncertain(ProviderError):
    """The request may or may not have taken effect, so something may be billing."""


def explain(error: BaseException) -> str:
    """One safe line for any exception, including those that a plugin did not mean to raise."""
    if isinstance(error, FleetError):
        return plain(str(error))
    return plain(f"{type(error).__name__}: {error}".removesuffix(": "))
