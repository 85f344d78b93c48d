"""The vendors' side of the soak: what really bills, what may be destroyed, and the audit of both."""

import os
import random
import shutil
from collections import Counter
from contextlib import ExitStack

from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.fleet.store.entries import Launch, Teardown
from tests.fakes.aws import FakeAws
from tests.fakes.fluidstack import FakeFluidstack
from tests.fakes.lambda_cloud import FakeLambda
from tests.fakes.runpod import FakeRunPod
from tests.fakes.vast import FakeVast
from tests.lab.moto import moto_server
from tests.lab.sshd import Hosts
from tests.support.command import write_config

KINDS = {kind.type: kind for kind in (FakeRunPod, FakeLambda, FakeFluidstack, FakeAws, FakeVast)}
VENDORS = tuple(KINDS)
FAULT_SHARE = 0.15
OUTAGE_SHARE = 0.05  # of commands, for which a vendor is all but down


class Broken(Exception):
    """gpufleet broke a promise."""


class World:
    def __init__(self, folder, seed, store=None, vendors=VENDORS):
        self.dice, self.counts = random.Random(seed), Counter()
        self.homes = [folder / name for name in ("first", "second", "third")[: 3 if store else 2]]
        self.store = store  # With one, the users are a team.
        self.doomed = set()  # ids of the machines that may be destroyed
        self.home_of = {}  # by the id of each machine that gpufleet rented
        self.names = Counter()  # of those machines
        self.calm = False
        self._known = set()
        self._stack = ExitStack()
        self.clouds = [self._stack.enter_context(self._fake(name, folder)) for name in vendors]
        self.providers = {cloud: cloud.type for cloud in self.clouds}  # their names in the config
        self._twin = None
        self._stack.callback((hosts := Hosts(self.homes[0])).stop)
        self.host = hosts.start_vm("192.0.2.7", gpus=8)
        for home in self.homes[1:]:
            shutil.copytree(hosts.folder, home / ".ssh")
        for cloud in self.clouds:
            cloud.boots, cloud.page_size = False, 20
            if hasattr(cloud, "run_on"):
                cloud.run_on(self.host)
                cloud.install_key = self._installer(cloud)
        self._configure()

    def close(self):
        self._stack.close()

    def billing(self):
        return {key: machine for cloud in self.clouds for key, machine in cloud.machines.copy().items()}

    def id_of(self, key, home):
        cloud = next(it for it in self.clouds if key in it.ids)
        return f"{self._name_of(cloud, home)}/node/{key}"

    def someone(self):
        return self.dice.choice(self.homes) if self.store else self.homes[0]

    def rename_a_provider(self):
        cloud = self.dice.choice(self.clouds)
        self.counts["providers renamed"] += 1
        self.providers[cloud] = f"{cloud.type}{self.counts['providers renamed']}"
        self._configure()

    def rotate_a_key(self):
        cloud = self.dice.choice(self.clouds)
        self.counts["keys rotated"] += 1
        cloud.rotate_key()

    def change_the_second_provider(self):
        """One vendor, or none, is also read through another key."""
        self._twin = self.dice.choice([*self.clouds, None, None])
        self.counts["second providers added"] += self._twin is not None
        self._configure()

    def new_faults(self):
        for cloud in self.clouds:
            cloud.heal()
            cloud.calls.clear()
            cloud.connections[:] = [it for it in cloud.connections if it.fileno() >= 0]
            if not self.calm:
                cloud.fail_at_random(
                    self.dice.random(), 0.9 if self.dice.random() < OUTAGE_SHARE else FAULT_SHARE
                )

    def audit(self, home):
        """After each command, which was run from `home`."""
        for cloud, machine in ((one, it) for one in self.clouds for it in one.created[-5:]):
            if machine.id not in self.home_of:
                self.home_of[machine.id] = home
                self.names[name := _name_of(machine)] += 1
                self.counts[f"machines rented on {cloud.type}"] += 1
                if self.names[name] > 1:
                    raise Broken(f"rented twice: {name}")
        billing = self.billing()
        if destroyed := self._known - billing.keys() - self.doomed:
            raise Broken(f"destroyed, though neither named nor past its latest lease: {destroyed}")
        self._known = set(billing)
        self.new_faults()
        with self._fleet(home) as fleet:
            snapshot = fleet.collect(60)
        rows = Counter(node.key for node in snapshot.nodes)
        if twice := [key for key, count in rows.items() if count > 1]:
            raise Broken(f"shown twice: {twice}")
        nodes = {node.key: node for node in snapshot.nodes}
        warned_of = {problem.name for problem in snapshot.problems if problem.kind == "unconfirmed"}
        for key, machine in billing.items():
            node, provider = nodes.get(key), snapshot.provider(self.id_of(key, home).partition("/")[0])
            if node and node.cost_per_hour:
                shown = "from the journal" if node.raw_status is None else "listed"
            elif node and provider.type == "aws" and self.home_of.get(key) != home:
                shown = "not from this home folder, listed without a price as EC2's price list failed"
            elif _name_of(machine) in warned_of:
                shown = "as unconfirmed"
            elif self.home_of.get(key) != home and provider.status != "ok":
                shown = "not from this home folder, on a provider reported as unreadable"
            elif key not in self.billing():
                continue
            else:
                raise Broken(f"{machine.name} ({key}) bills, and the dashboard does not show it")
            self.counts[f"sightings: {shown}"] += 1

    def check_that_all_is_settled(self):
        recorded = set()
        for home in self.homes:
            with self._fleet(home) as fleet:
                fleet.collect(60)
                accounts = {source.scope.account for source in fleet._collector.sources.values()}
                journal = fleet.store.journal
                recorded |= {entry.key for kind in (Launch, Teardown) for entry in journal.entries(kind)}
                # What went unconfirmed under a key that was then rotated can never be proven gone.
                if left := [it for it in journal.ledger.teardowns if accounts.intersection(it.accounts)]:
                    raise Broken(f"nothing bills, yet these teardowns are open: {left}")
                self.counts["teardowns left open under a retired key"] += len(journal.ledger.teardowns)
        if lost := self.home_of.keys() - recorded:
            raise Broken(f"not in the history: {lost}")

    def _fake(self, name, folder):
        more = [self._stack.enter_context(moto_server(folder))] if name == "aws" else []
        return KINDS[name](folder / name, *more)

    def _fleet(self, home):
        os.environ["HOME"] = str(home)
        return open_fleet(Options())

    def _installer(self, cloud):
        installed, install = set(), cloud.install_key
        return lambda name: name in installed or (install(name), installed.add(name))

    def _name_of(self, cloud, home):
        return f"{self.providers[cloud]}-{home.name}" if self.store else self.providers[cloud]

    def _configure(self):
        """In a team, all but the first user have keys of their own."""
        for cloud in self.clouds:
            cloud.other_keys = set()
        for home in self.homes:
            is_own = self.store and home != self.homes[0]
            providers = {
                self._name_of(cloud, home): cloud.settings_of(home.name) if is_own else cloud.settings
                for cloud in self.clouds
            }
            if self._twin:
                providers["twin"] = self._twin.settings_of("twin")
            team = {"team": {"store": self.store, "user": home.name}} if self.store else {}
            write_config(home, dict(self.dice.sample(sorted(providers.items()), len(providers))), **team)


def _name_of(machine):
    return machine.name.partition("-gf")[0].split()[0]
