"""After each fault, the copy recovers by itself and equals a fresh listing."""

import itertools
import json
import threading
import time

import msgspec
import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError
from gpufleet.providers.kubernetes.api import reflector
from gpufleet.providers.kubernetes.api.reflector import Intervals, Reflector
from tests.lab.cluster import rule
from tests.lab.logins import issue, plugin_user
from tests.support.waiting import wait_for

QUICK = Intervals(watch=1, grace=60, poll=0.1, rewatch=0.05)
LONG_WATCHES = Intervals(watch=600, poll=0.1, rewatch=0.05)
LISTING = "limit="
WATCH = "watch=true"


class Metadata(msgspec.Struct, rename="camel"):
    name: str
    uid: str
    resource_version: str


class Data(msgspec.Struct):
    odd: None = None


class ConfigMap(msgspec.Struct):
    metadata: Metadata
    data: Data | None = None


class Collection:
    def __init__(self, cluster, namespace):
        self.api, self.path = cluster.api, f"/api/v1/namespaces/{namespace}/configmaps"
        self._numbers = itertools.count()
        self.names = []
        for _ in range(3):
            self.add()

    def add(self, **data):
        self.names.append(f"item-{next(self._numbers)}")
        self.api.create(self.path, {"metadata": {"name": self.names[-1]}, "data": data})

    def set(self, name, **data):
        self.api.patch(f"{self.path}/{name}", {"data": data})

    def churn(self):
        """Remove one, change one and add one."""
        self.api.delete(f"{self.path}/{self.names.pop(0)}")
        self.set(self.names[0], changed="yes")
        self.add()

    def versions(self):
        fitting = [item for item in self.api.items(self.path) if "odd" not in item.get("data", {})]
        return {item["metadata"]["uid"]: item["metadata"]["resourceVersion"] for item in fitting}


class Copy:
    """Uses a reflector as a provider does: after an error it starts again from nothing."""

    def __init__(self, source, collection):
        self.reflector, self._collection = source, collection
        self.versions, self.changes, self.errors, self.synced = {}, [], [], False
        self.deadline = Deadline()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self):
        while self.deadline.wait(0.05):
            self.versions = {}
            try:
                for change in self.reflector.follow(self.deadline):
                    self.changes.append(change)
                    self.versions |= {
                        item.metadata.uid: item.metadata.resource_version for item in change.updated
                    }
                    for uid in change.removed:
                        del self.versions[uid]
                    self.synced = change.synced
            except ProviderError as error:
                self.synced = False
                self.errors.append(str(error))
            except Cancelled:
                return

    def catches_up(self):
        wait_for(
            lambda: self.synced and self.versions == self._collection.versions(), "the copy to be current"
        )

    def fails_with(self, text):
        wait_for(lambda: any(text in error for error in self.errors), f"an error with {text!r}")


@pytest.fixture
def collection(cluster, namespace):
    return Collection(cluster, namespace)


@pytest.fixture
def follow(collection, faulty_proxy, client_for):
    copies = []

    def start(intervals=QUICK, kubeconfig=faulty_proxy.kubeconfig):
        copies.append(
            Copy(
                Reflector(client_for(kubeconfig), collection.path, ConfigMap, intervals=intervals), collection
            )
        )
        copies[-1].catches_up()
        return copies[-1]

    yield start
    for copy in copies:
        copy.deadline.cancel()
        copy.thread.join()


@pytest.fixture
def source(collection, faulty_proxy, client_for):
    return Reflector(client_for(faulty_proxy.kubeconfig), collection.path, ConfigMap)


def listed(source, **options):
    return [[item.metadata.name for item in batch] for batch in source.batches(Deadline(90), **options)]


def test_a_large_listing_comes_in_batches_from_the_cache(collection, source, faulty_proxy):
    for _ in range(12):
        collection.add(filler="x" * 200_000)
    wait_for(lambda: sum(map(len, listed(source))) == 15, "the server's cache")
    assert len(listed(source)) > 2
    assert faulty_proxy.count("resourceVersion=0") == len(faulty_proxy.requests)


def test_a_consistent_listing_follows_pages(collection, source, monkeypatch):
    monkeypatch.setattr(reflector, "PAGE_ITEMS", 2)
    assert listed(source, consistent=True) == [collection.names[:2], collection.names[2:]]


def test_changes_arrive_by_watching_and_heartbeats_between_them(collection, follow, faulty_proxy):
    copy = follow()
    assert [change.synced for change in copy.changes[:2]] == [False, True]
    collection.churn()
    copy.catches_up()
    seen = len(copy.changes)
    wait_for(lambda: len(copy.changes) >= seen + 2, "heartbeats")
    assert all(change == reflector.Delta() for change in copy.changes[seen:])
    assert (faulty_proxy.count(LISTING), copy.errors) == (1, [])


def test_an_odd_item_is_left_out_and_counted(collection, follow):
    collection.add(odd="listed")
    copy = follow()
    wait_for(lambda: copy.reflector.skipped == 1, "the odd item")
    collection.set("item-0", odd="watched")
    copy.catches_up()
    assert (len(copy.versions), copy.reflector.skipped) == (2, 2)
    collection.set("item-0", odd=None)
    collection.api.delete(f"{collection.path}/item-3")
    wait_for(lambda: copy.reflector.skipped == 0, "the odd items to go")
    copy.catches_up()


def test_a_dropped_watch_resumes_without_a_new_listing(collection, follow, faulty_proxy):
    copy = follow(LONG_WATCHES)
    for _ in range(4):
        faulty_proxy.drop_connections()
        collection.churn()
        copy.catches_up()
    assert (faulty_proxy.count(LISTING), copy.errors) == (1, [])


def test_a_watch_resumes_from_its_last_bookmark(follow, faulty_proxy):
    follow()
    faulty_proxy.answer(WATCH, 200, b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"2"}}}\n')
    wait_for(lambda: faulty_proxy.count("resourceVersion=2&"), "a watch from the bookmark")


@pytest.mark.parametrize(
    "expire",
    [
        pytest.param(lambda cluster, _: cluster.restart_apiserver(), id="really"),
        pytest.param(lambda _, proxy: proxy.expire_next_watch(), id="by an event"),
        pytest.param(lambda _, proxy: proxy.answer(WATCH, 410), id="by a status"),
    ],
)
def test_an_expired_watch_gives_only_the_difference(cluster, collection, follow, faulty_proxy, expire):
    copy = follow(LONG_WATCHES)
    wait_for(lambda: faulty_proxy.count(WATCH), "the watch")
    faulty_proxy.go_silent()
    collection.churn()
    faulty_proxy.recover()
    expire(cluster, faulty_proxy)
    faulty_proxy.drop_connections()
    copy.catches_up()
    assert (len(copy.changes[-1].updated), len(copy.changes[-1].removed)) == (2, 1)
    assert (faulty_proxy.count(LISTING), copy.errors) == (2, [])


def test_a_429_is_waited_out(collection, follow, faulty_proxy):
    faulty_proxy.answer(LISTING, 429, headers={"Retry-After": 1})
    faulty_proxy.answer(WATCH, 429, headers={"Retry-After": 0})
    copy = follow()
    collection.churn()
    copy.catches_up()
    assert copy.errors == []


def test_a_user_who_may_not_watch_polls(cluster, collection, follow):
    copy = follow(kubeconfig=cluster.add_user(rules=[rule("list", "configmaps")]))
    collection.churn()
    copy.catches_up()
    assert copy.errors == []


def test_the_api_server_restarting(cluster, collection, follow):
    copy = follow(kubeconfig=cluster.kubeconfig)
    cluster.stop_apiserver()
    try:
        copy.fails_with("Cannot connect")
    finally:
        cluster.start_apiserver()
    collection.churn()
    copy.catches_up()


def test_a_connection_going_silent(collection, follow, faulty_proxy):
    copy = follow(Intervals(watch=1, grace=1))
    faulty_proxy.go_silent()
    collection.churn()
    copy.fails_with("has been silent")
    faulty_proxy.recover()
    copy.catches_up()


def test_the_laptop_waking_after_an_hour(collection, follow, faulty_proxy, monkeypatch):
    """Asleep, only the wall clock runs. The watch's own limit is longer than this test's timeout."""
    copy = follow(LONG_WATCHES)
    collection.churn()
    copy.catches_up()
    faulty_proxy.go_silent()
    collection.churn()
    faulty_proxy.recover()
    awake = time.time
    monkeypatch.setattr(time, "time", lambda: awake() + 3600)
    copy.fails_with("has been silent")
    copy.catches_up()


def test_credentials_expiring(cluster, collection, follow, faulty_proxy, tmp_path):
    faulty_proxy.valid_tokens = {"first-token"}
    issue(tmp_path, token="first-token")
    user, address = plugin_user(tmp_path, "cat credential"), {"server": faulty_proxy.server}
    copy = follow(kubeconfig=cluster.write_kubeconfig(tmp_path / "config", user=user, cluster=address))
    faulty_proxy.valid_tokens = {"second-token"}
    copy.fails_with("did not accept the credentials")
    collection.churn()
    issue(tmp_path, token="second-token")
    copy.catches_up()


def cut_listing(proxy):
    proxy.cut(LISTING, after_bytes=900)


def listing_that_stops_cleanly(proxy):
    proxy.answer(LISTING, 200, b'{"metadata":{},"items":[')


def endless_listing(proxy):
    proxy.answer_endlessly(LISTING, b'{"items":[{"metadata":"', b"x" * 65536)


def listing_of_endless_items(proxy):
    item = json.dumps({"metadata": {"name": "n" * 9000, "uid": "u", "resourceVersion": "1"}})
    proxy.answer_endlessly(LISTING, b'{"items":[', f"{item},".encode())


def endless_event(proxy):
    proxy.answer_endlessly(WATCH, b'{"type":"', b"x" * 65536)


def garbled_event(proxy):
    proxy.answer(WATCH, 200, b"<html>\n")


def watches_that_stop_mid_event(proxy):
    proxy.answer(WATCH, 200, b'{"type":"ADD', times=3)


@pytest.mark.parametrize(
    ("inject", "message"),
    [
        (cut_listing, "Lost the connection"),
        (listing_that_stops_cleanly, "truncated"),
        (endless_listing, "has not ended after 2 MiB"),
        (listing_of_endless_items, "has not ended after 8 MiB"),
        (endless_event, "longer than 16 MiB"),
        (garbled_event, "not what Kubernetes sends"),
        (watches_that_stop_mid_event, "middle of an event"),
    ],
)
def test_a_reply_cut_short_or_endless(collection, follow, faulty_proxy, monkeypatch, inject, message):
    monkeypatch.setattr(reflector, "MAX_UNDECODED_BYTES", 2 << 20)
    monkeypatch.setattr(reflector, "MAX_LIST_BYTES", 8 << 20)
    inject(faulty_proxy)
    copy = follow()
    copy.fails_with(message)
    collection.churn()
    copy.catches_up()
