"""An instance's label, its only free text: `train-gf0123456789ab gf-owner(ana) gf-lease(...)`."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from gpufleet.sdk import Rejected

LONGEST = 1024

_PART = re.compile(r" ?\bgf-(owner|timer|lease)\(([^()]*)\)")


class Label(NamedTuple):
    text: str  # the rest, as its owner wrote it
    owner: str | None = None
    timer: str | None = None  # the id of the instance whose timer was seen to work
    lease: str | None = None

    @classmethod
    def parse(cls, label: str | None) -> "Label":
        parts = dict(_PART.findall(label or ""))
        owner = unquote(parts["owner"]) if parts.get("owner") else None
        return cls(_PART.sub("", label or "").strip(), owner, parts.get("timer"), parts.get("lease"))

    def __str__(self) -> str:
        parts = {
            "owner": self.owner and quote(self.owner, "@", errors="replace"),
            "timer": self.timer,
            "lease": self.lease,
        }
        label = " ".join(
            [self.text, *(f"gf-{name}({value})" for name, value in parts.items() if value)]
        ).strip()
        if len(label) > LONGEST:
            raise Rejected("Its label has no room for a lease", "Shorten it in Vast's console.")
        return label
