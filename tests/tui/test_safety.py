"""A destructive key acts on what the user sees selected, and outside text stays text."""

import pytest

from gpufleet.model import Details, Event, Fact, Replica
from gpufleet.secret import Secret
from gpufleet.tui.app import FleetApp
from gpufleet.tui.dashboard import Dashboard
from gpufleet.tui.preferences import DisplayOptions
from tests.support.dashboard import Scripted, User, dashboard, fleet_of
from tests.support.rows import job, node, offer

ACTIONS = frozenset({"terminate", "shell", "logs"})


@pytest.fixture
def provider():
    replicas = (Replica(name="worker-0"),)
    return Scripted(jobs=[job(f"job-{letter}", actions=ACTIONS, replicas=replicas) for letter in "abc"])


async def tear_down(user):
    await user.press("x")
    await user.until(lambda: not isinstance(user.app.screen, Dashboard))
    await user.pilot.pause()
    await user.press("y")


async def test_the_target_stays_when_a_row_above_it_vanishes(provider, folders):
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        await user.press("j")
        provider.remove("job-a")
        await user.no_longer_sees("job-a")
        await tear_down(user)
        await user.until(lambda: provider.terminated)
        assert provider.terminated == ["job-b"]


async def test_nothing_is_selected_once_the_selected_row_vanishes(provider, folders):
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        await user.press("j")
        provider.remove("job-b")
        await user.sees("the selected row is gone")
        await user.press("x")
        assert isinstance(user.app.screen, Dashboard)
        await user.press("j")
        assert "job-c" in user.selected


async def test_marks_end_with_their_teardown(provider, folders):
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        await user.press("space", "j", "space")
        assert "x tear down 2 marked" in user.footer
        await tear_down(user)
        await user.sees("Jobs 1")
        assert sorted(provider.terminated) == ["job-a", "job-b"]
        await user.press("j")
        await tear_down(user)
        await user.until(lambda: not provider.jobs)
        assert provider.terminated[2:] == ["job-c"]


async def test_a_marked_row_that_is_filtered_out_is_no_target(provider, folders):
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        await user.press("space", *"/job-c", "enter")
        await tear_down(user)
        await user.until(lambda: provider.terminated)
        assert provider.terminated == ["job-c"]


async def test_neither_a_replica_nor_an_owned_node_offers_a_teardown(provider, folders):
    provider.nodes = [node("own", actions=ACTIONS)]
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        assert "tear down" in user.footer
        await user.press("enter")
        assert "worker-0" in user.selected
        assert "tear down" not in user.footer
        await user.press("2")
        assert "tear down" not in user.footer


async def test_read_only_binds_no_dangerous_key(provider, folders):
    async with dashboard(fleet_of(provider, folders, read_only=True), view="jobs") as user:
        assert "READ-ONLY" in user.lines[0]
        assert "l logs" in user.footer
        await user.press("x", "ctrl+d", "n", "N", "s", "S", "e", "space", "y")
        assert isinstance(user.app.screen, Dashboard)
        await user.press("?")
        assert "Tear down" not in user.text
        assert not provider.terminated


MARKUP = "[/ckpt][red]"
HOSTILE = f"\x1b[31m{MARKUP}\x1b]0;title\x07\u202e\r\nkey-9f8e7d6c5b"


@pytest.mark.slow
async def test_outside_text_is_shown_exactly_without_controls_or_secrets(folders):
    secret = Secret("key-9f8e7d6c5b")
    shared = {"raw_status": HOSTILE, "reason": HOSTILE, "owner": HOSTILE, "labels": {HOSTILE: HOSTILE}}
    host = node(HOSTILE, used=1, holder=HOSTILE, gpu_model=HOSTILE, region=HOSTILE, fault=HOSTILE, **shared)
    replicas = (Replica(name=HOSTILE, hostname=HOSTILE, node=host.id, gpus=1, containers=(HOSTILE,)),)
    work = job(HOSTILE, replicas=replicas, kind=HOSTILE, namespace=HOSTILE, image=HOSTILE, **shared)
    sale = offer(HOSTILE, 1.0, provider="prod", region=HOSTILE, tier=HOSTILE, stock=HOSTILE)
    provider = Scripted([host], [work], [sale], partial=HOSTILE)
    event = Event(at=None, reason=HOSTILE, message=HOSTILE, subject=HOSTILE)
    provider.details = Details(events=[event], facts=[Fact(label=HOSTILE, value=HOSTILE)])
    async with dashboard(fleet_of(provider, folders), size=(200, 60)) as user:
        await user.until(lambda: user.app.navigator.context.snapshot.offers)
        for keys in ("1", "2", "d", "3", "4", "d", "4 enter", "5", "d", "6", "7", "b", "b b", "p", "2 c"):
            await user.press(*keys.split())
            assert any(MARKUP in line for line in user.lines[3:]), keys
            assert all(line.isprintable() for line in user.lines)
            assert secret.reveal() not in user.text
        await user.sees("Copied")


async def test_no_emoji_selector_reaches_a_table_a_notice_or_a_dialog(folders):
    provider = Scripted(jobs=[job("\u26a0\ufe0f-hot", actions=ACTIONS)])
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        for key, shown in (("c", "Copied"), ("x", "Tear down \u26a0-hot?")):
            await user.press(key)
            await user.sees(shown)
            assert "\ufe0f" not in user.text


async def test_a_fault_in_the_feed_ends_the_app_rather_than_freezing_its_rows(provider, folders):
    with fleet_of(provider, folders) as fleet:
        fleet.snapshot = lambda: 1 / 0
        app = FleetApp(fleet, DisplayOptions())
        with pytest.raises(ZeroDivisionError):
            async with app.run_test() as pilot:
                await User(pilot).until(lambda: app.return_code)


async def test_mark_all_marks_the_filtered_rows_that_can_be_acted_on(provider, folders):
    provider.jobs += [job("job-fixed"), job("other", actions=ACTIONS)]
    async with dashboard(fleet_of(provider, folders), view="jobs", filter_text="job-") as user:
        await user.press("*")
        await user.sees("tear down 3 marked")
        await user.press("*")
        await user.no_longer_sees("marked")
