"""Records do not check their own types. A plugin's slip must fail that provider, not the screen later."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar, get_args

from gpufleet.errors import ProviderError
from gpufleet.model import (
    CardState,
    Credit,
    Gpu,
    Inventory,
    Job,
    Launched,
    Node,
    Offer,
    Plan,
    Reading,
    Replica,
    Volume,
)

RecordT = TypeVar("RecordT")

_FIX = "This is a fault of its plugin."
_CARD_STATES = get_args(CardState)
_NUMBER = (int, float, type(None))
_TEXT = (str, type(None))
_COLLECTION = (frozenset, set, tuple, list)


def validate_inventory(inventory: object, provider: str, earlier: Inventory | None) -> None:
    """Rows that were in the `earlier` one have been looked at already."""
    if not isinstance(inventory, Inventory):
        raise ProviderError(f"inventory() returned {type(inventory).__name__}, not an Inventory", _FIX)
    earlier = earlier or Inventory()
    lists: Sequence[tuple[Sequence[Any], Sequence[Any], type, Callable[[Any], bool]]] = (
        (inventory.nodes, earlier.nodes, Node, _is_valid_node),
        (inventory.jobs, earlier.jobs, Job, _is_valid_job),
        (inventory.volumes, earlier.volumes, Volume, _is_valid_volume),
    )
    for rows, known, kind, is_valid in lists:
        if not isinstance(rows, Sequence):
            raise ProviderError(f"inventory() must hold a list of {kind.__name__} records", _FIX)
        for row in _new_among(rows, known):
            if _validated(row, kind, is_valid, "inventory").provider != provider:
                raise ProviderError(f"inventory() must list records with provider={provider!r}", _FIX)
    if inventory.credit is not None:
        _validated(inventory.credit, Credit, lambda it: isinstance(it.balance, int | float), "inventory")


def validate_offers(offers: Iterable[object]) -> list[Offer]:
    return [_validated(offer, Offer, _is_valid_offer, "offers") for offer in offers]


def validate_reading(reading: object) -> Reading:
    return _validated(reading, Reading, _is_valid_reading, "readings")


def validate_plan(plan: object) -> Plan:
    return _validated(plan, Plan, lambda _: True, "plan")


def validate_launched(launched: object) -> Launched:
    return _validated(launched, Launched, _is_valid_launched, "submit")


def validate_log_data(data: object) -> bytes:
    return _validated(bytes(data) if isinstance(data, bytearray) else data, bytes, lambda _: True, "logs")


def _new_among(rows: Sequence[object], known: Sequence[Node | Job | Volume]) -> Iterator[object]:
    """One walk along both, since rows keep their order. Where they do not, more are looked at again."""
    earlier = iter(known)
    for row in rows:
        for old in earlier:
            if old is row:
                break
            if old.key == getattr(row, "key", None):
                yield row
                break
        else:
            yield row


def _validated(
    record: object, kind: type[RecordT], is_valid: Callable[[RecordT], bool], method: str
) -> RecordT:
    if not isinstance(record, kind):
        raise ProviderError(f"{method}() gave {type(record).__name__} in place of {kind.__name__}", _FIX)
    if not is_valid(record):
        which = f"{kind.__name__} {getattr(record, 'key', '')}".rstrip()
        raise ProviderError(
            f"{method}() gave a value of the wrong type, or a time without a zone, in {which}", _FIX
        )
    return record


def _is_valid_node(node: Node) -> bool:
    cards = () if node.cards is None else node.cards
    return (
        _is_valid_row(node)
        and _are_moments(node.status_since)
        and isinstance(cards, tuple | list)
        and all(type(it) is Gpu and it.state in _CARD_STATES and _is_measured(it) for it in cards)
    )


def _is_valid_job(job: Job) -> bool:
    return (
        _is_valid_row(job)
        and _are_moments(job.started_at, job.finished_at)
        and isinstance(job.gpus, _NUMBER)
        and isinstance(job.replicas, tuple | list)
        and all(type(it) is Replica and isinstance(it.gpus, (int, float)) for it in job.replicas)
    )


def _is_valid_row(row: Node | Job) -> bool:
    return (
        type(row.key) is type(row.name) is type(row.status) is str
        and isinstance(row.gpu_model, _TEXT)
        and isinstance(row.owner, _TEXT)
        and isinstance(row.actions, _COLLECTION)
        and isinstance(row.cost_per_hour, _NUMBER)
        and _are_moments(row.created_at, row.lease_expires_at)
    )


def _is_valid_volume(volume: Volume) -> bool:
    return type(volume.key) is type(volume.name) is str and isinstance(volume.cost_per_hour, _NUMBER)


def _is_valid_offer(offer: Offer) -> bool:
    return type(offer.gpus) is int and isinstance(offer.price_per_hour, _NUMBER) and _are_moments(offer.as_of)


def _is_valid_launched(launched: Launched) -> bool:
    return launched.kind in ("node", "job") and type(launched.key) is type(launched.name) is str


def _is_valid_reading(reading: Reading) -> bool:
    return type(reading.node) is str and _is_measured(reading) and _are_moments(reading.at)


def _is_measured(card: Gpu | Reading) -> bool:
    return (
        type(card.index) is int
        and isinstance(card.load, _NUMBER)
        and isinstance(card.memory_gib, _NUMBER)
        and isinstance(card.memory_used_gib, _NUMBER)
    )


def _are_moments(*values: object) -> bool:
    for value in values:  # `all` takes twice as long, and this runs for every row.
        if value is not None and not (isinstance(value, datetime) and value.tzinfo):
            return False
    return True
