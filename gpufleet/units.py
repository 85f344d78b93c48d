"""Durations and money, as people type and read them."""

import math
import re
from datetime import datetime, timedelta

from gpufleet.errors import UsageError

HOURS_PER_MONTH = 730

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)\s*([wdhms])\s*"
_LONGEST_DURATION = 3650 * _SECONDS["d"]


def parse_duration(text: str) -> int:
    """Seconds in `90s`, `4h`, `1.5d` or `1h30m`. A bare number is refused: its unit would be a guess."""
    lowered = text.strip().lower()
    if re.fullmatch(r"[\d.]+\s*M", text.strip()):
        raise UsageError(f"{text!r} could mean minutes or months", "Write it as 30m or 30d.")
    if not re.fullmatch(f"(?:{_DURATION_PART})+", lowered):
        raise UsageError(f"{text!r} is not a duration", "Write it as 90s, 30m, 4h, 2d or 1h30m.")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, lowered))
    if not 1 <= seconds <= _LONGEST_DURATION:
        raise UsageError(f"The duration {text!r} is out of range", "Give one from 1s to 3650d.")
    return round(seconds)


def parse_lease(text: str) -> int | None:
    """A duration, or `off` for none."""
    return None if text.strip().lower() == "off" else parse_duration(text)


def parse_dollars(text: str) -> float:
    """The amount in `2.10`, `$2.10` or `1,200.50`. `2,10` is refused: the comma could mean either."""
    amount = text.strip().removeprefix("$").strip()
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+", amount):
        amount = amount.replace(",", "")
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", amount, re.ASCII) or not math.isfinite(float(amount)):
        raise UsageError(f"{text!r} is not an amount of US dollars", "Write it as 2.10, with no comma.")
    return float(amount)


def brief_duration(seconds: float) -> str:
    """One unit, rounded down: `45s`, `12m`, `17h`, `41d`."""
    seconds = max(0, seconds)
    for unit, from_seconds in (("d", 2 * 86_400), ("h", 2 * 3_600), ("m", 60)):
        if seconds >= from_seconds:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{int(seconds)}s"


def exact_duration(seconds: float) -> str:
    """As `parse_duration` reads it: `1h30m`."""
    left, parts = max(0, round(seconds)), []
    for unit in "dhms":
        amount, left = divmod(left, _SECONDS[unit])
        if amount:
            parts.append(f"{amount}{unit}")
    return "".join(parts) or "0s"


def dollars(amount: float | None, unknown: str = "$?") -> str:
    """`$36.72` or `$1,204`."""
    if amount is None:
        return unknown
    return f"${amount:,.0f}" if abs(amount) >= 1000 else f"${amount:.2f}"


def hourly(amount: float | None) -> str:
    return "no price" if amount is None else f"{dollars(amount)}/h"


def parse_moment(text: str, now: datetime) -> datetime:
    """A duration before now, or an ISO date or time, which is local unless it names its zone."""
    if not re.match(r"\s*[0-9]{4}-", text):
        try:
            return now - timedelta(seconds=parse_duration(text))
        except UsageError as error:
            raise UsageError(error.cause, "Write it as 12h, 30d, 2026-11-01 or 2026-11-01T09:00Z.") from None
    try:
        moment = datetime.fromisoformat(text.strip())
        if moment.year in range(1971, 3000):
            return moment.astimezone()
    except ValueError:
        pass
    raise UsageError(f"{text!r} is not a date", "Write it as 2026-11-01 or 2026-11-01T09:00Z.")
