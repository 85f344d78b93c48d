import queue
from contextlib import asynccontextmanager, suppress

import pytest

from gpufleet.errors import ProviderError
from gpufleet.model import Job, Replica
from gpufleet.tui.logs import reader
from gpufleet.tui.logs.screen import LogScreen
from gpufleet.tui.theme import palette_of
from tests.support.dashboard import Scripted, dashboard, fleet_of


class Talkative(Scripted):
    """Every replica says who it is, and rank 0 then writes what the test hands it."""

    def __init__(self, ranks):
        replicas = tuple(
            Replica(name=f"r{rank}", rank=rank, status="running", containers=("main", "side"))
            for rank in range(ranks)
        )
        job = {"provider": "prod", "key": "j", "name": "[/j]", "kind": "Job", "status": "running"}
        super().__init__(jobs=[Job(**job, gpus=1, replicas=replicas, actions=frozenset({"logs"}))])
        self.output = queue.Queue()
        self.readers = []

    def logs(self, job, replica, options, deadline):
        self.readers.append(deadline)
        if options.previous:
            raise ProviderError("It has [not] restarted")
        yield f"hello from {replica.name}/{options.container or 'main'}\n".encode()
        while deadline.wait(0.01):
            with suppress(queue.Empty):
                while replica.rank == 0:
                    yield self.output.get_nowait()


@asynccontextmanager
async def viewer(folders, ranks=1):
    provider = Talkative(ranks)
    fleet = fleet_of(provider, folders)
    async with dashboard(fleet, (80, 24)) as user:
        await user.app.push_screen(LogScreen(fleet, provider.jobs[0]))
        await user.sees("hello from r0")
        yield user, provider


def numbered(start, stop):
    return "".join(f"line {number}.\n" for number in range(start, stop)).encode()


async def test_bars_redraw_in_place_colours_stay_and_markup_is_text(folders):
    async with viewer(folders) as (user, provider):
        provider.output.put(b"saved [/ckpt/7] [red] \x1b[32mok\x1b[0m\x1b[A\x1b[2K\n\r1/3\r2/3")
        await user.sees("2/3")
        provider.output.put(b"\r3/3\ndone\r\n")
        await user.sees("done")
        assert [line.strip() for line in user.lines[2:5]] == ["saved [/ckpt/7] [red] ok", "3/3", "done"]
        ok = next(segment for segment in user.strips[2] if segment.text == "ok")
        assert ok.style.color == palette_of(user.app).styles["good"].color


@pytest.mark.slow
async def test_scrolling_up_holds_the_view_until_following_again(folders):
    async with viewer(folders) as (user, provider):
        provider.output.put(numbered(0, 100))
        await user.sees("line 99.")
        await user.press("k")
        held = user.lines[1:-2]
        provider.output.put(numbered(100, 200))
        await user.sees("of 201 lines")
        assert user.lines[1:-2] == held
        await user.press("g")
        await user.sees("hello from")
        await user.press("G")
        await user.sees("line 199.")


@pytest.mark.slow
async def test_search_starts_at_the_newest_match_and_goes_around(folders):
    async with viewer(folders) as (user, provider):
        provider.output.put(b"Err [a\n" + numbered(0, 100) + b"x" * 300 + b"err [a\n" + numbered(100, 200))
        await user.sees("line 199.")
        await user.press(*"/err [", "enter")
        await user.sees("2 of 2")
        assert "xxerr [a" in user.text
        await user.press("n")
        await user.sees("▌Err [a")
        await user.press("N")
        await user.sees("2 of 2")
        await user.press(*"/ERR", "enter")
        await user.sees("no match")


async def test_wrapping_shows_every_character_of_a_long_line(folders):
    async with viewer(folders) as (user, provider):
        provider.output.put(("語" * 100 + "\tend\n").encode())
        await user.sees("語")
        assert "end" not in user.text
        await user.press("w")
        await user.sees("end")
        assert user.text.count("語") == 100


async def test_ranks_containers_and_the_previous_run_are_chosen_by_key(folders):
    async with viewer(folders, ranks=2) as (user, provider):
        await user.sees("1 │ hello from r1/main")
        await user.press("r", "r", "c")
        await user.sees("hello from r1/side")
        assert "r0" not in user.text
        await user.press("p")
        await user.sees("It has [not] restarted")
        await user.press("p", "escape")
        await user.until(lambda: all(reader.cancelled for reader in provider.readers))


async def test_a_flood_keeps_only_the_newest_lines_and_those_are_saved(folders, monkeypatch, tmp_path):
    monkeypatch.setattr(reader, "KEPT_LINES", 1000)
    monkeypatch.chdir(tmp_path)
    async with viewer(folders) as (user, provider):
        await user.press("f")
        provider.output.put(numbered(0, 20_000))
        await user.sees("line 19000.")
        await user.press("s")
        await user.sees("Name the file")
        await user.press("enter")
        await user.sees("Saved")
    assert (tmp_path / "j-.log").read_bytes() == numbered(19_000, 20_000)


async def test_long_lines_are_bounded_by_their_size_too(folders, monkeypatch):
    monkeypatch.setattr(reader, "KEPT_WEIGHT", 10_000)
    async with viewer(folders) as (user, provider):
        provider.output.put((b"x" * 1000 + b"\n") * 50)
        await user.sees("10 lines, 41 older dropped")


async def test_a_click_on_a_hint_is_its_key(folders):
    async with viewer(folders) as (user, _):
        await user.click("f pause")
        await user.sees("paused")
        await user.click("esc back")
        await user.no_longer_sees("hello from r0")
