"""The contract's checks can fail: a small, sound cloud passes, and each single fault in it is caught."""

import itertools
import secrets
import subprocess
import sys
import textwrap
import threading
from datetime import datetime

import pytest
from msgspec.structs import replace

from gpufleet.providers import api
from gpufleet.providers.api import Gpu, Inventory, Job, Launched, Node, Offer, Plan, Reading, Replica, cards
from gpufleet.providers.contract import LaunchContract, ProviderContract
from gpufleet.sdk import ActionSpec, Changes, Pool
from gpufleet.sdk import testing as contract

pytestmark = pytest.mark.slow


class Acme(api.Provider):
    """Written for the first release. Its `settings` stand for the vendor's side: launch ids by machine."""

    queues = False

    def inventory(self, deadline):
        keys = list(self.settings)
        return Inventory(nodes=[*map(self.node, keys)], jobs=[*map(self.job, keys)])

    def node(self, key):
        price = {"rented": True, "cost_per_hour": 2.5, "cost_source": "billed"}
        hardware = {"gpu_model": "H100-SXM", "cards": cards(used=1)}
        ours = {"launch_id": self.settings.get(key), "actions": frozenset({"terminate"})}
        return Node(provider=self.name, key=key, name=key, **price, **hardware, **ours)

    def job(self, key):
        replica = Replica(name=key, node=api.node_id(self.name, key), gpus=1)
        running = {"status": "running", "replicas": (replica,), "actions": frozenset({"logs"})}
        return Job(provider=self.name, key=key, name=key, kind="pod", **running)

    def watch(self, deadline):
        while deadline.wait(0.01):
            yield self.inventory(deadline)

    def readings(self, nodes, deadline):
        return [Reading(node=node.id, index=0, load=50) for node in nodes]

    def offers(self, deadline, gpus=None):
        return [Offer(provider=self.name, key="small", gpu_model="H100-SXM", gpus=1, price_per_hour=2.5)]

    def plan(self, task, offer, launch_id):
        return Plan(task=task, offer=offer, launch_id=launch_id, request={"env": dict(task.secrets)})

    def submit(self, plan, deadline):
        self.settings["new"] = plan.launch_id
        return Launched(kind="node", key="new", name=plan.task.name)

    def logs(self, job, replica, options, deadline):
        yield b"" if options.tail == 0 else b"started\n"
        if options.follow:
            deadline.wait(600)

    def teardown_notes(self, target):
        return ["Its disk is erased."]

    def terminate(self, target, deadline):
        self.settings.pop(target.key, None)
        return []


REBOOT = ActionSpec(name="reboot", help="reboot it", run=print, rows="node", notes=lambda *_: ["Jobs end."])
POOLS = [
    Pool(name="cheap", payment="spot"),
    Pool(name="main", payment="rented", max_nodes=2),
    Pool(name="own"),
]


class Modern(Acme):
    """It has pools, rents two machines at once, yields `Changes`, and has an action of its own."""

    refresh_seconds = 0.01
    pools = POOLS

    def inventory(self, deadline):
        return replace(super().inventory(deadline), pools=self.pools)

    def node(self, key):
        return replace(super().node(key), pools=("main",), actions=frozenset({"terminate", "reboot"}))

    def watch(self, deadline):
        yield (old := self.inventory(deadline))
        while deadline.wait(0.01):
            new = self.inventory(deadline)
            before, now = ({row.id: row for row in (*one.nodes, *one.jobs)} for one in (old, new))
            yield self.changes([now[id] for id in now.keys() - before], list(before.keys() - now))
            old = new

    def changes(self, updated, removed):
        return Changes(updated=updated, removed=removed)

    def offers(self, deadline, gpus=None):
        [offer] = super().offers(deadline)
        return [replace(offer, pool="cheap", tier="spot", price_per_hour=1), replace(offer, pool="main")]

    def submit(self, plan, deadline):
        self.settings.update({"new": plan.launch_id, "new-1": plan.launch_id})
        return Launched(
            kind="node", key="new", name="a", siblings=(Launched(kind="node", key="new-1", name="b"),)
        )


def with_node(base=Acme, **changes):
    return {"node": lambda self, key: replace(base.node(self, key), **changes)}


def with_job(**changes):
    return {"job": lambda self, key: replace(Acme.job(self, key), **changes)}


def with_plan(deed):
    def plan(self, task, offer, launch_id):
        return replace(Acme.plan(self, task, offer, launch_id), request=deed(self, task))

    return {"plan": plan}


def endless_watch(self, deadline):
    yield self.inventory(deadline)
    threading.Event().wait(60)


def empty_when_late(self, deadline):
    return Inventory() if deadline.ended else Acme.inventory(self, deadline)


def ending_everything(self, target, deadline):
    self.settings.clear()
    return []


@pytest.fixture(autouse=True)
def short_watch(monkeypatch):
    monkeypatch.setattr("gpufleet.sdk.testing.provider_contract._CHANGES_SECONDS", 0.05)


def run_contract(folders, machines, base=Acme, suite_settings=(), **faults):
    suite = LaunchContract()
    vars(suite).update({"poll_seconds": 0.01, "plugin_actions": [REBOOT] if base is Modern else []})
    vars(suite).update(suite_settings)
    if endless_watch in faults.values():
        suite.grace_seconds = 1
    provider = type("Faulty", (base,), faults)("acme", machines, folders)
    for name in (*vars(ProviderContract), *vars(LaunchContract)):
        if name.startswith("test_") and "hung" not in name:
            getattr(suite, name)(provider, provider.inventory(api.Deadline()))


@pytest.mark.parametrize("base", [Acme, Modern])
def test_a_sound_provider_passes_and_keeps_only_what_it_had(folders, base):
    run_contract(folders, machines := {"old": None}, base)
    assert machines == {"old": None}


def test_a_watch_of_whole_inventories_need_not_show_the_launch(folders):
    def watch(self, deadline):
        yield self.inventory(deadline)
        deadline.wait(600)

    run_contract(
        folders, machines := {"old": None}, Acme, {"grace_seconds": 1}, watch=watch, refresh_seconds=0
    )
    assert machines == {"old": None}


@pytest.mark.parametrize(
    ("base", "asked", "pool", "tier"),
    [
        (Acme, None, None, "on-demand"),
        (Modern, None, "main", "on-demand"),
        (Modern, "cheap", "cheap", "spot"),
        (Modern, "own", "own", "owned"),
    ],
)
def test_the_task_is_planned_on_the_pool_that_is_named_or_else_not_on_spot(folders, base, asked, pool, tier):
    suite, provider = LaunchContract(), base("acme", {"old": None}, folders)
    suite.pool_name = asked
    offer = suite.offer(provider, provider.inventory(api.Deadline()))
    assert (offer.pool, offer.tier) == (pool, tier)


NUMBERS = itertools.count()
FAULTS = {
    "Node.status cannot be 'RUNNING'": with_node(status="RUNNING"),
    "Node.cost_per_hour cannot be '2.5'": with_node(cost_per_hour="2.5"),
    "Gpu.load cannot be -1": with_node(cards=(Gpu(index=0, state="used", load=-1),)),
    "has no time zone": with_node(created_at=datetime.fromisoformat("2026-01-01")),
    "must have provider='acme'": with_job(provider="other"),
    "same card index": with_node(cards=cards(used=1) * 2),
    "no listed job's id": with_node(cards=(Gpu(index=0, state="used", jobs=("old",)),)),
    "no listed node's id": with_job(replicas=(Replica(name="a", node="old"),)),
    "jobs hold 1 cards": with_node(cards=cards(free=1)),
    "must be unavailable": with_node(status="down"),
    "has finished, but holds cards": with_job(status="failed"),
    "through canonical_name": with_node(gpu_model="NVIDIA H100 80GB HBM3"),
    r"rented for \$0": with_node(cost_per_hour=0),
    "needs all of OpensShell": with_job(actions=frozenset({"shell"})),
    "only for rented machines": with_node(rented=False),
    "ids must be stable": {"job": lambda self, key: replace(Acme.job(self, key), key=str(next(NUMBERS)))},
    "account must be stable": {"account": lambda self: secrets.token_hex(4)},
    "account holds a secret": {"account": lambda self: api.Secret("acme-key-of-the-test").reveal()},
    "cut short must raise": {"inventory": empty_when_late},
    "cancelled watch did not end": {"watch": endless_watch},
    "was not asked for": {"readings": lambda self, nodes, _: [Reading(node=nodes[0].key, index=0)]},
    "same offer": {"offers": lambda self, deadline, gpus=None: Acme.offers(self, deadline) * 2},
    "shows a secret": with_plan(lambda _, task: [secret.reveal() for secret in task.secrets.values()]),
    "started a process": with_plan(lambda *_: subprocess.call(["true"])),
    "wrote a file": with_plan(
        lambda self, _: (self.folders.state / secrets.token_hex(4)).mkdir(parents=True)
    ),
    "list of sentences": {"teardown_notes": lambda self, target: "Its disk is erased."},
    "launch id must come back": with_node(launch_id=None),
    "log never gave 'started'": {"logs": lambda *_: iter([b"something else"])},
    "calls a running target gone": {"remains": lambda *_: None},
    "teardown also ended": {"terminate": ending_everything},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_caught_and_leaves_nothing_rented(folders, message):
    with pytest.raises(AssertionError, match=message):
        run_contract(folders, machines := {"old": None}, **FAULTS[message])
    assert "new" not in machines


def with_suite(**settings):
    return {"suite_settings": settings}


def sibling_without_launch_id(self, key):
    return replace(Modern.node(self, key), launch_id=None if key == "new-1" else self.settings.get(key))


def losing(field):
    return {
        "changes": lambda self, *rows: (
            Changes() if getattr(Modern.changes(self, *rows), field) else Modern.changes(self, *rows)
        ),
        **with_suite(call_seconds=2, grace_seconds=1),
    }


MODERN_FAULTS = {
    "same pool name": {"pools": POOLS * 2},
    "allows no node": {"pools": [*POOLS, Pool(name="none", max_nodes=0)]},
    "needs `offers`": {"offers": None},
    "not all listed pools": with_node(Modern, pools=("gone",)),
    "no rented or spot pool": {"offers": lambda self, *_: [replace(Acme.offers(self, None)[0], pool="own")]},
    "no pool named 'gone'": with_suite(pool_name="gone"),
    "not in the suite's `plugin_actions`": with_suite(plugin_actions=[]),
    "not for a job": with_job(actions=frozenset({"reboot"})),
    "same action name": with_suite(plugin_actions=[REBOOT, REBOOT._replace(name="stop")]),
    "list of sentences": with_suite(plugin_actions=[REBOOT._replace(notes=lambda *_: "Jobs end.")]),
    "whole Inventory before any Changes": {"watch": lambda *_: iter([Changes()])},
    "holds ids, not 'old'": {"changes": lambda *_: Changes(removed=["old"])},
    "both updated and removed": {
        "changes": lambda self, *_: Changes(updated=[self.job("old")], removed=[self.job("old").id])
    },
    "no listed node's id": {"changes": lambda self, *_: Changes(removed=[self.node("old").id])},
    "watch never added": losing("updated"),
    "watch never removed": losing("removed"),
    "must come back on acme/node/new-1": {"node": sibling_without_launch_id},
    "`siblings` are wrong": {"submit": lambda *call: replace(Modern.submit(*call), siblings=())},
}


@pytest.mark.parametrize("message", MODERN_FAULTS)
def test_a_fault_in_pools_actions_changes_or_siblings_is_caught_and_leaves_nothing_rented(folders, message):
    with pytest.raises(AssertionError, match=message):
        run_contract(folders, machines := {"old": None}, Modern, **MODERN_FAULTS[message])
    assert machines == {"old": None}


def test_a_sibling_that_outlives_its_teardown_is_caught(folders):
    def terminate(self, target, deadline):
        return [] if target.key == "new-1" else Modern.terminate(self, target, deadline)

    with pytest.raises(AssertionError, match=r"gave up waiting for .*new-1.* to go"):
        run_contract(folders, {"old": None}, Modern, {"launch_seconds": 0.2}, terminate=terminate)


def test_a_teardown_that_cannot_be_repeated_is_caught(folders):
    with pytest.raises(KeyError, match="new"):
        run_contract(folders, {"old": None}, terminate=lambda self, node, _: [self.settings.pop(node.key)])


@pytest.mark.parametrize("ending", ["time", "cancellation"])
def test_a_provider_that_outwaits_its_deadline_is_caught(folders, ending):
    suite, released = LaunchContract(), threading.Event()
    suite.grace_seconds = 0.1
    deaf = type("Deaf", (Acme,), {"inventory": lambda *_: released.wait()})("acme", {}, folders)
    with pytest.raises(AssertionError, match="did not end"):
        suite.test_a_hung_source_is_given_up_on(deaf, ending)
    released.set()


def test_the_example_in_the_docstring_runs_on_a_read_only_provider(tmp_path):
    example = [line for line in contract.__doc__.splitlines() if line.startswith("    ")]
    (tmp_path / "test_acme.py").write_text(textwrap.dedent("\n".join(example)))
    (tmp_path / "acme_gpus.py").write_text(
        "from gpufleet.providers.api import Inventory, Node, Provider, cards\n"
        "class Acme(Provider):\n"
        "    def inventory(self, deadline):\n"
        "        return Inventory(nodes=[Node(provider=self.name, key='a', name='a', cards=cards(free=2))])\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "5 passed" in done.stdout) == (0, True), done.stdout
