"""A plugin's slip must not hide a machine that bills, keep it from its teardown, or stall other providers."""

import math
import threading
from datetime import datetime
from ipaddress import ip_address

import pytest
from msgspec.structs import replace

from gpufleet.sdk import Gpu, Inventory, Volume
from tests.support.rows import offer
from tests.support.shop import Shop
from tests.support.spending import LAUNCH, next_run


@pytest.fixture
def hang(monkeypatch):
    """Makes a method of the shop's hang, and returns the list of its calls."""
    released, calls = threading.Event(), []

    def install(method):
        monkeypatch.setattr(Shop, "timeout_seconds", 2)
        monkeypatch.setattr(Shop, method, lambda *call: (calls.append(call), released.wait()))
        return calls

    yield install
    released.set()


@pytest.mark.parametrize(
    ("field", "given", "listed"),
    [
        ("labels", {"size": 8}, {"size": "8"}),
        ("labels", None, {}),
        ("raw_status", 3, "3"),
        ("address", ip_address("10.0.0.1"), "10.0.0.1"),
        ("reason", OSError("no\x1b[2J answer"), "no answer"),
        ("cost_per_hour", math.nan, None),
        ("cost_per_hour", math.inf, None),
        ("cost_per_hour", -1, None),
        ("cards", (Gpu(index=0, state="used", load=math.nan),), (Gpu(index=0, state="used"),)),
    ],
)
def test_a_machine_with_a_loose_value_is_listed_and_can_be_torn_down(shop, run, field, given, listed):
    shop.add("box")
    shop.machines["box"] = replace(shop.machines["box"], **{field: given})
    shown = next_run()
    assert (getattr(shown.nodes[0], field), shown.providers[0].status) == (listed, "ok")
    run("down", "box", "--yes")
    assert shop.machines == {}


def test_a_volumes_time_without_a_zone_is_unknown(shop, monkeypatch):
    naive = datetime.fromisoformat("2026-01-01")
    volume = Volume(provider="shop", key="v", name="v", attached=False, created_at=naive)
    monkeypatch.setattr(Shop, "inventory", lambda self, deadline: Inventory(volumes=[volume]))
    assert [one.created_at for one in next_run().volumes] == [None]


@pytest.mark.parametrize("price", [-1, math.nan, math.inf])
def test_an_impossible_price_is_unknown_and_so_under_no_limit(shop, run, monkeypatch, price):
    monkeypatch.setattr(Shop, "offers", lambda *_: [offer("H100-SXM", price, 8, provider="shop")])
    assert "its price is unknown" in run(*LAUNCH, "--max-price", "5", expect=1).err
    assert shop.calls == []


@pytest.mark.slow
def test_notes_that_hang_are_asked_for_once_and_do_not_stop_a_teardown(shop, run, hang):
    shop.add("a")
    shop.add("b")
    calls = hang("teardown_notes")
    assert run("down", "a", "b", "--yes").err.count("plugin hangs") == 2
    assert (shop.machines, len(calls)) == ({}, 1)


@pytest.mark.slow
def test_a_plan_that_hangs_rules_out_its_provider(shop, run, hang):
    hang("plan")
    assert "shop: Its plugin hangs" in run(*LAUNCH, expect=1).err
    assert shop.calls == []
