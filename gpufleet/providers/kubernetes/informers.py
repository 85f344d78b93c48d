"""Lists or watches each collection on a thread of its own: in all namespaces, or else in the user's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal

import msgspec

from gpufleet.providers.kubernetes import kinds
from gpufleet.providers.kubernetes.api.client import ApiError, Client
from gpufleet.providers.kubernetes.api.reflector import Delta, Intervals, Reflector
from gpufleet.providers.kubernetes.kinds import Collection, api_path, find_plural, served_versions
from gpufleet.providers.kubernetes.objects import Object
from gpufleet.sdk import Deadline
from gpufleet.sdk.threads import spawn

RETRY_SECONDS = 30  # for a collection that is not essential
_ESSENTIAL = (kinds.NODES, kinds.PODS)
# No count of cards depends on these, so a dead connection may take longer to notice. Load balancers drop
# a quiet one after 60 s.
_INTERVALS = dict.fromkeys((kinds.QUOTAS, *kinds.EXTRAS), Intervals(watch=45))

# "listed" reads the server's cache, which may lag; "consistent" sees every earlier write; "watched" follows.
Mode = Literal["listed", "consistent", "watched"]


class Informer(msgspec.Struct):
    """One collection, in one namespace or in all."""

    collection: Collection
    namespace: str | None
    loading: bool = True
    refusal: ApiError | None = None
    skipped: int = 0  # items that could not be decoded
    parts: list["Informer"] = []  # the namespaces that are read in its place

    @property
    def forbidden(self) -> bool:
        return self.refusal is not None and self.refusal.status == HTTPStatus.FORBIDDEN


@dataclass
class Informers:
    """The informers' state, and every call of `on_change`, is under `lock`."""

    client: Client
    namespaces: Sequence[str]
    mode: Mode
    on_change: Callable[[Collection, Sequence[Object], Sequence[str]], None]
    on_absent: Callable[[Collection], None]  # the cluster has no such kind
    deadline: Deadline

    def __post_init__(self) -> None:
        self.by_collection: dict[Collection, Informer] = {}
        self.lock = threading.Lock()
        self.changed = threading.Event()
        self.settled = threading.Event()  # nothing is loading, or something has failed
        self.failure: Exception | None = None
        self._discovering = threading.Lock()
        self._served: frozenset[str] | None = None

    def want(self, collection: Collection) -> None:
        if collection not in self.by_collection:
            self.by_collection[collection] = self._start(collection, None)

    def all(self) -> list[Informer]:
        return [informer for whole in self.by_collection.values() for informer in (whole, *whole.parts)]

    @property
    def loading(self) -> bool:
        return any(informer.loading for informer in self.all())

    @property
    def rows_are_loading(self) -> bool:
        return any(one.loading for one in self.all() if one.collection not in kinds.OPTIONAL)

    def _start(self, collection: Collection, namespace: str | None) -> Informer:
        informer = Informer(collection, namespace)
        self.settled.clear()
        spawn(lambda: self._run(informer), f"{collection.kind} informer")
        return informer

    def _run(self, informer: Informer) -> None:
        try:
            while (refusal := self._read(informer)) and self._handle_refusal(informer, refusal):
                self.deadline.sleep(RETRY_SECONDS)
        except Exception as error:
            with self.lock:
                self.failure = self.failure or error
                self._notify()

    def _read(self, informer: Informer) -> ApiError | None:
        """Returns why the listing was refused, if it was. A later failure means a stale copy, and raises."""
        kind, _, item_type, plural, _, selector = informer.collection
        refusal = ApiError(HTTPStatus.NOT_FOUND, "NotFound", f"The cluster has no {kind}")
        for version in self._versions_of(informer.collection):
            begun = False
            try:
                plural = plural or find_plural(self.client, version, kind, self.deadline)
                path = api_path(version, plural, informer.namespace)
                intervals = _INTERVALS.get(informer.collection)
                reflector = Reflector(self.client, path, item_type, {"fieldSelector": selector}, intervals)
                for delta in self._deltas(reflector):
                    begun = True
                    self._deliver(informer, delta, reflector.skipped)
                return None
            except ApiError as error:
                forbidden = error.status == HTTPStatus.FORBIDDEN and error.reason
                if begun or (informer.collection in _ESSENTIAL and not forbidden):
                    raise
                refusal = error
                if not error.not_found:
                    break
        return refusal

    def _versions_of(self, collection: Collection) -> Sequence[str]:
        """One request rules out the add-ons, where trying each of their versions would take eight."""
        if collection not in kinds.ADD_ONS:
            return collection.versions
        with self._discovering:
            if self._served is None:
                self._served = served_versions(self.client, self.deadline)
        return [it for it in collection.versions if it in self._served or not self._served]

    def _deltas(self, reflector: Reflector[Object]) -> Iterator[Delta[Object]]:
        if self.mode == "watched":
            yield from reflector.follow(self.deadline)
        else:
            for batch in reflector.batches(self.deadline, consistent=self.mode == "consistent"):
                yield Delta(batch, synced=False)
            yield Delta()

    def _deliver(self, informer: Informer, delta: Delta[Object], skipped: int) -> None:
        progress = (not delta.synced, None, skipped)
        with self.lock:
            progressed = progress != (informer.loading, informer.refusal, informer.skipped)
            if delta.updated or delta.removed:
                self.on_change(informer.collection, delta.updated, delta.removed)
                self.changed.set()
            if progressed:
                informer.loading, informer.refusal, informer.skipped = progress
                self._notify()

    def _handle_refusal(self, informer: Informer, refusal: ApiError) -> bool:
        """Say whether to retry. Where listing all namespaces is forbidden, start reading the user's own."""
        with self.lock:
            informer.loading, informer.refusal = False, None if refusal.not_found else refusal
            if refusal.not_found:
                self.on_absent(informer.collection)
            if informer.forbidden and informer.namespace is None and informer.collection.namespaced:
                informer.parts = [self._start(informer.collection, name) for name in self.namespaces]
            self._notify()
        return self.mode == "watched" and not (refusal.not_found or informer.forbidden)

    def _notify(self) -> None:
        self.changed.set()
        if self.failure or not self.loading:
            self.settled.set()
        else:
            self.settled.clear()
