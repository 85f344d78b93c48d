"""Lists one collection, or lists and then watches it, as client-go's reflector does."""

import re
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from http import HTTPStatus
from itertools import chain
from typing import Generic, TypeVar

import msgspec

from gpufleet.providers.kubernetes.api.client import ApiError, Client, Status, decoding
from gpufleet.providers.kubernetes.objects import Object
from gpufleet.sdk import Deadline
from gpufleet.sdk.http import Dropped, Params

BATCH_BYTES = 200_000  # Larger batches decode at half the speed.
MAX_UNDECODED_BYTES = 128 << 20  # One object is at most a few MiB.
MAX_LIST_BYTES = 4 << 30
CUTS_TRIED = 3
# All items of a list open alike: built-in kinds with their metadata, custom ones with their version and kind.
_FIRST_ITEM = re.compile(rb'"items":\[(\{(?:"apiVersion":"[^"]*","kind":"[^"]*"|"\w+":))')

PAGE_ITEMS = 1000
LIST_SECONDS = 600
MAX_EVENT_BYTES = 16 << 20
MAX_DROPS_IN_A_ROW = 2
WATCH_REFUSED = (HTTPStatus.FORBIDDEN, HTTPStatus.METHOD_NOT_ALLOWED)


T = TypeVar("T", bound=Object)


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str | None = msgspec.field(default=None, name="continue")


class _List(msgspec.Struct):
    items: list[msgspec.Raw] | None
    metadata: _ListMetadata = msgspec.field(default_factory=_ListMetadata)


class ListDecoder(Generic[T]):
    """Decodes one list while it is still arriving, so that it is never in memory whole.

    The bytes are cut where the next item seems to start. A wrong guess is detected without a JSON scanner:
    a cut inside an item or a string leaves brackets unbalanced, which the decoder refuses.
    """

    def __init__(self, item_type: type[T]) -> None:
        self.metadata = _ListMetadata()
        self.undecodable: list[bytes] = []  # the items that do not fit `item_type`; the caller empties it
        self._item = msgspec.json.Decoder(item_type)
        self._items = msgspec.json.Decoder(list[item_type])  # type: ignore[valid-type]
        self._head = b""  # all that comes before the first item
        self._separator = b""
        self._pending = bytearray()

    def batches(self, chunks: Iterable[bytes]) -> Iterator[list[T]]:
        """Raises ValueError unless the reply is a whole list. `metadata` is set last."""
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
        if not self._head:
            if not (found := _FIRST_ITEM.search(self._pending)):
                return []
            self._head, self._separator = bytes(self._pending[: found.start(1)]), b"," + found[1]
            del self._pending[: len(self._head)]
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


class Delta(msgspec.Struct, Generic[T], frozen=True):
    """What to apply to the copy; no uid is in both lists. `synced` is false until the copy is complete."""

    updated: list[T] = []
    removed: list[str] = []
    synced: bool = True


class Intervals(msgspec.Struct, frozen=True):
    """In seconds. Watches are short because only the end of one proves that a quiet connection is alive."""

    watch: int = 10
    grace: float = 10  # how late that end may be
    poll: float = 10  # where watching is refused
    rewatch: float = 1  # the least time from one watch to the next
    read: float = 0.04  # A busy watch is read this often. The server drops a client that stalls for long.


class _Version(msgspec.Struct, rename="camel"):
    uid: str = ""
    resource_version: str = ""


class _AnyObject(msgspec.Struct):
    metadata: _Version = msgspec.field(default_factory=_Version)


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Reflector(Generic[T]):
    """Decodes into `item_type`, a msgspec struct, and keeps no items itself. For one thread at a time."""

    def __init__(
        self,
        client: Client,
        path: str,
        item_type: type[T],
        params: Params | None = None,
        intervals: Intervals | None = None,
    ) -> None:
        self._client, self._path, self._item_type = client, path, item_type
        self._params, self._intervals = params or {}, intervals or Intervals()
        self._item = msgspec.json.Decoder(item_type)
        self._version = ""  # of the collection, up to the last event seen
        self._versions: dict[str, str] = {}  # of each item that the caller of `follow` holds
        self._undecodable: set[str] = set()

    @property
    def skipped(self) -> int:
        """How many items are left out because they do not fit `item_type`."""
        return len(self._undecodable)

    def batches(self, deadline: Deadline, *, consistent: bool = False) -> Iterator[list[T]]:
        """One listing. Unless `consistent`, it comes from the server's cache, which may lag by a moment."""
        self._undecodable = set()
        page: Params = {} if consistent else {"resourceVersion": "0"}
        with deadline.within(LIST_SECONDS) as limit:
            while True:
                decoder = ListDecoder(self._item_type)
                chunks = self._client.stream(self._path, limit, {**self._params, **page, "limit": PAGE_ITEMS})
                with closing(chunks), decoding(self._path):
                    yield from decoder.batches(chunks)
                self._undecodable.update(_version_of(it).uid or str(hash(it)) for it in decoder.undecodable)
                self._version = decoder.metadata.resource_version
                if not decoder.metadata.next_page:
                    return
                page = {"continue": decoder.metadata.next_page}

    def items(self, deadline: Deadline, *, consistent: bool = False) -> Iterator[T]:
        return chain.from_iterable(self.batches(deadline, consistent=consistent))

    def follow(self, deadline: Deadline) -> Iterator[Delta[T]]:
        """Build a copy from nothing and keep it current. An empty delta means that it still is current.

        It never returns, and raises once the copy may be out of date: call it again, with an empty copy.
        """
        self._versions = {}
        for batch in self.batches(deadline):
            self._versions.update((item.metadata.uid, item.metadata.resource_version) for item in batch)
            yield Delta(batch, synced=False)
        yield Delta()
        listed_at = -self._intervals.poll
        while True:
            refused = yield from self._watch_until_expired(deadline)
            since_listing = 0 if refused else time.monotonic() - listed_at
            deadline.sleep(max(0, self._intervals.poll - since_listing))
            yield self._relist(deadline)
            listed_at = time.monotonic()

    def _relist(self, deadline: Deadline) -> Delta[T]:
        """A cached listing could be older than the copy, so this one is consistent."""
        before, self._versions = self._versions, {}
        updated = []
        for item in self.items(deadline, consistent=True):
            uid, version = item.metadata.uid, item.metadata.resource_version
            self._versions[uid] = version
            if before.pop(uid, None) != version or not version:
                updated.append(item)
        return Delta(updated, list(before))

    def _watch_until_expired(self, deadline: Deadline) -> Generator[Delta[T], None, bool]:
        """Returns when a new listing is needed: True if that is because watching is refused."""
        drops = 0
        while self._version:
            started, version = time.monotonic(), self._version
            try:
                yield from self._watch(deadline)
                drops = 0
                yield Delta()
            except Dropped:
                drops = drops + 1 if version == self._version else 1
                if drops > MAX_DROPS_IN_A_ROW:
                    raise
            except ApiError as error:
                if error.status == HTTPStatus.GONE or "Too large resource version" in error.message:
                    return False
                if error.status in WATCH_REFUSED:
                    return True
                raise
            deadline.sleep(max(0, started + self._intervals.rewatch - time.monotonic()))
        return True

    def _watch(self, deadline: Deadline) -> Iterator[Delta[T]]:
        params = {
            **self._params,
            "watch": True,
            "resourceVersion": self._version,
            "allowWatchBookmarks": True,
            "timeoutSeconds": self._intervals.watch,
        }
        silence, pace = self._intervals.watch + self._intervals.grace, self._intervals.read
        chunks = self._client.stream(self._path, deadline, params, silence=silence, read_interval=pace)
        with closing(chunks), decoding(self._path):
            for line in _lines(chunks):
                if delta := self._apply(msgspec.json.decode(line, type=_Event)):
                    yield delta

    def _apply(self, event: _Event) -> Delta[T] | None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Status)
            raise ApiError(status.code, status.reason, status.message)
        if event.type in ("ADDED", "MODIFIED"):
            with suppress(ValueError):
                item = self._item.decode(event.object)
                self._version = self._versions[item.metadata.uid] = item.metadata.resource_version
                self._undecodable.discard(item.metadata.uid)
                return Delta([item])
        seen = _version_of(event.object)
        self._version = seen.resource_version or self._version
        if event.type in ("ADDED", "MODIFIED"):
            self._undecodable.add(seen.uid)
        elif event.type == "DELETED":
            self._undecodable.discard(seen.uid)
        else:
            return None  # A bookmark.
        return Delta(removed=[] if self._versions.pop(seen.uid, None) is None else [seen.uid])


def _version_of(item: bytes | msgspec.Raw) -> _Version:
    try:
        return msgspec.json.decode(item, type=_AnyObject).metadata
    except ValueError:
        return _Version()


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes | bytearray]:
    unfinished = bytearray()
    for chunk in chunks:
        unfinished += chunk
        if b"\n" in chunk:
            *lines, unfinished = unfinished.split(b"\n")
            yield from (line for line in lines if line.strip())
        if len(unfinished) > MAX_EVENT_BYTES:
            raise ValueError(f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")
    if unfinished.strip():
        raise Dropped("The watch ended in the middle of an event", "Check any proxy in front of the cluster.")
