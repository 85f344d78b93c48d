"""The user's side of the soak: commands, typed again when they fail, and killed at the worst moments."""

import os
import signal
import threading
import time
from collections import deque

from benchmarks.soak.world import Broken

KILL_SHARE = 0.35
SELL_OUT_SHARE = 0.15
BOOT_SHARE = 0.1
SPOT_SHARE = 0.1
SECOND_HOME_SHARE = 0.15  # of names, which are launched from there too
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
LAUNCH_TRIES = 4
MOST_TRIES = 40
NAMES_PER_ROUND = 8
CROWD = (20, 60)  # teammates' machines, added to some rounds


class Soak:
    def __init__(self, world, forkers):
        self._world, self._forkers = world, forkers
        self._dice, self._counts = world.dice, world.counts
        self._usual_seconds = {}
        self.last_commands = deque(maxlen=30)  # each with its exit code and output, to explain a failure

    def run(self, launches):
        world, dice = self._world, self._dice
        upheavals = (world.rename_a_provider, world.rotate_a_key, world.change_the_second_provider)
        while len(world.home_of) < launches:
            if self._counts["names tried"] > 20 + 3 * launches:
                raise Broken("launches do not get through")
            for _ in range(NAMES_PER_ROUND):
                self._counts["names tried"] += 1
                self._launch(
                    f"job-{self._counts['names tried']}",
                    lambda: dice.random() < 0.05 and dice.choice(upheavals)(),
                )
            if dice.random() < 0.5 or not self._counts["lease: exit 0"]:
                self._race_leases(lambda: dice.choice(upheavals)())
            if dice.random() < 0.1 or not self._counts["teammates' machines"]:
                self._add_a_crowd()
            self._tear_down(dice.sample(sorted(billing := world.billing()), max(0, len(billing) - 2)))
        self._tear_down(sorted(world.billing()))
        world.calm = True
        world.new_faults()
        world.check_that_all_is_settled()

    def _launch(self, name, upheaval):
        homes = (
            self._dice.sample(self._world.homes, 2)
            if self._dice.random() < SECOND_HOME_SHARE
            else [self._world.someone()]
        )
        for home in homes:
            for _ in range(LAUNCH_TRIES):
                code, said = self._try_to_launch(home, name)
                upheaval()
                if code == 0 and not self._world.names[name]:
                    raise Broken(f"{name} was called launched, and does not exist")
                self._counts["launches refused for their name"] += "Choose another name" in said
                if code == 0 or "is rented" in said or "already rented" in said:
                    break

    def _try_to_launch(self, home, name):
        self._world.new_faults()
        boots = self._dice.random() < BOOT_SHARE or not self._counts["VMs that booted and ran a job"]
        for cloud in self._world.clouds:
            cloud.set_price(round(self._dice.uniform(2, 5), 2))
            for path in home.glob(".cache/gpufleet/**/*-gpu.json"):  # EC2's prices are kept for a day.
                path.unlink()
            cloud.set_stock(True)
            if self._dice.random() < SELL_OUT_SHARE:
                cloud.fail("launch", hook=lambda _, cloud=cloud: cloud.set_stock(False))
            elif boots and hasattr(cloud, "run_on"):
                cloud.fail("get_machine", times=3, hook=lambda call, cloud=cloud: _boot(cloud, call))
        arguments = ["launch", "--name", name, "--gpus", "H100:8", "--max-price", "40", "--yes"]
        arguments += ["--spot"] * (self._dice.random() < SPOT_SHARE)
        code, said = self._command(
            home, arguments + ["--", "true"] * boots, boot_seconds=5 if boots else 0.05
        )
        self._counts["VMs that booted and ran a job"] += code == 0 and "Starting the job" in said
        return code, said

    def _race_leases(self, upheaval):
        """Some machines get a lease of a second. Two are extended, in a team by anyone, while `reap` runs."""
        world, setter = self._world, self._world.someone()
        keys = self._dice.sample(sorted(billing := world.billing()), min(4, len(billing)))
        world.doomed.update(keys)
        expiring = {
            key for key in keys if self._run(setter, "lease", world.id_of(key, setter), "1s", "--yes")[0] == 0
        }
        ends = time.monotonic() + 1
        upheaval()
        time.sleep(max(0, ends - time.monotonic()))
        for key in keys[:2]:
            expiring.discard(key)
            world.new_faults()
            reaper, user = self._forkers
            head_start = self._dice.uniform(-0.5, 1) * self._usual_seconds.get("lease", 0.1)
            mover = world.someone()
            extend = ["lease", world.id_of(key, mover), self._dice.choice(["4h", "off"]), "--yes"]
            racers = [(reaper, setter, ["reap"]), (user, mover, extend)]
            for forker, home, arguments in racers if head_start > 0 else racers[::-1]:
                forker.start(home, arguments, 0)
                time.sleep(abs(head_start))
            (code, said), (reaper_code, reaped) = user.finish(), reaper.finish()
            self.last_commands += [(["reap", "(racing)"], reaper_code, reaped), (extend, code, said)]
            if "has a bug" in said + reaped:
                raise Broken(said + reaped)
            reason = (
                "it had begun"
                if "already begun" in said
                else "it was gone"
                if key not in world.billing()
                else "a fault"
            )
            self._counts[
                "extensions that raced reap: " + (f"failed aloud, as {reason}" if code else "held")
            ] += 1
            if code == 0:
                world.doomed.discard(key)
                self._counts["leases moved by a teammate"] += mover != setter
            world.audit(setter)
            if world.store:
                self._run(world.someone(), "reap")
        for _ in range(MOST_TRIES):
            if expiring.isdisjoint(world.billing()):
                self._counts["leases that were enforced after a rename, a new key or a second provider"] += (
                    len(expiring)
                )
                return
            self._run(setter, "reap")
        raise Broken(f"the leases of {expiring & world.billing().keys()} no longer hold")

    def _add_a_crowd(self):
        world, cloud, home = self._world, self._dice.choice(self._world.clouds), self._world.someone()
        status = (
            cloud.running if cloud.type == "runpod" else cloud.starting
        )  # Their VMs would refuse our key.
        crowd = [cloud.add_machine(f"theirs-{n}", status=status) for n in range(self._dice.randint(*CROWD))]
        self._counts["teammates' machines"] += len(crowd)
        if cloud.type == "runpod":
            for command, status in (("stop", "EXITED"), ("start", cloud.starting)):
                arguments = [command, *(world.id_of(it.id, home) for it in crowd), "--yes"]
                for _ in range(MOST_TRIES):
                    code, said = self._run(home, *arguments)
                    if all(machine.status == status for machine in crowd):
                        break
                    if code == 0:
                        raise Broken(f"{command} exited with 0, and is not done: {said}")
                else:
                    raise Broken(f"{command} cannot be finished: {said}")

    def _tear_down(self, keys):
        """Mostly as one command, repeated as it was typed, with `reap` in between."""
        world, home = self._world, self._world.someone()
        world.doomed.update(keys)
        for group in [[key] for key in keys] if len(keys) < 10 and self._dice.random() < 0.2 else [keys]:
            for tries in range(MOST_TRIES):
                if world.billing().keys().isdisjoint(group):
                    break
                # A machine that went under a key since rotated is not known to be gone, so the user drops it.
                named = group if tries < 4 else [key for key in group if key in world.billing()]
                code, said = self._run(home, "down", *(world.id_of(key, home) for key in named), "--yes")
                if code == 0 and (left := world.billing().keys() & set(named)):
                    raise Broken(f"{left} were called gone, and still bill: {said}")
                if code != 0 and self._dice.random() < 0.3:
                    self._counts["teardowns sent again by reap"] += self._run(home, "reap")[1].count(
                        "An earlier teardown"
                    )
            else:
                raise Broken(f"{group} cannot be torn down: {said}")
        self._counts["machines torn down by name"] += len(keys)
        if any(world.host.shared.iterdir()):  # Every VM is this one host, and would list the jobs of all.
            world.host.run(f"rm -rf {world.host.shared}/gpufleet-job-* {world.host.home()}/gpufleet-jobs")

    def _run(self, home, *arguments):
        self._world.new_faults()
        return self._command(home, list(arguments))

    def _command(self, home, arguments, boot_seconds=0):
        forker, command, began = self._forkers[0], arguments[0], time.monotonic()
        timer = self._plan_a_kill(forker, command)
        forker.start(home, arguments, boot_seconds)
        timer.start()
        code, said = forker.finish()
        self.last_commands.append((arguments, code, said))
        timer.cancel()
        timer.join()
        if code == 0:
            self._usual_seconds[command] = time.monotonic() - began
        self._counts[f"{command}: " + (f"exit {code}" if code >= 0 else signal.Signals(-code).name)] += 1
        if "has a bug" in said:
            raise Broken(said)
        self._world.audit(home)
        return code, said

    def _plan_a_kill(self, forker, command):
        """Either around a call that spends or destroys, or at any moment."""
        number, delay = self._dice.choice(SIGNALS), threading.TIMEOUT_MAX

        def kill(call=None):
            os.kill(forker.pid, number)

        if self._dice.random() < KILL_SHARE / 2 and command in ("launch", "down", "reap"):
            after, passed = self._dice.random() < 0.5, self._dice.choice([0, 0, 1, 3]) * (command != "launch")
            for cloud in self._world.clouds:
                operation = "launch" if command == "launch" else "terminate"
                cloud.fail(operation, times=passed)
                cloud.fail(operation, after=after, hook=kill)
        elif self._dice.random() < KILL_SHARE / (2 - KILL_SHARE):
            delay = self._dice.random() * self._usual_seconds.get(command, 0.2)
        return threading.Timer(delay, kill)


def _boot(cloud, call):
    key = call.form["InstanceId.1"] if cloud.type == "aws" else call.path.rstrip("/").rpartition("/")[2]
    if (machine := cloud.machines.get(key)) and machine.status == cloud.starting:
        cloud.boot(machine)
