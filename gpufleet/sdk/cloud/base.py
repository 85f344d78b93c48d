"""What all providers of rented machines share, whatever they rent and however they reach the vendor."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, NoCapacity, ProviderError, Rejected, Uncertain
from gpufleet.model import Check, Launched, Offer, Pool, Task
from gpufleet.sdk.plugin import SettingsT
from gpufleet.sdk.protocols import Provider
from gpufleet.text import counted

LONGEST_NAME = 60  # that all vendors are known to take

_MARKED_NAME = re.compile(r"(.*)-gf([0-9a-f]{12})", re.DOTALL)


class Cloud(Provider[SettingsT]):
    pools: Sequence[Pool] = (Pool(payment="rented"),)
    queues = False

    def checks(self, deadline: Deadline) -> Iterator[Check]:
        try:
            yield from self.further_checks(deadline)
        except ProviderError as error:
            yield Check(outcome="warning", finding=error.cause, fix=error.fix or None)

    def further_checks(self, deadline: Deadline) -> Iterator[Check]:
        """More lines for `doctor`. A `ProviderError` from here becomes a warning."""
        return iter(())


def marked_name(name: str, launch_id: str) -> str:
    """A machine's name that carries its launch id, for a vendor without tags."""
    mark = f"-gf{launch_id}"
    return name[: LONGEST_NAME - len(mark)] + mark


def split_name(name: str) -> tuple[str, str | None]:
    """The user's own name, and the launch id if the name carries one."""
    match = _MARKED_NAME.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def size_warnings(task: Task, offer: Offer) -> list[str]:
    if task.gpus >= offer.gpus:
        return []
    return [f"The task asks for {counted(task.gpus, 'GPU')}, but this machine has and bills {offer.gpus}"]


@contextmanager
def preparing() -> Iterator[None]:
    """Wraps the calls before the paid one. Any failure becomes `Rejected`, since nothing was rented."""
    try:
        yield
    except FleetError as error:
        raise Rejected(error.cause, error.fix) from None


def launched(vendor: str, ids: Iterable[str | None], task: Task) -> Launched:
    """The result of a launch that created the machines with these ids, in order of rank."""
    keys = [key for key in ids if key]
    if not keys:
        raise Uncertain(f"{vendor} accepted the launch but gave no id")
    siblings = (Launched(kind="node", key=key, name=f"{task.name}-{n}") for n, key in enumerate(keys[1:], 1))
    return Launched(kind="node", key=keys[0], name=task.name, siblings=tuple(siblings))


def sold_out(vendor: str, offer: Offer) -> NoCapacity:
    place = f" in {offer.region}" if offer.region else ""
    return NoCapacity(f"{vendor} has no {offer.gpus}x {offer.gpu_model or offer.key} left{place}")
