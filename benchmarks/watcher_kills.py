"""Does `kill -9` of a watcher, at any point, lose a lease or an alert?

    python -m benchmarks.watcher_kills [--kills 200] [--seed 1] [--store URL]

The method is in docs/development/measurements.md.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.soak.__main__ import isolate
from tests.fakes.runpod import FakeRunPod
from tests.fakes.webhook import FakeWebhook
from tests.support.command import gpufleet, write_config
from tests.support.waiting import wait_for

# The real command, with its pauses shortened.
BRISK_WATCH = """
import sys
from datetime import timedelta
from gpufleet.cli import main
from gpufleet.fleet import fleet
from gpufleet.fleet.actions import account_queue, enforcing
from gpufleet.fleet.team import alerts, watch
from gpufleet.providers.runpod.provider import RunPod
watch.ROUND_SECONDS = enforcing.CHECK_EVERY_SECONDS = account_queue.LONGEST_PAUSE_SECONDS = 0.05
fleet.TICK_SECONDS = RunPod.refresh_seconds = 0.2
alerts.GATHER, alerts.STAYS_AWAY = timedelta(), timedelta(seconds=0.3)
sys.exit(main(["watch", *sys.argv[1:]]))
"""
LONGEST_LIFE_SECONDS = 0.6  # after it has begun to act


class Trial:
    def __init__(self, folder, seed, store, cloud, webhook):
        self._dice, self._cloud, self._webhook, self._folder = random.Random(seed), cloud, webhook, folder
        self.counts, self._cut_short, self._faulty, self._ended, self._kept = Counter(), Counter(), [], [], []
        alerts = [{"webhook_env": "HOOK", "filter": "name:faulty-*"}]
        for user in ("ann", "robot"):
            team = {"store": store or folder, "user": user}
            write_config(folder / user, {"runpod": cloud.settings}, team=team, alerts=alerts)

    def one_life(self, number):
        self._add_work(number)
        watcher, killed = self._start(), threading.Event()

        def kill(call=None):
            if not killed.is_set():
                killed.set()
                watcher.kill()
                self.counts[f"killed during {call.operation if call else 'anything'}"] += 1

        server, operation = self._dice.choice(
            [(self._cloud, "terminate"), (self._webhook, "post"), (None, None)]
        )
        if server:
            server.fail(operation, "drop", after=self._dice.random() < 0.5, hook=kill)
        told = len(self._webhook.messages)
        watcher.stderr.readline()
        killed.wait(10 if server else self._dice.random() * LONGEST_LIFE_SECONDS)
        kill()
        watcher.communicate()
        self._cloud.heal()
        self._webhook.heal()
        for message in self._webhook.messages[told:][-1:]:
            self._cut_short.update((message["state"], it["name"]) for it in message["problems"])

    def settle(self):
        """What was lost or repeated, once a watcher has been left in peace."""
        watcher, cloud = self._start(), self._cloud
        threading.Thread(target=watcher.stderr.read, daemon=True).start()
        try:
            wait_for(lambda: set(self._webhook.told()) >= {it.name for it in self._faulty}, "every alert")
            for machine in self._faulty:
                machine.status = cloud.running
            wait_for(lambda: set(self._webhook.told("resolved")) == set(self._webhook.told()), "every end")
            wait_for(lambda: not any(it.id in cloud.machines for it in self._ended), "every lease", 900)
        finally:
            watcher.terminate()
            assert watcher.wait() == 0
        told = Counter(
            (state, name) for state in ("firing", "resolved") for name in self._webhook.told(state)
        )
        self.counts.update(
            {"alerts": len(told), "leases enforced": len(self._ended), "leases kept": len(self._kept)}
        )
        self.counts["deliveries repeated"] = told.total() - len(told)
        nodes = self._as_ann("--view", "nodes", "--format", "json").json["nodes"]
        leased = {it["name"] for it in nodes if it["lease_expires_at"]}
        lost = [f"the lease of {it.name}" for it in self._kept if it.name not in leased]
        return lost + [f"{it} was told {n} times" for it, n in told.items() if n > 1 + self._cut_short[it]]

    def _add_work(self, number):
        self._faulty.append(self._cloud.add_machine(f"faulty-{number}", status="ERROR"))
        for machines, lease in [(self._ended, "1s"), *[(self._kept, "7d")] * (number % 4 == 0)]:
            machines.append(self._cloud.add_machine(f"leased-{lease}-{number}"))
            self._as_ann("lease", machines[-1].name, lease, "--yes")
        time.sleep(1)

    def _as_ann(self, *arguments):
        return gpufleet(*arguments, env=os.environ | {"HOME": str(self._folder / "ann")})

    def _start(self):
        environment = os.environ | {"HOME": str(self._folder / "robot"), "HOOK": self._webhook.hook_url}
        return subprocess.Popen([sys.executable, "-c", BRISK_WATCH], env=environment, stderr=subprocess.PIPE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--store", metavar="URL", help="an empty PostgreSQL database")
    options = parser.parse_args()
    with ExitStack() as stack:
        isolate(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        servers = stack.enter_context(FakeRunPod(folder / "runpod")), stack.enter_context(FakeWebhook())
        trial = Trial(folder, options.seed, options.store, *servers)
        for number in range(options.kills):
            trial.one_life(number)
        faults = trial.settle()
    for what, count in sorted(trial.counts.items()):
        print(f"{count:6}  {what}")
    sys.exit(f"FAILED: {faults}" if faults else print("No lease and no alert was lost."))


if __name__ == "__main__":
    main()
