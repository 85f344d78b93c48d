"""The user's side of renting from the fake vendors."""

import os
import signal
import subprocess
import threading
from datetime import timedelta

from gpufleet.fleet.clock import system_clock
from gpufleet.fleet.opening import Options, open_fleet
from tests.support.command import COMMAND, Ran, checked, write_config
from tests.support.renting import soon

LAUNCH = ("launch", "--name", "train", "--gpus", "H100:8", "--yes")


class Clock:
    """The real time, until a test skips ahead."""

    def __init__(self):
        self._ahead = timedelta()

    def __call__(self):
        return system_clock() + self._ahead

    def skip(self, **time):
        self._ahead += timedelta(**time)


def configure(home, *clouds, **sections):
    write_config(home, {cloud.type: cloud.settings for cloud in clouds}, **sections)


def id_of(cloud, machine):
    return f"{cloud.type}/node/{machine.id}"


def next_run(clock=system_clock):
    """What a new copy of gpufleet shows."""
    with open_fleet(Options(), clock) as fleet:
        return fleet.collect(120)


def reap(clock=system_clock, **options):
    with open_fleet(Options(**options), clock) as fleet:
        return fleet.reaper.reap(soon())


def states(outcomes):
    return [one.state for one in outcomes]


def said_of(snapshot, kind):
    return " ".join(problem.message for problem in snapshot.problems if problem.kind == kind)


def outcomes(run):
    return [(row["action"], row["outcome"]) for row in run("history", "--format", "json").json["history"]]


def change_key(cloud):
    cloud.rotate_key()


def start(*arguments):
    def heed_signals():  # The tests may run under nohup, or in the background.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *arguments], text=True, preexec_fn=heed_signals, **pipes)


def finish(process, expect=0):
    out, err = process.communicate()
    return checked(Ran(process.returncode, out, err), expect)


def cut_off(cloud, operation, number, *arguments, after, expect):
    """Run a command, and signal it while the vendor has that call and has not answered."""
    started = threading.Event()

    def send(call):
        started.wait()
        os.kill(process.pid, number)

    cloud.fail(operation, "hang", after=after, hook=send)
    process = start(*arguments)
    started.set()
    return finish(process, -number if number == signal.SIGKILL else expect)
