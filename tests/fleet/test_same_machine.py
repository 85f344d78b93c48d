"""Rows of providers of different kinds that are one machine, and those that only look it."""

import pytest

from gpufleet.config import Config
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Inventory
from gpufleet.plugins import Chosen
from gpufleet.sdk.plugin import Plugin, Settings
from tests.support.command import write_config
from tests.support.rows import job, node
from tests.support.sources import Polled
from tests.support.spending import LAUNCH, next_run, reap, said_of, states

IDS = {"boot_id": "b1", "machine_id": "m1"}


def merged(folders, scheduled, others, jobs=(), **config):
    """`scheduled` are the nodes of a cluster `k8s`, and `others` those of `host`."""
    chosen = []
    for name, nodes in (("host", others), ("k8s", scheduled)):
        source = Polled(
            name, inventory=Inventory(nodes=nodes, jobs=[it for it in jobs if it.provider == name])
        )
        plugin = Plugin(provider="", settings=Settings, schedules=name == "k8s")
        chosen.append(Chosen(name, name, plugin, Settings(), lambda _, source=source: source))
    with Fleet(chosen, Config(**config), folders, limited=True) as fleet:
        return fleet.collect(120)


def test_the_scheduler_tells_who_holds_the_cards_and_the_host_their_load(folders):
    scheduled = node("n", provider="k8s", used=2, free=6, holder="train", **IDS)
    host = node("h", provider="host", used=2, free=6, holder="python", load=90, cost_per_hour=8, **IDS)
    jobs = [job("train", [scheduled], "k8s"), job("python", [host], "host")]
    snapshot = merged(folders, [scheduled], [host], jobs)
    (row,) = snapshot.nodes
    assert (row.id, row.aliases, row.cost_per_hour) == (scheduled.id, (host.id,), 8)
    assert [card.load for card in row.cards if card.jobs] == [90, 90]
    assert [it.name for it in snapshot.jobs] == ["train"]


@pytest.mark.parametrize(
    ("scheduled", "host"),
    [
        ([IDS], IDS | {"boot_id": "b2"}),  # clones of one image
        ([IDS], IDS | {"machine_id": "m2"}),
        ([IDS, IDS], IDS),  # nodes in containers
        ([{"address": "10.0.0.1"}], {"address": "10.0.0.1"}),
        ([{"provider_id": "other://n0"}], {"rented": True}),
    ],
)
def test_weak_evidence_joins_nothing(folders, scheduled, host):
    nodes = [node(f"n{number}", provider="k8s", **fields) for number, fields in enumerate(scheduled)]
    assert len(merged(folders, nodes, [node("n0", provider="host", **host)]).nodes) == len(nodes) + 1


def test_a_thousand_joined_machines_are_counted_and_billed_once(folders):
    scheduled = [node(f"n{n}", provider="k8s", provider_id=f"host:///zone/i-{n}") for n in range(1000)]
    rented = [
        node(f"i-{n}", provider="host", used=8, free=0, rented=True, cost_per_hour=2) for n in range(1000)
    ]
    totals = merged(folders, scheduled, rented).totals
    assert (totals.gpus, totals.gpus_free, totals.cost_per_hour) == (8000, 8000, 2000)


@pytest.mark.parametrize("entry", [["lab/a"], ["a", "b"], ["lab/a", "lab/a"]])
def test_an_entry_of_same_machine_needs_two_rows_with_their_providers(home, run, entry):
    write_config(home, {}, same_machine=[entry])
    assert "each entry of same_machine" in run("--once", expect=2).err


@pytest.mark.parametrize("providers", [{"runpod": True}, {"runpod": False, "audit": True}])
@pytest.mark.slow
def test_no_lease_is_enforced_on_what_a_read_only_provider_lists(pods, home, run, clock, providers):
    run(*LAUNCH, "--lease", "1h")
    write_config(home, {name: pods.settings | {"read_only": flag} for name, flag in providers.items()})
    clock.skip(hours=2)
    assert set(states(reap(clock))) == {"kept"}
    assert "its provider is read_only" in said_of(next_run(clock), "lease")
    for command in ("down", "stop", "ssh"):
        assert "read_only" in run(command, "train", *["--yes"] * (command != "ssh"), expect=2).err
    assert len(pods.machines) == 1
    write_config(home, {"runpod": pods.settings})
    assert states(reap(clock)) == ["gone"]
