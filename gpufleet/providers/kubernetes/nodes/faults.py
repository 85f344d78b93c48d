"""Which conditions show a fault, and what to call it. They are listed in `faults.toml`."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.providers.kubernetes.objects import Condition
from gpufleet.sdk.xids import describe_xid

Severity = Literal["unfit", "notable"]

LONGEST_MESSAGE = 300
_XID = re.compile(r'(?:(?i:xid)[- :=]*(?:\(PCI:[^)]*\): )?|ErrorCode:|"(?=\d+":\s*true))(\d{1,3})(?!\d)')


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    unfit: Mapping[Literal["true", "false"], tuple[str, ...]]
    notable: Mapping[Literal["true", "false"], tuple[str, ...]]


def severity(condition: Condition) -> Severity | None:
    return _severity(condition.type, condition.status)


def describe_condition(condition: Condition) -> str:
    """`KernelDeadlock: task docker blocked`, with any XIDs by name."""
    xids = dict.fromkeys(map(int, _XID.findall(f"{condition.reason} {condition.message}")))
    named = ", ".join(map(describe_xid, xids))
    # GKE lists XIDs as JSON in the reason, and keeps the boot id in the message.
    message = "" if condition.reason.startswith("{") else condition.message or condition.reason
    message = message[:LONGEST_MESSAGE].strip().rstrip(".;") if message != condition.type else ""
    title = condition.type if condition.status == "True" else f"{condition.type} is {condition.status}"
    detail = f"{message} ({named})" if message and named else message or named
    return f"{title}: {detail}" if detail else title


@lru_cache(maxsize=1024)
def _severity(type: str, status: str) -> Severity | None:
    table = _table()
    levels: Mapping[Severity, Mapping[Literal["true", "false"], tuple[str, ...]]] = {
        "unfit": table.unfit,
        "notable": table.notable,
    }
    for level, by_status in levels.items():
        patterns = (pattern for bad, some in by_status.items() if bad == status.lower() for pattern in some)
        if any(re.fullmatch(pattern, type) for pattern in patterns):
            return level
    return None


@cache
def _table() -> _Table:
    return msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_Table)
