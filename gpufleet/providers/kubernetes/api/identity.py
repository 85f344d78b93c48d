"""What a request presents to prove who we are."""

import base64
import math
import re
from dataclasses import dataclass, field

from gpufleet.providers.kubernetes.api.schema import FETCH_AGAIN
from gpufleet.sdk import ProviderError, Secret

_HEADER_SAFE = re.compile(r"[!-~]+( [!-~]+)*")


@dataclass(frozen=True, kw_only=True)
class Identity:
    scheme: str = "Bearer"
    token: Secret | None = None
    certificate: bytes = b""  # PEM
    key: Secret | None = None  # PEM in base64: one line is cheaper to redact than thirty
    expires_at: float = field(default=math.inf, compare=False)  # by the wall clock, which runs in sleep

    def __post_init__(self) -> None:
        if self.token and not _HEADER_SAFE.fullmatch(self.token.reveal()):
            raise ProviderError(
                "The token is empty, or holds a line break or another character that HTTP cannot carry",
                FETCH_AGAIN,
            )
        if bool(self.certificate) != bool(self.key):
            raise ProviderError(
                "A client certificate and its key must be given together", "Add the one that is missing."
            )


def encoded_secret(content: bytes) -> Secret | None:
    return Secret(base64.b64encode(content).decode()) if content else None
