"""Looking around: tabs, filter, sort, drilling down, the mouse and the header."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.config import Idle
from gpufleet.errors import ProviderError
from gpufleet.fleet.notices import Notice
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.model import Credit, Details, Event
from tests.support.dashboard import Scripted, dashboard, fleet_of
from tests.support.rows import job, node, offer


@pytest.fixture
def provider():
    host = node("alpha", used=2, free=2, holder="llama", load=90, cost_per_hour=8.0, address="10.0.0.1")
    nodes = [
        host,
        node("bravo", gpu_model="L4", cost_per_hour=9.0),
        node("charlie"),
        node("cpu-only", free=0),
    ]
    return Scripted(nodes, [job("llama", [host], owner="speech")], [offer("B200", 5.0, provider="prod")])


@pytest.fixture
def fleet(provider, folders):
    return fleet_of(provider, folders)


async def test_each_tab_opens_by_its_number(fleet):
    async with dashboard(fleet, size=(80, 24)) as user:
        assert "20 GPUs  2 used  18 free" in user.text
        assert "$17.00/h +8 unpriced" in user.text
        shown = ["Capacity", "Nodes 3", "GPUs 20", "Jobs 1", "B200", "No problems.", "By owner"]
        for key, text in zip("1234567", shown, strict=True):
            await user.press(key)
            await user.sees(text)
        await user.press("b")
        assert "By namespace" in user.text


async def test_a_filter_narrows_rows_and_totals_as_it_is_typed_and_lasts_across_tabs(fleet):
    async with dashboard(fleet, view="nodes") as user:
        await user.type("/l4")
        assert "alpha" not in user.text
        assert "8 GPUs" in user.lines[0]
        await user.press("enter", "3")
        assert "GPUs 8 /l4" in user.text
        await user.press("escape")
        assert "GPUs 20" in user.text


async def test_keys_typed_into_the_filter_are_never_commands(fleet):
    async with dashboard(fleet, view="nodes") as user:
        await user.type("/q4x")
        await user.press("left", "backspace")
        assert "Nothing here matches the filter /qx" in user.text


async def test_a_bad_filter_says_why_and_is_not_accepted(fleet):
    async with dashboard(fleet, view="nodes") as user:
        await user.type("/colour:red")
        await user.press("enter")
        assert "Unknown filter key 'colour'" in user.text
        await user.press("escape")
        assert "Nodes 3" in user.text


async def test_rows_without_gpus_appear_with_a(fleet):
    async with dashboard(fleet, view="nodes") as user:
        assert "cpu-only" not in user.text
        await user.press("a")
        assert "cpu-only" in user.text


async def test_enter_goes_from_node_to_card_to_job_to_replica_and_escape_comes_back(fleet):
    async with dashboard(fleet, view="nodes") as user:
        await user.press("enter", "j", "enter", "enter")
        assert "Nodes › alpha › GPU 1 › llama" in user.text
        assert "llama-0" in user.selected
        await user.press("escape", "escape")
        assert re.search(r"alpha +1 ", user.selected)


async def test_a_group_opens_on_its_jobs(fleet):
    async with dashboard(fleet, group_by="owner") as user:
        await user.click("speech", times=2)
        assert "llama" in user.selected


async def test_details_show_the_providers_events_and_say_when_the_row_is_gone(fleet, provider):
    provider.details = Details(events=[Event(at=None, reason="Pulled", message="The image is here")])
    async with dashboard(fleet, view="jobs") as user:
        await user.press("d")
        await user.sees("The image is here")
        provider.remove("llama")
        await user.sees("No longer listed")


async def test_details_that_cannot_be_fetched_say_why(fleet, provider):
    provider.details = ProviderError("Events are forbidden")
    async with dashboard(fleet, view="jobs") as user:
        await user.press("d")
        await user.sees("Events are forbidden")
        assert "speech" in user.text


async def test_the_mouse_opens_tabs_sorts_and_selects(fleet):
    async with dashboard(fleet) as user:
        await user.click("2 Nodes")
        await user.click("$/H")
        assert user.order_of("alpha", "bravo", "charlie") == ["bravo", "alpha", "charlie"]
        await user.click("charlie")
        assert "charlie" in user.selected
        await user.click("? help")
        assert "Snooze or wake" in user.text


async def test_the_last_view_and_sort_are_remembered(provider, folders):
    async with dashboard(fleet_of(provider, folders)) as user:
        await user.press("2", ">", "I")
    async with dashboard(fleet_of(provider, folders)) as user:
        assert "NAME↓" in user.text
        assert user.order_of("alpha", "bravo", "charlie") == ["charlie", "bravo", "alpha"]


async def test_damaged_preferences_are_set_aside(fleet, folders):
    folders.state.mkdir(exist_ok=True)
    (folders.state / "dashboard.json").write_bytes(b'{"view": "\xff')
    async with dashboard(fleet) as user:
        assert "Capacity" in user.text
    assert len(list(folders.state.glob("dashboard.json.damaged-*"))) == 1


async def test_the_palette_runs_a_command_by_name_and_offers_only_what_applies(fleet):
    async with dashboard(fleet, view="nodes") as user:
        await user.type(":tear")
        assert "No such command here." in user.text
        await user.press("ctrl+u", *"jo", "enter")
        assert "Jobs 1" in user.text


async def test_what_is_copied_is_also_shown(fleet):
    async with dashboard(fleet, view="nodes") as user:
        await user.press("c")
        assert user.app.clipboard == "alpha"
        await user.press("C")
        assert user.app.clipboard == "10.0.0.1"
        await user.sees("10.0.0.1")


@pytest.mark.slow
async def test_a_failing_provider_keeps_its_rows_beside_the_fix_and_recovers(fleet, provider):
    async with dashboard(fleet, view="nodes") as user:
        provider.failure = ProviderError("The token has expired", "Log in again.")
        await user.sees("prod: The token has expired. Log in again.")
        assert "stale" in user.selected
        provider.failure = None
        await user.no_longer_sees("stale")


async def test_a_provider_that_never_answered_is_not_an_empty_fleet(fleet, provider):
    provider.failure = ProviderError("No route " + "word " * 90, "Check the VPN.")
    async with dashboard(fleet, view="nodes", size=(80, 24)) as user:
        assert "? GPUs" in user.text
        assert "prod could not be fully read" in user.text
        await user.press("p")
        assert "VPN." in user.text


async def test_low_credit_shows_how_long_it_lasts(folders):
    provider = Scripted([node("n")], credit=Credit(balance=50, spend_per_hour=10))
    async with dashboard(fleet_of(provider, folders)) as user:
        assert "$50.00 (5h left)" in user.text


async def test_the_fleets_notices_are_shown(fleet):
    async with dashboard(fleet) as user:
        fleet.on_notice(Notice("The lease of [/x] ends in 5m"))
        await user.sees("The lease of [/x] ends in 5m")


async def test_a_watched_offer_rings_once_when_it_returns(folders):
    provider = Scripted(offers=[offer("B200", 5.0, provider="prod", available=False)])
    async with dashboard(fleet_of(provider, folders), view="prices") as user:
        rings = []
        user.app.bell = lambda: rings.append(True)
        await user.sees("w watch")
        await user.press("w")
        assert "watching" in user.selected
        provider.on_sale = [offer("B200", 5.0, provider="prod", region="us-east")]
        await user.press("r")
        await user.sees("1 × B200 is back on prod us-east at $5.00/h.")
        provider.nodes = [node("later")]
        await user.sees("8 GPUs")
        assert rings == [True]


async def test_a_snoozed_problem_leaves_the_count_and_can_be_woken(folders):
    dead = node("dead", status="down", status_since=datetime.now(UTC) - timedelta(hours=1))
    async with dashboard(fleet_of(Scripted([dead]), folders), view="problems") as user:
        assert "Problems (1)" in user.text
        await user.press("z")
        await user.no_longer_sees("Problems (1)")
        assert "snoozed" in user.selected
        await user.press("z")
        await user.sees("Problems (1)")


async def test_the_first_row_of_a_table_that_was_empty_is_selected(fleet, provider):
    async with dashboard(fleet, view="jobs") as user:
        provider.remove("llama")
        await user.sees("Jobs 0")
        provider.jobs = [job("next")]
        await user.until(lambda: "next" in user.selected)


async def test_one_key_leads_from_a_waiting_job_to_the_launch_form():
    async with dashboard(open_fleet(Options(demo=True)), view="jobs", filter_text="name:sft-70b") as user:
        await user.sees("n launch on ")
        await user.press("n")
        await user.sees("H100:8")


async def test_enter_on_an_offer_opens_the_launch_form_on_it():
    async with dashboard(open_fleet(Options(demo=True)), view="prices", filter_text="gpu:l4") as user:
        await user.sees("enter launch here")
        await user.press("enter")
        await user.sees("L4:1")


@pytest.mark.parametrize(("idle_below", "word"), [(5, "light"), (30, "idle")])
async def test_the_map_calls_idle_what_the_config_does(folders, idle_below, word):
    provider = Scripted([node("a", used=8, free=0, load=20)])
    async with dashboard(fleet_of(provider, folders, idle=Idle(load_percent=idle_below))) as user:
        assert f" {word} " in next(line for line in user.lines if "─ Fleet" in line)


@pytest.mark.parametrize(("nodes_hidden", "above_jobs"), [(True, False), (False, True)])
async def test_only_a_lasting_lack_of_rights_is_left_off_the_jobs(folders, nodes_hidden, above_jobs):
    provider = Scripted(jobs=[job("mine")], partial="Ask for more rights", nodes_hidden=nodes_hidden)
    async with dashboard(fleet_of(provider, folders)) as user:
        await user.sees("Ask for more rights")
        await user.press("4")
        await user.sees("mine")
        assert "prod partial" in user.text
        assert ("Ask for more rights" in user.text) == above_jobs
