"""Calling a provider so that a hang, or a request that it should not make, fails the test."""

import socket
import ssl
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError
from gpufleet.model import Changes, Inventory
from gpufleet.sdk.protocols import Watches
from gpufleet.sdk.testing import rules
from gpufleet.threads import begin

T = TypeVar("T")

_SIDE_EFFECTS: dict[str, list[tuple[type, str]]] = {
    "used the network": [
        *((socket.socket, method) for method in ("connect", "connect_ex", "send", "sendall")),
        (ssl.SSLSocket, "send"),
    ],
    "started a process": [(subprocess.Popen, "__init__")],
    "started a thread": [(threading.Thread, "start")],
}


class Watch:
    """Follows a provider's `watch` on a thread, and checks the inventory after each `Changes`."""

    def __init__(self, provider: Watches, check: Callable[[Inventory], None]) -> None:
        self.first: Inventory | None = None  # the first that is not loading
        self.latest: Inventory | None = None
        self.yields_changes = False
        self.deadline = Deadline()
        self.outcome = begin(lambda: self._follow(provider, check))

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        limit = Deadline(seconds)
        while not (condition() or self.outcome.done() or limit.ended):
            limit.wait(0.01)
        return bool(condition())

    def _follow(self, provider: Watches, check: Callable[[Inventory], None]) -> None:
        for update in provider.watch(self.deadline):
            if isinstance(update, Changes):
                assert self.latest, "a watch must yield a whole Inventory before any Changes"
                self.yields_changes, self.latest = True, rules.apply_changes(self.latest, update)
                check(self.latest)
            else:
                self.first, self.latest = self.first or (None if update.loading else update), update


def result_of(outcome: Future[T], seconds: float, what: str) -> T:
    assert wait([outcome], seconds).done, f"{what} did not end within {seconds:g}s"
    return outcome.result()


def result_or_none(outcome: Future[T], seconds: float, what: str) -> T | None:
    """For a call that may fail, but only with an error that is meant for the user."""
    try:
        return result_of(outcome, seconds, what)
    except FleetError:
        return None


@contextmanager
def no_requests(what: str) -> Iterator[None]:
    """Watches this thread alone: a fake server, or the provider's own polling, may be at work on others."""
    caller, effects = threading.current_thread(), set()

    def watched(method: Callable[..., Any], effect: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if threading.current_thread() is caller:
                effects.add(effect)
            return method(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for effect, methods in _SIDE_EFFECTS.items():
            for owner, name in methods:
                patch.setattr(owner, name, watched(getattr(owner, name), effect))
        yield
    assert not effects, f"{what} must make no request, but it {' and '.join(sorted(effects))}"
