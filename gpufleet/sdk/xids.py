"""The error codes of NVIDIA's driver, by name. They are listed in `xids.toml`."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import msgspec

__all__ = ["describe_xid", "is_fatal_xid"]


def describe_xid(xid: int) -> str:
    name = _table()["fatal"].get(xid) or _table()["other"].get(xid)
    return f"XID {xid}: {name}" if name else f"XID {xid}"


def is_fatal_xid(xid: int) -> bool:
    return xid in _table()["fatal"]


@cache
def _table() -> Mapping[str, Mapping[int, str]]:
    return msgspec.toml.decode(
        Path(__file__).with_suffix(".toml").read_bytes(), type=dict[str, dict[int, str]]
    )
