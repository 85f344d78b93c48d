"""Lists one collection, or lists and then watches it, as client-go's reflector does."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Generic, Protocol, TypeVar

import msgspec

from gpufleet.providers.kubernetes.api.client import ApiError, Client, Status, decoding
from gpufleet.providers.kubernetes.api.listing import ListDecoder
from gpufleet.sdk import Deadline
from gpufleet.sdk.http import Dropped, Params

PAGE_ITEMS = 1000
LIST_SECONDS = 600
MAX_EVENT_BYTES = 16 << 20
MAX_DROPS_IN_A_ROW = 2
WATCH_REFUSED = (HTTPStatus.FORBIDDEN, HTTPStatus.METHOD_NOT_ALLOWED)


class Metadata(Protocol):
    @property
    def uid(self) -> str: ...
    @property
    def resource_version(self) -> str: ...


class Item(Protocol):
    @property
    def metadata(self) -> Metadata: ...


T = TypeVar("T", bound=Item)


@dataclass(frozen=True)
class Delta(Generic[T]):
    """What to apply to the copy; no uid is in both lists. `synced` is false until the copy is complete."""

    updated: list[T] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    synced: bool = True


@dataclass(frozen=True)
class Intervals:
    """In seconds. Watches are short because only the end of one proves that a quiet connection is alive."""

    watch: int = 10
    grace: float = 10  # how late that end may be
    poll: float = 10  # where watching is refused
    rewatch: float = 1  # the least time from one watch to the next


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
                yield from self._page(decoder, {**self._params, **page, "limit": PAGE_ITEMS}, limit)
                self._version = decoder.metadata.resource_version
                if not decoder.metadata.next_page:
                    return
                page = {"continue": decoder.metadata.next_page}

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

    def _page(self, decoder: ListDecoder[T], params: Params, deadline: Deadline) -> Iterator[list[T]]:
        with closing(self._client.stream(self._path, deadline, params)) as chunks, decoding(self._path):
            yield from decoder.batches(chunks)
        self._undecodable.update(_version_of(item).uid or str(hash(item)) for item in decoder.undecodable)

    def _relist(self, deadline: Deadline) -> Delta[T]:
        """A cached listing could be older than the copy, so this one is consistent."""
        before, self._versions = self._versions, {}
        updated = []
        for batch in self.batches(deadline, consistent=True):
            for item in batch:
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
        silence = self._intervals.watch + self._intervals.grace
        chunks = self._client.stream(self._path, deadline, params, silence=silence)
        with closing(chunks), decoding(self._path):
            for line in _lines(chunks):
                if delta := self._apply(msgspec.json.decode(line, type=_Event)):
                    yield delta

    def _apply(self, event: _Event) -> Delta[T] | None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Status)
            raise ApiError(status.code, status.reason, status.message)
        if event.type in ("ADDED", "MODIFIED") and (item := self._decode(event.object)):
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

    def _decode(self, item: msgspec.Raw) -> T | None:
        try:
            return self._item.decode(item)
        except ValueError:
            return None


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
