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

from gpufleet.errors import FleetError

T = TypeVar("T")

_WAYS_OUT: dict[str, list[tuple[type, str]]] = {
    "used the network": [
        *((socket.socket, method) for method in ("connect", "connect_ex", "send", "sendall")),
        (ssl.SSLSocket, "send"),
    ],
    "started a process": [(subprocess.Popen, "__init__")],
    "started a thread": [(threading.Thread, "start")],
}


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
    caller, deeds = threading.current_thread(), set()

    def watched(method: Callable[..., Any], deed: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if threading.current_thread() is caller:
                deeds.add(deed)
            return method(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for deed, methods in _WAYS_OUT.items():
            for owner, name in methods:
                patch.setattr(owner, name, watched(getattr(owner, name), deed))
        yield
    assert not deeds, f"{what} must make no request, but it {' and '.join(sorted(deeds))}"
