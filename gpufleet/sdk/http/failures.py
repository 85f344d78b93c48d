"""What a failed request means, and above all whether it may have taken effect.

`Refused` and `Unreached` changed nothing. Every other failure is `Uncertain`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from gpufleet.errors import Cancelled, ProviderError, Rejected, Uncertain
from gpufleet.sdk.http.fields import Fields, parse
from gpufleet.sdk.http.vendor import Complaint, Vendor
from gpufleet.secret import redact

LONGEST_QUOTE = 500  # characters of a vendor's message

_REDIRECTS = (301, 302, 307, 308)  # Not 303, which answers a request that was carried out.
_MAYBE_CARRIED_OUT = (408, 499)
_RETIRED = "This API may be retired: ask the vendor, and set base_url if it has moved."


class Refused(Rejected):
    """The API understood the request and said no."""

    def __init__(self, cause: str, fix: str, status: int, complaint: Complaint) -> None:
        super().__init__(cause, fix)
        self.status = status
        self.complaint = complaint

    @property
    def not_found(self) -> bool:
        return self.status == HTTPStatus.NOT_FOUND


class Unreached(ProviderError):
    """The request never got to the API, so it may be made again later."""


class Unsent(Unreached):
    """The request never left this machine."""


class RateLimited(Unreached):
    """The vendor turned the request away unread."""


class Unreadable(Uncertain):
    """A reply came that makes no sense, as it would again."""


class Abandoned(Cancelled):
    """Cancelled after the request had left."""


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes = field(repr=False)

    def json(self) -> Fields | None:
        return parse(self.body.decode("utf-8-sig", errors="replace"))

    @property
    def is_web_page(self) -> bool:
        return self.body.lstrip().startswith(b"<")

    @property
    def retry_after(self) -> float | None:
        value = self.headers.get("retry-after", "")
        try:
            seconds = Fields(value).number
            if seconds is None:
                seconds = (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError, OverflowError):
            return None
        return max(0.0, seconds)


def connection_failure(vendor: Vendor, host: str, reason: str, *, sent: bool) -> ProviderError:
    if sent:
        return Uncertain(f"{vendor.name} did not finish its answer ({reason})", "Check the network.")
    fix = "Check the network, any proxy and base_url."
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        fix = "Behind a proxy that inspects TLS, set SSL_CERT_FILE to its certificate."
    elif vendor.may_be_retired:
        fix = f"Check the network. {_RETIRED}"
    return Unsent(f"Cannot reach {vendor.name} at {host} ({reason})", fix)


def unreadable(vendor: Vendor, what: str) -> Unreadable:
    fix = _RETIRED if vendor.may_be_retired else "Check base_url and any proxy, or update gpufleet."
    return Unreadable(f"{vendor.name} answered with {what}", fix)


def reply_failure(vendor: Vendor, reply: Reply, key_source: str) -> ProviderError:
    """Explain a reply whose status is not a success."""
    status, content = reply.status, reply.json()
    complaint = vendor.read_complaint(content or Fields())
    said = f"HTTP {status}: {_quote(complaint.message)}" if complaint.message else f"HTTP {status}"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        wait = f"in {math.ceil(reply.retry_after)}s" if reply.retry_after else "shortly"
        return RateLimited(f"{vendor.name} is limiting the rate of requests (HTTP 429)", f"Try again {wait}.")
    if status in _REDIRECTS:
        place = _quote(reply.headers.get("location", "another address"))
        return Unreached(
            f"{vendor.name} redirects to {place} (HTTP {status})", "If you trust it, point base_url there."
        )
    if not 400 <= status < 500 or status in _MAYBE_CARRIED_OUT:
        return Uncertain(f"{vendor.name} failed ({said})", "The trouble is at the vendor's end.")
    if status == HTTPStatus.GONE:
        return Unreached(
            f"{vendor.name} has retired this API ({said})", "Check base_url, or update gpufleet."
        )
    if reply.is_web_page and status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        fix = _RETIRED if vendor.may_be_retired else "Check base_url, and any proxy, VPN or firewall."
        return Unreached(
            f"The request to {vendor.name} was blocked before reaching the API (HTTP {status}, a web page)",
            fix,
        )
    cause, fix = _refusal(vendor, status, key_source)
    return Refused(f"{cause} ({said})", fix or _quote(complaint.advice or ""), status, complaint)


def _quote(text: str) -> str:
    return redact(text)[:LONGEST_QUOTE]  # In this order: a secret that was cut would not be recognised.


def _refusal(vendor: Vendor, status: int, key_source: str) -> tuple[str, str]:
    match status:
        case HTTPStatus.UNAUTHORIZED:
            return f"{vendor.name} does not accept the API key", f"Put a valid key in {key_source}."
        case HTTPStatus.PAYMENT_REQUIRED:
            return f"The {vendor.name} balance is too low", "Add credit to the account."
        case HTTPStatus.FORBIDDEN:
            return (
                f"{vendor.name} forbids this",
                f"Check the account, and what the key in {key_source} may do.",
            )
        case HTTPStatus.NOT_FOUND:
            fix = _RETIRED if vendor.may_be_retired else "If it should exist, check base_url and its path."
            return f"{vendor.name} has no such thing", fix
    return f"{vendor.name} refused the request", ""
