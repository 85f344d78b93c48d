"""What sets one vendor's API apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet.sdk.http.credentials import KeyPlaces
from gpufleet.sdk.http.fields import Fields


class Complaint(NamedTuple):
    """The content of an error reply."""

    message: str | None = None
    code: str | None = None
    advice: str | None = None


@dataclass(frozen=True, kw_only=True)
class Vendor:
    name: str
    base_url: str
    keys: KeyPlaces
    key_header: str = "Authorization"
    key_prefix: str = "Bearer "
    requests_per_second: float
    burst: int = 1
    read_complaint: Callable[[Fields], Complaint]
    may_be_retired: bool = False  # no answer, a web page or a 404 could mean that the API is gone
