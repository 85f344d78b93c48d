"""Is a machine ever rented twice, or lost from sight, when everything goes wrong?

    python -m benchmarks.soak [--launches 500] [--seed 1]

Each launch and teardown is the real command in a process of its own, against the three vendors' fakes.
A share of all calls fail, before or after they take effect, stock runs out at the last moment, and commands
are killed. A failed launch is typed again, as a user would. After every command a new fleet, under the same
faults, must show each machine that the fakes bill for. The VMs never finish booting, so no SSH is involved.
The seed fixes the dice, but not how threads and kills interleave.
"""

import argparse
import importlib
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path

from gpufleet.cli import main as gpufleet
from gpufleet.fleet.actions import teardown
from gpufleet.fleet.actions.launch import attempt
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.fleet.store.entries import Launch
from gpufleet.sdk.cloud import rented, split_name
from tests.fakes.fluidstack import FakeFluidstack
from tests.fakes.lambda_cloud import FakeLambda
from tests.fakes.runpod import FakeRunPod
from tests.support.command import write_config

FAULT_SHARE = 0.15
KILL_SHARE = 0.35
SELL_OUT_SHARE = 0.15
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
LAUNCH_TRIES = 4
MOST_TEARDOWN_TRIES = 30
KEPT_RUNNING = 3


class Broken(Exception):
    """gpufleet broke a promise."""


class Forker:
    """Runs commands in forks of a process that has imported gpufleet and has no threads."""

    def __init__(self, output):
        self.output = output
        self.pid = None
        self._pipe, theirs = Pipe()
        if os.fork() == 0:
            self._pipe.close()
            try:
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()

    def run(self, arguments, on_start):
        """The exit code, or minus the signal that ended it."""
        self._pipe.send(arguments)
        self.pid = self._pipe.recv()
        on_start()
        return self._pipe.recv()

    def _serve(self, pipe):
        for module in ("launch", "manage"):
            importlib.import_module(f"gpufleet.cli.{module}")
        for vendor in ("runpod", "lambda_cloud", "fluidstack"):
            importlib.import_module(f"gpufleet.providers.{vendor}.provider")
        importlib.import_module("httpcore")
        attempt.SEARCH_SECONDS, rented.BOOT_SECONDS = 0.5, 0.05
        teardown.CONFIRM_SECONDS, teardown.LONGEST_PAUSE_SECONDS = 3, 0.02
        # In the background, or under nohup, these would be ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        arguments = pipe.recv()
        while True:
            if (pid := os.fork()) == 0:
                self._become(arguments)
            pipe.send(pid)
            # Not reaped until the next command, so that a late signal can reach nobody else.
            ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            pipe.send(ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)
            arguments = pipe.recv()
            os.waitpid(pid, 0)

    def _become(self, arguments):
        code = 128 + signal.SIGINT
        try:
            with self.output.open("w") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                code = gpufleet(arguments)
        finally:
            os._exit(code)


class Soak:
    def __init__(self, clouds, forker, seed):
        self.clouds = clouds
        self.counts = Counter()
        self._forker = forker
        self._dice = random.Random(seed)
        self._usual_seconds = {"launch": 0.2, "down": 0.1}

    def launch(self, name):
        for _ in range(LAUNCH_TRIES):
            self._new_faults()
            for cloud in self.clouds:
                cloud.set_price(round(self._dice.uniform(2, 5), 2))
                cloud.set_stock(True)
                if self._dice.random() < SELL_OUT_SHARE:
                    cloud.fail("launch", hook=lambda _, cloud=cloud: cloud.set_stock(False))
            code = self._command("launch", "--name", name, "--gpus", "H100:8", "--max-price", "40")
            if code == 0 and name not in self._names_rented():
                raise Broken(f"{name} was called launched, and does not exist")
            if code == 0 or "is rented" in self._said or "already rented" in self._said:
                return

    def tear_down_all_but(self, kept):
        while len(billing := self._billing()) > kept:
            target = self._dice.choice(sorted(billing))
            for _ in range(MOST_TEARDOWN_TRIES):
                self._new_faults()
                code = self._command("down", target)
                if target not in self._billing():
                    break
                if code == 0:
                    raise Broken(f"{target} was called gone, and still bills")
            else:
                raise Broken(f"{target} cannot be torn down")
            self.counts["machines torn down"] += 1

    def check_that_all_is_settled(self):
        for cloud in self.clouds:
            cloud.heal()
        with open_fleet(Options()) as fleet:
            snapshot, ledger = fleet.collect(60), fleet.store.journal.ledger
            recorded = {launch.key for launch in fleet.store.journal.entries(Launch)}
        if snapshot.nodes or ledger.teardowns:
            raise Broken(f"nothing bills, yet this is left: {snapshot.nodes or ledger.teardowns}")
        if lost := {machine.id for cloud in self.clouds for machine in cloud.created} - recorded:
            raise Broken(f"not in the history: {lost}")

    def _command(self, *arguments):
        command, began = arguments[0], time.monotonic()
        timer = self._plan_a_kill(command)
        code = self._forker.run([*arguments, "--yes"], timer.start)
        timer.cancel()
        timer.join()
        self._said = self._forker.output.read_text()
        if code == 0:
            self._usual_seconds[command] = time.monotonic() - began
        self.counts[f"{command}: " + (f"exit {code}" if code >= 0 else signal.Signals(-code).name)] += 1
        if "has a bug" in self._said:
            raise Broken(self._said)
        self._audit()
        return code

    def _plan_a_kill(self, command):
        """Either around the call that spends or destroys, or at any moment."""
        number, delay = self._dice.choice(SIGNALS), threading.TIMEOUT_MAX

        def kill(call=None):
            os.kill(self._forker.pid, number)

        if self._dice.random() < KILL_SHARE / 2:
            after = self._dice.random() < 0.5
            for cloud in self.clouds:
                cloud.fail("launch" if command == "launch" else "terminate", after=after, hook=kill)
        elif self._dice.random() < KILL_SHARE / (2 - KILL_SHARE):
            delay = self._dice.random() * self._usual_seconds[command]
        return threading.Timer(delay, kill)

    def _audit(self):
        self._new_faults()
        if doubled := [name for name, count in self._names_rented().items() if count > 1]:
            raise Broken(f"rented twice: {doubled}")
        before = self._billing()
        with open_fleet(Options()) as fleet:
            snapshot = fleet.collect(60)
        warned_of = {problem.name for problem in snapshot.problems if problem.kind == "unconfirmed"}
        for target in before.keys() & self._billing().keys():
            node, name = snapshot.find_node(target), split_name(before[target].name)[0]
            if node and node.cost_per_hour:
                shown = "from the journal" if node.raw_status is None else "listed"
            elif name in warned_of:
                shown = "as an unconfirmed launch"
            else:
                raise Broken(f"{name} ({target}) bills, and the dashboard does not show it")
            self.counts[f"sightings: {shown}"] += 1

    def _new_faults(self):
        for cloud in self.clouds:
            cloud.heal()
            cloud.calls.clear()
            # Now and then a vendor is all but down.
            share = 0.9 if self._dice.random() < 0.05 else FAULT_SHARE
            cloud.fail_at_random(self._dice.random(), share)

    def _billing(self):
        return {
            f"{cloud.type}/node/{key}": machine
            for cloud in self.clouds
            for key, machine in cloud.machines.copy().items()
        }

    def _names_rented(self):
        return Counter(split_name(machine.name)[0] for cloud in self.clouds for machine in cloud.created)


def isolate(home):
    """No real config, key or proxy; and no certificates, which are slow to load and of no use here."""
    path = os.environ["PATH"]
    os.environ.clear()
    os.environ.update(PATH=path, HOME=str(home), SSL_CERT_DIR=str(home))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=500, help="how many machines to rent and tear down")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    began = time.monotonic()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        isolate(home)
        forker = Forker(home / "output")
        kinds = (FakeRunPod, FakeLambda, FakeFluidstack)
        clouds = [stack.enter_context(kind(home / kind.type)) for kind in kinds]
        for cloud in clouds:
            cloud.boots = False
        write_config(home, {cloud.type: cloud.settings for cloud in clouds})
        soak = Soak(clouds, forker, options.seed)
        try:
            while sum(len(cloud.created) for cloud in clouds) < options.launches:
                if soak.counts["names tried"] > 20 + 3 * options.launches:
                    raise Broken(f"launches do not get through: {forker.output.read_text()}")
                soak.counts["names tried"] += 1
                soak.launch(f"job-{soak.counts['names tried']}")
                soak.tear_down_all_but(KEPT_RUNNING)
            soak.tear_down_all_but(0)
            soak.check_that_all_is_settled()
        except Broken as broken:
            sys.exit(f"FAILED at name {soak.counts['names tried']} of seed {options.seed}: {broken}")
        soak.counts.update({f"machines rented on {cloud.type}": len(cloud.created) for cloud in clouds})
    for what, count in sorted(soak.counts.items()):
        print(f"{count:6}  {what}")
    print(f"No machine was doubled or lost, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
