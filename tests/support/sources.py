"""A real Fleet over providers whose every answer the test decides, on a clock that the test can move."""

import time
from datetime import timedelta

from gpufleet.config import Config
from gpufleet.fleet.clock import system_clock
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Inventory
from gpufleet.plugins import Chosen
from gpufleet.sdk.plugin import Settings
from gpufleet.sdk.protocols import Provider
from tests.support.rows import node
from tests.support.waiting import wait_for


class JumpingClock:
    def __init__(self):
        self._ahead = timedelta()

    def __call__(self):
        return system_clock() + self._ahead

    def jump(self, **duration):
        self._ahead += timedelta(**duration)


class Polled(Provider):
    """Each of its `answers`, by method, is a value, an exception, or a function of the arguments."""

    refresh_seconds = 0.05
    timeout_seconds = 600

    def __init__(self, name, *nodes, **answers):
        self.name, self.calls = name, []
        rows = nodes or [node(f"{name}-1", provider=name)]
        self.answers = {"inventory": Inventory(nodes=rows), "offers": [], "readings": [], **answers}

    def inventory(self, deadline):
        return self._answer("inventory", deadline)

    def offers(self, deadline, gpus=None):
        return self._answer("offers", deadline)

    def readings(self, nodes, deadline):
        return self._answer("readings", nodes, deadline)

    def close(self):
        if "close" in self.answers:
            self._answer("close")

    def _answer(self, method, *arguments):
        answer = self.answers[method]
        self.calls.append(method)
        if isinstance(answer, BaseException):
            raise answer
        return answer(*arguments) if callable(answer) else answer


class Watched(Polled):
    """A watch repeats what it found when it began, as one does whose connection has died unnoticed."""

    def watch(self, deadline):
        found = self._answer("inventory", deadline)
        while deadline.wait(self.refresh_seconds):
            yield found


def hang(*arguments):
    time.sleep(3600)


def fleet_over(folders, *providers, **options):
    chosen = [Chosen(it.name, "made-up", None, Settings(), lambda _, it=it: it) for it in providers]
    return Fleet(chosen, Config(), folders, limited=True, **options)


def started(fleet):
    fleet.start(lambda: None)
    return fleet


def once_it_is(status, fleet, name):
    """The first snapshot in which the provider has that status."""

    def reached():
        snapshot = fleet.snapshot()
        return snapshot if snapshot.provider(name).status == status else None

    return wait_for(reached, f"{name} to be {status}")
