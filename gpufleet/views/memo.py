"""Work done once per record. A record that has not changed is the same object in the next snapshot."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from gpufleet.model import Target

TargetT = TypeVar("TargetT", bound=Target)
ValueT = TypeVar("ValueT")


def per_record(compute: Callable[[TargetT], ValueT]) -> Callable[[TargetT], ValueT]:
    """Keep the result on the node or job itself, as `cached_property` does, so that both go together.

    The result must not refer to the record, or only the cycle collector could free them.
    """
    slot = f"{compute.__module__}.{compute.__qualname__}"

    @wraps(compute)
    def recall(record: TargetT) -> ValueT:
        kept: dict[str, ValueT] = record.__dict__
        if slot not in kept:
            kept[slot] = compute(record)
        return kept[slot]

    return recall
