"""Sizes, character sets, colours, and what is repainted."""

import pytest
from rich.cells import cell_len

from gpufleet.errors import UsageError
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.tui.canvas import Canvas
from gpufleet.tui.theme import choose_theme
from gpufleet.tui.welcome import WelcomeApp
from gpufleet.views.cells import text_of
from tests.support.dashboard import Scripted, User, dashboard, fleet_of
from tests.support.rows import job, node

pytestmark = pytest.mark.slow

EVERY_PAGE = (
    "2",
    "d",
    "3",
    "4",
    "d",
    "4",
    "G",
    "enter",
    "5",
    "d",
    "6",
    "7",
    "p",
    "?",
    "1",
    ":",
    "escape",
    "/",
)


def demo():
    return open_fleet(Options(demo=True))


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (50, 14)])
async def test_every_page_fills_the_screen_with_closed_frames(size):
    async with dashboard(demo(), size=size) as user:
        for key in EVERY_PAGE:
            await user.press(key)
            drawn = [text_of(line.spans) for line in user.app.screen.query_one(Canvas).lines]
            assert len(drawn) == size[1]
            assert {cell_len(line) for line in drawn if line.startswith(tuple("╭│├╰"))} == {size[0]}, key
            assert drawn[-2].startswith("╰")


async def test_it_survives_any_resize():
    async with dashboard(demo()) as user:
        for size in [(1, 1), (20, 5), (79, 12), (300, 8), (30, 90), (80, 24)]:
            await user.pilot.resize_terminal(*size)
            await user.press("2", "d", "1")
        assert all(title in user.text for title in ("SIMULATED", "Capacity", "Spend", "Fleet", "q quit"))


async def test_ascii_leaves_nothing_else_on_any_page():
    async with dashboard(demo(), ascii=True) as user:
        for key in ("c", *EVERY_PAGE):
            await user.press(key)
            assert user.text.isascii()


async def test_without_colour_the_selection_still_shows(folders, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with dashboard(
        fleet_of(Scripted([node("a"), node("b")]), folders, theme="dark"), view="nodes"
    ) as user:
        styles = [segment.style for strip in user.strips for segment in strip]
        assert all(style.color.is_default and style.bgcolor.is_default for style in styles)
        assert any(segment.style.reverse for segment in user.strips[user.lines.index(user.selected)])


async def test_changing_the_theme_repaints_everything(folders):
    async with dashboard(fleet_of(Scripted([node("a")]), folders, theme="dark")) as user:
        dark = {segment.style.bgcolor for strip in user.strips for segment in strip}
        await user.press("T")
        await user.until(lambda: dark.isdisjoint(it.style.bgcolor for strip in user.strips for it in strip))


@pytest.mark.parametrize(
    ("configured", "colours", "background", "expected"),
    [
        (None, "truecolor", "", "dark"),
        (None, "256", "0;15", "light"),
        (None, "standard", "", "ansi"),
        (" Light", "standard", "", "light"),
    ],
)
def test_the_theme_suits_the_terminal_unless_one_is_set(
    configured, colours, background, expected, monkeypatch
):
    monkeypatch.setenv("COLORFGBG", background)
    assert choose_theme(configured, no_color=False, color_system=colours) == expected


def test_an_unknown_theme_names_the_known_ones():
    with pytest.raises(UsageError, match="dark, light, ansi"):
        choose_theme("neon", no_color=False, color_system="256")


async def test_wide_characters_keep_the_columns_aligned(folders):
    nodes = [node("学习机"), node("plain"), node("🚀" * 70)]
    async with dashboard(fleet_of(Scripted(nodes), folders), view="nodes", size=(80, 24)) as user:
        assert len({cell_len(line.partition("ready")[0]) for line in user.lines if "ready" in line}) == 1


async def test_only_lines_that_changed_are_repainted(folders):
    provider = Scripted([node(f"n{n:03}") for n in range(500)])
    async with dashboard(fleet_of(provider, folders), view="nodes") as user:
        updates = []
        user.app._display = lambda screen, update: update and updates.append(update)

        def repainted():
            return {y for update in updates for y, _, _ in update.spans}

        for _ in range(3):
            shown = user.app.navigator.context
            await user.until(lambda shown=shown: user.app.navigator.context is not shown)
        assert not updates
        provider.nodes[3] = node("n003", status="unknown", raw_status="odd")
        await user.until(lambda: updates)
        assert repainted() == {next(y for y, line in enumerate(user.lines) if "n003" in line)}


async def test_the_cursor_keeps_up_while_rows_come_and_go(folders):
    provider = Scripted(jobs=[job(f"j{n:03}", reason="line\n" * 100) for n in range(500)])
    async with dashboard(fleet_of(provider, folders), view="jobs") as user:
        for step in range(4):
            await user.press(*["down"] * 10)
            provider.jobs = [job(f"a{step}"), *provider.jobs]
            await user.sees(f"Jobs {501 + step}")
        assert "j040" in user.selected
        await user.press("G")
        assert "j499" in user.selected


@pytest.mark.parametrize(("key", "wants_demo"), [("enter", True), ("q", None)])
async def test_the_welcome_screen_says_what_was_looked_for_and_offers_the_demo(key, wants_demo, folders):
    with fleet_of(None, folders) as fleet:
        fleet.looked_for = lambda: {"kubernetes": "~/.kube/config", "runpod": "RUNPOD_API_KEY"}
        app = WelcomeApp(fleet, ascii=False)
        async with app.run_test() as pilot:
            await User(pilot).sees("RUNPOD_API_KEY")
            await pilot.press(key)
    assert app.return_value is wants_demo
