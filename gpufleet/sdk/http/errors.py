"""How a request can fail, told apart by whether it may have taken effect."""

from http import HTTPStatus

from gpufleet.errors import Cancelled, ProviderError, RateLimited, Rejected, TimedOut, Uncertain
from gpufleet.errors import NotSent as NotSent


class OverBudget(NotSent, RateLimited):
    """gpufleet's own rate limiter had no turn for it in time."""


class ConnectFailed(NotSent):
    """No connection could be made. A later attempt may succeed."""


class Dropped(Uncertain):
    """The connection closed before the reply was complete."""


class Silent(TimedOut):
    """The connection is open, but nothing arrived for the request's `silence`."""


class Abandoned(Cancelled):
    """Cancelled after the request was sent."""


class Unreadable(Uncertain):
    """The reply is too large or malformed. It is not worth asking again."""


class ApiError(ProviderError):
    """A reply with a status of 300 or above. `message` and `code` are the server's own, if it gave any."""

    retry_after: float | None = None
    body: bytes = b""  # It may hold secrets.

    def __init__(self, cause: str, fix: str = "", *, status: int, message: str = "", code: str = "") -> None:
        super().__init__(cause, fix)
        self.status, self.message, self.code = status, message, code

    @property
    def not_found(self) -> bool:
        return self.status == HTTPStatus.NOT_FOUND


class TooManyRequests(ApiError, RateLimited):
    """A 429."""


class Moved(ApiError):
    """A redirect to `location`, or a 410, which has none."""

    location: str = ""


class Refused(ApiError, Rejected):
    """A vendor's API itself, and not a proxy or a rate limit, said no."""


class ServerError(ApiError, Uncertain):
    """An error reply that does not tell whether the request was carried out."""
