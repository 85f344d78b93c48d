import threading
from contextlib import nullcontext
from datetime import timedelta

import pytest

from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.providers.demo.provider import Cloud
from gpufleet.tui import app as app_module
from gpufleet.tui.app import FleetApp
from tests.support.dashboard import Scripted, dashboard, fleet_of
from tests.support.rows import node
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def slow_hand_over(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Cloud, "hand_over", lambda *arguments: release.wait())
    yield release
    release.set()


async def start_a_launch(user):
    await user.press("n")
    await user.sees("best first")
    await user.press("tab", *"A10", "enter")
    await user.sees("Launch task?")
    await user.press("y")
    await user.sees("Launching task")
    await user.press("escape")


@pytest.mark.parametrize("key", ["q", "ctrl+c"])
async def test_quitting_during_a_launch_asks_first(slow_hand_over, key):
    async with dashboard(open_fleet(Options(demo=True))) as user:
        await start_a_launch(user)
        await user.press(key)
        await user.sees("The launch of task")
        await user.press("enter")
        await user.no_longer_sees("Quit now?")
        assert user.app.return_code is None
        slow_hand_over.set()
        await user.sees("Launched task")
        await user.press(key)
        assert user.app.return_code == 0


async def test_ctrl_c_at_the_question_quits(slow_hand_over):
    async with dashboard(open_fleet(Options(demo=True))) as user:
        await start_a_launch(user)
        await user.press("ctrl+c")
        await user.sees("Quit now?")
        await user.press("ctrl+c")
        assert user.app.return_code == 0


@pytest.mark.parametrize("case", ["unenforced", "a reaper runs", "the machine is gone", "it has a timer"])
def test_leaving_names_the_leases_that_nothing_enforces_any_more(folders, monkeypatch, capsys, case):
    machine = node("box", rented=True, actions=frozenset({"terminate"}), lease_timer=case == "it has a timer")

    def lease_it_and_quit(app, mouse):
        fleet.start(lambda: None)
        wait_for(lambda: fleet.store.journal.ledger.enforced_until and fleet.snapshot().nodes, "the enforcer")
        fleet.leases.set(machine, 3600, fleet.running)
        if case == "a reaper runs":
            fleet.reaper.heartbeat("cron", timedelta(minutes=10))
        elif case == "the machine is gone":
            provider.remove("box")
            wait_for(lambda: fleet.store.journal.ledger.leases[machine.id].missing_since, "its absence")

    monkeypatch.setattr(FleetApp, "run", lease_it_and_quit)
    monkeypatch.setattr(app_module, "guard_terminal", lambda *arguments: nullcontext())
    with fleet_of(provider := Scripted([machine]), folders) as fleet:
        assert app_module.run_dashboard(fleet, app_module.DisplayOptions()) == 0
    assert ("Nothing is now enforcing the lease of box." in capsys.readouterr().err) == (case == "unenforced")
