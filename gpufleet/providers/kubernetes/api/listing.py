"""Decodes a Kubernetes list while it is still arriving, so that it is never in memory whole.

The bytes are cut where the next item seems to start. A wrong guess is detected without a JSON scanner:
a cut inside an item or a string leaves brackets unbalanced, which the decoder refuses.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

BATCH_BYTES = 200_000  # Larger batches decode at half the speed.
MAX_UNDECODED_BYTES = 128 << 20  # One object is at most a few MiB.
MAX_LIST_BYTES = 4 << 30
CUTS_TRIED = 3
# All items of a list open alike: built-in kinds with their metadata, custom ones with their version and kind.
_FIRST_ITEM = re.compile(rb'"items":\[(\{(?:"apiVersion":"[^"]*","kind":"[^"]*"|"\w+":))')


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str | None = msgspec.field(default=None, name="continue")


class _List(msgspec.Struct):
    items: list[msgspec.Raw] | None
    metadata: _ListMetadata = msgspec.field(default_factory=_ListMetadata)


class ListDecoder(Generic[T]):
    """For one reply. `batches` raises ValueError unless it is a whole list, and sets `metadata` last."""

    def __init__(self, item_type: type[T]) -> None:
        self.metadata = _ListMetadata()
        self.undecodable: list[bytes] = []  # the items that do not fit `item_type`; the caller empties it
        self._item = msgspec.json.Decoder(item_type)
        self._items = msgspec.json.Decoder(list[item_type])  # type: ignore[valid-type]
        self._head = b""  # all that comes before the first item
        self._separator = b""
        self._pending = bytearray()

    def batches(self, chunks: Iterable[bytes]) -> Iterator[list[T]]:
        received, next_try = 0, BATCH_BYTES
        for chunk in chunks:
            self._pending += chunk
            received += len(chunk)
            if len(self._pending) > MAX_UNDECODED_BYTES or received > MAX_LIST_BYTES:
                raise ValueError(f"it has not ended after {received >> 20} MiB")
            if len(self._pending) >= next_try:
                if batch := self._whole_items():
                    yield batch
                next_try = max(BATCH_BYTES, 2 * len(self._pending))
        rest = msgspec.json.decode(self._head + self._pending, type=_List)
        self.metadata = rest.metadata
        if batch := self._one_by_one(rest.items or ()):
            yield batch

    def _whole_items(self) -> list[T]:
        if not self._head and not self._find_first_item():
            return []
        cut = len(self._pending)
        for _ in range(CUTS_TRIED):
            cut = self._pending.rfind(self._separator, 0, cut)
            if cut < 0:
                break
            try:
                batch = self._decode(b"".join((b"[", memoryview(self._pending)[:cut], b"]")))
            except ValueError:
                continue
            del self._pending[: cut + 1]
            return batch
        return []

    def _find_first_item(self) -> bool:
        found = _FIRST_ITEM.search(self._pending)
        if found:
            self._head, self._separator = bytes(self._pending[: found.start(1)]), b"," + found[1]
            del self._pending[: len(self._head)]
        return bool(found)

    def _decode(self, array: bytes) -> list[T]:
        try:
            return self._items.decode(array)
        except (msgspec.ValidationError, UnicodeDecodeError):
            return self._one_by_one(msgspec.json.decode(array, type=list[msgspec.Raw]))

    def _one_by_one(self, items: Iterable[msgspec.Raw]) -> list[T]:
        decoded = []
        for item in items:
            try:
                decoded.append(self._item.decode(item))
            except ValueError:
                self.undecodable.append(bytes(item))
        return decoded
