"""The timeline, usage, and what the dashboard shows of a team."""

import pytest

from gpufleet.cli.watch import watcher_of
from gpufleet.fleet.opening import Options, open_fleet
from tests.support.dashboard import Scripted, dashboard, fleet_of
from tests.support.rows import job, node


@pytest.mark.slow
async def test_usage_has_a_chart_and_changes_its_group_and_period():
    fleet = open_fleet(Options(demo=True))

    def report():
        return fleet.with_past(fleet.snapshot()).usage

    async with dashboard(fleet, (132, 38)) as user:
        await user.press("0")
        await user.until(lambda: "Usage by owner" in user.text and "█" in user.text)
        await user.press("b")
        await user.until(lambda: "Usage by namespace" in user.text and "vision" in user.text)
        await user.press("b", "b", "b", "t")
        await user.until(lambda: (it := report()) and (it.until - it.since).days >= 89)
        await user.sees(f"{report().first_step:%b %d}")
        assert "Usage by owner" in user.text


async def test_a_job_that_is_gone_opens_from_the_timeline(folders):
    host = node("a", used=8, free=0, holder="train")
    provider = Scripted([host], [job("train", [host], image="trainer:7")])
    with fleet_of(provider, folders) as earlier:
        earlier.recorder.record(earlier.collect(120))
        provider.remove("train")
        earlier.recorder.record(earlier.collect(120))
    async with dashboard(fleet_of(provider, folders)) as user:
        await user.press("9")
        await user.until(lambda: "job-gone" in user.selected)
        await user.press("enter")
        await user.sees("trainer:7")


async def test_a_snooze_takes_a_length_and_a_note(folders):
    fleet = fleet_of(Scripted([node("a", status="down")]), folders)
    async with dashboard(fleet, view="problems") as user:
        await user.press("Z", *"3d", "space", *"rma", "enter")
        await user.until(lambda: [it.snooze_note for it in fleet.snapshot().problems] == ["rma"])
        snapshot = fleet.snapshot()
        assert (snapshot.problems[0].snoozed_until - snapshot.taken_at).days == 2


@pytest.mark.slow
async def test_the_header_says_whether_a_watcher_is_alive(folders, folder_store):
    async with dashboard(fleet_of(Scripted([node("a")]), folders, store=folder_store.folder)) as user:
        await user.sees("no watcher")
        with fleet_of(Scripted([node("a")]), folders, store=folder_store.folder) as theirs:
            watcher_of(theirs).step(theirs.collect(120))
            await user.until(lambda: "watcher" in user.text and "no watcher" not in user.text)


async def test_a_filter_on_events_leaves_the_headers_totals_whole(folders):
    async with dashboard(fleet_of(Scripted([node("a", used=8, free=0)]), folders)) as user:
        await user.sees("8 GPUs")
        await user.press("9", "/", *"kind:down", "enter")
        await user.sees("/kind:down")
        assert "8 GPUs" in user.lines[0]
