"""What all records share."""

import msgspec

from gpufleet.secret import redact
from gpufleet.text import plain, plain_name

# Fields that are compared, stored or sent back to a source, and not only read.
_NAMES = frozenset(
    {"provider", "type", "name", "namespace", "node", "subject", "launch_id", "address", "hostname"}
    | {"region", "tier", "instance_type", "gpu_model", "model", "slice"}
    | {"kind", "status", "state", "source", "cost_source", "remedy", "outcome"}
)


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A frozen value made of outside data. Its text fields are made safe to show when it is built."""

    def __post_init__(self) -> None:
        values = msgspec.structs.astuple(self)
        text = "".join([value for value in values if type(value) is str])
        if text.isprintable() and redact(text) == text:
            return  # As nearly always, and much quicker to tell of all fields at once.
        for name, value in zip(self.__struct_fields__, values, strict=True):
            # A key goes back to its source as it came, and is only shown as part of an id.
            if type(value) is str and name != "key":
                msgspec.structs.force_setattr(self, name, (plain_name if name in _NAMES else plain)(value))


def node_id(provider: str, key: str) -> str:
    return _identify(provider, "node", key)


def job_id(provider: str, key: str) -> str:
    return _identify(provider, "job", key)


def volume_id(provider: str, key: str) -> str:
    return _identify(provider, "volume", key)


def _identify(provider: str, kind: str, key: str) -> str:
    if not key.isprintable():
        key = key.encode("unicode_escape").decode()  # Dropping characters could make two keys equal.
    return plain_name(f"{provider}/{kind}/{key}")
