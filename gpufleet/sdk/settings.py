"""Checks of the settings that several providers have, for `Settings.__post_init__`."""

import math
from collections.abc import Mapping
from urllib.parse import urlsplit

from gpufleet.errors import UsageError

__all__ = ["check_prometheus_url", "check_rates"]


def check_rates(rates: Mapping[str, float]) -> None:
    for model, rate in rates.items():
        if not 0 <= rate < math.inf:
            raise UsageError(f"rates: {rate} is no price for {model}", "Give US dollars per GPU-hour.")


def check_prometheus_url(url: str | None) -> None:
    if url is not None and not _is_web_address(url):
        raise UsageError(
            "prometheus_url is not a URL",
            "Write it as http://prometheus.example.com:9090, with any password percent-encoded.",
        )


def _is_web_address(url: str) -> bool:
    """A `/`, `?` or `#` in a password ends the host early, and errors would show its first part as such."""
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_host and url.count("@") == parts.netloc.count("@")
