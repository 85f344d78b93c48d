"""Reads collections side by side, each on its own thread, as widely as the user is allowed to."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal

from gpufleet.providers.kubernetes import kinds
from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.api.mirror import Change, Mirror
from gpufleet.providers.kubernetes.kinds import Collection, api_path, find_plural
from gpufleet.providers.kubernetes.objects.common import Object
from gpufleet.sdk import Deadline
from gpufleet.sdk.threads import spawn

RETRY_SECONDS = 30  # for a collection that the rest can do without
_ESSENTIAL = (kinds.NODES, kinds.PODS)

# "listed" is in full from a cache that may lag; "consistent" sees every earlier write; "watched" goes on.
Mode = Literal["listed", "consistent", "watched"]


@dataclass
class Feed:
    """One collection, in one namespace or in all."""

    collection: Collection
    namespace: str | None
    loading: bool = True
    refusal: ApiError | None = None
    skipped: int = 0  # items that could not be decoded
    parts: list["Feed"] = field(default_factory=list)  # the namespaces that are read in its place


class Feeds:
    """All of its state, and every call of `on_change`, is under `lock`."""

    def __init__(
        self,
        client: Client,
        namespaces: Sequence[str],
        mode: Mode,
        on_change: Callable[[Collection, Sequence[Object], Sequence[str]], None],
        deadline: Deadline,
    ) -> None:
        self._client = client
        self._namespaces = namespaces
        self._mode = mode
        self._on_change = on_change
        self._deadline = deadline
        self._feeds: dict[Collection, Feed] = {}
        self.lock = threading.Lock()
        self.changed = threading.Event()
        self.settled = threading.Event()  # nothing is loading, or something has failed
        self.failure: Exception | None = None

    def want(self, collection: Collection) -> None:
        if collection not in self._feeds:
            self._feeds[collection] = self._start(collection, None)

    def get(self, collection: Collection) -> Feed | None:
        return self._feeds.get(collection)

    def all(self) -> list[Feed]:
        return [feed for whole in self._feeds.values() for feed in (whole, *whole.parts)]

    @property
    def loading(self) -> bool:
        return any(feed.loading for feed in self.all())

    @property
    def rows_are_loading(self) -> bool:
        return any(feed.loading for feed in self.all() if feed.collection not in kinds.REMARKS)

    def _start(self, collection: Collection, namespace: str | None) -> Feed:
        feed = Feed(collection, namespace)
        self.settled.clear()
        spawn(lambda: self._run(feed), f"{collection.kind} feed")
        return feed

    def _run(self, feed: Feed) -> None:
        try:
            while (refusal := self._read(feed)) and self._worth_retrying(feed, refusal):
                self._deadline.sleep(RETRY_SECONDS)
        except Exception as error:
            with self.lock:
                self.failure = self.failure or error
                self._announce()

    def _read(self, feed: Feed) -> ApiError | None:
        """Returns why the listing was refused, if it was. A later failure means a stale copy, and raises."""
        refusal = None
        for version in feed.collection.versions:
            begun = False
            try:
                mirror = self._mirror(feed, version)
                for change in self._changes(mirror):
                    begun = True
                    self._deliver(feed, change, mirror.skipped)
                return None
            except ApiError as error:
                forbidden = error.status == HTTPStatus.FORBIDDEN and error.reason
                if begun or (feed.collection in _ESSENTIAL and not forbidden):
                    raise
                refusal = error
                if error.status != HTTPStatus.NOT_FOUND:
                    break
        return refusal

    def _mirror(self, feed: Feed, version: str) -> Mirror[Object]:
        collection = feed.collection
        plural = collection.plural or find_plural(self._client, version, collection.kind, self._deadline)
        path = api_path(version, plural, feed.namespace)
        return Mirror(self._client, path, collection.item_type, {"fieldSelector": collection.field_selector})

    def _changes(self, mirror: Mirror[Object]) -> Iterator[Change[Object]]:
        if self._mode == "watched":
            yield from mirror.follow(self._deadline)
        else:
            for batch in mirror.batches(self._deadline, consistent=self._mode == "consistent"):
                yield Change(batch, synced=False)
            yield Change()

    def _deliver(self, feed: Feed, change: Change[Object], skipped: int) -> None:
        progress = (not change.synced, None, skipped)
        with self.lock:
            if change.updated or change.removed or progress != (feed.loading, feed.refusal, feed.skipped):
                self._on_change(feed.collection, change.updated, change.removed)
                feed.loading, feed.refusal, feed.skipped = progress
                self._announce()

    def _worth_retrying(self, feed: Feed, refusal: ApiError) -> bool:
        """Records a refusal. Where all namespaces are forbidden, the user's own are read instead."""
        absent = refusal.status == HTTPStatus.NOT_FOUND
        forbidden = refusal.status == HTTPStatus.FORBIDDEN
        with self.lock:
            feed.loading, feed.refusal = False, None if absent else refusal
            if forbidden and feed.namespace is None and feed.collection.namespaced:
                feed.parts = [self._start(feed.collection, namespace) for namespace in self._namespaces]
            self._announce()
        return self._mode == "watched" and not (absent or forbidden)

    def _announce(self) -> None:
        self.changed.set()
        if self.failure or not self.loading:
            self.settled.set()
