"""What a launch's objects are called."""

import re
import unicodedata
from typing import NamedTuple

from gpufleet.sdk import login_name

LONGEST_LABEL_VALUE = 63
LONGEST_JOB_NAME = 52  # leaves room for a rank, and for the suffix of the Service

_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", re.ASCII)
_LABEL_PREFIX = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_SUFFIX_DIGITS = 6


class Names(NamedTuple):
    """All but the Job carry part of the launch's id, so they clash with nothing that the user already has."""

    job: str
    launch_id: str
    namespace: str

    @classmethod
    def of(cls, wanted: str, launch_id: str, namespace: str) -> "Names":
        name = re.sub(r"[^a-z0-9]+", "-", _ascii(wanted).lower()).strip("-")
        if not name[:1].isalpha():
            name = f"job-{name or launch_id[:_SUFFIX_DIGITS]}"
        return cls(name[:LONGEST_JOB_NAME].rstrip("-"), launch_id, namespace)

    @property
    def service(self) -> str:
        return f"{self.job}-{self.launch_id[:_SUFFIX_DIGITS]}"

    @property
    def secrets(self) -> str:
        return f"{self.service}-secrets"

    @property
    def registry(self) -> str:
        return f"{self.service}-registry"

    @property
    def files(self) -> str:
        return f"{self.service}-files"

    @property
    def gpu_claim(self) -> str:
        return f"{self.service}-gpus"

    def host(self, rank: int) -> str:
        """Resolved through the pod's search path, so it holds in any DNS zone."""
        return f"{self.job}-{rank}.{self.service}"


def is_label_value(text: str) -> bool:
    return bool(_LABEL_VALUE.fullmatch(text))


def is_label_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return bool(name) and is_label_value(name) and (not slash or bool(_LABEL_PREFIX.fullmatch(prefix)))


def local_user() -> str | None:
    """The login name as a label value."""
    user = login_name() or ""
    return re.sub(r"[^-\w.]+", "-", _ascii(user))[:LONGEST_LABEL_VALUE].strip("-_.") or None


def _ascii(text: str) -> str:
    return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
